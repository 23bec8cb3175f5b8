"""Sets of facts and of examples that are added or multiplied. The rows are model-written."""

from dataclasses import replace

import pandas as pd
import pytest

import relrecall as rr
from relrecall.datasets.fact_sources import as_facts


def facts_of(template, **objects):
    rows = [{"subject": subject, "object": name, "relation": "in"} for subject, name in objects.items()]
    return rr.load_facts(rows, templates=template)


ENGLISH = facts_of("[X] lies in [Y].", Oban="Scotland", Nice="France")
GERMAN = facts_of("[X] liegt in [Y].", Oban="Schottland", Nizza="Frankreich")


def test_each_set_keeps_its_templates_and_candidates():
    with pytest.warns(UserWarning, match="other templates.*'in #2'"):
        joined = ENGLISH + GERMAN[:1]
    assert joined.prompts() == ["Oban lies in", "Nice lies in", "Oban liegt in"]
    assert joined.objects == {"in": ("France", "Scotland"), "in #2": ("Frankreich", "Schottland")}
    with pytest.warns(UserWarning, match="'in #2'"):
        again = joined + GERMAN[1:]
    assert [fact.relation for fact in again] == ["in", "in", "in #2", "in #2"]


def test_a_new_name_is_none_that_either_set_uses():
    french = facts_of("[X] est en [Y].", Nice="France")
    with pytest.warns(UserWarning, match="other templates"):
        joined = french + (ENGLISH + GERMAN)
    assert joined.prompts() == french.prompts() + ENGLISH.prompts() + GERMAN.prompts()


def test_sets_with_the_same_templates_pool_their_candidates():
    more = facts_of("[X] lies in [Y].", Cork="Ireland", Pisa="Italy")
    assert (ENGLISH[:1] + more[:1]).objects == {"in": ("France", "Ireland", "Italy", "Scotland")}
    loose = [rr.Fact("Cork", "Ireland", "in")]
    for joined in (ENGLISH + loose, loose + ENGLISH):
        assert joined.objects == {"in": ("France", "Ireland", "Scotland")}
        assert "Cork lies in" in joined.prompts()


def test_own_prompts_do_not_hide_the_other_sets_templates():
    own = rr.load_facts([rr.Fact("Cork", "Ireland", "in", "Cork is a city of")])
    assert (own + ENGLISH).prompts() == ["Cork is a city of", "Oban lies in", "Nice lies in"]


def test_a_sum_names_both_sources():
    assert (rr.load_facts("sample") + ENGLISH).settings["data"] == "sample, list"
    assert (ENGLISH[:1] + ENGLISH[1:]).settings["data"] == "list"


def test_a_sum_keeps_the_counts_of_two_sources_with_one_name():
    rows = [dict(subject="Cork", object=name, relation="in") for name in ("Ireland", "Ireland", "")]
    faulty = rr.load_facts(rows, templates="[X] lies in [Y].", skip_bad_rows=True)
    joined = ENGLISH + faulty
    assert (joined.skipped, joined.left_out) == (faulty.skipped, faulty.left_out)
    assert joined.settings["skipped_rows"] == 1 and joined.settings["subset_of"] == 3
    again = replace(faulty, settings=faulty.settings | {"selection": "some"}) + faulty
    assert (again.skipped, again.left_out, again.settings["subset_of"]) == (
        faulty.skipped,
        faulty.left_out,
        1,
    )
    other_file = replace(faulty, settings=faulty.settings | {"data": "other.csv"})
    assert [entry.count for entry in rr.load_facts(faulty + other_file).left_out] == [2]


@pytest.mark.parametrize("twice", [ENGLISH + ENGLISH, ENGLISH * 2, ENGLISH.take([0, 1, 0, 1])])
def test_a_repeated_fact_is_analysed_once(twice):
    assert len(twice) == 4
    with pytest.warns(UserWarning, match="2 repeated facts"):
        analysed = as_facts(twice)
    assert analysed.items == ENGLISH.items
    assert analysed.settings["left_out"] == "2 facts (repeats an earlier row)"


def test_repeats_do_not_narrow_an_interval(model):
    facts = rr.load_facts("sample", per_relation=3)
    with pytest.warns(UserWarning, match="repeat"):
        twice = rr.knowledge(model, facts + facts)
    for name, table in rr.knowledge(model, facts).tables().items():
        pd.testing.assert_frame_equal(twice.tables()[name], table)


def test_repeated_examples_are_kept_with_a_warning(recwarn):
    examples = rr.load_examples("sample", per_relation=1)
    assert (examples[:3] + examples[3:]).items == examples.items
    assert not recwarn
    with pytest.warns(UserWarning, match="3 examples repeat"):
        assert len(examples + examples[:3]) == 11
    with pytest.warns(UserWarning, match="8 examples repeat"):
        assert len(examples * 2) == 16
