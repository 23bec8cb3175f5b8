"""What `rewrite_layers` returns, and its page."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from relrecall.comparing.edit_scores import EFFICACY, MEASURES, MEASURES_IN_WORDS, NEIGHBOURHOOD, EditScores
from relrecall.flow.phrases import over_facts
from relrecall.plurals import counted
from relrecall.results.phrases import describe_framing, describe_layers, describe_model, listed
from relrecall.results.result import Page, Result
from relrecall.tracing.studies.averages import AT_SUBJECT
from relrecall.tracing.studies.known_result import KnownFacts
from relrecall.views.blocks import Curves, Lead, Note, Table

FEWEST_EXPLAINED = 10  # traced facts


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class RewritingByLayer(Result):
    """Each fact's edit in each of some layers, each in a model of its own.

    Attributes:
        by_layer: Each layer's `EditScores`.
        trace: The facts' causal trace in the model as it was. The trial that `rewrite` makes has none.
        effects: By `fact` and `layer`, for the facts that were traced: the `indirect_effect` of the MLPs around that
            layer at the subject's last token, and the fact's `total_effect`.
    """

    by_layer: dict[int, EditScores]
    trace: KnownFacts | None = None
    effects: pd.DataFrame | None = None

    @property
    def scores(self) -> pd.DataFrame:
        """By `layer`: each measure after the edit, their `score`, and what the edits broke.

        `drift` is the mean size of the change in the neighbours' margins, `perplexity_ratio` is after to before, and
        `wrecked` counts the edits that raised perplexity by half or more.
        """
        rows = []
        for layer, scores in self.by_layer.items():
            neighbours = scores.prompts[scores.prompts["measure"] == NEIGHBOURHOOD]
            broken = {
                "drift": (neighbours["margin_after"] - neighbours["margin_before"]).abs().mean(),
                "perplexity_ratio": scores.perplexity["ratio"],
                "wrecked": scores.n_wrecked,
            }
            rows.append({"layer": layer} | scores.scores.set_index("model").loc["after"].to_dict() | broken)
        return pd.DataFrame(rows)

    @property
    def best_layer(self) -> int:
        """Of the layers that wreck fewest models, that with the highest score; among equals, with the least drift."""
        return int(_leaders(self.scores).index[0])

    @property
    def curves(self) -> pd.DataFrame:
        """By `layer` and `measure`: its `value` after the edit, with its 95% interval from `low` to `high`."""
        tables = {layer: each.intervals.query("model == 'after'") for layer, each in self.by_layer.items()}
        return (
            pd.concat(tables, names=["layer"])
            .reset_index("layer")
            .drop(columns="model")
            .reset_index(drop=True)
        )

    @property
    def facts(self) -> pd.DataFrame:
        """By `layer` and `fact`: the edit's `success`, and any `effects`.

        Success is the share that the new object gains of the probability that it lacked, on the fact's own prompt.
        """
        tables = {
            layer: each.prompts.query(f"measure == {EFFICACY!r}") for layer, each in self.by_layer.items()
        }
        own = pd.concat(tables, names=["layer"]).reset_index("layer").reset_index(drop=True)
        facts = own[["layer", "fact", "subject", "object", "rival"]].assign(
            success=(own["p_after"] - own["p_before"]) / (1 - own["p_before"])
        )
        return facts if self.effects is None else facts.merge(self.effects, "left", ["fact", "layer"])

    @property
    def explained(self) -> dict[str, float]:
        """The share of the variance in success that is explained by the "layer", by the "trace", and by "both".

        They are least-squares fits, over the facts that were traced. The trace is the indirect effect, as a share of
        the total one. With under ten such facts, or a single layer, it is empty.
        """
        traced = self.facts.dropna() if self.effects is not None else self.facts[:0]
        if (
            traced["fact"].nunique() < FEWEST_EXPLAINED
            or len(self.by_layer) < 2
            or not traced["success"].var()
        ):
            return {}
        layers = pd.get_dummies(traced["layer"], dtype=float).to_numpy()
        trace = (traced["indirect_effect"] / traced["total_effect"]).to_numpy()[:, None]
        success = traced["success"].to_numpy()
        designs = {"layer": [layers], "trace": [np.ones_like(trace), trace], "both": [layers, trace]}
        errors = {
            name: success - (design := np.hstack(parts)) @ np.linalg.lstsq(design, success, rcond=None)[0]
            for name, parts in designs.items()
        }
        return {name: float(1 - own.var() / success.var()) for name, own in errors.items()}

    def summary(self) -> dict[str, Any]:
        return {"scores": self.scores, "best_layer": self.best_layer, "explained": self.explained}

    def tables(self) -> dict[str, pd.DataFrame]:
        return {"scores": self.scores, "curves": self.curves, "facts": self.facts}

    def page(self) -> Page:
        settings, n_facts = self.settings, self.facts["fact"].nunique()
        yield Lead(
            f"In {describe_model(settings)}, {counted(n_facts, 'fact was', 'facts were each')} rewritten alone in "
            f"{describe_layers(self.by_layer)} ({describe_framing(settings)}). {self._finding} Choosing it flatters "
            "its scores, so report those of other facts."
        )
        if wrecking := [layer for layer, scores in self.by_layer.items() if scores.n_wrecked]:
            yield Note(
                f"Some edits in {describe_layers(wrecking)} wreck the model: its perplexity rises by half or more.",
                warning=True,
            )
        yield from next(iter(self.by_layer.values())).missing_measures()
        yield Curves(
            self.curves,
            x="layer",
            y="value",
            by="measure",
            title="The edits' scores, by the layer that was rewritten",
            y_title="share of prompts",
            x_ticks=list(self.by_layer),
            caption=MEASURES_IN_WORDS + over_facts(n_facts),
        )
        yield from self._traced()
        yield Table(
            self.scores.dropna(axis=1, how="all"),
            rows=len(self.by_layer),
            caption="The score is the measures' harmonic mean. Drift is how far a neighbour's preference between the "
            "two objects moves, in log-probability. The perplexity ratio is after to before, on held-out text, and an "
            "edit with a ratio of 1.5 or more counts as wrecked.",
        )

    def __repr__(self) -> str:
        return f"RewritingByLayer({self._finding})"

    def _traced(self) -> Page:
        if self.trace is None:
            return
        if not (n_traced := int(self.trace.facts["traced"].sum())):
            yield Note(
                f"There is no trace, as noise on the subject takes under {self.trace.threshold:g} from the "
                "probability of every true object. The model may not know these facts."
            )
            return
        cells = self.trace.maps[self.trace.maps["role"] == AT_SUBJECT]
        yield Curves(
            cells,
            x="layer",
            y="indirect_effect",
            title="The facts' causal trace, before any edit",
            y_title="indirect effect (probability)",
            caption="The probability that the true object regains under noise, when the MLPs of "
            f"{counted(int(cells['window'].iloc[0]), 'layer')} around each one are restored at the subject's last "
            f"token. It is of the {counted(n_traced, 'fact')} from which noise takes at least "
            f"{self.trace.threshold:g}.{over_facts(n_traced)}",
        )
        if explained := self.explained:
            yield Note(
                "An edit's success is the share that the new object gains of the probability that it lacked. Among the "
                f"traced facts, the layer explains {explained['layer']:.1%} of its variance. With each fact's own "
                f"trace at that layer, it is {explained['both']:.1%}."
            )

    @property
    def _finding(self) -> str:
        scores = self.scores
        leaders = _leaders(scores)
        best = leaders[[*MEASURES, "score"]].iloc[0].dropna()
        sizes = listed([f"{name} {value:.1%}" for name, value in best.items()])
        among = " among those that wreck fewest models" if scores["wrecked"].nunique() > 1 else ""
        if len(leaders) == 1:
            return f"Layer {best.name} does best{among}, with {sizes}."
        return (
            f"{describe_layers(leaders.index).capitalize()} tie for the best{among}. Of those, layer "
            f"{best.name} disturbs other text least, with {sizes}."
        )


def _leaders(scores: pd.DataFrame) -> pd.DataFrame:
    """The layers that tie for the best, by the measures that there are. The least disturbing is first."""
    scores = scores[scores["wrecked"] == scores["wrecked"].min()].set_index("layer")
    means = (1 / (1 / scores[list(MEASURES)]).mean(axis=1)).round(9)
    return scores[means == means.max()].sort_values(["drift", "perplexity_ratio"])
