"""Severed traces, head traces and other measures, against hooks on the bare model."""

import json

import pytest
import torch
from conftest import DATA, needs_data
from scipy import stats
from tiny import ARCHITECTURES, assert_far, assert_near, hf_blocks, make_hf, make_tokenizer, tiny_model

import relrecall as rr

PROMPT = dict(prompt="The city of Oslo is in", subject="Oslo")
IDS = torch.tensor([make_tokenizer()(f"<s>{PROMPT['prompt']}").input_ids])
FACTS = rr.load_facts("sample", per_relation=1)
EDITS = [
    rr.Ablate(heads=[(1, 2)], mlps=[0]),
    rr.Steer(1, torch.linspace(-1, 1, 32)),
    rr.Steer(0, torch.ones(32).cumsum(0) / 9, token="Oslo"),
]


def chance(hf, token, ids=IDS):
    return float(hf(ids).logits[0, -1].detach().softmax(0)[token])


@needs_data
@pytest.mark.parametrize("case", range(4))
def test_severed_traces_match_romes_own_code(gpt2, case):
    rome = json.loads((DATA.parent / "expected/rome_severed_gpt2.json").read_text())["cases"][case]
    found = rr.trace(
        gpt2,
        rome["prompt"],
        subject=rome["subject"],
        sever=rome["sever"],
        token="subject",
        noise_std=0.4,
        bos=False,
    )
    assert (found.target, list(found.rows)) == (rome["target"], [rome["token"]])
    torch.testing.assert_close(found.p_restored[0], torch.tensor(rome["p_restored"]), atol=1e-4, rtol=0)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_new_traces_equal_their_plain_paths(architecture):
    cases = [
        dict(sever="mlp", subject_only=True),
        dict(sever="attn", token=-2),
        dict(kind="head", target="the north", measure="logit_diff"),
    ]
    for case in cases:
        fast, plain = (
            rr.trace(tiny_model(architecture), **PROMPT, samples=2, fast=fast, **case)
            for fast in (True, False)
        )
        assert_near(fast.restored_samples, plain.restored_samples, 1e-3)
        torch.testing.assert_close(fast.indirect_effect, plain.indirect_effect, atol=1e-4, rtol=1e-2)


def test_patching_heads_from_a_second_prompt_equals_a_plain_loop(model):
    hf, clean = make_hf("llama"), []
    first, second = (
        torch.tensor([make_tokenizer()(text).input_ids]) for text in ("<s>Oslo is in", "<s>Aslo is in")
    )
    handles = [
        block.self_attn.o_proj.register_forward_pre_hook(
            lambda module, args: clean.append(args[0][0, -1].view(4, 8))
        )
        for block in hf_blocks(hf)
    ]
    before = hf(first).logits[0, -1].detach()
    [handle.remove() for handle in handles]

    def patched(layer, head):
        def put_back(module, args):
            args[0][0, -1].view(4, 8)[head] = clean[layer][head]

        with torch.no_grad(), hf_blocks(hf)[layer].self_attn.o_proj.register_forward_pre_hook(put_back):
            return hf(second).logits[0, -1]

    logits, corrupted = (
        torch.stack([patched(layer, head) for layer in range(3) for head in range(4)]).view(3, 4, -1),
        hf(second).logits[0, -1].detach(),
    )
    measures = {
        "probability": lambda x: x.softmax(-1)[..., 7],
        "log_prob": lambda x: x.log_softmax(-1)[..., 7],
        "logit_diff": lambda x: x[..., 7] - x[..., int(corrupted.argmax())],
    }
    for name, measure in measures.items():
        found = rr.trace(
            model, "Oslo is in", corrupted_prompt="Aslo is in", target=[7], kind="head", measure=name
        )
        assert_near(found.indirect_effect, measure(logits) - measure(corrupted), 1e-3)
        assert found.total_effect == pytest.approx(float(measure(before) - measure(corrupted)), rel=1e-3)
        assert_near(found.p_restored, measures["probability"](logits), 1e-3)
        assert not found.recalled and found.subject == "O"


def test_trace_facts_averages_the_new_traces(model):
    for options in (
        dict(kind="head", measure="logit_diff"),
        dict(kind="resid", sever="mlp", token="subject", measure="log_prob"),
    ):
        each = torch.stack(
            [
                rr.trace(
                    model,
                    prompt,
                    subject=fact.subject,
                    target=fact.object,
                    samples=2,
                    shared_noise=False,
                    **options,
                ).indirect_effect
                for fact, prompt in zip(FACTS, FACTS.prompts(), strict=True)
            ]
        )
        result = rr.trace_facts(model, FACTS, threshold=-1, samples=2, **options)
        table = result.maps if result.heads is None else result.heads
        assert_near(table["indirect_effect"].to_numpy(copy=True), each.mean(0).flatten(), 1e-3)
        assert table["high"][0] == pytest.approx(
            stats.ttest_1samp(each[:, 0, 0], 0).confidence_interval().high, rel=1e-3
        )


def test_a_steer_at_a_token_equals_a_hook_there_and_is_saved(model, tmp_path):
    steered, hf = model.with_edits(EDITS[2]), make_hf("llama")

    def add(module, args, state):
        state[0, -3] += EDITS[2].vector

    hf_blocks(hf)[0].register_forward_hook(add)
    result = rr.trace(steered, **PROMPT, target=[7], bos=True, samples=1)
    assert (
        result.p_clean == pytest.approx(chance(hf, 7), rel=1e-4)
        and rr.load(result.save(tmp_path)).edits == steered.edits
    )
    assert torch.equal(steered.logits("Lima is in"), model.logits("Lima is in"))
    assert_far(steered.logits("Oslo is"), model.logits("Oslo is"))
    by_position = model.with_edits(rr.Steer(0, EDITS[2].vector, token=IDS.shape[1] - 3))
    assert_near(by_position.logits(f"<s>{PROMPT['prompt']}", last=True), hf(IDS).logits[0, -1].detach())
