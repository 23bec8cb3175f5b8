"""The logit lens and direct effects, against hooks on the bare model."""

import pandas as pd
import pytest
import torch
from conftest import HOOKED
from tiny import ARCHITECTURES, assert_near, hf_blocks, make_hf, make_tokenizer, tiny_model

import relrecall as rr

PROMPT = dict(prompt="The city of Oslo is in", subject="Oslo")
IDS = torch.tensor([make_tokenizer()(f"<s>{PROMPT['prompt']}").input_ids])
FACTS = rr.load_facts("sample", per_relation=1)
EDITS = [
    rr.Ablate(heads=[(1, 2)], mlps=[0]),
    rr.Steer(1, torch.linspace(-1, 1, 32)),
    rr.Steer(0, torch.ones(32).cumsum(0) / 9, token="Oslo"),
]


@pytest.mark.parametrize("architecture", ["gpt2", "llama", "gemma2"])
def test_the_lens_equals_the_bare_models_norm_and_head_on_each_block(architecture):
    hf, residuals, outputs = make_hf(architecture), [], []
    for block in hf_blocks(hf):
        block.register_forward_hook(lambda module, args, state: residuals.append(state[0].detach()))
        getattr(block, "post_feedforward_layernorm", block.mlp).register_forward_hook(
            lambda module, args, state: outputs.append(state[0, -1])
        )
    final = hf(IDS).logits[0, -1].detach()
    base = hf.base_model
    norm = next(getattr(base, name) for name in ("ln_f", "norm", "final_layer_norm") if hasattr(base, name))
    logits = hf.get_output_embeddings()(norm(torch.stack(residuals))).detach()
    logits = 2 * torch.tanh(logits / 2) if architecture == "gemma2" else logits
    result = rr.logit_lens(tiny_model(architecture), **PROMPT, target=[7])
    for position, token in (("last token", -1), ("last subject token", -3)):
        cells = result.cells[result.cells["position"] == position]
        assert_near(cells["probability"].to_numpy(copy=True), logits[:, token].softmax(-1)[:, 7], 1e-3)
        assert list(cells["rank"]) == ((logits[:, token] > logits[:, token, 7:8]).sum(1) + 1).tolist()
    assert result.facts["probability"][0] == pytest.approx(float(final.softmax(0)[7]), rel=1e-3)
    tops, events = (
        (torch.stack(outputs) @ hf.get_output_embeddings().weight.T).argmax(1),
        result.events.query("sublayer == 'mlp'"),
    )
    assert list(events["top_token"]) == [make_tokenizer().decode(token) for token in tops]
    assert list(events["event"]) == (tops == final.argmax()).tolist()


@pytest.mark.parametrize(
    ("architecture", "edits"), [*((name, []) for name in ARCHITECTURES), ("gemma2", EDITS)]
)
def test_direct_effects_sum_to_the_models_own_logit(architecture, edits):
    model = tiny_model(architecture).with_edits(*edits)
    if HOOKED and architecture == "olmo2":
        with pytest.raises(rr.RelrecallError, match="would not be exact"):
            rr.direct_effects(model, **PROMPT)
        return
    logits = model.logits(f"<s>{PROMPT['prompt']}", last=True).double()
    logits = 2 * torch.atanh(logits / 2) if architecture == "gemma2" else logits
    for rival, baseline in ((None, logits.mean()), ([9], logits[9])):
        result = rr.direct_effects(model, **PROMPT, target=[7], rival=rival)
        assert result.parts["effect"].sum() == pytest.approx(float(logits[7] - baseline), abs=2e-3)
        assert_near(result.token_effects.sum(-1), result.head_effects[0])
        assert_near(result.source_effects[0, :, :, 1], result.token_effects[..., -5:-2].sum(-1))
        assert bool(result.facts["edits"][0]) == bool(edits)
    assert ("before the cap" in result._repr_html_()) == (architecture == "gemma2")


def test_an_edits_direct_effect_is_its_vector_along_the_logits_direction(model):
    hf, vector, finals = make_hf("llama"), EDITS[1].vector, []
    hf_blocks(hf)[1].register_forward_hook(lambda module, args, state: state + vector)
    hf.model.norm.register_forward_pre_hook(lambda module, args: finals.append(args[0][0, -1]))
    with torch.no_grad():
        hf(IDS)
        normed = hf.model.norm.weight * vector / finals[0].square().mean().sqrt()
        expected = float(normed @ (hf.lm_head.weight[7] - hf.lm_head.weight[9]))
    result = rr.direct_effects(model.with_edits(EDITS[1]), **PROMPT, target=[7], rival=[9])
    assert result.facts["edits"][0] == pytest.approx(expected, rel=1e-3)


@pytest.mark.skipif(HOOKED, reason="its analysis tools came with version 4")
def test_heads_and_layers_equal_transformer_lenss_attribution_on_folded_weights():
    from transformer_lens.model_bridge import TransformerBridge

    bridge = TransformerBridge.boot_transformers("gpt2", hf_model=make_hf("gpt2"), tokenizer=make_tokenizer())
    bridge.enable_compatibility_mode(disable_warnings=True, fold_value_biases=False)
    _, cache = bridge.run_with_cache(IDS)
    heads = cache.logit_attrs(cache.stack_head_results(pos_slice=-1), 7, 9, pos_slice=-1)
    result = rr.direct_effects(tiny_model("gpt2"), **PROMPT, target=[7], rival=[9])
    assert_near(result.head_effects.flatten(), heads.detach().flatten(), 1e-3)
    residuals = bridge.ln_final(cache.accumulated_resid(pos_slice=-1)[1:])
    lens = rr.logit_lens(tiny_model("gpt2"), PROMPT["prompt"], target=[7])
    assert_near(
        lens.cells["probability"].to_numpy(copy=True),
        bridge.unembed(residuals).detach().softmax(-1)[:, 0, 7],
        1e-3,
    )


def test_batches_equal_one_prompt_at_a_time(model):
    for analysis in (rr.logit_lens, rr.direct_effects):
        fast, plain = (analysis(model, FACTS, chat="Go on.", fast=fast).tables() for fast in (True, False))
        for name, table in fast.items():
            pd.testing.assert_frame_equal(table, plain[name], atol=1e-4, rtol=1e-3)


def test_what_would_be_inexact_is_refused(model):
    averaged = model.with_edits(rr.Ablate(heads=[(1, 0)], mean_over=["Lima is"]))
    with pytest.raises(rr.RelrecallError, match="by_source=False"):
        rr.direct_effects(averaged, **PROMPT)
    assert rr.dissect(averaged, **PROMPT, samples=1).direct_effects.source_effects is None
    for name, cause in (
        ("blocks.1.hook_attn_out", "heads do not sum"),
        ("ln_final.hook_normalized", "final norm"),
    ):
        with pytest.raises(rr.RelrecallError, match=cause):
            rr.direct_effects(model.with_edits(rr.Hook(name, lambda state: state.flip(-1))), **PROMPT)


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda model: rr.knockout(model, PROMPT["prompt"]), "needs subject="),
        (lambda model: rr.knockout(model, FACTS, target="x"), "their own subjects"),
        (lambda model: rr.knockout(model, **PROMPT, groups={"far": [99]}), "positions from 0"),
        (lambda model: rr.knockout(model, "in", groups=["last"], bos=False), "nothing to attend to"),
        (lambda model: rr.logit_lens(model, "missing.csv"), "Cannot read"),
        (lambda model: rr.trace(model, **PROMPT, kind="mlp", sever="attn"), "kind='resid'"),
        (lambda model: rr.trace(model, **PROMPT, kind="head", token=40), "no token 40"),
        (lambda model: rr.trace(model, **PROMPT, rival="Peru"), "logit_diff"),
        (lambda model: rr.trace(model, "Oslo is in", corrupted_prompt="Oslo is"), "as many tokens"),
        (lambda model: rr.trace(model, "Oslo is in"), "Give subject="),
        (lambda model: rr.diagnose(model, FACTS, subjects="Nobody"), "no subject"),
    ],
)
def test_mistakes_are_named(model, use, message):
    with pytest.raises(rr.RelrecallError, match=message):
        use(model)


def test_a_lens_maps_peak_is_never_before_the_subject(model):
    prompts = [f"We saw that the city of {name} is in" for name in ("Oslo", "Lima", "Riga")]
    everywhere = rr.lens_map(model, prompts[0]).cells.query("position == 3 and layer == 2")
    early = everywhere["top_token"].item()  # it has rank 1 in a state that all the prompts share
    for subjects in (["Oslo", "Lima", "Riga"], None):
        result = rr.lens_map(model, prompts, subject=subjects, targets=[early])
        assert result.cells.query("position == 3 and layer == 2")["rank"].tolist() == [1] * 3
        assert result.peaks["position"].min() >= len(make_tokenizer()("<s>We saw that the city of").input_ids)
    ranks = result.cells.query("role == 'last token' and layer == 1")["rank"]
    mean = result.roles.query("role == 'last token' and layer == 1").iloc[0]
    assert (
        mean["rank"] == pytest.approx(ranks.prod() ** (1 / 3)) and mean["low"] < mean["rank"] < mean["high"]
    )


def test_one_target_does_not_move_the_last_token_for_another(model):
    edited = model.with_edits(rr.Steer(0, torch.linspace(-3, 3, 32), token=rr.Span("last")))
    alone, beside = (
        rr.lens_map(edited, **PROMPT, targets=targets).cells for targets in (["the"], ["the", "7354"])
    )
    assert beside["position"].max() > alone["position"].max()
    pd.testing.assert_frame_equal(beside.query("target == 'the'"), alone, rtol=1e-3)


def test_a_lens_map_refuses_half_a_letter(model):
    with pytest.raises(rr.RelrecallError, match="part of a letter"):
        rr.lens_map(model, **PROMPT, targets=["Париж"])


def test_a_fact_that_lacks_a_span_is_left_out_of_its_mean(model):
    having = rr.Fact("Oslo", "Peru", "in", "Oslo is in", context="It lies north.", spans={"side": "north"})
    alone, both = (
        rr.direct_effects(model, facts)
        for facts in ([having], [having, rr.Fact("Lima", "Peru", "in", "Lima is in")])
    )
    for column in ("from_side", "from_context"):
        assert_near(both.heads[column].tolist(), alone.heads[column].tolist(), 1e-3)
    assert both.parts["effect"].sum() == pytest.approx(both.facts["logit"].mean(), rel=1e-3)
