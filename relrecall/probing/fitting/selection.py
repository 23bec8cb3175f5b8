"""Selecting features for many support sets in one sweep over the layers.

The sets share each layer's factors, its composed weights, and the examples that they have in common.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor

from relrecall.probing.activations.recall import FeatureSource
from relrecall.probing.activations.sweep import layer_chunks
from relrecall.probing.fitting.counting import HeapTopK
from relrecall.probing.fitting.devices import chunk_size, to_host
from relrecall.probing.fitting.ranking import BYTES_PER_PLACE, SelectionSpec, Ties, TopK
from relrecall.runs.progress import progress
from relrecall.runs.resources import shrinking, with_smaller_pieces
from relrecall.runs.transfers import upload

MAX_COUNTED_EXAMPLES = 2048  # counting is quadratic in the examples
Ranking = Int[Tensor, "class rank"]  # flat feature indices, best first, on the CPU
Item = TypeVar("Item")
Key = TypeVar("Key", bound=Hashable)


class SupportSet(NamedTuple):
    """The examples that a probe learns from, and how their features are ranked."""

    rows: tuple[int, ...]  # class by class
    spec: SelectionSpec

    @classmethod
    def of(
        cls, rows: np.ndarray, labels: np.ndarray, n_ranked: int, ties: Ties, layer: int | None = None
    ) -> "SupportSet":
        """Return the set of these row numbers, whose labels may come in any order."""
        by_class = rows.ravel()[labels.argsort(kind="stable")]
        class_sizes = tuple(np.bincount(labels).tolist())
        return cls(tuple(by_class.tolist()), SelectionSpec(class_sizes, n_ranked, ties, layer))

    @property
    def labels(self) -> Int[Tensor, " example"]:
        sizes = self.spec.class_sizes
        return torch.from_numpy(np.arange(len(sizes)).repeat(sizes))


def select_features(
    source: FeatureSource, supports: Iterable[SupportSet], *, composed: bool
) -> dict[SupportSet, Ranking]:
    """Return the ranking of each support set that ranks any features.

    When memory runs out, the chunks get smaller, and then the sets are taken fewer at a time.
    """

    def select(some: Sequence[SupportSet]) -> dict[SupportSet, Ranking]:
        size = chunk_size(source.projection.device)
        return with_smaller_pieces(lambda size: _sweep(source, some, size, composed), size)

    selecting = [support for support in dict.fromkeys(supports) if support.spec.n_ranked]
    parts = shrinking(select, selecting) if selecting else []
    return {support: ranking for part in parts for support, ranking in part.items()}


def selection_memory(source: FeatureSource, supports: set[SupportSet]) -> int:
    """Return the bytes that these sets add to a sweep: one layer of their examples, and their best features."""
    projection, store = source.projection, source.store
    n_examples = len({row for support in supports for row in support.rows})
    layer_bytes = store.size_in_bytes(projection.factors) // len(store) // projection.shape[0]
    places = sum(len(spec.class_sizes) * _within(source, spec).n_ranked for _, spec in supports)
    return 2 * n_examples * layer_bytes + BYTES_PER_PLACE * places


def top_k(spec: SelectionSpec, rows: Int[Tensor, "support example"], size: int) -> HeapTopK | TopK:
    """Return what ranks chunks of `size` values fastest on the device of `rows`."""
    if rows.is_cpu and rows.shape[1] <= MAX_COUNTED_EXAMPLES:
        return HeapTopK(spec, rows)
    return TopK(spec, rows, working_bytes=16 * size)


def grouped(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


def _sweep(
    source: FeatureSource, supports: Sequence[SupportSet], size: int, composed: bool
) -> dict[SupportSet, Ranking]:
    projection = source.projection
    examples = np.unique(np.concatenate([support.rows for support in supports]))
    by_spec = grouped(supports, lambda support: support.spec)
    best = {}
    for spec, group in by_spec.items():
        places = torch.from_numpy(examples.searchsorted([support.rows for support in group]))
        best[spec] = top_k(_within(source, spec), upload(places, projection.device), size)

    rows = source.rows(examples)
    for layer in progress(range(projection.shape[0]), "Selecting features, by layer"):
        wanted = (None, layer) if layer in projection.layers else (layer,)
        if not (choosing := [best[spec] for spec in by_spec if spec.layer in wanted]):
            continue
        for chunk in layer_chunks(projection, rows.layer(layer), layer, size, composed=composed):
            for top in choosing:
                top.offer(chunk)

    rankings = to_host([top.rankings() for top in best.values()])
    return {
        support: ranking
        for group, of_group in zip(by_spec.values(), rankings, strict=True)
        for support, ranking in zip(group, of_group, strict=True)
    }


def _within(source: FeatureSource, spec: SelectionSpec) -> SelectionSpec:
    """Return the spec, ranking no more features than there are."""
    _, n_heads, width = source.projection.shape
    n_features = n_heads * width * (len(source.projection.layers) if spec.layer is None else 1)
    return spec._replace(n_ranked=min(spec.n_ranked, n_features))
