import io
import json
import subprocess
import sys

import pytest
from conftest import ROOT

import relrecall as rr
from relrecall.cli import main
from relrecall.cli.parser import COMMANDS

EXAMPLES = str(ROOT / "data/examples/examples.csv")
FEW = ["--episodes", "2", "--n-features", "5"]
CASES = {
    "demo": ([], "ridge_probe"),
    "probe": ([*FEW, "--controls", "--per-layer", "--held-out", "--seed", "1", "2"], "tfidf_accuracy"),
    "grid": ([*FEW, "--k-shot", "1", "2", "--feature", "mlp", "att_h"], "cells"),
    "relations": ([*FEW, "--offline"], "correlates"),
    "lexical": ([*FEW, "--n-way", "2"], "strong_align"),
    "fit": (["--save", "probe.zip"], "relations"),
    "explain": (["--text", "Oslo is in Norway", "--subject", "Oslo", "--object", "Norway"], "token_scores"),
    "predict": (["--input", EXAMPLES, "--abstain", "0.9"], "predictions"),
    "ablate": (["--per-relation", "2", "--counts", "1", "2"], "curves"),
    "faithfulness": (["--per-relation", "2", "--counts", "1"], "lead"),
    "trace": (
        ["--prompt", "Oslo is in", "--subject", "Oslo", "--kind", "resid", "mlp", "--window", "2"],
        "traces",
    ),
    "consistency": (
        ["--per-relation", "2", "--threshold", "-1", "--judgements", str(ROOT / "data/facts/judgements.csv")],
        "metric_choice",
    ),
    "trace-facts": (["--data", str(ROOT / "data/facts/known.json"), "--noise-std", "subjects"], "facts"),
    "repair": (["--per-relation", "2", "--threshold", "-1", "--limit", "2"], "heads"),
    "check": ([], "passed"),
}


@pytest.mark.parametrize("command", sorted(set(COMMANDS) - {"cache"}))
def test_each_command_prints_json_and_writes_a_report(command, folder, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    flags, key = CASES[command]
    assert main([command, "--model", folder, "--json", "--out", "out", *flags]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert key in printed and printed["settings"]["model"] == rr.load("out").settings["model"] == folder
    assert (tmp_path / "out/report.html").exists() and list(tmp_path.glob("out/*.csv"))


def test_output_that_the_stream_cannot_encode_is_escaped(folder, tmp_path, monkeypatch):
    redirected = io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True)  # as on Windows
    monkeypatch.setattr(sys, "stdout", redirected)
    flags = ["--prompt", "東京 is in", "--subject", "東京", "--out", str(tmp_path)]
    assert main(["trace", "--model", folder, *flags]) == 0
    assert rb"\u6771\u4eac is in" in redirected.buffer.getvalue() and rr.load(tmp_path).subject == "東京"


def test_flags_mirror_the_keywords(folder, capsys):
    options = dict(
        n_way=3,
        k_shot=2,
        n_query=4,
        episodes=3,
        feature="mlp_h",
        probe="ridge",
        n_features=7,
        ties="index",
        seed=5,
    )
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    main(["probe", "--model", folder, "--order", "subject-first", "--per-relation", "9", *flags])
    expected = rr.few_shot(
        rr.extract(folder, rr.load_examples("sample", order="subject-first", per_relation=9)), **options
    )
    assert capsys.readouterr().out == f"{expected!r}\n"


def test_a_saved_probe_is_applied_to_a_file(folder, tmp_path, capsys):
    saved = str(tmp_path / "probe.zip")
    main(["fit", "--model", folder, "--data", EXAMPLES, "--probe", "ridge", "--save", saved])
    for command in ("predict", "explain"):
        capsys.readouterr()
        assert (
            main([command, "--load", saved, "--data", EXAMPLES, "--json", "--out", str(tmp_path / command)])
            == 0
        )
        assert json.loads(capsys.readouterr().out)["accuracy"] == 1
    assert (tmp_path / "explain/token_scores.csv").exists()
    assert main(["predict", "--load", saved, "--data", EXAMPLES, "--probe", "adam"]) == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["probe", "--data", "missing.csv"], "Cannot read missing.csv"),
        (["probe", "--n-way", "99"], "Lower n_way"),
        (["explain", "--text", "Oslo"], "together"),
        (["probe", "--data", "here/episodes.csv", "--out", "here"], "could write over"),
        (["probe", "--feature", "att_e1"], "--order subject-first"),
        (["ablate", "--load", "probe.zip"], "Give --data"),
        (["predict"], "--input FILE"),
        (["trace", "--prompt", "Oslo is", "--subject", "Lima"], "'Lima' is not in"),
        (["check", "--out", EXAMPLES], "Cannot write"),
    ],
)
def test_a_mistake_exits_2_with_its_cause(arguments, message, folder, capsys):
    assert main([*arguments, "--model", folder]) == 2
    printed = capsys.readouterr()
    assert message in printed.err and not printed.out


def test_repeated_rows_stay_out_of_the_unseen_half(folder, tmp_path):
    from relrecall.cli.commands import _probe_and_unseen

    frame = rr.load_examples("sample", per_relation=2).to_frame()
    frame.loc[frame.index.repeat(2)].to_csv(tmp_path / "twice.csv")
    probe, unseen = _probe_and_unseen({"model": folder, "data": str(tmp_path / "twice.csv")})
    assert probe.settings["examples"] == 8 and [e.text for e in unseen.examples] == list(frame["text"][1::2])


def test_the_cache_command(model, cache, capsys):
    rr.extract(model, EXAMPLES, features=["att_h"])
    for flags, files in (([], 1), (["--clear", "traces"], 1), (["--clear"], 0)):
        main(["cache", "--json", *flags])
        assert json.loads(capsys.readouterr().out)["cache"][0]["files"] == files


def test_help_does_not_import_torch():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "relrecall", "probe", "--help"],
        capture_output=True,
        text=True,
    )
    assert "--k-shot" in done.stdout and "argparse" in done.stderr and "torch" not in done.stderr
