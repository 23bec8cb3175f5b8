"""Where each example's factors lie on disk, and reading them by example and by layer."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from relrecall.probing.activations.capture import Factors
from relrecall.runs.resources import is_out_of_memory
from relrecall.runs.shards import Location, read_arrays
from relrecall.runs.transfers import upload

HELD_BYTES = 2**29  # factors larger than this are read one layer at a time


@dataclass(frozen=True)
class Store:
    """Small enough to send to a worker: it holds paths, not activations."""

    locations: dict[str, tuple[Location, ...]]  # by factor, for each example
    shapes: dict[str, tuple[int, ...]]

    def __len__(self) -> int:
        return len(next(iter(self.locations.values())))

    def subset(self, rows: Sequence[int]) -> Self:
        shapes = dict(self.shapes)  # which another thread may add to
        chosen = {name: tuple(self.locations[name][row] for row in rows) for name in shapes}
        return replace(self, locations=chosen, shapes=shapes)

    def add(self, other: "Store") -> None:
        """Take over further factors of the same examples."""
        self.locations.update(other.locations)
        self.shapes.update(other.shapes)

    def size_in_bytes(self, names: Collection[str]) -> int:
        return 4 * len(self) * sum(math.prod(self.shapes[name]) for name in names)

    def read(self, names: Collection[str], device: torch.device, layer: int | None = None) -> Factors:
        return {
            name: upload(read_arrays(self.locations[name], self.shapes[name], layer), device)
            for name in names
        }

    def held_on(
        self, device: torch.device, names: Sequence[str], rows: np.ndarray, most_bytes: int
    ) -> "Store":
        """Return a store of which only `rows` may be read, with as many of their layers as fit kept on the device."""
        chosen = self.subset(rows.tolist())
        n_layers = self.shapes[names[0]][0]
        n_held = min(n_layers, n_layers * most_bytes // chosen.size_in_bytes(names))
        try:
            held = {
                name: torch.empty(len(rows), n_held, *self.shapes[name][1:], device=device) for name in names
            }
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            return self
        for layer in range(n_held):
            for name in names:
                held[name][:, layer] = upload(
                    read_arrays(chosen.locations[name], self.shapes[name], layer), device
                )
        places = np.full(len(self), len(rows))  # out of range, so that no other row is read as one of these
        places[rows] = np.arange(len(rows))
        return _HeldStore(self.locations, self.shapes, held, places)


@dataclass(frozen=True)
class _HeldStore(Store):
    """Its first layers were read and checked once. The others are read from disk each time."""

    held: Factors
    places: np.ndarray  # each example's row in `held`

    def subset(self, rows: Sequence[int]) -> Self:
        return replace(super().subset(rows), places=self.places[list(rows)])

    def read(self, names: Collection[str], device: torch.device, layer: int | None = None) -> Factors:
        name = next(iter(names))
        last_layer = self.shapes[name][0] - 1 if layer is None else layer
        if last_layer >= self.held[name].shape[1]:
            return super().read(names, device, layer)
        places = upload(self.places, device)
        return {name: self.held[name][places, slice(None) if layer is None else layer] for name in names}


class ExampleFactors:
    """The factors of some examples, on the model's device: held if they are small, else read when needed."""

    def __init__(self, source: Store | Factors, names: Collection[str], device: torch.device) -> None:
        if isinstance(source, Store) and source.size_in_bytes(names) <= HELD_BYTES:
            source = source.read(names, device)
        self._source, self._names, self._device = source, names, device

    def __len__(self) -> int:
        return len(self._source if isinstance(self._source, Store) else next(iter(self._source.values())))

    def layer(self, layer: int) -> Factors:
        """Return one layer of every factor."""
        if isinstance(self._source, Store):
            return self._source.read(self._names, self._device, layer)
        return {name: self._source[name][:, layer] for name in self._names}

    def whole(self, name: str) -> Tensor:
        """Return every layer of one factor."""
        factors = self._source.read([name], self._device) if isinstance(self._source, Store) else self._source
        return factors[name]

    def subset(self, rows: Sequence[int]) -> "ExampleFactors":
        if isinstance(self._source, Store):
            return ExampleFactors(self._source.subset(rows), self._names, self._device)
        return ExampleFactors(
            {name: self._source[name][list(rows)] for name in self._names}, self._names, self._device
        )
