"""Where each example's factors lie on disk, and reading them by example and by layer."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import torch

from relrecall.probing.capture import Factors
from relrecall.runs.shards import read_rows

HELD_BYTES = 2**29  # factors larger than this are read one layer at a time


@dataclass(frozen=True)
class Store:
    """Small enough to send to a worker: it holds paths, not activations."""

    places: tuple[tuple[str, int], ...]  # per example: its shard's path without the ending, and its row
    shapes: dict[str, tuple[int, ...]]

    def subset(self, rows: Sequence[int]) -> "Store":
        return replace(self, places=tuple(self.places[row] for row in rows))

    def read(self, names: Collection[str], layer: int | None = None) -> Factors:
        factors = {}
        for name in names:
            n_layers, *rest = shape = self.shapes[name]
            places = [
                (shard_path(stem, name), row if layer is None else row * n_layers + layer)
                for stem, row in self.places
            ]
            factors[name] = read_rows(places, shape if layer is None else rest)
        return factors


def shard_path(stem: str, factor: str) -> str:
    return f"{stem}.{factor}.safetensors"


class Rows:
    """The factors of some examples, on the model's device. `rows[layer]` is one layer of each."""

    def __init__(self, source: Store | Factors, names: Collection[str], device: torch.device) -> None:
        self._names, self._device = names, device
        if isinstance(source, Store):
            self.count = len(source.places)
            if 4 * self.count * sum(math.prod(source.shapes[name]) for name in names) <= HELD_BYTES:
                source = {name: factor.to(device) for name, factor in source.read(names).items()}
        else:
            self.count = len(next(iter(source.values())))
        self._source = source

    def __getitem__(self, layer: int) -> Factors:
        if isinstance(self._source, Store):
            return {k: v.to(self._device) for k, v in self._source.read(self._names, layer).items()}
        return {name: self._source[name][:, layer] for name in self._names}

    def subset(self, places: list[int]) -> "Rows":
        if isinstance(self._source, Store):
            return Rows(self._source.subset(places), self._names, self._device)
        return Rows({name: self._source[name][places] for name in self._names}, self._names, self._device)

    def whole(self, name: str) -> torch.Tensor:
        source = self._source.read([name]) if isinstance(self._source, Store) else self._source
        return source[name].to(self._device)
