"""What `trace_facts` returns, and its page."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import pandas as pd
from torch import Tensor

from relrecall.results.hybrids import head_map
from relrecall.results.intervals import fact_clusters, mean_over_first_axis, with_interval
from relrecall.results.phrases import counted, describe_framing, describe_model, share_of
from relrecall.results.result import Page, Result
from relrecall.tracing.result import MEASURE_WORDS, restored_in_words
from relrecall.views.blocks import HeatMaps, Histograms, Lead, Map


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class KnownFacts(Result):
    """Total effects of many facts, and the mean maps of those that pass.

    Attributes:
        facts: One row per fact: its object's `p_clean`, `p_corrupted` and `total_effect`, whether it was
            `traced`, and with a swap, each kind's `agreement` with the noise map (a cosine).
        maps: The mean `indirect_effect` by corruption, kind, token role and layer, over that many `tokens`,
            with its 95% interval over facts from `low` to `high`.
        heads: For the kind "head", the same by corruption, layer and head.
        effects: By corruption and kind, as in `effects["noise", "mlp"]`: each traced fact's own map, in the order
            of `facts`. It is [fact, role, layer], with NaN for a role that a prompt lacks; or [fact, layer, head].
    """

    facts: pd.DataFrame
    maps: pd.DataFrame
    heads: pd.DataFrame | None = None
    effects: dict[tuple[str, str], Tensor] = field(default_factory=dict)

    def summary(self) -> dict[str, Any]:
        return {"facts": self.facts}

    def page(self) -> Page:
        effects, settings = self.facts["total_effect"], self.settings
        (mean,) = mean_over_first_axis(effects, "mean", clusters=fact_clusters(self.facts)).itertuples()
        framing = f" ({words})" if (words := describe_framing(settings)) else ""
        yield Lead(
            f"{describe_model(settings)} was given {counted(len(effects), 'fact')}{framing}, "
            "with and without noise on the subject. The mean total effect on the object is "
            f"{with_interval(mean.mean, (mean.low, mean.high), '.3f')}, and "
            f"{share_of(int((effects >= settings['threshold']).sum()), len(effects))} reach the threshold of "
            f"{settings['threshold']}. The maps are means over the {self.facts['traced'].sum():,} that were traced."
        )
        yield Histograms(
            {"": {"": effects}},
            title="Total effect on each fact's object",
            x_title="total effect",
            y_title="facts",
            log=True,
            caption="To the right, the answer depends on the subject. Near zero it does not, or is not given at all.",
        )
        yield from mean_maps(self)
        agreements = self.facts.filter(like="_agreement")
        if len(agreements.columns):
            yield Histograms(
                {str(name).removesuffix("_agreement"): {"": cosines} for name, cosines in agreements.items()},
                title="Agreement of the swap map with the noise map",
                x_title="cosine over the subject's rows",
                y_title="facts",
                caption="Near 1, another subject and noise point to the same states.",
            )

    def __repr__(self) -> str:
        parts = [
            f"{len(self.facts)} facts",
            f"{self.facts['traced'].sum()} traced",
            f"mean total effect {self.facts['total_effect'].mean():.3f}",
        ]
        parts += [
            f"mean {name} {mean:.3f}"
            for name, mean in self.facts.filter(like="agreement").mean().dropna().items()
        ]
        return f"KnownFacts({', '.join(parts)})"


def mean_maps(result: KnownFacts) -> Iterator[HeatMaps]:
    settings = result.settings
    framing = f" ({words})" if (words := describe_framing(settings)) else ""
    unit = f"indirect effect ({MEASURE_WORDS[settings.get('measure', 'probability')]})"
    for (kind, window), cells in result.maps.groupby(["kind", "window"], sort=False):  # a scale for each kind
        but_last = cells.loc[cells["role"] != "last token", "indirect_effect"].abs()
        yield HeatMaps(
            [_role_map(rows, f"under {name}") for name, rows in cells.groupby("corruption", sort=False)],
            title="Mean indirect effect: "
            f"{restored_in_words(settings | {'kind': kind, 'window': window})}{framing}",
            x_title="layer",
            y_title="token",
            unit=unit,
            limit=but_last.max() if kind == "resid" and len(but_last) else None,
            caption="The bluer a cell, the more of the answer comes back when that state alone is restored.",
        )
    if result.heads is not None:
        by_corruption = result.heads.groupby("corruption", sort=False)
        yield HeatMaps(
            [head_map(rows, "indirect_effect", f"under {name}") for name, rows in by_corruption],
            title=f"Mean indirect effect of each head{framing}",
            x_title="layer",
            y_title="head",
            unit=unit,
            caption="The bluer a head, the more of the answer comes back when it alone is restored.",
        )


def _role_map(cells: pd.DataFrame, title: str) -> Map:
    grid = cells.pivot_table("indirect_effect", "role", "layer", sort=False)
    return Map(grid, title, [role.removesuffix("s").removesuffix(" token") for role in grid.index])
