"""Every analysis poses one prompt in one way."""

import warnings
from dataclasses import replace

import pandas as pd
import pytest
import torch
from tiny import adopt, assert_far, assert_near, make_hf, make_tokenizer, next_log_probabilities

import relrecall as rr

PROMPT, SUBJECT = "The city of Oslo is in", "Oslo"
FACT = rr.Fact(SUBJECT, "the north", "r", PROMPT)


def chance(text, answer):
    tokenizer = make_tokenizer()
    start, ids = len(tokenizer(text).input_ids), tokenizer(text + answer).input_ids
    by_token = next_log_probabilities(make_hf("llama"), ids[:-1])[start - 1 :]
    return float(by_token.gather(1, torch.tensor(ids[start:])[:, None]).sum().exp())


def probabilities(model, **framing):
    asked = dict(subject=SUBJECT, target=FACT.object, **framing)
    return [
        rr.trace(model, PROMPT, samples=1, **asked).p_clean,
        rr.trace_facts(model, [FACT], kinds=[], **framing).facts["p_clean"][0],
        rr.knowledge(model, [FACT], **framing).prompts["probability"][0],
        rr.knockout(model, PROMPT, **asked).facts["p_clean"][0],
        rr.logit_lens(model, PROMPT, **asked).facts["whole_probability"][0],
        rr.direct_effects(model, [FACT], **framing).facts["whole_probability"][0],
        rr.dissect(model, PROMPT, samples=1, **asked).knowledge.prompts["probability"][0],
        rr.repair(model, [(PROMPT, "Oslo is in", FACT.object)], **framing).pairs["p_base"][0],
    ]


@pytest.mark.parametrize(
    ("framing", "opening"),
    [
        ({"bos": True}, "<s>"),
        ({"bos": False}, ""),
        ({"bos": None, "chat": "Go on."}, "<s><|user|>user\nGo on.<|end|>\n<|user|>assistant\n"),
    ],
)
def test_a_models_framing_binds_every_analysis_and_verb_and_a_calls_own_wins(framing, opening):
    model = adopt(make_hf("llama"), **framing)
    expected = pytest.approx([chance(opening + PROMPT, " the north")] * 8, rel=1e-3)
    assert probabilities(model) == expected
    assert probabilities(model.with_framing(bos="</s>", chat=True), **{"chat": False} | framing) == expected
    bare = next_log_probabilities(make_hf("llama"), make_tokenizer()(opening + PROMPT).input_ids)
    assert_near(model.with_edits(rr.Steer(0, torch.zeros(32))).logits(PROMPT).log_softmax(-1), bare)
    recall = rr.extract(model, [FACT], layout="plain")
    assert (recall.prompts[0].token_ids[0] == 0) == (framing["bos"] is True)


def test_a_list_of_prompts_equals_each_alone(model):
    asked = dict(prompt=[PROMPT, "Lima is in"], subject=["Oslo", "Lima"], target=["Norway", None])
    each = [dict(zip(asked, values, strict=True)) for values in zip(*asked.values(), strict=True)]
    for analysis in (rr.knockout, rr.logit_lens, rr.direct_effects):
        alone = pd.concat([analysis(model, **one, cache=False).facts for one in each], ignore_index=True)
        pd.testing.assert_frame_equal(analysis(model, **asked, cache=False).facts, alone, rtol=1e-3)
    for together, one in zip(rr.trace(model, **asked, samples=2, cache=False), each, strict=True):
        assert_near(together.p_restored, rr.trace(model, **one, samples=2, cache=False).p_restored)
    assert len(rr.dissect(model, **asked | {"target": ["Norway", "Peru"]}, samples=1).lens.facts) == 2
    with pytest.raises(rr.RelrecallError, match="one for each prompt"):
        rr.logit_lens(model, asked["prompt"], target=["a", "b", "c"])


def test_a_text_is_a_prompt_unless_it_names_a_file(model, tmp_path):
    prompt = "The settings of npm are in package.json"
    with pytest.raises(rr.RelrecallError, match=r"There is no file.*target="):
        rr.logit_lens(model, prompt)
    assert rr.logit_lens(model, prompt, target="and").facts["prompt"][0] == prompt
    files = [tmp_path / "my facts.csv", tmp_path / "more.csv"]
    for path, city in zip(files, ("Oslo", "Lima"), strict=True):
        path.write_text(f"subject,object,prompt\n{city},Peru,{city} is in\n")
    assert list(rr.logit_lens(model, list(map(str, files))).facts["subject"]) == ["Oslo", "Lima"]
    with pytest.warns(UserWarning, match="Nothing fills {city}"):
        rr.logit_lens(model, "{city} is in")


def test_whole_reads_every_token_and_a_sentence_says_what_was_read(model):
    first, whole = (rr.logit_lens(model, PROMPT, target="Reykjavik", whole=each) for each in (False, True))
    assert whole.facts["probability"][0] == pytest.approx(chance(f"<s>{PROMPT}", " Reykjavik"), rel=1e-3)
    token = first.facts["token"][0]
    assert first.facts["probability"][0] == pytest.approx(chance(f"<s>{PROMPT}", token), rel=1e-3)
    assert "The answer ends" in repr(whole) and f"The answer's {token!r} ends" in repr(first)
    ids = make_tokenizer()(" Reykjavik").input_ids
    by_token = [
        rr.direct_effects(model, PROMPT + make_tokenizer().decode(ids[:place]), target=[token]).head_effects
        for place, token in enumerate(ids)
    ]
    assert_near(rr.direct_effects(model, PROMPT, target=ids, whole=True).head_effects, sum(by_token), 1e-3)


def test_the_template_decides_the_space_before_an_object(model):
    facts = rr.load_facts(
        [dict(subject="Madrid", object="Espagne", relation="r")], templates="[X] est de l'[Y]."
    )
    expected = pytest.approx(chance("<s>Madrid est de l'", "Espagne"), rel=1e-3)
    assert rr.knowledge(model, facts).prompts["probability"][0] == expected
    assert rr.knockout(model, facts).facts["p_clean"][0] == expected
    assert rr.trace_facts(model, facts, kinds=[], bos=True).facts["p_clean"][0] == expected
    mixed = rr.load_facts(facts, templates=["[X] est de l'[Y].", "[X], ville de l'[Y].", "[X] est en [Y]."])
    with pytest.warns(UserWarning, match="spaces its object otherwise"):
        assert set(rr.consistency(model, mixed, samples=1).pairs["prompt"]) == {"Madrid, ville de l'"}


def test_a_fact_that_names_its_subject_twice_takes_the_mention_asked_for(model):
    prompt = "Oslo is big, and Oslo is in"
    facts = [rr.Fact("Oslo", "Norway", "r", prompt)]
    typed = [rr.knockout(model, prompt, subject="Oslo", target="Norway", occurrence=each) for each in (1, 2)]
    assert_far(*(each.change["subject"] for each in typed))
    for analysis in (rr.knockout, rr.knowledge, rr.conflict):
        with pytest.raises(rr.RelrecallError, match=r"more than once.*occurrence="):
            analysis(model, [replace(facts[0], rival="Peru")])
    assert model.generate(facts, 1) == [model.generate(prompt, 1)]
    marked = [replace(facts[0], subject_offset=0)]
    assert rr.knockout(model, marked).settings["groups"] == typed[0].settings["groups"]
    with warnings.catch_warnings(action="error"):
        assert rr.knockout(model, facts, occurrence=2).settings["groups"] == typed[1].settings["groups"]
        effects = rr.trace_facts(model, facts, kinds=[], occurrence=2, shared_noise=True).facts[
            "total_effect"
        ]
    traced = rr.trace(model, prompt, subject="Oslo", target="Norway", occurrence=2)
    assert effects[0] == pytest.approx(traced.total_effect, rel=1e-3)
    with pytest.raises(rr.RelrecallError, match="occurs 2"):
        rr.knowledge(model, facts, occurrence=3)
