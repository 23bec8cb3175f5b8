"""What `knockout` returns, and its page."""

from dataclasses import dataclass
from typing import Any

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from relrecall.flow.phrases import describe_question, over_facts
from relrecall.results.intervals import fact_clusters, mean_over_first_axis
from relrecall.results.phrases import describe_framing
from relrecall.results.result import Page, Result
from relrecall.views.blocks import Curves, Lead, Table


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Knockout(Result):
    """How the target's probability changes when the last token cannot attend to a group of tokens.

    Attributes:
        facts: One row per prompt, with its target's `p_clean`.
        changes: By group, [fact, layer]: `p_blocked / p_clean - 1`, for the window centred on that layer. It is
            NaN where a prompt has no token of the group, and where the window holds no layer with attention.
    """

    facts: pd.DataFrame
    changes: dict[str, Float[Tensor, "fact layer"]]

    @property
    def change(self) -> dict[str, Float[Tensor, " layer"]]:
        """By group, [layer]: the mean of `changes` over facts."""
        return {group: values.nanmean(0) for group, values in self.changes.items()}

    @property
    def layers(self) -> pd.DataFrame:
        """By `group` and `layer`: the mean `change`, with its 95% interval over facts from `low` to `high`."""
        values = torch.stack(list(self.changes.values()), dim=1)
        return mean_over_first_axis(
            values, "change", clusters=fact_clusters(self.facts), group=list(self.changes), layer=None
        )

    @property
    def strongest(self) -> pd.DataFrame:
        """Each group's row of `layers` with the lowest change."""
        layers = self.layers.dropna(subset="change")
        return layers.loc[layers.groupby("group", sort=False)["change"].idxmin()]

    def summary(self) -> dict[str, Any]:
        return {"change": self.change, "layers": self.layers}

    def tables(self) -> dict[str, pd.DataFrame]:
        return {"layers": self.layers, "facts": self.facts}

    def page(self) -> Page:
        yield Lead(
            f"{describe_question(self.facts, self.settings)} Blocking the last token's attention "
            f"costs most for {self._peaks}."
        )
        yield knockout_curves(self)
        yield Table(
            self.strongest, caption="Each group's most costly window. -1 would remove all of the probability."
        )

    def __repr__(self) -> str:
        return f"Knockout({len(self.facts)} prompt(s), window {self.settings['window']}: {self._peaks})"

    @property
    def _peaks(self) -> str:
        return ", ".join(
            f"{row.group} at layer {row.layer} ({row.change:+.0%})" for row in self.strongest.itertuples()
        )


def knockout_curves(result: Knockout) -> Curves:
    layers, window = result.layers, result.settings["window"]
    return Curves(
        layers.assign(**{name: 100 * layers[name] for name in ("change", "low", "high")}),
        x="layer",
        y="change",
        by="group",
        title=f"Attention knockout, window {window}, {describe_framing(result.settings)}",
        x_title="layer at the window's centre",
        y_title="change in the answer's probability (%)",
        caption=(
            f"In {window} layer(s) at a time, the last token may not attend to one group of tokens. A dip shows where "
            f"it needs them.{over_facts(len(result.facts))}"
        ),
    )
