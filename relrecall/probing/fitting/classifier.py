"""A linear classifier on selected features, and what it reads from each head."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from einops import einsum
from jaxtyping import Float, Int
from torch import Tensor

from relrecall.models.kernels import linear
from relrecall.probing.activations.features import CHUNK_VALUES, Projection
from relrecall.probing.activations.store import Rows


@dataclass(frozen=True)
class Classifier:
    """`logits = weight @ (features[index] - centre) + bias`."""

    projection: Projection
    index: Int[Tensor, " selected"]
    weight: Float[Tensor, "class selected"]
    bias: Float[Tensor, " class"]
    centre: Float[Tensor, " selected"]

    def logits(self, rows: Rows) -> Float[Tensor, "example class"]:
        if self.projection.in_mlp:
            return linear(self.projection.columns(rows, self.index) - self.centre, self.weight, self.bias)
        # Folding the weights through W_O once is cheaper than projecting every query.
        z = rows.whole(self.projection.source)
        return linear(z.flatten(1), self.directions.flatten(1), self.bias - self.weight @ self.centre)

    @functools.cached_property
    def directions(self) -> Float[Tensor, "class layer head d_head"]:
        """What each class's logit reads from `z`. Only for features outside the MLP."""
        if self.projection.per_head:
            return self.projection.fold(self.index, self.weight)
        layers = [self.projection.pull_back({}, layer, weight) for layer, weight in enumerate(self.layers())]
        return torch.stack(layers, dim=1)

    def layers(self) -> Iterator[Float[Tensor, "class head unit"]]:
        """The weights layer by layer, with zeros for the features not selected."""
        n_layers, n_heads, width = self.projection.shape
        layer_size = n_heads * width
        counts = (self.index // layer_size).bincount(minlength=n_layers).tolist()
        for index, weight in zip(self.index.split(counts), self.weight.split(counts, dim=1), strict=True):
            dense = self.weight.new_zeros(len(self.weight), layer_size)
            yield dense.index_copy_(1, index % layer_size, weight).view(-1, n_heads, width)

    def head_offsets(self, support: Rows) -> Float[Tensor, "class layer head"]:
        """Each head's share of `weight @ centre`, which a centring probe's attributions leave out."""
        projection, runner = self.projection, self.projection.runner
        if not projection.source or not self.centre.any():
            return self.weight.new_zeros(len(self.weight), runner.n_layers, runner.n_heads)
        if not projection.in_mlp:
            mean_z = support.whole(projection.source).mean(0)
            return einsum(
                self.directions, mean_z, "label layer head d_head, layer head d_head -> label layer head"
            )
        offsets = [
            (weight * self._mean_by_head(support, layer)).sum(-1)
            for layer, weight in enumerate(self.layers())
        ]
        return torch.stack(offsets, dim=1)

    def _mean_by_head(self, support: Rows, layer: int) -> Float[Tensor, "head unit"]:
        projection, factors = self.projection, support.layer(layer)
        examples_at_once = max(1, CHUNK_VALUES // (projection.runner.n_heads * projection.shape[2]))
        total = self.weight.new_zeros(())
        for start in range(0, len(support), examples_at_once):
            part = {name: factor[start : start + examples_at_once] for name, factor in factors.items()}
            total = total + projection.layer(part, layer, by_head=True).sum(0)
        return total / len(support)
