"""Ordinary slips work, or get a clear error."""

import io
import sys
from types import SimpleNamespace

import psutil
import pytest
from pandas.testing import assert_frame_equal

import relrecall as rr
from relrecall.runs import progress


def test_a_loaded_probe_uses_the_recalls_model(recall, tmp_path):
    probe = rr.fit_probe(recall, probe="ridge", n_features=5)  # its model has no name to be loaded by
    loaded = rr.load(probe.save(tmp_path))
    assert_frame_equal(
        loaded.predict(recall, explain=True).probabilities, probe.predict(recall).probabilities
    )
    assert len(rr.faithfulness(loaded, recall[:1], counts=[1]).examples) == 8


def test_a_window_that_a_resid_study_would_ignore_is_refused(model):
    with pytest.raises(rr.RelrecallError, match="Leave window out"):
        rr.consistency(model, "sample", kind="resid", window=3)


def test_wrong_types_are_named(model, recall, results):
    for use, message in (
        (lambda: rr.trace(model, "Oslo is", subject=None), "Give subject="),
        (lambda: rr.trace(model, "Oslo is", subject=3), "subject must be one string"),
        (lambda: results["Probe"].explain("Oslo is in Norway", subject=None, object="Norway"), "subject"),
        (lambda: rr.similarity(results["KnownFacts"], results["KnownFacts"]), "KnownFacts"),
        (lambda: rr.ablate_heads(recall, recall), "fit_probe"),
        (lambda: rr.few_shot(recall.examples), "extract"),
    ):
        with pytest.raises(rr.RelrecallError, match=message):
            use()


def test_one_observation_shows_no_nan(model, recall):
    one = dict(episodes=1, n_features=5)
    probe = rr.fit_probe(recall, n_features=5)
    for result in (
        rr.few_shot(recall, **one),
        rr.few_shot_grid(recall, **one),
        rr.score_relations(recall, **one),
        rr.ablate_heads(probe, recall[:1], counts=[1]),
        rr.trace(model, "Oslo is", subject="Oslo", samples=1),
    ):
        headlines = [block for block in result.page() if isinstance(block, rr.blocks.Headline)]
        assert "nan" not in f"{result!r} {headlines}".lower()


def test_only_ridge_is_charged_for_a_gram_matrix(recall, monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=500_000))
    assert len(rr.fit_probe(recall, n_features=5, probe="adam").relations) == 8
    with pytest.raises(rr.RelrecallError, match="of memory"):
        rr.fit_probe(recall, n_features=5, probe="ridge")


@pytest.mark.parametrize(
    ("place", "disabled", "is_shown"),
    [
        ("terminal", "", True),
        ("log", "", False),
        ("notebook", "", True),
        ("notebook", "1", False),
        ("terminal", "1", False),
    ],
)
def test_progress_is_shown_only_to_someone_watching(place, disabled, is_shown, monkeypatch):
    stream = io.StringIO()
    stream.isatty = lambda: place == "terminal"
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(progress, "DELAY_SECONDS", 0)
    monkeypatch.setattr(progress, "in_notebook", lambda: place == "notebook")
    monkeypatch.setenv("TQDM_DISABLE", disabled)
    assert list(progress.progress(range(3), "Working")) == [0, 1, 2]
    assert ("Working" in stream.getvalue()) == is_shown
