"""One float32 tensor per safetensors file, checked as a whole and read by the row."""

import math
import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
import xxhash
from torch import Tensor

from relrecall.errors import RelrecallError
from relrecall.runs.files import replacing


def _checksum(tensor: Tensor) -> str:
    return xxhash.xxh3_128_hexdigest(tensor.numpy().data) + str(list(tensor.shape))


def write_shard(path: Path, tensor: Tensor) -> None:
    tensor = tensor.detach().to("cpu", torch.float32).contiguous()
    with replacing(path) as scratch:
        scratch.write_bytes(safetensors.torch.save({"rows": tensor}, {"checksum": _checksum(tensor)}))


def is_intact(path: Path) -> bool:
    try:
        with safetensors.safe_open(path, "pt") as stored:
            return bool(stored.metadata()["checksum"] == _checksum(stored.get_tensor("rows")))
    except (OSError, safetensors.SafetensorError, KeyError, TypeError):
        return False


def read_rows(places: Sequence[tuple[str, int]], shape: Sequence[int]) -> Tensor:
    """Stack the given (file, row) places. Plain reads, unlike a memory map, leave nothing resident."""
    rows = np.empty((len(places), *shape), np.float32)
    row_bytes = 4 * math.prod(shape)
    by_file = defaultdict(list)
    for target, (path, row) in enumerate(places):
        by_file[path].append((row, target))
    for path, wanted in by_file.items():
        try:
            with open(path, "rb", buffering=0) as file:
                start = 8 + int.from_bytes(file.read(8), "little")
                for row, target in wanted:
                    file.seek(start + row * row_bytes, os.SEEK_SET)
                    if file.readinto(rows[target].data) != row_bytes:
                        raise OSError("it is cut short")
        except (OSError, OverflowError, ValueError) as error:
            raise RelrecallError(
                f"Cannot read the cached activations in {path}: {error}. Call extract() again to recompute "
                "them. On a cluster, RELRECALL_CACHE_DIR must be storage that every worker shares."
            ) from error
    return torch.from_numpy(rows)
