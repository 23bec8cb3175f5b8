"""Every script of `analyses` and `benchmarks` runs, at a tiny size."""

import re
import runpy
import subprocess
import sys
import warnings

import pytest
from conftest import ROOT

import relrecall as rr

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("without_pictures")]
ANALYSES = sorted({path.stem for path in (ROOT / "analyses").glob("*.py")} - {"common", "rewriting"})
OF_COUNTRIES = {  # these need relations that share subjects, as their default data has
    "transplant": ["--subjects=10", "--probe-subjects=8", "--episodes=2", "--search=1"],
    "neurons": ["--subjects=6"],
}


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


@pytest.fixture(scope="module")
def two_facts_each(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "facts.csv"
    templates = {"city": ["[X] is in", "[X] lives in"], "job": ["[X] works as", "[X] is a"]}
    rows = [
        f"Ann {n + 5},{name} {n},{name},{forms[n]}" for name, forms in templates.items() for n in range(2)
    ]
    path.write_text("\n".join(["subject,object,relation,template", *rows]))
    return str(path)


@pytest.mark.parametrize("name", ANALYSES)
def test_an_analysis_writes_its_report_and_tables(
    name, folder, ten_relations, two_facts_each, tmp_path, monkeypatch, capsys
):
    script = ROOT / "analyses" / f"{name}.py"
    if name in OF_COUNTRIES:
        flags = ["--threshold", "-1", *OF_COUNTRIES[name]]
    elif "tracing_flags" in script.read_text():
        flags = ["--data", "sample", "--per-relation", "2", "--threshold", "-1"]
        flags += (
            ["--per-relation", "8"] if name in ("circuits", "capital") else []
        )  # these need so many subjects
        flags += ["--per-relation", "4"] if name == "mending" else []
        flags += ["--seeds", "3", "--facts", "3"] if name == "draws" else []
        flags += ["--data", two_facts_each] if name == "subject_control" else []
    else:
        flags = ["--data", ten_relations, "--episodes", "2", "--seed", "1"]
    run(
        script,
        ["--model", folder, "--out", str(tmp_path), "--tables", str(tmp_path / "kept"), *flags],
        monkeypatch,
    )
    printed, tables = capsys.readouterr().out, [path.read_text() for path in tmp_path.rglob("*.txt")]
    assert list(tmp_path.rglob("report.html")) and tables
    assert len(list(tmp_path.glob("kept/**/*.csv"))) == len(tables)
    assert all(table in printed for table in tables) and re.search(r"\d\.\d", printed)


def test_the_study_of_rewriting_writes_its_tables(folder, tmp_path, monkeypatch):
    rows = [
        f"{name},Peru,Chad,{name} is in"
        for name in ("Oslo", "Lima", "Riga", "Bern", "Rome", "Kyiv", "Baku", "Graz")
    ]
    (tmp_path / "edits.csv").write_text("\n".join(["subject,object,rival,prompt", *rows]))
    (tmp_path / "prose.txt").write_text(
        "\n".join(each.text for each in rr.load_examples("sample")[:43]), "utf-8"
    )
    flags = [f"--{name}={folder}" for name in ("model", "llama", "medium")]
    flags += [f"--counterfact={tmp_path}/edits.csv", f"--texts={tmp_path}/prose.txt", f"--out={tmp_path}"]
    run(ROOT / "analyses/rewriting.py", [*flags, "--facts=2", "--threshold=-1"], monkeypatch)
    assert len(list(tmp_path.glob("rewriting/*.csv"))) >= 4


@pytest.mark.parametrize(
    ("name", "line"),
    [
        ("extraction", r"att_h alone: .*x; largest difference"),
        ("episodes", r"adam episode, 8-way: .*% of predictions equal"),
        ("tracing", r"mlp trace, ROME-style loop: .*x; largest difference"),
        ("trace_options", r"second prompt: .*x; largest difference"),
        ("questions", r"knockout, one prompt: .*x; largest difference"),
        ("circuits", r"single-head ablations, .*x; largest difference"),
        ("interchange", r"batched loop: .*x; largest difference"),
        ("rewriting", r"ROME-style loop: .*x; largest difference"),
        ("long_prompts", r"One knockout after 600 tokens"),
        ("linear_maps", r"faithfulness sweep, .*x; largest difference"),
        ("study", r"[1-9]\d* traces: .*x; largest difference"),
        ("release", r"A linear map: .*x; relative difference"),
        ("precision", r"Of \d+ gates"),
        ("memory", r"mlp_h episodes at .* MB"),
    ],
)
def test_a_benchmark_agrees_with_its_baseline_and_prints_its_line(name, line, monkeypatch, capsys):
    if name == "release" and subprocess.run(["git", "cat-file", "-e", "0a3b0f1"], cwd=ROOT).returncode:
        pytest.skip("this clone lacks the release's commit")
    with warnings.catch_warnings():
        run(ROOT / "benchmarks" / f"{name}.py", ["--tiny"], monkeypatch)
    assert re.search(line, capsys.readouterr().out)
