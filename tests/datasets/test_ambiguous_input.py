"""Files that load without complaint must load as their author meant them."""

import json

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import relrecall as rr
from relrecall.views.spreadsheets import csv_bytes

TOKENS = ["The", "Forth", "Bridge", "reaches", "Fife", "."]


def counterfact(prompt, subject):
    rewrite = {"prompt": prompt, "subject": subject, "relation_id": "P1", "target_true": {"str": "it"}}
    return [{"requested_rewrite": rewrite}]


@pytest.mark.parametrize(
    ("prompt", "subject", "filled", "tokens_before"),
    [
        ("The Dutch name of {} is", "Dutch", "The Dutch name of Dutch is", "The Dutch name of"),
        ("A Somalian may visit {}, in", "Somali", "A Somalian may visit Somali, in", "A Somalian may visit"),
        ("{} is a", "a", "a is a", ""),
    ],
)
def test_a_placeholder_is_the_subject_whatever_else_the_prompt_holds(
    model, prompt, subject, filled, tokens_before
):
    facts = rr.load_facts(counterfact(prompt, subject))
    assert facts.prompts() == [filled]
    occurrence = 2 if subject in tokens_before.split() else 1
    alone = rr.trace(model, filled, subject=subject, occurrence=occurrence, target="it", shared_noise=True)
    assert "".join(alone.tokens[1 : alone.subject_range[0]]).strip() == tokens_before
    measured = rr.trace_facts(model, facts, kinds=(), shared_noise=True).facts
    assert measured["p_corrupted"][0] == pytest.approx(alone.p_corrupted, rel=1e-4)


@pytest.mark.parametrize("past_the_end", [0, 1])
def test_names_settle_whether_token_ends_are_inclusive(past_the_end):
    row = dict(tokens=TOKENS, subject="Forth Bridge", object="Fife", subject_start=1, object_start=4)
    (example,) = rr.load_examples([row | dict(subject_end=2 + past_the_end, object_end=4 + past_the_end)])
    assert (example.subject, example.object) == ("Forth Bridge", "Fife")


def test_token_ends_that_nothing_settles_are_refused_until_chosen():
    rows = [dict(token=TOKENS, subj_start=1, subj_end=3, obj_start=4, obj_end=5)]
    with pytest.raises(rr.RelrecallError, match=r"token_ends.*'Forth Bridge reaches'.*'Forth Bridge'"):
        rr.load_examples(rows)
    (example,) = rr.load_examples(rows, token_ends="exclusive")
    assert (example.subject, example.object) == ("Forth Bridge", "Fife")


@pytest.mark.filterwarnings("error")
def test_an_end_past_the_last_token_settles_them():
    rows = [dict(token=TOKENS[:5], subj_start=1, subj_end=3, obj_start=4, obj_end=5)]
    assert rr.load_examples(rows)[0].subject == "Forth Bridge"


def test_offsets_that_miss_most_entities_are_refused():
    row = dict(tokens=TOKENS, subject="Forth Bridge", object="Fife", subject_start=2, object_start=5)
    with pytest.raises(rr.RelrecallError, match="Count tokens from 0"):
        rr.load_examples([row | dict(subject_end=3, object_end=5)])
    with pytest.raises(rr.RelrecallError, match="add 1 to the ends"):
        rr.load_examples(
            [dict(text="Oban, Argyll", subject_start=0, subject_end=3, object_start=6, object_end=11)]
        )


@pytest.mark.parametrize(
    ("encoding", "subject", "name"),
    [
        ("cp1250", "Łódź", "Województwo łódzkie"),
        ("cp1251", "Москва", "Россия"),
        ("cp1252", "São Paulo", "Côte d'Ivoire"),
        ("cp1252", "Liège", "Belgium"),
        ("cp1252", "Tromsø", "Norway"),
        ("cp1253", "Αθήνα", "Ελλάδα"),
        ("cp1256", "القاهرة", "مصر"),
        ("cp932", "東京の山手線", "日本"),
        ("gbk", "北京", "中国"),
        ("cp949", "서울", "한국"),
    ],
)
def test_the_usual_code_pages_are_detected(tmp_path, encoding, subject, name):
    (tmp_path / "a.csv").write_bytes(
        f"subject,object,prompt\n{subject},{name},{subject} is in\n".encode(encoding)
    )
    with pytest.warns(UserWarning, match="not Unicode.*line 2.*encoding="):
        assert rr.load_facts(tmp_path / "a.csv").items == (rr.Fact(subject, name, "", f"{subject} is in"),)


def test_an_export_loads_back_as_it_was_and_runs_no_formula(tmp_path):
    names = ["-39", "+47", "-3.5", "=1+1", "-2+3", "@home", "'=A1", "'-39", "'tis", "-"]
    parts = dict(
        paraphrases=["A | B: it is"], aliases=["x|y", "z"], context="- a | b", spans={"bar": "a | b"}
    )
    facts = rr.load_facts([rr.Fact("It", name, "", "It is", **parts) for name in names])
    (tmp_path / "a.csv").write_bytes(csv_bytes(facts.to_frame()))
    written = list(pd.read_csv(tmp_path / "a.csv")["object"])
    assert written[:3] == names[:3] and all(cell.startswith("'") for cell in written[3:])
    assert rr.load_facts(tmp_path / "a.csv").items == facts.items
    assert [fact.object for fact in facts] == names


def test_an_encoding_can_be_named(tmp_path):
    path = tmp_path / "data.csv"
    path.write_bytes("text,subject,object\nМосква и Ока,Москва,Ока\n".encode("cp1251"))
    assert rr.load_examples(path, encoding="cp1251")[0].subject == "Москва"
    with pytest.raises(rr.RelrecallError, match="line 2: this is not utf-8"):
        rr.load_examples(path, encoding="utf-8")
    with pytest.raises(rr.RelrecallError, match="not known"):
        rr.load_examples(path, encoding="klingon")


def test_a_small_parquet_file_that_unpacks_past_the_limit_is_refused(tmp_path):
    text = pa.DictionaryArray.from_arrays([0] * 200_000, ["A is B " + "x" * 10_000])
    table = pa.table({"text": text, "subject": ["A"] * len(text), "object": ["B"] * len(text)})
    pq.write_table(table, tmp_path / "data.parquet", store_schema=False)
    assert (tmp_path / "data.parquet").stat().st_size < 100_000
    with pytest.raises(rr.RelrecallError, match="over 512 MiB"):
        rr.load_examples(tmp_path / "data.parquet")


def test_slices_and_lists_work_where_the_whole_does(model):
    facts, examples = rr.load_facts("sample"), rr.load_examples("sample", per_relation=1)
    whole = rr.trace_facts(model, facts, kinds=()).facts["total_effect"]
    assert list(rr.trace_facts(model, facts[:2], kinds=()).facts["total_effect"]) == list(whole[:2])
    assert set(rr.consistency(model, facts[:1]).pairs["subject"]) == {facts[0].subject}
    assert list(rr.load_facts(list(facts), templates=facts.templates)) == list(facts)
    prompted = [rr.Fact("Oslo", "Norway", "in", "Oslo is in")]
    assert rr.load_facts(prompted).items == rr.load_facts(json.loads(json.dumps([vars(prompted[0])]))).items
    assert rr.extract(model, examples[2:5]).prompts == rr.extract(model, examples).prompts[2:5]
    assert (examples[:2] + examples[2:]).items == examples.items
