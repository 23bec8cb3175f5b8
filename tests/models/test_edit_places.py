"""An edit acts on the state and the token that it names, as a hook on the bare model does."""

import pytest
import torch
from conftest import HOOKED
from tiny import (
    assert_far,
    assert_near,
    hf_blocks,
    hf_logits,
    hf_part,
    make_hf,
    tiny_model,
)

import relrecall as rr

PROMPT = dict(prompt="The city of Oslo is in", subject="Oslo")
VECTOR = torch.linspace(-1, 1, 32)
NUDGE = torch.linspace(-2, 20, 128).sin()


def nudged(state):
    """It acts alike on each head's units, whether or not they have an axis."""
    return state + NUDGE[: state.shape[-1]] if state.ndim == 3 else nudged(state.flatten(2)).view(state.shape)


def before(module):
    module.register_forward_pre_hook(lambda _, args: (nudged(args[0]), *args[1:]))


def after(module):
    module.register_forward_hook(
        lambda _, args, out: (nudged(out[0]), *out[1:]) if isinstance(out, tuple) else nudged(out)
    )


def attention(block):
    return hf_part(block, "self_attn", "attn")


def mlp_output(block):
    return hf_part(block, "mlp.down_proj", "mlp.c_proj")


BARE = {
    "hook_resid_pre": before,
    "hook_resid_mid": lambda block: after(attention(block)),  # adding to either is the same
    "hook_resid_post": after,
    "hook_attn_out": lambda block: after(attention(block)),
    "hook_mlp_out": lambda block: after(block.mlp),
    "attn.hook_z": lambda block: before(hf_part(attention(block), "o_proj", "c_proj")),
    "mlp.hook_post": lambda block: before(mlp_output(block)),
    "mlp.hook_pre": lambda block: after(hf_part(block, "mlp.gate_proj", "mlp.c_fc")),
}
ONLY_LLAMA = {
    "attn.hook_q": lambda block: after(block.self_attn.q_proj),
    "attn.hook_k": lambda block: after(block.self_attn.k_proj),
    "attn.hook_v": lambda block: after(block.self_attn.v_proj),
    "mlp.hook_pre_linear": lambda block: after(block.mlp.up_proj),
}


@pytest.mark.parametrize(
    ("architecture", "point"),
    [*(("gpt2", point) for point in BARE), *(("llama", point) for point in BARE | ONLY_LLAMA)],
)
def test_a_write_at_each_hook_point_equals_one_on_the_bare_model(architecture, point):
    hf, model = make_hf(architecture), tiny_model(architecture)
    (BARE | ONLY_LLAMA)[point](hf_blocks(hf)[1])
    found = model.with_edits(rr.Hook(f"blocks.1.{point}", nudged)).logits(PROMPT["prompt"])
    assert_near(found, hf_logits(hf, PROMPT["prompt"]))
    assert_far(found, model.logits(PROMPT["prompt"]))


@pytest.mark.parametrize("architecture", ["gpt2", "llama"])
def test_a_write_to_scores_or_pattern_equals_one_in_the_bare_models_softmax(architecture, monkeypatch):
    def uniform(state):
        seen = torch.ones_like(state).tril()
        return seen / seen.sum(-1, keepdim=True)

    edits = [
        rr.Hook("blocks.1.attn.hook_pattern", uniform),
        rr.Hook("blocks.1.attn.hook_attn_scores", lambda state: uniform(state).log()),
    ]
    found = [tiny_model(architecture).with_edits(edit).logits(PROMPT["prompt"]) for edit in edits]
    softmax, layers = torch.nn.functional.softmax, iter(range(3))
    monkeypatch.setattr(
        torch.nn.functional,
        "softmax",
        lambda scores, **options: uniform(scores) if next(layers) == 1 else softmax(scores, **options),
    )
    expected = hf_logits(make_hf(architecture), PROMPT["prompt"])
    for logits in found:
        assert_near(logits, expected)


@pytest.mark.skipif(HOOKED, reason="a HookedTransformer has no such hook point")
def test_a_write_between_the_sublayers_of_a_parallel_block_is_refused():
    with pytest.raises(rr.RelrecallError):
        tiny_model("gpt_neox").with_edits(rr.Hook("blocks.1.hook_resid_mid", nudged)).logits("Oslo is")


def steered_at(position):
    hf = make_hf("llama")

    def add(module, args, state):
        state[:, position] += VECTOR

    hf_blocks(hf)[0].register_forward_hook(add)
    return hf


@pytest.mark.parametrize(
    ("span", "position"), [("prefix", 0), ("subject", -3), ("relation", -2), ("last", -1)]
)
def test_a_span_finds_its_token_in_each_prompt_of_a_batch(model, span, position, tmp_path):
    edited = model.with_framing(bos=True).with_edits(rr.Steer(0, VECTOR, token=rr.Span(span)))
    asked = dict(
        prompt=[PROMPT["prompt"], "Lima is in", "The city of Oslo is in"],
        subject=["Oslo", "Lima", "of Oslo"],
        target=[7],
    )
    expected = [
        float(hf_logits(steered_at(position), f"<s>{text}")[-1].softmax(0)[7]) for text in asked["prompt"]
    ]
    knocked_out = rr.knockout(edited, **asked)
    assert list(knocked_out.facts["p_clean"]) == pytest.approx(expected, rel=1e-3)
    assert [trace.p_clean for trace in rr.trace(edited, **asked, samples=1)] == pytest.approx(
        expected, rel=1e-3
    )
    assert rr.load(knocked_out.save(tmp_path)).edits == edited.edits


@pytest.mark.parametrize("token", [rr.Span("subject"), rr.Span("last"), "Oslo", 2])
def test_fast_paths_equal_plain_ones_under_an_edit_at_a_token(model, token):
    edited = model.with_edits(rr.Steer(1, VECTOR, token=token), rr.Ablate(heads=[(0, 1)], token=token))
    asked = PROMPT | dict(target="the north")
    assert_near(
        *(rr.trace(edited, **asked, kind="attn", samples=2, fast=fast).p_restored for fast in (True, False))
    )
    assert_near(
        *(rr.knockout(edited, **asked, fast=fast).changes["relation"] for fast in (True, False)), 1e-3
    )


@pytest.mark.parametrize("fast", [True, False])
def test_a_text_is_found_in_the_prompt_that_is_run(model, fast):
    def corrupted(token, **corruption):
        edited = model.with_edits(rr.Steer(0, VECTOR, token=token))
        return rr.trace(edited, "Oslo is in", subject="Oslo", target=[7], fast=fast, **corruption).p_corrupted

    plain, steered = (
        float(hf_logits(hf, "Aslo is in")[-1].softmax(0)[7]) for hf in (make_hf("llama"), steered_at(-3))
    )
    for corruption in ({"corrupted_prompt": "Aslo is in"}, {"swap": "Aslo"}):
        assert corrupted("Oslo", **corruption) == pytest.approx(plain, rel=1e-3)
        assert corrupted("Aslo", **corruption) == pytest.approx(steered, rel=1e-3)
        assert corrupted(rr.Span("subject"), **corruption) == pytest.approx(steered, rel=1e-3)


def test_a_text_is_matched_as_whole_words_and_an_idle_edit_warns(gpt2):
    def changed(token, prompt):
        edited = gpt2.with_edits(rr.Steer(0, torch.ones(768), token=token))
        differences = edited.activations(prompt, "resid", layer=0) - gpt2.activations(
            prompt, "resid", layer=0
        )
        return [
            gpt2.tokenizer.decode([id_])
            for id_, row in zip(gpt2.tokenizer.encode(prompt).ids, differences, strict=True)
            if row.abs().max() > 0.5
        ]

    assert changed("Apple Inc.", "He left Apple Inc., the firm") == [".,"]
    assert changed("Chad", "So Chadwick went to Chad") == [" Chad"]
    idle = gpt2.with_edits(rr.Steer(0, torch.ones(768), token="Chad"))
    for run in (
        lambda text: rr.logit_lens(idle, text),
        idle.logits,
        lambda text: idle.activations(text, "z"),
    ):
        with pytest.warns(UserWarning, match="changes nothing here"):
            run("So Chadwick went to")


def test_a_probe_or_a_map_that_was_set_to_read_edits_is_saved_with_them(folder, tmp_path):
    model = rr.load_model(folder, device="cpu")
    edited, examples = model.with_edits(rr.Ablate(mlps=[0])), rr.load_examples("sample", per_relation=2)
    facts = rr.load_facts("sample", per_relation=2)[:2]
    for fitted, read in (
        (
            rr.fit_probe(rr.extract(model, examples), probe="ridge"),
            lambda probe: probe.explain(examples[0]).head_scores,
        ),
        (
            rr.fit_lre(model, facts, layer=1),
            lambda lre: torch.tensor(lre.predict("Riga", top=3)["probability"].tolist()),
        ),
    ):
        loaded = rr.load(fitted.with_model(edited).save(tmp_path, overwrite=True))
        assert loaded.edits == edited.edits and "edits" not in loaded.settings["fitted_on"]
        assert_near(read(loaded), read(fitted.with_model(edited)))
        assert_far(read(loaded), read(fitted))
        assert loaded.with_model(model).settings == fitted.settings


@pytest.mark.parametrize(
    ("span", "position"), [("prefix", 0), ("subject", -3), ("relation", -2), ("last", -1)]
)
def test_a_span_finds_its_token_in_a_probes_prompts(model, span, position):
    facts = [rr.Fact(city, "Peru", "r", f"The city of {city} is in") for city in ("Oslo", "Lima")]
    edited = model.with_edits(rr.Steer(0, VECTOR, token=rr.Span(span)))
    recall = rr.extract(edited, facts, layout="plain", bos=True)
    for z, prompt, fact in zip(recall.features("z"), recall.prompts, facts, strict=True):
        by_position = model.with_edits(rr.Steer(0, VECTOR, token=position % len(prompt.token_ids)))
        assert_near(z, by_position.activations(fact.prompt, "z", bos=True)[:, -1])
