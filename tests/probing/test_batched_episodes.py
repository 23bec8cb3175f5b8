"""Many probes at once give what each gives alone."""

import functools
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from probing import plain_probes
from torch.testing import assert_close

import relrecall as rr
from relrecall.probing.activations.features import FEATURES
from relrecall.probing.activations.recall import open_feature
from relrecall.probing.evaluation.episodes import EpisodeSampler
from relrecall.probing.evaluation.running import MAIN, main_trial
from relrecall.probing.fitting import training
from relrecall.probing.fitting.method import Method
from relrecall.probing.fitting.selection import select_features


@pytest.mark.parametrize(
    ("feature", "probe", "keep_duplicates"),
    [(feature, "ridge", False) for feature in FEATURES]
    + [("att_h", probe, keeps) for probe in ("adam", "adam-scaled", "focus") for keeps in (False, True)],
)
def test_probes_fitted_together_equal_plain_ones(model, feature, probe, keep_duplicates, monkeypatch):
    monkeypatch.setattr(training, "chunk_size", lambda device: 1000)
    monkeypatch.setattr("relrecall.probing.fitting.adam.MAX_FUSED_EXAMPLES", 0)
    recall = rr.extract(model, rr.load_examples("sample", order="subject-first"))
    source, features = open_feature(recall, feature), recall.features(feature)
    episodes = [*EpisodeSampler(recall, 4, 3, 5, 3, 42), *EpisodeSampler(recall, 3, 1, 5, 2, 42)]
    trials = [main_trial(Method(probe, 40, "effect", keep_duplicates), episode)[MAIN] for episode in episodes]
    rankings = select_features(source, [trial.support for trial in trials], composed=True)
    fits = training.fit_together(source, trials, rankings)
    same = functools.partial(assert_close, atol=1e-3, rtol=0)
    for episode, trial in zip(episodes, trials, strict=True):
        expected = plain_probes.episode_logits(features, episode, probe, 40, keep_duplicates)
        same(fits[trial].logits, expected)
        same(fits[trial].classifier().logits(source.rows(episode.query)), expected)


@pytest.mark.parametrize("n_held", [0, 1, 3])
def test_held_factors_equal_those_on_disk(recall, n_held):
    store, cpu, names = open_feature(recall, "mlp").store, torch.device("cpu"), ["gate", "z"]
    drawn = np.array([3, 50, 51, 199])
    held = store.held_on(cpu, names, drawn, store.subset(drawn).size_in_bytes(names) * n_held // 3)
    assert held.held["z"].shape[:2] == (4, n_held)
    for layer in (None, 0, 1, 2):
        found, expected = (
            each.subset([199, 3, 51]).subset([2, 0]).read(names, cpu, layer) for each in (held, store)
        )
        assert_close(found, expected, atol=0, rtol=0)


def test_a_damaged_shard_is_not_held(model, cache):
    recall = rr.extract(model, rr.load_examples("sample", per_relation=2), features=["att_h"])
    (shard,) = cache.rglob("*.safetensors")
    content = bytearray(shard.read_bytes())
    content[-2] ^= 1
    shard.write_bytes(content)
    with pytest.raises(rr.RelrecallError, match="damaged"):
        open_feature(recall, "att_h").store.held_on(torch.device("cpu"), ["z"], np.arange(len(recall)), 2**30)


def test_estimators_take_bfloat16(recall):
    half = recall.features("z").bfloat16()
    for estimator, answer in ((rr.ProbeClassifier, "predict_proba"), (rr.FeatureSelector, "transform")):
        found, expected = (
            getattr(estimator(n_features=9).fit(x, recall.labels), answer)(x) for x in (half, half.float())
        )
        np.testing.assert_array_equal(found, expected)


@pytest.mark.slow
def test_episodes_on_a_fake_device():
    script = Path(__file__).with_name("episodes_on_fake_device.py")
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "--tb=short", script], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout
