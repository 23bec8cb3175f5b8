"""What a chart shows, whoever draws it: its scales, its bins and its labels."""

import math
import re
import textwrap
from collections.abc import Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from relrecall.errors import RelrecallError
from relrecall.views.blocks import Bars, Chart, Curves, HeatMaps, Histograms, Map

COLOURS = [
    "#0072b2",
    "#d55e00",
    "#009e73",
    "#cc79a7",
    "#e69f00",
    "#56b4e9",
    "#555555",
    "#999933",
]  # colour-blind-safe
RED, NEUTRAL, BLUE = "#b2182b", "#f7f7f7", "#2166ac"
OUTLINE = "#e69f00"  # it shows on white, on deep blue and on deep red
TALL_BAR = 100
PALEST_RANK = 10_000


class Series(NamedTuple):
    name: str
    x: np.ndarray
    y: np.ndarray
    below: np.ndarray | None  # the lengths of the error bars
    above: np.ndarray | None
    colour: str
    dash: int = 0  # its number; 0 is solid
    marker: int = 0


class Spacing(NamedTuple):
    places: list[np.ndarray]  # where each line's points are drawn; names are numbered
    spread: float  # the share of the narrowest gap between two places that their points fill


class Scale(NamedTuple):
    low: float
    high: float
    is_cut: bool  # whether some values lie beyond it


class Bins(NamedTuple):
    centres: np.ndarray
    width: float
    counts: dict[str, dict[str, np.ndarray]]  # by panel and group
    groups: list[str]
    is_log: bool
    tallest: int


def one_line(value: object) -> str:
    """Other control characters are spelt out: no font draws them, and SVG forbids them."""
    text = str(value).replace("\n", "\N{DOWNWARDS ARROW WITH CORNER LEFTWARDS}")
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", lambda control: ascii(control[0])[1:-1], text)


def wrapped(value: object, width: float, most_lines: int = 4) -> list[str]:
    return textwrap.wrap(one_line(value), max(8, int(width)), max_lines=most_lines, placeholder=" ...")


def shortened(value: object, width: float) -> str:
    """The middle goes, as labels often begin alike."""
    text, keep = one_line(value), int(width) - 1
    return (
        text
        if len(text) <= width
        else f"{text[: keep - keep // 3]}\N{HORIZONTAL ELLIPSIS}{text[len(text) - keep // 3 :]}"
    )


def number(value: Any) -> str:
    """As a hover shows it."""
    if not isinstance(value, Real):
        return str(value)
    size = float(value)
    return f"{size:,.0f}" if abs(size) >= 1000 else f"{size:.3g}" if abs(size) < 1 else f"{size:.4g}"


def readings(series: Series) -> list[str]:
    """Each value in words, with the ends of its error bar."""
    if series.below is None or series.above is None:
        return list(map(number, series.y))
    lows, highs = series.y - series.below, series.y + series.above
    lows, highs = (np.where(abs(ends) < 1e-9 * abs(series.y), 0, ends) for ends in (lows, highs))
    return [
        number(value) + ("" if np.isnan(high) else f" ({number(low)} to {number(high)})")
        for value, low, high in zip(series.y, lows, highs, strict=True)
    ]


def values_of(panel: Map) -> np.ndarray:
    return np.asarray(panel.values.cpu() if hasattr(panel.values, "cpu") else panel.values).astype(float)


def marked_corner(panel: Map) -> tuple[float, float] | None:
    """The x and y at which the marked cell begins."""
    if panel.marked is None:
        return None
    (row, column), (n_rows, n_columns) = map(int, panel.marked), values_of(panel).shape
    if not (0 <= row < n_rows and 0 <= column < n_columns):
        raise RelrecallError(
            f"marked={panel.marked} is no cell of a {n_rows} by {n_columns} map. Give its row and column, from 0."
        )
    return column - 0.5, row - 0.5


def shades(block: HeatMaps, panel: Map) -> np.ndarray:
    """What is coloured on the `colour_scale`."""
    return np.log10(PALEST_RANK / values_of(panel)).clip(0) if block.ranks else values_of(panel)


def rank_ticks() -> tuple[list[int], list[str]]:
    """The shades at which a colour bar of ranks is marked, and their ranks."""
    places = list(range(round(math.log10(PALEST_RANK)) + 1))
    return places, [f"{PALEST_RANK // 10**place:,}{'+' * (not place)}" for place in places]


def is_signed(block: HeatMaps) -> bool:
    return block.signed and not block.ranks


def colour_scale(block: HeatMaps) -> Scale:
    """It always holds zero."""
    if block.ranks:
        return Scale(0, math.log10(PALEST_RANK), is_cut=False)
    values = np.concatenate([[0.0], *(values_of(panel).ravel() for panel in block.maps)])
    values = values[np.isfinite(values)]
    largest = float(np.abs(values).max())
    limit = block.limit or largest or 1.0
    return Scale(-limit if block.signed else min(0.0, float(values.min())), limit, largest > limit * 1.001)


def cell_texts(block: HeatMaps, panel: Map, room: float) -> list[list[str]] | None:
    """Cut to `room` characters. A number is written whole or not at all."""
    if panel.texts is not None and room >= 3:
        return [
            [
                one_line(text)
                if len(text) <= room
                else f"{one_line(text)[: int(room) - 1]}\N{HORIZONTAL ELLIPSIS}"
                for text in row
            ]
            for row in panel.texts
        ]
    if block.digits:
        texts = [
            ["" if np.isnan(value) else format(value, block.digits) for value in row]
            for row in values_of(panel)
        ]
        return texts if all(len(text) <= room for row in texts for text in row) else None
    return None


def ticks(
    names: Sequence[object] | None, size: int, most: float, characters: float
) -> tuple[list[int], list[str]]:
    """At most `most` places, with their labels."""
    step = math.ceil(size / max(1, int(most)))
    if names is None:
        step = next(round_step for round_step in (1, 2, 4, 5, 10, 20, 50, step) if round_step >= step)
    places = list(range(0, size, step))
    return places, [str(place) if names is None else shortened(names[place], characters) for place in places]


def level_room(names: Any) -> float:
    """How many characters wide a column must be for its label to lie level."""
    return longest(names) + 1.5


def has_upright_labels(block: HeatMaps, panel_characters: float) -> bool:
    """Only short labels, such as numbers, may be thinned out instead."""
    return any(
        longest(panel.columns) > 3
        and level_room(panel.columns) * values_of(panel).shape[1] > panel_characters
        for panel in block.maps
    )


def longest(names: Any) -> int:
    return max((len(str(name)) for name in ([] if names is None else names)), default=2)


def colour_of(place: int) -> str:
    return COLOURS[place % len(COLOURS)]


def curve_series(block: Curves) -> list[Series]:
    """With only one group, colour too tells the dashes apart."""
    frame = block.frame
    (groups, group_names), (dashes, dash_names) = (
        pd.factorize(frame[column] if column else pd.Series("", frame.index))
        for column in (block.by, block.dash_by)
    )
    series = []
    for group, dash in sorted(set(zip(groups.tolist(), dashes.tolist(), strict=True))):
        if min(group, dash) < 0:  # its name is missing
            continue
        rows = frame[(groups == group) & (dashes == dash)]
        series.append(
            Series(
                ", ".join(filter(None, (str(group_names[group]), str(dash_names[dash])))),
                rows[block.x].to_numpy(),
                rows[block.y].to_numpy(float),
                *_errors(rows[block.y], rows.get("low"), rows.get("high")),
                colour=colour_of(group if len(group_names) > 1 else dash),
                dash=dash,
                marker=dash if block.dash_by else group,
            )
        )
    return series


def spacing_of(block: Curves, series: Sequence[Series]) -> Spacing:
    """Lines with error bars are set a little apart, as they would hide each other's."""
    places, drawn = block.frame[block.x].dropna().unique(), [one.x for one in series]
    is_numeric = pd.api.types.is_numeric_dtype(block.frame[block.x])
    if not is_numeric:
        places, drawn = np.arange(len(places)), [pd.Index(places).get_indexer(own) for own in drawn]
    if sum(one.above is not None for one in series) < 2:
        return Spacing(drawn, 0)
    is_log = block.log_x and is_numeric
    along = np.sort(np.log(places[places > 0]) if is_log else places)
    gap = np.diff(along).min() if len(along) > 1 else 1
    step = min(gap / 2 / len(series), np.ptp(along) / 70 if len(along) > 1 else 1)
    shifts = step * (np.arange(len(series)) - (len(series) - 1) / 2)
    shifted = [
        own * np.exp(shift) if is_log else own + shift for own, shift in zip(drawn, shifts, strict=True)
    ]
    return Spacing(shifted, float(step * len(series) / gap))


def bar_series(block: Bars) -> list[Series]:
    series: list[Series] = []
    for name, given in block.groups.items():
        heights, errors = np.asarray(given, dtype=float), block.errors[name] if block.errors else None
        low, high = (
            errors
            if isinstance(errors, tuple)
            else (None, None if errors is None else heights + np.asarray(errors))
        )
        places, colour = np.arange(len(heights)), colour_of(len(series))
        series.append(Series(str(name), places, heights, *_errors(heights, low, high), colour))
    return series


def lies_flat(block: Bars, characters: float) -> bool:
    """Whether the names would not fit side by side, in an axis of so many `characters`."""
    return len(block.names) * (longest(block.names) + 2) > characters


def bins_of(block: Histograms) -> Bins:
    panels = {
        title: {
            name: pd.Series(np.asarray(values, dtype=float)).dropna().to_numpy()
            for name, values in groups.items()
        }
        for title, groups in (block.panels or {"": {}}).items()
    }
    pooled = np.concatenate([[], *(values for groups in panels.values() for values in groups.values())])
    groups = list(dict.fromkeys(name for of_panel in panels.values() for name in of_panel))
    count = 20 if block.x_range else int(np.clip(2 * len(pooled) ** 0.5, 5, 40 // max(1, len(groups))))
    span = block.x_range
    if span is None and len(pooled) and np.ptp(pooled) == 0:
        span = (pooled[0] - 0.01, pooled[0] + 0.01)
    edges = np.histogram_bin_edges(pooled, count, span)
    if block.x_range:  # a share such as 3/5 lies on an edge, and must not fall below it by rounding
        edges = edges.round(12)
    counts = {
        title: {name: np.histogram(values, edges)[0] for name, values in own.items()}
        for title, own in panels.items()
    }
    tallest = max((int(heights.max()) for own in counts.values() for heights in own.values()), default=0)
    return Bins(
        (edges[1:] + edges[:-1]) / 2,
        edges[1] - edges[0],
        counts,
        groups,
        block.log and tallest >= TALL_BAR,
        tallest,
    )


def caption_of(block: Chart) -> str:
    """With a word on whatever is missing or cut off."""
    caption, missing = block.caption, []
    if isinstance(block, Histograms):
        by_panel = bins_of(block).counts
        missing = [
            ", ".join(filter(None, (title, name)))
            for title, own in by_panel.items()
            for name in own
            if not own[name].any()
        ]
    elif isinstance(block, Curves | Bars):
        series = curve_series(block) if isinstance(block, Curves) else bar_series(block)
        missing = [one.name for one in series if np.isnan(one.y).all()]
        if isinstance(block, Curves) and spacing_of(block, series).spread:
            caption += " The lines are set a little apart sideways, so that each error bar shows."
        if isinstance(block, Bars) and any((one.y == 0).any() for one in series):
            caption += " A flat stroke in a bar's colour is a value of 0."
    elif isinstance(block, HeatMaps):
        missing = [panel.title for panel in block.maps if np.isnan(values_of(panel)).all()]
        if (scale := colour_scale(block)).is_cut:
            return f"{caption} Colour is full from {scale.high:.2g} on.".strip()
    if missing:
        names = "; ".join(name or "this figure" for name in missing)
        return f"{caption} There are no values for: {names}.".strip()
    return caption.strip()


def _errors(values: Any, low: Any, high: Any) -> tuple[np.ndarray | None, np.ndarray | None]:
    """Without `low`, they are symmetric."""
    if high is None or np.isnan(np.asarray(high, dtype=float)).all():
        return None, None
    middle = np.asarray(values, dtype=float)
    above = (np.asarray(high, dtype=float) - middle).clip(0)
    return above if low is None else (middle - np.asarray(low, dtype=float)).clip(0), above
