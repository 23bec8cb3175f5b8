"""What `probe_against_model` returns, and its page."""

from dataclasses import dataclass
from typing import Any

import pandas as pd
from jaxtyping import Float
from torch import Tensor

from relrecall.plurals import counted
from relrecall.results.hybrids import existing_heads
from relrecall.results.intervals import mean_over_first_axis, with_interval
from relrecall.results.phrases import describe_model
from relrecall.results.result import Page, Result
from relrecall.tracing.phrases import shared_noise_notes
from relrecall.views.blocks import Bars, HeatMaps, Lead, Map, Table

TITLES = {"head_score": "HeadScore", "direct_effect": "direct effect", "restoration": "restoration effect"}
PAIRINGS = ("same head and prompt", "heads shuffled within layers", "prompts shuffled")


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class HeadComparison(Result):
    """Three measures of each head, on the same prompts.

    Attributes:
        correlations: For each two measures, `first` and `second`, by their signed `values` or their sizes: the mean
            over prompts of the `spearman` correlation over heads, with its 95% interval. A `pairing` other than
            the true one is a control, and `lead` is the true one less it, from `lead_low` to `lead_high`.
        scores: By measure, [example, layer, head]: "head_score" for the true relation, in the probe's logits;
            "direct_effect" on what is read of the object, in the model's; and "restoration", the gain in the
            object's log-probability when the head is restored under noise on the subject.
    """

    correlations: pd.DataFrame
    scores: dict[str, Float[Tensor, "example layer head"]]

    @property
    def heads(self) -> pd.DataFrame:
        """By `layer` and `head`: each measure's mean over the prompts."""
        means = {
            name: mean_over_first_axis(values, name, layer=None, head=None)
            for name, values in self.scores.items()
        }
        columns = [table.set_index(["layer", "head"])[name] for name, table in means.items()]
        return existing_heads(pd.concat(columns, axis=1).reset_index(), self.settings)

    def summary(self) -> dict[str, Any]:
        return {"correlations": self.correlations}

    def tables(self) -> dict[str, pd.DataFrame]:
        return super().tables() | {"heads": self.heads}

    def page(self) -> Page:
        prompts = counted(len(self.scores["head_score"]), "prompt")
        yield Lead(
            f"On {prompts} to {describe_model(self.settings)}, each head was measured in three ways. {self._finding}"
        )
        yield from shared_noise_notes(self.settings)
        for values, rows in self.correlations.groupby("values", sort=False):
            groups = dict(iter(rows.groupby("pairing", sort=False)))
            pairs = groups[PAIRINGS[0]]
            yield Bars(
                [f"{TITLES[row.first]} and {TITLES[row.second]}" for row in pairs.itertuples()],
                {name: group["spearman"] for name, group in groups.items()},
                errors={name: (group["low"], group["high"]) for name, group in groups.items()},
                title=f"Do the measures rank heads alike? By {values}",
                y_title="Spearman correlation over heads",
                caption=(
                    "Two measures agree on which heads matter where the first bar stands above both controls: "
                    "one keeps only each head's layer, the other its usual size. Bars are 95% intervals."
                ),
            )
        means = {name: values.mean(0) for name, values in self.scores.items()}
        yield HeatMaps(
            [Map(values.T / values.abs().max(), TITLES[name]) for name, values in means.items()],
            title="Each head's mean, in the three measures",
            x_title="layer",
            y_title="head",
            unit="relative to the panel's largest",
            caption="Blue heads speak for the true relation or object, red ones against. The panels' units differ.",
        )
        yield Table(
            self.heads.sort_values("head_score", ascending=False), rows=8, caption="The probe's top heads."
        )

    def __repr__(self) -> str:
        return f"HeadComparison({len(self.scores['head_score'])} prompts. {self._finding})"

    @property
    def _finding(self) -> str:
        rows = self.correlations.query("values == 'signed value' and first == 'head_score'").set_index(
            ["second", "pairing"]
        )
        parts = []
        for name in ("direct_effect", "restoration"):
            true, control = rows.loc[name, PAIRINGS[0]], rows.loc[name, PAIRINGS[1]]
            correlation = with_interval(true["spearman"], (true["low"], true["high"]), ".2f")
            parts.append(
                f"{correlation} with the {TITLES[name]}, against {control['spearman']:.2f} for shuffled heads"
            )
        return f"Over heads, HeadScore has a rank correlation of {'; and '.join(parts)}."
