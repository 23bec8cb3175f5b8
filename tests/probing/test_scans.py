"""A probe that is read at every token."""

import json
from dataclasses import replace

import numpy as np
import pytest

import relrecall as rr
from relrecall.cli import main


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
        last = len(model.tokenizer.encode(prefix, bos=True).ids) - 1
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
    scans = probe.scan([sentence(cue) for cue in ("in", "of") * 10], threshold=0.5)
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
    return rr.fit_probe(plain[::2], probe="ridge", n_features=5, calibrate_on=plain[1::2])


@pytest.mark.parametrize("look_ahead", [False, True])
def test_a_calibrated_threshold_keeps_its_promise_and_no_more(model, plain, calibrated, look_ahead, tmp_path):
    probe, held_out = rr.load(calibrated.save(tmp_path), model=model), plain[1::2]
    objects, others = [], []
    for scan, prompt in zip(
        probe.scan(held_out.examples, look_ahead=look_ahead), held_out.prompts, strict=True
    ):
        scores = list(scan.readings["p_here"])
        objects.append(scores.pop(len(prompt.token_ids) - 1))
        others += scores[1:]  # without the BOS
    for asked, expected, counts in (
        ({"recall": 0.75}, sorted(objects)[(len(objects) + 1) // 4 - 1], ("objects", len(objects))),
        ({"false_readings": 0.1}, sorted(others)[-((len(others) + 1) // 10)], ("other_tokens", len(others))),
    ):
        scan = probe.scan(held_out.examples[0], look_ahead=look_ahead, **asked)
        threshold, reached = scan.settings["threshold"], scan.settings["held_out"]
        assert threshold == pytest.approx(expected, rel=1e-4) and reached[counts[0]] == counts[1]
        at_the_end = probe.scan("Oslo is", look_ahead=False, **asked).settings["threshold"]
        _, *within, last = scan.readings["p_here"]
        expected = [False, *(score >= threshold for score in within), last >= at_the_end]
        assert list(scan.readings["reading"].notna()) == expected
        assert scan.settings["last_threshold"] == at_the_end
        if "recall" in asked:
            assert reached["objects_read"] == len(objects) - (len(objects) + 1) // 4 + 1
        else:
            assert reached["other_tokens_read"] == (len(others) + 1) // 10 - 1
        assert f"({reached['objects_read']} of {len(objects)}) of the objects" in scan._repr_html_()
        assert ("The last token has none" in scan._repr_html_()) == look_ahead


def test_a_probe_is_calibrated_as_it_is_fitted_and_finds_that_share_of_new_objects(model):
    sentences = rr.extract(model, rr.load_examples("sample", order="subject-first"), layout="plain")
    seen, unseen = sentences.halves()
    probe = rr.fit_probe(seen)
    assert probe.calibration.sentences + len(probe.detector.fitted_on) // 2 <= len(seen)
    scans = probe.scan(unseen.examples)
    found = [
        scan.readings["reading"].notna()[len(prompt.token_ids) - 1]
        for scan, prompt in zip(scans, unseen.prompts, strict=True)
    ]
    assert 0.8 <= scans[0].recall < 0.9 and f"{scans[0].recall:.0%}" in repr(scans[0])
    assert np.mean(found) == pytest.approx(0.8, abs=0.15)
    with pytest.raises(rr.RelrecallError, match="threshold="):
        replace(probe, calibration=None).scan("Oslo is")
    assert np.isnan(replace(probe, calibration=None).scan("Oslo is", threshold=0.5).recall)


def test_a_calibration_never_uses_the_detectors_own_sentences(plain, calibrated):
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
        ({"recall": 0.5, "false_readings": 0.1}, "only one"),
        ({"recall": 0.5, "threshold": 0.1}, "only one"),
    ],
)
def test_a_request_that_cannot_be_met_is_refused(calibrated, asked, message):
    with pytest.raises(rr.RelrecallError, match=message):
        calibrated.scan("Oslo is", **asked)


def test_the_command_holds_sentences_out_or_takes_new_ones(folder, tmp_path, capsys):
    data = ["--data", "sample", "--per-relation", "4"]
    scan, probe = ["scan", "--text", "Oslo is in", "--recall", "0.5", "--json"], str(tmp_path / "probe.zip")
    fitting = ["--model", folder, "--probe", "ridge", "--n-features", "5", "--relations", "sport", "author"]

    def held_out(*flags):
        capsys.readouterr()
        assert main([*scan, *flags]) == 0
        return json.loads(capsys.readouterr().out)["settings"]["held_out"]["sentences"]

    assert held_out(*data, *fitting) == 2
    assert main(["fit", *data, *fitting, "--layout", "plain", "--save", probe]) == 0
    assert held_out("--model", folder, "--load", probe, *data, "--relations", "mother") == 4
    assert held_out("--model", folder, "--load", probe) == 2


def test_the_command_needs_only_a_text(folder):
    assert main(["scan", "--model", folder, "--text", "Oslo is in"]) == 0


def test_a_scan_needs_a_plain_probe(recall):
    with pytest.raises(rr.RelrecallError, match="layout='plain'"):
        rr.fit_probe(recall[::8], probe="ridge", n_features=5).scan("Oslo is")


def test_a_scan_says_that_an_edit_by_span_cannot_act(model, calibrated):
    edited = calibrated.with_model(model.with_edits(rr.Ablate(mlps=[0], token=rr.Span("subject"))))
    with pytest.warns(UserWarning, match="does not act as in extract"):
        edited.scan("Oslo is in")
