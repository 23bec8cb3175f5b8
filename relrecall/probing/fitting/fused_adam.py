"""Adam's whole training as a compiled CPU loop. It must equal torch's optimiser."""

from typing import Any

import numpy as np
from numba import njit, prange

from relrecall.probing.fitting.compiled import on_all_cores

ADAM_BLOCK = 512  # features whose values stay in the cache together
TILE = 4  # examples that share one read of the weights


@on_all_cores(fastmath=True, error_model="numpy")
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
    """The loss's gradient with respect to the logits, and to the bias."""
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
            of_class = gradient[c]
            for f in range(ADAM_BLOCK):
                of_class[f] += a0 * x0[f] + a1 * x1[f] + a2 * x2[f] + a3 * x3[f]


@njit(fastmath=True)
def _logits(x: Any, weight: Any, logits: Any) -> None:
    """Four examples by two classes at a time, so that eight sums stay in registers."""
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
