"""What `knowledge` returns, and its page."""

import math
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import pandas as pd
from scipy import stats

from relrecall.datasets.facts import Facts
from relrecall.datasets.relation_names import name_of
from relrecall.errors import require_choice
from relrecall.plurals import counted
from relrecall.results.intervals import (
    NORMAL_QUANTILE,
    UNDEFINED,
    Interval,
    wilson_interval,
    with_interval,
)
from relrecall.results.pairing import Measures, facts_in
from relrecall.results.phrases import describe_framing, describe_model, share_of
from relrecall.results.result import Page, Result
from relrecall.views.blocks import Bars, Heading, Headline, Lead, Note, Table

Criterion = Literal["top", "candidate"]
Templates = Literal["first", "all", "any"]
METRICS = ("accuracy", "consistency", "consistent_accuracy", "top_accuracy")
FLAGS = ["in_subject", "in_context", "guessable"]
ALL_RELATIONS = "mean over relations"
SHOWN_RELATIONS = 50
SHOWN_ANSWERS = 8
RANKS = {
    "1": 1,
    "2 to 10": 10,
    "11 to 100": 100,
    "101 to 1,000": 1000,
    "over 1,000": math.inf,
}  # each one's worst
TILES = {
    "accuracy": "accuracy among candidates",
    "consistency": "consistency among candidates",
    "consistent_accuracy": "consistent accuracy among candidates",
    "top_accuracy": "top accuracy: says the object unaided",
}
ACCURACY_CAPTION = (
    "Accuracy counts a fact as right if its object is the candidate. Error bars: 95% intervals over subjects."
)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Knowledge(Result):
    """What a model answers for each fact and template.

    Attributes:
        prompts: One row per `fact` (its place in `facts`) and template. The object's `probability`, over all its
            tokens, and its `rank`, from 1, as in `LogitLens`; the `top_prediction`; `is_top`, whether greedy decoding
            gives the object and ends it there; the likeliest of the relation's objects, the `candidate`, and whether
            that is `correct`. That is missing where no candidate is wrong, so that its `chance` is 1. Of several
            right objects, the best counts. Three flags mark answers that may need no recall: `in_subject` (it
            begins or ends a word there), `in_context` (it stands in the passage, or elsewhere in the question) and
            `guessable` (in the top 10 with a pronoun for the subject). A question to a chat model has its `reply`.
            `is_top` then says whether the first answer that this names is right, and the rest is read at that
            answer's place, or at the reply's start if it names none. With `rival=True`, there are also the
            `rival`, its `rival_probability`, and whether the object's is higher: `beats_rival`.
        relations: One row per `relation`. On the candidate: `accuracy` (right on the first template),
            `consistency` (the share of pairs of templates that agree) and `consistent_accuracy` (right on all).
            `top_accuracy` is the share with `is_top` on the first template. Two baselines stand beside
            `accuracy`: `chance`, and `commonest`, that of always giving the relation's commonest object.
        facts: The facts that were asked, without what was not used of them, such as rivals. `known` chooses from
            `whole_facts`.
    """

    prompts: pd.DataFrame
    relations: pd.DataFrame
    facts: Facts
    _given: Facts | None = None

    @property
    def intervals(self) -> pd.DataFrame:
        """Each `relation`'s metrics, and their mean over relations, with 95% intervals over subjects."""
        by_fact, rows = metrics_by_fact(self.prompts), []
        for metric in METRICS:
            facts = by_fact.dropna(subset=metric)
            groups = facts.groupby("relation", sort=False).agg(
                mean=(metric, "mean"), count=("subject", "nunique")
            )
            for relation, (mean, count) in groups.iterrows():
                rows.append((relation, metric, mean, *wilson_interval(mean, count, NORMAL_QUANTILE)))
            interval = (
                Interval(*rows[-1][3:]) if len(groups) == 1 else UNDEFINED
            )  # then it is that relation's
            interval = _interval_over_relations(facts, metric) if len(groups) > 1 else interval
            rows.append((ALL_RELATIONS, metric, groups["mean"].mean(), *interval))
        return pd.DataFrame(rows, columns=["relation", "metric", "value", "low", "high"])

    @property
    def whole_facts(self) -> Facts:
        """The facts as they were given. Once the result has been saved and loaded, they are its `facts`."""
        return replace(self._given or self.facts, warnings=self.warnings)

    def known(self, *, by: Criterion = "top", templates: Templates = "first", flagged: bool = False) -> Facts:
        """The facts that the model knows, ready for any analysis.

        Args:
            by: "top": greedy decoding gives the object. "candidate": it is the likeliest of the relation's objects.
            templates: On which it must: the "first", "all" of them, or "any".
            flagged: Whether an answer counts that could be copied from the question, or guessed without the subject.
        """
        return self._chosen(is_known(self, by, templates, flagged), f"known by {by}, on {templates}")

    def unknown(
        self, *, by: Criterion = "top", templates: Templates = "first", flagged: bool = True
    ) -> Facts:
        """The facts that the model gets wrong. A right answer that is flagged is by default neither this nor known.

        Args:
            by: As in `known`.
            templates: As in `known`.
            flagged: If false, the facts whose right answers are flagged are given too.
        """
        return self._chosen(~is_known(self, by, templates, flagged), f"not known by {by}, on {templates}")

    def summary(self) -> dict[str, Any]:
        return {"relations": self.relations, "intervals": self.intervals}

    def tables(self) -> dict[str, pd.DataFrame]:
        return super().tables() | {"intervals": self.intervals}

    def page(self) -> Page:
        first = self.prompts[self.prompts["paraphrase"] == 0]
        judged = first["correct"].dropna()
        choosing = (
            f" Made to choose among the candidates, it picks a right one for {share_of(judged.sum(), len(judged))}."
            if len(judged)
            else ""
        )
        yield Lead(
            f"{describe_model(self.settings)} was asked {counted(len(self.facts), 'fact')} in "
            f"{counted(len(self.prompts), 'prompt')} ({describe_framing(self.settings)}). {describe_said(first)}"
            f"{choosing}{' Both are on the first template.' * (has_paraphrases(self) and bool(choosing))}"
        )
        if self._guesses:
            yield Note(self._guesses, warning=True)
        intervals, metrics, means = self.intervals, shown_metrics(self), over_relations(self)
        overall = intervals[intervals["relation"] == ALL_RELATIONS].set_index("metric").loc[metrics]
        yield Headline(
            {
                f"{TILES[row.Index]}{means}": with_interval(row.value, (row.low, row.high), ".1%")
                for row in overall.dropna(subset="value").itertuples()
            }
        )
        if "chance" in self.relations and self.relations["chance"].notna().any():
            yield Note(
                f"Baselines for accuracy{means}: a random candidate is right for "
                f"{self.relations['chance'].mean():.1%}, and always giving a relation's commonest object for "
                f"{self.relations['commonest'].mean():.1%}"
                f"{', with a consistency of 100%' * has_paraphrases(self)}."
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
        by_metric = {metric.replace("_", " "): intervals[intervals["metric"] == metric] for metric in metrics}
        yield share_bars(
            by_metric,
            list(self.relations["relation"]),
            "What the model knows of each relation",
            ACCURACY_CAPTION,
        )
        yield Table(
            self.relations.drop(columns=[metric for metric in METRICS if metric not in metrics]),
            rows=SHOWN_RELATIONS,
            caption="The same, with the numbers of facts and templates.",
        )
        if len(first) > 1:
            yield Bars(
                list(RANKS),
                {"": pd.cut(first["rank"], [0, *RANKS.values()]).value_counts(sort=False)},
                title="Rank of the object's token that is read, on the first template",
                x_title="rank",
                y_title="facts",
                caption="Among all tokens, not only the relation's objects. Rank 1 is the top prediction.",
            )
        yield from _answer_tables(first)

    def __repr__(self) -> str:
        means = self.relations[shown_metrics(self)[:-1]].mean().dropna()
        metrics = ", ".join(f"{name.replace('_', ' ')} {value:.1%}" for name, value in means.items())
        among = (
            f"among candidates{over_relations(self)}: {metrics}"
            if metrics
            else "no relation has two candidates"
        )
        n_said, n_known = (is_known(self, "top", "first", flagged).sum() for flagged in (True, False))
        flagged = f", {n_said - n_known} of them flagged" if n_known < n_said else ""
        return (
            f"Knowledge({self.settings['model']} says {n_said} of {counted(len(self.facts), 'object')} "
            f"unaided{flagged}; {among}{self._guesses and '. '}{self._guesses})"
        )

    @property
    def _guesses(self) -> str:
        """A warning for the prompts that `dissect` was given without a target; empty if there are none."""
        if not (count := sum(self.prompts.get("is_guess", ()))):
            return ""
        return (
            f"For {counted(count, 'prompt')} no object was given. The model's own prediction stands in its place, so "
            "these figures do not show what it knows."
        )

    def _chosen(self, is_chosen: np.ndarray, how: str) -> Facts:
        return selection(self.whole_facts, is_chosen, f"{how}, in {self.settings['model']}")


def _interval_over_relations(facts: pd.DataFrame, metric: str) -> Interval:
    """For the mean of the relations' means. The relations are fixed, and a subject's facts vary together in all."""
    by_relation = facts.groupby("relation")[metric]
    sizes, mean = by_relation.transform("size"), by_relation.mean().mean()
    deviations = (facts[metric] - by_relation.transform("mean")) / np.sqrt(sizes * (sizes - 1))
    # A relation's only fact shows no spread, so it gets the most that a share can have.
    by_subject = deviations.fillna(0.5).groupby(facts["subject"]).sum() / by_relation.ngroups
    variance = (by_subject**2).sum()
    trials = mean * (1 - mean) / variance if variance > 1e-12 else 0
    quantile = stats.t.ppf(0.975, len(by_subject) - 1) if trials and len(by_subject) > 1 else NORMAL_QUANTILE
    return wilson_interval(mean, trials or len(by_subject), quantile)


def has_paraphrases(result: Knowledge) -> bool:
    return bool(result.prompts["paraphrase"].any())


def shown_metrics(result: Knowledge) -> list[str]:
    """With one template to a fact, there is no consistency, and consistent accuracy is accuracy."""
    return [metric for metric in METRICS if has_paraphrases(result) or not metric.startswith("consisten")]


def over_relations(result: Knowledge) -> str:
    return f", {ALL_RELATIONS}" if len(result.relations) > 1 else ""


def describe_said(first: pd.DataFrame) -> str:
    """From the rows of `Knowledge.prompts` for the first template."""
    says = "its reply gives" if "reply" in first else "its next words are"
    text = f"Unaided, {says} the object for {share_of(first['is_top'].sum(), len(first))}"
    if n_flagged := (first["is_top"] & first[FLAGS].any(axis=1)).sum():
        text += f", and {n_flagged:,} of those may need no recall"
    return f"{text}."


def _answer_tables(first: pd.DataFrame) -> Page:
    """Misses have a table of their own, so that no number of hits can push them off the page."""
    first = first.sort_values(["correct", "probability"], ascending=[True, False])
    words = {True: "right", False: "wrong"}
    table = first.assign(
        unaided=first["is_top"].map(words),
        choice=first["correct"].astype(object).map(words).fillna(""),
        flag=np.select([first[flag] for flag in FLAGS], [flag.replace("_", " ") for flag in FLAGS], ""),
    )
    said, meaning = ("top_prediction", "the model's very next words are")
    if "reply" in first:
        said, meaning = ("reply", "the first answer in the reply is")
    columns = ["prompt", "object", "probability", "rank", said, "unaided", "candidate", "choice"]
    for is_said, verb, own in ((False, "does not say", columns), (True, "says", [*columns, "flag"])):
        if len(rows := table[table["is_top"] == is_said]):
            yield Heading(f"{counted(len(rows), 'fact')} whose object it {verb}")
            yield Table(
                rows[own],
                rows=SHOWN_ANSWERS,
                caption="On the first template, wrong choices first. Under unaided, right means that "
                f"{meaning} the object. Under choice, it means that the candidate is."
                + " A flag marks an answer that may need no recall: it is in the subject or the context, or guessable."
                * is_said,
            )


def is_known(result: Knowledge, by: Criterion, templates: Templates, flagged: bool) -> np.ndarray:
    """For each fact."""
    require_choice("by", by, ("top", "candidate"))
    require_choice("templates", templates, ("first", "all", "any"))
    prompts = result.prompts
    is_right = prompts["is_top" if by == "top" else "correct"].fillna(False)
    if not flagged:
        is_right = is_right & ~prompts[FLAGS].any(axis=1)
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
    metrics = metrics_by_fact(result.prompts)[shown_metrics(result)].reset_index(drop=True)
    values = metrics.join(first.filter(["beats_rival", "probability"])).rename(
        columns=lambda name: name.replace("_", " ")
    )
    return Measures(facts_in(first), values, tuple(values.columns.drop("probability")))
