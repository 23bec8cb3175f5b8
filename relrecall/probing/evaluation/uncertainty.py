"""95% intervals of means over episodes, which cover the choice of examples as well as of episodes.

Episodes reuse a pool of examples, so their mean is an incomplete U-statistic. Its variance is that over
episodes, plus the sum of the squared influences of the pool's examples. An example has influence as a query,
and through the episodes that it supports. Each episode estimates it with much noise, so the square is
estimated by products of different episodes' estimates, in which that noise averages out.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from jaxtyping import Float, Int
from scipy import stats

from relrecall.results.intervals import UNDEFINED, Bounds, Interval, standard_error, wilson_interval

Values = Float[np.ndarray, "episode relation query"]


@dataclass(frozen=True)
class Draws:
    """Which examples each episode drew. Arguments hold one value for each query, in the order of `query`."""

    relations: Int[np.ndarray, "episode relation"]
    support: Int[np.ndarray, "episode relation shot"]
    query: Int[np.ndarray, "episode relation query"]
    pool_sizes: Int[np.ndarray, " every_relation"]
    facts: Int[np.ndarray, " example"] | None = None  # the same number for examples that were chosen together

    def corner(self, n_way: int, k_shot: int) -> "Draws":
        relations, support, query = self.relations[:, :n_way], self.support[:, :n_way], self.query[:, :n_way]
        return replace(self, relations=relations, support=support[..., :k_shot], query=query)

    def mean_interval(self, values: Any, bounds: Bounds) -> Interval:
        """Return the interval of the mean of the `values` that are not NaN. Give differences for a paired one."""
        values = self._shaped(values)
        is_counted = ~np.isnan(values)
        if len(values) < 2 or not is_counted.any():
            return UNDEFINED
        mean, linear = linearised(np.nan_to_num(values), is_counted)
        reach = self._quantile * math.sqrt(self.variance(linear))
        return Interval(*np.clip([mean - reach, mean + reach], *bounds).tolist())

    def share_interval(self, hits: Any, totals: Any = 1) -> Interval:
        """Return the interval of `sum(hits) / sum(totals)`, a share from 0 to 1."""
        hits, totals = self._shaped(hits), self._shaped(totals)
        if len(hits) < 2 or not totals.any():
            return UNDEFINED
        share, linear = linearised(hits, totals)
        variance = self.variance(linear)
        # Where no answer varies, all that is known is how many examples were asked about.
        trials = (
            share * (1 - share) / variance if variance > 1e-18 else len(np.unique(self.query[totals > 0]))
        )
        return wilson_interval(share, trials, self._quantile)

    def variance(self, values: Values) -> float:
        """Return the variance of the mean of `values`, under new examples of the same relations and new episodes."""
        over_episodes = values.mean((1, 2)).var(ddof=1) / len(values)
        as_query, as_support = self._query_effects(values), self._episode_effects(values)
        queries_alone = self._squared_influence(as_query, np.zeros_like(as_support))
        # The support's part is the noisier one, and is not allowed to narrow the interval.
        return float(over_episodes + max(0, queries_alone, self._squared_influence(as_query, as_support)))

    @property
    def _quantile(self) -> float:
        return float(stats.t.ppf(0.975, len(self.query) - 1))

    def _shaped(self, values: Any) -> Values:
        flat = np.asarray(values, dtype=float).ravel()
        return np.broadcast_to(flat, self.query.size).reshape(self.query.shape)

    def _query_effects(self, values: Values) -> Values:
        """Return what each query adds to its episode's mean, against its relation's other queries there."""
        _, n_way, n_query = values.shape
        if n_query == 1:
            return self._against_other_episodes(values[..., 0])[..., None] / n_way
        return (values - values.mean(2, keepdims=True)) / (n_way * (n_query - 1))

    def _episode_effects(self, values: Values) -> Float[np.ndarray, " episode"]:
        """Return how far each episode lies above what its relations give elsewhere."""
        return self._against_other_episodes(values.mean(2)).mean(1)

    def _against_other_episodes(
        self, means: Float[np.ndarray, "episode relation"]
    ) -> Float[np.ndarray, "episode relation"]:
        counts = np.bincount(self.relations.ravel())[self.relations]
        totals = np.bincount(self.relations.ravel(), means.ravel())[self.relations]
        return (counts * means - totals) / np.maximum(counts - 1, 1)

    def _squared_influence(self, as_query: Values, as_support: Float[np.ndarray, " episode"]) -> float:
        """Return the mean, over pairs of different episodes, of the inner product of their estimates of influence."""
        n_episodes, _, k_shot = self.support.shape
        pool = self.pool_sizes[self.relations]
        # An example in the support is missing from the queries, which hides this much of its influence.
        gain = np.sqrt(pool * (pool - 1)) / (pool - k_shot)
        on_support = np.broadcast_to((gain * as_support[:, None])[..., None], self.support.shape)
        estimates = np.concatenate([on_support, gain[..., None] * as_query], axis=2)
        examples = np.concatenate([self.support, self.query], axis=2)
        units = examples if self.facts is None else self.facts[examples]
        _, unit_in_episode = np.unique(
            np.arange(n_episodes)[:, None, None] * (units.max() + 1) + units, return_inverse=True
        )

        # Influences are centred within each relation's pool: sum((x - mean) ** 2) = sum(x ** 2) - sum(x) ** 2 / n.
        examples_per_unit = 1 if self.facts is None else np.bincount(self.facts)[units].mean(2)
        n_units = self.pool_sizes.astype(float)
        n_units[self.relations] = np.maximum(1, pool / examples_per_unit)
        by_unit = np.bincount(units.ravel(), estimates.ravel())
        by_relation = np.bincount(self.relations.ravel(), estimates.sum(2).ravel(), len(self.pool_sizes))
        all_pairs = (by_unit**2).sum() - (by_relation**2 / n_units).sum()
        by_episode_and_unit = np.bincount(unit_in_episode.ravel(), estimates.ravel())
        same_episode = (by_episode_and_unit**2).sum() - (
            estimates.sum(2) ** 2 / n_units[self.relations]
        ).sum()
        return float(all_pairs - same_episode) / (n_episodes * (n_episodes - 1))


def accuracy_row(draws: Draws, correct: Any) -> dict[str, float]:
    """Return a table's columns for `correct`, which is [episode, query]."""
    by_episode = np.mean(correct, axis=1)
    spread = {"standard_error": standard_error(by_episode), **draws.share_interval(correct)._asdict()}
    return {"accuracy": float(by_episode.mean())} | spread


def linearised(numerators: np.ndarray, denominators: np.ndarray) -> tuple[float, np.ndarray]:
    """Return the ratio of two sums, and values whose mean varies as that ratio does."""
    ratio = float(numerators.sum() / denominators.sum())
    return ratio, ratio + (numerators - ratio * denominators) / denominators.mean()
