"""What `score_relations` returns, and its page."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float
from torch import Tensor

from relrecall.probing.evaluation.episodic import Episodic
from relrecall.probing.evaluation.uncertainty import linearised
from relrecall.results.hybrids import existing_heads
from relrecall.results.intervals import with_interval
from relrecall.results.result import Page
from relrecall.views.blocks import HeatMaps, Map, Note, Table

SHOWN_MAPS = 32
MEASURES = ("precision", "recall", "f1")
MACRO = "macro average"


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class RelationScores(Episodic):
    """Scores for each relation, pooled over episodes.

    Attributes:
        relations: One row per relation: `precision`, `recall` and `f1`, from 0 to 1; its number of `queries`;
            and `k95`, the mean number of heads that hold 95% of a query's absolute HeadScore.
        confusion: Counts of queries. Rows are true relations, and columns predicted ones.
        head_scores: [relation, layer, head]: the mean HeadScore of rightly answered queries, in logits. It is
            NaN for a relation that has none, and for the feature "mlp".
    """

    relations: pd.DataFrame
    confusion: pd.DataFrame
    head_scores: Float[Tensor, "relation layer head"]

    @property
    def macro(self) -> dict[str, float]:
        """The means over relations of `precision`, `recall` and `f1`."""
        return {name: float(self.relations[name].mean()) for name in MEASURES}

    @property
    def intervals(self) -> pd.DataFrame:
        """Each `relation`'s three measures, and those of the macro average, with 95% intervals."""
        rows, linear = [], defaultdict(list)
        for relation in self.relations.loc[self.relations["queries"] > 0, "relation"]:
            for measure, (hits, totals) in self._ratios(relation).items():
                value, values = linearised(hits, totals) if totals.any() else (0.0, totals)
                rows.append((relation, measure, value, *self._draws.share_interval(hits, totals)))
                linear[measure].append(values)
        for measure, mean in self.macro.items():
            rows.append((MACRO, measure, mean, *self._draws.share_interval(np.mean(linear[measure], axis=0))))
        return pd.DataFrame(rows, columns=["relation", "measure", "value", "low", "high"])

    def summary(self) -> dict[str, Any]:
        return super().summary() | {
            "macro": self.macro,
            "relations": self.relations,
            "intervals": self.intervals,
        }

    def tables(self) -> dict[str, pd.DataFrame]:
        relations, layers, heads = np.indices(self.head_scores.shape).reshape(3, -1)
        cells = {
            "relation": self.relations["relation"].to_numpy()[relations],
            "layer": layers,
            "head": heads,
            "head_score": self.head_scores.flatten().numpy(),
        }
        derived = {
            "head_scores": existing_heads(pd.DataFrame(cells), self.settings),
            "intervals": self.intervals,
        }
        return {"relations": self.relations} | super().tables() | derived

    def page(self) -> Page:
        intervals = self.intervals
        intervals["text"] = [
            with_interval(row.value, (row.low, row.high), ".1%") for row in intervals.itertuples()
        ]
        macro, of_relations = intervals.iloc[-len(MEASURES) :], intervals.iloc[: -len(MEASURES)]
        texts = of_relations.pivot(index="relation", columns="measure", values="text")
        ranked = self.relations.sort_values("f1", ascending=False)
        (best, *_, worst) = ranked.dropna(subset="f1").itertuples()
        finding = f"F1 runs from {best.f1:.0%} for {best.name!r} to {worst.f1:.0%} for {worst.name!r}."
        yield from self._opening(finding, {f"macro {row.measure}": row.text for row in macro.itertuples()})
        with_texts = (
            ranked.drop(columns=list(MEASURES))
            .join(texts, on="relation")[ranked.columns]
            .drop(columns="name")
        )
        yield Table(with_texts, rows=64, caption="Brackets hold 95% intervals.")
        names = list(self.relations["name"])
        percentages = 100 * self.confusion.div(self.confusion.sum(axis=1), axis=0)
        yield HeatMaps(
            [Map(percentages, rows=names, columns=names)],
            title="Confusion",
            x_title="predicted",
            y_title="true",
            unit="% of the true relation",
            signed=False,
            digits=".0f",
            limit=100,
            caption="Each row shows what the sentences of one relation were taken for. The diagonal is right.",
        )
        scaled = self.head_scores / self.head_scores.abs().amax((1, 2), keepdim=True)
        cut = f" These are the first {SHOWN_MAPS} relations." if len(names) > SHOWN_MAPS else ""
        if not scaled.isnan().all():
            yield HeatMaps(
                [Map(scores.T, name) for name, scores in zip(names, scaled, strict=True)][:SHOWN_MAPS],
                title="Mean HeadScore of correct answers",
                x_title="layer",
                y_title="head",
                unit="relative to the relation's largest",
                per_row=4,
                caption=f"Blue heads speak for the relation, red ones against it.{cut}",
            )
        else:
            yield Note("There are no HeadScores: the feature has no heads, or no answer was right.")
        yield from self._error_blocks("The most confident errors", self.errors())

    def __repr__(self) -> str:
        return f"RelationScores({self._accuracy_in_words}, macro F1 {self.macro['f1']:.1%})"

    def _ratios(self, relation: str) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        """Each measure as a ratio of two sums over queries."""
        true, predicted = (
            (self.queries[name] == relation).to_numpy(float) for name in ("relation", "prediction")
        )
        hits = true * predicted
        return {"precision": (hits, predicted), "recall": (hits, true), "f1": (hits, (true + predicted) / 2)}
