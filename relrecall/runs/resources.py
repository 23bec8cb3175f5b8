"""Keeping a run within memory and disk."""

import logging
import shutil
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

import psutil
import torch

from relrecall.errors import RelrecallError

Item = TypeVar("Item")
Output = TypeVar("Output")
RETRIES = 4
NOTABLE_BYTES = 10**7
log = logging.getLogger("relrecall")
_OUT_OF_MEMORY = (
    "out of memory",
    "can't allocate memory",
    "cannot allocate memory",
    "not enough memory",
    "cublas_status_alloc_failed",
    "invalid buffer size",
)


def readable_size(size: float) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"


def announce(work: str, *, memory: int, device: torch.device, disk: int = 0, folder: Path = Path()) -> None:
    """Log the bytes that `work` will need, and refuse it now if it cannot fit."""
    level = logging.INFO if memory + disk >= NOTABLE_BYTES else logging.DEBUG
    needs = f"{readable_size(memory)} of memory besides the model and its passes"
    log.log(level, "%s: about %s, and %s of disk", work, needs, readable_size(disk))
    nearest_existing = next(place for place in (folder, *folder.parents) if place.exists())
    free_disk = shutil.disk_usage(nearest_existing).free
    if disk > free_disk:
        raise RelrecallError(
            f"{work} needs {readable_size(disk)} in {folder}, which has {readable_size(free_disk)} free. Point "
            "RELRECALL_CACHE_DIR at a larger disk, run `relrecall cache --clear`, or ask for less."
        )
    if memory > (available := available_memory(device)):
        raise RelrecallError(
            f"{work} needs {readable_size(memory)} of memory, and {device} has {readable_size(available)}. "
            "Use fewer examples or features."
        )


def available_memory(device: torch.device) -> int:
    """The bytes that a run may take. A CPU can swap, so all of its memory counts."""
    if device.type == "mps":
        return max(0, torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory())
    backend = torch.get_device_module(device)
    if not hasattr(backend, "mem_get_info"):
        return int(psutil.virtual_memory().total)
    unreserved, _ = backend.mem_get_info(device)
    return int(unreserved + backend.memory_reserved(device) - backend.memory_allocated(device))


def is_out_of_memory(error: BaseException) -> bool:
    """Only CUDA's error has a class of its own."""
    says_so = any(sign in str(error).lower() for sign in _OUT_OF_MEMORY)
    return says_so or isinstance(error, MemoryError | torch.OutOfMemoryError)


def shrinking(work: Callable[[Sequence[Item]], Output], items: Sequence[Item]) -> Iterator[Output]:
    """Yield `work(items)`; or, if memory runs out, the same for each half in turn."""
    try:
        output = work(items)
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        if len(items) == 1:
            raise RelrecallError(
                "Out of memory on a batch of one. Use dtype='bfloat16', shorter text or a larger device."
            ) from error
    else:
        yield output
        return
    # Outside the handler, whose traceback would keep the failed batch's tensors alive.
    torch.cuda.empty_cache()
    yield from shrinking(work, items[: len(items) // 2])
    yield from shrinking(work, items[len(items) // 2 :])


def with_smaller_pieces(work: Callable[[int], Output], size: int) -> Output:
    """`work(size)`; or, if memory runs out, the same with an eighth of the size, a few times over."""
    for _ in range(RETRIES):
        try:
            return work(size)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
        torch.cuda.empty_cache()
        size //= 8
    return work(size)


def batches(items: Sequence[Item], size: int) -> list[Sequence[Item]]:
    return [items[start : start + size] for start in range(0, len(items), size)]
