"""The results of applying a probe: predictions for many sentences, and the explanation of one."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float
from torch import Tensor

from relrecall.datasets.examples import Example
from relrecall.runs.results import Result


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Explanation(Result):
    """Why a probe chose `prediction`. `head_scores` and `token_scores` each sum to `contrast`."""

    example: Example
    prediction: str
    probabilities: dict[str, float]
    relation_names: dict[str, str]
    contrast: float
    tokens: tuple[str, ...]
    roles: tuple[str, ...]  # scaffold, text, subject or object; the last token is the recall position
    head_scores: Float[Tensor, "layer head"]
    token_scores: Float[Tensor, "layer token"]
    pattern: Float[Tensor, "layer head token"]
    gxa: Float[Tensor, "layer token"] | None

    @property
    def attention(self) -> Float[Tensor, "layer token"]:
        """Attention from the recall position, averaged over heads."""
        return self.pattern.mean(1)

    def top_heads(self, count: int = 10) -> pd.DataFrame:
        """The heads with the largest absolute HeadScore, and the tokens they attend to most."""
        rows = []
        for place in self.head_scores.flatten().abs().argsort(descending=True)[:count].tolist():
            layer, head = divmod(place, self.head_scores.shape[1])
            weights = self.pattern[layer, head]
            best = (weights[1:].argsort(descending=True)[:3] + 1).tolist()
            attended = ", ".join(f"{self._word(token)!r} {weights[token]:.0%}" for token in best)
            rows.append((layer, head, float(self.head_scores[layer, head]), attended, float(weights[0])))
        return pd.DataFrame(rows, columns=["layer", "head", "head_score", "attends_to", "on_first_token"])

    def top_tokens(self) -> pd.DataFrame:
        """Each layer's highest-scoring token under each method."""
        table = pd.DataFrame({"layer": range(len(self.token_scores))})
        for name, scores in self._methods().items():
            table[f"{name}_token"] = [self._word(token) for token in scores.argmax(1).tolist()]
            table[name] = scores.amax(1).numpy()
        return table

    def summary(self) -> dict[str, Any]:
        names = ("prediction", "probabilities", "contrast", "tokens", "head_scores", "token_scores")
        return {name: getattr(self, name) for name in names}

    def tables(self) -> dict[str, pd.DataFrame]:
        layers, places = np.indices(self.token_scores.shape).reshape(2, -1)
        tokens = pd.DataFrame({"layer": layers, "position": places})
        tokens = tokens.assign(token=[self.tokens[p] for p in places], role=[self.roles[p] for p in places])
        return {
            "token_scores": tokens.assign(**{k: v.flatten().numpy() for k, v in self._methods().items()}),
            "head_scores": self.top_heads(self.head_scores.numel()),
            "top_tokens": self.top_tokens(),
        }

    def __repr__(self) -> str:
        name = named(self.prediction, self.relation_names)
        chance = self.probabilities[self.prediction]
        return (
            f"Explanation({self.example.text[:70]!r}: {name}, p = {chance:.2f}; for it: {self._evidence()})"
        )

    def _methods(self) -> dict[str, Tensor]:
        methods = {"token_score": self.token_scores, "gxa": self.gxa, "attention": self.attention}
        return {name: scores for name, scores in methods.items() if scores is not None}

    def _evidence(self) -> str:
        totals = self.token_scores.sum(0)
        best = totals.argsort(descending=True)[:4].tolist()
        return ", ".join(f"{self._word(token)!r} {totals[token]:+.2f}" for token in best)

    def _word(self, token: int) -> str:
        """A token's text; the letter itself for a token that holds only a part of one."""
        return self.tokens[token] or "".join(self.tokens[:token])[-1:]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Predictions(Result):
    """One row per sentence. `prediction` is missing where the probe abstained."""

    predictions: pd.DataFrame
    probabilities: pd.DataFrame
    explanations: tuple[Explanation, ...] = ()

    @property
    def accuracy(self) -> float:
        """Over the sentences that came with a relation; NaN if none did.

        Where the probe was not fitted on that relation, the right answer is to abstain.
        """
        labelled = self.predictions[self.predictions["relation"] != ""]
        declined = labelled["prediction"].isna() & ~labelled["relation"].isin(self.probabilities.columns)
        return float(((labelled["relation"] == labelled["prediction"]) | declined).mean())

    def summary(self) -> dict[str, Any]:
        return {"accuracy": self.accuracy, "predictions": self.predictions}

    def tables(self) -> dict[str, pd.DataFrame]:
        tables = super().tables()
        each = [why.tables() for why in self.explanations]
        for name in ("token_scores", "head_scores") if each else ():
            joined = pd.concat([own[name] for own in each], keys=range(len(each)), names=["sentence"])
            tables[name] = joined.reset_index(level=0).reset_index(drop=True)
        return tables

    def __repr__(self) -> str:
        accuracy = "" if np.isnan(self.accuracy) else f", accuracy {self.accuracy:.1%}"
        abstained = self.predictions["prediction"].isna().sum()
        return f"Predictions({len(self.predictions)} sentences, {abstained} abstentions{accuracy})"


def named(relation: str, names: dict[str, str]) -> str:
    return f"{names[relation]} ({relation})" if relation in names else relation
