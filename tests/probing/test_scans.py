"""A probe that is read at every token."""

import json
from dataclasses import replace

import numpy as np
import pytest

import relrecall as rr
from relrecall.cli import main
from relrecall.cli.running import parse


@pytest.fixture(scope="module")
def plain(model):
    return rr.extract(
        model, rr.load_examples("sample", order="subject-first", per_relation=4), layout="plain"
    )


@pytest.mark.parametrize("feature", ["att_h", "mlp_h"])
def test_a_scan_equals_predicting_at_each_token(model, plain, feature, passes, tmp_path):
    probe = rr.load(
        rr.fit_probe(plain, feature=feature, probe="ridge", n_features=20).save(tmp_path), model=model
    )
    passes.clear()
    scan = probe.scan("Oslo is in the north", look_ahead=False)
    assert sum(len(ids[0]) == len(scan.readings) for ids in passes) == 1
    for prefix, object_ in (("Oslo is", "in"), ("Oslo is in the", "north")):
        expected = probe.predict(
            [dict(text=f"{prefix} {object_}", subject="Oslo", object=object_)]
        ).probabilities
        last = len(model.tokenizer.encode(prefix).ids) - 1
        assert list(scan.probabilities.iloc[last]) == pytest.approx(list(expected.iloc[0]), abs=1e-4)
        assert scan.readings["p_here"][last] == pytest.approx(
            probe.scan(prefix).readings["p_here"][last], abs=1e-4
        )


def test_a_scan_finds_a_planted_cue_and_says_none_elsewhere(model):
    generator, fillers = np.random.default_rng(0), ["the", "a", "was", "is", "and"]

    def sentence(cue):
        return " ".join(
            [
                "Ann",
                *generator.choice(fillers, generator.integers(1, 5)),
                cue,
                "Bo",
                *generator.choice(fillers, 2),
            ]
        )

    rows = [
        dict(text=sentence(cue), subject="Ann", object="Bo", relation=cue)
        for cue in ("in", "of")
        for _ in range(40)
    ]
    probe = rr.fit_probe(rr.extract(model, rows, layout="plain"), feature="z", probe="dense")
    scans = probe.scan([sentence(cue) for cue in ("in", "of") * 10])
    found = [[(row.token, row.reading) for row in scan.readings.dropna().itertuples()] for scan in scans]
    assert (
        np.mean(
            [readings == [(f" {cue}", cue)] for readings, cue in zip(found, ("in", "of") * 10, strict=True)]
        )
        >= 0.8
    )
    written = probe.scan("Ann was", generate=3)
    assert written.text == "Ann was" + model.generate("Ann was", 3) and written.readings["generated"].any()


@pytest.fixture(scope="module")
def calibrated(plain):
    return rr.fit_probe(plain[::2], probe="ridge", n_features=5).calibrated(plain[1::2])


@pytest.mark.parametrize("look_ahead", [False, True])
def test_a_calibrated_threshold_keeps_its_promise_and_no_more(model, plain, calibrated, look_ahead, tmp_path):
    probe, held_out = rr.load(calibrated.save(tmp_path), model=model), plain[1::2]
    objects, others = [], []
    for scan, prompt in zip(
        probe.scan(held_out.examples, look_ahead=look_ahead), held_out.prompts, strict=True
    ):
        scores = list(scan.readings["p_here"])
        objects.append(scores.pop(len(prompt.token_ids) - 1))
        others += scores
    for asked, expected, counts in (
        ({"recall": 0.75}, sorted(objects)[(len(objects) + 1) // 4 - 1], ("objects", len(objects))),
        ({"false_readings": 0.1}, sorted(others)[-((len(others) + 1) // 10)], ("other_tokens", len(others))),
    ):
        scan = probe.scan(held_out.examples[0], look_ahead=look_ahead, **asked)
        threshold, reached = scan.settings["threshold"], scan.settings["held_out"]
        assert threshold == pytest.approx(expected, rel=1e-4) and reached[counts[0]] == counts[1]
        assert list(scan.readings["reading"].notna()) == list(scan.readings["p_here"] >= threshold)
        if "recall" in asked:
            assert reached["objects_read"] == len(objects) - (len(objects) + 1) // 4 + 1
        else:
            assert reached["other_tokens_read"] == (len(others) + 1) // 10 - 1
        assert f"({reached['objects_read']} of {len(objects)}) of the objects" in scan._repr_html_()
        assert ("The last token has none" in scan._repr_html_()) == look_ahead
    assert probe.scan("Oslo is").settings["threshold"] == 0.5


def test_a_calibration_never_uses_the_detectors_own_sentences(plain, calibrated):
    with pytest.warns(UserWarning, match=f"Left out {len(plain[::2])} sentences"):
        mixed = calibrated.calibrated(plain).calibration
    assert mixed.before_objects.equal(calibrated.calibration.before_objects)
    continued = replace(plain.examples[0], text=f"{plain.examples[0].text} And so on.")
    with pytest.raises(rr.RelrecallError, match="fitted on all of these"):
        calibrated.calibrated([continued])
    with pytest.raises(rr.RelrecallError, match="Fit it again"):
        replace(calibrated, detector=replace(calibrated.detector, fitted_on=())).calibrated(plain[1::2])


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ({"recall": 0.99}, "needs 99 objects"),
        ({"recall": 1}, "No sample can promise"),
        ({"recall": 80}, "from 0 to 1"),
        ({"false_readings": 1e-4}, "needs 9,999 other tokens"),
        ({"recall": 0.5, "false_readings": 0.1}, "either recall or false_readings"),
        ({"recall": 0.5, "threshold": 0.1}, "Leave threshold out"),
    ],
)
def test_a_request_that_cannot_be_met_is_refused(calibrated, asked, message):
    with pytest.raises(rr.RelrecallError, match=message):
        calibrated.scan("Oslo is", **asked)


def test_the_command_holds_sentences_out_or_asks_for_some(folder, tmp_path, capsys):
    data = ["--data", "sample", "--order", "subject-first", "--per-relation", "4"]
    scan, probe = ["scan", "--text", "Oslo is in", "--recall", "0.5", "--json"], str(tmp_path / "probe.zip")
    fitting = ["--model", folder, "--probe", "ridge", "--n-features", "5", "--relations", "sport", "author"]

    def held_out(*flags):
        capsys.readouterr()
        assert main([*scan, *flags]) == 0
        return json.loads(capsys.readouterr().out)["settings"]["held_out"]["sentences"]

    assert held_out(*data, *fitting) == 4
    assert main(["fit", *data, *fitting, "--layout", "plain", "--save", probe]) == 0
    assert held_out("--load", probe, *data, "--relations", "mother") == 4
    assert main([*scan, "--load", probe]) == 2 and "--data beside --load" in capsys.readouterr().err


def test_a_command_holds_out_all_the_wordings_of_a_fact(folder):
    flags = ["--model", folder, "--facts", "--per-relation", "4", "--probe", "ridge", "--n-features", "5"]
    probe, unseen = parse(["faithfulness", *flags]).probe_and_unseen()
    wordings = unseen.to_frame().groupby(["relation", "subject"]).size()
    assert set(wordings) == {4} and probe.settings["examples"] == len(unseen)


def test_a_scan_needs_a_plain_probe(recall):
    with pytest.raises(rr.RelrecallError, match="layout='plain'"):
        rr.fit_probe(recall[::8], probe="ridge", n_features=5).scan("Oslo is")


def test_a_scan_says_that_an_edit_by_span_cannot_act(model, calibrated):
    edited = calibrated.with_model(model.with_edits(rr.Ablate(mlps=[0], token=rr.Span("subject"))))
    with pytest.warns(UserWarning, match="does not act as in extract"):
        edited.scan("Oslo is in")
