"""Ranking features by their average precision (AP) for each class on the support set."""

from collections.abc import Iterable
from typing import Literal

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from relrecall.probing.compiled import counted_ap

Ties = Literal["effect", "index"]
TIES = ("effect", "index")
MAX_COUNTED_EXAMPLES = 2048  # counting is quadratic in the examples
SORTED_VALUES = 2**22


def average_precision(
    values: Float[Tensor, "example feature"], labels: Int[Tensor, " example"]
) -> Float[Tensor, "class feature"]:
    """AP of each class against the rest. `labels` ascend.

    Sums are taken in float64 and rounded to float32, so that equal APs compare equal.
    """
    if values.is_cpu and len(values) <= MAX_COUNTED_EXAMPLES:
        bounds = np.concatenate([[0], labels.bincount().cumsum(0).numpy()])
        return torch.from_numpy(counted_ap(values.contiguous().numpy(), bounds))
    return torch.cat([sorted_ap(part, labels) for part in values.split(SORTED_VALUES // len(values), 1)], 1)


def sorted_ap(
    values: Float[Tensor, "example feature"], labels: Int[Tensor, " example"]
) -> Float[Tensor, "class feature"]:
    def at_or_above(own: Tensor) -> Tensor:
        return own.shape[1] - torch.searchsorted(own.sort().values, own.contiguous())

    by_feature = values.T.contiguous()
    everyone = at_or_above(by_feature)
    members = [labels == label for label in labels.unique()]
    precise = widest(values.device)
    return torch.stack(
        [(at_or_above(by_feature[:, own]).to(precise) / everyone[:, own]).mean(1) for own in members]
    ).float()


def rank_features(
    chunks: Iterable[tuple[Float[Tensor, "example feature"], Int[Tensor, " feature"]]],
    labels: Int[Tensor, " example"],
    count: int,
    ties: Ties,
) -> Int[Tensor, "class count"]:
    """Each class's best `count` features, best first: by AP, then effect size, then lowest index."""
    best: dict[int, tuple[Tensor, Tensor]] = {}
    for values, index in chunks:
        for label, ap in enumerate(average_precision(values, labels)):
            contenders = _at_least_kth(ap, count)
            key = ap[contenders].view(torch.int32).long() << 32
            if ties == "effect":
                key += _ordered_bits(effect_size(values.index_select(1, contenders), labels == label))
            own = index[contenders]
            if label in best:
                key, own = torch.cat([best[label][0], key]), torch.cat([best[label][1], own])
                by_index = own.argsort()
                key, own = key[by_index], own[by_index]
            order = key.argsort(descending=True, stable=True)[:count]
            best[label] = key[order], own[order]
    return torch.stack([own for _, own in best.values()])


def effect_size(values: Float[Tensor, "example feature"], in_class: Tensor) -> Float[Tensor, " feature"]:
    """(class mean - mean) / standard deviation; zero for a constant feature."""
    centred = values.to(widest(values.device), copy=True)
    centred -= centred.mean(0)
    lead = centred[in_class].mean(0)
    return (lead / centred.square_().mean(0).sqrt()).nan_to_num(0, 0, 0).float()


def widest(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64


def _at_least_kth(scores: Tensor, count: int) -> Tensor:
    count = min(count, len(scores))
    if scores.is_cpu:  # NumPy's partition is vectorised, and several times faster than torch's
        array = scores.numpy()
        return torch.from_numpy(np.flatnonzero(array >= np.partition(array, -count)[-count]))
    return (scores >= scores.topk(count).values[-1]).nonzero()[:, 0]


def _ordered_bits(values: Tensor) -> Tensor:
    """Integers within 32 bits that sort as the float32 values do."""
    magnitude = values.abs().view(torch.int32).long()
    return 2**31 + torch.where(values < 0, -magnitude, magnitude)
