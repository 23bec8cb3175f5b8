"""What `evaluate_lre` returns, and its page."""

from dataclasses import dataclass
from typing import Any

import pandas as pd

from relrecall.knowledge_scores.result import ALL_RELATIONS, share_bars
from relrecall.linear_maps.trials import FEWEST_TESTED, SCORED
from relrecall.plurals import counted
from relrecall.results.intervals import clustered_mean, mean_intervals, with_interval
from relrecall.results.phrases import describe_framing, describe_model
from relrecall.results.result import Page, Result
from relrecall.views.blocks import Curves, Heading, Headline, Lead, Note, Table

METRICS = ("faithfulness", "prefix_faithfulness", "causality", "identity", "translation", "most_common")
GUESSED = 0.9  # from this share of one object on, a map that ignored the subject would seem faithful
VARIED_RELATIONS = "mean over relations with varied objects"
CAPTION = (
    "Longer is more linear. Identity unembeds the subject's state as it is, translation adds one vector to it, "
    "and most common always gives one object. To compare with Hernandez et al., take prefix faithfulness. Bars are 95% "
    "intervals over facts and draws."
)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class LREScores(Result):
    """How well one linear map stands in for the model, on each relation.

    Attributes:
        relations: One row per `relation`: how many facts were `asked` and are `known`; its `status`, "scored" or
            the reason why it is not; and the metrics. `faithfulness` is the share of tested facts whose object's
            first token, after any that all objects share, is the map's top one;
            for `prefix_faithfulness`, as for the
            authors, any start of the object will do. `causality` is the share whose edit makes the model say another
            subject's object. The baselines are `identity` (unembed `s`), `translation` (add the mean `z - s`) and
            the `most_common` object.
        trials: One row per relation and `draw`: the `layer` and `beta` chosen, and for edits `edit_layer` and `rank`.
        facts: One row per tested fact of each draw, with the map's `prediction` and each metric's outcome.
        layers: By relation, draw and `layer`: the `faithfulness` at the best beta, on the facts that chose it.
    """

    relations: pd.DataFrame
    trials: pd.DataFrame
    facts: pd.DataFrame
    layers: pd.DataFrame

    @property
    def intervals(self) -> pd.DataFrame:
        """Each `relation`'s metrics with 95% intervals over facts and draws; and their means, over relations.

        If always giving one object is right for 90% of some relation's facts, means without such relations follow.
        """
        rows = [
            (relation, metric, *_share(outcomes.dropna(subset=metric), metric))
            for relation, outcomes in self.facts.groupby("relation", sort=False)
            for metric in METRICS
            if metric in outcomes and outcomes[metric].notna().any()
        ]
        table = pd.DataFrame(rows, columns=["relation", "metric", "value", "low", "high"])
        if table.empty:
            return table
        averaged = {ALL_RELATIONS: table}
        if self.guessed:
            averaged[VARIED_RELATIONS] = table[~table["relation"].isin(self.guessed)]
        means = [
            _mean_over_relations(own).assign(relation=name) for name, own in averaged.items() if len(own)
        ]
        return pd.concat([table, *means], ignore_index=True)

    def summary(self) -> dict[str, Any]:
        return {"relations": self.relations, "intervals": self.intervals}

    def tables(self) -> dict[str, pd.DataFrame]:
        return super().tables() | {"intervals": self.intervals}

    def page(self) -> Page:
        intervals, is_scored = self.intervals, self.relations["status"] == SCORED
        yield Lead(
            f"On {describe_model(self.settings)} ({describe_framing(self.settings)}), a linear map was fitted to "
            f"each relation from {self.settings['n_train']} facts, and tested on others that the model knows. "
            f"{self._finding}"
        )
        if not is_scored.any():
            yield Note(
                f"A relation needs {self.settings['n_train'] + 2 * FEWEST_TESTED} known facts to be scored, "
                "and more than one object among them. One token must tell numbers apart.",
                warning=True,
            )
        else:
            means = intervals[intervals["relation"] == ALL_RELATIONS]
            yield Headline(
                {
                    row.metric.replace("_", " "): with_interval(row.value, (row.low, row.high), ".2f")
                    for row in means.itertuples()
                }
            )
            if self.guessed:
                varied = intervals[
                    (intervals["relation"] == VARIED_RELATIONS) & (intervals["metric"] == METRICS[0])
                ]
                without = "".join(
                    f" Over the others, faithfulness is {with_interval(row.value, (row.low, row.high), '.2f')}."
                    for row in varied.itertuples()
                )
                yield Note(
                    f"Always giving one object is right for at least {GUESSED:.0%} of the tested facts of "
                    f"{', '.join(self.guessed)}. A high faithfulness says little there.{without}",
                    warning=True,
                )
            names = list(self.relations[is_scored].sort_values("faithfulness", ascending=False)["relation"])
            for title, metrics in (
                ("How linear is each relation?", METRICS[:3:2]),
                ("The map against its baselines", (METRICS[0], *METRICS[3:])),
            ):
                groups = {
                    metric.replace("_", " "): intervals[intervals["metric"] == metric] for metric in metrics
                }
                yield share_bars(groups, names, title, CAPTION)
            by_relation = self.layers.groupby(["relation", "layer"], as_index=False)["faithfulness"].mean()
            yield Curves(
                mean_intervals(by_relation, ["layer"], "faithfulness", is_share=True),
                x="layer",
                y="faithfulness",
                title="Faithfulness by the subject's layer",
                caption="Means over relations at the best beta, on the facts that chose it, so they run a little high.",
            )
        yield Heading("Each relation")
        yield Table(self.relations, rows=len(self.relations))
        yield Table(self.trials, folded_under="The settings that each draw chose")

    def __repr__(self) -> str:
        return f"LREScores({self.settings['model']}. {self._finding})"

    @property
    def guessed(self) -> list[str]:
        """The relations for which a constant guess is right on 90% of the tested facts, or more."""
        if "most_common" not in self.facts:
            return []
        shares = self.facts.groupby("relation", sort=False)["most_common"].mean()
        return list(shares.index[shares >= GUESSED])

    @property
    def _finding(self) -> str:
        scored = self.relations[self.relations["status"] == SCORED]
        text = f"{len(scored)} of {counted(len(self.relations), 'relation')} could be scored"
        means = scored.filter(["faithfulness", "causality"]).mean().dropna()
        figures = " and ".join(f"{name} {value:.2f}" for name, value in means.items())
        return f"{text}, with {'mean ' if len(scored) > 1 else ''}{figures}." if figures else f"{text}."


def _mean_over_relations(intervals: pd.DataFrame) -> pd.DataFrame:
    """Each metric's mean and interval. Those of a single relation are its own."""
    if intervals["relation"].nunique() == 1:
        return intervals
    return mean_intervals(intervals, ["metric"], "value", is_share=True).drop(columns="count")


def _share(outcomes: pd.DataFrame, metric: str) -> tuple[float, float, float]:
    """A fact may be tested in several draws, and a draw's facts share one map: both count as clusters."""
    draws = [outcomes["draw"]] if outcomes["draw"].nunique() > 1 else []
    share = clustered_mean(outcomes[metric], [outcomes["subject"], *draws], is_share=True)
    return float(share.value), float(share.low), float(share.high)
