"""Causal tracing as it is defined: one hooked forward pass per cell. The oracle, and the fallback."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from relrecall.errors import require_choice, require_count
from relrecall.models.identities import record
from relrecall.models.model import Hook, Hooks, Model, Place
from relrecall.tracing.corruption import Corruption
from relrecall.tracing.query import Query

Kind = Literal["resid", "mlp", "attn"]
KINDS: tuple[Kind, ...] = ("resid", "mlp", "attn")


@dataclass(frozen=True)
class Restoration:
    """Which states are put back."""

    kind: Kind
    window: int
    subject_only: bool

    @classmethod
    def of(cls, model: Model, kind: Kind, window: int | None, subject_only: bool) -> "Restoration":
        require_choice("kind", kind, KINDS)
        if window is None:
            window = min(10, math.ceil(10 * model.n_layers / 48))  # ROME's 10 of 48 layers, in proportion
        require_count(window=window)
        return cls(kind, 1 if kind == "resid" else window, subject_only)

    def layers(self, layer: int, n_layers: int) -> range:
        return range(max(0, layer - self.window // 2), min(n_layers, layer + math.ceil(self.window / 2)))


class Probabilities(NamedTuple):
    clean: Float[Tensor, ""]
    corrupted: Float[Tensor, " sample"]
    restored: Float[Tensor, "sample token layer"]


def corrupting(tokens: Sequence[int], corruption: Tensor) -> dict[Place, Hook]:
    def add(residual: Tensor) -> Tensor:
        residual = residual.clone()
        residual[:, tokens] += corruption.to(residual)
        return residual

    return {("resid_pre", 0): add}


def restoring(tokens: Sequence[int], clean: Tensor) -> Hook:
    def put_back(state: Tensor) -> Tensor:
        state = state.clone()
        state[:, tokens] = clean
        return state

    return put_back


def trace_plainly(
    model: Model, query: Query, corruption: Corruption, restoration: Restoration
) -> Probabilities:
    kind, n_layers, samples = restoration.kind, model.n_layers, len(corruption)
    corrupt = corrupting(range(*query.subject), corruption)

    def probability(hooks: Hooks, batch: int) -> Float[Tensor, " sample"]:
        ids, target = [query.ids + query.target[:-1]] * batch, query.target
        scores = model._run(ids, hooks, logits_at=range(-len(target), 0), plain=True).log_softmax(-1)
        return scores[:, range(len(target)), target].sum(1).exp().cpu()

    clean: dict[Place, Tensor] = {}
    p_clean = probability(record(clean, ((kind, layer) for layer in range(n_layers))), 1)[0]
    tokens = query.rows(restoration.subject_only)
    p_restored = torch.empty(samples, len(tokens), n_layers)
    for row, token in enumerate(tokens):
        for layer in range(n_layers):
            places = [(kind, each) for each in restoration.layers(layer, n_layers)]
            restore = {place: restoring([token], clean[place][:, [token]]) for place in places}
            p_restored[:, row, layer] = probability(corrupt | restore, samples)
    return Probabilities(p_clean, probability(corrupt, samples), p_restored)
