"""What `score_edit` returns, and its page."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from relrecall.errors import warn
from relrecall.flow.phrases import over_facts
from relrecall.plurals import counted
from relrecall.results.intervals import clustered_mean, fact_clusters, paired_mean, with_interval
from relrecall.results.phrases import describe_framing, describe_model, listed
from relrecall.results.result import Page, Result
from relrecall.views.blocks import Bars, Heading, Lead, Note, Table

EFFICACY, PARAPHRASE, NEIGHBOURHOOD = MEASURES = ("efficacy", "paraphrase", "neighbourhood")
MODELS = ("before", "after")
MEASURES_IN_WORDS = (
    "Efficacy and paraphrase count prompts on which the new object beats the true one. Neighbourhood counts other "
    "subjects' prompts on which the true one wins."
)
WRECKING = 1.5  # the ratio of perplexities from which a model counts as wrecked


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class EditScores(Result):
    """How well an edit to the weights took, by the measures of Meng et al. (2022).

    Attributes:
        prompts: One row for each `fact` and each prompt of a `measure`. `margin_before` and `margin_after` are the
            rival's mean log-probability per token, less the object's. `p_before` and `p_after` are the whole rival's
            probability.
        texts: One row for each held-out `text`, by its number: its `tokens`, and their summed negative
            log-probability as `loss_before` and `loss_after`. Where each edit is alone, one for each `fact` too. A
            file from the first release has neither this nor the probabilities.
        alone: Whether each edit was scored in a model of its own.
    """

    prompts: pd.DataFrame
    texts: pd.DataFrame | None = None
    alone: bool = False

    @property
    def facts(self) -> pd.DataFrame:
        """By `fact` and `measure`: the share of its prompts that succeed `before` and `after`."""
        prompts = self.prompts
        wanted = (prompts["measure"] != NEIGHBOURHOOD) * 2 - 1  # a neighbour must keep its object
        successes = prompts.assign(**{model: wanted * prompts[f"margin_{model}"] > 0 for model in MODELS})
        by = ["fact", "relation", "subject", "object", "rival", "measure"]
        return successes.groupby(by, sort=False)[list(MODELS)].mean().reset_index()

    @property
    def scores(self) -> pd.DataFrame:
        """For the `model` "before" and "after": each measure, and `score`, their harmonic mean.

        A measure for which no fact has prompts is NaN, and so is the score then.
        """
        means = self.facts.groupby("measure")[list(MODELS)].mean().reindex(MEASURES).T
        scores = means.assign(score=len(MEASURES) / (1 / means).sum(axis=1, skipna=False))
        return scores.rename_axis(index="model", columns=None).reset_index()

    @property
    def intervals(self) -> pd.DataFrame:
        """By `measure`: its `value` "before" and "after", and its paired "change", with 95% intervals over facts."""
        rows = []
        for measure, facts in self.facts.assign(prompt="").groupby("measure", sort=False):
            clusters = fact_clusters(facts)
            means = {model: clustered_mean(facts[model], clusters, is_share=True) for model in MODELS}
            means["change"] = paired_mean(facts["after"] - facts["before"], *clusters, is_share=True)
            rows += [(measure, name, *map(float, mean[:3]), len(facts)) for name, mean in means.items()]
        return pd.DataFrame(rows, columns=["measure", "model", "value", "low", "high", "count"])

    @property
    def perplexity(self) -> dict[str, float]:
        """On the held-out texts: "before", "after", their "ratio", and its 95% interval from "low" to "high"."""
        if (texts := self.texts) is None:
            return dict.fromkeys((*MODELS, "ratio", "low", "high"), math.nan)
        tokens = texts["tokens"].to_numpy(float)
        rises = (texts["loss_after"] - texts["loss_before"]).to_numpy() / tokens
        clusters = [list(texts["text"])]
        if self.alone and texts["fact"].nunique() > 1:
            clusters.append(list(texts["fact"]))
        rise = dict(zip(("ratio", "low", "high"), clustered_mean(rises, clusters, tokens), strict=False))
        losses = {model: texts[f"loss_{model}"].sum() / tokens.sum() for model in MODELS}
        with np.errstate(over="ignore"):
            return {name: float(np.exp(value)) for name, value in (losses | rise).items()}

    @property
    def n_wrecked(self) -> int:
        """How many of the edited models have a perplexity that is higher by half or more."""
        if self.texts is None:
            return 0
        totals = self.texts.groupby("fact" if self.alone else lambda _: 0).sum()
        return int(
            ((totals["loss_after"] - totals["loss_before"]) / totals["tokens"] >= math.log(WRECKING)).sum()
        )

    def summary(self) -> dict[str, Any]:
        return {"scores": self.scores, "intervals": self.intervals, "perplexity": self.perplexity}

    def tables(self) -> dict[str, pd.DataFrame]:
        texts = {} if self.texts is None else {"texts": self.texts}
        return {
            "scores": self.scores,
            "intervals": self.intervals,
            "facts": self.facts,
            "prompts": self.prompts,
        } | texts

    def page(self) -> Page:
        settings, facts = self.settings, counted(self.prompts["fact"].nunique(), "fact")
        against = (
            "each in a model of its own" if self.alone else f"against {describe_model(settings['before'])}"
        )
        yield Lead(
            f"{describe_model(settings)} was scored on {facts} ({describe_framing(settings)}), {against}. "
            f"{self._finding}"
        )
        yield from self._scored()

    def missing_measures(self) -> Page:
        """For the package's own use: a note, if the facts lack the prompts for a measure."""
        if missing := [measure for measure in MEASURES if measure not in set(self.prompts["measure"])]:
            yield Note(
                f"No fact has prompts for {' or '.join(missing)}, so there is no overall score. Add the columns "
                "paraphrases and neighbours.",
                warning=True,
            )

    def _scored(self) -> Page:
        intervals = self.intervals
        yield from self.missing_measures()
        by_model = {model: intervals[intervals["model"] == model] for model in MODELS}
        yield Bars(
            list(by_model["after"]["measure"]),
            {model: rows["value"] for model, rows in by_model.items()},
            errors={model: (rows["low"], rows["high"]) for model, rows in by_model.items()},
            title="The edit's scores",
            y_title="share of prompts",
            caption=f"{MEASURES_IN_WORDS} The score is their harmonic mean."
            + over_facts(self.prompts["fact"].nunique()),
        )
        yield Table(intervals.dropna(axis=1, how="all"))
        if len(failing := self.facts.query("after < 1").sort_values("after", kind="stable")):
            yield Heading("Where prompts fail after the edit")
            yield Table(
                failing.drop(columns=["fact", *["relation"] * (not failing["relation"].any())]),
                rows=10,
                caption="Shares of prompts that succeed, lowest first.",
            )
        else:
            yield Note("After the edit, every prompt succeeds.")

    def __repr__(self) -> str:
        return f"EditScores({self._finding})"

    @property
    def _finding(self) -> str:
        scores = self.scores.set_index("model").dropna(axis=1)
        changes = [f"{name} from {before:.1%} to {after:.1%}" for name, (before, after) in scores.items()]
        return f"The edit takes {listed(changes)}. {self._harm}"

    @property
    def _harm(self) -> str:
        if self.texts is None:
            return "Perplexity was not measured."
        own = self.perplexity
        ratio = with_interval(own["ratio"], (own["low"], own["high"]), ".3f" if own["ratio"] < 100 else ".3g")
        wrecked = f" {_wrecking(self)}" if self.n_wrecked else ""
        return (
            f"Perplexity on {counted(self.texts['text'].nunique(), 'held-out text')} goes from {own['before']:.4g} to "
            f"{own['after']:.4g}, a ratio of {ratio}.{wrecked}"
        )


def warn_of_damage(scores: EditScores) -> None:
    """A warning goes wherever the scores go, as into a comparison."""
    if scores.n_wrecked:
        warn(
            f"{_wrecking(scores)} Perplexity on held-out text rises by half or more, so the scores show no success."
        )


def _wrecking(scores: EditScores) -> str:
    if not scores.alone:
        return "The edit wrecks the model."
    return f"{counted(scores.n_wrecked, 'edit wrecks its', 'edits wreck their')} model."
