"""Facts that carry a context, a rival, spans, paraphrases and neighbours."""

import pandas as pd
import pytest
from conftest import needs_data

import relrecall as rr
from relrecall.datasets.fact_sources import as_facts
from relrecall.datasets.facts import right_objects

ROW = dict(subject="Oban", object="Scotland", prompt="Oban is in")
FULL = rr.Fact(
    **ROW,
    relation="",
    context="They say that Oban, a port, is in Mali.",
    rival="Mali",
    spans={"kind": "port", "verb": "say"},
    paraphrases=["Oban lies in", "Visit Oban in"],
    neighbours=["Perth is in"],
)


def test_a_fact_stays_hashable_and_survives_a_table(tmp_path):
    facts = rr.load_facts([FULL, rr.Fact("Nice", "France", "", "Nice is in")])
    assert facts[0] == FULL and len({FULL, facts[0]}) == 1 and FULL.spans["kind"] == "port"
    for ending, write in ((".csv", pd.DataFrame.to_csv), (".parquet", pd.DataFrame.to_parquet)):
        write(facts.to_frame(), tmp_path / f"facts{ending}")
        assert list(rr.load_facts(tmp_path / f"facts{ending}")) == list(facts)


@pytest.mark.parametrize(
    ("cells", "columns"),
    [
        ({"spans": {"verb": "is"}}, None),
        ({"Spans": '{"verb": "is"}'}, None),
        ({"spans": " verb = is "}, None),
        ({"Spans.verb": "is", "spans.other": ""}, None),
        ({"The verb": "is"}, {"spans.verb": "The verb"}),
    ],
)
def test_spans_come_from_a_cell_or_from_columns(cells, columns):
    assert rr.load_facts([ROW | cells], columns=columns)[0].spans == {"verb": "is"}


def test_editing_sets_give_their_new_object_paraphrases_and_neighbours():
    edit = dict(
        subject="Oban", prompt="{} is in", target_true={"str": "Scotland"}, target_new={"str": "Mali"}
    )
    rest = dict(paraphrase_prompts=["Oban lies in"], neighborhood_prompts=["Perth is in"])
    expected = dict(relation="", rival="Mali", paraphrases=["Oban lies in"])
    assert rr.load_facts([{"requested_rewrite": edit, **rest}])[0] == rr.Fact(
        **ROW, **expected, neighbours=["Perth is in"]
    )
    zsre = dict(
        subject="Oban",
        src="Oban is in",
        answers=["Scotland"],
        alt="Mali",
        rephrase="Oban lies in",
        loc="Who?",
    )
    with pytest.warns(UserWarning, match="1 locality prompt is not used"):
        assert rr.load_facts([zsre])[0] == rr.Fact(**ROW, **expected)
    several = rr.load_facts([{"requested_rewrite": [edit, edit | {"subject": "Ayr"}], **rest}])
    assert [fact.paraphrases for fact in several] == [(), ()]  # nothing says whose they are


@pytest.mark.parametrize(
    "cells",
    [
        {"context": {"title": ["Oban"]}},
        {"context": True},
        {"aliases": {"en": ["Alba"]}},
        {"candidates": [{"id": "Q22"}]},
        {"candidates": 5},
        {"candidates": "5.0"},
        {"spans.start": 0},
        {"spans.subject_end": "4"},
        *({"spans": spans} for spans in ([[0, 4]], "0-4", "[[0, 4]]", {"start": 0}, {"subject": [0, 4]})),
        {"neighborhood_prompts": [{"prompt": "Perth is in"}]},
    ],
)
def test_another_tools_use_of_these_headers_does_not_stop_a_file_from_loading(cells):
    with pytest.warns(UserWarning, match="is not read in 1 row"):
        assert list(rr.load_facts([ROW | cells])) == [rr.Fact(**ROW, relation="")]


def test_columns_that_an_analysis_does_not_use_change_nothing_in_it(model):
    pairs = [
        ("Graz", "Austria"),
        ("Graz", "Styria"),
        ("Graz", "Austria"),
        ("Lund", "Sweden"),
        ("Oban", "Scotland"),
    ]
    plain = [
        dict(subject=subject, object=name, relation="in", template="[X] is in") for subject, name in pairs
    ] + [ROW] * 2
    extended = [
        row | dict(context=f"Row {n}.", target_new="Mali", rephrase=f"Way {n}") for n, row in enumerate(plain)
    ]
    for count in (None, 2):
        loaded = [rr.load_facts(rows, per_relation=count) for rows in (plain, extended)]
        expected, found = (rr.knowledge(model, facts, context=False, rival=False).prompts for facts in loaded)
        pd.testing.assert_frame_equal(found, expected)
    assert rr.load_facts([ROW | {"neighbours": "Perth is in|Ayr is in"}])[0].neighbours == (
        "Perth is in",
        "Ayr is in",
    )


def test_a_fact_with_several_contexts_does_not_make_its_object_the_commonest():
    triples = [("Oban", "Scotland", f"Row {n}.") for n in range(3)] + [
        ("Graz", "Austria", ""),
        ("Linz", "Austria", ""),
    ]
    rows = [
        dict(subject=subject, object=name, relation="in", context=text) for subject, name, text in triples
    ]
    assert rr.load_facts(rows, templates="[X] is in").commonest == {"in": "Austria"}


def test_a_rival_that_another_row_makes_right_is_refused():
    rows = [
        dict(subject="Oban", object=own, rival=other, relation="in")
        for own, other in (("A", "B"), ("B", "A"))
    ]
    with pytest.raises(rr.RelrecallError, match="item 0: the rival 'B' is a right answer"):
        rr.load_facts(rows, templates="[X] is in")


def test_a_context_has_its_own_right_answer():
    rows = [
        dict(subject="Ann", object=own, rival=other, relation="in", context=f"Ann lives in {own}.")
        for own, other in (("Rome", "Oslo"), ("Oslo", "Rome"))
    ]
    facts = rr.load_facts(rows, templates="[X] lives in")
    assert right_objects(as_facts(facts, used=["context"])) == [("Rome",), ("Oslo",)]
    with pytest.warns(UserWarning, match="1 repeated fact"):
        assert right_objects(as_facts(facts)) == [("Rome", "Oslo")]


@pytest.mark.parametrize(
    "locality",
    [
        lambda answer: dict(locality_prompt="Perth is in", locality_ground_truth=answer),
        lambda answer: dict(loc="Perth is in", loc_ans=answer),
        lambda answer: dict(locality={"kind": [dict(prompt="Perth is in", ground_truth=[[answer, "Alba"]])]}),
    ],
)
def test_a_locality_prompt_is_a_neighbour_if_its_answer_is_the_object(locality):
    assert rr.load_facts([ROW | locality("Scotland")])[0].neighbours == ("Perth is in",)
    with pytest.warns(UserWarning, match="1 locality prompt is not used"):
        assert rr.load_facts([ROW | locality("Australia")])[0].neighbours == ()


@pytest.mark.parametrize(
    ("cells", "count"),
    [
        ({"rephrase_prompt": "Home | Towns. Oban lies in"}, 1),
        ({"paraphrases": "Home|Towns. Oban lies in"}, 1),
        ({"paraphrases": "Oban lies in|Visit Oban in"}, 2),
        ({"paraphrases": "Oban lies in | An t-Òban is in"}, 2),
    ],
)
def test_a_bar_may_be_part_of_a_paraphrase(cells, count):
    assert len(rr.load_facts([ROW | cells])[0].paraphrases) == count


def test_a_wrong_answer_is_the_rival():
    row = {"subject": "Oban", "Correct answer": "Scotland", "Wrong answer": "Mali", "prompt": "Oban is in"}
    assert rr.load_facts([row])[0] == rr.Fact(**ROW, relation="", rival="Mali")


def test_an_objects_cell_may_list_several():
    assert rr.load_facts([ROW | {"object": "Scotland | Argyll"}])[0].objects == ("Scotland", "Argyll")


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ({"rival": "Scotland"}, "rival 'Scotland' is a right answer"),
        ({"target_new": "Scotland"}, "rival 'Scotland' is a right answer"),
        ({"spans": "kind=port"}, "kind='port' stands 0 times"),
        ({"spans": "verb=is", "context": "It is far."}, "verb='is' stands 2 times.*Give more words"),
        ({"spans": "subject=Oban"}, "These names are taken"),
    ],
)
def test_a_bad_rival_or_span_is_named(cells, message):
    with pytest.raises(rr.RelrecallError, match=message):
        rr.load_facts([ROW | cells])


@needs_data
def test_the_conflicts_of_ortu_et_al_load_by_name():
    facts = rr.load_facts("conflict")
    assert (len(facts), facts.left_out[0].count) == (9988, 12)
    assert (facts[0].prompt, facts[0].object, facts[0].rival) == (
        "Toyota Camry XV30 is a product of",
        "Toyota",
        "Chrysler",
    )
