"""What `trace_facts` returns, and its page."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import pandas as pd
from torch import Tensor

from relrecall.plurals import counted
from relrecall.results.hybrids import head_map
from relrecall.results.intervals import OF_A_GAIN, fact_clusters, mean_over_first_axis, with_interval
from relrecall.results.peaks import HEAD_NAMES, Peak, outlined
from relrecall.results.phrases import (
    decimals,
    describe_model,
    framing_in_brackets,
    share_of,
)
from relrecall.results.result import Page, Result
from relrecall.tracing.phrases import (
    STRONGEST,
    STRONGEST_AT_SUBJECT,
    beside_gate,
    describe_at_subject,
    describe_change,
    describe_restored_heads,
    map_caption,
    outlined_among,
    restored_in_words,
    shared_noise_notes,
    the_gate,
)
from relrecall.tracing.restoring.restoration import Sever
from relrecall.tracing.result import MEASURE_WORDS, Measure
from relrecall.tracing.studies.averages import AT_SUBJECT, ROLES
from relrecall.views.blocks import HeatMaps, Histograms, Lead, Map, Note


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
        threshold: The gate on the total effect.
        measure: What the maps are differences of: "probability", "log_prob" or "logit_diff".
        sever: The sublayer that was held while states were restored, if any.
    """

    facts: pd.DataFrame
    maps: pd.DataFrame
    heads: pd.DataFrame | None = None
    effects: dict[tuple[str, str], Tensor] = field(default_factory=dict)
    threshold: float
    measure: Measure
    sever: Sever | None

    def summary(self) -> dict[str, Any]:
        return {"facts": self.facts}

    def page(self) -> Page:
        effects, settings = self.facts["total_effect"], self.settings
        framing = framing_in_brackets(settings)
        yield Lead(
            f"{describe_model(settings)} was given {counted(len(effects), 'fact')}{framing}, with and without noise "
            f"on the subject. {describe_gated(self)}"
        )
        yield from shared_noise_notes(settings) if len(effects) > 1 else ()
        for (corruption, kind), own in self.effects.items():
            if corruption == "swap":
                continue
            if kind == "head":
                yield from (Note(describe_heads(self)), HEAD_NAMES)
            elif not (at_subject := own[:, ROLES.index(AT_SUBJECT)]).isnan().all():
                peak = Peak.over(at_subject, traced_clusters(self))
                yield Note(
                    describe_at_subject(peak, f"{kind} ({self.sever} severed)" if self.sever else kind)
                )
        yield from mean_maps(self)
        if len(effects) > 1:
            yield Histograms(
                {"": {"": effects}},
                title="Total effect on each fact's object",
                x_title="total effect",
                y_title="facts",
                log=True,
                caption="To the right, noise takes much probability away. Near zero it does not, or there was little.",
            )
        agreements = self.facts.filter(like="_agreement")
        if (agreements.count() > 1).any():
            yield Histograms(
                {str(name).removesuffix("_agreement"): {"": cosines} for name, cosines in agreements.items()},
                title="Agreement of the swap map with the noise map",
                x_title="cosine",
                y_title="facts",
                caption="Near 1, another subject and noise point to the same states. A map of all tokens counts only "
                "by the subject's rows.",
            )

    def __repr__(self) -> str:
        parts = [
            counted(len(self.facts), "fact"),
            f"{self.facts['traced'].sum()} traced",
        ]
        for name, values in (
            self.facts.filter(regex="total_effect|agreement").dropna(axis=1, how="all").items()
        ):
            label = str(name).replace("total_effect", "total effect")
            parts.append(f"{'mean ' if values.count() > 1 else ''}{label} {values.mean():.3f}")
        return f"KnownFacts({', '.join(parts)})"


def traced_clusters(result: KnownFacts) -> list[Any]:
    return fact_clusters(result.facts[result.facts["traced"]])


def describe_gated(result: KnownFacts) -> str:
    """The total effects, how many reach the gate, and how many the maps are of."""
    facts, threshold = result.facts, result.threshold
    effects, n_traced = facts["total_effect"], int(facts["traced"].sum())
    n_passing = int((effects >= threshold).sum())
    if len(facts) == 1:
        text = (
            f"Under noise, the probability {describe_change(facts['p_clean'][0], facts['p_corrupted'][0])}. That total "
            f"effect, {beside_gate(effects[0], threshold)}, {'reaches' if n_passing else 'is under'} "
            f"{the_gate(threshold)}."
        )
        return text if n_traced else f"{text} It was not traced."
    (mean,) = mean_over_first_axis(
        effects, "mean", clusters=fact_clusters(facts), bounds=OF_A_GAIN
    ).itertuples()
    text = (
        f"The mean total effect is {with_interval(mean.mean, (mean.low, mean.high), decimals(mean.mean))}, and "
        f"{share_of(n_passing, len(facts))} reach {the_gate(threshold)}."
    )
    if n_unlikely := int(((facts["p_clean"] < threshold) & (effects < threshold)).sum()):
        text += f" For {n_unlikely:,}, the probability is too low ever to reach it."
    if n_traced > 1:
        return f"{text} The maps are means over the {n_traced:,} that were traced."
    if n_traced:
        return f"{text} The maps are of {facts['subject'][facts['traced']].item()!r} alone."
    return f"{text} None was traced."


def describe_heads(result: KnownFacts) -> str:
    """The heads that bring most back under noise; empty if none was restored."""
    if result.heads is None or ("noise", "head") not in result.effects:
        return ""
    heads = result.heads[result.heads["corruption"] == "noise"]
    return describe_restored_heads(heads, result.effects["noise", "head"], traced_clusters(result))


def mean_maps(result: KnownFacts) -> Iterator[HeatMaps]:
    framing = framing_in_brackets(result.settings)
    unit = f"indirect effect ({MEASURE_WORDS[result.measure]})"
    effect = "Mean indirect effect" if result.facts["traced"].sum() > 1 else "Indirect effect"

    def under(corruption: str, kind: str) -> str:
        """Only some facts have another subject of their length."""
        count = len(result.effects.get((corruption, kind), ()))
        is_of_fewer = 0 < count < result.facts["traced"].sum()
        return f"under {corruption}" + (f", {counted(count, 'fact')}" if is_of_fewer else "")

    for (kind, window), cells in result.maps.groupby(["kind", "window"], sort=False):  # a scale for each kind
        but_last = cells.loc[cells["role"] != "last token", "indirect_effect"].abs()
        by_corruption = cells.groupby("corruption", sort=False)
        panels = [_role_map(rows, under(name, kind)) for name, rows in by_corruption]
        outlined_cell = STRONGEST_AT_SUBJECT if (cells["role"] == AT_SUBJECT).any() else STRONGEST
        yield HeatMaps(
            panels,
            title=f"{effect}: {restored_in_words(kind, window, result.sever)}{framing}",
            x_title="layer",
            y_title="token",
            unit=unit,
            limit=but_last.max() if kind == "resid" and len(but_last) else None,
            caption=map_caption(
                panels, outlined_cell, [window], of_heads=False, is_severed=bool(result.sever)
            ),
        )
    if result.heads is not None:
        by_corruption = result.heads.groupby("corruption", sort=False)
        panels = [
            outlined(head_map(rows, "indirect_effect", under(name, "head"))) for name, rows in by_corruption
        ]
        yield HeatMaps(
            panels,
            title=f"{effect} of each head{framing}",
            x_title="layer",
            y_title="head",
            unit=unit,
            caption=map_caption(panels, "The strongest head", [1], of_heads=True),
        )


def _role_map(cells: pd.DataFrame, title: str) -> Map:
    grid = cells.pivot_table("indirect_effect", "role", "layer", sort=False)
    panel = Map(grid, title, [role.removesuffix("s").removesuffix(" token") for role in grid.index])
    return (
        outlined_among(panel, [grid.index.get_loc(AT_SUBJECT)])
        if AT_SUBJECT in grid.index
        else outlined(panel)
    )
