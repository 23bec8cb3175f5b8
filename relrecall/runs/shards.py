"""Many named [layer, ...] float32 arrays in one safetensors file, each checked whenever it is read.

A row of the file is one array's record: its checksum, one for each of its layers, and its bytes. Checksums
are seeded with the array's name, so that a record read from the wrong place fails as a damaged one does.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from io import FileIO
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors.numpy
import torch
import xxhash
from jaxtyping import Float
from torch import Tensor

from relrecall.errors import RelrecallError
from relrecall.runs.files import replacing

CHECKSUM_BYTES = 8


class Location(NamedTuple):
    path: str
    row: int
    name: str


def write_shard(path: Path, names: Sequence[str], arrays: Float[Tensor, "row layer ..."]) -> list[Location]:
    values = arrays.detach().to("cpu", torch.float32).contiguous().numpy()
    checksums = b"".join(
        _checksum(name, part) for name, array in zip(names, values, strict=True) for part in (array, *array)
    )
    columns = (np.frombuffer(checksums, np.uint8), values.view(np.uint8))
    records = np.concatenate([column.reshape(len(names), -1) for column in columns], axis=1)
    with replacing(path) as scratch:
        scratch.write_bytes(safetensors.numpy.save({"records": records}, {"names": " ".join(names)}))
    return [Location(str(path), row, name) for row, name in enumerate(names)]


def list_shard(path: Path) -> list[Location]:
    """Return what the file says it holds, or nothing if it is cut short or its header is damaged."""
    try:
        with safetensors.safe_open(path, "numpy") as stored:
            names = stored.metadata()["names"].split()
    except (OSError, safetensors.SafetensorError, KeyError, TypeError):
        return []
    return [Location(str(path), row, name) for row, name in enumerate(names)]


def is_intact(location: Location, shape: Sequence[int]) -> bool:
    try:
        with FileIO(location.path) as file:
            checksums, array = np.empty((1 + shape[0], CHECKSUM_BYTES), np.uint8), np.empty(shape, np.float32)
            file.seek(_records_start(file) + location.row * _record_bytes(shape))
            file.readinto(checksums.data)
            file.readinto(array.data)
    except (OSError, OverflowError, ValueError):
        return False
    return checksums.tobytes() == b"".join(_checksum(location.name, part) for part in (array, *array))


def read_arrays(locations: Sequence[Location], shape: Sequence[int], layer: int | None = None) -> Tensor:
    """Stack whole arrays of `shape`, or one layer of each. Unlike a memory map, this leaves nothing resident."""
    arrays = np.empty((len(locations), *(shape if layer is None else shape[1:])), np.float32)
    checksum_offset = 0 if layer is None else CHECKSUM_BYTES * (1 + layer)
    array_offset = CHECKSUM_BYTES * (1 + shape[0]) + 4 * math.prod(shape[1:]) * (layer or 0)
    for path, places in _by_file(locations):
        try:
            with FileIO(path) as file:
                start = _records_start(file)
                for place in places:
                    record = start + locations[place].row * _record_bytes(shape)
                    file.seek(record + checksum_offset)
                    checksum = file.read(CHECKSUM_BYTES)
                    file.seek(record + array_offset)
                    if file.readinto(arrays[place].data) != arrays[place].nbytes:
                        raise OSError("it is cut short")
                    if checksum != _checksum(locations[place].name, arrays[place]):
                        raise OSError("it is damaged")
        except (OSError, OverflowError, ValueError) as error:
            raise RelrecallError(
                f"Cannot read the cached activations in {path}: {error}. Call extract() again to recompute "
                "them. On a cluster, RELRECALL_CACHE_DIR must be storage that every worker shares."
            ) from error
    return torch.from_numpy(arrays)


def _by_file(locations: Sequence[Location]) -> Iterator[tuple[str, list[int]]]:
    places = defaultdict(list)
    for place, location in enumerate(locations):
        places[location.path].append(place)
    return iter(places.items())


def _records_start(file: FileIO) -> int:
    """Return where the records start. A safetensors file opens with its header's length."""
    return 8 + int.from_bytes(file.read(8), "little")


def _record_bytes(shape: Sequence[int]) -> int:
    return CHECKSUM_BYTES * (1 + shape[0]) + 4 * math.prod(shape)


def _checksum(name: str, values: np.ndarray) -> bytes:
    return xxhash.xxh3_64_digest(values.data, seed=xxhash.xxh3_64_intdigest(name.encode()))
