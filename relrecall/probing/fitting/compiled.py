"""Compiling a loop to run on all cores, in a way that survives threads and forks."""

import functools
import threading
from collections.abc import Callable
from typing import Any

from numba import njit

from relrecall.runs.threads import is_forked

_one_at_a_time = threading.Lock()  # numba's own thread pool aborts the process if two threads enter it


def on_all_cores(**options: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """As `njit(parallel=True, **options)`. A forked process has lost the thread pool, and uses one core."""

    def compile_loop(loop: Callable[..., Any]) -> Callable[..., Any]:
        parallel = njit(parallel=True, cache=True, **options)(loop)
        serial = njit(**options)(loop)  # not cached, as numba would confuse the two

        @functools.wraps(loop)
        def run(*arguments: Any) -> Any:
            if is_forked():
                return serial(*arguments)
            with _one_at_a_time:
                return parallel(*arguments)

        return run

    return compile_loop
