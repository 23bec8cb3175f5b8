"""What `repair` returns, and its page."""

from dataclasses import dataclass
from typing import Any

import pandas as pd

from relrecall.results.hybrids import head_map
from relrecall.results.phrases import counted, describe_model, share_of
from relrecall.results.result import Page, Result
from relrecall.views.blocks import Curves, Heading, HeatMaps, Lead, Table


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Repair(Result):
    """What each patched state does for a paraphrase.

    Attributes:
        layers: By kind of state and layer: the mean `gain` in the target's probability, its 95% interval
            from `low` to `high`, and the share of pairs in which the target is `restored` as the top answer.
        heads: The same for each head's `z`.
        pairs: Each pair, with the target's probability on both prompts, and the `first_layer` whose residual
            brings the answer back.
    """

    layers: pd.DataFrame
    heads: pd.DataFrame
    pairs: pd.DataFrame

    def summary(self) -> dict[str, Any]:
        return {"layers": self.layers, "heads": self.heads}

    def page(self) -> Page:
        layers = self.pairs["first_layer"].dropna()
        back = f", from layer {layers.median():g} in the median" if len(layers) else ""
        yield Lead(
            f"In {counted(len(self.pairs), 'pair')} of prompts, "
            f"{describe_model(self.settings)} gives the answer a mean "
            f"probability of {self.pairs['p_base'].mean():.3f} after the base prompt, "
            f"and {self.pairs['p_paraphrase'].mean():.3f} "
            "after its paraphrase. Copying the first's last residual into the second brings the answer back for "
            f"{share_of(len(layers), len(self.pairs))}{back}."
        )
        title = "Patching the base prompt's last-token state into the paraphrase"
        yield Curves(
            self.layers,
            x="layer",
            y="gain",
            by="kind",
            title=title,
            y_title="gain in p(target), 95% interval",
            caption="Where a curve rises, that state holds what the paraphrase lacks.",
        )
        heads = head_map(self.heads, "gain")
        yield HeatMaps(
            [heads],
            title="Patching one head at a time",
            x_title="layer",
            y_title="head",
            unit="gain in p(target)",
            caption="The bluer a head, the more its output alone repairs the paraphrase.",
        )
        yield Heading("The first layer whose residual brings the answer back")
        yield Table(self.pairs, rows=10)

    def __repr__(self) -> str:
        best, layers = self.heads.loc[self.heads["gain"].idxmax()], self.pairs["first_layer"].dropna()
        back = (
            f"the answer is back from layer {layers.median():g} (median)"
            if len(layers)
            else "no answer comes back"
        )
        head = f"{int(best['layer'])}.{int(best['head'])}"
        return f"Repair({len(self.pairs)} pairs: {back}; best head {head} adds {best['gain']:.3f})"
