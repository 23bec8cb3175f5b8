"""Lining up the facts of several results, and each measure's difference where they measure it alike."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd

from relrecall.errors import RelrecallError
from relrecall.plurals import counted
from relrecall.results.intervals import UNBOUNDED, Bounds, clustered_mean, fact_clusters, paired_mean
from relrecall.results.matching import FACT, matching_rows
from relrecall.results.phrases import listed
from relrecall.results.pooling import Pooled, pooled_difference

By = Literal["fact", "order"]
DIFFERENCES = ["result", "measure", "baseline", "value", "difference", "low", "high", "count"]
NAMED_MEASURES = 3


class Condition(NamedTuple):
    """What two results must have alike for a fact, or some measures would differ for that reason alone.

    Attributes:
        what: Its name, as in "they differ in their window".
        measures: Those that depend on it.
        values: Each fact's.
        is_wording: Whether a translation changes it. Then it is not asked of rows that are paired by order.
    """

    what: str
    measures: Collection[str]
    values: Sequence[Any]
    is_wording: bool = False


class Measures(NamedTuple):
    """What can be compared of one result.

    Attributes:
        facts: Each fact's `relation`, `subject`, `object` and `prompt`, and perhaps its `rival`.
        values: In the same order, a column for each measure. NaN is a fact that lacks it.
        shares: The measures that lie from 0 to 1.
        curves: By name, [fact, layer] values.
        curve_title: What those are.
        curve_bounds: The least and the most that they can be.
        weights: Each fact's weight in the mean of those. By default they are equal.
        pooled: The measures of a mean curve. Their columns of `values` only say which facts have them.
        conditions: What a paired fact must have alike.
    """

    facts: pd.DataFrame
    values: pd.DataFrame
    shares: tuple[str, ...] = ()
    curves: Mapping[str, Any] = {}
    curve_title: str = ""
    curve_bounds: Bounds = UNBOUNDED
    weights: np.ndarray | None = None
    pooled: Mapping[str, Pooled] = {}
    conditions: tuple[Condition, ...] = ()

    def take(self, rows: np.ndarray) -> "Measures":
        """The measures of some facts, in that order."""
        return self._replace(
            facts=self.facts.iloc[rows].reset_index(drop=True),
            values=self.values.iloc[rows].reset_index(drop=True).astype(float),
            curves={name: np.asarray(curve, dtype=float)[rows] for name, curve in self.curves.items()},
            weights=None if self.weights is None else self.weights[rows],
            pooled={name: each.take(rows) for name, each in self.pooled.items()},
            conditions=tuple(
                each._replace(values=[each.values[row] for row in rows]) for each in self.conditions
            ),
        )


class Pairing(NamedTuple):
    """The fields of a `Paired`, and a sentence for each thing that it leaves out."""

    differences: pd.DataFrame
    facts: pd.DataFrame
    curves: pd.DataFrame | None
    n_facts: int
    unpaired: dict[str, int]
    omissions: list[str]


def facts_in(table: pd.DataFrame) -> pd.DataFrame:
    """The columns of a result's table that make `Measures.facts`."""
    facts = table if "object" in table else table.assign(object=table["target"].str.strip())
    return facts.filter([*FACT, "prompt", "rival"])


def pair(measured: Mapping[str, Measures], by: By) -> Pairing:
    """Set each result against the first, on the facts that all of them have."""
    paired = {name: measured[name].take(rows) for name, rows in shared_rows(measured, by).items()}
    (first_name, first), *others = paired.items()
    rows, tables, omissions = [], [], []
    for name, other in others:
        comparable, reasons = _comparable(first, other, by)
        reasons = [f"Between {first_name!r} and {name!r}, {reason}" for reason in reasons]
        if not comparable:
            raise RelrecallError(" ".join(["These results have no measure in common.", *reasons]))
        omissions += reasons
        for measure, places in comparable.items():
            means, facts = _difference(first, other, measure, places)
            rows.append((name, measure, *means, len(places)))
            tables += [] if facts is None else [facts.assign(result=name, measure=measure)]
    return Pairing(
        pd.DataFrame(rows, columns=DIFFERENCES),
        pd.concat(tables, ignore_index=True)[["result", "measure", *first.facts, *DIFFERENCES[2:5]]],
        _mean_curves(paired),
        len(first.facts),
        {name: len(each.facts) - len(first.facts) for name, each in measured.items()},
        omissions,
    )


def shared_rows(measured: Mapping[str, Measures], by: By) -> dict[str, np.ndarray]:
    """Each result's rows for the facts that all of them have, in the first one's order."""
    if by == "order":
        sizes = {name: len(each.facts) for name, each in measured.items()}
        if len(set(sizes.values())) > 1:
            raise RelrecallError(
                f"To pair by order, the results need as many facts each, and they have {sizes}."
            )
        return {name: np.arange(size) for name, size in sizes.items()}

    first = next(iter(measured.values())).facts
    matches = {name: matching_rows(first, each.facts) for name, each in measured.items()}
    common = [row for row in range(len(first)) if all(row in own for own in matches.values())]
    if not common:
        examples = "; ".join(
            f"{name}: {[part for part in each.facts[[*FACT, 'prompt']].iloc[0] if part]}"
            for name, each in measured.items()
        )
        raise RelrecallError(
            f"These results have no fact in common, by relation, subject and object. They begin with {examples}. "
            "If their rows correspond, as translations do, pass by='order'."
        )
    return {name: np.array([own[row] for row in common]) for name, own in matches.items()}


def _comparable(first: Measures, other: Measures, by: By) -> tuple[dict[str, np.ndarray], list[str]]:
    """For each measure, the facts for which both have it alike; and why the rest is left out."""
    has_it = {
        measure: (first.values[measure].notna() & other.values[measure].notna()).to_numpy()
        for measure in first.values
        if measure in other.values
    }
    reasons = []
    if lacking := [name for name in (*first.values, *other.values) if name not in has_it]:
        reasons.append(f"only one has {_named(lacking)}. Run both with the same options to compare that.")
    for own in first.conditions:
        for theirs in other.conditions:
            if own.what != theirs.what or (own.is_wording and by == "order"):
                continue
            is_alike = np.array(
                [one == another for one, another in zip(own.values, theirs.values, strict=True)]
            )
            by_count = defaultdict(list)
            for measure in has_it:
                if measure in own.measures and measure in theirs.measures:
                    by_count[int((has_it[measure] & ~is_alike).sum())].append(measure)
                    has_it[measure] = has_it[measure] & is_alike
            reasons += [
                f"{counted(count, 'fact is', 'facts are')} left out of {_named(measures)}, as the results differ in "
                f"their {own.what}. Run both with the same {own.what} to compare that."
                for count, measures in by_count.items()
                if count
            ]
    return {measure: np.flatnonzero(own) for measure, own in has_it.items() if own.any()}, reasons


def _named(measures: Sequence[str]) -> str:
    rest = measures[NAMED_MEASURES:]
    return listed([*map(repr, measures[:NAMED_MEASURES]), *[counted(len(rest), "more measure")] * bool(rest)])


def _difference(
    first: Measures, other: Measures, measure: str, places: np.ndarray
) -> tuple[tuple[float, ...], pd.DataFrame | None]:
    """Both values, their difference and its interval; and the first three for each fact, if facts have them."""
    facts = first.facts.iloc[places]
    (clusters,) = fact_clusters(facts)
    means: tuple[float, ...]
    if measure in first.pooled:
        one, another = (each.pooled[measure].take(places) for each in (first, other))
        means = (one.value(), another.value(), *pooled_difference(one, another, clusters))
        baseline, value = one.parts(), another.parts()
        if baseline is None or value is None:
            return means, None
    else:
        baseline, value = (each.values[measure].to_numpy()[places] for each in (first, other))
        mean = paired_mean(np.subtract(value, baseline), clusters, is_share=measure in first.shares)
        means = tuple(map(float, (np.mean(baseline), np.mean(value), *mean[:3])))
    return means, facts.assign(baseline=baseline, value=value, difference=np.subtract(value, baseline))


def _mean_curves(paired: Mapping[str, Measures]) -> pd.DataFrame | None:
    """By `result`, `curve` and `layer`: the mean `value` over the facts for which every result has that curve."""
    first, tables = next(iter(paired.values())), []
    for curve in first.curves:
        if not all(
            curve in each.curves and each.curve_title == first.curve_title for each in paired.values()
        ):
            continue
        has_it = np.all([~np.isnan(each.curves[curve]).all(1) for each in paired.values()], axis=0)
        for name, each in paired.items() if has_it.any() else ():
            weights = None if each.weights is None else each.weights[has_it]
            clusters = fact_clusters(first.facts[has_it])
            mean = clustered_mean(each.curves[curve][has_it], clusters, weights, bounds=each.curve_bounds)
            layers = np.arange(len(mean.value))
            columns = {"result": name, "curve": curve, "layer": layers, "depth": layers / max(1, layers[-1])}
            tables.append(pd.DataFrame(columns | {"value": mean.value, "low": mean.low, "high": mean.high}))
    return pd.concat(tables, ignore_index=True) if tables else None
