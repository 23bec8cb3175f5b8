"""A report is made to be sent on. It holds what was used and what was warned of, and nothing else of the user's."""

import html
import inspect
import io
import json
import warnings
import zipfile

import pandas as pd
import pytest
from every_result import every_result
from test_saving import KINDS
from tiny import save_tiny

import relrecall as rr

pytestmark = pytest.mark.usefixtures("without_pictures")
FOLDER, PASSAGE, SUBJECT, OBJECT, RELATION, BAD_ROW = (
    f"Zzz{name}" for name in ("folder", "passage", "subject", "object", "relation", "badrow")
)


def from_a_file(load, rows, folder, **options):
    """The rows, two that are to be sliced away, and one that is skipped with a warning."""
    first = rows[0]
    sliced = [
        {
            name: value.replace(first["subject"], SUBJECT)
            if isinstance(value, str) and name != "object"
            else value
            for name, value in first.items()
            if name in ("subject", "object", "relation", "prompt", "text")
        },
        dict(subject=SUBJECT, object=OBJECT, relation=RELATION),
    ]
    sliced[1] |= {"text": f"{SUBJECT} is {OBJECT}"} if "text" in first else {"prompt": f"{SUBJECT} is"}
    path = folder / f"{len(list(folder.iterdir()))}.jsonl"
    path.write_text(
        "\n".join(map(json.dumps, [*rows, *sliced, sliced[1] | {"subject": BAD_ROW, "object": ""}]))
    )
    loaded = load(path, skip_bad_rows=True, **options)
    assert len(loaded) == len(rows) + 2 and loaded.warnings
    return loaded


def as_rows(records):
    return [
        {name: value for name, value in row.items() if value not in (None, "", [])}
        for row in json.loads(records.to_frame().to_json(orient="records"))
    ]


def on_private_data(analysis, folder):
    """The analysis, given its data as a user would: a slice of a file, with passages that it is told not to use."""
    unused = {"context": False} if "context" in inspect.signature(analysis).parameters else {}

    def run(model, *arguments, **options):
        *others, data = arguments or [None]
        if analysis.__name__ == "extract":
            examples = from_a_file(rr.load_examples, as_rows(rr.load_examples(data)), folder)
            return analysis(model, examples, **options)[:-2]
        if isinstance(data, rr.Facts | list) and isinstance(data[0], rr.Fact):
            facts = rr.load_facts(data)
            rows = [row | ({"context": PASSAGE} if unused else {}) for row in as_rows(facts)]
            templates = {name: own for name, own in facts.templates.items() if own} or None
            facts = from_a_file(rr.load_facts, rows, folder, templates=templates)
            return analysis(model, *others, facts[:-2], **options | unused)
        return analysis(model, *arguments, **options)

    return run


@pytest.fixture(scope="module")
def private(tmp_path_factory):
    folder = tmp_path_factory.mktemp(FOLDER)
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(action="ignore"):
        for name in rr.__all__:
            function = getattr(rr, name)
            if inspect.isfunction(function) and [*inspect.signature(function).parameters][:1] in (
                ["model"],
                ["before"],
            ):
                patch.setattr(rr, name, on_private_data(function, folder))
        model = rr.load_model(save_tiny(folder / "model"))
        facts = rr.load_facts("sample", per_relation=1)
        of_facts = rr.dissect(model, facts, samples=1, threshold=-1)
        of_facts = [of_facts, rr.compare([of_facts] * 2), rr.head(model, facts, head=(1, 1))]
        of_facts.append(rr.ask(model, facts).score({0: rr.Ablate(mlps=[0])}))
        of_facts += [
            analysis(model, facts)
            for analysis in (rr.knockout, rr.logit_lens, rr.direct_effects, rr.lens_map)
        ]
        return every_result(model) | {type(result).__name__: result for result in of_facts}


def texts_of(folder):
    """Every file, and every member of a saved result, by name."""
    for path in folder.iterdir():
        if path.suffix != ".zip":
            yield path.name, path.read_text()
            continue
        with zipfile.ZipFile(path) as archive:
            for name in archive.namelist():
                content = archive.read(name)
                yield name, content.decode("latin-1")
                if name.endswith(".parquet"):
                    table = pd.read_parquet(io.BytesIO(content))
                    yield (
                        name,
                        table.to_csv() + repr([getattr(kind, "categories", ()) for kind in table.dtypes]),
                    )


@pytest.mark.parametrize("kind", KINDS)
def test_a_report_holds_no_path_and_nothing_unused(private, kind, tmp_path, tmp_path_factory):
    private[kind].report(tmp_path)
    secrets = (FOLDER, PASSAGE, SUBJECT, OBJECT, RELATION, BAD_ROW, str(tmp_path_factory.getbasetemp()))
    leaks = {
        name: text[max(0, place - 80) : place + 40]
        for name, text in texts_of(tmp_path)
        for secret in secrets
        if (place := text.find(secret)) >= 0
    }
    assert not leaks


def test_the_search_would_find_a_row_inside_a_saved_table(tmp_path):
    rr.EditScores(prompts=pd.DataFrame({"subject": [SUBJECT] * 100})).save(tmp_path)
    assert any(text.count(SUBJECT) == 100 for _, text in texts_of(tmp_path))


@pytest.mark.parametrize("kind", sorted(set(KINDS) - {"Check", "Comparison", "HeadTrace", "Trace"}))
def test_a_warning_about_the_data_reaches_every_page(private, kind):
    (message,) = {message.partition(":")[0] for message in private[kind].warnings if "bad row" in message}
    assert message in html.unescape(private[kind]._repr_html_())
