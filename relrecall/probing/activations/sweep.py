"""Every value of a feature, for many examples, in pieces that are small enough to stay in the cache."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from relrecall.network.running.kernels import linear
from relrecall.probing.activations.capture import Factors
from relrecall.probing.activations.features import Projection
from relrecall.runs.transfers import upload

MOST_UNITS = 1024


class Chunk(NamedTuple):
    values: Float[Tensor, "head example unit"]
    first: int  # the flat index of its first feature
    head_stride: int  # from there to the next head's first

    def features(self) -> Tensor:
        """Return the flat indices, as [head, unit]."""
        n_heads, _, n_units = self.values.shape
        heads, units = (torch.arange(count, device=self.values.device) for count in (n_heads, n_units))
        return self.first + self.head_stride * heads[:, None] + units


class Gatherer:
    """Collects `values`, [probe, example, selected], from the chunks of a sweep. Zeros follow a probe's features.

    Each probe has an ascending index of features, and its examples are `rows` of a chunk.
    """

    def __init__(
        self, projection: Projection, indexes: Sequence[np.ndarray], rows: Int[np.ndarray, "probe example"]
    ) -> None:
        features = padded(indexes, projection.size)
        # With these offsets all probes' features ascend, so that one search finds those in a chunk.
        self._offsets = (projection.size + 1) * np.arange(len(rows))[:, None]
        self._ascending = (self._offsets + features).ravel()
        self._features = upload(features.flatten(), projection.device)
        self._rows = upload(rows, projection.device)
        self._by_feature = torch.zeros(features.size, rows.shape[1], device=projection.device)
        self.values = self._by_feature.view(*features.shape, -1).mT

    def offer(self, chunk: Chunk) -> None:
        n_heads, _, n_units = chunk.values.shape
        firsts = (self._offsets + chunk.first + chunk.head_stride * np.arange(n_heads)).ravel()
        starts, stops = self._ascending.searchsorted([firsts, firsts + n_units])
        counts = stops - starts
        if not counts.any():
            return
        in_ranges = np.arange(counts.sum()) + (stops - counts.cumsum()).repeat(counts)
        places = upload(in_ranges, chunk.values.device)
        within = self._features[places, None] - chunk.first
        rows = self._rows[places // self.values.shape[2]]
        self._by_feature[places] = chunk.values[within // chunk.head_stride, rows, within % chunk.head_stride]


def padded(arrays: Sequence[np.ndarray], filler: int) -> np.ndarray:
    """Return the arrays as the rows of a matrix, with `filler` after the shorter ones."""
    matrix = np.full((len(arrays), max(map(len, arrays))), filler)
    for row, array in zip(matrix, arrays, strict=True):
        row[: len(array)] = array
    return matrix


def is_worth_composing(projection: Projection, n_examples: int) -> bool:
    """Composing `W_O` with the MLP's input weights costs as much as passing `d_head` examples through both.

    Each example then takes `d_head / d_model` of the arithmetic.
    """
    return projection.in_mlp and projection.per_head and n_examples > projection.runner.d_head


def layer_chunks(
    projection: Projection, factors: Factors, layer: int, size: int, *, composed: bool
) -> Iterator[Chunk]:
    """Yield one layer's values, about `size` at a time."""
    _, n_heads, width = projection.shape
    n_examples = len(next(iter(factors.values())))
    if projection.per_head and projection.through_W_O and (composed or not projection.in_mlp):
        yield from _head_by_head(projection, factors, layer, size)
        return
    # Larger pieces, as each repeats the product with W_O. Multiples of eight are ranked faster.
    n_units = max(1, 4 * size // (n_examples * n_heads) // 8 * 8)
    for unit in range(0, width, n_units):
        values = projection.layer(factors, layer, slice(unit, unit + n_units))
        yield Chunk(values.transpose(0, 1).contiguous(), layer * n_heads * width + unit, width)


def _head_by_head(projection: Projection, factors: Factors, layer: int, size: int) -> Iterator[Chunk]:
    _, n_heads, width = projection.shape
    z = factors[projection.source].transpose(0, 1).contiguous()  # [head, example, d_head]
    n_examples = z.shape[1]
    n_units = min(MOST_UNITS, _power_of_two_within(size // n_examples))
    heads_at_once = max(1, size // (n_examples * min(n_units, width)))
    weights = projection.runner.weights[layer]
    W_O = weights.joint_norm(weights.W_O).contiguous() if projection.in_mlp else weights.W_O

    for unit in range(0, width, n_units):
        units = slice(unit, unit + n_units)
        if projection.in_mlp:
            slopes = projection.slopes(factors, layer, units)
            readers = {
                name: linear(W_O, weights.mlp_inputs[name].T[units].float()).to(z.device) for name in slopes
            }
        else:
            readers = {"contribution": W_O[:, :, units].to(z.device)}
        for head in range(0, n_heads, heads_at_once):
            heads = slice(head, head + heads_at_once)
            products = {name: torch.bmm(z[heads], reader[heads]) for name, reader in readers.items()}
            values = _weighted_sum(products, slopes) if projection.in_mlp else products["contribution"]
            yield Chunk(values, (layer * n_heads + head) * width + unit, width)


def _power_of_two_within(limit: int) -> int:
    return 1 << (max(1, limit).bit_length() - 1)


def _weighted_sum(
    changes: dict[str, Tensor], slopes: dict[str, Tensor]
) -> Float[Tensor, "head example unit"]:
    """In place, as this is bound by memory."""
    total = changes["gate"].mul_(slopes["gate"])
    return total.addcmul_(changes["up"], slopes["up"]) if "up" in changes else total
