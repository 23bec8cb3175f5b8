"""One block's weights, in the same form for every architecture."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn import functional

_tanh_gelu = functools.partial(functional.gelu, approximate="tanh")
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_new": _tanh_gelu,
    "gelu_fast": _tanh_gelu,
    "gelu_pytorch_tanh": _tanh_gelu,
}


class LayerWeights:
    """Views of the model's own weights; a half-precision model's are widened only when asked for."""

    def __init__(self, block: Any, config: Any) -> None:
        self._block = block
        self._config = config

    @property
    def W_O(self) -> Float[Tensor, "head d_head d_model"]:
        return self._stored_W_O.float()

    @functools.cached_property
    def _stored_W_O(self) -> Tensor:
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

    @property
    def activation(self) -> Callable[[Tensor], Tensor]:
        return ACTIVATIONS[self._config.act_fn]

    def norms(self, names: tuple[str, ...]) -> tuple[Float[Tensor, " d_model"], bool]:
        """The product of the named norms' gains, and whether they centre their input.

        Both are read from what the norms do, as architectures store them differently (Gemma adds one).
        """
        like = self._stored_W_O
        gain, centres = torch.ones(self._config.d_model, device=like.device), False
        signs = 1 - 2 * (torch.arange(len(gain), device=like.device) % 2)
        inputs = 128 * torch.stack([signs, -signs, signs.abs(), -signs.abs()])[None].to(like.dtype)
        for name in names:
            with torch.no_grad():
                plus, minus, ones, minus_ones = getattr(self._block, name)(inputs)[0].float()
            gain = gain * (plus - minus) / 2 * signs
            centres |= bool((ones - minus_ones).norm() < 0.1 * (plus - minus).norm())
        return gain, centres
