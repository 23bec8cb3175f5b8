"""Public layouts of facts and examples, as they come. The rows are model-written."""

import json

import pandas as pd
import pytest
from conftest import DATA, needs_data

import relrecall as rr

PORTS = [("Oban", "Scotland"), ("Sète", "France")]
TOKENS = ["The", "Forth", "Bridge", "reaches", "Fife", "."]


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    lines = path.suffix == ".jsonl"
    text = (
        content
        if isinstance(content, str)
        else "\n".join(map(json.dumps, content))
        if lines
        else json.dumps(content)
    )
    path.write_text(text, "utf-8")
    return path


def pairs(records):
    return [(record.subject, record.object) for record in records]


def tuples(**more):
    return [{"sub_label": subject, "obj_label": object_, **more} for subject, object_ in PORTS]


def omissions(facts):
    return {(entry.relation, entry.what, entry.reason): entry.count for entry in facts.left_out}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        (
            "a.jsonl",
            [
                {
                    "token": TOKENS,
                    "h": {"name": "forth rail bridge", "pos": [1, 3]},
                    "t": {"name": "Fife (council)", "pos": [4, 5]},
                    "relation": "r",
                }
            ],
        ),
        (
            "a.jsonl",
            [
                {
                    "text": " ".join(TOKENS),
                    "h": {"name": "forth bridge", "pos": [4, 16]},
                    "t": {"name": "Fife", "pos": [25, 29]},
                    "relation": "r",
                }
            ],
        ),
        ("a.txt", '7\t"The <e1>Forth Bridge</e1> reaches <e2>Fife</e2> ."\r\nr\r\nComment: none\r\n\r\n'),
        ("a.csv", "sentence;label\nThe <e1>Forth Bridge</e1> reaches <e2>Fife</e2> .;r\n"),
    ],
)
def test_opennre_and_semeval(tmp_path, name, content):
    (example,) = rr.load_examples(write(tmp_path / name, content))
    assert example == rr.Example(" ".join(TOKENS), "Forth Bridge", "Fife", "r", ((4, 16),), ((25, 29),))


def test_semeval_without_labels_and_with_the_object_first(tmp_path):
    text = '1\t"A <e2>spark</e2> lit the <e1>fire</e1>."\n2\t"The <e1> rain </e1> fed a <e2>flood</e2>."\n'
    examples = rr.load_examples(write(tmp_path / "test.txt", text))
    assert pairs(examples) == [("fire", "spark"), ("rain", "flood")] and examples[0].relation == ""


def test_opennre_offsets_that_miss_the_name_are_refused():
    with pytest.raises(rr.RelrecallError, match="not the object 'Fife'"):
        rr.load_examples(
            [
                {
                    "text": "Oban or Fife",
                    "h": {"name": "Oban", "pos": [0, 4]},
                    "t": {"name": "Fife", "pos": [7, 11]},
                }
            ]
        )


def test_pararel_takes_its_relation_from_the_files_name_and_counts_unusable_templates(tmp_path):
    patterns = [
        {"pattern": text} for text in ("[X] lies in [Y].", "[Y] holds [X].", "The land of [X] is [Y]。")
    ]
    facts = write(tmp_path / "tuples/P17.jsonl", tuples() + tuples()[:1])
    templates = write(tmp_path / "patterns/P17_en.jsonl", patterns)
    for found in (
        rr.load_facts(facts, templates=templates),
        rr.load_facts(facts.parent, templates=templates.parent),
        rr.load_facts([facts, templates]),
        rr.load_facts(tmp_path),
    ):
        assert pairs(found) == PORTS and found.templates == {"P17": ("[X] lies in", "The land of [X] is")}
        assert omissions(found) == {
            ("P17", "facts", "repeats an earlier row"): 1,
            ("P17", "templates", "words follow the object"): 1,
        }
        assert "1 template (words follow the object)" in found.settings["left_out"] in repr(found)
    with pytest.raises(rr.RelrecallError, match=r"no relation .'P19'"):
        rr.load_facts(facts, templates=write(tmp_path / "P19.jsonl", patterns))


def test_two_languages_in_one_folder_are_refused(tmp_path):
    for language in ("en", "fr"):
        write(tmp_path / language / "P17.jsonl", tuples())
    with pytest.raises(rr.RelrecallError, match="two languages"):
        rr.load_facts(tmp_path, templates="[X] lies in [Y].")


def test_lama(tmp_path):
    write(tmp_path / "TREx/a.jsonl", tuples(predicate_id="P17"))
    write(tmp_path / "TREx/b.jsonl", tuples(predicate_id="P106"))
    forms = {"P17": "[X] lies in [Y] .", "P106": "[X] is a [Y] by trade .", "P36": "no slots"}
    templates = write(
        tmp_path / "relations.jsonl",
        [{"relation": key, "template": form, "label": "x"} for key, form in forms.items()],
    )
    with pytest.warns(UserWarning, match="are left out.*P106"):
        facts = rr.load_facts(tmp_path / "TREx", templates=templates)
    assert (
        facts.templates == {"P17": ("[X] lies in",)}
        and omissions(facts)["P106", "facts", "no usable template"] == 2
    )
    with pytest.raises(rr.RelrecallError, match="No template that ends in the object for: P106"):
        rr.load_facts(tmp_path / "TREx", templates=templates, relations=["P17", "P106"])
    google = rr.load_facts(tuples(sub="/m/1", obj="/m/2", pred="/place/in"), templates="[X] lies in [Y] .")
    assert pairs(google) == PORTS and google[0].relation == "/place/in"


@pytest.mark.parametrize("label", ["sub_label", "obj_label"])
def test_an_id_does_not_stand_in_for_a_missing_label(label):
    rows = tuples(sub="/m/1", obj="/m/2", pred="/place/in")
    del rows[0][label]
    with pytest.raises(rr.RelrecallError, match=f"{label} is missing"):
        rr.load_facts(rows, templates="[X] lies in [Y] .")


def test_lamas_conceptnet_has_names_under_sub():
    rows = [{"sub": "pen", "obj": "writing", "obj_label": "writing", "pred": "UsedFor"}]
    assert list(rr.load_facts(rows, templates="A [X] is for")) == [rr.Fact("pen", "writing", "UsedFor")]


def test_bear(tmp_path):
    write(tmp_path / "P17.jsonl", tuples(sub_id="Q1", obj_id="Q2", sub_aliases=[], answer_idx=0))
    metadata = {
        key: {"templates": ["[X] lies in [Y].", "[Y] holds [X]."], "answer_space_labels": ["a"]}
        for key in ("P17", "P6")
    }
    write(tmp_path / "metadata_relations.json", metadata)
    write(tmp_path / "version.json", {"version": "1"})
    with pytest.warns(UserWarning, match=r"Passed over 1 file in no known layout.* version\.json"):
        facts = rr.load_facts(tmp_path)
    assert pairs(facts) == PORTS and facts.templates == {"P17": ("[X] lies in",)}
    assert rr.load_facts(tmp_path / "P17.jsonl", templates=metadata).templates == facts.templates
    with pytest.raises(rr.RelrecallError, match=r"version\.json has no header"):
        rr.load_facts([tmp_path / "P17.jsonl", tmp_path / "version.json"])
    row = {
        "relation": "P17",
        "template": "[X] lies in [Y].",
        "subject": "Oban",
        "answer_options": ["Peru", "Scotland"],
    }
    for key in ("correct", "answer_idx"):
        assert pairs(rr.load_facts([row | {key: 1}])) == PORTS[:1]


def test_a_relation_with_its_templates_and_several_objects(tmp_path):
    samples = [{"subject": "Basel", "object": name} for name in ("German", "French", "German")]
    document = {
        "name": "speaks",
        "prompt_templates": ["{} speaks"],
        "prompt_templates_zs": ["In {}? It is"],
        "samples": samples,
    }
    facts = rr.load_facts(write(tmp_path / "x.json", document))
    assert list(facts) == [rr.Fact("Basel", "German", "speaks", other_objects=("French",))]
    assert facts.templates == {"speaks": ("[X] speaks", "In [X]? It is")} and facts.objects == {
        "speaks": ("French", "German")
    }
    facts.to_frame().to_csv(tmp_path / "again.csv")
    assert rr.load_facts(tmp_path / "again.csv", templates=facts.templates).items == facts.items


@pytest.mark.parametrize(
    "save",
    [
        lambda rows, path: write(path / "a.json", rows),
        lambda rows, path: pd.DataFrame(rows).to_csv(path / "a.csv") or path / "a.csv",
    ],
)
def test_editing_sets_give_the_true_objects(tmp_path, save):
    edit = {"prompt": "Oban lies in", "subject": "Oban", "target_new": "Peru", "ground_truth": ["Scotland"]}
    assert list(rr.load_facts(save([edit], tmp_path))) == [
        rr.Fact("Oban", "Scotland", "", "Oban lies in", rival="Peru")
    ]
    zsre = {
        "subject": "Oban",
        "src": "Where is Oban?",
        "pred": "Chile",
        "alt": "Peru",
        "answers": ["Scotland", "UK"],
    }
    assert list(rr.load_facts(save([zsre], tmp_path))) == [
        rr.Fact("Oban", "Scotland", "", "Where is Oban?", None, ("UK",), rival="Peru")
    ]
    assert rr.load_facts(save([zsre | {"src": "Place Oban."}], tmp_path)).prompts() == ["Place Oban."]
    for rows in (
        [edit | {"ground_truth": "<|endoftext|>"}],
        [{"prompt": "Oban is", "subject": "Oban", "target_new": "Peru"}],
    ):
        with pytest.raises(rr.RelrecallError, match="object"):
            rr.load_facts(save(rows, tmp_path))


def test_one_layouts_keys_mean_nothing_in_another():
    row = {
        "subject": "Oban",
        "object": "Scotland",
        "relation": "in",
        "template": "[X] is in",
        "src": "atlas",
        "pred": "x",
        "answers": "y",
    }
    assert list(rr.load_facts([row])) == [rr.Fact("Oban", "Scotland", "in")]


def test_columns_map_any_layout_and_an_unknown_one_lists_its_keys(tmp_path):
    path = write(
        tmp_path / "a.jsonl",
        [{"q": "Oban is in", "who": {"name": "Oban"}, "gold": [{"text": "Scotland"}], "object": "x"}],
    )
    with pytest.raises(
        rr.RelrecallError,
        match=r"keys for subject\. It has: q, who.name, gold.0.text, object\..*zsRE.*columns=\{",
    ) as caught:
        rr.load_facts(path, skip_bad_rows=True)
    assert "skip" not in str(caught.value).replace(str(tmp_path), "")
    columns = {"prompt": "q", "subject": "who.name", "object": "gold.0.text"}
    assert list(rr.load_facts(path, columns=columns)) == [rr.Fact("Oban", "Scotland", "", "Oban is in")]
    with pytest.raises(rr.RelrecallError, match=r"Did you mean 'who\.name'"):
        rr.load_facts(path, columns=columns | {"subject": "who.nam"})
    with pytest.raises(rr.RelrecallError, match="Its keys are relrecall's fields"):
        rr.load_facts(path, columns={"q": "prompt"})
    table = write(tmp_path / "a.csv", "Ports\n\nBody;Tail;Head\nOban is in Scotland;Oban;Scotland\n")
    assert (
        pairs(rr.load_examples(table, columns={"text": "body", "subject": "tail", "object": "head"}))
        == PORTS[:1]
    )
    rewrite = {
        "prompt": "{} is in",
        "subject": "Oban",
        "target_true": {"str": "Scotland"},
        "target_new": {"str": "Peru"},
    }
    new = rr.load_facts(
        [{"requested_rewrite": rewrite}], columns={"object": "requested_rewrite.target_new.str"}
    )
    assert pairs(new) == [("Oban", "Peru")]


def test_a_study_counts_the_subjects_with_several_objects_that_it_leaves_out(model):
    rows = [
        {"subject": subject, "object": object_, "relation": "in"}
        for subject, object_ in [*PORTS, ("Oban", "UK")]
    ]
    with pytest.warns(UserWarning, match="1 fact with several objects"):
        result = rr.trace_facts(model, rr.load_facts(rows, templates="[X] is in"), kinds=[])
    assert (
        list(result.facts["subject"]) == ["Sète"]
        and result.settings["left_out"] == "1 fact (has several objects)"
    )


@needs_data
def test_every_pararel_fact_and_template_is_kept_or_counted():
    def lines(folder, relation):
        return len((DATA / f"pararel/{folder}/{relation}.jsonl").read_text("utf-8").splitlines())

    narrow, wide = (rr.load_facts("pararel", relations="all", wide=wide) for wide in (False, True))
    assert (
        {"P103", "P37", "P364"} < set(narrow.templates)
        and len(narrow.templates) == 39
        and len(wide) > len(narrow)
    )
    for facts in (narrow, wide):
        left_out = pd.DataFrame(facts.left_out).groupby("what")["count"].sum()
        objects, templates = sum(len(fact.objects) for fact in facts), sum(map(len, facts.templates.values()))
        assert objects + left_out["facts"] == sum(lines("trex_lms_vocab", name) for name in facts.templates)
        assert templates + left_out["templates"] == sum(
            lines("pattern_data/graphs_json", name) for name in facts.templates
        )


@needs_data
def test_the_named_relations_equal_their_folder():
    named = rr.load_facts("relations")
    assert len(named.templates) == 47 and named.items == rr.load_facts(DATA / "relations").items
    assert len(rr.load_facts("relations", relations="factual").templates) == 26
