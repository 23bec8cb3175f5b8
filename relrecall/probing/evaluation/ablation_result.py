"""What `ablate_heads` returns, and its page."""

from dataclasses import dataclass
from typing import Any

import pandas as pd

from relrecall.plurals import counted
from relrecall.results.intervals import if_defined, titled_with_interval, with_interval
from relrecall.results.phrases import describe_model
from relrecall.results.result import Page, Result
from relrecall.views.blocks import Curves, Lead, Table


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Ablation(Result):
    """How far the object's log-probability falls, the `drop` in nats, when heads are mean-ablated.

    Attributes:
        curves: The mean `drop`, with a 95% interval over facts from `low` to `high`, for each number of `heads`
            and each set `ablated`: "top" (the first of the ranked or given heads); "random"; "matched" (the
            random heads, each changed by as much as a top head was); "top - random" and "top - matched".
        by_relation: The same for each relation.
        examples: The same for each example, with the object's `log_probability` before any ablation.
        heads: Each relation's heads in order, with their mean `head_score`, which is NaN without a probe. An
            example is tested on the order that the relation's other facts give, which may differ a little.
    """

    curves: pd.DataFrame
    by_relation: pd.DataFrame
    examples: pd.DataFrame
    heads: pd.DataFrame

    def summary(self) -> dict[str, Any]:
        return {"curves": self.curves}

    def page(self) -> Page:
        which = (
            "the heads that were given" if self.settings.get("heads") else "the heads that a probe reads most"
        )
        most = self.curves[self.curves["heads"] == self.curves["heads"].max()].set_index("ablated")
        controls = "".join(
            f" With {name} ones it falls by {most.loc[name, 'drop']:.2f}: a difference of "
            f"{with_interval(gap.drop, (gap.low, gap.high), '.2f')}."
            for name in ("random", "matched")
            for gap in most[most.index == f"top - {name}"].itertuples()
        )
        matched = (
            "; matched ones are those, changed by as much as the top heads were"
            if "matched" in most.index
            else ""
        )
        yield Lead(
            f"In {counted(self.settings['examples'], 'sentence')} given to {describe_model(self.settings)}, "
            f"{which} were "
            f"replaced by their means at the recall position. With {most['heads'].iloc[0]} of them, the object's "
            f"log-probability falls by {most.loc['top', 'drop']:.2f}.{controls}"
        )
        yield Curves(
            self.curves,
            x="heads",
            y="drop",
            by="ablated",
            title="Does the model use these heads?",
            x_title="heads ablated",
            y_title=titled_with_interval("fall in log p(object)", self.curves),
            x_ticks=self.settings["counts"],
            log_x=True,
            caption=f"Random heads come from the same layers{matched}. "
            "The model uses the top heads more where a difference lies above zero.",
        )
        yield Table(self.curves, rows=64)

    def __repr__(self) -> str:
        most = self.curves[self.curves["heads"] == self.curves["heads"].max()].set_index("ablated")
        top, random, gap = most.loc["top"], most.loc["random"], most.loc["top - random"]
        return (
            f"Ablation({top['heads']:.0f} heads: log-probability falls {top['drop']:.3f} for the top ones, "
            f"{random['drop']:.3f} for random ones; difference {if_defined(gap['low'], '.3f')} to "
            f"{if_defined(gap['high'], '.3f')})"
        )
