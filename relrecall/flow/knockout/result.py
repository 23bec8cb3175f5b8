"""What `knockout` returns, and its page."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from relrecall.flow.phrases import describe_question, guesses, name_span, over_facts, what_is_followed
from relrecall.plurals import counted
from relrecall.results.intervals import OF_A_RELATIVE_CHANGE, fact_clusters, mean_over_first_axis
from relrecall.results.peaks import Peak, in_layers
from relrecall.results.phrases import describe_framing
from relrecall.results.result import Page, Result
from relrecall.views.blocks import Curves, Lead, Table

AVERAGES = ("probabilities", "ratios")
NOTABLE_COST = 0.1  # of the probability. A knockout that costs less is given no place.
GROUPS = {  # those whose names do not explain them
    "relation": "The relation is the question's words other than the subject and the last token.",
    "last": "Last is that token itself.",
}


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Knockout(Result):
    """How the target's probability changes when the last token cannot attend to a group of tokens.

    Attributes:
        facts: One row per prompt, with its target's `p_clean`, whether greedy decoding gives it (`on_top`), and any
            rival's `p_rival`.
        changes: By group, [fact, layer]: `p_blocked / p_clean - 1`, for the window centred on that layer. It is
            NaN where a prompt has no token of the group, and where the window holds no layer with attention.
        rival_changes: With a rival, the same for its probability.
        average: With "probabilities", a curve is the relative change in the facts' mean probability. With "ratios",
            it is the mean of `changes`.
    """

    facts: pd.DataFrame
    changes: dict[str, Float[Tensor, "fact layer"]]
    rival_changes: dict[str, Float[Tensor, "fact layer"]] = field(default_factory=dict)
    average: str = AVERAGES[0]

    @property
    def weights(self) -> np.ndarray | None:
        """Each fact's weight in a mean of `changes`, or None if they count alike."""
        return self._weights("p_clean")

    @property
    def change(self) -> dict[str, Float[Tensor, " layer"]]:
        """By group, [layer]: the change over all the facts, as `average` says."""
        return {
            group: torch.tensor(own["change"].to_numpy(), dtype=torch.float32)
            for group, own in self.layers.groupby("group", sort=False)
        }

    @property
    def layers(self) -> pd.DataFrame:
        """By `group` and `layer`: that `change`, with its 95% interval over subjects from `low` to `high`."""
        return self._means(self.changes, "p_clean")

    @property
    def rival_layers(self) -> pd.DataFrame | None:
        """The same for the rival, if there is one."""
        return self._means(self.rival_changes, "p_rival") if self.rival_changes else None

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
            f"{describe_question(self.facts, self.settings)}{describe_known(self)} The last token's attention to each "
            f"group of tokens was blocked in turn. {describe_costs(self, self.changes)}"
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
        return f"Knockout({size}.{describe_known(self)} {describe_costs(self, self.changes)})"

    def _weights(self, probability: str) -> np.ndarray | None:
        """The mean of the ratios, weighted by their denominators, is the ratio of the means."""
        return (
            self.facts[probability].to_numpy()
            if self.average == "probabilities" and len(self.facts) > 1
            else None
        )

    def _means(self, changes: dict[str, Tensor], probability: str) -> pd.DataFrame:
        values, weights = torch.stack(list(changes.values()), dim=1), self._weights(probability)
        table = mean_over_first_axis(
            values,
            "change",
            weights,
            clusters=fact_clusters(self.facts),
            bounds=OF_A_RELATIVE_CHANGE,
            group=list(changes),
            layer=None,
        )
        return table.assign(count=(~values.isnan()).sum(0).flatten().numpy())


def costs(result: Knockout) -> dict[str, Peak]:
    """For each group that has any tokens, the window whose blocking takes away most."""
    clusters = fact_clusters(result.facts)
    return {
        group: Peak.over(-changes, clusters, result.weights)
        for group, changes in result.changes.items()
        if not changes.isnan().all()
    }


def is_notable(cost: Peak) -> bool:
    return cost.is_clear and cost.value >= NOTABLE_COST


def describe_known(result: Knockout) -> str:
    """A sentence, with a space before it, on how many of the answers the model gives."""
    on_top = result.facts.loc[~guesses(result.facts), "on_top"].dropna()
    if len(on_top) == 1:
        return "" if on_top.all() else " Greedy decoding does not give the answer."
    return f" Greedy decoding gives {on_top.sum():,} of the {len(on_top):,} answers." if len(on_top) else ""


def describe_costs(result: Knockout, groups: Iterable[str]) -> str:
    peaks, sentences = costs(result), []
    at = "in" if result.settings["window"] == 1 else "around"
    whole = "the probability" if result.weights is None else "the mean probability"
    for group in groups:
        blocking = f"Blocking {name_span(group)}"
        if (peak := peaks.get(group)) is None:
            sentences.append(f"No token before the last belongs to {name_span(group)}.")
        elif is_notable(peak):
            size = f"{peak.written('.0%')} of {whole}"
            sentences.append(f"{blocking} costs most {in_layers(peak, size, at)}.")
        elif peak.is_clear:
            sentences.append(f"{blocking} costs at most {peak.written('.1%')} of {whole}.")
        elif len(result.facts) == 1:
            sentences.append(f"{blocking} costs nothing in any window.")
        else:
            sentences.append(f"{blocking} has no clear peak: its largest cost is {peak.written('.0%')}.")
    return " ".join(sentences)


def knockout_curves(result: Knockout, of: str = "") -> Curves:
    layers = result.rival_layers if of == "rival" else result.layers
    assert layers is not None
    window = result.settings["window"]
    means = "means of each fact's own change" if result.weights is None else "changes in the mean probability"
    groups = "".join(f" {GROUPS[group]}" for group in result.changes if group in GROUPS)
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
            f"shows where it needs them.{groups}{over_facts(len(result.facts), means)}"
        ),
    )
