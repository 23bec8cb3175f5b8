"""Intervals over episodes, against simulations in which the examples are drawn afresh."""

import math

import numpy as np
import pytest
from conftest import ROOT
from scipy import stats

import relrecall as rr
from relrecall.probing.evaluation.uncertainty import Draws
from relrecall.results.intervals import UNBOUNDED, spearman_interval, wilson_interval

REPEATS = 300


def simulate(generator, relations, pool, episodes, n_way, k_shot, n_query):
    """Nearest centroids on a new pool of the same relations; and the same on half the dimensions."""
    centres = 0.7 * np.random.default_rng(0).normal(size=(relations, 1, 16))
    noise = generator.normal(size=(relations, pool, 16)) * generator.uniform(0.5, 1.5, (relations, pool, 1))
    x = (centres + noise).reshape(-1, 16)
    drawn = generator.random((episodes, relations)).argsort()[:, :n_way]
    rows = (
        generator.random((episodes, n_way, pool)).argsort()[..., : k_shot + n_query] + pool * drawn[..., None]
    )
    draws = Draws(drawn, rows[..., :k_shot], rows[..., k_shot:], np.full(relations, pool))

    def predict(x):
        centroids, queries = x[draws.support].mean(2), x[draws.query.reshape(episodes, -1)]
        closeness = 2 * queries @ centroids.transpose(0, 2, 1) - (centroids**2).sum(-1)[:, None]
        return np.take_along_axis(drawn, closeness.argmax(-1), 1)

    return draws, drawn.repeat(n_query, 1), predict(x), predict(x[:, :12])


def coverage(estimates):
    values, low, high = np.array(estimates).T
    return np.mean((low <= values.mean()) & (values.mean() <= high))


@pytest.mark.parametrize(
    "design",
    [
        (16, 40, 50, 5, 5, 15),
        (8, 40, 30, 8, 1, 15),
        (8, 20, 100, 5, 5, 15),
        (8, 300, 30, 5, 5, 15),
        (8, 25, 100, 5, 5, 1),
    ],
)
def test_intervals_cover_the_mean_over_new_examples(design):
    generator, found = np.random.default_rng(1), {"accuracy": [], "paired": [], "precision": []}
    for _ in range(REPEATS):
        draws, gold, predicted, weaker = simulate(generator, *design)
        correct, named = predicted == gold, predicted == 0
        gains = correct.astype(float) - (weaker == gold)
        found["accuracy"].append((correct.mean(), *draws.share_interval(correct)))
        found["paired"].append((gains.mean(), *draws.mean_interval(gains, UNBOUNDED)))
        found["precision"].append((correct[named].mean(), *draws.share_interval(correct & named, named)))
    for name, estimates in found.items():
        assert 0.91 <= coverage(estimates) <= 0.995, name


def test_the_standard_error_alone_would_not_cover_it():
    generator, estimates = np.random.default_rng(1), []
    for _ in range(REPEATS):
        _, gold, predicted, _ = simulate(generator, 8, 25, 100, 5, 5, 15)
        by_episode = (predicted == gold).mean(1)
        estimates.append(by_episode.mean() + np.array([0, -2, 2]) * stats.sem(by_episode))
    assert coverage(estimates) < 0.6


def test_wilsons_interval_equals_scipys():
    expected = stats.binomtest(17, 20).proportion_ci(method="wilson")
    assert wilson_interval(17 / 20, 20, stats.norm.ppf(0.975)) == pytest.approx(expected)


def test_spearmans_interval_covers():
    samples = np.random.default_rng(0).multivariate_normal([0, 0], [[1, 0.7], [0.7, 1]], (REPEATS, 16))
    intervals = np.array([spearman_interval(stats.spearmanr(*sample.T).statistic, 16) for sample in samples])
    truth = 6 / math.pi * math.asin(0.7 / 2)
    assert 0.92 <= np.mean((intervals[:, 0] <= truth) & (truth <= intervals[:, 1])) <= 0.99


def test_a_perfect_probe_has_an_interval_of_some_width_and_one_episode_has_none(signal):
    perfect = rr.few_shot(signal, feature="z", probe="dense", episodes=30)
    assert perfect.accuracy == perfect.interval.high == 1 and 0.97 < perfect.interval.low < 0.99
    assert f"100.0% ({perfect.interval.low:.1%} to 100.0%)" in repr(perfect)
    assert np.isnan(rr.few_shot(signal, feature="z", probe="dense", episodes=1).interval).all()


def test_differences_are_paired_and_need_the_same_episodes(recall):
    options = dict(episodes=10, feature="att_h", n_features=20)
    first, second = (rr.few_shot(recall, probe=probe, **options) for probe in ("ridge", "dense"))
    (row,) = rr.few_shot_grid(recall, probe=["ridge", "dense"], **options).differences.itertuples()
    assert (row.probe, row.varied, row.against) == ("dense", "probe", "ridge")
    assert second.difference(first) == pytest.approx((second.accuracy - first.accuracy, row.low, row.high))
    assert first.difference(first) == (0, 0, 0)
    with pytest.raises(rr.RelrecallError, match="same episodes"):
        first.difference(rr.few_shot(recall, probe="ridge", seed=1, **options))


def test_each_relations_interval_is_around_its_score(recall):
    scores = rr.score_relations(recall, probe="ridge", episodes=5, n_features=20)
    table = scores.intervals.set_index(["measure", "relation"])
    assert ((table["low"] < table["value"]) & (table["value"] < table["high"])).all()
    for measure, mean in scores.macro.items():
        assert list(table.loc[measure, "value"]) == pytest.approx([*scores.relations[measure], mean])
    assert tuple(table.loc[("recall", "macro average"), ["low", "high"]]) == pytest.approx(scores.interval)


def test_a_file_of_format_1_has_an_interval():
    stored = rr.load(ROOT / "tests/formats/1/FewShot.zip")
    assert stored.interval.low < stored.accuracy < stored.interval.high
