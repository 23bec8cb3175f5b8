"""Every script of `analyses` and `benchmarks` runs, at a tiny size."""

import re
import runpy
import sys

import pytest
from conftest import ROOT

pytestmark = pytest.mark.slow
ANALYSES = sorted({path.stem for path in (ROOT / "analyses").glob("*.py")} - {"common"})


def run(script, arguments, monkeypatch):
    monkeypatch.syspath_prepend(script.parent)
    monkeypatch.setattr(sys, "argv", [str(script), *arguments])
    runpy.run_path(str(script), run_name="__main__")


@pytest.fixture(scope="module")
def ten_relations(tmp_path_factory):
    """The papers' tasks go up to 10-way."""
    path = tmp_path_factory.mktemp("data") / "examples.csv"
    rows = [f"Ann {relation} {n} is in Bo,Ann,Bo,{relation}" for relation in "abcdefghij" for n in range(26)]
    path.write_text("\n".join(["text,subject,object,relation", *rows]))
    return str(path)


@pytest.mark.parametrize("name", ANALYSES)
def test_an_analysis_writes_its_report_and_tables(name, folder, ten_relations, tmp_path, monkeypatch, capsys):
    script = ROOT / "analyses" / f"{name}.py"
    if "tracing_flags" in script.read_text():
        flags = ["--data", "sample", "--per-relation", "2", "--threshold", "-1"]
    else:
        flags = ["--data", ten_relations, "--episodes", "2", "--seed", "1"]
    run(script, ["--model", folder, "--out", str(tmp_path), *flags], monkeypatch)
    printed, tables = capsys.readouterr().out, [path.read_text() for path in tmp_path.rglob("*.txt")]
    assert list(tmp_path.rglob("report.html")) and tables
    assert all(table in printed for table in tables) and re.search(r"\d\.\d", printed)
