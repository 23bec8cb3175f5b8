"""What `lexical_cues` returns, and its page."""

import math
from dataclasses import dataclass
from typing import Any

import pandas as pd

from relrecall.probing.evaluation.episodic import Episodic
from relrecall.results.intervals import OF_A_CORRELATION, OF_A_PROBABILITY, Interval, with_interval
from relrecall.results.phrases import share_of
from relrecall.results.result import Page
from relrecall.views.blocks import Histograms

STRONG_RHO = 0.30
STRONG_MASS = 0.50


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class LexicalCues(Episodic):
    """`queries` also holds each query's `rho` and `mass`. The means leave out those where one is undefined."""

    @property
    def rho(self) -> float:
        """The mean Spearman correlation, over a query's tokens, of TokenScore and the prediction's lexical profile."""
        return float(self.queries["rho"].mean())

    @property
    def mass(self) -> float:
        """The mean share of positive TokenScore that lies on tokens which mark the predicted relation."""
        return float(self.queries["mass"].mean())

    @property
    def strong_align(self) -> float:
        """The share that look like lexical shortcuts, of the errors that have a rho and a Mass; NaN if none has."""
        n_errors = int(self._is_scored_error.sum())
        return len(self.shortcuts()) / n_errors if n_errors else math.nan

    @property
    def intervals(self) -> dict[str, Interval]:
        """The 95% intervals of `rho`, `mass` and `strong_align`, which cover the choice of examples too."""
        is_shortcut = self.queries.index.isin(self.shortcuts().index)
        return {
            "rho": self._draws.mean_interval(self.queries["rho"], OF_A_CORRELATION),
            "mass": self._draws.mean_interval(self.queries["mass"], OF_A_PROBABILITY),
            "strong_align": self._draws.share_interval(is_shortcut, self._is_scored_error),
        }

    def shortcuts(self) -> pd.DataFrame:
        """Errors whose TokenScore follows the predicted relation's words. Give an index to `explain`."""
        errors = self.errors()
        strong = errors[(errors["rho"] >= STRONG_RHO) & (errors["mass"] >= STRONG_MASS)]
        return strong.sort_values("rho", ascending=False)

    def summary(self) -> dict[str, Any]:
        names = ("rho", "mass", "strong_align", "intervals")
        return {name: getattr(self, name) for name in names} | super().summary()

    def tables(self) -> dict[str, pd.DataFrame]:
        return {"queries": self.queries} | super().tables() | {"shortcuts": self.shortcuts()}

    def page(self) -> Page:
        shortcuts = share_of(len(self.shortcuts()), int(self._is_scored_error.sum()))
        yield from self._opening(
            f"Of its errors that can be scored, {shortcuts} look like lexical shortcuts.", self._cues
        )
        is_right = self.queries["relation"] == self.queries["prediction"]
        panels = {
            title: {"correct": self.queries[column][is_right], "wrong": self.queries[column][~is_right]}
            for title, column in (("rho", "rho"), ("Mass", "mass"))
        }
        title = "TokenScore against the predicted relation's lexical profile"
        yield Histograms(
            panels,
            title=title,
            x_title="value",
            y_title="test sentences",
            caption="Far to the right, a prediction rests on the words that happened "
            "to mark its relation in the support set.",
        )
        yield from self._error_blocks("Errors that look like lexical shortcuts", self.shortcuts())

    def __repr__(self) -> str:
        cues = ", ".join(f"{name} {value}" for name, value in self._cues.items())
        return f"LexicalCues({cues}; {self._accuracy_in_words})"

    @property
    def _cues(self) -> dict[str, str]:
        intervals = self.intervals
        return {
            "rho": with_interval(self.rho, intervals["rho"], ".3f"),
            "Mass": with_interval(self.mass, intervals["mass"], ".3f"),
            "StrongAlign": with_interval(self.strong_align, intervals["strong_align"], ".1%"),
        }

    @property
    def _is_scored_error(self) -> pd.Series:
        return self.queries[["rho", "mass"]].notna().all(axis=1) & ~self._is_correct
