"""ScaleHeads and ScaleAttention, against attention that is written out on the bare model."""

import pytest
import torch
from tiny import assert_far, assert_near, hf_blocks, make_hf, make_tokenizer
from transformers import AttentionInterface

import relrecall as rr
from relrecall.probing.activations.recall import questions_of

HEADS = [(0, 1), (1, 2), (1, 3)]
FACT = rr.Fact(
    "Oslo",
    "Norway",
    "",
    "The city of Oslo is in",
    context="Oslo is in Tanzania.",
    rival="Tanzania",
    spans={"kind": "city"},
)
TEXT = f"<s>{FACT.context} {FACT.prompt}"
ENCODED = make_tokenizer()(TEXT)
IDS = ENCODED.input_ids
RIVAL = sorted({ENCODED.char_to_token(TEXT.index("Tanzania") + place) for place in range(8)})
CITY = ENCODED.char_to_token(TEXT.index("city") + 3)
CONTEXT = dict(context=True, rival=False)


def scaled_bare_model(queries, keys, factor, before_softmax):
    def attend(module, query, key, value, attention_mask, scaling, **_):
        key, value = (each.repeat_interleave(2, dim=1) for each in (key, value))
        factors = torch.ones(4, query.shape[2], key.shape[2])
        for layer, head in HEADS:
            for place in queries if layer == module.layer_idx else ():
                factors[head, place, keys] = factor
        scores = query @ key.mT * scaling * (factors if before_softmax else 1)
        pattern = (scores + torch.full_like(factors, -torch.inf).triu(1)).softmax(-1)
        return ((pattern * (1 if before_softmax else factors)) @ value).transpose(1, 2), None

    AttentionInterface.register("scaled", attend)
    hf = make_hf("llama")
    hf.config._attn_implementation = "scaled"
    return hf


def last_logits(hf):
    return hf(torch.tensor([IDS])).logits[0, -1].detach()


def probability(model):
    return rr.knockout(model, [FACT], **CONTEXT).facts["p_clean"][0]


def bare_probability(hf):
    target = make_tokenizer()(" Norway").input_ids
    chances = hf(torch.tensor([IDS + target[:-1]])).logits[0, len(IDS) - 1 :].detach().softmax(-1)
    return float(chances[range(len(target)), target].prod())


@pytest.mark.parametrize(
    ("options", "queries", "factor"),
    [
        (dict(before_softmax=True), [len(IDS) - 1], 5),
        (dict(), [len(IDS) - 1], 5),
        (dict(before_softmax=True, token=None), [slice(None)], 0),  # the causal mask must survive
        (dict(token=rr.Span("kind")), [CITY], 9),
    ],
)
def test_scaled_attention_equals_the_bare_models(model, options, queries, factor):
    assert len(RIVAL) > 1
    edited = model.with_edits(rr.ScaleAttention(HEADS, rr.Span("rival"), factor, **options))
    expected = bare_probability(scaled_bare_model(queries, RIVAL, factor, options.get("before_softmax")))
    assert probability(edited) == pytest.approx(expected, rel=1e-4, abs=0)
    assert probability(model) != pytest.approx(expected, rel=1e-3, abs=0)


def test_attention_to_a_text_is_scaled_in_every_step_of_generation(model):
    for to, keys in (("Tanzania", RIVAL), (RIVAL[0], RIVAL[:1])):  # a position lets earlier keys be kept
        hf, ids = scaled_bare_model([slice(None)], keys, 30, False), list(IDS)
        for _ in range(4):
            ids.append(int(hf(torch.tensor([ids])).logits[0, -1].argmax()))
        edited = model.with_edits(rr.ScaleAttention(HEADS, to, 30, token=None))
        assert edited.generate(TEXT, 4) == make_tokenizer().decode(ids[len(IDS) :]) != model.generate(TEXT, 4)


@pytest.mark.parametrize(("token", "places"), [(None, slice(None)), (rr.Span("last"), -1)])
def test_scaled_heads_equal_the_bare_models(model, token, places):
    hf = make_hf("llama")
    for layer, head in HEADS:
        factors = torch.ones(len(IDS), 4, 8)
        factors[places, head] = -2
        hf_blocks(hf)[layer].self_attn.o_proj.register_forward_pre_hook(
            lambda module, args, factors=factors: args[0] * factors.flatten(1)
        )
    edited = model.with_edits(rr.ScaleHeads(HEADS, -2, token=token))
    assert_near(edited.logits(TEXT, last=True), last_logits(hf))
    effects = rr.direct_effects(edited, TEXT, target=[7], by_source=token is None)
    assert effects.facts["logit"][0] == pytest.approx(
        float(last_logits(hf)[7] - last_logits(hf).mean()), abs=1e-4
    )


def test_a_fast_trace_scales_attention_to_keys_that_it_does_not_run_again(model, tmp_path):
    edits = (rr.ScaleAttention(HEADS, 2, 9, before_softmax=True), rr.ScaleHeads(HEADS[:1], 2, token="city"))
    asked = dict(prompt=FACT.prompt, subject="Oslo", target=[7], samples=2, measure="log_prob")
    fast, plain = (rr.trace(model.with_edits(*edits), **asked, fast=fast) for fast in (True, False))
    assert_near(fast.indirect_effect, plain.indirect_effect, 1e-3)
    assert_far(fast.indirect_effect, rr.trace(model.with_edits(edits[1]), **asked).indirect_effect)
    assert rr.load(fast.save(tmp_path)).edits == edits


def test_a_span_that_no_prompt_has_is_pointed_out_and_a_table_names_heads(model):
    top = rr.direct_effects(model, FACT.prompt).top_heads(2)
    edit = rr.ScaleAttention(top, rr.Span("rivl"), 5)
    assert edit.heads == tuple(zip(top["layer"], top["head"], strict=True))
    with pytest.warns(UserWarning, match="names Span.'rivl'. changes nothing"):
        assert probability(model.with_edits(edit)) == pytest.approx(probability(model), rel=1e-5, abs=0)


@pytest.mark.parametrize("span", ["subject", "relation"])
def test_probing_scales_the_attention_to_every_token_of_a_span(model, span):
    edited = model.with_edits(rr.ScaleAttention([(1, 2)], rr.Span(span), 5))
    subjects, prompt = ("New York City", "York City"), "New York City is in"
    rows = [dict(text=f"{prompt} Peru", subject=subject, object="Peru") for subject in subjects]
    found = rr.extract(edited, rows, layout="plain", bos=True).features("z")
    for own, subject in zip(found, subjects, strict=True):
        expected = edited.activations(rr.Fact(subject, "Peru", "", prompt), "z", bos=True)[:, -1]
        assert_near(own, expected)


def test_extraction_and_the_analyses_of_its_examples_name_the_same_spans(recall):
    assert {example.order for example in recall.examples[:40]} == {"subject-first", "object-first"}
    for prompt, question in zip(recall.prompts[:40], questions_of(recall[:40]), strict=True):
        assert prompt.path.spans == {name: question.path().spans[name] for name in prompt.path.spans}
