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
log = logging.getLogger("relrecall")


def readable_size(size: float) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"


def announce(work: str, *, memory: int, device: torch.device, disk: int = 0, folder: Path = Path()) -> None:
    """Log what `work` will need, and refuse it now if it cannot fit."""
    log.info("%s: about %s of working memory, %s of disk", work, readable_size(memory), readable_size(disk))
    free = shutil.disk_usage(next(place for place in (folder, *folder.parents) if place.exists())).free
    if disk > free:
        raise RelrecallError(
            f"{work} needs {readable_size(disk)} in {folder}, which has {readable_size(free)} free. Point "
            "RELRECALL_CACHE_DIR at a larger disk, run `relrecall cache --clear`, or ask for less."
        )
    if device.type == "cpu" and memory > (installed := psutil.virtual_memory().total):
        raise RelrecallError(
            f"{work} needs {readable_size(memory)} of memory, and this machine has "
            f"{readable_size(installed)}. Use fewer examples or features."
        )


def shrinking(work: Callable[[Sequence[Item]], Output], items: Sequence[Item]) -> Iterator[Output]:
    """Yield `work(items)`; or, if memory runs out, the same for each half in turn."""
    try:
        output = work(items)
    except RuntimeError as error:
        if not any(sign in str(error) for sign in ("out of memory", "can't allocate memory")):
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
