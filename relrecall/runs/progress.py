"""Progress bars, for people who are watching."""

import os
import sys
from collections.abc import Iterable
from typing import TypeVar

from tqdm.auto import tqdm

Item = TypeVar("Item")
DELAY_SECONDS = 2


def progress(items: Iterable[Item], label: str, total: int | None = None) -> Iterable[Item]:
    """A bar for work that lasts, in a terminal or a notebook. TQDM_DISABLE=1 turns it off."""
    is_turned_off = os.environ.get("TQDM_DISABLE", "").lower() not in ("", "0", "false")
    if is_turned_off or not (in_notebook() or (sys.stderr and sys.stderr.isatty())):
        return items
    return tqdm(items, desc=label, total=total, delay=DELAY_SECONDS, mininterval=1, leave=False)


def in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")
