"""The features, projected on demand from the small factors that extraction keeps.

A head's contribution is `z @ W_O`. It is propagated into the same layer's MLP through the norm, with its
scale frozen, and through the MLP's Jacobian at the real pass. So every feature but `mlp` is linear in
`z` (or in `z_e1`, the subject token's term of `z`), and `pull_back` is that map's transpose.
"""

import math
from typing import Literal, NamedTuple

import torch
from einops import einsum
from jaxtyping import Float, Int
from torch import Tensor

from relrecall.errors import require_choice
from relrecall.network.runner import Runner
from relrecall.network.running.kernels import linear
from relrecall.probing.activations.capture import Factors
from relrecall.probing.activations.store import ExampleFactors
from relrecall.runs.transfers import upload

FeatureName = Literal["att_h", "z", "att_e1_h", "att_e1", "attention", "mlp_h", "mlp_e1_h", "mlp_e1", "mlp"]
Units = slice | Int[Tensor, " unit"]
EVERY_UNIT = slice(None)
CHUNK_VALUES = 2**25


class Feature(NamedTuple):
    source: str  # the factor that it is linear in; empty for the MLP's own activation
    in_mlp: bool
    per_head: bool
    through_W_O: bool = True


FEATURES = {
    "att_h": Feature("z", in_mlp=False, per_head=True),
    "z": Feature("z", in_mlp=False, per_head=True, through_W_O=False),
    "att_e1_h": Feature("z_e1", in_mlp=False, per_head=True),
    "att_e1": Feature("z_e1", in_mlp=False, per_head=False),
    "attention": Feature("z", in_mlp=False, per_head=False),
    "mlp_h": Feature("z", in_mlp=True, per_head=True),
    "mlp_e1_h": Feature("z_e1", in_mlp=True, per_head=True),
    "mlp_e1": Feature("z_e1", in_mlp=True, per_head=False),
    "mlp": Feature("", in_mlp=True, per_head=False),
}


def needed_factors(runner: Runner, name: str) -> tuple[str, ...]:
    """Return the factors behind a feature. Refuses a feature that would not be exact on this model."""
    require_choice("feature", name, FEATURES)
    source, in_mlp, *_ = FEATURES[name]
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
        self.source, self.in_mlp, self.per_head, self.through_W_O = FEATURES[name]
        width = runner.d_model if self.through_W_O else runner.d_head
        if self.in_mlp:
            width = runner.weights[0].mlp_inputs["gate"].shape[1]
        self.shape = (runner.n_layers, runner.n_heads if self.per_head else 1, width)
        # In a hybrid model, what comes from heads is zero in the other layers.
        self.layers = runner.attention_layers if self.source else range(runner.n_layers)
        self.size = math.prod(self.shape)

    def layer(
        self, factors: Factors, layer: int, units: Units = EVERY_UNIT, *, by_head: bool = False
    ) -> Float[Tensor, "example head unit"]:
        """Return one layer's values at `units`. A summed feature has one "head", unless `by_head`."""
        weights = self.runner.weights[layer]
        if not self.source:
            activation = weights.activation(factors["gate"][:, units])
            if "up" in factors:
                activation = activation * factors["up"][:, units]
            return activation[:, None]
        if not self.through_W_O:
            return factors[self.source][:, :, units]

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
            slope[:, None]
            * linear(normed, weights.mlp_inputs[name].T[_beside(normed, units)].float()).to(self.device)
            for name, slope in self.slopes(factors, layer, units).items()
        ]
        return sum(terms[1:], terms[0])

    def pull_back(
        self, factors: Factors, layer: int, direction: Float[Tensor, "example head unit"]
    ) -> Float[Tensor, "example head d_head"]:
        """Return the `u` for which `direction . feature` is the sum over heads of `z . u`."""
        if not self.through_W_O:
            return direction
        weights = self.runner.weights[layer]
        W_O = weights.W_O
        if self.in_mlp:
            terms = [
                linear((direction * slope[:, None]).to(W_O.device), weights.mlp_inputs[name].float())
                for name, slope in self.slopes(factors, layer, EVERY_UNIT).items()
            ]
            direction = weights.joint_norm.transposed(sum(terms[1:], terms[0]))
        direction = direction.to(W_O.device).expand(-1, len(W_O), -1)
        pulled = einsum(direction, W_O, "example head d_model, head d_head d_model -> example head d_head")
        return pulled.to(self.device)

    def everything(self, rows: ExampleFactors) -> Float[Tensor, "example layer head unit"]:
        values = torch.empty(len(rows), *self.shape, device=self.device)
        for layer in range(self.shape[0]):
            values[:, layer] = self.layer(rows.layer(layer), layer)
        return values

    def slopes(self, factors: Factors, layer: int, units: Units) -> dict[str, Float[Tensor, "example unit"]]:
        """Return how the MLP's activation moves with each of its pre-activations, over the norm's scale."""
        with torch.inference_mode(False), torch.enable_grad():
            gate = factors["gate"][:, units].clone().requires_grad_()
            activation = self.runner.weights[layer].activation(gate)
            (derivative,) = torch.autograd.grad(activation.sum(), gate)
        slopes = {"gate": derivative}
        if "up" in factors:
            slopes = {"gate": derivative * factors["up"][:, units], "up": activation.detach()}
        return {name: slope / factors["scale"] for name, slope in slopes.items()}


def _beside(tensor: Tensor, units: Units) -> Units:
    """Return the units on the tensor's device, which on a split model differs from layer to layer."""
    return units if isinstance(units, slice) else upload(units, tensor.device)
