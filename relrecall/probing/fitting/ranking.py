"""The order of features, in plain torch: by average precision (AP), then effect size, then lowest index.

This is the definition, and what a GPU runs. Nothing in it waits for the device.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
from einops import rearrange
from jaxtyping import Float, Int
from torch import Tensor

from relrecall.probing.activations.sweep import Chunk

Ties = Literal["effect", "index"]
TIES = ("effect", "index")
NO_KEY = -1  # below every feature's


class Contest(NamedTuple):
    """What support sets must share to be ranked together."""

    class_sizes: tuple[int, ...]  # a set's examples stand class by class
    count: int  # type: ignore[assignment]
    ties: Ties
    layer: int | None  # the only one to choose from


class SortingBoard:
    """The best features so far of each class of several support sets, whose examples are `rows` of a chunk."""

    def __init__(self, contest: Contest, rows: Int[Tensor, "support example"], device: torch.device) -> None:
        self._contest, self._rows = contest, rows.to(device)
        shape = (len(rows), len(contest.class_sizes), contest.count)
        self._keys = torch.full(shape, NO_KEY, device=device)
        self._features = torch.zeros_like(self._keys)

    def offer(self, chunk: Chunk) -> None:
        sizes = self._contest.class_sizes
        features = chunk.features().flatten().expand(len(sizes), -1)
        for support, rows in enumerate(self._rows):
            values = rearrange(chunk.values.index_select(1, rows), "head example unit -> (head unit) example")
            ap = average_precision(values, sizes)
            keys = sort_key(
                ap, effect_size(values, sizes) if self._contest.ties == "effect" else torch.zeros_like(ap)
            )
            self._keys[support], self._features[support] = best_first(
                torch.cat([self._keys[support], keys], dim=1),
                torch.cat([self._features[support], features], dim=1),
                self._contest.count,
            )

    def rankings(self) -> Int[Tensor, "support class count"]:
        return self._features.cpu()


def average_precision(
    values: Float[Tensor, "feature example"], class_sizes: Sequence[int]
) -> Float[Tensor, "class feature"]:
    """Of each class against the rest. Sums are in float64, so that equal APs round to equal float32s."""

    def count_at_or_above(group: Tensor) -> Tensor:
        return group.shape[1] - torch.searchsorted(group.sort().values, group.contiguous())

    by_class = zip(
        values.split(list(class_sizes), 1),
        count_at_or_above(values.contiguous()).split(list(class_sizes), 1),
        strict=True,
    )
    precise = widest(values.device)
    scores = [
        (count_at_or_above(members.contiguous()).to(precise) / among_all).mean(1)
        for members, among_all in by_class
    ]
    return torch.stack(scores).float()


def effect_size(
    values: Float[Tensor, "feature example"], class_sizes: Sequence[int]
) -> Float[Tensor, "class feature"]:
    """(class mean - mean) / standard deviation; zero for a constant feature."""
    centred = values.to(widest(values.device), copy=True)
    centred -= centred.mean(1, keepdim=True)
    leads = torch.stack([members.mean(1) for members in centred.split(list(class_sizes), 1)])
    return (leads / centred.square_().mean(1).sqrt()).nan_to_num(0, 0, 0).float()


def sort_key(first: Tensor, second: Tensor) -> Tensor:
    """Sort by two float32 keys at once: integers that order as the pairs do. `first` is not negative.

    The bits of a float that is not negative order as it does. `first`'s fill the upper half.
    """
    magnitude = second.abs().view(torch.int32).long()
    lower_half = 2**31 + torch.where(second < 0, -magnitude, magnitude)
    return first.view(torch.int32).long() * 2**32 + lower_half


def best_first(keys: Tensor, features: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The `count` highest keys along the last axis, with their features. Of equal keys, the lowest feature leads."""
    features, by_feature = features.sort()
    keys, by_key = keys.gather(-1, by_feature).sort(descending=True, stable=True)
    return keys[..., :count], features.gather(-1, by_key[..., :count])


def widest(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64
