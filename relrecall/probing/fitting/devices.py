"""What fitting needs to know of a device: its memory, its precision, and how to wait for it only once."""

from collections.abc import Sequence

import torch
from torch import Tensor

from relrecall.runs.resources import available_memory

HOST_BYTES = 2**31
CPU_CHUNK_VALUES = 2**21  # they stay in the cache between being computed and being counted
MOST_CHUNK_VALUES = 2**28
BYTES_PER_CHUNK_VALUE = 64  # for the value, and for all that is computed from it


def spare_bytes(device: torch.device) -> int:
    """Return the memory that batches may plan with. The host's is not ours alone, and MPS shares it."""
    return HOST_BYTES if device.type in ("cpu", "mps") else available_memory(device)


def chunk_size(device: torch.device) -> int:
    """Return how many feature values to compute at a time."""
    if device.type == "cpu":
        return CPU_CHUNK_VALUES
    return min(MOST_CHUNK_VALUES, spare_bytes(device) // BYTES_PER_CHUNK_VALUE)


def widest(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64


def sorting_device(device: torch.device) -> torch.device:
    """Return where 64-bit integers are ordered. MPS may cut them to 32 bits, and say nothing."""
    return torch.device("cpu") if device.type == "mps" else device


def to_host(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Return the tensors on the CPU, after one transfer. Integers that travel with floats must be below 2**24."""
    if all(tensor.is_cpu for tensor in tensors):
        return list(tensors)
    joined = torch.cat([tensor.flatten() for tensor in tensors]).cpu()
    parts = joined.split([tensor.numel() for tensor in tensors])
    return [part.view(tensor.shape).to(tensor.dtype) for part, tensor in zip(parts, tensors, strict=True)]
