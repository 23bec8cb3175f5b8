import csv
import dataclasses
import io
import json
import zipfile

import pandas as pd
import pytest
import torch
from conftest import ROOT
from every_result import LABEL, SENTENCE, SUBJECT

import relrecall as rr
from relrecall.blocks import Histograms
from relrecall.results.archive import FORMAT
from relrecall.views.charts import draw
from relrecall.views.spreadsheets import csv_bytes

KINDS = [
    name
    for name in rr.__all__
    if isinstance(getattr(rr, name), type) and issubclass(getattr(rr, name), rr.Result) and name != "Result"
]
WITH_TOKEN_VIEWS = ("Explanation", "Predictions", "Scan", "DirectEffects", "Dissection", "Head")


@pytest.mark.parametrize("kind", KINDS)
def test_every_result_is_frozen_shows_itself_and_survives_saving(results, kind, tmp_path):
    result = results[kind]
    with pytest.raises(dataclasses.FrozenInstanceError):
        result.settings = {}
    loaded = rr.load(result.report(tmp_path).parent)
    assert repr(loaded) == repr(result) and len(repr(result)) < 1200 and loaded.settings == result.settings
    for name, table in result.tables().items():
        pd.testing.assert_frame_equal(loaded.tables()[name], table, check_exact=True)
        assert len(pd.read_csv(tmp_path / f"{name}.csv")) == len(table)
    page = (tmp_path / "report.html").read_text()
    assert page.count('data-bundle="Plotly"') == (kind != "Check") and "transformer-lens" in page
    assert page.count('data-bundle="CircuitsVis"') == (kind in WITH_TOKEN_VIEWS)
    assert "<img src=x" not in page and "<b>&amp;" not in page


def test_exported_cells_cannot_run_as_formulas(results, tmp_path):
    results["RelationScores"].report(tmp_path)
    confusion = pd.read_csv(tmp_path / "confusion.csv")
    assert confusion.columns[1] == confusion.iloc[0, 0] == f"'{LABEL}"
    assert pd.read_csv(tmp_path / "head_scores.csv")["head_score"].min() < 0  # numbers stay numbers
    assert f"'{LABEL}" in set(pd.read_csv(tmp_path / "queries.csv")["relation"])


def test_a_carriage_return_stays_within_its_cell():
    written = csv_bytes(pd.DataFrame({"token": ["a\r=1+1"], "value": [2]})).decode("utf-8-sig")
    assert list(csv.reader(io.StringIO(written, newline=""))) == [["token", "value"], ["a\r=1+1", "2"]]


@pytest.mark.parametrize(
    "path", sorted(ROOT.glob("tests/formats/*/*.zip")), ids=lambda path: f"{path.parent.name}-{path.stem}"
)
def test_files_of_every_format_still_open(path):
    """The fixtures are never rewritten: a new format adds a folder beside them."""
    result = rr.load(path)
    assert type(result).__name__ == path.stem and len(result.to_frame()) and result.summary()
    assert "Settings and versions" in result._repr_html_()


def test_every_kind_of_result_has_a_fixture_of_the_present_format():
    kinds = {
        name
        for name in rr.__all__
        if isinstance(kind := getattr(rr, name), type) and issubclass(kind, rr.Result)
    }
    assert {path.stem for path in ROOT.glob(f"tests/formats/{FORMAT}/*.zip")} == kinds - {"Result"}


def test_a_probe_of_format_1_still_gives_its_answer():
    model = rr.load_model(ROOT / "tests/formats/1/model")
    probe, then = (
        rr.load(ROOT / "tests/formats/1/Probe.zip", model=model),
        rr.load(ROOT / "tests/formats/1/Explanation.zip"),
    )
    now = probe.explain(SENTENCE, subject=SUBJECT, object="Bo")
    torch.testing.assert_close(now.token_scores, then.token_scores, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize(
    ("document", "message"),
    [
        ({"format": 99}, "Upgrade relrecall"),
        ({"format": 1, "result": {"class": "clear_cache", "fields": {}}}, "not a result"),
    ],
)
def test_foreign_files_are_refused(results, tmp_path, document, message):
    with (
        zipfile.ZipFile(results["Trace"].save(tmp_path)) as sound,
        zipfile.ZipFile(tmp_path / "x", "w") as archive,
    ):
        archive.writestr("result.json", json.dumps(document))
        archive.writestr("arrays.safetensors", sound.read("arrays.safetensors"))
    with pytest.raises(rr.RelrecallError, match=message):
        rr.load(tmp_path / "x")


def test_a_cut_file_is_refused(results, tmp_path):
    path = results["Trace"].save(tmp_path)
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(rr.RelrecallError, match="damaged"):
        rr.load(path)


@pytest.mark.parametrize(("count", "scale", "title"), [(3, None, "facts"), (300, "log", "facts (log scale)")])
def test_only_tall_histograms_get_a_log_axis_and_it_is_named(count, scale, title):
    axis = draw(
        Histograms({"": {"": [0.0] * count + [1.0]}}, title="", x_title="", y_title="facts", log=True)
    ).layout.yaxis
    assert (axis.type, axis.title.text) == (scale, title)
