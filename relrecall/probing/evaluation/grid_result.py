"""What `few_shot_grid` returns, and its page."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import pandas as pd

from relrecall.probing.evaluation.episodic import describe_episodes
from relrecall.probing.fitting.method import is_dense
from relrecall.results.intervals import titled_with_interval
from relrecall.results.result import Page, Result
from relrecall.views.blocks import Bars, Heading, Lead, Table


class Combination(NamedTuple):
    feature: str
    n_way: int
    k_shot: int
    probe: str
    n_features: int
    ties: str


AXES = list(Combination._fields)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Grid(Result):
    """What `few_shot_grid` returns.

    Attributes:
        cells: One row per setting: its `accuracy`, that one's `standard_error` over episodes, `seed_std`, and
            the 95% interval from `low` to `high`, which also covers the choice of examples. A dense probe reads
            every feature, whatever its row's `n_features`.
        episodes: Each setting's accuracy in each episode.
        differences: One row for every two settings that differ in only the feature, probe, count or tie rule,
            which `varied` names: the `difference` in accuracy from the same setting with the value `against`,
            and its paired 95% interval.
    """

    cells: pd.DataFrame
    episodes: pd.DataFrame
    differences: pd.DataFrame

    def summary(self) -> dict[str, Any]:
        return {"cells": self.cells, "differences": self.differences}

    def page(self) -> Page:
        along, *others = [axis for axis in AXES if self.cells[axis].nunique() > 1] or ["feature"]
        titles = [", ".join(f"{axis} {cell[axis]}" for axis in others) for _, cell in self.cells.iterrows()]
        groups = dict(iter(self.cells.groupby(pd.Series(titles, self.cells.index), sort=False)))
        best = self.cells.loc[self.cells["accuracy"].idxmax()]
        setting = ", ".join(f"{axis} {best[axis]}" for axis in (along, *others))
        finding = f"Of {len(self.cells)} settings the highest, at {best['accuracy']:.1%}, has {setting}."
        if len(self.cells) == 1:
            finding = f"With {setting}, its accuracy is {best['accuracy']:.1%}."
        yield Lead(f"{describe_episodes(self.settings)} {finding}")
        yield Bars(
            list(self.cells[along].unique()),
            {title: cells["accuracy"] for title, cells in groups.items()},
            errors={title: (cells["low"], cells["high"]) for title, cells in groups.items()},
            title="Few-shot accuracy",
            x_title=along,
            y_title=titled_with_interval("accuracy", self.cells),
            caption="All settings share their episodes, so two may differ reliably even where their bars overlap.",
        )
        yield Table(self._shown(self.cells), rows=64)
        if len(self.differences):
            yield Heading("Differences in accuracy, with paired 95% intervals")
            yield Table(self._shown(self.differences), rows=64)

    def __repr__(self) -> str:
        cells = self._shown(self.cells).to_string(index=False, max_rows=40, float_format="%.3f")
        return f"Grid({self.settings['model']})\n{cells}"

    @staticmethod
    def _shown(table: pd.DataFrame) -> pd.DataFrame:
        counts = table["n_features"].astype(object).mask(table["probe"].map(is_dense), "all")
        return table.assign(n_features=counts).dropna(axis=1, how="all")
