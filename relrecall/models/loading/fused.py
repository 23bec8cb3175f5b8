"""The bridge splits fused weights (QKV, or gate and up) once, into copies. This keeps those up to date."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from relrecall.errors import RelrecallError
from relrecall.models.loading.fingerprint import mark, marks, unknown_code
from relrecall.models.running.network import Network

_SPLITTERS = {"split_qkv_matrix": ("q", "k", "v"), "split_gate_up_matrix": ("gate", "in")}
_FUSED_NAMES = ("c_attn", "query_key_value", "qkv_proj", "Wqkv", "W_pack", "gate_up_proj")


class FusedLayer:
    def __init__(self, name: str, owner: nn.Module, split: Callable[..., Any], parts: Sequence[Any]) -> None:
        self._name, self._owner, self._split, self._parts = name, owner, split, parts
        self._fused_marks: list[str] = []
        self._split_marks = marks(self.copies())

    def fused_weights(self) -> list[Tensor]:
        fused = self._fused_modules()
        self._require_bare(fused)
        return [weight for module in fused for weight in module.parameters()]

    def follow(self, fused_marks: list[str]) -> None:
        if fused_marks == self._fused_marks:
            return
        with torch.random.fork_rng(devices=[]), torch.inference_mode(False):
            fresh = _weights(self._split(self._owner))
        is_first_look = not self._fused_marks
        for place, (copy, new) in enumerate(zip(self.copies(), fresh, strict=True)):
            new_mark = mark(new)
            if new_mark != self._split_marks[place] and not is_first_look:
                if mark(copy) not in (self._split_marks[place], new_mark):
                    raise RelrecallError(
                        f"{self._name} was edited both as a fused weight and through TransformerLens's copy of it. "
                        "Load the model again, and edit only one of the two."
                    )
                copy.data = new.detach()
            self._split_marks[place] = new_mark
        self._fused_marks = fused_marks

    @property
    def has_edited_copies(self) -> bool:
        return any(
            mark(copy) != split and not self._is_view(copy)
            for copy, split in zip(self.copies(), self._split_marks, strict=True)
        )

    def _is_view(self, copy: Tensor) -> bool:
        fused = [weight for module in self._fused_modules() for weight in module.parameters()]
        return copy.untyped_storage().data_ptr() in {weight.untyped_storage().data_ptr() for weight in fused}

    def copies(self) -> list[Tensor]:
        return _weights([part.original_component for part in self._parts])

    def _fused_modules(self) -> list[nn.Module]:
        modules = [module for name, module in self._owner.named_children() if name in _FUSED_NAMES]
        return [getattr(module, "original_component", module) for module in modules or [self._owner]]

    def _require_bare(self, fused: Sequence[nn.Module]) -> None:
        for module in fused:
            has_parts = next(module.children(), None) is not None
            if module is not self._owner and (has_parts or unknown_code(module)):
                raise RelrecallError(
                    f"The fused weight of {self._name} is wrapped in a {type(module).__name__}, whose code "
                    "TransformerLens would bypass. Fold the change into the weights, or give load_model the PeftModel."
                )


def follow(layers: Sequence[FusedLayer]) -> None:
    """Carry any change of the fused weights over to their copies."""
    weights = [layer.fused_weights() for layer in layers]
    remaining = iter(marks([weight for of_layer in weights for weight in of_layer]))
    for layer, of_layer in zip(layers, weights, strict=True):
        layer.follow([next(remaining) for _ in of_layer])


def fused_layers(network: Network) -> list[FusedLayer]:
    """None if the weights were processed, as the copies are then the only ones in use."""
    if not network.wraps_module or getattr(network.bridge, "compatibility_mode", False):
        return []
    return [
        FusedLayer(
            name, module.original_component, vars(module)[splitter], [getattr(module, part) for part in parts]
        )
        for name, module in network.module.named_modules()
        for splitter, parts in _SPLITTERS.items()
        if vars(module).get(splitter) is not None
    ]


def _weights(linears: Sequence[Any]) -> list[Tensor]:
    return [tensor for linear in linears for tensor in (linear.weight, linear.bias) if tensor is not None]
