"""Knockout, lenses, direct effects and the new traces, against hooks on the bare model."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import DATA, HOOKED, needs_data
from scipy import stats
from tiny import ARCHITECTURES, assert_far, assert_near, hf_blocks, make_hf, make_tokenizer, tiny_model

import relrecall as rr
from relrecall.flow.probe_against_model import correlations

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


def test_knockout_equals_masking_the_bare_models_attention(model):
    result = rr.knockout(model, **PROMPT, target=[7], window=2)
    groups, length = result.settings["groups"], IDS.shape[1]
    assert sorted([0, *groups["subject"], *groups["relation"], *groups["last"]]) == list(range(length))
    assert make_tokenizer().decode(IDS[0, groups["subject"]]) == " Oslo"
    for group, tokens in groups.items():
        expected = []
        for layers in ([0], [0, 1], [1, 2]):
            hf, mask = make_hf("llama"), torch.full((length, length), -torch.inf).triu(1)
            mask[-1, tokens] = -torch.inf
            for layer in layers:
                hf_blocks(hf)[layer].self_attn.register_forward_pre_hook(
                    lambda module, args, kwargs, mask=mask: (
                        args,
                        kwargs | {"attention_mask": mask[None, None]},
                    ),
                    with_kwargs=True,
                )
            expected.append(chance(hf, 7) / chance(make_hf("llama"), 7) - 1)
        assert_near(result.change[group], expected, 1e-3)


@pytest.mark.parametrize(
    ("architecture", "edits"), [*((name, []) for name in ARCHITECTURES), ("llama", EDITS[:2])]
)
def test_packed_knockout_equals_one_pass_per_cell(architecture, edits, passes):
    model = tiny_model(architecture).with_edits(*edits)
    plain = rr.knockout(model, FACTS, fast=False, cache=False)
    assert len(passes) == len(FACTS) * (1 + 3 * model.n_layers)
    passes.clear()
    packed = rr.knockout(model, FACTS, cache=False)
    assert len(passes) < len(FACTS)
    for group, values in packed.changes.items():
        assert_near(values, plain.changes[group], 1e-3)


def test_knockout_takes_words_or_positions_and_gives_intervals_over_facts(model):
    own = rr.knockout(model, PROMPT["prompt"], groups={"name": "Oslo", "end": [-1]}).change
    standard = rr.knockout(model, **PROMPT).change
    assert_near(torch.stack([own["name"], own["end"]]), torch.stack([standard["subject"], standard["last"]]))
    result = rr.knockout(model, FACTS)
    values, row = result.changes["subject"][:, 0].numpy(), result.layers.iloc[0]
    assert (row["low"], row["high"]) == pytest.approx(
        stats.ttest_1samp(values, 0).confidence_interval(), rel=1e-4
    )
    assert rr.knockout(model, "Oslo is", subject="Oslo").change["relation"].isnan().all()


@pytest.mark.parametrize("architecture", ARCHITECTURES)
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
    logits = model.logits(f"<s>{PROMPT['prompt']}", last=True).double()
    logits = 2 * torch.atanh(logits / 2) if architecture == "gemma2" else logits
    for rival, baseline in ((None, logits.mean()), ([9], logits[9])):
        result = rr.direct_effects(model, **PROMPT, target=[7], rival=rival)
        assert result.parts["effect"].sum() == pytest.approx(float(logits[7] - baseline), abs=2e-3)
        assert_near(result.token_effects.sum(-1), result.head_effects[0])
        assert_near(result.source_effects[0, :, :, 1], result.token_effects[..., -5:-2].sum(-1))
        assert bool(result.facts["edits"][0]) == bool(edits)
    assert ("before the cap" in result._repr_html_()) == (architecture == "gemma2")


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


@needs_data
@pytest.mark.parametrize("case", range(4))
def test_severed_traces_match_romes_own_code(gpt2, case):
    rome = json.loads((DATA.parent / "expected/rome_severed_gpt2.json").read_text())["cases"][case]
    found = rr.trace(
        gpt2, rome["prompt"], subject=rome["subject"], sever=rome["sever"], token="subject", noise_std=0.4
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
        torch.tensor([make_tokenizer()(text).input_ids]) for text in ("Oslo is in", "Aslo is in")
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
                    model, prompt, subject=fact.subject, target=fact.object, samples=2, **options
                ).indirect_effect
                for fact, prompt in zip(FACTS, FACTS.prompts(), strict=True)
            ]
        )
        result = rr.trace_facts(model, FACTS, kinds=[options.pop("kind")], threshold=-1, samples=2, **options)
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


def test_a_real_facts_story_is_made_of_its_parts(gpt2):
    result = rr.dissect(gpt2, "Paris is the capital of", subject="Paris", samples=2)
    story, (head,) = " ".join(result.story.values()), result.direct_effects.top_heads(1).itertuples()
    subject = result.knockout.change["subject"]
    assert (
        "probability of 0.33" in story
        and f"{head.layer}.{head.head} ({head.effect:+.2f}, most of all from the subject" in story
    )
    assert (
        f"subject costs most around layer {int(subject.argmin())} ({subject.min():+.0%})" in story
        and "relation arrives first" in story
    )
    restored, severed = (
        result.traces["resid"].indirect_effect[1],
        result.traces["mlp severed"].indirect_effect[0],
    )
    last = max(layer for layer, effect in enumerate(restored) if effect >= restored.max() / 2)
    assert (
        f"layer {last} it brings back {restored[:last].mean():+.3f} on average: {severed[:last].mean():+.3f}"
        in story
    )
    assert "The subject is one token" in story
    assert all(part.settings["bos"] for part in (result.lens, result.knowledge, *result.traces.values()))
    assert "no evidence of recall" in repr(
        rr.dissect(gpt2, "Paris is the capital of", subject="Paris", target="Peru", samples=1)
    )


def test_head_correlations_equal_scipys_and_the_controls_remove_what_they_should():
    generator = np.random.default_rng(0)
    by_head, by_prompt, by_layer = (
        torch.from_numpy(generator.normal(size=size)) for size in ((1, 6, 20), (30, 6, 20), (1, 6, 1))
    )
    noise = torch.from_numpy(generator.normal(size=(30, 6, 20)))
    for shared, kept in ((by_prompt, [False, False]), (by_head, [False, True]), (3 * by_layer, [True, True])):
        scores = {"a": shared + 0.5 * noise, "b": shared + 0.5 * noise.flip(0, 2)}
        true, *controls = correlations(scores, generator)["spearman"][:3]
        each = [
            stats.spearmanr(a.flatten(), b.flatten()).statistic for a, b in zip(*scores.values(), strict=True)
        ]
        assert true == pytest.approx(np.mean(each)) and [control > true / 2 for control in controls] == kept


def test_probe_against_model_puts_the_three_analyses_side_by_side(model):
    recall = rr.extract(model, FACTS, layout="plain")
    probe = rr.fit_probe(recall, probe="ridge", scannable=False)
    scores, example = rr.probe_against_model(probe, recall[:3]).scores, recall.examples[0]
    asked = dict(prompt=FACTS.prompts()[0], subject=example.subject, target=example.object, bos=None)
    assert_near(scores["head_score"][0], probe.explain(example).head_scores, 1e-3)
    assert_near(scores["direct_effect"][0], rr.direct_effects(model, **asked).head_effects[0], 1e-3)
    assert_near(
        scores["restoration"][0],
        rr.trace(model, **asked, kind="head", measure="log_prob", samples=3).indirect_effect,
        1e-2,
    )


def test_planted_failures_are_told_apart(gpt2):
    pairs = [
        "Paris",
        "France",
        "Tokyo",
        "Japan",
        "Cairo",
        "Egypt",
        "Moscow",
        "Russia",
        "Madrid",
        "Spain",
        "Athens",
        "Greece",
        "Warsaw",
        "Poland",
        "Dublin",
        "Ireland",
    ]
    rows = [
        {"subject": city, "object": land, "relation": "in"}
        for city, land in zip(pairs[::2], pairs[1::2], strict=True)
    ]
    facts = rr.load_facts(rows, templates=["[X] is the capital of", "[X] is a city in"])

    def towards(layer, text, other):
        own, wanted = (
            gpt2.activations(f"<|endoftext|>{each}", "resid", layer=layer)[-1] for each in (text, other)
        )
        return rr.Steer(layer, wanted - own, token=text)

    edited = gpt2.with_edits(
        towards(2, "Athens", "Table"),
        towards(6, "Madrid is the capital of", "Madrid was founded in the year"),
        rr.Steer(
            11, 20 * gpt2.lens.W_U[:, gpt2.tokenizer.encode(" Peru").ids[0]], token="Cairo is the capital of"
        ),
    )
    found = rr.diagnose(edited, facts, subjects=["Athens", "Madrid", "Cairo"]).facts
    assert dict(zip(found["subject"], found["cause"], strict=True)) == {
        "Athens": "subject lacks the attribute",
        "Madrid": "prompt fails to pose the relation",
        "Cairo": "extracted, then outvoted",
    }
    assert list(rr.diagnose(edited, facts[5:6]).facts["cause"]) == ["unclear"]
