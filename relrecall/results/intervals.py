"""The uncertainty of a mean, and how it is written."""

import math
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence, Set, Sized
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from scipy import sparse, special, stats

from relrecall.errors import RelrecallError


class Interval(NamedTuple):
    """The ends of a 95% interval; NaN where there is too little data for one."""

    low: float
    high: float


NORMAL_QUANTILE = float(stats.norm.ppf(0.975))
UNDEFINED = Interval(math.nan, math.nan)
Bounds = tuple[float, float]
UNBOUNDED, OF_A_PROBABILITY, OF_A_GAIN = (-math.inf, math.inf), (0, 1), (-1, 1)
OF_A_CORRELATION, OF_A_LOG_RANK, OF_A_RELATIVE_CHANGE = (-1, 1), (0, math.inf), (-1, math.inf)


def standard_error(values: Any) -> float:
    """NaN for a single value."""
    return float(pd.Series(values, dtype=float).sem())


class Mean(NamedTuple):
    """A mean, the ends of its 95% interval, and how many values it is of. Each has the shape of one observation."""

    value: np.ndarray
    low: np.ndarray
    high: np.ndarray
    observations: np.ndarray


def interval(values: Any, clusters: Any = None) -> Mean:
    """The mean over the first axis and its 95% interval, as (value, low, high, observations).

    It is the interval of relrecall's own tables: the t interval for independent values, and Wilson's for booleans.
    With a single cluster, the ends are NaN.

    Args:
        values: [observation, ...]: a list, an array, a tensor, a column or a table. NaNs are left out. To compare two
            conditions, give each observation's difference.
        clusters: Each observation's label, such as its subject, in the same order. Those with one label may be
            alike, and do not count as independent. By default all are independent.
    """
    numbers, is_share = _numbers(values)
    mean = clustered_mean(numbers, () if clusters is None else [_labels(clusters, values)], is_share=is_share)
    return Mean(*(part[()] for part in mean))  # a number where there is no other axis


def _numbers(values: Any) -> tuple[np.ndarray, bool]:
    """As floats, and whether they were booleans."""
    try:
        if isinstance(values, list | tuple):
            values = [_on_the_cpu(each) for each in values]
        given = np.asarray(_on_the_cpu(values))
        present = given[~pd.isna(given)]
        kind = np.array(present.tolist()).dtype.kind if given.dtype == object else given.dtype.kind
        if kind not in "biuf":
            raise TypeError
        numbers = np.where(pd.isna(given), np.nan, given).astype(float)
    except (TypeError, ValueError):
        raise RelrecallError(
            f"values must be numbers, with the same shape for each observation, not {values!r:.60}."
        ) from None
    if not numbers.ndim or not len(numbers):
        raise RelrecallError(
            "values holds no observations. Give one for each fact or prompt, along the first axis."
        )
    if np.isinf(numbers).any():
        raise RelrecallError("values holds an infinity, so it has no mean. Set it to NaN to leave it out.")
    return numbers, kind == "b"


def _on_the_cpu(values: Any) -> Any:
    if not isinstance(values, torch.Tensor):
        return values
    return values.detach().cpu().to(torch.bool if values.dtype == torch.bool else torch.float64).numpy()


def _labels(clusters: Any, values: Any) -> list[Any]:
    if (
        isinstance(clusters, str | Mapping | Set)
        or getattr(clusters, "ndim", 1) != 1
        or not isinstance(clusters, Sized)
    ):
        raise RelrecallError(
            f"clusters must be one label for each observation, such as table['subject'], not {clusters!r:.60}."
        )
    if len(clusters) != len(values):
        raise RelrecallError(
            f"There are {len(values):,} observations along the first axis of values, and {len(clusters):,} labels in "
            "clusters. Give one label for each."
        )
    is_indexed = isinstance(clusters, pd.Series) and isinstance(values, pd.Series | pd.DataFrame)
    if is_indexed and not clusters.index.equals(values.index):  # type: ignore[attr-defined]
        raise RelrecallError("values and clusters have different indexes. Take both from the same rows.")
    labels = [each.item() if getattr(each, "ndim", 1) == 0 else each for each in clusters]  # type: ignore[attr-defined]
    if not all(isinstance(each, Hashable) for each in labels) or pd.Series(labels, dtype=object).isna().any():
        raise RelrecallError("A label in clusters is missing, or is a list. Give texts, numbers or tuples.")
    return labels


def clustered_mean(
    values: Any,
    clusters: Sequence[Any] = (),
    weights: Any = None,
    *,
    is_share: bool = False,
    bounds: Bounds = UNBOUNDED,
) -> Mean:
    """The mean over the first axis, without NaNs, and its 95% interval.

    Observations in one cluster, such as a fact's paraphrases, are not independent, and must not narrow the interval.
    So the variance is that of the clusters' totals, with as many degrees of freedom as they are worth. Without
    clusters, this is the t interval.

    Args:
        values: [observation, ...].
        clusters: For each way of clustering, each observation's label. The ways' squared reaches add up.
        weights: Each observation's weight.
        is_share: Whether values lie from 0 to 1. The interval is then Wilson's, which has width even if none vary.
        bounds: The least and the most that the mean can be. The interval is cut there.
    """
    values = np.asarray(values, dtype=float)
    shape, values = values.shape[1:], values.reshape(len(values), math.prod(values.shape[1:]))
    counted = ~np.isnan(values) * (1.0 if weights is None else np.asarray(weights, dtype=float)[:, None])
    with np.errstate(divide="ignore", invalid="ignore"):
        shares = counted / counted.sum(0)
        mean = (shares * np.nan_to_num(values)).sum(0) if len(values) else np.full(values.shape[1], np.nan)
        deviations = shares * np.nan_to_num(values - mean)
        ways = [_squared_reach(shares, deviations, labels) for labels in clusters or [np.arange(len(values))]]
        reach = np.sqrt(sum(squared for squared, _ in ways))
        low, high = mean - reach, mean + reach
        if is_share:  # Korn and Graubard's: as many independent trials as would give that reach
            trials = np.fmin(ways[0][1], mean * (1 - mean) * (NORMAL_QUANTILE / reach) ** 2)
            trials = np.where(np.isnan(reach), np.nan, np.where(trials > 0, trials, ways[0][1]))
            low, high = _wilson(mean, trials, NORMAL_QUANTILE)
    low, high = np.clip([low, high], *bounds)
    return Mean(*(part.reshape(shape) for part in (mean, low, high, (counted > 0).sum(0))))


def paired_mean(differences: Any, clusters: Sequence[Any], *, is_share: bool = False) -> Mean:
    """The mean of each fact's difference, as `clustered_mean` gives it under one clustering.

    Two shares may differ in no fact by chance. So, as Bonett and Price do, their interval is that of these facts
    with one more that changes each way. As a cluster's facts may all change together, those two are whole clusters.
    """
    mean = clustered_mean(differences, [clusters])
    if not is_share or not mean.observations:
        return mean
    sizes = np.array(list(Counter(clusters).values()))
    weights = [*np.ones(sizes.sum()), *[(sizes**2).sum() / sizes.sum()] * 2]  # the size of a fact's cluster
    widened = clustered_mean(
        [*differences, -1, 1], [[*clusters, object(), object()]], weights, bounds=OF_A_GAIN
    )
    return mean._replace(low=np.fmin(widened.low, mean.value), high=np.fmax(widened.high, mean.value))


def _squared_reach(shares: np.ndarray, deviations: np.ndarray, labels: Any) -> tuple[np.ndarray, np.ndarray]:
    """The interval's squared half-width under one clustering, and how many equal clusters those are worth."""
    codes, names = pd.factorize(pd.Series(list(labels), dtype=object), use_na_sentinel=False)
    places = np.arange(len(codes))
    members = sparse.csc_array((np.ones(len(codes)), (codes, places)), shape=(len(names), len(codes)))
    sizes, totals = members @ np.nan_to_num(shares), members @ np.nan_to_num(deviations)
    variance = (totals**2 / (1 - sizes)).sum(0)  # a large cluster pulls the mean towards itself
    worth = 1 / (sizes**2).sum(0)
    freedom = np.where((sizes > 0).sum(0) > 1, np.maximum(worth - 1, 1), np.nan)
    return variance * special.stdtrit(freedom, 0.975) ** 2, worth


def clustered_ratio(above: Any, below: Any, clusters: Sequence[Any] = ()) -> tuple[float, float, float]:
    """The ratio of two paired means, and the ends of its 95% interval. All are NaN if the lower mean may be zero.

    The interval is Fieller's: every `r` for which `clustered_mean` of `above - r * below` does not rule out zero.
    """
    above, below = np.asarray(above, dtype=float), np.asarray(below, dtype=float)
    mean = clustered_mean(np.stack([above, below, above + below], axis=1), clusters)
    (top, bottom, _), (of_top, of_bottom, of_sum) = mean.value, (mean.high - mean.value) ** 2
    if not (square := bottom**2 - of_bottom) > 0:
        return math.nan, math.nan, math.nan
    centre = (top * bottom - (of_sum - of_top - of_bottom) / 2) / square
    reach = math.sqrt(max(0.0, centre**2 - (top**2 - of_top) / square))
    return float(top / bottom), float(centre - reach), float(centre + reach)


def paired_auroc(higher: Any, lower: Any) -> tuple[float, float, float]:
    """The chance that a value of `higher` exceeds one of `lower`, and the ends of its 95% interval.

    The two values in one place belong to one subject, and a place with a NaN is left out. The variance is DeLong's.
    """
    higher, lower = np.asarray(higher, dtype=float), np.asarray(lower, dtype=float)
    is_whole = ~np.isnan(higher - lower)
    if not is_whole.any():
        return math.nan, math.nan, math.nan
    wins = (1 + np.sign(higher[is_whole, None] - lower[is_whole])) / 2
    auroc = clustered_mean(wins.mean(1) + wins.mean(0) - wins.mean(), is_share=True)
    return float(wins.mean()), float(auroc.low), float(auroc.high)


def mean_intervals(
    table: pd.DataFrame,
    by: Sequence[str],
    value: str,
    clusters: Sequence[Any] = (),
    *,
    is_share: bool = False,
    bounds: Bounds = UNBOUNDED,
) -> pd.DataFrame:
    """Each group's mean of `value`, its `count`, and `clustered_mean`'s interval from `low` to `high`."""
    labels = [np.asarray(pd.Series(list(way), dtype=object)) for way in clusters]
    rows = []
    for key, group in table.reset_index(drop=True).groupby(list(by), sort=False):
        mean = clustered_mean(
            group[value], [way[group.index] for way in labels], is_share=is_share, bounds=bounds
        )
        rows.append((*key, float(mean.value), int(mean.observations), float(mean.low), float(mean.high)))
    return pd.DataFrame(rows, columns=[*by, value, "count", "low", "high"])


def mean_over_first_axis(
    values: Any,
    name: str,
    weights: Any = None,
    *,
    clusters: Sequence[Any] = (),
    bounds: Bounds = UNBOUNDED,
    **axes: Sequence[Any] | None,
) -> pd.DataFrame:
    """`clustered_mean` as a table with the columns `name`, `low` and `high`.

    It has a row for each cell of the other `axes`, which are given with their labels or None.
    """
    mean = clustered_mean(values, clusters, weights, bounds=bounds)
    labels = [
        range(size) if given is None else given
        for size, given in zip(mean.value.shape, axes.values(), strict=True)
    ]
    table = (
        pd.MultiIndex.from_product(labels, names=list(axes)).to_frame(index=False)
        if axes
        else pd.DataFrame(index=[0])
    )
    return table.assign(**{name: mean.value.ravel()}, low=mean.low.ravel(), high=mean.high.ravel())


def fact_clusters(facts: pd.DataFrame) -> list[Any]:
    """One clustering, in which a subject's rows are together, whatever their relation. Failing that, a prompt's are."""
    return [list(facts["subject"].where(facts["subject"] != "", facts["prompt"]))]


def wilson_interval(share: float, trials: float, quantile: float) -> Interval:
    """It stays within 0 and 1, and has width even where every trial succeeds."""
    return Interval(*map(float, _wilson(share, trials, quantile)))


def _wilson(share: Any, trials: Any, quantile: float) -> tuple[np.ndarray, np.ndarray]:
    pull = quantile**2 / trials
    centre = (share + pull / 2) / (1 + pull)
    reach = np.sqrt(pull * share * (1 - share) + pull**2 / 4) / (1 + pull)
    return np.minimum(share, centre - reach).clip(0), np.maximum(share, centre + reach).clip(max=1)


def spearman_interval(rho: float, count: int) -> Interval:
    """By Fisher's transformation, with Bonett and Wright's variance."""
    if count < 4 or not abs(rho) < 1 - 1e-9:
        return UNDEFINED
    reach = NORMAL_QUANTILE * math.sqrt((1 + rho**2 / 2) / (count - 3))
    return Interval(math.tanh(math.atanh(rho) - reach), math.tanh(math.atanh(rho) + reach))


def with_interval(value: float, interval: tuple[float, float], style: str) -> str:
    """Such as "81.0% (76.2% to 85.1%)"."""
    low, high = interval
    return if_defined(value, style) + ("" if math.isnan(low) else f" ({low:{style}} to {high:{style}})")


def titled_with_interval(title: str, table: pd.DataFrame) -> str:
    """An axis's title, which names the error bars if the table gives any."""
    return f"{title}, 95% interval" if table["high"].notna().any() else title


def with_error(value: float, error: float, style: str) -> str:
    """Such as "0.285 ± 0.0004". A single observation has no error to show."""
    return f"{value:{style}}" if math.isnan(error) else f"{value:{style}} ± {error:.2g}"


def if_defined(value: float, style: str) -> str:
    return "undefined" if math.isnan(value) else f"{value:{style}}"
