import json
import statistics
import weakref

import numpy as np
import pytest
import torch
from conftest import DATA, HOOKED, needs_data
from tiny import ARCHITECTURES, hf_blocks, make_hf, make_tokenizer, tiny_model
from torch.testing import assert_close

import relrecall as rr
from relrecall.models.model import runner_of
from relrecall.network.runner import Runner
from relrecall.questions.framing import Framing
from relrecall.tracing.restoring import dispatch, fast
from relrecall.tracing.restoring.restoration import KINDS

PROMPT = dict(prompt="In May Lisbon is the", subject="Lisbon")
CLOSE = dict(atol=0, rtol=1e-4)  # relative, as a random model's probabilities are tiny


# From ROME's own code on GPT-2, by kind and window: layers 0, 4 and 8 at the subject's last token and at the prompt's.
ROMES = {
    ("resid", 1): [[0.17033, 0.11986, 0.05364], [0.00059, 0.00105, 0.02572]],
    ("mlp", 10): [[0.10581, 0.08318, 0.00053], [0.00024, 0.00096, 0.00076]],
    ("attn", 3): [[0.00145, 0.00052, 0.00059], [0.00070, 0.00146, 0.08953]],
}


def assert_is_romes(found):
    """In every cell, if the whole of its output is at hand."""
    cases = json.loads((DATA.parent / "expected/rome_gpt2.json").read_text())["cases"]
    (rome,) = (
        case
        for case in cases
        if (case["prompt"], case["kind"], case["window"]) == (found.prompt, found.kind, found.window)
    )
    assert [list(found.tokens), list(found.subject_range), found.target] == [
        rome[key] for key in ("tokens", "subject_range", "target")
    ]
    assert (found.p_clean, found.p_corrupted) == pytest.approx(
        (rome["p_clean"], rome["p_corrupted"]), abs=1e-4
    )
    assert_close(found.p_restored, torch.tensor(rome["p_restored"]), atol=1e-4, rtol=0)


@pytest.mark.parametrize("is_fast", [True, pytest.param(False, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("kind", "window"), [("mlp", 10)] if HOOKED else ROMES
)  # it always takes the plain path
def test_both_paths_match_romes_own_code(gpt2, kind, window, is_fast):
    found = rr.trace(
        gpt2,
        "Honolulu is the capital of",
        subject="Honolulu",
        kind=kind,
        window=window,
        noise_std=0.4,
        bos=False,
        fast=is_fast,
    )
    assert (found.p_clean, found.p_corrupted) == pytest.approx((0.39329, 0.00053), abs=1e-4)
    assert_close(found.p_restored[[1, -1], ::4], torch.tensor(ROMES[kind, window]), atol=1e-4, rtol=0)
    if DATA:
        assert_is_romes(found)


@needs_data
@pytest.mark.skipif(HOOKED, reason="it always takes the plain path, so one case stands for the rest")
@pytest.mark.parametrize(("kind", "window"), [("resid", 1), ("mlp", 10), ("attn", 10), ("mlp", 3)])
def test_a_longer_subject_matches_romes_own_code(gpt2, kind, window):
    prompt = "The Space Needle is in the city of"
    assert_is_romes(
        rr.trace(gpt2, prompt, subject="The Space Needle", kind=kind, window=window, noise_std=0.4, bos=False)
    )


def test_gpt2s_defaults(gpt2):
    found = rr.trace(
        gpt2,
        "Honolulu is the capital of",
        subject="Honolulu",
        kind="mlp",
        subject_only=True,
        samples=2,
        bos=False,
    )
    assert (found.window, round(found.settings["noise_std"], 2), found.target) == (3, 0.43, " Hawaii")
    assert found.recalled and found.p_restored.shape == (2, 12)


@pytest.mark.parametrize(("style", "bos"), [("bytes", False), ("pieces", True)])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_fast_equals_plain(architecture, style, bos, monkeypatch):
    model = tiny_model(architecture, style, bos)
    cases = [
        dict(PROMPT, kind="resid"),
        dict(PROMPT, kind="mlp", window=2, target="capital of"),
        dict(prompt="Oslo is", subject="Oslo", kind="attn", window=3),
    ]
    expected = [rr.trace(model, **case, samples=2, bos=bos, fast=False) for case in cases]
    monkeypatch.delattr(dispatch, "trace_plainly")
    for case, slow in zip(cases, expected, strict=True):
        found = rr.trace(model, **case, samples=2, bos=bos, cache=False)
        assert found.p_clean == pytest.approx(slow.p_clean, rel=1e-4) and (found.tokens[0] == "<s>") == bos
        assert_close(found.corrupted_samples, slow.corrupted_samples, **CLOSE)
        assert_close(found.restored_samples, slow.restored_samples, **CLOSE)


@pytest.mark.parametrize("architecture", ["gemma2", "gpt_neox"])
def test_a_cell_equals_plain_hugging_face_hooks(architecture):
    model, hf = tiny_model(architecture), make_hf(architecture)
    found = rr.trace(model, **PROMPT, kind="mlp", target="capital of", samples=3)
    embed, (start, end), n = hf.get_input_embeddings(), found.subject_range, len(found.tokens)
    std = 3 * embed(torch.arange(len(model.tokenizer))).std().item()
    ids = torch.tensor([model.tokenizer.source(f"<s>{PROMPT['prompt']} capital of").input_ids] * 4)
    inputs = embed(ids).detach()
    inputs[1:, start:end] += std * torch.from_numpy(np.random.RandomState(1).randn(3, end - start, 32))
    hf_blocks(hf)[1].mlp.register_forward_hook(
        lambda m, args, out: out.index_copy(
            1, torch.tensor(start), out[:1, start : start + 1].expand(4, -1, -1)
        )
    )
    joint = (
        hf(inputs_embeds=inputs).logits[:, n - 1 : -1].softmax(-1).gather(2, ids[:, n:, None]).prod(1)[:, 0]
    )
    assert_close(found.restored_samples[:, start, 1], joint[1:], atol=0, rtol=1e-3)
    assert found.p_clean == pytest.approx(joint[0].item(), rel=1e-4)


def test_the_default_noise_follows_edited_embeddings():
    model = rr.load_model(make_hf("llama"), tokenizer=make_tokenizer())
    before = rr.trace(model, **PROMPT).settings["noise_std"]
    model.lens.W_E.data *= 3
    assert rr.trace(model, **PROMPT).settings["noise_std"] == pytest.approx(3 * before, rel=1e-4)


def test_a_sliding_window_shorter_than_the_prompt_is_respected():
    model = rr.load_model(make_hf("mistral", sliding_window=3), tokenizer=make_tokenizer())
    assert_close(
        *(rr.trace(model, **PROMPT, samples=2, fast=each).p_restored for each in (True, False)), **CLOSE
    )


@pytest.mark.parametrize("is_fast", [True, False])
def test_zero_noise_has_no_effect_and_the_last_state_restores_all(model, is_fast):
    for kind in KINDS:
        quiet = rr.trace(model, **PROMPT, kind=kind, noise_std=0, samples=2, fast=is_fast)
        assert abs(quiet.total_effect) < 1e-6 and quiet.indirect_effect.abs().max() < 1e-6
        assert not quiet.recalled and "is under the consistency paper's gate" in repr(quiet)
    noisy = rr.trace(model, **PROMPT, fast=is_fast)
    assert noisy.total_effect > 1e-3 and noisy.p_restored[-1, -1] == pytest.approx(noisy.p_clean, rel=1e-4)
    effects = (noisy.restored_samples[:, -2, 0] - noisy.corrupted_samples).tolist()
    assert noisy.indirect_effect_error[-2, 0] == pytest.approx(statistics.stdev(effects) / 10**0.5, rel=1e-3)


def test_a_small_budget_runs_smaller_batches_to_the_same_result(model, passes):
    long = dict(prompt="Lisbon is" + " the" * 30, subject="Lisbon", kind="attn", cache=False)
    expected, largest = rr.trace(model, **long), max(torch.as_tensor(each).numel() for each in passes)
    passes.clear()
    assert_close(rr.trace(model, **long, memory_budget=8e5).p_restored, expected.p_restored, **CLOSE)
    assert max(torch.as_tensor(each).numel() for each in passes) < largest / 5
    with pytest.raises(rr.RelrecallError, match="Raise memory_budget"):
        rr.trace(model, **long, memory_budget=1e3)
    with pytest.raises(rr.RelrecallError, match="positive number of bytes"):
        rr.trace(model, **long, memory_budget="8e9")
    assert_close(rr.trace(model, **long, memory_budget=float("inf")).p_restored, expected.p_restored, **CLOSE)


def test_a_small_budget_keeps_one_batch_of_samples_at_a_time(model, monkeypatch):
    kept, counts = weakref.WeakSet(), []

    class Counted(fast.Past):
        def __init__(self):
            super().__init__()
            kept.add(self)
            counts.append(len(kept))

    monkeypatch.setattr(fast, "Past", Counted)
    rr.trace(model, "Lisbon is" + " the" * 30, subject="Lisbon", kind="attn", memory_budget=8e5, cache=False)
    assert len(counts) > 1 and max(counts) == 1


def test_running_out_of_memory_shrinks_the_batch(model, monkeypatch):
    examples, run = rr.load_examples("sample", per_relation=1), Runner.run
    expected = rr.trace(model, **PROMPT).p_restored, rr.extract(model, examples).features()

    def cramped(runner, step):
        if len(step.tokens) > 3:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return run(runner, step)

    monkeypatch.setattr(Runner, "run", cramped)
    assert_close(
        (
            rr.trace(model, **PROMPT, cache=False).p_restored,
            rr.extract(model, examples, cache=False).features(),
        ),
        expected,
    )


@pytest.mark.parametrize("subject", ["Łódź", "Antonín Dvořák", "東京"])
@pytest.mark.parametrize("before", ["", "They say "])
def test_subjects_in_any_script_get_their_tokens(gpt2, subject, before):
    for model in (gpt2, tiny_model("llama", "pieces", True)):
        question, decode = (
            Framing(None).question(runner_of(model), f"{before}{subject} is in", subject),
            model.tokenizer.source.decode,
        )
        assert decode(question.ids[slice(*question.subject_range)]).strip() == subject
        assert decode(question.ids[question.subject_range[1] :]).strip() == "is in"


def test_repeated_missing_and_partial_subjects(model):
    prompt = "Ann of Annapolis met Ann in"
    second = rr.trace(model, prompt, subject="Ann", occurrence=2, subject_only=True)
    assert "".join(second.tokens[: second.subject_range[0]]).strip() == "<s>Ann of Annapolis met"
    for options, message in (
        ({"subject": "Ann"}, "occurs 2"),
        ({"subject": "Ann", "occurrence": 3}, "occurs 2"),
        ({"subject": "Anna"}, "is not in"),
        ({"subject": " "}, "empty"),
    ):
        with pytest.raises(rr.RelrecallError, match=message):
            rr.trace(model, prompt, **options)


def test_targets_are_tokenised_in_context_and_trailing_space_is_flagged():
    model = tiny_model("llama", "pieces", True)
    with pytest.warns(UserWarning, match="trailing space"):
        found = rr.trace(model, "Lisbon is the ", subject="Lisbon", target="capital")
    assert model.tokenizer.source.convert_ids_to_tokens(list(found.target_ids)) == ["▁capital"]
    assert (found.prompt, found.target) == ("Lisbon is the", " capital")
    for typed, traced in {"Kenya ": " Kenya", "$5": " $5", ".NET": " .NET", "?": "?"}.items():
        assert rr.trace(model, "Lisbon is in", subject="Lisbon", target=typed, samples=1).target == traced
    assert rr.trace(model, "Lisbon (", subject="Lisbon", target="Q").target == "Q"
    assert rr.trace(model, "<s>Lisbon is", subject="Lisbon").tokens.count("<s>") == 1


def test_a_swap_equals_running_the_other_subject(model):
    found = rr.trace(model, "It is the capital in", subject="the capital", swap=["a capital", "his son"])
    others = [
        rr.trace(model, f"It is {s} in", subject=s, target=found.target_ids).p_clean
        for s in found.settings["swap"]
    ]
    assert found.corrupted_samples.tolist() == pytest.approx(others, rel=1e-4)
    assert found.noise_agreement == rr.similarity(
        found, rr.trace(model, "It is the capital in", subject="the capital")
    )
    with pytest.raises(rr.RelrecallError, match="one for one"):
        rr.trace(model, "It is the capital in", subject="the capital", swap="Reykjavik")


def test_drawn_swaps_have_the_relation_and_length_but_not_the_object(model):
    rows = [
        ("the", "A", "r"),
        ("his", "B", "r"),
        ("her", "A", "r"),
        ("Reykjavik", "C", "r"),
        ("in", "D", "other"),
    ]
    facts = rr.load_facts([dict(subject=s, object=o, relation=r, template="Of {} is") for s, o, r in rows])
    assert rr.trace(model, "Of the is", subject="the", swap=facts).settings["swap"] == ["his"]
