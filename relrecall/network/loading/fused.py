"""The bridge splits fused weights (QKV, or gate and up) once, into copies. This keeps those up to date."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from relrecall.errors import RelrecallError
from relrecall.network.loading.fingerprint import marks, unknown_code
from relrecall.network.running.network import Network

_SPLITTERS = {"split_qkv_matrix": ("q", "k", "v"), "split_gate_up_matrix": ("gate", "in")}
_FUSED_NAMES = ("c_attn", "query_key_value", "qkv_proj", "Wqkv", "W_pack", "gate_up_proj")


class SplitWeights:
    """The copies in one bridge. It has none to follow if its weights were processed."""

    def __init__(self, network: Network) -> None:
        is_split = network.wraps_module and not getattr(network.bridge, "compatibility_mode", False)
        self._layers = [
            (name, module, splitter)
            for name, module in network.module.named_modules()
            for splitter in _SPLITTERS
            if is_split and vars(module).get(splitter) is not None
        ]
        self._fused_marks = marks(self._fused())
        self._split_marks = marks(self._split_afresh())

    def copies(self) -> list[Tensor]:
        parts = [
            getattr(module, part) for _, module, splitter in self._layers for part in _SPLITTERS[splitter]
        ]
        return _weights([part.original_component for part in parts])

    def are_edited(self) -> bool:
        return marks(self.copies()) != self._split_marks

    def follow(self) -> None:
        """Carry any change of the fused weights over to their copies."""
        fused_marks = marks(self._fused())
        if fused_marks == self._fused_marks:
            return
        copies, fresh = self.copies(), self._split_afresh()
        fresh_marks = marks(fresh)
        for place, found in enumerate(marks(copies)):
            if fresh_marks[place] in (self._split_marks[place], found):
                continue
            if found != self._split_marks[place]:
                raise RelrecallError(
                    "A weight was edited both as a fused weight and through TransformerLens's copy of it. "
                    "Load the model again, and edit only one of the two."
                )
            copies[place].data = fresh[place].detach()
        self._split_marks = fresh_marks
        self._fused_marks = fused_marks

    def _split_afresh(self) -> list[Tensor]:
        with torch.random.fork_rng(devices=[]), torch.inference_mode(False):
            splits = [
                vars(module)[splitter](module.original_component) for _, module, splitter in self._layers
            ]
        return _weights([linear for split in splits for linear in split])

    def _fused(self) -> list[Tensor]:
        return [
            weight
            for name, module, _ in self._layers
            for weight in _fused_in(module.original_component, name)
        ]


def _fused_in(owner: Any, name: str) -> list[Tensor]:
    children = [child for child_name, child in owner.named_children() if child_name in _FUSED_NAMES]
    fused = [getattr(child, "original_component", child) for child in children]
    for module in fused:
        if list(module.children()) or unknown_code(module):
            raise RelrecallError(
                f"The fused weight of {name} is wrapped in a {type(module).__name__}, whose code "
                "TransformerLens would bypass. Fold the change into the weights, or give load_model the PeftModel."
            )
    return [weight for module in fused or [owner] for weight in module.parameters()]


def _weights(linears: Sequence[Any]) -> list[Tensor]:
    return [tensor for linear in linears for tensor in (linear.weight, linear.bias) if tensor is not None]
