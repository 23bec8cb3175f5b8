import csv
import io
import json
import re
import unicodedata
from collections import Counter

import datasets
import openpyxl
import pandas as pd
import pytest
from conftest import ROOT, needs_data
from hypothesis import given
from hypothesis import strategies as st

import relrecall as rr
from relrecall.datasets.examples import make_example
from relrecall.datasets.readers.text import MAX_FILE_BYTES
from relrecall.datasets.templates import parse_template
from relrecall.views.spreadsheets import csv_bytes

HEADER = "text,subject,object,relation\n"
CLEAN = HEADER + '"Zoë met Ann, at last.",Zoë,Ann,knows\nNA is 007 to None.,NA,007,None\n'
EXPECTED = [
    rr.Example("Zoë met Ann, at last.", "Zoë", "Ann", "knows", ((0, 3),), ((8, 11),)),
    rr.Example("NA is 007 to None.", "NA", "007", "None", ((0, 2),), ((6, 9),)),
]
FRAME = pd.read_csv(io.StringIO(CLEAN), dtype=str, keep_default_na=False)


def load(folder, content, name="data.csv", **options):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return rr.load_examples(folder / name, **options)


@pytest.mark.filterwarnings("ignore:.*not Unicode")
@pytest.mark.parametrize(
    "content",
    [
        *(CLEAN.encode(encoding) for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252")),
        CLEAN.replace("\n", "\r\n"),
        FRAME.to_csv(index=False, sep=";"),
        FRAME.to_csv(sep="\t"),
        FRAME.to_csv(index=False, quoting=csv.QUOTE_ALL),
        CLEAN.replace(HEADER, " Sentence , HEAD,Tail ,Label\n"),
        "My data, v2\n\n" + CLEAN.replace("knows\n", "knows\n\n,,,\n"),
        unicodedata.normalize("NFD", CLEAN),
        CLEAN.replace(" ", "\xa0"),
        FRAME.to_json(orient="records"),
        FRAME.to_json(orient="records", lines=True),
        json.dumps({"data": FRAME.to_dict("records")}),
    ],
)
def test_files_as_people_save_them(tmp_path, content):
    assert list(load(tmp_path, content)) == EXPECTED


def test_tables_in_memory_and_workbooks(tmp_path):
    labelled = datasets.Dataset.from_pandas(FRAME).class_encode_column("relation")
    book = openpyxl.Workbook()
    for row in [
        ["A title"],
        [],
        list(FRAME),
        list(FRAME.iloc[0]),
        [],
        ["NA is 007 to None.", "NA", 7, "None"],
    ]:
        book.active.append(row)
    book.active["C6"].number_format = "000"
    book.save(tmp_path / "data.xlsx")
    for source in (FRAME, labelled, FRAME.to_dict("records"), tmp_path / "data.xlsx"):
        assert list(rr.load_examples(source)) == EXPECTED
    book.copy_worksheet(book.active)
    book.save(tmp_path / "data.xlsx")
    with pytest.raises(rr.RelrecallError, match="several sheets"):
        rr.load_examples(tmp_path / "data.xlsx")
    with pytest.raises(rr.RelrecallError, match="keep_default_na"):
        rr.load_examples(pd.read_csv(io.StringIO(CLEAN)))


@pytest.mark.parametrize("path", sorted((ROOT / "data/examples").iterdir()), ids=lambda path: path.name)
def test_each_example_file_gives_the_same_examples(path):
    found = rr.load_examples(path).to_frame()
    assert list(found["subject"]) == ["Tay Bridge", "Charles Bridge", "Antonín Dvořák", "Frida Kahlo"]
    assert list(found["object"]) == ["Firth of Tay", "Vltava", "Anna Čermáková", "Diego Rivera"]
    assert list(found["relation"]) == ["crosses", "crosses", "spouse", "spouse"]
    assert list(found["order"] == "object-first") == [False, True, False, False]


words = st.text("ab,;\"'é東|\\{}=", min_size=1, max_size=5)


@given(
    st.lists(st.tuples(words, words, words, words), min_size=1, max_size=4),
    st.sampled_from(",;\t"),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_any_table_survives_a_round_trip(tmp_path_factory, rows, delimiter, encoding):
    frame = pd.DataFrame(
        [(f"{c} S{s} \n O{o}", f"S{s}", f"O{o}", r) for s, o, c, r in rows], columns=list(FRAME)
    )
    folder = tmp_path_factory.mktemp("table")
    contents = [frame.to_json(orient="records", force_ascii=False).encode(encoding), csv_bytes(frame)]
    if not any(
        re.match("'+=", cell) for cell in frame.to_numpy().flat
    ):  # in a CSV, that is an escaped formula
        contents.append(frame.to_csv(index=False, sep=delimiter).encode(encoding))
    for content in contents:
        found = load(folder, content)
        assert found.to_frame().drop(columns="order").to_numpy().tolist() == frame.to_numpy().tolist()


@given(st.binary(max_size=60), st.sampled_from([b"", HEADER.encode(), b'[{"text":', b"PAR1", b"PK\x03\x04"]))
@pytest.mark.filterwarnings("ignore")
def test_any_bytes_get_a_message_not_a_crash(tmp_path_factory, content, opening):
    with pytest.raises(rr.RelrecallError):
        load(tmp_path_factory.mktemp("bytes"), opening + content)


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        (
            CLEAN + "Annapolis is in Maryland.,Ann,Maryland,in\n",
            "a.csv",
            "a.csv, line 4: the subject 'Ann' is not in",
        ),
        (CLEAN + "A is B,A,B,\n", "a.csv", "line 4: the relation is missing"),
        (CLEAN + "A is B,A,B\n", "a.csv", "line 4: the relation is missing"),
        (CLEAN + "A, B,A,B,r\n", "a.csv", "line 4: it has more cells"),
        (CLEAN + '"A is B,A,B,r\n', "a.csv", "line 4: .*Close each quote"),
        (CLEAN + "\x1b[32m A is B,A,B,r\n", "a.csv", "line 4: .*control character"),
        (CLEAN + "A is A,A,A,r\n", "a.csv", "line 4: .*overlap"),
        ("text,head,subj,object\nA B,A,A,B\n", "a.csv", "both 'head' and 'subj'"),
        ("a,b\n1,2\n", "a.csv", "no header or keys for text, subject, object. It has: a, b"),
        (HEADER, "a.csv", "no usable rows"),
        (
            '[\n{"text": "A B", "subject": "A", "object": "B"},\n{"text": "A"}]',
            "a.json",
            "line 3: the subject is missing",
        ),
        ('{"text": "A B", "subject": "A", "object": "B"}\n\n{"text"', "a.jsonl", "line 3: not valid JSON"),
        ('[{"text": "A", "text": "B"}]', "a.json", "appears twice"),
        ("[" * 100_000, "a.json", "nested over 32"),
        (HEADER + "A" + " x" * 11_000 + " B,A,B,r", "a.csv", "over 20,000 characters"),
        (
            "text,subject,object,subject_start,subject_end\nAnn is B,Ann,B,0,2\n",
            "a.csv",
            "are 'An', not the subject",
        ),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_bad_input_is_named(tmp_path, content, name, message):
    with pytest.raises(rr.RelrecallError, match=message):
        load(tmp_path, content, name)


def test_a_huge_file_is_refused_unread(tmp_path):
    with open(tmp_path / "huge.csv", "wb") as file:
        file.truncate(MAX_FILE_BYTES + 1)
    with pytest.raises(rr.RelrecallError, match="over 512 MiB"):
        rr.load_examples(tmp_path / "huge.csv")


def test_skipping_is_opt_in_and_counted(tmp_path):
    with pytest.warns(UserWarning, match="Skipped 1 bad row"):
        found = load(tmp_path, CLEAN + "A is B,C,B,r\n", skip_bad_rows=True)
    assert list(found) == EXPECTED and found.settings["skipped_rows"] == 1 and "line 4" in found.skipped[0]


def test_labels_that_nearly_match_are_refused(tmp_path):
    with pytest.raises(rr.RelrecallError, match=r"'knows' and 'Knows\.' would count as two"):
        load(tmp_path, CLEAN + "A is B,A,B,Knows.\n")


def test_stray_quotes_do_not_merge_rows_of_a_tsv(tmp_path):
    rows = ['"Ann was in Oslo.\tAnn\tOslo\tin', 'Bo is in Rome."\tBo\tRome\tin']
    found = load(tmp_path, "\n".join([HEADER.replace(",", "\t"), *rows]))
    assert [example.text for example in found] == ['"Ann was in Oslo.', 'Bo is in Rome."']


def test_an_empty_relation_column_means_unlabelled(tmp_path):
    assert load(tmp_path, HEADER + "A is B,A,B,\n")[0].relation == ""


@pytest.mark.parametrize(
    "template",
    [
        "[X] is in {}.",
        "[X] is in [MASK] .",
        "{} is in {}",
        "{} is in",
        "%s is in",
        "{subject} is in {object}.",
    ],
)
def test_spellings_of_a_template(template):
    assert parse_template(template) == "[X] is in"


def test_mentions():
    assert make_example("Ann of Annapolis saw Ann's Bo", "Ann", "Bo").subject_spans == ((0, 3), (21, 24))
    assert make_example("New York City is in New York", "New York City", "New York").object_spans == (
        (20, 28),
    )
    assert make_example("東京は日本の首都", "東京", "日本").object_spans == ((3, 5),)
    row = dict(text=" e\u0301 Ann Bo Ann", subject="Ann", object="Bo", subject_start=11, subject_end=14)
    assert rr.load_examples([row])[0].subject_spans == ((9, 12),)


def test_the_sample_and_drawing_from_it():
    sample = rr.load_examples("sample")
    assert list(Counter(e.relation for e in sample).values()) == [25] * 8
    assert len({(e.relation, e.order) for e in sample}) == 16
    few, more, other = (
        set(rr.load_examples("sample", per_relation=n, seed=s)) for n, s in ((3, 0), (6, 0), (3, 1))
    )
    assert len(few) == 24 and few < more and few != other
    with pytest.raises(rr.RelrecallError, match="Choose from: crosses"):
        rr.load_examples("sample", relations=["father"])


@needs_data
def test_fewrel():
    examples = rr.load_examples("fewrel")
    first = [e for e in examples if e.order == "subject-first"]
    assert (len(examples), len(first), sum(e.relation == "P155" for e in first)) == (11200, 6128, 99)
    assert sum(e.object_spans[0][0] == 0 for e in examples) == 466
    assert sum(len(e.subject_spans + e.object_spans) > 2 for e in examples) == 420
    assert (examples[0].subject, examples.relation_names["P177"]) == ("Cape Girardeau Bridge", "crosses")


@needs_data
def test_pararel_reproduces_the_papers_table_1():
    facts, published = rr.load_facts("pararel"), pd.read_csv(ROOT / "data/published/consistency_counts.csv")
    subjects = Counter(fact.relation for fact in facts)
    found = [[relation, len(forms), subjects[relation]] for relation, forms in facts.templates.items()]
    assert found == published[["relation", "templates", "subjects"]].to_numpy().tolist()
    sampled = rr.load_facts("pararel", relations=["P36", "P19"], per_relation=5)
    assert len(sampled) == 10 and sampled.objects["P19"] == facts.objects["P19"]


def test_fact_layouts():
    folder = ROOT / "data/facts"
    joined, apart = (
        rr.load_facts(folder / "facts.csv"),
        rr.load_facts(folder / "triples.csv", templates=folder / "templates.csv"),
    )
    assert list(joined) == list(apart) and joined[2] == rr.Fact("Bogotá", "Colombia", "capital of")
    expected = {"capital of": ("[X] is the capital of", "[X] is the capital city of", "[X], the capital of")}
    assert joined.templates == apart.templates == expected
    for name, rival in (("known.json", None), ("counterfact.json", "Peru")):
        assert rr.load_facts(folder / name)[1] == rr.Fact(
            "Nairobi", "Kenya", "P1376", "Nairobi is the capital of", rival=rival
        )
    with pytest.raises(rr.RelrecallError, match="No template"):
        rr.load_facts(folder / "triples.csv")


@pytest.mark.parametrize(
    "template",
    [
        "[Y] is home to [X].",
        "[X] is a [Y] citizen.",
        "is in [Y]",
        "[X] and [X]",
        "{} {} {}",
        "[X] is in.",
        "[X] is {answer}",
        "[X] is [y].",
    ],
)
def test_templates_must_end_at_the_object(template):
    with pytest.raises(rr.RelrecallError, match="end at the object"):
        parse_template(template)
