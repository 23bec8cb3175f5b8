"""Surviving threads, forks and interrupts."""

import contextlib
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch

Output = TypeVar("Output")
_PARENT = os.getpid()
_guards: "weakref.WeakSet[Guard]" = weakref.WeakSet()


class Undo:
    """Temporary changes. Each one's remedy is noted before it is made, and is safe to apply twice.

    A `with` block would not do: an interrupt can arrive between a change and the start of its block, or in
    the middle of the cleaning up.
    """

    def __init__(self) -> None:
        self._remedies: list[Callable[[], object]] = []

    def later(self, remedy: Callable[..., object], *arguments: Any) -> None:
        self._remedies.append(lambda: remedy(*arguments))

    def apply(self) -> None:
        while self._remedies:
            self._remedies[-1]()
            self._remedies.pop()


class Guard:
    """Lets one thread at a time change something, and undoes the changes whatever happens."""

    def __init__(self) -> None:
        self.reset()
        _guards.add(self)

    def reset(self) -> None:
        self._lock = threading.RLock()  # which, unlike a Lock, only its holder can release
        self._holder: int | None = None
        self._undo = Undo()

    @property
    def is_held_here(self) -> bool:
        return self._holder == threading.get_ident()

    def run(self, work: Callable[[Undo], Output]) -> Output:
        undo = Undo()
        try:
            try:
                undo.later(self._release)
                self._lock.acquire()
                self._holder, self._undo = threading.get_ident(), undo
                output = work(undo)
            finally:
                undo.apply()
        finally:
            undo.apply()  # in case the interrupt came during the first
        return output

    def after_fork(self) -> None:
        """The thread that held this does not exist in the child, and will not clean up."""
        if not self.is_held_here:
            abandoned = self._undo
            self.reset()
            abandoned.apply()

    def _release(self) -> None:
        if self.is_held_here:
            self._holder = None
        with contextlib.suppress(RuntimeError):
            self._lock.release()


def is_forked() -> bool:
    return os.getpid() != _PARENT


def _after_fork() -> None:
    torch.set_num_threads(1)  # OpenMP's pool does not survive a fork, and waiting for it would hang
    for guard in list(_guards):
        guard.after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
