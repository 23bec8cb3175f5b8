"""A probe that is read at every token."""

import numpy as np
import pytest

import relrecall as rr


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


def test_a_scan_needs_a_plain_probe(recall):
    with pytest.raises(rr.RelrecallError, match="layout='plain'"):
        rr.fit_probe(recall[::8], probe="ridge", n_features=5).scan("Oslo is")
