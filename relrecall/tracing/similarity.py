"""Six ways to compare two traces' maps over the subject's tokens."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats
from skimage import metrics

from relrecall.errors import RelrecallError, require_choice
from relrecall.models.analysis import analysis
from relrecall.options.tracing import SimilarityOptions
from relrecall.tracing.result import Trace

MetricName = Literal["cosine", "wasserstein", "kl", "ssim", "nrmse", "nmi"]
Values = Literal["indirect_effect", "p_restored"]
VALUES = ("indirect_effect", "p_restored")
_FLOOR = 1e-6  # the share of a distribution spread evenly, which keeps KL finite
_DIRECTIONS = 64
_SSIM_WINDOW = 7


@analysis(SimilarityOptions)
def similarity(
    first: Trace | ArrayLike,
    second: Trace | ArrayLike,
    *,
    metric: MetricName = SimilarityOptions.metric,
    values: Values = SimilarityOptions.values,
) -> float:
    """Compare two traces over their subjects' tokens. NaN where undefined, as the cosine of a zero map is.

    For "wasserstein", each map is a distribution on the unit square. "ssim" needs 3 layers, and goes row by row for
    maps under 3 rows. "nmi" runs from 1 to 2.

    Args:
        first: A `Trace`, or a [token, layer] array.
        second: Another, of the same size.
    """
    require_metric(metric, values)
    a, b = subject_map(first, values), subject_map(second, values)
    if a.shape != b.shape or a.ndim != 2 or not a.size:
        raise RelrecallError(
            f"The maps are {a.shape} and {b.shape} (subject tokens, layers). Compare traces from one model "
            "whose subjects have equally many tokens."
        )
    with np.errstate(divide="ignore", invalid="ignore"):
        measured = METRICS[metric].measure(a, b)
    return measured if np.isfinite(measured) else float("nan")


class Similarities:
    """The similarity of traces by their places in a list; NaN where the maps' sizes differ."""

    def __init__(self, traces: Sequence[Any], metric: MetricName, values: Values) -> None:
        self.traces, self._metric = traces, metric
        self.maps = [subject_map(trace, values) for trace in traces]

    def __call__(self, pairs: Iterable[Sequence[int]]) -> np.ndarray:
        maps = ((self.maps[first], self.maps[second]) for first, second in pairs)
        return np.array(
            [similarity(a, b, metric=self._metric) if a.shape == b.shape else np.nan for a, b in maps]
        )


def require_metric(metric: str, values: str) -> None:
    require_choice("metric", metric, METRICS)
    require_choice("values", values, VALUES)


def metric_title(metric: MetricName) -> str:
    return f"{metric} ({'higher' if METRICS[metric].higher_is_alike else 'lower'} is more alike)"


def subject_map(source: Any, values: str = "indirect_effect") -> np.ndarray:
    if hasattr(source, "subject_range"):
        rows: Any = [row for row, token in enumerate(source.rows) if token in source.subject_tokens]
        if len(source.rows) == 1:  # there is nothing else to compare
            rows = slice(None)
        return np.asarray(getattr(source, values)[rows].double().numpy())
    try:
        return np.asarray(source).astype(float)
    except (TypeError, ValueError):
        raise RelrecallError(
            f"similarity compares two traces or two [token, layer] arrays, not a {type(source).__name__}. "
            "Give what rr.trace returns, or pivot a table of maps into an array."
        ) from None


def _cosine(a: np.ndarray, b: np.ndarray) -> float:
    return float((a * b).sum() / (np.linalg.norm(a) * np.linalg.norm(b)))


def _distribution(values: np.ndarray) -> np.ndarray:
    positive = values.ravel().clip(min=0)
    return positive / positive.sum()


def _wasserstein(a: np.ndarray, b: np.ndarray) -> float:
    import ot  # slow to import

    if not (a.max() > 0 and b.max() > 0):
        return float("nan")
    cells_in_unit_square = np.indices(a.shape).reshape(2, -1).T / np.maximum(np.array(a.shape) - 1, 1)
    angles = np.arange(_DIRECTIONS) * np.pi / _DIRECTIONS  # evenly spaced, so there is no seed
    distance = ot.sliced_wasserstein_distance(
        cells_in_unit_square,
        cells_in_unit_square,
        _distribution(a),
        _distribution(b),
        projections=np.stack([np.cos(angles), np.sin(angles)]),
    )
    return float(distance)


def _kl(a: np.ndarray, b: np.ndarray) -> float:
    floor = _FLOOR / a.size
    return float(stats.entropy(_distribution(a) + floor, _distribution(b) + floor))


def _ssim(a: np.ndarray, b: np.ndarray) -> float:
    n_tokens, n_layers = a.shape
    if n_layers < 3:
        raise RelrecallError("SSIM needs maps of at least 3 layers. Choose another metric.")
    by_row = n_tokens < 3  # too few rows for a square window
    side = min(_SSIM_WINDOW, n_layers if by_row else min(n_tokens, n_layers))
    odd_side = side if side % 2 else side - 1
    options = {"win_size": odd_side, "channel_axis": 0 if by_row else None}
    return float(metrics.structural_similarity(a, b, data_range=np.ptp([a, b]), **options))


def _nrmse(a: np.ndarray, b: np.ndarray) -> float:
    return float(metrics.normalized_root_mse(a, b))


def _nmi(a: np.ndarray, b: np.ndarray) -> float:
    # scikit-image's 100 bins would give nearly every cell of a small map a bin of its own.
    return float(metrics.normalized_mutual_information(a, b, bins=max(2, round(a.size**0.5))))


class Metric(NamedTuple):
    measure: Callable[[np.ndarray, np.ndarray], float]
    higher_is_alike: bool
    bounds: tuple[float, float] = (0, np.inf)


METRICS: dict[MetricName, Metric] = {
    "cosine": Metric(_cosine, higher_is_alike=True, bounds=(-1, 1)),
    "wasserstein": Metric(_wasserstein, higher_is_alike=False),
    "kl": Metric(_kl, higher_is_alike=False),
    "ssim": Metric(_ssim, higher_is_alike=True, bounds=(-1, 1)),
    "nrmse": Metric(_nrmse, higher_is_alike=False),
    "nmi": Metric(_nmi, higher_is_alike=True, bounds=(1, 2)),
}
