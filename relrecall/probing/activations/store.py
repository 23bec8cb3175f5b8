"""Where each example's factors lie on disk, and reading them by example and by layer."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from relrecall.probing.activations.capture import Factors
from relrecall.runs.shards import Location, read_arrays

HELD_BYTES = 2**29  # factors larger than this are read one layer at a time


@dataclass(frozen=True)
class Store:
    """Small enough to send to a worker: it holds paths, not activations."""

    locations: dict[str, tuple[Location, ...]]  # by factor, for each example
    shapes: dict[str, tuple[int, ...]]

    def __len__(self) -> int:
        return len(next(iter(self.locations.values())))

    def subset(self, rows: Sequence[int]) -> "Store":
        chosen = {name: tuple(locations[row] for row in rows) for name, locations in self.locations.items()}
        return replace(self, locations=chosen)

    def size_in_bytes(self, names: Collection[str]) -> int:
        return 4 * len(self) * sum(math.prod(self.shapes[name]) for name in names)

    def read(self, names: Collection[str], device: torch.device, layer: int | None = None) -> Factors:
        return {
            name: read_arrays(self.locations[name], self.shapes[name], layer).to(device) for name in names
        }


class Rows:
    """The factors of some examples, on the model's device: held if they are small, else read when needed."""

    def __init__(self, source: Store | Factors, names: Collection[str], device: torch.device) -> None:
        if isinstance(source, Store) and source.size_in_bytes(names) <= HELD_BYTES:
            source = source.read(names, device)
        self._source, self._names, self._device = source, names, device

    def __len__(self) -> int:
        return len(self._source if isinstance(self._source, Store) else next(iter(self._source.values())))

    def layer(self, layer: int) -> Factors:
        """One layer of every factor."""
        if isinstance(self._source, Store):
            return self._source.read(self._names, self._device, layer)
        return {name: self._source[name][:, layer] for name in self._names}

    def whole(self, name: str) -> Tensor:
        """Every layer of one factor."""
        factors = self._source.read([name], self._device) if isinstance(self._source, Store) else self._source
        return factors[name]

    def subset(self, rows: Sequence[int]) -> "Rows":
        if isinstance(self._source, Store):
            return Rows(self._source.subset(rows), self._names, self._device)
        return Rows({name: self._source[name][list(rows)] for name in self._names}, self._names, self._device)
