"""What counts as a right answer, and what it is compared with."""

import math

import pytest
import torch
from tiny import make_hf, make_tokenizer, next_log_probabilities

import relrecall as rr
from relrecall.datasets.mentions import is_inside_word


def facts_of(*rows):
    table = [dict(zip(("subject", "object", "relation"), row, strict=True)) for row in rows]
    return rr.load_facts(table, templates={relation: ["[X] is in", "[X] lies in"] for *_, relation in rows})


def test_a_relation_with_one_candidate_has_no_accuracy_and_baselines_stand_beside_the_rest(model, tmp_path):
    rows = [
        ("Oslo", "Mars", "one"),
        ("Lima", "Peru", "two"),
        ("Cusco", "Peru", "two"),
        ("Riga", "Latvia", "two"),
    ]
    result = rr.load(rr.knowledge(model, facts_of(*rows)).save(tmp_path))
    one, two = result.relations.to_dict("records")
    assert all(math.isnan(one[name]) for name in ("accuracy", "consistency", "consistent_accuracy", "chance"))
    assert (two["chance"], two["commonest"]) == pytest.approx((1 / 2, 2 / 3))
    mean = result.intervals.query("relation == 'mean over relations' and metric == 'accuracy'")
    assert list(mean["value"]) == [two["accuracy"]]
    assert "Oslo" not in {fact.subject for fact in result.known(by="candidate")}
    assert "66.7%" in result._repr_html_() and "no wrong candidate" in result._repr_html_()


@pytest.mark.parametrize("fast", [True, False])
def test_a_candidate_that_begins_another_is_scored_with_its_end(model, fast):
    tokenizer, hf = make_tokenizer(), make_hf("llama")
    start, ids = len(tokenizer("<s>Oslo is in").input_ids), tokenizer("<s>Oslo is in the").input_ids
    by_token = next_log_probabilities(hf, ids)
    of_word = float(by_token[start - 1 : -1].gather(1, torch.tensor(ids[start:])[:, None]).sum().exp())
    (longer,) = tokenizer(" of").input_ids
    texts = {token: tokenizer.decode([token]) for token in range(hf.config.vocab_size)}
    ends = [token for token, text in texts.items() if not is_inside_word(f"a{text}", 1) and token != longer]
    fact = rr.Fact("Oslo", "the", "r", "Oslo is in", candidates=("the", "the of Norway"))
    (row,) = rr.knowledge(model, [fact], fast=fast).prompts.itertuples()
    assert row.probability == pytest.approx(of_word, rel=1e-3)
    assert row.candidate_probability == pytest.approx(
        of_word * float(by_token[-1, ends].exp().sum()), rel=1e-3
    )


def test_a_word_that_goes_on_is_not_said_and_an_alias_is(gpt2):
    prompt = "He flew to Lagos,"
    assert gpt2.generate(prompt, 1, bos=True) == " Nigeria"
    facts = [
        rr.Fact("Lagos", "Niger", "a", prompt, candidates=("Niger", "Nigeria")),
        rr.Fact("Lagos", "Naija", "b", prompt, aliases=("Nigeria",), candidates=("Naija", "Peru")),
        rr.Fact("Leonardo", "Vin", "c", "The Mona Lisa was painted by Leonardo da"),
    ]
    table = rr.knowledge(gpt2, facts).prompts
    assert list(table["is_top"]) == [False, True, False] and table["rank"][2] == 1
    assert list(table["candidate"][:2]) == ["Nigeria", "Peru"]


def test_the_commonest_object_is_the_whole_relations_and_not_the_drawn_facts(model):
    rows = [{"subject": f"Oslo {n}", "object": name, "relation": "r"} for n, name in enumerate("AAABBC")]
    facts = rr.load_facts(rows, templates=["[X] is in"])
    assert list(rr.knowledge(model, facts[2:]).relations["commonest"]) == [1 / 4]
    assert list(rr.knowledge(model, facts[3:4] + facts[4:]).relations["commonest"]) == [2 / 3]  # a new set
