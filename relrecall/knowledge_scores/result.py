"""What `knowledge` returns, and its page."""

import math
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import pandas as pd

from relrecall.datasets.facts import Facts
from relrecall.datasets.relation_names import name_of
from relrecall.errors import require_choice
from relrecall.plurals import counted
from relrecall.results.intervals import (
    NORMAL_QUANTILE,
    UNDEFINED,
    wilson_interval,
    with_interval,
)
from relrecall.results.pairing import Measures, facts_in
from relrecall.results.phrases import describe_framing, describe_model, share_of
from relrecall.results.result import Page, Result
from relrecall.views.blocks import Bars, Heading, Headline, Histograms, Lead, Note, Table

Criterion = Literal["top", "candidate"]
Templates = Literal["first", "all", "any"]
METRICS = ("accuracy", "consistency", "consistent_accuracy", "top_accuracy")
ALL_RELATIONS = "mean over relations"
SHOWN_RELATIONS = 50
ACCURACY_CAPTION = "A fact is right if its object is the candidate. Bars are 95% intervals over facts."


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Knowledge(Result):
    """What a model answers for each fact and template.

    Attributes:
        prompts: One row per `fact` (its place in `facts`) and template. The object's `probability`, over all its
            tokens, and its `rank`, from 1, as in `LogitLens`; the `top_prediction`; `is_top`, whether greedy decoding
            gives the object and ends it there; the likeliest of the relation's objects, the `candidate`, and whether
            that is `correct`. That is missing where no candidate is wrong, so that its `chance` is 1. Of several
            right objects, the best counts. Two flags mark answers that need no recall: `in_subject`, and
            `guessable` (in the top 10 with a pronoun for the subject). With `rival=True`, there are also the
            `rival`, its `rival_probability`, and whether the object's is higher: `beats_rival`.
        relations: One row per `relation`. On the candidate: `accuracy` (right on the first template),
            `consistency` (the share of pairs of templates that agree) and `consistent_accuracy` (right on all).
            `top_accuracy` is the share with `is_top` on the first template. Two baselines stand beside
            `accuracy`: `chance`, and `commonest`, that of always giving the relation's commonest object.
        facts: The facts that were asked.
    """

    prompts: pd.DataFrame
    relations: pd.DataFrame
    facts: Facts

    @property
    def intervals(self) -> pd.DataFrame:
        """Each `relation`'s metrics, and their mean over relations, with 95% intervals over facts."""
        by_fact, rows = metrics_by_fact(self.prompts), []
        for metric in METRICS:
            by_relation = by_fact.dropna(subset=metric).groupby("relation", sort=False)
            groups = by_relation.agg(mean=(metric, "mean"), count=("subject", "nunique"), var=(metric, "var"))
            for relation, (mean, count, _) in groups.iterrows():
                rows.append((relation, metric, mean, *wilson_interval(mean, count, NORMAL_QUANTILE)))
            mean, interval = groups["mean"].mean(), UNDEFINED
            if len(groups):
                variance = (groups["var"].fillna(0.25) / groups["count"]).sum() / len(groups) ** 2
                trials = mean * (1 - mean) / variance if variance else groups["count"].sum()
                interval = wilson_interval(mean, trials or groups["count"].sum(), NORMAL_QUANTILE)
            rows.append((ALL_RELATIONS, metric, mean, *interval))
        return pd.DataFrame(rows, columns=["relation", "metric", "value", "low", "high"])

    def known(self, *, by: Criterion = "top", templates: Templates = "first", flagged: bool = True) -> Facts:
        """The facts that the model knows, ready for any analysis.

        Args:
            by: "top": greedy decoding gives the object. "candidate": it is the likeliest of the relation's objects.
            templates: On which it must: the "first", "all" of them, or "any".
            flagged: If false, an answer that may need no recall does not count.
        """
        return self._chosen(is_known(self, by, templates, flagged), f"known by {by}, on {templates}")

    def unknown(
        self, *, by: Criterion = "top", templates: Templates = "first", flagged: bool = True
    ) -> Facts:
        """The facts that `known` leaves out.

        Args:
            by: As in `known`.
            templates: As in `known`.
            flagged: As in `known`.
        """
        return self._chosen(~is_known(self, by, templates, flagged), f"not known by {by}, on {templates}")

    def summary(self) -> dict[str, Any]:
        return {"relations": self.relations, "intervals": self.intervals}

    def tables(self) -> dict[str, pd.DataFrame]:
        return super().tables() | {"intervals": self.intervals}

    def page(self) -> Page:
        first = self.prompts[self.prompts["paraphrase"] == 0]
        is_flagged = first["in_subject"] | first["guessable"]
        yield Lead(
            f"{describe_model(self.settings)} was asked {len(self.facts):,} facts in {len(self.prompts):,} prompts, "
            f"{describe_framing(self.settings)}. On the first template it says the object for "
            f"{first['is_top'].sum():,}; {(first['is_top'] & is_flagged).sum():,} of those answers may need no recall."
        )
        intervals = self.intervals
        overall = intervals[intervals["relation"] == ALL_RELATIONS].dropna(subset="value")
        yield Headline(
            {
                f"{row.metric.replace('_', ' ')}, mean over relations": with_interval(
                    row.value, (row.low, row.high), ".1%"
                )
                for row in overall.itertuples()
            }
        )
        if "chance" in self.relations and self.relations["chance"].notna().any():
            yield Note(
                f"As a mean over relations, a random candidate is right for {self.relations['chance'].mean():.1%}. "
                f"Always giving a relation's commonest object is right for {self.relations['commonest'].mean():.1%}, "
                "with a consistency of 100%."
            )
        if "beats_rival" in first:
            yield Note(
                "On the first template, the object is likelier than the rival for "
                f"{share_of(first['beats_rival'].sum(), len(first))}."
            )
        if n_undefined := first["correct"].isna().sum():
            yield Note(
                f"{counted(n_undefined, 'fact has', 'facts have')} no wrong candidate, and so no accuracy "
                "among candidates.",
                warning=True,
            )
        by_metric = {
            metric.replace("_", " "): intervals[intervals["metric"] == metric] for metric in METRICS[:3]
        }
        yield share_bars(
            by_metric,
            list(self.relations["relation"]),
            "What the model knows of each relation",
            ACCURACY_CAPTION,
        )
        yield Table(
            self.relations,
            rows=SHOWN_RELATIONS,
            caption="top_accuracy is the share for which the model says the object unaided.",
        )
        yield Histograms(
            {"": {"": np.log10(first["rank"])}},
            title="Rank of the object's token that is read, on the first template",
            x_title="log10 of the rank (0 is the top prediction)",
            y_title="facts",
            caption="Among all tokens, not only the relation's objects: 1 is rank 10, and 2 is rank 100.",
        )
        yield Heading("Answers on the first template, the likeliest first")
        columns = [
            "prompt",
            "object",
            "probability",
            "rank",
            "top_prediction",
            "candidate",
            "in_subject",
            "guessable",
        ]
        yield Table(first.sort_values("probability", ascending=False)[columns], rows=12)

    def __repr__(self) -> str:
        means = self.relations[list(METRICS[:3])].mean().dropna()
        metrics = ", ".join(f"{name.replace('_', ' ')} {value:.1%}" for name, value in means.items())
        among = (
            f"among each relation's objects, mean {metrics}" if metrics else "no relation has two candidates"
        )
        return f"Knowledge({self.settings['model']} says {len(self.known())} of {len(self.facts)} objects; {among})"

    def _chosen(self, is_chosen: np.ndarray, how: str) -> Facts:
        return selection(self.facts, is_chosen, f"{how}, in {self.settings['model']}")


def is_known(result: Knowledge, by: Criterion, templates: Templates, flagged: bool) -> np.ndarray:
    """For each fact."""
    require_choice("by", by, ("top", "candidate"))
    require_choice("templates", templates, ("first", "all", "any"))
    prompts = result.prompts
    is_right = prompts["is_top" if by == "top" else "correct"].fillna(False)
    if not flagged:
        is_right = is_right & ~prompts["in_subject"] & ~prompts["guessable"]
    return is_right.groupby(prompts["fact"]).agg(templates).to_numpy(bool)


def selection(facts: Facts, is_chosen: np.ndarray, how: str) -> Facts:
    chosen = facts.take(np.flatnonzero(is_chosen).tolist())
    return replace(chosen, settings=chosen.settings | {"selection": how})


def share_bars(groups: dict[str, pd.DataFrame], relations: list[str], title: str, caption: str) -> Bars:
    """Each group has rows of `Knowledge.intervals`, for one metric."""
    shown = relations[:SHOWN_RELATIONS]
    rows = {name: table.set_index("relation").reindex(shown) for name, table in groups.items()}
    rows = {name: table for name, table in rows.items() if table["value"].notna().any()}
    return Bars(
        [name_of(relation) or "all facts" for relation in shown],
        {name: table["value"] for name, table in rows.items()},
        errors={name: (table["low"], table["high"]) for name, table in rows.items()},
        title=title if shown == relations else f"{title}: the first {len(shown)} of {len(relations)}",
        y_title="share",
        caption=caption,
    )


def metrics_by_fact(prompts: pd.DataFrame) -> pd.DataFrame:
    """Each fact's `METRICS`. Those among candidates are NaN where none is wrong."""
    facts = (
        prompts.astype({"correct": float})
        .groupby("fact")
        .agg(
            relation=("relation", "first"),
            subject=("subject", "first"),
            templates=("correct", "size"),
            accuracy=("correct", "first"),
            consistent_accuracy=("correct", "min"),
            top_accuracy=("is_top", "first"),
        )
    )
    alike = prompts.groupby(["fact", "candidate"]).size()
    pairs = facts["templates"] * (facts["templates"] - 1)
    facts["consistency"] = (alike * (alike - 1)).groupby("fact").sum() / pairs.replace(0, math.nan)
    facts["consistency"] = facts["consistency"].where(facts["accuracy"].notna())
    return facts.astype(dict.fromkeys(METRICS, float))


def knowledge_measures(result: Knowledge) -> Measures:
    """Each fact's metrics, and its object's probability on the first template."""
    first = result.prompts.groupby("fact").head(1).reset_index(drop=True)
    metrics = metrics_by_fact(result.prompts)[list(METRICS)].reset_index(drop=True)
    values = metrics.join(first.filter(["beats_rival", "probability"])).rename(
        columns=lambda name: name.replace("_", " ")
    )
    return Measures(facts_in(first), values, tuple(values.columns.drop("probability")))
