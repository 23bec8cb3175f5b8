"""Measures of a mean curve over layers, such as its peak, which no single fact has."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd
from scipy import stats

RESAMPLES = 1000


class Pooled(NamedTuple):
    """One measure of the mean of the facts' curves.

    Attributes:
        curves: [fact, layer]. A layer that was not measured is NaN.
        of: The "mean" over layers, the "size" of the peak, or its "depth" from 0 to 1.
        sign: -1 if the peak is the lowest point.
        weights: Each fact's weight in the mean. With the values that ratios were taken to, it is a ratio of means.
    """

    curves: np.ndarray
    of: Literal["mean", "size", "depth"]
    sign: int = 1
    weights: np.ndarray | None = None

    def take(self, rows: np.ndarray) -> "Pooled":
        weights = None if self.weights is None else self.weights[rows]
        return self._replace(curves=self.curves[rows], weights=weights)

    def value(self) -> float:
        return float(self.resampled(np.zeros(len(self.curves), int), np.ones((1, 1)))[0])

    def parts(self) -> np.ndarray | None:
        """A value for each fact, whose mean is the measure. A depth has none."""
        if self.of == "depth":
            return None
        parts = self.curves * (self._weights / self._weights.mean())[:, None]
        return (
            np.nanmean(parts, 1) if self.of == "mean" else parts[:, np.nanargmax(self.sign * parts.mean(0))]
        )

    def resampled(self, clusters: np.ndarray, draws: np.ndarray) -> np.ndarray:
        """The measure for each row of `draws`, which says how often each of the facts' `clusters` was drawn."""
        layers = np.flatnonzero(~np.isnan(self.curves).any(0))
        weighted = np.column_stack([self.curves[:, layers] * self._weights[:, None], self._weights])
        totals = draws @ pd.DataFrame(weighted).groupby(clusters).sum().to_numpy()
        means = totals[:, :-1] / totals[:, -1:]
        if self.of == "mean":
            return means.mean(1)
        if self.of == "size":
            return self.sign * (self.sign * means).max(1)
        return layers[(self.sign * means).argmax(1)] / max(1, self.curves.shape[1] - 1)

    @property
    def _weights(self) -> np.ndarray:
        """None is zero, so that every resample has a mean."""
        return np.ones(len(self.curves)) if self.weights is None else self.weights.clip(1e-300)


def pooled_difference(first: Pooled, other: Pooled, clusters: Sequence[Any]) -> tuple[float, float, float]:
    """The other's measure less the first's, on the same facts, and the ends of its 95% interval.

    Both are measured again on the same resamples of the clusters, in each of which a peak may move. The interval
    reaches t standard errors each way, and at least to the resamples' own quantiles, as a depth moves in jumps.
    """
    difference = other.value() - first.value()
    codes, names = pd.factorize(pd.Series(list(clusters), dtype=object))
    if (count := len(names)) < 2:
        return difference, np.nan, np.nan
    draws = np.random.default_rng(0).multinomial(count, np.full(count, 1 / count), RESAMPLES)
    resampled = other.resampled(codes, draws) - first.resampled(codes, draws)
    worth = max(2.0, min(_worth(each, codes) for each in (first, other)))
    reach = stats.t.ppf(0.975, worth - 1) * resampled.std() * np.sqrt(worth / (worth - 1))
    fewest, most = sorted(each.curves.shape[1] for each in (first, other))
    if first.of == "depth" and fewest < most:  # the shallower model's peak is rounded to one of its layers
        reach = max(reach, 0.5 / max(1, fewest - 1))
    low, high = np.quantile(resampled, [0.025, 0.975])
    low, high = min(low, difference - reach), max(high, difference + reach)
    limit = 1 if first.of == "depth" else np.inf
    return difference, float(max(low, -limit)), float(min(high, limit))


def _worth(pooled: Pooled, clusters: np.ndarray) -> float:
    """How many equal clusters these are worth."""
    sizes = np.bincount(clusters, pooled.weights)
    return float(1 / ((sizes / sizes.sum()) ** 2).sum())
