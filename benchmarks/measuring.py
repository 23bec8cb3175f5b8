"""Clocks, memory gauges and the table's rows."""

import ctypes
import functools
import gc
import json
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil
import torch

from relrecall.network.running import kernels


def timed(work: Callable[[], Any], repeats: int = 1) -> tuple[float, Any]:
    """The median seconds, and the last result."""
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        result = work()
        seconds.append(time.perf_counter() - start)
    return sorted(seconds)[repeats // 2], result


def matmul_throughput() -> tuple[float, float]:
    """Float32 operations per second on 2048-square matrices: torch's default product, and the best one."""
    size = 64 if "--tiny" in sys.argv else 2048
    a, b = torch.randn(2, size, size)
    rates = [
        2 * size**3 / timed(functools.partial(product, a, b), 15)[0]
        for product in (torch.matmul, kernels.linear)
    ]
    return rates[0], max(rates)


@contextmanager
def products(repeats: int = 1) -> Iterator[dict[str, float]]:
    """Count the operations and seconds of the model's weight products, for one of several repeats."""
    totals, linear = {"operations": 0.0, "seconds": 0.0}, kernels.linear

    def counted(x: torch.Tensor, weight: torch.Tensor, bias: Any = None) -> torch.Tensor:
        seconds, result = timed(lambda: linear(x, weight, bias))
        totals["operations"] += 2 * x.numel() * len(weight) / repeats
        totals["seconds"] += seconds / repeats
        return result

    kernels.linear = counted
    try:
        yield totals
    finally:
        kernels.linear = linear


def compare(work: str, plain: float, fast: float, totals: dict[str, float] | None, agreement: str) -> None:
    line = f"{work}: plain {plain:.3g} s, fast {fast:.3g} s, {plain / fast:.1f}x; {agreement}"
    if totals is not None:
        _, best = matmul_throughput()  # measured anew, as the machine's speed drifts
        line += (
            f"; {totals['operations'] / fast / best:.0%} of the best matmul rate ({best / 1e9:.0f} GFLOP/s), "
            f"{totals['seconds'] / fast:.0%} of the time in weight products"
        )
    print(line, flush=True)


def agree(found: torch.Tensor, expected: torch.Tensor, limit: float) -> str:
    gap = float((found - expected).abs().max())
    if not gap <= limit:
        raise SystemExit(f"The results differ by {gap:.1e}, over {limit:.1e}.")
    return f"largest difference {gap:.0e}"


def in_nnsight(script: str, case: Any) -> tuple[float, torch.Tensor]:
    """The seconds and the result that a script prints, in an environment of nnsight's own."""
    here = Path(__file__).parent
    python = here.parent / ".venv-nnsight/bin/python"
    if not python.exists():
        subprocess.run([sys.executable, "-m", "venv", python.parent.parent], check=True)
    subprocess.run([python, "-m", "pip", "install", "--quiet", "torch==2.13.0", "nnsight==0.8.1"], check=True)
    seconds, found = json.loads(
        subprocess.check_output([python, here / script, json.dumps(case)]).splitlines()[-1]
    )
    return seconds, torch.tensor(found)


def resident() -> int:
    return int(psutil.Process().memory_info().rss)


def settled() -> int:
    """Resident memory once glibc has handed back what is free, so that reusing it shows as growth."""
    gc.collect()
    if sys.platform == "linux":
        ctypes.CDLL(None).malloc_trim(0)
    return resident()


def peak_growth(work: Callable[[], Any]) -> tuple[float, float, Any]:
    """Seconds, the most megabytes of resident memory above the start, and the result."""
    samples, done = [settled()], threading.Event()

    def watch() -> None:
        while not done.wait(0.005):
            samples.append(resident())

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        seconds, result = timed(work)
    finally:
        done.set()
        watcher.join()
    return seconds, (max(*samples, resident()) - samples[0]) / 1e6, result
