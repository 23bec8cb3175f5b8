"""Files of facts in layouts that differ from a plain table. The rows are model-written."""

import json

import pandas as pd
import pytest
from test_layouts import pairs, write

import relrecall as rr
from relrecall.datasets.templates import parse_template

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
OBAN = {"subject": "Oban", "object": "Scotland"}


def edit(subject, prompt, true, new):
    targets = {"target_true": {"str": true}, "target_new": {"str": new}}
    return {"prompt": prompt, "relation_id": "P17", "subject": subject, **targets}


@pytest.mark.parametrize(
    ("files", "relations"),
    [
        (["born/dev", "died/dev"], ["born", "died"]),
        (["born/dev", "died/dev", "died/train"], ["born", "died", "died"]),
        (["born/facts", "died/facts"], ["born", "died"]),
        (["de/born", "de/died", "en/born", "en/died"], ["de/born", "de/died", "en/born", "en/died"]),
        (["test/born", "test/died", "train/born"], ["born", "died", "born"]),
        (["a/born", "b/died"], ["born", "died"]),
        (["born/dev", "born/train"], ["born", "born"]),
        (
            ["de/dev/wed", "de/test/born", "en/dev/wed", "en/test/born"],
            ["de/wed", "de/born", "en/wed", "en/born"],
        ),
        (["a/born", "a/wed", "b/born", "b/died"], ["a/born", "wed", "b/born", "died"]),
    ],
)
def test_files_of_one_name_are_told_apart_by_their_folders(tmp_path, files, relations):
    for number, name in enumerate(files):
        write(tmp_path / f"{name}.jsonl", [{"subject": f"S{number}", "object": "O", "template": "[X] is in"}])
    assert [fact.relation for fact in rr.load_facts(tmp_path)] == relations


def test_a_file_of_templates_may_share_its_name_with_the_facts(tmp_path):
    write(tmp_path / "tuples/P17.jsonl", [OBAN])
    write(tmp_path / "patterns/P17.jsonl", [{"pattern": "[X] lies in [Y]."}])
    assert rr.load_facts(tmp_path).templates == {"P17": ("[X] lies in",)}


def test_templates_take_their_relation_from_their_folder(tmp_path):
    for relation in ("born", "died"):
        write(tmp_path / relation / "dev.jsonl", [OBAN])
        write(tmp_path / relation / "patterns.jsonl", [{"pattern": f"[X] {relation} in [Y]."}])
    assert rr.load_facts(tmp_path).prompts() == ["Oban born in", "Oban died in"]


def test_one_template_for_several_relations_keeps_them_apart():
    rows = [OBAN | {"prop": "country"}, {"subject": "Oban", "object": "Lorn", "prop": "firth"}]
    with pytest.warns(UserWarning, match="2 relations are asked in the same"):
        facts = rr.load_facts(rows, templates="[X] has [Y].")
    assert facts.objects == {"country": ("Scotland",), "firth": ("Lorn",)}


@pytest.mark.parametrize("suffix", [".jsonl", ".csv", ".parquet"])
def test_a_record_gives_its_label_and_its_aliases(tmp_path, suffix):
    languages = [
        {"rdf": "x:1", "chosen": "Scots", "alternative": ["Lallans", "Scots"]},
        {"rdf": "x:2", "chosen": "Gaelic", "alternative": []},
    ]
    rows = [{"sub_label": {"id": "Q1", "label": "Ewan"}, "obj_label": languages}]
    path = tmp_path / f"speaks{suffix}"
    if suffix == ".jsonl":
        write(path, rows)
    else:
        getattr(pd.DataFrame(rows), f"to_{suffix[1:]}")(path)
    facts = rr.load_facts(path, templates="[X] speaks")
    assert list(facts) == [
        rr.Fact("Ewan", "Scots", "speaks", other_objects=("Gaelic",), aliases=("Lallans",))
    ]
    assert facts.objects == {"speaks": ("Gaelic", "Scots")}
    assert rr.load_facts(facts.to_frame(), templates=facts.templates).items == facts.items


def test_a_record_without_a_label_lists_its_keys():
    with pytest.raises(rr.RelrecallError, match=r"object is a record.*en, fr.*columns="):
        rr.load_facts([{"subject": "Oban", "object": {"en": "a", "fr": "b"}, "prompt": "Oban is in"}])


def test_rows_of_one_subject_pool_their_aliases_and_candidates():
    rows = [
        OBAN | {"relation": "in", "aliases": ["Alba"], "candidates": ["Peru", "Scotland"]},
        {
            "subject": "Oban",
            "object": "UK",
            "relation": "in",
            "aliases": "Britain",
            "candidates": "UK | Mali",
        },
    ]
    (fact,) = rr.load_facts(rows, templates="[X] is in")
    assert (fact.aliases, fact.candidates) == (("Alba", "Britain"), ("Peru", "Scotland", "UK", "Mali"))


def test_masked_prompts_with_their_own_candidates(tmp_path):
    lines = [
        "Prompt\tAns\tCandidate Ans\tSubject",
        "Oban is in <mask>.\tScotland\tMali, Scotland,Peru\tOban",
        "Nice is in [MASK] .\tFrance\tChad; Korea, South\tNice",
    ]
    facts = rr.load_facts(write(tmp_path / "a.tsv", "\n".join(lines)))
    assert facts.prompts() == ["Oban is in", "Nice is in"]
    expected = [("Mali", "Scotland", "Peru"), ("Chad", "Korea, South", "France")]
    assert [fact.candidates for fact in facts] == expected
    facts.to_frame().to_csv(tmp_path / "again.csv")
    assert rr.load_facts(tmp_path / "again.csv").items == facts.items


def test_commas_cannot_separate_candidates_that_hold_commas():
    row = {"subject": "Seoul", "object": "Korea, South", "prompt": "Seoul is in"}
    with pytest.raises(rr.RelrecallError, match="holds a comma"):
        rr.load_facts([row | {"candidates": "Chad, Korea, South"}])


def test_a_question_is_the_prompt_unless_there_is_a_template():
    row = OBAN | {"prop": "in", "Question": "Where is Oban?"}
    assert list(rr.load_facts([row])) == [rr.Fact("Oban", "Scotland", "in", "Where is Oban?")]
    assert rr.load_facts([row], templates="[X] is in").prompts() == ["Oban is in"]
    assert rr.load_facts([row | {"template": "[X] is in"}]).prompts() == ["Oban is in"]
    assert rr.load_facts([row | {"prompt": "Oban is in"}]).prompts() == ["Oban is in"]
    assert rr.load_facts([row | {"Question": "Place Oban."}]).prompts() == ["Place Oban."]


def test_a_rare_header_yields_to_a_usual_one():
    row = {"subject": "Oban", "answer": "Scotland", "ans": "B", "label": "in", "prop": "0.3"}
    assert list(rr.load_facts([row], templates="[X] is in")) == [rr.Fact("Oban", "Scotland", "in")]


def test_an_object_with_a_full_stop_is_kept_with_a_warning():
    def load(*names):
        return rr.load_facts([{"subject": "It", "object": name, "prompt": "It is"} for name in names])

    with pytest.warns(UserWarning, match=r"2 objects end in a full stop.*'Peru\.'"):
        assert load("Peru.", "1989.", "Mali")[0].object == "Peru."
    assert len(load("Apple Inc.", "Washington, D.C.", "Warner Bros.", "Sammy Davis Jr.")) == 4


@pytest.mark.parametrize("as_source", [list, pd.DataFrame])
def test_each_of_several_edits_is_a_fact(as_source):
    edits = [edit("Oban", "{} is in", "Scotland", "Mali"), edit("Nice", "{} lies in", "France", "Chad")]
    source = as_source([{"requested_rewrite": edits}])
    facts = rr.load_facts(source)
    assert [fact.rival for fact in facts] == ["Mali", "Chad"]
    assert pairs(facts) == [("Oban", "Scotland"), ("Nice", "France")]
    assert facts.prompts() == ["Oban is in", "Nice lies in"]
    new = rr.load_facts(source, columns={"object": "requested_rewrite.0.target_new.str"})
    assert pairs(new) == [("Oban", "Mali"), ("Nice", "Chad")]


def test_several_objects_beside_an_unread_column_are_pointed_out(tmp_path):
    path = write(tmp_path / "a.csv", "subject,kind,object\nOban,country,Scotland\nOban,firth,Lorn\n")
    with pytest.warns(UserWarning, match="'Oban' has Scotland, Lorn.*not read: kind"):
        assert len(rr.load_facts(path, templates="[X] has")) == 1
    templates = {"country": ["[X] is in"], "firth": ["[X] is on"]}
    assert len(rr.load_facts(path, templates=templates, columns={"relation": "kind"})) == 2


def test_templates_by_relation_may_be_single_texts_that_end_in_a_blank(tmp_path):
    path = tmp_path / "cloze.json"
    path.write_text(json.dumps({"in": "[X] is in __", "on": "The firth of [X] is ___ ."}))
    facts = rr.load_facts([OBAN | {"relation": "in"}, OBAN | {"relation": "on"}], templates=path)
    assert facts.templates == {"in": ("[X] is in",), "on": ("The firth of [X] is",)}


@pytest.mark.parametrize(
    "cells",
    [
        {"template": "In {year}, [X] was in [Y]."},
        {"prompt": "In {year}, Oban was in"},
        {"prompt": "In {year}, {} was in"},
        {"prompt": "Oban was in {year}", "subject_offset": 0},
    ],
)
def test_a_slot_that_nothing_fills_is_refused_unless_it_is_meant(cells):
    rows = [OBAN | {"relation": "in"} | cells]
    with pytest.raises(rr.RelrecallError, match=r"Nothing fills \{year\}.*keep_slots"):
        rr.load_facts(rows)
    assert "{year}" in rr.load_facts(rows, keep_slots=True).prompts()[0]


def test_one_message_names_the_slots_of_templates_and_contexts():
    row = OBAN | {"relation": "in", "template": "[X] est [PREP;Y] [Y].", "context": "Oban est en [ENTITY]."}
    with pytest.raises(rr.RelrecallError, match=r"\[PREP;Y\] in the template.*\[ENTITY\] in the context"):
        rr.load_facts([row])


def test_the_brackets_of_real_passages_are_no_slots():
    context = "[REC] is a film [1] [sic] [citation needed], 50%sure, of x^{2} <b>stars</b>."
    assert (
        rr.load_facts([rr.Fact("[REC]", "Spain", "", "[REC] is from", context=context)])[0].context == context
    )


def test_templates_by_relation_may_have_printfs_slots(tmp_path):
    (tmp_path / "t.json").write_text(json.dumps({"in": ["%s is in", "Those in %s live in %s."]}))
    facts = rr.load_facts([OBAN | {"relation": "in"}], templates=tmp_path / "t.json")
    assert facts.templates == {"in": ("[X] is in", "Those in [X] live in")}


def test_a_mask_inside_a_template_is_pointed_out():
    with pytest.warns(UserWarning, match="Nothing fills <mask>"):
        assert parse_template("The <mask> town [X] is in") == "The <mask> town [X] is in"


def test_braces_in_a_subject_are_no_slot():
    assert rr.load_facts([{"subject": "{x}", "object": "set", "prompt": "{x} is a"}]).prompts() == [
        "{x} is a"
    ]
