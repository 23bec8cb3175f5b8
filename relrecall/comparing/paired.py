"""What `compare` returns for results over many facts, and its page."""

import textwrap
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import pandas as pd

from relrecall.errors import require_choice
from relrecall.plurals import counted
from relrecall.results.intervals import with_interval
from relrecall.results.pairing import Pairing
from relrecall.results.phrases import describe_model
from relrecall.results.result import Page, Result, shared_settings
from relrecall.views.blocks import Bars, Curves, Heading, Lead, Note, Table

SHOWN_CHARACTERS = 160  # of a setting


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Paired(Result):
    """Results of one kind, each against the first, on the facts that they all have.

    Attributes:
        differences: By `result` and `measure`: the first result's mean as the `baseline`, this one's `value`, their
            `difference`, and its paired 95% interval from `low` to `high`. All are over the `count` facts for which
            both took the measure alike; for episodes, over their queries. A peak is that of the mean curve.
        facts: The same `baseline`, `value` and `difference` for each fact, as the first result names it. Their
            means are those of `differences`. A peak's depth has no such rows.
        curves: By `result`, `curve` and `layer`, with its `depth` from 0 to 1: the mean `value` over the facts for
            which all have that curve, and its own interval, which is not paired. None for results without layers.
        count: How many facts were paired.
        unpaired: By result, how many of its facts some other result lacks.
        own_settings: By result, the settings in which they differ.
    """

    differences: pd.DataFrame
    facts: pd.DataFrame
    curves: pd.DataFrame | None
    count: int
    unpaired: dict[str, int]
    own_settings: dict[str, dict[str, Any]]

    def most_changed(self, count: int = 10, *, measure: str | None = None) -> pd.DataFrame:
        """The rows of `facts` with the largest difference either way.

        Args:
            count: How many to list.
            measure: One of those in `facts`. By default the first.
        """
        measures = list(self.facts["measure"].unique())
        require_choice("measure", measure or measures[0], measures)
        facts = self.facts[self.facts["measure"] == (measure or measures[0])]
        return facts.loc[facts["difference"].abs().nlargest(count).index]

    def summary(self) -> dict[str, Any]:
        return {"differences": self.differences, "count": self.count, "unpaired": self.unpaired}

    def page(self) -> Page:
        models = dict.fromkeys(describe_model(self.settings | own) for own in self.own_settings.values())
        yield Lead(
            f"{len(self.unpaired)} results of {' and '.join(models)} are compared on {counted(self.count, 'fact')}, "
            f"paired by {self.settings['by']}. {self._finding}"
        )
        if any(self.unpaired.values()):
            counts = ", ".join(f"{count:,} of {name}" for name, count in self.unpaired.items() if count)
            yield Note(f"Facts that another result lacks are left out: {counts}.", warning=True)
        intervals = (
            " Each difference has its own 95% interval from low to high, so among many measures some will exclude zero "
            "by chance."
        )
        yield Table(
            self.differences.dropna(axis=1, how="all"),
            rows=len(self.differences),
            caption=f"The baseline is {self._first!r}.{intervals * bool(self.differences['low'].notna().any())}",
        )
        yield self._bars() if self.curves is None else self._overlaid(self.curves)
        changed = self.most_changed().query("difference != 0")
        if self.count > 1 and len(changed):
            yield Heading("The facts that changed most")
            yield Table(
                changed.drop(columns="measure"),
                caption=f"The measure is {changed['measure'].iloc[0]!r}. Facts that did not change are not listed.",
            )
        if any(self.own_settings.values()):
            yield Heading("The settings that differ")
            texts = {
                name: {
                    key: textwrap.shorten(str(value), SHOWN_CHARACTERS, placeholder=" ...")
                    for key, value in own.items()
                }
                for name, own in self.own_settings.items()
            }
            yield Table(pd.DataFrame(texts, dtype=object).fillna("").rename_axis("setting"), index=True)

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}({self.settings['kind']}, {counted(self.count, 'fact')}. {self._finding})"
        )

    @property
    def _first(self) -> str:
        return next(iter(self.unpaired))

    @property
    def _finding(self) -> str:
        measure = self.differences["measure"].iloc[0]
        rows = self.differences[self.differences["measure"] == measure].head(4).itertuples()
        changes = [
            f"{with_interval(row.difference, (row.low, row.high), '+.3f')} for {row.result!r}"
            + (f", on the {counted(row.count, 'fact')} that both measure" if row.count < self.count else "")
            for row in rows
        ]
        difference = "mean difference" if self.count > 1 and "peak" not in measure else "difference"
        return f"Against {self._first!r}, the {difference} in {measure!r} is {', and '.join(changes)}."

    def _bars(self) -> Bars:
        table = self.differences
        means = table.pivot(index="measure", columns="result", values="value")
        means.insert(0, self._first, table.groupby("measure")["baseline"].first())
        means = means.loc[table["measure"].unique(), list(means.columns.intersection(self.unpaired))]
        return Bars(
            list(means.index),
            dict(means.items()),
            title=f"{self.settings['kind']}: each measure",
            y_title="mean over facts" if self.count > 1 else "value",
            caption="The table above gives the differences.",
        )

    def _overlaid(self, curves: pd.DataFrame) -> Curves:
        by_layer = curves.groupby("result")["layer"].max().nunique() == 1
        lines = (curves["result"] + ": " + curves["curve"]).str.removesuffix(": ")
        return Curves(
            curves.assign(line=lines),
            x="layer" if by_layer else "depth",
            y="value",
            by="line",
            title=f"{self.settings['kind']}, on the same fact{'s' * (self.count > 1)}",
            x_title="layer" if by_layer else "relative depth (0 is the first layer, 1 the last)",
            y_title=self.settings["curves"],
            caption="Each line is a mean over facts. Its bars are its own 95% intervals, which may overlap where the "
            "paired differences in the table are clear."
            if self.count > 1
            else "There is one fact, so there are no intervals.",
        )


def paired_fields(results: Mapping[str, Result], pairing: Pairing) -> dict[str, Any]:
    """Those that `Paired` adds to a result's."""
    shared = shared_settings(results.values())
    return {
        "differences": pairing.differences,
        "facts": pairing.facts,
        "curves": pairing.curves,
        "count": pairing.n_facts,
        "unpaired": pairing.unpaired,
        "own_settings": {
            name: {key: value for key, value in result.settings.items() if key not in shared}
            for name, result in results.items()
        },
    }
