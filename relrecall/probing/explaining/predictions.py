"""A probe's answers for many sentences."""

import math
from dataclasses import dataclass
from typing import Any

import pandas as pd

from relrecall.probing.explaining.explanation import Explanation, named, token_view
from relrecall.results.result import Page, Result
from relrecall.views.blocks import Bars, Heading, Headline, Table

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
    """

    predictions: pd.DataFrame
    probabilities: pd.DataFrame
    explanations: tuple[Explanation, ...] = ()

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
        figures: dict[str, object] = {"sentences": len(self.predictions)}
        if not math.isnan(self.accuracy):
            figures["accuracy"] = f"{self.accuracy:.1%}"
        yield Headline(figures | {ABSTENTION: self._abstentions})
        yield Table(self.predictions.drop(columns="order"))
        counts = self.predictions["prediction"].fillna(ABSTENTION).value_counts()
        yield Bars(list(counts.index), {"": counts}, title="Predicted relations", y_title="sentences")
        for why in self.explanations[:SHOWN_EXPLANATIONS]:
            yield Heading(f"{named(why.prediction, why.relation_names)}: {why.example.text}")
            yield token_view(why)

    def __repr__(self) -> str:
        accuracy = "" if math.isnan(self.accuracy) else f", accuracy {self.accuracy:.1%}"
        return f"Predictions({len(self.predictions)} sentences, {self._abstentions} abstentions{accuracy})"

    @property
    def _abstentions(self) -> int:
        return int(self.predictions["prediction"].isna().sum())
