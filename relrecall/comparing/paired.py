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
from relrecall.results.phrases import decimals, describe_model, kind_in_words
from relrecall.results.reports import setting_in_words
from relrecall.results.result import Page, Result, shared_settings
from relrecall.views.blocks import Bars, Curves, Heading, Lead, Note, Table

SHOWN_CHARACTERS = 400  # of a setting
SHOWN_FACTS = 10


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
        for name, own in self.own_settings.items():
            if own.get("edits"):
                yield Note(f"In {name!r}, {setting_in_words('edits', own['edits'])}.")
            if bool(own.get("exchanged")) != bool(self.own_settings[self._first].get("exchanged")):
                yield Note(
                    f"In {name!r}, each fact's object and rival have changed places. So it measures another answer "
                    f"than {self._first!r} does, whose objects the tables name."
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
        if self.count > 1:
            yield from self._changed_facts()
        if any(self.own_settings.values()):
            yield Heading("The settings that differ")
            texts = {
                name: {
                    key: textwrap.shorten(setting_in_words(key, value), SHOWN_CHARACTERS, placeholder=" ...")
                    for key, value in own.items()
                }
                for name, own in self.own_settings.items()
            }
            yield Table(pd.DataFrame(texts, dtype=object).rename_axis("setting"), index=True)

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}({self.settings['kind']}, {counted(self.count, 'fact')}. {self._finding})"
        )

    @property
    def _first(self) -> str:
        return next(iter(self.unpaired))

    @property
    def _notable(self) -> pd.DataFrame:
        """The `differences` that may be more than chance: a probability's first, and then the clearest.

        Without intervals, all that are not zero count, and the largest against their own size come first.
        """
        table = self.differences
        size, width = table["difference"].abs(), table["high"] - table["low"]
        if width.isna().all():
            is_clear, width = size > 0, table[["baseline", "value"]].abs().max(axis=1)
        else:
            is_clear = (table["low"] > 0) | (table["high"] < 0)
        order = pd.DataFrame({"leads": table["measure"].str.startswith("probability"), "size": size / width})
        return table.loc[order[is_clear].sort_values(["leads", "size"], ascending=False, kind="stable").index]

    @property
    def _finding(self) -> str:
        notable, total = self._notable, counted(len(self.differences), "difference")
        has_intervals = self.differences["low"].notna().any()
        if notable.empty:
            first = self._change(next(self.differences.itertuples()))
            return (
                f"No difference from {self._first!r} has a 95% interval that excludes zero: {first}."
                if has_intervals
                else f"No measure differs from {self._first!r}."
            )
        how_many = (
            f"Of {total}, {counted(len(notable), 'has', 'have')} a 95% interval that excludes zero."
            if has_intervals
            else f"Of {total}, {counted(len(notable), 'is', 'are')} not zero. There are no intervals."
        )
        leading, *others = notable.itertuples()
        follows = f" Next comes {others[0].measure!r}, in {others[0].result!r}." if others else ""
        return f"Against {self._first!r}, {self._change(leading)}.{follows} {how_many}"

    def _change(self, row: Any) -> str:
        """A row of `differences` in words."""
        style = decimals(max(abs(row.baseline), abs(row.value)))
        return (
            f"{row.measure!r} goes from {row.baseline:{style}} to {row.value:{style}} in {row.result!r}, a difference "
            f"of {with_interval(row.difference, (row.low, row.high), f'+{style}')}"
            + (f" on the {counted(row.count, 'fact')} that both measure" if row.count < self.count else "")
        )

    def _changed_facts(self) -> Page:
        """By the measure that the lead names, or else by the next that facts have."""
        changed = self.facts.query("difference != 0")
        measures = [*self._notable["measure"], *changed["measure"]]
        if measure := next((name for name in measures if (changed["measure"] == name).any()), None):
            n_changed, n_rows = ((rows["measure"] == measure).sum() for rows in (changed, self.facts))
            rows = self.most_changed(n_changed, measure=measure)
            unit = "fact" if len(self.unpaired) == 2 else "comparison"
            caption = f"The measure is {measure!r}. It changed in {n_changed:,} of {counted(n_rows, unit)}."
            if measure.startswith("blocking"):
                caption += " A value is a fact's change divided by the mean probability, so it may pass -1."
            yield Heading("The facts that changed most")
            yield Table(rows.drop(columns="measure"), rows=SHOWN_FACTS, caption=caption)

    def _bars(self) -> Bars:
        table = self.differences
        means = table.pivot(index="measure", columns="result", values="value")
        means.insert(0, self._first, table.groupby("measure")["baseline"].first())
        means = means.loc[table["measure"].unique(), list(means.columns.intersection(self.unpaired))]
        return Bars(
            list(means.index),
            dict(means.items()),
            title=f"{kind_in_words(self.settings['kind'])}: each measure",
            y_title="mean over facts" if self.count > 1 else "value",
            caption="The table above gives the differences.",
        )

    def _overlaid(self, curves: pd.DataFrame) -> Curves:
        by_layer = curves.groupby("result")["layer"].max().nunique() == 1
        quantity = self.settings["curves"].removeprefix("log10 of ")
        if is_log := quantity != self.settings["curves"]:  # the axis shows the quantity itself
            curves = curves.assign(**{name: 10 ** curves[name] for name in ("value", "low", "high")})
        return Curves(
            curves,
            x="layer" if by_layer else "depth",
            y="value",
            by="curve",
            dash_by="result",
            title=f"{kind_in_words(self.settings['kind'])}, on the same fact{'s' * (self.count > 1)}",
            x_title="layer" if by_layer else "relative depth (0 is the first layer, 1 the last)",
            y_title=quantity,
            log_y=is_log,
            caption=f"Each line is a {'geometric ' * is_log}mean over facts. Its bars are its own 95% intervals, which "
            "may overlap where the paired differences in the table are clear."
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
