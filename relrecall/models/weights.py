"""One block's weights, in the same form for every architecture."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor
from transformers.activations import ACT2FN

from relrecall.models.network import Network
from relrecall.runs.threads import Undo

# These equal the tanh form, which torch computes in one step.
_TANH_GELUS = ("gelu_new", "gelu_fast")
_PROBE_SIZE = 1024.0  # large enough that a norm's epsilon does not show


class Norm(NamedTuple):
    """A norm whose scale is frozen."""

    gain: Float[Tensor, " d_model"]
    centres: bool

    def __call__(self, x: Float[Tensor, "*batch d_model"]) -> Float[Tensor, "*batch d_model"]:
        return self.gain * self._centred(x)

    def transposed(self, x: Float[Tensor, "*batch d_model"]) -> Float[Tensor, "*batch d_model"]:
        return self._centred(self.gain * x)

    def _centred(self, x: Tensor) -> Tensor:
        return x - x.mean(-1, keepdim=True) if self.centres else x


class LayerWeights:
    """Views of the model's own weights; a half-precision model's are widened only when asked for."""

    def __init__(self, network: Network, layer: int) -> None:
        self._network = network
        self._block = network.lens.blocks[layer]

    @property
    def W_O(self) -> Float[Tensor, "head d_head d_model"]:
        return self.stored_W_O.float()

    @functools.cached_property
    def stored_W_O(self) -> Float[Tensor, "head d_head d_model"]:
        return self._block.attn.W_O.detach()

    @property
    def b_O(self) -> Tensor | float:
        bias = self._block.attn.b_O
        return 0.0 if bias is None else bias.detach().float()

    @functools.cached_property
    def mlp_inputs(self) -> dict[str, Float[Tensor, "d_model d_mlp"]]:
        """`gate` feeds the activation function. `up`, in a gated MLP, multiplies its output."""
        mlp = self._block.mlp
        gate = getattr(mlp, "W_gate", None)
        if gate is None:
            return {"gate": mlp.W_in.detach()}
        return {"gate": gate.detach(), "up": mlp.W_in.detach()}

    @functools.cached_property
    def activation(self) -> Callable[[Tensor], Tensor]:
        name = self._network.lens.cfg.act_fn
        return ACT2FN["gelu_pytorch_tanh" if name in _TANH_GELUS else name].forward

    @functools.cached_property
    def norms(self) -> dict[str, Norm]:
        """Those between the attention's output and the MLP, in order."""
        return {
            name: self._network.guarded(functools.partial(self._read, name))
            for name in norm_names(self._network)
        }

    @functools.cached_property
    def joint_norm(self) -> Norm:
        """What they do together to a head's contribution."""
        gain = torch.ones(self._network.d_model, device=self.stored_W_O.device)
        for norm in self.norms.values():
            gain = gain * norm.gain
        return Norm(gain, any(norm.centres for norm in self.norms.values()))

    def _read(self, name: str, undo: Undo) -> Norm:
        """From what the norm does, as architectures store gains differently (Gemma adds one to them)."""
        ones = torch.ones(self._network.d_model, device=self.stored_W_O.device)
        signs = ones.clone()
        signs[1::2] = -1
        self._network.prepare(undo, in_float32=True)
        inputs = _PROBE_SIZE * torch.stack([signs, -signs, ones, -ones])
        plus, minus, constant, minus_constant = getattr(self._block, name)(inputs[None])[0].float()
        erases_constants = (constant - minus_constant).norm() < 0.1 * (plus - minus).norm()
        return Norm(gain=(plus - minus) / 2 * signs, centres=bool(erases_constants))


def norm_names(network: Network) -> tuple[str, ...]:
    return tuple(name for name in ("ln1_post", "ln2") if network.has((name, 0)))
