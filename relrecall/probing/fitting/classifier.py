"""A linear classifier on selected features, and what it reads from each head."""

import functools
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from relrecall.network.running.kernels import linear
from relrecall.probing.activations.features import Projection
from relrecall.probing.activations.selected import SelectedFeatures
from relrecall.probing.activations.store import ExampleFactors


@dataclass(frozen=True)
class Classifier:
    """`logits = weight @ (selected.values - centre) + bias`."""

    selected: SelectedFeatures
    weight: Float[Tensor, "class selected"]
    bias: Float[Tensor, " class"]
    centre: Float[Tensor, " selected"]

    @property
    def projection(self) -> Projection:
        return self.selected.projection

    def logits(self, rows: ExampleFactors) -> Float[Tensor, "example class"]:
        if self.projection.in_mlp:
            return linear(self.selected.values(rows) - self.centre, self.weight, self.bias)
        # Folding the weights through W_O once is cheaper than projecting every query.
        z = rows.whole(self.projection.source)
        return linear(z.flatten(1), self.directions.flatten(1), self.bias - self.weight @ self.centre)

    @functools.cached_property
    def directions(self) -> Float[Tensor, "class layer head d_head"]:
        """What each class's logit reads from `z`. Only for features outside the MLP."""
        return self.selected.pull_back(self.weight).contiguous()

    def head_offsets(self, support: ExampleFactors) -> Float[Tensor, "class layer head"]:
        """Return each head's share of `weight @ centre`, which a centring probe's attributions leave out."""
        runner = self.projection.runner
        is_centring = self.centre.any()  # on a device, asking would mean waiting
        if not self.projection.source or (is_centring.is_cpu and not is_centring):
            return self.weight.new_zeros(len(self.weight), runner.n_layers, runner.n_heads)
        return torch.where(is_centring, self.selected.mean_by_head(self.weight, support), 0)
