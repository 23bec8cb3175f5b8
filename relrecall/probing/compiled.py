"""Compiled CPU loops for an episode's two hot spots. Each has a plain torch twin that it must equal."""

from typing import Any

import numpy as np
from numba import njit, prange

AP_BLOCK = 256
ADAM_BLOCK = 512
TILE = 4


@njit(parallel=True, cache=True, error_model="numpy")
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
    own, whole = x[row], first + (last - first) // TILE * TILE
    for j in range(first, whole, TILE):
        x0, x1, x2, x3 = x[j], x[j + 1], x[j + 2], x[j + 3]
        for f in range(AP_BLOCK):
            counts[f] += (x0[f] >= own[f]) + (x1[f] >= own[f]) + (x2[f] >= own[f]) + (x3[f] >= own[f])
    for j in range(whole, last):
        x0 = x[j]
        for f in range(AP_BLOCK):
            counts[f] += x0[f] >= own[f]


@njit(parallel=True, cache=True, fastmath=True, error_model="numpy")
def fused_adam(x: Any, weight: Any, bias: Any, labels: Any, epochs: int, rate: float) -> None:
    """Train in place. `x` is [block, example, ADAM_BLOCK], zero-padded to a multiple of TILE examples.

    Each block's gradient, update and next logits are computed while it is in the cache. Blocks' logits
    are added in a fixed order, so the result does not depend on the number of threads.
    """
    n_blocks, n_padded, _ = x.shape
    n_classes = len(bias)
    mean, square, gradient = np.zeros(weight.shape, x.dtype), np.zeros(weight.shape, x.dtype), weight.copy()
    bias_mean, bias_square = np.zeros(n_classes, x.dtype), np.zeros(n_classes, x.dtype)
    logits = np.empty((n_blocks, n_classes, n_padded), x.dtype)
    error = np.zeros((n_classes, n_padded), x.dtype)
    bias_gradient = bias.copy()
    for block in prange(n_blocks):
        _logits(x[block], weight[block], logits[block])
    for epoch in range(1, epochs + 1):
        _softmax_error(logits, bias, labels, error, bias_gradient)
        step, correction = rate / (1 - 0.9**epoch), 1 / np.sqrt(1 - 0.999**epoch)
        _update(bias, bias_gradient, bias_mean, bias_square, step, correction)
        for block in prange(n_blocks):
            _gradient(x[block], error, gradient[block])
            for c in range(n_classes):
                _update(
                    weight[block, c], gradient[block, c], mean[block, c], square[block, c], step, correction
                )
            _logits(x[block], weight[block], logits[block])


@njit(fastmath=True, error_model="numpy")
def _softmax_error(logits: Any, bias: Any, labels: Any, error: Any, bias_gradient: Any) -> None:
    total = np.zeros(error.shape, np.float64)
    for block in range(len(logits)):
        for c in range(len(bias)):
            for n in range(len(labels)):
                total[c, n] += logits[block, c, n]
    bias_gradient[:] = 0
    for n in range(len(labels)):
        p = total[:, n] + bias
        p = np.exp(p - p.max())
        p /= p.sum()
        p[labels[n]] -= 1
        for c in range(len(bias)):
            # Far below Adam's epsilon, and its square would be a slow denormal.
            error[c, n] = p[c] / len(labels) if abs(p[c]) > 1e-16 else 0
            bias_gradient[c] += error[c, n]


@njit(fastmath=True, error_model="numpy")
def _update(weight: Any, gradient: Any, mean: Any, square: Any, step: float, correction: float) -> None:
    real = weight.dtype.type
    for f in range(len(weight)):
        mean[f] += real(0.1) * (gradient[f] - mean[f])
        square[f] += real(0.001) * (gradient[f] * gradient[f] - square[f])
        weight[f] -= real(step) * mean[f] / (np.sqrt(square[f]) * real(correction) + real(1e-8))


@njit(fastmath=True)
def _gradient(x: Any, error: Any, gradient: Any) -> None:
    gradient[:] = 0
    for n in range(0, len(x), TILE):
        x0, x1, x2, x3 = x[n], x[n + 1], x[n + 2], x[n + 3]
        for c in range(len(error)):
            a0, a1, a2, a3 = error[c, n], error[c, n + 1], error[c, n + 2], error[c, n + 3]
            own = gradient[c]
            for f in range(ADAM_BLOCK):
                own[f] += a0 * x0[f] + a1 * x1[f] + a2 * x2[f] + a3 * x3[f]


@njit(fastmath=True)
def _logits(x: Any, weight: Any, logits: Any) -> None:
    for n in range(0, len(x), TILE):
        x0, x1, x2, x3 = x[n], x[n + 1], x[n + 2], x[n + 3]
        for c in range(0, len(weight), 2):
            d = min(c + 1, len(weight) - 1)
            first, second = weight[c], weight[d]
            a0 = a1 = a2 = a3 = b0 = b1 = b2 = b3 = x.dtype.type(0)
            for f in range(ADAM_BLOCK):
                a0, b0 = a0 + first[f] * x0[f], b0 + second[f] * x0[f]
                a1, b1 = a1 + first[f] * x1[f], b1 + second[f] * x1[f]
                a2, b2 = a2 + first[f] * x2[f], b2 + second[f] * x2[f]
                a3, b3 = a3 + first[f] * x3[f], b3 + second[f] * x3[f]
            logits[c, n], logits[c, n + 1], logits[c, n + 2], logits[c, n + 3] = a0, a1, a2, a3
            logits[d, n], logits[d, n + 1], logits[d, n + 2], logits[d, n + 3] = b0, b1, b2, b3
