"""Lining up the facts of several results, and the mean of each measure's difference."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd

from relrecall.errors import RelrecallError
from relrecall.results.intervals import clustered_mean, fact_clusters, paired_mean

By = Literal["fact", "order"]
FACT = ["relation", "subject", "object"]
DIFFERENCES = ["result", "measure", "baseline", "value", "difference", "low", "high", "count"]


class Measures(NamedTuple):
    """What can be compared of one result.

    Attributes:
        facts: Each fact's `relation`, `subject`, `object` and `prompt`, and perhaps its `rival`.
        values: In the same order, a column for each measure. NaN is a fact that lacks it.
        shares: The measures that lie from 0 to 1.
        curves: By name, [fact, layer] values.
        curve_title: What those are.
    """

    facts: pd.DataFrame
    values: pd.DataFrame
    shares: tuple[str, ...] = ()
    curves: Mapping[str, Any] = {}
    curve_title: str = ""

    def take(self, rows: np.ndarray) -> "Measures":
        """The measures of some facts, in that order."""
        return self._replace(
            facts=self.facts.iloc[rows].reset_index(drop=True),
            values=self.values.iloc[rows].reset_index(drop=True).astype(float),
            curves={name: np.asarray(curve, dtype=float)[rows] for name, curve in self.curves.items()},
        )


def facts_in(table: pd.DataFrame) -> pd.DataFrame:
    """The columns of a result's table that make `Measures.facts`."""
    facts = table if "object" in table else table.assign(object=table["target"].str.strip())
    return facts.filter([*FACT, "prompt", "rival"])


def lined_up(measured: Mapping[str, Measures], by: By) -> dict[str, Measures]:
    """Each result's measures of the facts that all of them have, in the first one's order."""
    if by == "order":
        sizes = {name: len(each.facts) for name, each in measured.items()}
        if len(set(sizes.values())) > 1:
            raise RelrecallError(
                f"To pair by order, the results need as many facts each, and they have {sizes}."
            )
        return {name: each.take(np.arange(sizes[name])) for name, each in measured.items()}

    keys = _keys({name: each.facts for name, each in measured.items()})
    first, *others = keys.values()
    common = first[np.all([first.isin(other) for other in others], axis=0)]
    if common.empty:
        examples = "; ".join(
            f"{name}: {[part for part in own[0][:-1] if part]}" for name, own in keys.items()
        )
        raise RelrecallError(
            f"These results have no fact in common, by relation, subject and object, and by prompt where a fact "
            f"recurs. They begin with {examples}. If their rows correspond, as translations do, pass by='order'."
        )
    return {name: each.take(keys[name].get_indexer(common)) for name, each in measured.items()}


def _keys(tables: Mapping[str, pd.DataFrame]) -> dict[str, pd.MultiIndex]:
    """A prompt and a rival count only where the fact alone does not tell a result's rows apart."""
    facts = {name: pd.MultiIndex.from_frame(table[FACT]) for name, table in tables.items()}
    repeated = {fact for own in facts.values() for fact in own[own.duplicated()]}
    keys = {}
    for name, table in tables.items():
        is_vague = np.array([fact in repeated for fact in facts[name]]) | (table["subject"] == "")
        key = table[FACT].join(
            table.reindex(columns=["prompt", "rival"]).fillna("").astype(str).where(is_vague, "")
        )
        keys[name] = pd.MultiIndex.from_frame(key.assign(repeat=key.groupby(list(key)).cumcount()))
    return keys


def changes(paired: Mapping[str, Measures]) -> pd.DataFrame:
    """By `result`, `measure` and fact: the first result's value as the `baseline`, this one's, and their difference."""
    (_, first), *others = paired.items()
    measures = [name for name in first.values if all(name in each.values for _, each in others)]
    tables = [
        first.facts.assign(
            result=name, measure=measure, baseline=first.values[measure], value=each.values[measure]
        )
        for name, each in others
        for measure in measures
    ]
    if not tables:
        raise RelrecallError("These results have no measure in common. Run each with the same options.")
    table = pd.concat(tables, ignore_index=True).dropna(subset=["baseline", "value"])
    table = table[["result", "measure", *first.facts, "baseline", "value"]].reset_index(drop=True)
    return table.assign(difference=table["value"] - table["baseline"])


def differences(paired: Mapping[str, Measures]) -> pd.DataFrame:
    """The means of `changes`, each with its paired 95% interval and its number of facts."""
    shares, rows = next(iter(paired.values())).shares, []
    for (name, measure), facts in changes(paired).groupby(["result", "measure"], sort=False):
        mean, low, high, count = paired_mean(
            facts["difference"], *fact_clusters(facts), is_share=measure in shares
        )
        means = facts["baseline"].mean(), facts["value"].mean()
        rows.append((name, measure, *means, float(mean), float(low), float(high), int(count)))
    return pd.DataFrame(rows, columns=DIFFERENCES)


def mean_curves(paired: Mapping[str, Measures]) -> pd.DataFrame | None:
    """By `result`, `curve` and `layer`: the mean `value` over the facts for which every result has that curve."""
    first, tables = next(iter(paired.values())), []
    for curve in first.curves:
        if not all(curve in each.curves for each in paired.values()):
            continue
        has_it = np.all([~np.isnan(each.curves[curve]).all(1) for each in paired.values()], axis=0)
        for name, each in paired.items() if has_it.any() else ():
            mean = clustered_mean(each.curves[curve][has_it], fact_clusters(first.facts[has_it]))
            layers = np.arange(len(mean.value))
            columns = {"result": name, "curve": curve, "layer": layers, "depth": layers / max(1, layers[-1])}
            tables.append(pd.DataFrame(columns | {"value": mean.value, "low": mean.low, "high": mean.high}))
    return pd.concat(tables, ignore_index=True) if tables else None
