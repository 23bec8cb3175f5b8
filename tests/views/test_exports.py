"""What `export` is asked for is what its file holds."""

import os
import re
import shutil
import subprocess
from dataclasses import replace
from xml.etree import ElementTree

import pandas as pd
import pytest
from conftest import ROOT

import relrecall as rr
from relrecall.blocks import Heading, Table
from relrecall.cli import main
from relrecall.views.markup import document
from relrecall.views.tokens import token_view_data

SAVED = ROOT / "tests/formats/1"
TOKENS = [" Paris", "Paris", "Paris ", "a\x00\t\x1b\u200b\n", "--", "λόγος", "東京", "\ufffd", "Łódź ą"]


def saved(kind):
    return rr.load(SAVED / f"{kind}.zip")


def with_table(**columns):
    return replace(saved("Check"), checks=pd.DataFrame(columns))


def texts_in(path):
    return [text.text for text in ElementTree.parse(path).iter("{http://www.w3.org/2000/svg}text")]


@pytest.mark.filterwarnings("ignore:No installed font")
def test_a_figure_is_chosen_by_name_and_takes_a_title(results, tmp_path):
    why, path = results["Explanation"].contrasting("mother", "author"), tmp_path / "a.svg"
    assert "TokenScore: 'mother' against 'author'" in texts_in(why.export(path))
    assert "HeadScore: 'mother' against 'author'" in texts_in(why.export(path, figure="headscore"))
    retitled = texts_in(why.export(path, figure=1, title="$Mine$\x00"))
    assert r"$Mine$\x00" in retitled and not [text for text in retitled if "mother" in text]
    for figure, message in (
        ("mother", "Several figures match"),
        ("father", "has 0: TokenScore.*; 1: HeadScore"),
    ):
        with pytest.raises(rr.RelrecallError, match=message):
            why.export(path, figure=figure)


def test_a_scans_files_keep_tokens_and_labels_apart(tmp_path):
    scan = saved("Scan")
    table = pd.read_csv(scan.export(tmp_path / "a.csv", table="probabilities"), keep_default_na=False)
    assert (
        list(table["token"].str.removeprefix("'")) == list(scan.readings["token"]) and len(table.columns) == 5
    )
    assert table.iloc[:, 2:].to_numpy() == pytest.approx(scan.probabilities.to_numpy())
    texts, ends = (
        texts_in(scan.export(tmp_path / "a.svg")),
        scan.readings[scan.readings["token"].shift(-1) != ""],
    )
    assert [text for text in texts if text and text[1:-1] in scan.probabilities] == [
        f"[{relation}]" for relation in ends["reading"]
    ]
    view = token_view_data(next(block for block in scan.page() if hasattr(block, "roles")))
    shown = [sum(view["values"][0][0][part] for part in letter["parts"]) for letter in view["full"]]
    assert len(shown) < len(scan.readings) and shown == pytest.approx(list(ends["p_here"]), rel=1e-4)


def test_each_table_of_a_page_downloads_under_a_name_of_its_own():
    table = Table(pd.DataFrame({"layer": [0, 1], "../x": 0}), rows=1)
    page = document("Knockout: gpt2", [table, Heading("Top heads"), table, table], {})
    assert re.findall('data-name="(.*?)"', page) == [
        f"knockout_gpt2-{name}.csv" for name in ("layer_x", "top_heads", "top_heads_2")
    ]


def test_a_table_is_cut_to_its_rows_and_columns(tmp_path):
    result, path = with_table(a=[10, 11, 12], b=["x", "y", "z"], c=0), tmp_path / "a.csv"
    for rows, expected in ((2, [10, 11]), (slice(1, None), [11, 12]), ([2, 0], [12, 10])):
        table = pd.read_csv(result.export(path, rows=rows, columns=["b", "a"]))
        assert list(table.columns) == ["b", "a"] and list(table["a"]) == expected
    flags = ["--load", str(result.save(tmp_path)), "--to", str(tmp_path / "a.tex")]
    assert main(["export", *flags, "--rows", "1", "--columns", "b", "a", "--title", "5% off"]) == 0
    written = (tmp_path / "a.tex").read_text()
    assert result.to_latex(rows=1, columns=["b", "a"]) in written and r"\caption{5\% off}" in written
    assert "x & 10" in written and "11" not in written
    for options, message in (
        ({"rows": [3]}, "from 0 to 2"),
        ({"rows": [0.5]}, "from 0 to 2"),
        ({"rows": -1}, "at least 1"),
        ({"columns": ["d"]}, "Choose from: a, b, c"),
        ({"title": "Mine"}, "no title"),
    ):
        with pytest.raises(rr.RelrecallError, match=message):
            result.export(path, **options)
    with pytest.raises(rr.RelrecallError, match="cannot hold that"):
        result.export(tmp_path / "a.svg", rows=1)


def test_latex_shows_every_character_and_says_what_rare_ones_need():
    assert with_table(token=TOKENS[:3]).to_latex().splitlines()[4:7] == [
        r"\textvisiblespace{}Paris \\",
        r"Paris \\",
        r"Paris\textvisiblespace{} \\",
    ]
    with pytest.warns(UserWarning, match="XeLaTeX"):
        text = with_table(token=TOKENS).to_latex()
    assert text.startswith("% Where the font lacks") and text.replace("\n", "").isprintable()


@pytest.mark.filterwarnings("ignore:LaTeX's default font")
@pytest.mark.parametrize("engine", ["pdflatex", "xelatex"])
def test_latex_compiles_and_drops_no_letter(engine, tmp_path):
    if not shutil.which(engine) and not os.environ.get("CI"):
        pytest.skip(f"{engine} is not on PATH")
    letters = [*map(chr, range(0x250)), *map(chr, range(0x391, 0x3CA)), *map(chr, range(0x2010, 0x2030))]
    rows = ["".join(letters[start : start + 40]) for start in range(0, len(letters), 40)]
    with_table(token=TOKENS + rows).export(tmp_path / "table.tex", title="東京 & λ")
    document = r"\documentclass{article}\usepackage{booktabs}\begin{document}\input{table}\end{document}"
    (tmp_path / "paper.tex").write_text(document)
    run = subprocess.run([engine, "-interaction=nonstopmode", "paper"], cwd=tmp_path, capture_output=True)
    log = (tmp_path / "paper.log").read_text(errors="replace")
    assert run.returncode == 0 and "Missing character" not in log, log[-3000:]
