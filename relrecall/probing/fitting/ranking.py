"""The order of features, in plain torch: by average precision (AP), then effect size, then lowest index.

This is the definition, and what a GPU runs. Nothing in it waits for the device.
"""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import torch
from einops import rearrange
from jaxtyping import Float, Int
from torch import Tensor

from relrecall.probing.activations.sweep import Chunk
from relrecall.probing.fitting.devices import sorting_device, widest

Ties = Literal["effect", "index"]
Values = Float[Tensor, "*batch example feature"]  # the examples stand class by class
Scores = Float[Tensor, "*batch class feature"]
NO_KEY = -1  # below every feature's
MAX_COMPARED_EXAMPLES = 127  # a count fits a signed byte; beyond this, the examples are sorted
BYTES_PER_PLACE = 64  # a class's key for a feature, with what it takes to keep the best


class SelectionSpec(NamedTuple):
    """What support sets must share for their features to be ranked together."""

    class_sizes: tuple[int, ...]
    n_ranked: int  # for each class; zero for a probe that takes every feature
    ties: Ties
    layer: int | None  # the only one to choose from


class TopK:
    """The best features so far of each class of several support sets, whose examples are `rows` of a chunk."""

    def __init__(self, spec: SelectionSpec, rows: Int[Tensor, "support example"], working_bytes: int) -> None:
        self._spec = spec
        self._rows = rows
        self._working_bytes = working_bytes
        shape = (len(rows), len(spec.class_sizes), spec.n_ranked)
        self._keys = rows.new_full(shape, NO_KEY, device=sorting_device(rows.device))
        self._features = torch.zeros_like(self._keys)

    def offer(self, chunk: Chunk) -> None:
        sizes, features = self._spec.class_sizes, chunk.features().flatten().to(self._keys.device)
        at_once = self._supports_at_once(len(features))
        for start in range(0, len(self._rows), at_once):
            some = slice(start, start + at_once)
            values = chunk.values[:, self._rows[some]]
            ap = average_precision(values, sizes)
            effect = effect_size(values, sizes) if self._spec.ties == "effect" else torch.zeros_like(ap)
            keys = sort_key(ap.to(self._keys.device), effect.to(self._keys.device))
            keys = rearrange(keys, "head support label unit -> support label (head unit)")
            self._keys[some], self._features[some] = keep_best(
                torch.cat([self._keys[some], keys], dim=-1),
                torch.cat([self._features[some], features.expand_as(keys)], dim=-1),
                self._spec.n_ranked,
            )

    def rankings(self) -> Int[Tensor, "support class rank"]:
        return best_first(self._keys, self._features)

    def _supports_at_once(self, n_features: int) -> int:
        sizes = self._spec.class_sizes
        # A value is held in float32, twice in float64, and as a byte for each comparison with one class.
        scoring = n_features * sum(sizes) * (20 + max(sizes))
        keeping = BYTES_PER_PLACE * len(sizes) * (n_features + self._spec.n_ranked)
        return max(1, self._working_bytes // (scoring + keeping))


def average_precision(values: Values, class_sizes: Sequence[int]) -> Scores:
    """Return each class's AP against the rest: the mean, over its members, of their share of what is at or above.

    Sums are in float64, so that equal APs round to equal float32s.
    """
    count = _count_by_comparing if sum(class_sizes) <= MAX_COMPARED_EXAMPLES else _count_by_sorting
    scores = [
        (members.to(widest(values.device)) / everyone).mean(-2).float()
        for members, everyone in count(values, list(class_sizes))
    ]
    return torch.stack(scores, dim=-2)


def effect_size(values: Values, class_sizes: Sequence[int]) -> Scores:
    """Return (class mean - mean) / standard deviation, or zero for a constant feature."""
    centred = values.to(widest(values.device), copy=True)
    centred -= centred.mean(-2, keepdim=True)
    leads = torch.stack([members.mean(-2) for members in centred.split(list(class_sizes), -2)], dim=-2)
    deviations = centred.square_().mean(-2, keepdim=True).sqrt()
    return (leads / deviations).float().nan_to_num(0, 0, 0)


def sort_key(first: Tensor, second: Tensor) -> Tensor:
    """Return integers that order as pairs of float32s do. `first` is not negative.

    The bits of a float that is not negative order as it does. `first`'s fill the upper half.
    """
    magnitude = second.abs().view(torch.int32)
    lower_half = torch.where(second < 0, -magnitude, magnitude)
    return first.view(torch.int32).long() * 2**32 + 2**31 + lower_half


def keep_best(keys: Tensor, features: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return the `count` highest keys along the last axis and their features, in no order.

    `topk` breaks ties as it likes, so a second one takes the lowest features among those at the lowest key kept.
    """
    floor = keys.topk(count, sorted=False).values.amin(-1, keepdim=True)
    turn = features.masked_fill(keys > floor, -1).masked_fill_(keys < floor, torch.iinfo(features.dtype).max)
    places = turn.topk(count, largest=False, sorted=False).indices
    return keys.gather(-1, places), features.gather(-1, places)


def best_first(keys: Tensor, features: Tensor) -> Tensor:
    """Return the features by falling key, along the last axis. Of equal keys, the lowest feature leads."""
    features, by_feature = features.sort()
    return features.gather(-1, keys.gather(-1, by_feature).argsort(descending=True, stable=True))


def _count_by_comparing(values: Values, sizes: list[int]) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield, class by class, how many of its members and of all examples are at or above each member."""
    # No count outgrows its byte, so eight features can be added as one word. MPS may narrow such sums.
    word = torch.uint8 if values.shape[-1] % 8 or values.is_mps else torch.int64
    for label, members in enumerate(values.split(sizes, -2)):
        at_or_above = (values.unsqueeze(-3) >= members.unsqueeze(-2)).contiguous().view(word)
        of_members = at_or_above.split(sizes, -2)[label].sum(-2, dtype=word)
        yield of_members.view(torch.uint8), at_or_above.sum(-2, dtype=word).view(torch.uint8)


def _count_by_sorting(values: Values, sizes: list[int]) -> Iterator[tuple[Tensor, Tensor]]:
    def at_or_above(group: Tensor) -> Tensor:
        by_feature = group.mT.contiguous()
        return (by_feature.shape[-1] - torch.searchsorted(by_feature.sort().values, by_feature)).mT

    return zip(map(at_or_above, values.split(sizes, -2)), at_or_above(values).split(sizes, -2), strict=True)
