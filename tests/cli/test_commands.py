"""Each command prints the numbers that the library gives."""

import inspect
import io
import json
import os
import re
import shutil
import subprocess
import sys

import pytest
from conftest import ROOT
from planted import copying_weights
from tiny import make_tokenizer, save_tiny

import relrecall as rr
from relrecall.cli import main
from relrecall.cli.command import COMMANDS
from relrecall.cli.printing import jsonable
from relrecall.cli.running import QUESTIONS, parse

pytestmark = pytest.mark.usefixtures("without_pictures")
EXAMPLES, JUDGEMENTS, KNOWN, CONFLICTS = (
    str(ROOT / "data" / name)
    for name in ("examples/examples.csv", "facts/judgements.csv", "facts/known.json", "facts/conflicts.csv")
)
COUNTRIES = str(ROOT / "data/facts/countries.csv")
FEW, FEW_FLAGS = dict(episodes=2, n_features=5), ["--episodes", "2", "--n-features", "5"]
RELATION = rr.load_facts("sample")[0].relation
ONE_RELATION = ["--relations", RELATION, "--per-relation=2", "--layer=1"]
OSLO = dict(text="Oslo is in Norway", subject="Oslo", object="Norway")


def sample(model, **options):
    return rr.extract(model, rr.load_examples("sample", **options))


def small_map(model):
    return rr.fit_lre(model, rr.load_facts("sample", relations=[RELATION], per_relation=2), layer=1)


def halves(model, **options):
    fitting, unseen = sample(model, per_relation=2, **options).halves()
    return rr.fit_probe(fitting), unseen


def small_study(model):
    return rr.consistency(model, rr.load_facts("sample", per_relation=2), threshold=-1)


def two_traces(model):
    options = dict(prompt="Oslo is in", subject="Oslo", samples=3, seed=4)
    return rr.compare([rr.trace(model, **options), rr.trace(model, **options, kind="mlp", window=2)])


def demo_explanation(model):
    sentence = "The Margaret Bridge carries trams over the Danube."
    return rr.fit_probe(sample(model)).explain(sentence, subject="Margaret Bridge", object="Danube")


# By command: its flags, the same in Python, and the keys under which it prints further results.
CASES = {
    "demo": ([], demo_explanation, ["causal_trace", "dissection", "few-shot_probe"]),
    "probe": (
        [*FEW_FLAGS, "--controls", "--per-layer", "--held-out", "--seed", "1", "2"],
        lambda model: rr.few_shot(
            sample(model), controls=True, per_layer=True, held_out=True, seed=[1, 2], **FEW
        ),
        [],
    ),
    "grid": (
        [*FEW_FLAGS, "--k-shot", "1", "2", "--feature", "mlp", "att_h"],
        lambda model: rr.few_shot_grid(sample(model), k_shot=[1, 2], feature=["mlp", "att_h"], **FEW),
        [],
    ),
    "relations": (
        [*FEW_FLAGS, "--offline"],
        lambda model: rr.score_relations(sample(model), **FEW),
        ["correlates"],
    ),
    "lexical": (
        [*FEW_FLAGS, "--n-way", "2"],
        lambda model: rr.lexical_cues(sample(model), n_way=2, **FEW),
        [],
    ),
    "fit": (["--save", "probe.zip", "--seed", "3"], lambda model: rr.fit_probe(sample(model), seed=3), []),
    "explain": (
        [f"--{name}={value}" for name, value in OSLO.items()],
        lambda model: rr.fit_probe(sample(model)).explain(**OSLO),
        [],
    ),
    "predict": (
        ["--input", EXAMPLES, "--abstain", "0.9"],
        lambda model: rr.fit_probe(sample(model)).predict(EXAMPLES, abstain=0.9),
        [],
    ),
    "ablate": (
        ["--per-relation", "2", "--heads", "1.2", "0.3", "--random-sets", "2"],
        lambda model: rr.ablate_heads(*halves(model), heads=[(1, 2), (0, 3)], random_sets=2),
        [],
    ),
    "faithfulness": (
        ["--per-relation", "2", "--counts", "1"],
        lambda model: rr.faithfulness(*halves(model), counts=[1]),
        [],
    ),
    "trace": (
        [
            "--prompt=Oslo is in",
            "--subject=Oslo",
            "--kind",
            "resid",
            "mlp",
            "--window=2",
            "--samples=3",
            "--seed=4",
        ],
        two_traces,
        [],
    ),
    "consistency": (
        ["--per-relation", "2", "--threshold", "-1", "--judgements", JUDGEMENTS],
        small_study,
        ["metric_choice"],
    ),
    "trace-facts": (
        ["--data", KNOWN, "--noise-std", "subjects", "--threshold", "-1", "--kind", "attn"],
        lambda model: rr.trace_facts(model, KNOWN, noise_std="subjects", threshold=-1, kinds=["attn"]),
        [],
    ),
    "repair": (
        ["--per-relation", "2", "--threshold", "-1", "--limit", "2"],
        lambda model: rr.repair(model, small_study(model), limit=2),
        [],
    ),
    "knowledge": (
        ["--per-relation", "2", "--no-bos", "--chat", "Go on."],
        lambda model: rr.knowledge(model, rr.load_facts("sample", per_relation=2), bos=False, chat="Go on."),
        [],
    ),
    "scan": (
        ["--facts", "--per-relation", "6", "--text", "Oslo is in", "--generate", "2"],
        lambda model: rr.fit_probe(
            rr.extract(model, rr.load_facts("sample", per_relation=6), layout="plain")
        ).scan("Oslo is in", generate=2),
        [],
    ),
    "knockout": (
        ["--prompt=Oslo is in", "--groups", "name=Oslo", "end=-1", "--window=2"],
        lambda model: rr.knockout(model, "Oslo is in", groups={"name": "Oslo", "end": [-1]}, window=2),
        [],
    ),
    "lens": (
        ["--data", CONFLICTS, "--no-bos", "--context", "--rival"],
        lambda model: rr.logit_lens(model, CONFLICTS, bos=False, context=True, rival=True),
        [],
    ),
    "direct-effects": (
        ["--prompt=Oslo is in", "--subject=Oslo", "--rival=Peru"],
        lambda model: rr.direct_effects(model, "Oslo is in", subject="Oslo", rival="Peru"),
        [],
    ),
    "dissect": (
        ["--data", KNOWN, "--samples=1", "--threshold=-1"],
        lambda model: rr.dissect(model, KNOWN, samples=1, threshold=-1),
        [],
    ),
    "diagnose": (["--data", KNOWN], lambda model: rr.diagnose(model, KNOWN), []),
    "probe-against-model": (
        ["--per-relation=2", "--order=subject-first", "--samples=1"],
        lambda model: rr.probe_against_model(*halves(model, order="subject-first"), samples=1),
        [],
    ),
    "circuit": (
        ["--relations", RELATION, "--all-facts", "--heads", "1.2", "0.3", "--random-sets=1"],
        lambda model: rr.circuit(
            model,
            rr.load_facts("sample", relations=[RELATION]),
            only_known=False,
            heads=[(1, 2), (0, 3)],
            random_sets=1,
        ),
        [],
    ),
    "head": (
        ["--prompt=Oslo is in", "--subject=Oslo", "--head=1.2", "--top=2"],
        lambda model: rr.head(model, "Oslo is in", (1, 2), subject="Oslo", top=2),
        [],
    ),
    "fit-lre": ([*ONE_RELATION, "--subjects", "Oslo"], small_map, []),
    "attribute-lens": ([*ONE_RELATION, "--text=Oslo is"], lambda model: small_map(model).lens("Oslo is"), []),
    "transplant": (
        [
            "--data",
            COUNTRIES,
            "--relations",
            "capital",
            "language",
            "--per-relation=24",
            "--all-facts",
            "--donors=1",
        ],
        lambda model: rr.transplant(
            model,
            rr.load_facts(COUNTRIES, relations=["capital", "language"], per_relation=24),
            only_known=False,
            donors=1,
        ),
        [],
    ),
    "neurons": (
        ["--per-relation=4", "--all-facts", "--counts", "2", "4"],
        lambda model: rr.neurons(
            model, rr.load_facts("sample", per_relation=4), only_known=False, counts=[2, 4]
        ),
        [],
    ),
    "check": ([], rr.check, []),
    "lens-map": (
        ["--prompt=Oslo is in", "--targets", "a", "of"],
        lambda model: rr.lens_map(model, "Oslo is in", targets=["a", "of"]),
        [],
    ),
    "conflict": (
        ["--data", CONFLICTS, "--passage={answer}!", "--seed=2"],
        lambda model: rr.conflict(model, CONFLICTS, passage="{answer}!", seed=2),
        [],
    ),
}


@pytest.mark.filterwarnings("ignore:The probe was not fitted on")
@pytest.mark.parametrize(
    "command",
    sorted(
        set(COMMANDS)
        - {"cache", "export", "evaluate-lre", "compare", "score-edit", "rewrite", "rewrite-layers"}
    ),
)
def test_each_command_prints_and_saves_what_the_library_gives(command, folder, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    flags, in_python, further = CASES[command]
    expected = in_python(rr.load_model(folder))
    assert main([command, "--model", folder, "--json", "--out", "out", *flags]) == 0
    printed, saved = json.loads(capsys.readouterr().out), rr.load("out")
    assert all(printed.pop(key) for key in further)
    assert set(printed.pop("warnings")) >= set(expected.warnings)
    assert printed == jsonable(expected.summary() | {"settings": expected.settings})
    assert jsonable(saved.tables()) == jsonable(expected.tables())
    assert (tmp_path / "out/report.html").exists() and list(tmp_path.glob("out/*.csv"))


def test_evaluate_lre_prints_the_scores_of_a_model_that_has_a_linear_map(copying, tmp_path, capsys):
    copying_weights().save_pretrained(tmp_path)
    make_tokenizer().save_pretrained(tmp_path)
    data = tmp_path / "data/facts.csv"
    data.parent.mkdir()
    copying[1].to_frame().assign(template="a [X] is").to_csv(data, index=False)
    flags = ["--n-train=3", "--draws=2", "--ranks", "2", "48", "--json"]
    assert main(["evaluate-lre", "--model", str(tmp_path), "--data", str(data), *flags]) == 0
    expected, printed = (
        rr.evaluate_lre(*copying, n_train=3, draws=2, ranks=[2, 48]),
        json.loads(capsys.readouterr().out),
    )
    assert printed["relations"] == jsonable(expected.relations) and printed["relations"][0]["causality"] > 0.9


def test_score_edit_takes_a_second_model(folder, tmp_path, capsys):
    after = save_tiny(tmp_path, seed=1)
    (tmp_path / "prose.txt").write_text("It rained all day.\nPrices rose again in May.\n")
    flags = ["--after", after, "--data", CONFLICTS, "--held-out", str(tmp_path / "prose.txt"), "--json"]
    assert main(["score-edit", "--model", folder, *flags]) == 0
    expected = rr.score_edit(folder, after, CONFLICTS, held_out=tmp_path / "prose.txt")
    assert json.loads(capsys.readouterr().out)["intervals"] == jsonable(expected.intervals)


@pytest.mark.parametrize("line", ["rewrite", "rewrite-layers", "score-edit --after edited", "transplant"])
def test_a_command_that_the_sample_cannot_serve_asks_for_data(line, capsys):
    with pytest.raises(SystemExit):
        parse(line.split())
    assert "--data" in capsys.readouterr().err
    assert parse([*line.split(), "--data", CONFLICTS])


def test_help_groups_every_command_and_its_flags(capsys):
    assert sorted(name for names in QUESTIONS.values() for name in names) == sorted(COMMANDS)
    with pytest.raises(SystemExit, match="0"):
        main(["trace", "--help"])
    sections = {
        part.split(":\n")[0]: " ".join(part.split()) for part in capsys.readouterr().out.split("\n\n")
    }
    (line,) = re.findall(r"samples: (.*)", inspect.getdoc(rr.trace))
    assert f"--samples N {line} (default: 10)" in sections["Corrupting the subject"]


@pytest.mark.parametrize(
    "arguments", [["probe", "--model"], ["probe", "--n-way", "x"], ["probe", "--epi", "3"], ["fit"], []]
)
def test_a_misspelt_line_exits_2_before_any_work(arguments):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)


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
    expected = rr.few_shot(sample(folder, order="subject-first", per_relation=9), **options)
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


def test_a_saved_probes_edits_are_in_force(folder, tmp_path, capsys):
    probe = rr.fit_probe(sample(rr.load_model(folder).with_edits(rr.Ablate(mlps=[0])), per_relation=3))
    flags = [f"--{name}={value}" for name, value in OSLO.items()]
    assert main(["explain", "--load", str(probe.save(tmp_path)), "--json", *flags]) == 0
    assert json.loads(capsys.readouterr().out)["contrast"] == pytest.approx(probe.explain(**OSLO).contrast)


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
        (["check", "--revision", "step1"], "has no revisions"),
        (["probe", "--data", EXAMPLES, "--encoding", "klingon"], "klingon"),
    ],
)
def test_a_mistake_exits_2_with_its_cause(arguments, message, folder, capsys):
    assert main([*arguments, "--model", folder]) == 2
    printed = capsys.readouterr()
    assert message in printed.err and not printed.out


@pytest.mark.parametrize(
    "arguments",
    [
        ["fit", "--data", "mine.csv", "--save", "mine.csv"],
        ["fit", "--data", "mine.csv", "--save", "./sub/../mine.csv"],
        ["fit", "--data", "mine.csv", "--save", "soft.zip"],
        ["fit", "--data", "soft.zip", "--save", "mine.csv"],
        ["fit", "--data", "mine.csv", "--save", "sub/predictions.csv"],
        ["fit", "--save", "model/model.safetensors"],
        ["predict", "--input", "mine.csv", "--out", "sub"],
        ["predict", "--load", "sub", "--input", EXAMPLES, "--out", "sub"],
    ],
)
def test_no_output_replaces_an_input(arguments, folder, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(EXAMPLES, "mine.csv")
    shutil.copytree(folder, "model")
    rr.fit_probe(sample("model", per_relation=2)).save("sub/")
    os.symlink("mine.csv", "soft.zip")
    os.link("mine.csv", "sub/predictions.csv")
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.*")}
    assert main([*arguments, "--model", "model"]) == 2 and "write over" in capsys.readouterr().err
    assert {path: path.read_bytes() for path in tmp_path.rglob("*.*")} == before


def test_repeated_rows_stay_out_of_the_unseen_half(folder, tmp_path):
    frame = rr.load_examples("sample", per_relation=2).to_frame()
    frame.loc[frame.index.repeat(2)].to_csv(tmp_path / "twice.csv")
    probe, unseen = parse(
        ["ablate", "--model", folder, "--data", str(tmp_path / "twice.csv")]
    ).probe_and_unseen()
    assert probe.settings["examples"] == 8 and [e.text for e in unseen.examples] == list(frame["text"][1::2])


def test_the_cache_command(model, cache, capsys):
    rr.extract(model, EXAMPLES, features=["att_h"])
    for flags, files in (([], 1), (["--clear", "traces"], 1), (["--clear"], 0)):
        main(["cache", "--json", *flags])
        assert json.loads(capsys.readouterr().out)["cache"][0]["files"] == files


def test_help_does_not_import_torch():
    command = [sys.executable, "-X", "importtime", "-m", "relrecall", "probe", "--help"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert "--k-shot" in done.stdout and "argparse" in done.stderr and "torch" not in done.stderr


def test_a_closed_pipe_gives_no_traceback():
    reading, writing = os.pipe()
    os.close(reading)
    done = subprocess.run(
        [sys.executable, "-m", "relrecall", "cache"], stdout=writing, stderr=subprocess.PIPE
    )
    os.close(writing)
    assert (done.returncode, done.stderr) == (141, b"")
