"""A forward pass as data: what goes in, what is changed on the way, and what comes out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from transformers import DynamicCache

from relrecall.models.running.places import Place

Ids = tuple[int, ...]
BATCH_TOKENS = 1024


class Patch(NamedTuple):
    """`apply` returns a new state, or None if it only looks. It never changes its argument."""

    place: Place
    apply: Callable[[Tensor], Tensor | None]


class Past(DynamicCache):
    """Keys and values. Once frozen, passes of any batch size read them and add nothing."""

    is_frozen = False

    def freeze(self) -> None:
        self.is_frozen = True

    def update(self, keys: Tensor, values: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
        if not self.is_frozen:
            return super().update(keys, values, layer_idx, *args, **kwargs)
        layer = self.layers[layer_idx]
        return tuple(
            torch.cat([earlier.expand(len(new), -1, -1, -1), new], dim=2)
            for earlier, new in ((layer.keys, keys), (layer.values, values))
        )


class Packing(NamedTuple):
    """Several sequences laid end to end. It needs the `packing` invariant."""

    positions: Int[Tensor, " token"]
    visible: Bool[Tensor, "token key"]


class Resume(NamedTuple):
    """Skip the blocks below `layer`, which gets `residual` instead."""

    layer: int
    residual: Float[Tensor, "batch token d_model"]


class Shortcuts(NamedTuple):
    past: Past | None = None
    packing: Packing | None = None
    resume: Resume | None = None


@dataclass(frozen=True)
class Pass:
    """At each place, the model's edits act first, then `patches` in their order, and then it is recorded.

    Attributes:
        tokens: [batch, token] ids.
        patches: Changes to states.
        record: States to return.
        logits_at: The tokens to unembed. With none, the pass ends at the last place that it needs.
        shortcuts: Work that it may skip.
        mode: "plain" leaves every module its own arithmetic. "gradient" keeps the graph.
    """

    tokens: Int[Tensor, "batch token"] | Sequence[Sequence[int]]
    patches: Sequence[Patch] = ()
    record: Sequence[Place] = ()
    logits_at: Sequence[int] = ()
    shortcuts: Shortcuts = Shortcuts()  # noqa: RUF009 (it is immutable)
    mode: Literal["fast", "plain", "gradient"] = "fast"


class Output(NamedTuple):
    logits: Float[Tensor, "batch kept vocab"]  # float32, and empty if none were asked for
    states: dict[Place, Tensor]
