"""What `score_edit` returns, and its page."""

from dataclasses import dataclass
from typing import Any

import pandas as pd

from relrecall.flow.phrases import over_facts
from relrecall.plurals import counted
from relrecall.results.intervals import clustered_mean, fact_clusters, paired_mean
from relrecall.results.phrases import describe_framing, describe_model, listed
from relrecall.results.result import Page, Result
from relrecall.views.blocks import Bars, Heading, Lead, Note, Table

EFFICACY, PARAPHRASE, NEIGHBOURHOOD = MEASURES = ("efficacy", "paraphrase", "neighbourhood")
MODELS = ("before", "after")


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class EditScores(Result):
    """How well an edit to the weights took, by the measures of Meng et al. (2022).

    Attributes:
        prompts: One row for each `fact` and each prompt of a `measure`. `margin_before` and `margin_after` are the
            rival's mean log-probability per token, less the object's.
    """

    prompts: pd.DataFrame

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

    def summary(self) -> dict[str, Any]:
        return {"scores": self.scores, "intervals": self.intervals}

    def tables(self) -> dict[str, pd.DataFrame]:
        return self.summary() | {"facts": self.facts, "prompts": self.prompts}

    def page(self) -> Page:
        settings, intervals = self.settings, self.intervals
        yield Lead(
            f"{describe_model(settings)} was scored on {counted(self.prompts['fact'].nunique(), 'edit')} "
            f"({describe_framing(settings)}), against {describe_model(settings['before'])}. {self._finding}"
        )
        if missing := [measure for measure in MEASURES if measure not in set(intervals["measure"])]:
            yield Note(
                f"No fact has prompts for {' or '.join(missing)}, so there is no overall score. Add the columns "
                "paraphrases and neighbours.",
                warning=True,
            )
        by_model = {model: intervals[intervals["model"] == model] for model in MODELS}
        yield Bars(
            list(by_model["after"]["measure"]),
            {model: rows["value"] for model, rows in by_model.items()},
            errors={model: (rows["low"], rows["high"]) for model, rows in by_model.items()},
            title="The edit's scores",
            y_title="share of prompts",
            caption="Efficacy and paraphrase count prompts on which the new object beats the true one. Neighbourhood "
            f"counts other subjects' prompts on which the true one wins.{over_facts(self.prompts['fact'].nunique())}",
        )
        yield Table(intervals.dropna(axis=1, how="all"))
        if len(failing := self.facts.query("after < 1").sort_values("after", kind="stable")):
            yield Heading("Where prompts fail after the edit")
            yield Table(
                failing.drop(columns="fact"), rows=10, caption="Shares of prompts that succeed, lowest first."
            )
        else:
            yield Note("After the edit, every prompt succeeds.")

    def __repr__(self) -> str:
        return f"EditScores({self._finding})"

    @property
    def _finding(self) -> str:
        scores = self.scores.set_index("model").dropna(axis=1)
        changes = [f"{name} from {before:.1%} to {after:.1%}" for name, (before, after) in scores.items()]
        return f"The edit takes {listed(changes)}."
