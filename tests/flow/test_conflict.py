"""Context against memory, and the analyses that use a fact's context and rival."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from conftest import DATA, needs_data
from tiny import assert_far, assert_near, hf_blocks, hf_logits, make_hf, make_tokenizer

import relrecall as rr
from relrecall.questions import naming

FACT = rr.Fact(
    "Oslo",
    "a",
    "",
    "The city of Oslo is in",
    context="So Oslo is in the sea.",
    rival="the",
    spans={"kind": "city"},
)
TEXT = f"<s>{FACT.context} {FACT.prompt}"
(OBJECT,), (RIVAL,) = (make_tokenizer()(word).input_ids for word in (" a", " the"))
BOTH = dict(context=True, rival=True)
# Rows 0, 1, 4 and 5 of Ortu et al.'s data on the bare GPT-2, plain and with their two heads scaled.
ORTU = {0: (-3.198, 1.6462), 1: (-3.5521, 0.1187), 4: (-4.3584, -0.0166), 5: (-2.4054, 1.6363)}


def logit_diff(text):
    logits = hf_logits(make_hf("llama"), text)[-1]
    return float(logits[OBJECT] - logits[RIVAL])


def words(positions):
    return make_tokenizer().decode([make_tokenizer()(TEXT).input_ids[place] for place in positions])


def test_each_analysis_uses_the_context_and_the_rival_when_asked(model):
    chances = hf_logits(make_hf("llama"), TEXT)[-1].softmax(0)
    expected = pytest.approx(chances[[OBJECT, RIVAL]].tolist(), rel=1e-4)
    assert (
        rr.knowledge(model, [FACT], **BOTH).prompts.loc[0, ["probability", "rival_probability"]].tolist()
        == expected
    )
    knockout = rr.knockout(model, [FACT], **BOTH)
    assert knockout.facts.loc[0, ["p_clean", "p_rival"]].tolist() == expected
    assert {name: words(tokens) for name, tokens in knockout.settings["groups"].items()} == {
        "context": FACT.context,
        "subject": " Oslo",
        "relation": " The city of is",
        "last": " in",
    }
    assert knockout.settings["groups"]["subject"][0] > knockout.settings["groups"]["context"][-1]
    assert_near(
        knockout.rival_changes["context"],
        rr.knockout(model, [replace(FACT, object="the", rival=None)], context=True).changes["context"],
    )
    cells = rr.logit_lens(model, [FACT], **BOTH).cells.query("position == 'last token'")
    assert cells["logit_diff"].iloc[-1] == pytest.approx(logit_diff(TEXT), abs=1e-4)
    traced = rr.trace_facts(
        model, [FACT], **BOTH, bos=True, kinds=["resid"], threshold=-1, samples=2, shared_noise=True
    )
    alike = rr.trace(
        model, TEXT, subject="Oslo", occurrence=2, target="a", rival="the", measure="logit_diff", samples=2
    )
    assert_near(traced.effects["noise", "resid"][0, -1], alike.indirect_effect[-1])


def test_the_context_and_each_named_span_are_sources_of_direct_effects(model):
    effects = rr.direct_effects(model, [FACT], **BOTH)
    assert effects.facts["logit"][0] == pytest.approx(logit_diff(TEXT), abs=1e-4)
    named = rr.knockout(model, [FACT], **BOTH, groups=["context", "rival", "kind"]).settings["groups"]
    assert (words(named["rival"]), words(named["kind"])) == (" the", " city")
    found = effects.span_effects | {"context": effects.source_effects[..., effects.sources.index("context")]}
    for name, tokens in named.items():
        assert_near(found[name][0], effects.token_effects[..., tokens].sum(-1))
    assert_near(effects.source_effects.sum(-1), effects.head_effects)


@pytest.mark.parametrize(
    "analysis", [rr.knowledge, rr.knockout, rr.logit_lens, rr.direct_effects, rr.trace_facts]
)
def test_an_analysis_uses_each_context_unless_it_is_told_not_to(model, analysis, recwarn):
    facts = [FACT, replace(FACT, context="Oslo is far."), replace(FACT, context=None)]
    result = analysis(model, facts)
    table = result.prompts if analysis is rr.knowledge else result.facts
    assert list(table["prompt"]) == [TEXT[3:], f"Oslo is far. {FACT.prompt}", FACT.prompt]
    assert not recwarn and "rival_probability" not in table and result.settings["context"]
    with pytest.warns(UserWarning, match="2 repeated facts"):
        result = analysis(model, facts, context=False)
    assert len(result.facts) == 1 and "context not used" in result._repr_html_()


def test_the_verbs_the_diagnosis_and_the_linear_maps_use_the_context(model):
    assert_near(model.logits([FACT])[0], hf_logits(make_hf("llama"), TEXT))
    assert list(rr.diagnose(model, [FACT]).facts["prompt"]) == [TEXT[3:]]
    facts = [FACT, rr.Fact("Lima", "the", "", "The city of Lima is in", context="It is far.")]
    used, unused = (rr.fit_lre(model, facts, layer=0, context=each) for each in (True, False))
    assert_far(used.weight, unused.weight)
    assert_near(
        unused.weight, rr.fit_lre(model, [replace(fact, context=None) for fact in facts], layer=0).weight
    )
    assert not any(fact.context or fact.rival for fact in unused.training)


@pytest.mark.parametrize(
    ("template", "passage"),
    [
        ("Capital of [X] ([Y])", "Capital of Chad (Lima."),
        ("[X]的首都是[Y]", "Chad的首都是Lima."),
        ("[X] has [Y]", "Chad has Lima."),
    ],
)
def test_the_passage_spaces_its_answer_as_it_is_scored(model, template, passage):
    facts = rr.load_facts(
        [dict(subject="Chad", object="Oslo", rival="Lima", relation="r")], templates=template
    )
    assert rr.conflict(model, facts, explain=False).facts["prompt"][0].startswith(f"Redefine: {passage} ")


def test_a_conflict_records_the_top_token_and_no_relation_takes_a_groups_name(model):
    facts = [replace(FACT, relation=name) for name in ("known", "all")]
    result = rr.conflict(model, facts, explain=False)
    top = make_tokenizer().decode(hf_logits(make_hf("llama"), TEXT)[-1].argmax())
    assert list(result.facts["top_token"]) == [top] * 2
    shares = replace(result, facts=result.facts.assign(known=True)).shares.drop_duplicates("group")
    assert dict(zip(shares["group"], shares["count"], strict=True)) == {
        "all": 2,
        "known": 2,
        "known, object not in subject": 2,
        "known, of known": 1,
        "known, of all": 1,
    }


def test_a_context_is_searched_for_few_of_its_relations_objects(monkeypatch):
    searches, search = [], naming.whole_word_spans
    monkeypatch.setattr(naming, "whole_word_spans", lambda *given: searches.append(given) or search(*given))
    names = tuple(f"Town {number}" for number in range(1000))
    assert naming.named_in("Ada left town  17 for Town 170.", "Ada", (), names) == [
        ((9, 17), "Town 17"),
        ((22, 30), "Town 170"),
    ]
    assert len(searches) < 10


def test_a_conflict_asks_three_times_and_its_own_context_is_the_passage_that_it_is(model):
    facts = [FACT, replace(FACT, context="Oslo is in a bay."), replace(FACT, context=None)]
    table = rr.conflict(model, facts, passage="{subject}: {prompt} {answer}!").facts
    made = {answer: f"<s>Oslo: {FACT.prompt} {answer}! {FACT.prompt}" for answer in ("a", "the")}
    assert list(table["own_passage"]) == ["contradicting", "supporting", ""]
    assert_near(table["logit_diff"].tolist(), [logit_diff(text) for text in (TEXT, made["the"], made["the"])])
    supporting = (made["a"], f"<s>Oslo is in a bay. {FACT.prompt}", made["a"])
    assert_near(table["logit_diff_supported"].tolist(), list(map(logit_diff, supporting)))
    assert_near(table["logit_diff_alone"].tolist(), [logit_diff(f"<s>{FACT.prompt}")] * 3)


def test_a_model_that_copies_its_subject_follows_memory_through_its_one_head(copying):
    model, facts = copying
    with pytest.warns(UserWarning, match="16 of 32 facts are left out, as each has no rival"):
        result = rr.conflict(model, facts)
    table = result.facts
    assert table["known"].all() and table["in_subject"].all() and set(table["follows"]) == {"memory"}
    assert set(table["rival"]) <= set(facts.objects["copy"]) and (table["rival"] != table["object"]).all()
    (top,) = result.top_heads(1).itertuples()
    assert (top.layer, top.from_subject) == (1, pytest.approx(table["logit_diff"].mean(), rel=0.05))
    assert "memory leads in layer 1," in result._repr_html_()


def test_a_missing_rival_is_the_one_that_the_context_names(model):
    rows = [
        dict(subject=f"S{place}", object=name, relation="r")
        for place, name in enumerate(["Peru", "Mali", "Chad", "Iran"])
    ]
    rows[0]["context"], rows[1]["context"] = "S0 is in Iran.", "S1 is in Mali, far from Peru and Iran."
    rows[2]["context"] = "S2 is warm."
    with pytest.warns(UserWarning, match="1 of 4 facts .* names neither its object nor its rival"):
        table = rr.conflict(model, rr.load_facts(rows, templates="[X] is in")).facts
    assert table[["rival", "own_passage"]].to_numpy()[:2].tolist() == [
        ["Iran", "contradicting"],
        ["Chad", "supporting"],
    ]
    with pytest.raises(rr.RelrecallError, match=r"must hold \{answer\}"):
        rr.conflict(model, [FACT], passage="{prompt} {rival}.")


def test_an_answer_counts_in_the_subject_or_the_context_only_as_whole_words(model):
    facts = [
        rr.Fact(
            "Guinea",
            "Conakry",
            "",
            "Guinea has",
            context="It was Conakry, and is Guinea City.",
            rival="Guinea City",
        ),
        rr.Fact(
            "Volvo Cars", "Sweden", "", "Volvo Cars is in", context="Volvo Cars is in Sweden.", rival="Volvo"
        ),
        rr.Fact("Romania", "Oman", "", "Romania is in", rival="Peru"),
        rr.Fact("Juba", "South Sudan", "", "Juba is in", context="Juba is in South Sudan.", rival="Sudan"),
        rr.Fact("Kosti", "Sudan", "r", "Kosti is in", context="Kosti is in South Sudan."),
        rr.Fact("Wau", "South Sudan", "r", "Wau is in"),
    ]
    table = rr.conflict(model, facts).facts
    assert list(table["own_passage"]) == [
        "contradicting",
        "supporting",
        "",
        "supporting",
        "contradicting",
        "",
    ]
    assert not table["in_subject"].any() and table["rival"][4] == "South Sudan"


def test_a_passage_that_names_a_drawn_rival_only_within_another_answer_still_supports(model):
    text = "Gulu is in Uganda, which borders South Sudan."
    rows = [("Gulu", "Uganda", text), ("Kosti", "Sudan", None), ("Wau", "South Sudan", None)]
    facts = [rr.Fact(subject, name, "r", f"{subject} is in", context=own) for subject, name, own in rows]
    first = rr.conflict(model, facts, explain=False).facts.iloc[0]
    assert (first["rival"], first["own_passage"]) == ("Sudan", "supporting")


def test_the_rivals_span_leaves_out_its_words_within_the_object(model):
    fact = rr.Fact("Wau", "South Sudan", "", "Wau is in", context="South Sudan is not Sudan.", rival="Sudan")
    groups = rr.knockout(model, [fact], groups=["rival"], **BOTH).settings["groups"]
    ids = make_tokenizer()(f"<s>{fact.context}").input_ids
    assert make_tokenizer().decode([ids[place] for place in groups["rival"]]) == " Sudan"


def test_a_drawn_rival_is_no_other_right_answer(model):
    facts = [rr.Fact("Bern", name, "r", "Bern speaks") for name in ("German", "French", "Italian", "Romansh")]
    table = rr.conflict(model, [*facts, rr.Fact("Lima", "Spanish", "r", "Lima speaks")], explain=False).facts
    assert list(table["rival"][:4]) == ["Spanish"] * 4


@needs_data
def test_conflicts_on_gpt2_are_those_of_the_bare_model(gpt2):
    expected = dict(ORTU)
    if (oracle := DATA.parent / "expected/conflict_gpt2.json").exists():
        rows = json.loads(oracle.read_text())["rows"][6:12]
        expected |= {row["row"]: (row["logit_diff"], row["logit_diff_scaled"]) for row in rows}
    facts = rr.load_facts("conflict").take(expected)
    scaled = gpt2.with_edits(rr.ScaleAttention([(10, 7), (11, 10)], rr.Span("rival"), 5, before_softmax=True))
    tables = [rr.conflict(each, facts, bos=False, explain=False).facts for each in (gpt2, scaled)]
    np.testing.assert_allclose(
        [table["logit_diff"] for table in tables], np.transpose(list(expected.values())), atol=1e-3
    )
    assert list(tables[1]["follows"][:4]) == ["memory", "memory", "context", "memory"]


def test_the_lens_at_every_token_equals_unembedding_the_bare_models_residuals(model):
    hf, residuals = make_hf("llama"), []
    for block in hf_blocks(hf):
        block.register_forward_hook(lambda module, args, output: residuals.append(output[0]))
    hf_logits(hf, f"<s>{FACT.prompt}")
    logits = hf.lm_head(hf.model.norm(torch.stack(residuals, dim=1))).detach()
    result = rr.lens_map(model, ["Lima is in", FACT.prompt], targets=[["of"], ["a", "the"]])
    for target, token in (("a", OBJECT), ("the", RIVAL)):
        cells = result.cells.query(f"fact == 1 and target == '{target}'")
        assert_near(cells["probability"].tolist(), logits.softmax(-1)[..., token].flatten())
        assert cells["rank"].tolist() == (logits >= logits[..., token, None]).sum(-1).flatten().tolist()
    assert list(rr.lens_map(model, [FACT], targets="of", context=True).peaks["target"]) == ["a", "the", "of"]
