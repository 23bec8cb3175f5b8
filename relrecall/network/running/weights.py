"""A block's weights, and the unembedding's, in the same form for every architecture."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn import functional
from transformers.activations import ACT2FN

from relrecall.network.running.kernels import linear
from relrecall.network.running.layers import NORMS
from relrecall.network.running.network import Network
from relrecall.network.running.precision import WIDENED_VALUES
from relrecall.runs.threads import Undo

# These equal the tanh form, which torch computes in one step.
_TANH_GELUS = ("gelu_new", "gelu_fast")
_PROBE_SIZE = 2.0**20  # large enough that a norm's epsilon does not show


class Norm(NamedTuple):
    """A norm whose scale is frozen."""

    gain: Float[Tensor, " d_model"]
    centres: bool

    def __call__(self, x: Float[Tensor, "*batch d_model"]) -> Float[Tensor, "*batch d_model"]:
        return self.gain * self.centred(x)

    def transposed(self, x: Float[Tensor, "*batch d_model"]) -> Float[Tensor, "*batch d_model"]:
        return self.centred(self.gain * x)

    def centred(self, x: Tensor) -> Tensor:
        return x - x.mean(-1, keepdim=True) if self.centres else x


class LayerWeights:
    """Views of the model's own weights; a half-precision model's are widened only when asked for."""

    def __init__(self, network: Network, layer: int) -> None:
        self._network = network
        self._layer = layer
        self._block = network.bridge.blocks[layer]
        self.has_heads = layer in network.layers.attention

    @functools.cached_property
    def device(self) -> torch.device:
        return next(self._block.parameters()).device

    @property
    def attention_scale(self) -> float:
        """Return the factor on the attention's output as it enters the residual stream, as Granite has one."""
        return getattr(self._block, "residual_contribution_scale", 1.0)

    @property
    def W_O(self) -> Float[Tensor, "head d_head d_model"]:
        return self.stored_W_O.float()

    @property
    def stored_W_O(self) -> Float[Tensor, "head d_head d_model"]:
        missing = self._network.d_head - self._own_W_O.shape[1]
        return functional.pad(self._own_W_O, (0, 0, 0, missing)) if missing > 0 else self._own_W_O

    @functools.cached_property
    def _own_W_O(self) -> Tensor:
        if self.has_heads:
            return self._network.layers.W_O(self._layer)
        return torch.zeros(self._network.n_heads, 0, self._network.d_model, device=self.device)

    @property
    def b_O(self) -> Tensor | float:
        bias = self._block.attn.b_O if self.has_heads else None
        return 0.0 if bias is None else bias.detach().float()

    @functools.cached_property
    def mlp_inputs(self) -> dict[str, Float[Tensor, "d_model d_mlp"]]:
        """Return `gate`, which feeds the activation function, and in a gated MLP `up`, which multiplies that."""
        mlp = self._block.mlp
        gate = getattr(mlp, "W_gate", None)
        if gate is None:
            return {"gate": mlp.W_in.detach()}
        return {"gate": gate.detach(), "up": mlp.W_in.detach()}

    @functools.cached_property
    def activation(self) -> Callable[[Tensor], Tensor]:
        name = self._network.bridge.cfg.act_fn
        if name == "relu":  # which is also what TransformerLens says when the configuration names none
            for attribute in ("act", "gelu_impl"):
                if hasattr(self._block.mlp, attribute):
                    return getattr(self._block.mlp, attribute).forward
        return ACT2FN["gelu_pytorch_tanh" if name in _TANH_GELUS else name].forward

    @functools.cached_property
    def norms(self) -> dict[str, Norm]:
        """Return the norms between the attention's output and the MLP, in order."""
        return {
            name: read_norm(self._network, getattr(self._block, name), self.device)[0]
            for name in norm_names(self._network)
            if hasattr(self._block, name)
        }

    @functools.cached_property
    def joint_norm(self) -> Norm:
        """Return one norm that does to a head's contribution what `norms` and `attention_scale` do together."""
        gain = torch.full([self._network.d_model], self.attention_scale, device=self.device)
        for norm in self.norms.values():
            gain = gain * norm.gain
        return Norm(gain, any(norm.centres for norm in self.norms.values()))


class Unembedding:
    """What makes logits of the last residual: any final norm, any projection (OPT-350m's), and `W_U`."""

    def __init__(self, network: Network) -> None:
        self._network = network
        self._W_U = network.bridge.W_U.detach()
        self.device = self._W_U.device
        self.bias = network.bridge.b_U.detach().to(self.device, torch.float32)
        self._final_norm = getattr(network.bridge, "ln_final", None)
        self._projection: Float[Tensor, "d_embedding d_model"] | None = None
        if hasattr(network.bridge, "project_out"):
            self._projection = network.bridge.project_out.weight.detach().to(self.device, torch.float32)
            self._final_norm = network.module.get_decoder().final_layer_norm  # the bridge leaves it out

    @functools.cached_property
    def norm(self) -> tuple[Norm, Float[Tensor, " d_model"]]:
        """Return the final norm and its bias. They change nothing in a model that has none."""
        if self._final_norm is None:
            ones = torch.ones(self._network.d_model, device=self.device)
            return Norm(gain=ones, centres=False), torch.zeros_like(ones)
        return read_norm(self._network, self._final_norm, self.device)

    @property
    def soft_cap(self) -> float | None:
        cap = getattr(self._network.bridge.cfg, "output_logits_soft_cap", None)
        return cap if cap and cap > 0 else None

    @functools.cached_property
    def mean_column(self) -> Float[Tensor, " d_model"]:
        return self._in_residual_space(self._W_U.mean(1, dtype=torch.float32))

    def columns(self, tokens: Int[Tensor, " token"]) -> Float[Tensor, "token d_model"]:
        return self._in_residual_space(self._W_U.T[tokens].float())

    def scale(self, residual: Float[Tensor, "*batch d_model"]) -> Float[Tensor, "*batch 1"]:
        """Return what the final norm divides by."""
        if self._final_norm is None:
            return torch.ones_like(residual[..., :1])
        norm, _ = self.norm
        return (norm.centred(residual).square().mean(-1, keepdim=True) + self._network.bridge.cfg.eps).sqrt()

    def project(self, x: Float[Tensor, "*batch d_model"]) -> Float[Tensor, "*batch vocab"]:
        """Return the logits of `x` without the norm, the bias or any cap."""
        x = x.to(self.device)
        if self._projection is not None:
            x = linear(x, self._projection)
        parts = self._W_U.T.split(max(1, WIDENED_VALUES // len(self._W_U)))
        return torch.cat([linear(x, part.float()) for part in parts], dim=-1)

    def _in_residual_space(self, column: Tensor) -> Tensor:
        return column if self._projection is None else column @ self._projection


def read_norm(network: Network, module: Any, device: torch.device) -> tuple[Norm, Float[Tensor, " d_model"]]:
    """Return a norm and its bias. They are measured, as architectures store gains differently (Gemma adds one)."""

    def read(undo: Undo) -> tuple[Norm, Tensor]:
        ones = torch.ones(network.d_model, device=device)
        signs = ones.clone()
        signs[1::2] = -1
        network.prepare(undo, in_float32=True)
        inputs = _PROBE_SIZE * torch.stack([signs, -signs, ones, -ones])
        plus, minus, constant, minus_constant = module(inputs[None])[0].float()
        erases_constants = (constant - minus_constant).norm() < 0.1 * (plus - minus).norm()
        return Norm(gain=(plus - minus) / 2 * signs, centres=bool(erases_constants)), (plus + minus) / 2

    return network.guarded(read)


def block_scales(network: Network) -> Float[Tensor, " layer"]:
    """Return the factor by which each block multiplies the whole residual stream as it ends, as Gemma 4's do."""
    if network.layers.ends_with_mlp:
        return torch.ones(network.n_layers, device=network.device)
    return torch.cat(
        [block.layer_scalar.to(network.device, torch.float32) for block in network.bridge.blocks]
    )


def scales_to_the_end(network: Network) -> Float[Tensor, " layer"]:
    """Return the factor with which each block's input, and all that it adds, reaches the last residual."""
    return block_scales(network).flip(0).cumprod(0).flip(0)


def norm_names(network: Network) -> tuple[str, ...]:
    return tuple(network.having(*NORMS))
