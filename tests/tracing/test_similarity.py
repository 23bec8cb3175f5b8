import math

import numpy as np
import pytest

import relrecall as rr
from relrecall.tracing.similarity import METRICS


@pytest.mark.parametrize("rows", [1, 2, 3, 8])
@pytest.mark.parametrize("metric", METRICS)
def test_each_metric_points_the_way_it_says(metric, rows):
    generator = np.random.default_rng(0)
    base = generator.normal(0.3, 1, (rows, 24))
    near, far = base + generator.normal(0, 0.2, base.shape), np.sort(base.ravel()).reshape(base.shape)
    scores = [rr.similarity(base, other, metric=metric) for other in (base, near, far)]
    assert scores[0] == pytest.approx({"cosine": 1, "ssim": 1, "nmi": 2}.get(metric, 0), abs=1e-6)
    assert scores == sorted(set(scores), reverse=METRICS[metric].higher_is_alike)


@pytest.mark.parametrize(
    ("metric", "a", "b", "expected"),
    [
        ("cosine", [[1, 0]], [[-1, 1]], -(0.5**0.5)),
        ("wasserstein", [[1, 0, -5]], [[0, 0, 3]], 0.5**0.5),  # a unit move, averaged over directions
        ("kl", [[1, 1, -4]], [[1, 3, 0]], 0.5 * math.log(2) + 0.5 * math.log(2 / 3)),
        ("nrmse", [[3, 4]], [[3, 5]], 0.2),
        ("nmi", [[0, 0, 1, 1]], [[0, 1, 0, 1]], 1),
        ("ssim", [[0, 1, 2]], [[2, 1, 0]], (-2 + 0.06**2) / (2 + 0.06**2)),
    ],
)
def test_known_values(metric, a, b, expected):
    assert rr.similarity(a, b, metric=metric) == pytest.approx(expected, abs=1e-4)


def test_traces_are_compared_on_their_subjects(model):
    whole, own, other = (
        rr.trace(model, "In May Lisbon is", subject=s, subject_only=only)
        for s, only in (("Lisbon", False), ("Lisbon", True), ("is", True))
    )
    assert rr.similarity(whole, own, metric="nrmse") < 1e-4
    raw = rr.similarity(whole, np.ones(own.p_restored.shape), values="p_restored")
    assert raw == pytest.approx(
        float(own.p_restored.sum() / own.p_restored.norm()) / own.p_restored.numel() ** 0.5, rel=1e-4
    )
    assert rr.compare([whole, own, other]).similarities.isna().to_numpy().sum() == 4
    with pytest.raises(rr.RelrecallError, match="equally many tokens"):
        rr.similarity(whole, other)
    assert all(
        math.isnan(rr.similarity([[0, 0]], [[1, 2]], metric=m))
        for m in ("cosine", "kl", "wasserstein", "nrmse")
    )
