"""Ranking features by their average precision (AP) for each class on the support set."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from relrecall.probing.fitting.counting import counted_ap

Ties = Literal["effect", "index"]
TIES = ("effect", "index")
MAX_COUNTED_EXAMPLES = 2048  # counting is quadratic in the examples
SORTED_VALUES = 2**22


class _Leaders(NamedTuple):
    """One class's best features so far, best first."""

    keys: Int[Tensor, " count"]
    features: Int[Tensor, " count"]


def average_precision(
    values: Float[Tensor, "example feature"], labels: Int[Tensor, " example"]
) -> Float[Tensor, "class feature"]:
    """AP of each class against the rest. `labels` ascend.

    Sums are taken in float64 and rounded to float32, so that equal APs compare equal.
    """
    if values.is_cpu and len(values) <= MAX_COUNTED_EXAMPLES:
        bounds = np.concatenate([[0], labels.bincount().cumsum(0).numpy()])
        return torch.from_numpy(counted_ap(values.contiguous().numpy(), bounds))
    parts = values.split(SORTED_VALUES // len(values), dim=1)
    return torch.cat([sorted_ap(part, labels) for part in parts], dim=1)


def sorted_ap(
    values: Float[Tensor, "example feature"], labels: Int[Tensor, " example"]
) -> Float[Tensor, "class feature"]:
    def count_at_or_above(group: Float[Tensor, "feature example"]) -> Tensor:
        return group.shape[1] - torch.searchsorted(group.sort().values, group.contiguous())

    by_feature = values.T.contiguous()
    among_all = count_at_or_above(by_feature)
    scores = []
    for label in labels.unique():
        in_class = labels == label
        among_class = count_at_or_above(by_feature[:, in_class]).to(widest(values.device))
        scores.append((among_class / among_all[:, in_class]).mean(1))
    return torch.stack(scores).float()


def rank_features(
    chunks: Iterable[tuple[Float[Tensor, "example feature"], Int[Tensor, " feature"]]],
    labels: Int[Tensor, " example"],
    count: int,
    ties: Ties,
) -> Int[Tensor, "class count"]:
    """Each class's best `count` features, best first: by AP, then effect size, then lowest index."""
    leaders: dict[int, _Leaders] = {}
    for values, index in chunks:
        for label, ap in enumerate(average_precision(values, labels)):
            contenders = _at_least_kth(ap, count)
            tie_breaker = torch.zeros_like(ap[contenders])
            if ties == "effect":
                tie_breaker = effect_size(values.index_select(1, contenders), labels == label)
            entrants = _Leaders(_sort_key(ap[contenders], tie_breaker), index[contenders])
            leaders[label] = _best([leaders[label], entrants] if label in leaders else [entrants], count)
    return torch.stack([best.features for best in leaders.values()])


def effect_size(
    values: Float[Tensor, "example feature"], in_class: Bool[Tensor, " example"]
) -> Float[Tensor, " feature"]:
    """(class mean - mean) / standard deviation; zero for a constant feature."""
    centred = values.to(widest(values.device), copy=True)
    centred -= centred.mean(0)
    lead = centred[in_class].mean(0)
    return (lead / centred.square_().mean(0).sqrt()).nan_to_num(0, 0, 0).float()


def widest(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64


def _best(groups: list[_Leaders], count: int) -> _Leaders:
    keys, features = (torch.cat(column) for column in zip(*groups, strict=True))
    by_index = features.argsort()
    order = by_index[keys[by_index].argsort(descending=True, stable=True)[:count]]
    return _Leaders(keys[order], features[order])


def _at_least_kth(scores: Tensor, count: int) -> Tensor:
    """The places of the `count` highest scores, and of all that tie with the last."""
    count = min(count, len(scores))
    if scores.is_cpu:  # NumPy's partition is vectorised, and several times faster than torch's
        array = scores.numpy()
        return torch.from_numpy(np.flatnonzero(array >= np.partition(array, -count)[-count]))
    return (scores >= scores.topk(count).values[-1]).nonzero()[:, 0]


def _sort_key(first: Tensor, second: Tensor) -> Tensor:
    """Sort by two float32 keys at once: integers that order as the pairs do. `first` is not negative.

    The bits of a float that is not negative order as it does. `first`'s fill the upper half.
    """
    magnitude = second.abs().view(torch.int32).long()
    lower_half = 2**31 + torch.where(second < 0, -magnitude, magnitude)
    return (first.view(torch.int32).long() << 32) + lower_half
