"""The eight features, projected on demand from the small factors that extraction keeps.

A head's contribution is `z @ W_O`. It is propagated into the same layer's MLP through the norm, with its
scale frozen, and through the MLP's Jacobian at the real pass. So every feature but `mlp` is linear in
`z` (or in `z_e1`, the subject token's term of `z`), and `pull_back` is that map's transpose.
"""

import functools
import math
from collections.abc import Iterator
from typing import Literal, NamedTuple

import torch
from einops import einsum, rearrange
from jaxtyping import Float, Int
from torch import Tensor

from relrecall.errors import require_choice
from relrecall.models.identities import MLP_REASON
from relrecall.models.kernels import linear
from relrecall.models.model import Model
from relrecall.probing.capture import Factors
from relrecall.probing.store import Rows

FeatureName = Literal["att_h", "att_e1_h", "att_e1", "attention", "mlp_h", "mlp_e1_h", "mlp_e1", "mlp"]
CHUNK_VALUES = 2**25


class Feature(NamedTuple):
    source: str | None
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
    "mlp": Feature(None, in_mlp=True, per_head=False),
}


def needed_factors(model: Model, name: str) -> tuple[str, ...]:
    """The factors behind a feature. Refuses a feature that would not be exact on this model."""
    require_choice("feature", name, FEATURES)
    source, in_mlp, _ = FEATURES[name]
    abilities = model._abilities
    if source:
        abilities.require("heads", "its heads' contributions do not sum to the attention's output")
    if source == "z_e1":
        abilities.require("tokens", "its attention pattern and values do not give each head's output")
    if not in_mlp:
        return (str(source),)
    abilities.require("activation", f"{name} needs a dense MLP with a known activation function")
    if not source:
        return tuple(model._weights(0).mlp_inputs)
    abilities.require("propagation", f"{name} is undefined, as {MLP_REASON}")
    return (source, "scale", *model._weights(0).mlp_inputs)


class Projection:
    """One feature of one model. A flat feature index counts through (layer, head, unit)."""

    def __init__(self, model: Model, name: str) -> None:
        self.model, self.name = model, name
        self.factors = needed_factors(model, name)
        self.source, self.in_mlp, self.per_head = FEATURES[name]
        self._layers = [model._weights(layer) for layer in range(model.n_layers)]
        width = self._layers[0].mlp_inputs["gate"].shape[1] if self.in_mlp else model.d_model
        self.shape = (model.n_layers, model.n_heads if self.per_head else 1, width)
        self.size = math.prod(self.shape)

    def layer(
        self, factors: Factors, layer: int, units: slice | Tensor = slice(None), *, by_head: bool = False
    ) -> Float[Tensor, "example head unit"]:
        """One layer's values at `units`. A summed feature has one "head", unless `by_head`."""
        weights = self._layers[layer]
        if self.source is None:
            active = weights.activation(factors["gate"][:, units])
            return (active * factors["up"][:, units] if "up" in factors else active)[:, None]
        W_O = weights.W_O if self.in_mlp else weights.W_O[:, :, _on(units, weights.W_O.device)]
        z = factors[self.source].to(W_O.device)
        if self.per_head or by_head:
            values = einsum(z, W_O, "example head d_head, head d_head d_model -> example head d_model")
        else:
            values = linear(z.flatten(1), W_O.flatten(0, 1).T)[:, None]
        if not self.in_mlp:
            return values.to(self.model.device)
        gain, centres = self._norms[layer]
        normed = (values - values.mean(-1, keepdim=True) if centres else values) * gain
        return sum(  # type: ignore[return-value]
            linear(normed, weights.mlp_inputs[name].T[_on(units, normed.device)].float()).to(slope.device)
            * slope
            for name, slope in self._slopes(factors, layer, units).items()
        )

    def pull_back(
        self, factors: Factors, layer: int, direction: Float[Tensor, "example head unit"]
    ) -> Float[Tensor, "example head d_head"]:
        """The `u` for which `direction . feature` is the sum over heads of `z . u`."""
        weights = self._layers[layer]
        W_O = weights.W_O
        if self.in_mlp:
            gain, centres = self._norms[layer]
            direction = gain * sum(
                linear((direction * slope).to(W_O.device), weights.mlp_inputs[name].float())
                for name, slope in self._slopes(factors, layer, slice(None)).items()
            )
            direction = direction - direction.mean(-1, keepdim=True) if centres else direction
        direction = direction.to(W_O.device).expand(-1, len(W_O), -1)
        back = einsum(direction, W_O, "example head d_model, head d_head d_model -> example head d_head")
        return back.to(self.model.device)

    def fold(
        self, index: Int[Tensor, " selected"], weight: Float[Tensor, "class selected"]
    ) -> Float[Tensor, "class layer head d_head"]:
        """`pull_back` for `att_h` and `att_e1_h`, reading only the selected columns of `W_O`."""
        layers, heads, units = torch.unravel_index(index, self.shape)
        sizes = layers.bincount(minlength=self.shape[0]).tolist()
        by_head = weight[:, None] * (heads == torch.arange(self.shape[1], device=heads.device)[:, None])
        columns, folded = (units * self.shape[1] + heads).split(sizes), []
        for weights, own, chosen in zip(self._layers, by_head.split(sizes, 2), columns, strict=True):
            W_O = rearrange(weights.W_O, "head d_head d_model -> (d_model head) d_head")
            folded.append(own @ W_O.index_select(0, chosen.to(W_O.device)).to(own.device))
        return torch.stack(folded, dim=1)

    def chunks(self, rows: Rows, only_layer: int | None = None) -> Iterator[tuple[Tensor, Tensor]]:
        """[example, feature] values with their flat indices, in pieces of bounded size."""
        n_layers, n_heads, width = self.shape
        step = max(1, CHUNK_VALUES // (rows.count * n_heads))
        for layer in range(n_layers) if only_layer is None else [only_layer]:
            factors = rows[layer]
            index = torch.arange(n_heads * width, device=self.model.device).view(n_heads, width)
            for start in range(0, width, step):
                units = slice(start, start + step)
                yield (
                    self.layer(factors, layer, units).flatten(1),
                    layer * index.numel() + index[:, units].flatten(),
                )

    def everything(self, rows: Rows) -> Float[Tensor, "example layer head unit"]:
        values = torch.empty(rows.count, *self.shape, device=self.model.device)
        for layer in range(self.model.n_layers):
            values[:, layer] = self.layer(rows[layer], layer)
        return values

    def columns(self, rows: Rows, index: Int[Tensor, " selected"]) -> Float[Tensor, "example selected"]:
        """The features at the ascending flat `index`, computing only the units it names."""
        layers, heads, units = torch.unravel_index(index, self.shape)
        values = torch.empty(rows.count, len(index), device=self.model.device)
        step = max(1, CHUNK_VALUES // (rows.count * self.shape[1]))
        for layer in layers.unique().tolist():
            factors, here = rows[layer], (layers == layer).nonzero()[:, 0]
            for needed in units[here].unique().split(step):
                own = here[(units[here] >= needed[0]) & (units[here] <= needed[-1])]
                block = self.layer(factors, layer, needed)
                values[:, own] = block[:, heads[own], torch.searchsorted(needed, units[own])]
        return values

    @functools.cached_property
    def _norms(self) -> list[tuple[Tensor, bool]]:
        return [weights.norms(self.model._abilities.norms) for weights in self._layers]

    def _slopes(self, factors: Factors, layer: int, units: slice | Tensor) -> dict[str, Tensor]:
        """How the MLP's activation moves with each of its pre-activations, over the norm's scale."""
        with torch.inference_mode(False), torch.enable_grad():
            gate = factors["gate"][:, units].clone().requires_grad_()
            active = self._layers[layer].activation(gate)
            (derivative,) = torch.autograd.grad(active.sum(), gate)
        slopes = {"gate": derivative}
        if "up" in factors:
            slopes = {"gate": derivative * factors["up"][:, units], "up": active.detach()}
        return {name: (slope / factors["scale"])[:, None] for name, slope in slopes.items()}


def _on(units: slice | Tensor, device: torch.device) -> slice | Tensor:
    return units.to(device) if isinstance(units, Tensor) else units
