"""Where values are largest, with their near ties, so that no page names the edge of a plateau as its peak."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from relrecall.plurals import counted
from relrecall.results.intervals import Interval, clustered_mean, with_interval
from relrecall.results.phrases import describe_layers, listed
from relrecall.views.blocks import Map, Note

NEAR = 0.1  # of the largest value's size
NAMED = 4  # the most rows or heads that a sentence lists
HEAD_NAMES = Note(
    "A head is named by its layer and its place in that layer, both counted from 0: 5.7 is head 7 of layer 5."
)


class Peak(NamedTuple):
    """The largest of some means.

    Attributes:
        place: Its index along each axis.
        value: Its size.
        interval: Its 95% interval; NaN for one observation.
        is_near: For each place, whether it is the peak or a near tie.
    """

    place: tuple[int, ...]
    value: float
    interval: Interval
    is_near: np.ndarray

    @classmethod
    def of(cls, values: Any) -> "Peak":
        """Near ties lie within a tenth of the largest value. NaNs are passed over."""
        return cls.over(np.asarray(values)[None])

    @classmethod
    def over(cls, observations: Any, clusters: Sequence[Any] = (), weights: Any = None) -> "Peak":
        """Of means over the first axis. A place also ties if its paired interval against the peak includes zero."""
        observations = np.asarray(observations, dtype=float)
        means = clustered_mean(observations, clusters, weights)
        place = tuple(map(int, np.unravel_index(np.nanargmax(means.value), means.value.shape)))
        value = float(means.value[place])
        at_peak = observations[:, *place].reshape(-1, *[1] * len(place))
        is_unclear = clustered_mean(at_peak - observations, clusters, weights).low <= 0
        interval = Interval(float(means.low[place]), float(means.high[place]))
        return cls(place, value, interval, (means.value >= value - NEAR * abs(value)) | is_unclear)

    @property
    def layers(self) -> list[int]:
        """The places along the last axis that hold the peak or a near tie."""
        return np.unique(np.nonzero(self.is_near)[-1]).tolist()

    @property
    def is_clear(self) -> bool:
        """Whether it is above zero, with all of any interval."""
        return self.value > 0 and not self.interval.low <= 0

    def written(self, style: str) -> str:
        return with_interval(self.value, self.interval, style)


def in_layers(peak: Peak, size: str, at: str = "in") -> str:
    """Such as "in layers 20 to 26, a near tie: 45% in layer 26". `size` is the peak's value in words."""
    if len(peak.layers) == 1:
        return f"{at} layer {peak.place[-1]}: {size}"
    return f"{at} {describe_layers(peak.layers)}, a near tie: {size} {at} layer {peak.place[-1]}"


def in_cells(peak: Peak, rows: Sequence[str], size: str) -> str:
    """The same for a [row, layer] map, as in "at 'Oslo' in layers 0 to 3 and at ' of' in layer 9, a near tie: ..."."""
    row, layer = peak.place
    others = [other for other in np.flatnonzero(peak.is_near.any(1)).tolist() if other != row]
    if not others:
        return f"at {rows[row]} {in_layers(peak, size)}"
    places = [
        f"at {rows[each]} in {describe_layers(np.flatnonzero(peak.is_near[each]).tolist())}"
        for each in sorted([row, *others[: NAMED - 1]])
    ]
    if unnamed := others[NAMED - 1 :]:
        places.append(f"at {counted(len(unnamed), 'more token')}")
    return f"{'; '.join(places[:-1])}; and {places[-1]}, a near tie: {size} at {rows[row]} in layer {layer}"


def leaders(peak: Peak, names: Sequence[str]) -> str:
    """The names of a peak of one axis and of its near ties, the peak's first."""
    (first,) = peak.place
    places = [first, *(place for place in np.flatnonzero(peak.is_near).tolist() if place != first)]
    named = [names[place] for place in places[:NAMED]]
    if places[NAMED:]:
        named.append(f"{len(places) - NAMED:,} more")
    return listed(named) + (" (a near tie)" if places[1:] else "")


def outlined(panel: Map) -> Map:
    """The panel with its largest cell marked, if that is above zero."""
    peak = Peak.of(np.nan_to_num(np.asarray(panel.values, dtype=float)))
    return replace(panel, marked=(peak.place[0], peak.place[1])) if peak.value > 0 else panel


def name_tokens(tokens: Sequence[str], write: Callable[[str], str] = repr) -> list[str]:
    """Each with its position if it recurs. By default in quotes, for a sentence; `write=str` labels a map's rows."""
    counts = Counter(token.strip() for token in tokens)
    return [
        write(token) + (f" (token {place})" if counts[token.strip()] > 1 else "")
        for place, token in enumerate(tokens)
    ]


def head_names(heads: pd.DataFrame) -> list[str]:
    """Such as "5.7", for each row with a `layer` and a `head`."""
    return [f"{layer}.{head}" for layer, head in zip(heads["layer"], heads["head"], strict=True)]


def runners_up(heads: pd.DataFrame, column: str, count: int) -> str:
    """A sentence, with a space before it, if the list of the `count` largest heads cuts through a near tie."""
    rest = heads.sort_values(column, ascending=False, kind="stable")[count - 1 :]
    if len(rest) < 2 or not (n_tied := int(Peak.of(rest[column]).is_near.sum()) - 1):
        return ""
    last, following = head_names(rest[:2])
    more = f" and {n_tied - 1:,} more are" if n_tied > 1 else " is"
    return f" Head {following}{more} in a near tie with {last}."
