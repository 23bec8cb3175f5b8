"""The eight features, projected on demand from the small factors that extraction keeps.

A head's contribution is `z @ W_O`. It is propagated into the same layer's MLP through the norm, with its
scale frozen, and through the MLP's Jacobian at the real pass. So every feature but `mlp` is linear in
`z` (or in `z_e1`, the subject token's term of `z`), and `pull_back` is that map's transpose.
"""

import math
from collections.abc import Iterator
from typing import Literal, NamedTuple

import torch
from einops import einsum, rearrange
from jaxtyping import Float, Int
from torch import Tensor

from relrecall.errors import require_choice
from relrecall.models.kernels import linear
from relrecall.models.runner import Runner
from relrecall.probing.activations.capture import Factors
from relrecall.probing.activations.store import Rows

FeatureName = Literal["att_h", "att_e1_h", "att_e1", "attention", "mlp_h", "mlp_e1_h", "mlp_e1", "mlp"]
Units = slice | Int[Tensor, " unit"]
EVERY_UNIT = slice(None)
CHUNK_VALUES = 2**25


class Feature(NamedTuple):
    source: str  # the factor that it is linear in; empty for the MLP's own activation
    in_mlp: bool
    per_head: bool


FEATURES = {
    "att_h": Feature("z", in_mlp=False, per_head=True),
    "att_e1_h": Feature("z_e1", in_mlp=False, per_head=True),
    "att_e1": Feature("z_e1", in_mlp=False, per_head=False),
    "attention": Feature("z", in_mlp=False, per_head=False),
    "mlp_h": Feature("z", in_mlp=True, per_head=True),
    "mlp_e1_h": Feature("z_e1", in_mlp=True, per_head=True),
    "mlp_e1": Feature("z_e1", in_mlp=True, per_head=False),
    "mlp": Feature("", in_mlp=True, per_head=False),
}


class Chunk(NamedTuple):
    values: Float[Tensor, "example feature"]
    index: Int[Tensor, " feature"]  # type: ignore[assignment]


def needed_factors(runner: Runner, name: str) -> tuple[str, ...]:
    """The factors behind a feature. Refuses a feature that would not be exact on this model."""
    require_choice("feature", name, FEATURES)
    source, in_mlp, _ = FEATURES[name]
    if source:
        runner.require("heads", name)
    if source == "z_e1":
        runner.require("tokens", name)
    if not in_mlp:
        return (source,)
    runner.require("activation", name)
    pre_activations = tuple(runner.weights[0].mlp_inputs)
    if not source:
        return pre_activations
    runner.require("propagation", name)
    return (source, "scale", *pre_activations)


class Projection:
    """One feature of one model. A flat feature index counts through (layer, head, unit)."""

    def __init__(self, runner: Runner, name: str) -> None:
        self.runner, self.name, self.device = runner, name, runner.device
        self.factors = needed_factors(runner, name)
        self.source, self.in_mlp, self.per_head = FEATURES[name]
        width = runner.weights[0].mlp_inputs["gate"].shape[1] if self.in_mlp else runner.d_model
        self.shape = (runner.n_layers, runner.n_heads if self.per_head else 1, width)
        self.size = math.prod(self.shape)

    def layer(
        self, factors: Factors, layer: int, units: Units = EVERY_UNIT, *, by_head: bool = False
    ) -> Float[Tensor, "example head unit"]:
        """One layer's values at `units`. A summed feature has one "head", unless `by_head`."""
        weights = self.runner.weights[layer]
        if not self.source:
            activation = weights.activation(factors["gate"][:, units])
            if "up" in factors:
                activation = activation * factors["up"][:, units]
            return activation[:, None]

        W_O = weights.W_O if self.in_mlp else weights.W_O[:, :, _beside(weights.W_O, units)]
        z = factors[self.source].to(W_O.device)
        if self.per_head or by_head:
            contributions = einsum(z, W_O, "example head d_head, head d_head d_model -> example head d_model")
        else:
            contributions = linear(z.flatten(1), W_O.flatten(0, 1).T)[:, None]
        if not self.in_mlp:
            return contributions.to(self.device)

        normed = weights.joint_norm(contributions)
        terms = [
            slope * linear(normed, weights.mlp_inputs[name].T[_beside(normed, units)].float()).to(self.device)
            for name, slope in self._slopes(factors, layer, units).items()
        ]
        return sum(terms[1:], terms[0])

    def pull_back(
        self, factors: Factors, layer: int, direction: Float[Tensor, "example head unit"]
    ) -> Float[Tensor, "example head d_head"]:
        """The `u` for which `direction . feature` is the sum over heads of `z . u`."""
        weights = self.runner.weights[layer]
        W_O = weights.W_O
        if self.in_mlp:
            terms = [
                linear((direction * slope).to(W_O.device), weights.mlp_inputs[name].float())
                for name, slope in self._slopes(factors, layer, EVERY_UNIT).items()
            ]
            direction = weights.joint_norm.transposed(sum(terms[1:], terms[0]))
        direction = direction.to(W_O.device).expand(-1, len(W_O), -1)
        pulled = einsum(direction, W_O, "example head d_model, head d_head d_model -> example head d_head")
        return pulled.to(self.device)

    def fold(
        self, index: Int[Tensor, " selected"], weight: Float[Tensor, "class selected"]
    ) -> Float[Tensor, "class layer head d_head"]:
        """`pull_back` for `att_h` and `att_e1_h`, reading only the selected columns of `W_O`."""
        n_layers, n_heads, _ = self.shape
        layers, heads, units = torch.unravel_index(index, self.shape)
        layer_sizes = layers.bincount(minlength=n_layers).tolist()
        is_of_head = heads == torch.arange(n_heads, device=self.device)[:, None]
        weights_by_head = (weight[:, None] * is_of_head).split(layer_sizes, dim=2)  # [class, head, selected]
        columns = (units * n_heads + heads).split(layer_sizes)
        folded = []
        for layer in range(n_layers):
            W_O = rearrange(self.runner.weights[layer].W_O, "head d_head d_model -> (d_model head) d_head")
            selected = W_O.index_select(0, columns[layer].to(W_O.device))
            folded.append(weights_by_head[layer] @ selected.to(self.device))
        return torch.stack(folded, dim=1)

    def chunks(self, rows: Rows, only_layer: int | None = None) -> Iterator[Chunk]:
        """All the features, in pieces of bounded size."""
        n_layers, n_heads, width = self.shape
        units_at_once = max(1, CHUNK_VALUES // (len(rows) * n_heads))
        index_in_layer = torch.arange(n_heads * width, device=self.device).view(n_heads, width)
        for layer in range(n_layers) if only_layer is None else [only_layer]:
            factors = rows.layer(layer)
            for start in range(0, width, units_at_once):
                units = slice(start, start + units_at_once)
                index = layer * n_heads * width + index_in_layer[:, units].flatten()
                yield Chunk(self.layer(factors, layer, units).flatten(1), index)

    def everything(self, rows: Rows) -> Float[Tensor, "example layer head unit"]:
        values = torch.empty(len(rows), *self.shape, device=self.device)
        for layer in range(self.shape[0]):
            values[:, layer] = self.layer(rows.layer(layer), layer)
        return values

    def columns(self, rows: Rows, index: Int[Tensor, " selected"]) -> Float[Tensor, "example selected"]:
        """The features at the ascending flat `index`, computing only the units that it names."""
        layers, heads, units = torch.unravel_index(index, self.shape)
        values = torch.empty(len(rows), len(index), device=self.device)
        units_at_once = max(1, CHUNK_VALUES // (len(rows) * self.shape[1]))
        for layer in layers.unique().tolist():
            factors, in_layer = rows.layer(layer), (layers == layer).nonzero()[:, 0]
            for needed in units[in_layer].unique().split(units_at_once):
                served = in_layer[torch.isin(units[in_layer], needed)]
                block = self.layer(factors, layer, needed)
                values[:, served] = block[:, heads[served], torch.searchsorted(needed, units[served])]
        return values

    def _slopes(
        self, factors: Factors, layer: int, units: Units
    ) -> dict[str, Float[Tensor, "example 1 unit"]]:
        """How the MLP's activation moves with each of its pre-activations, over the norm's scale."""
        with torch.inference_mode(False), torch.enable_grad():
            gate = factors["gate"][:, units].clone().requires_grad_()
            activation = self.runner.weights[layer].activation(gate)
            (derivative,) = torch.autograd.grad(activation.sum(), gate)
        slopes = {"gate": derivative}
        if "up" in factors:
            slopes = {"gate": derivative * factors["up"][:, units], "up": activation.detach()}
        return {name: (slope / factors["scale"])[:, None] for name, slope in slopes.items()}


def _beside(tensor: Tensor, units: Units) -> Units:
    """On a split model, each layer's weights may be on another device."""
    return units if isinstance(units, slice) else units.to(tensor.device)
