"""What `knockout` returns, and its page."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from relrecall.flow.phrases import describe_question, name_span, over_facts, what_is_followed
from relrecall.plurals import counted
from relrecall.results.intervals import fact_clusters, mean_over_first_axis
from relrecall.results.peaks import Peak, in_layers
from relrecall.results.phrases import describe_framing
from relrecall.results.result import Page, Result
from relrecall.views.blocks import Curves, Lead, Table

NOTABLE_COST = 0.1  # of the probability. A knockout that costs less is given no place.


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Knockout(Result):
    """How the target's probability changes when the last token cannot attend to a group of tokens.

    Attributes:
        facts: One row per prompt, with its target's `p_clean`, and any rival's `p_rival`.
        changes: By group, [fact, layer]: `p_blocked / p_clean - 1`, for the window centred on that layer. It is
            NaN where a prompt has no token of the group, and where the window holds no layer with attention.
        rival_changes: With a rival, the same for its probability.
    """

    facts: pd.DataFrame
    changes: dict[str, Float[Tensor, "fact layer"]]
    rival_changes: dict[str, Float[Tensor, "fact layer"]] = field(default_factory=dict)

    @property
    def change(self) -> dict[str, Float[Tensor, " layer"]]:
        """By group, [layer]: the mean of `changes` over facts."""
        return {group: values.nanmean(0) for group, values in self.changes.items()}

    @property
    def layers(self) -> pd.DataFrame:
        """By `group` and `layer`: the mean `change`, with its 95% interval over facts from `low` to `high`."""
        return self._means(self.changes)

    @property
    def rival_layers(self) -> pd.DataFrame | None:
        """The same for the rival, if there is one."""
        return self._means(self.rival_changes) if self.rival_changes else None

    @property
    def strongest(self) -> pd.DataFrame:
        """Each group's row of `layers` with the lowest change."""
        layers = self.layers.dropna(subset="change")
        return layers.loc[layers.groupby("group", sort=False)["change"].idxmin()]

    def summary(self) -> dict[str, Any]:
        return {"change": self.change, "layers": self.layers}

    def tables(self) -> dict[str, pd.DataFrame]:
        of_rival = {} if (layers := self.rival_layers) is None else {"rival_layers": layers}
        return {"layers": self.layers, "facts": self.facts} | of_rival

    def page(self) -> Page:
        yield Lead(
            f"{describe_question(self.facts, self.settings)} The last token's attention to each group of tokens was "
            f"blocked in turn. {describe_costs(self, self.changes)}"
        )
        yield knockout_curves(self)
        if self.rival_changes:
            yield knockout_curves(self, "rival")
        yield Table(
            self.strongest.dropna(axis=1, how="all"),
            caption="Each group's most costly window. -1 would remove all of the probability.",
        )

    def __repr__(self) -> str:
        size = f"{counted(len(self.facts), 'prompt')}, window {self.settings['window']}"
        return f"Knockout({size}. {describe_costs(self, self.changes)})"

    def _means(self, changes: dict[str, Tensor]) -> pd.DataFrame:
        values = torch.stack(list(changes.values()), dim=1)
        return mean_over_first_axis(
            values, "change", clusters=fact_clusters(self.facts), group=list(changes), layer=None
        )


def costs(result: Knockout) -> dict[str, Peak]:
    """For each group that has any tokens, the window whose blocking takes away most."""
    clusters = fact_clusters(result.facts)
    return {
        group: Peak.over(-changes, clusters)
        for group, changes in result.changes.items()
        if not changes.isnan().all()
    }


def is_notable(cost: Peak) -> bool:
    return cost.is_clear and cost.value >= NOTABLE_COST


def describe_costs(result: Knockout, groups: Iterable[str]) -> str:
    peaks, sentences = costs(result), []
    at = "in" if result.settings["window"] == 1 else "around"
    for group in groups:
        blocking = f"Blocking {name_span(group)}"
        if (peak := peaks.get(group)) is None:
            sentences.append(f"No token before the last belongs to {name_span(group)}.")
        elif is_notable(peak):
            size = f"{peak.written('.0%')} of the probability"
            sentences.append(f"{blocking} costs most {in_layers(peak, size, at)}.")
        elif peak.is_clear:
            sentences.append(f"{blocking} costs at most {peak.written('.1%')} of the probability.")
        elif len(result.facts) == 1:
            sentences.append(f"{blocking} costs nothing in any window.")
        else:
            sentences.append(f"{blocking} has no clear peak: its largest mean cost is {peak.written('.0%')}.")
    return " ".join(sentences)


def knockout_curves(result: Knockout, of: str = "") -> Curves:
    layers = result.rival_layers if of == "rival" else result.layers
    assert layers is not None
    window = result.settings["window"]
    return Curves(
        layers.assign(**{name: 100 * layers[name] for name in ("change", "low", "high")}),
        x="layer",
        y="change",
        by="group",
        title=f"Attention knockout, window {window}, {describe_framing(result.settings)}",
        x_title="layer at the window's centre",
        y_title=f"change in the {of or what_is_followed(result.facts)}'s probability (%)",
        caption=(
            f"In {counted(window, 'layer')} at a time, the last token may not attend to one group of tokens. A dip "
            f"shows where it needs them.{over_facts(len(result.facts))}"
        ),
    )
