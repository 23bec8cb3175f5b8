"""Six ways to compare two traces' maps over the subject's tokens."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import numpy as np
from scipy import stats
from skimage import metrics

from relrecall.errors import RelrecallError, require_choice

MetricName = Literal["cosine", "wasserstein", "kl", "ssim", "nrmse", "nmi"]
Values = Literal["indirect_effect", "p_restored"]
VALUES = ("indirect_effect", "p_restored")
_FLOOR = 1e-6  # the share of a distribution spread evenly, which keeps KL finite
_DIRECTIONS = 64


class Metric(NamedTuple):
    measure: Callable[[np.ndarray, np.ndarray], float]
    higher_is_alike: bool


def _cosine(a: np.ndarray, b: np.ndarray) -> float:
    return float((a * b).sum() / (np.linalg.norm(a) * np.linalg.norm(b)))


def _distribution(values: np.ndarray) -> np.ndarray:
    positive = values.ravel().clip(min=0)
    return positive / positive.sum()


def _wasserstein(a: np.ndarray, b: np.ndarray) -> float:
    import ot  # slow to import

    if not (a.max() > 0 and b.max() > 0):
        return float("nan")
    cells = np.indices(a.shape).reshape(2, -1).T / np.maximum(np.array(a.shape) - 1, 1)
    angles = np.arange(_DIRECTIONS) * np.pi / _DIRECTIONS  # evenly spaced, so there is no seed
    projections = np.stack([np.cos(angles), np.sin(angles)])
    return float(
        ot.sliced_wasserstein_distance(
            cells, cells, _distribution(a), _distribution(b), projections=projections
        )
    )


def _kl(a: np.ndarray, b: np.ndarray) -> float:
    return float(stats.entropy(*(_distribution(each) + _FLOOR / each.size for each in (a, b))))


def _ssim(a: np.ndarray, b: np.ndarray) -> float:
    if a.shape[1] < 3:
        raise RelrecallError("SSIM needs maps of at least 3 layers. Choose another metric.")
    by_row = len(a) < 3  # too few rows for a square window
    side = min(7, a.shape[1] if by_row else min(a.shape))
    options = {"win_size": side - 1 + side % 2, "channel_axis": 0 if by_row else None}
    return float(metrics.structural_similarity(a, b, data_range=np.ptp([a, b]), **options))


def _nrmse(a: np.ndarray, b: np.ndarray) -> float:
    return float(metrics.normalized_root_mse(a, b))


def _nmi(a: np.ndarray, b: np.ndarray) -> float:
    # scikit-image's 100 bins would give nearly every cell of a small map a bin of its own.
    return float(metrics.normalized_mutual_information(a, b, bins=max(2, round(a.size**0.5))))


METRICS: dict[MetricName, Metric] = {
    "cosine": Metric(_cosine, higher_is_alike=True),
    "wasserstein": Metric(_wasserstein, higher_is_alike=False),
    "kl": Metric(_kl, higher_is_alike=False),
    "ssim": Metric(_ssim, higher_is_alike=True),
    "nrmse": Metric(_nrmse, higher_is_alike=False),
    "nmi": Metric(_nmi, higher_is_alike=True),
}


def similarity(
    first: Any, second: Any, *, metric: MetricName = "cosine", values: Values = "indirect_effect"
) -> float:
    """Compare two traces over their subjects' tokens, or two [token, layer] arrays.

    Higher is more alike for cosine, ssim and nmi; lower for wasserstein, kl and nrmse. The result is NaN
    where the metric is undefined, as the cosine of an all-zero map is.
    """
    require_metric(metric, values)
    a, b = subject_map(first, values), subject_map(second, values)
    if a.shape != b.shape or a.ndim != 2 or not a.size:
        raise RelrecallError(
            f"The maps are {a.shape} and {b.shape} (subject tokens, layers). Compare traces from one model "
            "whose subjects have equally many tokens."
        )
    with np.errstate(divide="ignore", invalid="ignore"):
        found = METRICS[metric].measure(a, b)
    return found if np.isfinite(found) else float("nan")


def require_metric(metric: str, values: str) -> None:
    require_choice("metric", metric, METRICS)
    require_choice("values", values, VALUES)


def subject_map(source: Any, values: str = "indirect_effect") -> np.ndarray:
    if not hasattr(source, "subject_range"):
        return np.asarray(source).astype(float)
    start, end = (token - source.rows.start for token in source.subject_range)
    return np.asarray(getattr(source, values)[start:end].double().numpy())
