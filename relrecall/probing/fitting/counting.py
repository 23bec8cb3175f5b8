"""Average precision as a compiled CPU loop. It must equal `selection.sorted_ap`."""

from typing import Any

import numpy as np
from numba import njit, prange

from relrecall.probing.fitting.compiled import on_all_cores

AP_BLOCK = 256  # features whose values stay in the cache together
TILE = 4  # examples compared in one step


@on_all_cores(error_model="numpy")
def counted_ap(values: Any, bounds: Any) -> Any:
    """Average precision, [class, feature]. Class c's examples are rows bounds[c] to bounds[c + 1].

    The precision at a positive is the share of positives among the examples at or above it, so counting
    replaces sorting, and equal values are grouped.
    """
    n_examples, n_features = values.shape
    result = np.empty((len(bounds) - 1, n_features), np.float32)
    for block in prange((n_features + AP_BLOCK - 1) // AP_BLOCK):
        start = block * AP_BLOCK
        width = min(AP_BLOCK, n_features - start)
        x = np.zeros((n_examples, AP_BLOCK), values.dtype)
        for row in range(n_examples):
            source = values[row, start : start + width]
            for f in range(width):
                x[row, f] = source[f]
        positives, everyone = np.empty(AP_BLOCK, np.int32), np.empty(AP_BLOCK, np.int32)
        total = np.empty(AP_BLOCK, np.float64)
        for c in range(len(bounds) - 1):
            first, last = bounds[c], bounds[c + 1]
            total[:] = 0
            for i in range(first, last):
                positives[:] = 0
                everyone[:] = 0
                _count_at_or_above(x, i, first, last, positives)
                _count_at_or_above(x, i, 0, n_examples, everyone)
                for f in range(AP_BLOCK):
                    total[f] += positives[f] / everyone[f]
            target = result[c, start : start + width]
            for f in range(width):
                target[f] = total[f] / (last - first)
    return result


@njit(inline="always")
def _count_at_or_above(x: Any, row: int, first: int, last: int, counts: Any) -> None:
    own = x[row]
    whole = last - (last - first) % TILE  # where the last full tile ends
    for j in range(first, whole, TILE):
        x0, x1, x2, x3 = x[j], x[j + 1], x[j + 2], x[j + 3]
        for f in range(AP_BLOCK):
            counts[f] += (x0[f] >= own[f]) + (x1[f] >= own[f]) + (x2[f] >= own[f]) + (x3[f] >= own[f])
    for j in range(whole, last):
        x0 = x[j]
        for f in range(AP_BLOCK):
            counts[f] += x0[f] >= own[f]
