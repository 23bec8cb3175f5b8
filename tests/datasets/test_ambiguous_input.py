"""Files that load without complaint must load as their author meant them."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import relrecall as rr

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
    alone = rr.trace(model, filled, subject=subject, occurrence=occurrence, target="it")
    assert "".join(alone.tokens[1 : alone.subject_range[0]]).strip() == tokens_before
    measured = rr.trace_facts(model, facts, kinds=()).facts
    assert measured["p_corrupted"][0] == pytest.approx(alone.p_corrupted, rel=1e-4)


@pytest.mark.parametrize("past_the_end", [0, 1])
def test_names_settle_whether_token_ends_are_inclusive(past_the_end):
    row = dict(tokens=TOKENS, subject="Forth Bridge", object="Fife", subject_start=1, object_start=4)
    (example,) = rr.load_examples([row | dict(subject_end=2 + past_the_end, object_end=4 + past_the_end)])
    assert (example.subject, example.object) == ("Forth Bridge", "Fife")


def test_token_ends_that_nothing_settles_are_stated_and_can_be_chosen():
    rows = [dict(token=TOKENS, subj_start=1, subj_end=3, obj_start=4, obj_end=5)]
    with pytest.warns(UserWarning, match="token_ends"):
        assert rr.load_examples(rows)[0].subject == "Forth Bridge reaches"
    (example,) = rr.load_examples(rows, token_ends="exclusive")
    assert (example.subject, example.object) == ("Forth Bridge", "Fife")


def test_an_encoding_can_be_named_and_a_guess_is_stated(tmp_path):
    path = tmp_path / "data.csv"
    path.write_bytes("text,subject,object\nМосква и Ока,Москва,Ока\n".encode("cp1251"))
    assert rr.load_examples(path, encoding="cp1251")[0].subject == "Москва"
    with pytest.warns(UserWarning, match="Windows-1252.*line 2.*encoding="):
        rr.load_examples(path)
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
    assert examples[:2] + examples[2:] == tuple(examples)
