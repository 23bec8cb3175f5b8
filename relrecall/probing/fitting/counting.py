"""The order of `ranking.py` as a compiled CPU loop, which skips most features.

Each class keeps its best features in a heap, whose root is the worst of them. Few features can beat that root,
so a cheap upper bound on AP decides which are worth counting.
"""

from typing import Any

import numpy as np
import torch
from einops import rearrange
from jaxtyping import Int
from numba import njit, prange
from torch import Tensor

from relrecall.probing.activations.sweep import Chunk
from relrecall.probing.fitting.compiled import on_all_cores
from relrecall.probing.fitting.ranking import NO_KEY, SelectionSpec, best_first

BLOCK = 128  # features whose values stay in the cache together
TILE = 4  # examples compared in one step
BOUND_SLACK = 1e-4  # for the rounding of the bound, which is summed in float32
KEY, FEATURE = 0, 1


class HeapTopK:
    """As `TopK`. With fewer support sets than cores, each is split over lanes that merge at the end."""

    def __init__(self, spec: SelectionSpec, rows: Int[Tensor, "support example"]) -> None:
        self._spec = spec
        self._rows = rows.numpy()
        self._bounds = np.cumsum([0, *spec.class_sizes])
        n_lanes = -(-torch.get_num_threads() // len(rows))
        self._heaps = np.full((len(rows), n_lanes, len(spec.class_sizes), spec.n_ranked, 2), NO_KEY)

    def offer(self, chunk: Chunk) -> None:
        by_effect = self._spec.ties == "effect"
        _offer(
            chunk.values.numpy(),
            chunk.first,
            chunk.head_stride,
            self._rows,
            self._bounds,
            by_effect,
            self._heaps,
        )

    def rankings(self) -> Int[Tensor, "support class rank"]:
        keys, features = rearrange(
            torch.from_numpy(self._heaps), "support lane label place part -> part support label (lane place)"
        )
        return best_first(keys, features)[..., : self._spec.n_ranked]


@on_all_cores(error_model="numpy")
def _offer(
    values: Any, first: int, head_stride: int, rows: Any, bounds: Any, by_effect: bool, heaps: Any
) -> None:
    n_supports, n_lanes = heaps.shape[:2]
    for job in prange(n_supports * n_lanes):
        support, lane = job // n_lanes, job % n_lanes
        _offer_lane(
            values, first, head_stride, rows[support], bounds, by_effect, heaps[support, lane], lane, n_lanes
        )


@njit(error_model="numpy")
def _offer_lane(
    values: Any,
    first: int,
    head_stride: int,
    rows: Any,
    bounds: Any,
    by_effect: bool,
    heaps: Any,
    lane: int,
    n_lanes: int,
) -> None:
    """Class c's examples are `rows[bounds[c] : bounds[c + 1]]`."""
    n_heads, _, n_units = values.shape
    n_classes, blocks_per_head = len(bounds) - 1, (n_units + BLOCK - 1) // BLOCK
    x, maxima = np.zeros((len(rows), BLOCK), np.float32), np.empty((n_classes, BLOCK), np.float32)
    counts, scores = np.empty((2, BLOCK), np.int32), np.empty(BLOCK, np.float32)
    totals, column = np.empty(BLOCK, np.float64), np.empty(len(rows), np.float32)
    for block in range(lane, n_heads * blocks_per_head, n_lanes):
        head, start = block // blocks_per_head, block % blocks_per_head * BLOCK
        width = min(BLOCK, n_units - start)
        for example in range(len(rows)):
            source, target = values[head, rows[example], start : start + width], x[example]
            for f in range(width):
                target[f] = source[f]
        _class_maxima(x, bounds, maxima)
        for c in range(n_classes):
            heap, low, high = heaps[c], bounds[c], bounds[c + 1]
            _upper_bounds(x, maxima, low, high, counts, scores)
            floor = (
                np.int32(heap[0, KEY] >> 32).view(np.float32) - np.float32(BOUND_SLACK)
                if heap[0, KEY] != NO_KEY
                else np.float32(0)
            )
            hopeful = 0
            for f in range(width):
                hopeful += scores[f] >= floor
            if hopeful == 0:
                continue
            is_exact = hopeful > BLOCK // 8  # then counting them all together is quicker
            if is_exact:
                _block_ap(x, low, high, counts, totals, scores)
            for f in range(width):
                if scores[f] >= floor:
                    for example in range(len(rows)):
                        column[example] = x[example, f]
                    ap = scores[f] if is_exact else _column_ap(column, low, high)
                    if ap >= floor:
                        effect = _effect_size(column, low, high) if by_effect else np.float32(0)
                        _push(heap, _sort_key(ap, effect), first + head * head_stride + start + f)


@njit
def _class_maxima(x: Any, bounds: Any, maxima: Any) -> None:
    for c in range(len(maxima)):
        largest = maxima[c]
        largest[:] = -np.inf
        for example in range(bounds[c], bounds[c + 1]):
            row = x[example]
            for f in range(BLOCK):
                largest[f] = row[f] if row[f] > largest[f] else largest[f]


@njit(error_model="numpy")
def _upper_bounds(x: Any, maxima: Any, low: int, high: int, counts: Any, scores: Any) -> None:
    """The AP if each other class had only its largest example. Its own class's maximum is counted too, hence -1."""
    positives, classes = counts[0], counts[1]
    scores[:] = 0
    for example in range(low, high):
        _count_at_or_above(x[example], x, low, high, positives)
        _count_at_or_above(x[example], maxima, 0, len(maxima), classes)
        for f in range(BLOCK):
            scores[f] += np.float32(positives[f]) / np.float32(np.int32(positives[f] + classes[f] - 1))
    for f in range(BLOCK):
        scores[f] /= np.float32(high - low)


@njit(error_model="numpy")
def _block_ap(x: Any, low: int, high: int, counts: Any, totals: Any, scores: Any) -> None:
    """The precision at a positive is the share of positives among the examples at or above it."""
    positives, everyone = counts[0], counts[1]
    totals[:] = 0
    for example in range(low, high):
        _count_at_or_above(x[example], x, low, high, positives)
        _count_at_or_above(x[example], x, 0, len(x), everyone)
        for f in range(BLOCK):
            totals[f] += positives[f] / everyone[f]
    for f in range(BLOCK):
        scores[f] = totals[f] / (high - low)


@njit(error_model="numpy")
def _column_ap(column: Any, low: int, high: int) -> Any:
    total = 0.0
    for example in range(low, high):
        positives = everyone = np.int32(0)
        value = column[example]
        for other in range(len(column)):
            everyone = np.int32(everyone + (column[other] >= value))
        for other in range(low, high):
            positives = np.int32(positives + (column[other] >= value))
        total += positives / everyone
    return np.float32(total / (high - low))


@njit(inline="always")
def _count_at_or_above(row: Any, others: Any, low: int, high: int, counts: Any) -> None:
    whole = high - (high - low) % TILE  # where the last full tile ends
    for f in range(BLOCK):
        counts[f] = 0
    for j in range(low, whole, TILE):
        x0, x1, x2, x3 = others[j], others[j + 1], others[j + 2], others[j + 3]
        for f in range(BLOCK):
            counts[f] += (x0[f] >= row[f]) + (x1[f] >= row[f]) + (x2[f] >= row[f]) + (x3[f] >= row[f])
    for j in range(whole, high):
        x0 = others[j]
        for f in range(BLOCK):
            counts[f] += x0[f] >= row[f]


@njit(error_model="numpy", fastmath={"reassoc"})
def _effect_size(column: Any, low: int, high: int) -> Any:
    total = in_class = squares = 0.0
    for example in range(len(column)):
        total += column[example]
    mean = total / len(column)
    for example in range(len(column)):
        squares += (column[example] - mean) ** 2
    for example in range(low, high):
        in_class += column[example] - mean
    return np.float32(in_class / (high - low) / np.sqrt(squares / len(column)) if squares > 0 else 0)


@njit
def _sort_key(first: Any, second: Any) -> Any:
    """As `ranking.sort_key`."""
    magnitude = np.int64(np.float32(abs(second)).view(np.int32))
    return (
        np.int64(np.float32(first).view(np.int32)) * 2**32 + 2**31 + (-magnitude if second < 0 else magnitude)
    )


@njit
def _push(heap: Any, key: int, feature: int) -> None:
    """Put a feature in place of the heap's worst, if it is better."""
    if not _is_worse(heap[0, KEY], heap[0, FEATURE], key, feature):
        return
    place, child = 0, 1
    while child < len(heap):
        sibling = min(child + 1, len(heap) - 1)
        if _is_worse(heap[sibling, KEY], heap[sibling, FEATURE], heap[child, KEY], heap[child, FEATURE]):
            child = sibling
        if not _is_worse(heap[child, KEY], heap[child, FEATURE], key, feature):
            break
        heap[place, KEY], heap[place, FEATURE] = heap[child, KEY], heap[child, FEATURE]
        place, child = child, 2 * child + 1
    heap[place, KEY], heap[place, FEATURE] = key, feature


@njit(inline="always")
def _is_worse(key: int, feature: int, other_key: int, other_feature: int) -> bool:
    return (key < other_key) | ((key == other_key) & (feature > other_feature))
