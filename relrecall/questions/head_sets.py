"""Which heads to ablate: in order, at some counts, and beside random ones."""

from collections.abc import Mapping, Sequence
from typing import TypeAlias

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from relrecall.errors import RelrecallError, require_count
from relrecall.network.editing.arguments import head_pairs
from relrecall.network.runner import Runner
from relrecall.network.sites import require_heads

Heads = Sequence[tuple[int, int]]
GivenHeads: TypeAlias = (
    Heads | pd.DataFrame | Mapping[str, Heads | pd.DataFrame]
)  # for all relations, or by relation


def all_heads(runner: Runner) -> Heads:
    return [(layer, head) for layer in runner.attention_layers for head in range(runner.n_heads)]


def ranked(runner: Runner, scores: Float[Tensor, "layer head"]) -> Heads:
    """All heads, from the highest score down."""
    by_layer = scores.tolist()
    return sorted(all_heads(runner), key=lambda head: -by_layer[head[0]][head[1]])


def given_heads(runner: Runner, heads: GivenHeads, relations: Sequence[str]) -> dict[str, Heads]:
    """Each relation's heads: from one list or table for all, or from a dict or a table of several relations."""
    if isinstance(heads, pd.DataFrame) and "relation" in heads and heads["relation"].nunique() > 1:
        heads = dict(iter(heads.groupby("relation")))
    by_relation = heads if isinstance(heads, Mapping) else dict.fromkeys(relations, heads)
    orders: dict[str, Heads] = {relation: head_pairs(by_relation.get(relation, ())) for relation in relations}
    for relation, order in orders.items():
        if not order:
            raise RelrecallError(f"heads names none for the relation {relation!r}. Give (layer, head) pairs.")
        require_heads(runner, order)
    return orders


def head_counts(
    counts: Sequence[int] | None, available: int, usual_most: int, *, are_given: bool
) -> list[int]:
    """The counts, ascending. By default they double, up to all the heads that were given, or else the usual most."""
    if counts is None:
        most = available if are_given else min(available, usual_most)
        return [*(2**power for power in range(usual_most.bit_length()) if 2**power < most), most]
    ascending = np.unique(counts).tolist()
    require_count(counts=min(ascending, default=0))
    if ascending[-1] > available:
        raise RelrecallError(
            f"{'The list' if are_given else 'The model'} has {available} heads. Lower counts."
        )
    return ascending


def head_mask(runner: Runner, heads: Heads) -> Bool[np.ndarray, "layer head"]:
    mask = np.zeros((runner.n_layers, runner.n_heads), dtype=bool)
    for head in heads:
        mask[head] = True
    return mask


def with_random_sets(
    runner: Runner, order: Heads, counts: list[int], random_sets: int, generator: np.random.Generator
) -> Bool[Tensor, "count set layer head"]:
    """For each count, the top heads, and then random sets that have as many in each layer."""
    tops = [head_mask(runner, order[:count]) for count in counts]
    sets = [[top, *(generator.permuted(top, axis=1) for _ in range(random_sets))] for top in tops]
    return torch.from_numpy(np.array(sets))
