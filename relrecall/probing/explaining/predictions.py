"""A probe's answers for many sentences."""

import math
from dataclasses import dataclass
from typing import Any

import pandas as pd

from relrecall.datasets.relation_names import name_of
from relrecall.plurals import counted
from relrecall.probing.explaining.explanation import Explanation, on_blanks, token_view
from relrecall.results.phrases import describe_model, share_of
from relrecall.results.result import Page, Result
from relrecall.views.blocks import Bars, Heading, Lead, Table

SHOWN_EXPLANATIONS = 10
ABSTENTION = "none of these"


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Predictions(Result):
    """What `Probe.predict` returns.

    Attributes:
        predictions: One row per sentence, with its `prediction` and that one's `probability`. The prediction
            is missing where the probe abstained.
        probabilities: [sentence, relation]: every probability.
        explanations: One for each sentence, if they were asked for.
        relation_names: A readable name for each relation that has one.
    """

    predictions: pd.DataFrame
    probabilities: pd.DataFrame
    explanations: tuple[Explanation, ...]
    relation_names: dict[str, str]

    @property
    def accuracy(self) -> float:
        """Over the sentences that came with a relation; NaN if none did.

        Where the probe was not fitted on that relation, the right answer is to abstain.
        """
        labelled = self.predictions[self.predictions["relation"] != ""]
        rightly_declined = labelled["prediction"].isna() & ~labelled["relation"].isin(
            self.probabilities.columns
        )
        return float(((labelled["relation"] == labelled["prediction"]) | rightly_declined).mean())

    def summary(self) -> dict[str, Any]:
        return {"accuracy": self.accuracy, "predictions": self.predictions}

    def tables(self) -> dict[str, pd.DataFrame]:
        tables = super().tables()
        if by_sentence := [why.tables() for why in self.explanations]:
            for name in ("token_scores", "head_scores"):
                parts = {number: sentence[name] for number, sentence in enumerate(by_sentence)}
                tables[name] = (
                    pd.concat(parts, names=["sentence"]).reset_index(level=0).reset_index(drop=True)
                )
        return tables

    def page(self) -> Page:
        n_labelled = int((self.predictions["relation"] != "").sum())
        right = (
            f" Of those with a label, it got {share_of(round(self.accuracy * n_labelled), n_labelled)} right."
            if n_labelled
            else ""
        )
        yield Lead(
            f"A probe on {describe_model(self.settings)} was asked the relation of "
            f"{counted(len(self.predictions), 'sentence')}, "
            f"and answered {ABSTENTION!r} for {self._abstentions:,}.{right}"
        )
        yield Table(self.predictions.drop(columns="order"))
        counts = self.predictions["prediction"].fillna(ABSTENTION).value_counts()
        yield Bars(
            [name_of(relation, self.relation_names) for relation in counts.index],
            {"": counts},
            title="Predicted relations",
            y_title="sentences",
            caption="How many sentences got each answer, rightly or not.",
        )
        if self.explanations:
            yield from on_blanks(self.explanations[0])
        for why in self.explanations[:SHOWN_EXPLANATIONS]:
            yield Heading(f"{name_of(why.prediction, why.relation_names)}: {why.example.text}")
            yield token_view(why)

    def __repr__(self) -> str:
        accuracy = "" if math.isnan(self.accuracy) else f", accuracy {self.accuracy:.1%}"
        sentences = counted(len(self.predictions), "sentence")
        return f"Predictions({sentences}, {counted(self._abstentions, 'abstention')}{accuracy})"

    @property
    def _abstentions(self) -> int:
        return int(self.predictions["prediction"].isna().sum())
