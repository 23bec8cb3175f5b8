"""Words that the pages of traces share. The gate is a paper's rule, and is stated as one, with its numbers."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from relrecall.options.tracing import SamplingOptions
from relrecall.results.peaks import Peak, head_names, in_layers, leaders
from relrecall.results.phrases import decimals
from relrecall.views.blocks import Map, Note

STRONGEST = "The strongest cell"
STRONGEST_AT_SUBJECT = "The strongest cell of the subject's last token"
OWN_BASELINE = (
    "A severed effect is taken against a baseline of its own: a run under further draws of noise, with that sublayer "
    "held and nothing restored. So it can exceed the unsevered effect, and the total effect."
)


def the_gate(threshold: float) -> str:
    if threshold == SamplingOptions.threshold:
        return f"the consistency paper's gate of {threshold:g}"
    return f"the gate of {threshold:g} (the consistency paper's is {SamplingOptions.threshold:g})"


def beside_gate(effect: float, threshold: float) -> str:
    """A total effect, with enough digits to show on which side of the gate it lies."""
    texts = [format(effect, decimals(effect)), *(f"{effect:.{digits}f}" for digits in range(4, 18))]
    return next((text for text in texts if (float(text) < threshold) == (effect < threshold)), repr(effect))


def describe_change(before: float, after: float) -> str:
    """Such as "falls by 90%, from 0.050 to 0.005", of a probability."""
    first, second = (format(value, decimals(value)) for value in (before, after))
    if first == second:
        return f"stays at {first}"
    if after > before:
        return f"rises from {first} to {second}"
    lost = 1 - after / before
    share = "over 99%" if lost > 0.99 and after else "under 1%" if lost < 0.01 else f"{lost:.0%}"
    return f"falls by {share}, from {first} to {second}"


def restored_in_words(kind: str, window: int, sever: str | None) -> str:
    words = "heads" if kind == "head" else f"{kind}, window {window}"
    return f"{words}, {sever} severed" if sever else words


def outlined_among(panel: Map, rows: Sequence[int]) -> Map:
    """The panel with the largest cell of these rows marked, if that is above zero."""
    peak = Peak.of(np.nan_to_num(np.asarray(panel.values, dtype=float)[list(rows)]))
    return replace(panel, marked=(rows[peak.place[0]], peak.place[1])) if peak.value > 0 else panel


def map_caption(
    panels: Sequence[Map],
    outlined: str,
    windows: Collection[int],
    *,
    of_heads: bool,
    is_severed: bool = False,
) -> str:
    """`outlined` says which cell is."""
    if max(windows) == 1:
        restored = "it alone is restored" if of_heads else "that state alone is restored"
    else:
        width = f"a window of {max(windows)} layers" if len(windows) == 1 else "its map's window"
        restored = f"that token's states are restored in {width} around that layer"
    outline = f" {outlined} is outlined." if any(panel.marked for panel in panels) else ""
    outline += f" {OWN_BASELINE}" * is_severed
    return f"The bluer a {'head' if of_heads else 'cell'}, the more of the target comes back when {restored}.{outline}"


def shared_noise_notes(settings: Mapping[str, Any]) -> list[Note]:
    """What the intervals of a result over many subjects leave out."""
    text = (
        "All subjects got the same draws of noise. So the intervals cover the choice of facts but not the draws, and "
        "another seed may give numbers outside them. By default each subject has draws of its own."
    )
    return [Note(text, warning=True)] if settings["shared_noise"] else []


def effect_at(peak: Peak) -> str:
    """The indirect effect at a peak."""
    return peak.written(f"+{decimals(peak.value)}")


def describe_at_subject(peak: Peak, kind: str = "") -> str:
    """Of a peak over layers."""
    restoring = f"Restoring {f'{kind} at ' if kind else ''}the subject's last token"
    if peak.is_clear:
        return f"{restoring} brings most back {in_layers(peak, effect_at(peak))}."
    return f"{restoring} {_lacks_a_peak(peak)}."


def describe_restored_heads(heads: pd.DataFrame, effects: Any, clusters: Sequence[Any] = ()) -> str:
    """`effects` are [fact, layer, head], and `heads` lists those that exist."""
    peak = Peak.over(np.asarray(effects)[:, heads["layer"], heads["head"]], clusters)
    if not peak.is_clear:
        return f"Restoring single heads {_lacks_a_peak(peak)}."
    names = head_names(heads)
    if peak.is_near.sum() == 1:
        return f"Restored alone, head {leaders(peak, names)} brings most back: {effect_at(peak)}."
    best = names[peak.place[0]]
    return f"Restored alone, heads {leaders(peak, names)} bring most back: {effect_at(peak)} for {best}."


def _lacks_a_peak(peak: Peak) -> str:
    if peak.value <= 0:
        return "brings nothing back"
    return f"has no clear peak: the largest mean is {effect_at(peak)}"
