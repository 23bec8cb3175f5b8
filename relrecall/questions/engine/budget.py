"""How many tokens a pass may hold, and which rows go together."""

import sys
from collections.abc import Iterator, Sequence
from numbers import Real
from typing import NamedTuple

from relrecall.errors import RelrecallError
from relrecall.network.runner import Runner
from relrecall.runs.resources import available_memory

CPU_MEMORY = 2e9  # bytes of activations
ROW_TOKENS = 128  # in a wider row, attention costs more than packing saves
USUAL_PADDING = 1 / 16  # the share of a pass that may be padding, besides its overhead
SCORE_COPIES, KEY_COPIES = (
    5,
    4,
)  # that attention holds at once, of a layer's scores, and of its keys or values


class Budget(NamedTuple):
    """The limits of one pass.

    Attributes:
        tokens: The most that it may hold.
        overhead: What starting it costs, as a number of tokens. Wasting fewer than these beats another pass.
        per_row: What each row takes besides its own tokens, likewise: it holds a copy of a prefix's keys and values.
    """

    tokens: int
    overhead: int
    per_row: int = 0


# A CPU is fastest while activations stay in its cache. A device must launch each operation, whatever its size.
CPU_BUDGET, DEVICE_BUDGET = Budget(1024, overhead=64), Budget(16384, overhead=1024)


def memory_of(runner: Runner, memory_budget: float | None) -> float:
    """The bytes of activations to hold: those asked for, or half of what a device has free."""
    if memory_budget is None:
        return CPU_MEMORY if runner.device.type == "cpu" else available_memory(runner.device) / 2
    if not isinstance(memory_budget, Real) or not float(memory_budget) > 0:
        raise RelrecallError(
            f"memory_budget must be a positive number of bytes, such as 8e9, not {memory_budget!r}."
        )
    return min(memory_budget, sys.maxsize)  # it is divided into whole numbers, which infinity is not


def token_bytes(runner: Runner, *, keys: int = 2 * ROW_TOKENS, unembedded: float = 1, states: int = 0) -> int:
    """The memory that one token takes in a pass.

    Args:
        runner: The model.
        keys: How many tokens it attends over.
        unembedded: The share of tokens whose logits are kept.
        states: How many of its states are kept in every layer.
    """
    width = max(runner.d_model, runner.n_heads * runner.d_head)
    block = (
        12 * width + 4 * (runner.network.bridge.cfg.d_mlp or 4 * width) + SCORE_COPIES * runner.n_heads * keys
    )
    return int(4 * (block + 3 * unembedded * runner.vocabulary + states * runner.n_layers * width))


def budget_of(runner: Runner, bytes_per_token: int, memory_budget: float | None = None) -> Budget:
    """The device's usual budget, lowered to what fits its memory."""
    usual = CPU_BUDGET if runner.device.type == "cpu" else DEVICE_BUDGET
    return usual._replace(tokens=min(usual.tokens, int(memory_of(runner, memory_budget) // bytes_per_token)))


def budget_after(
    runner: Runner, start: int, bytes_per_token: int, memory_budget: float | None = None
) -> Budget:
    """The budget for rows that follow a prefix of `start` tokens, over which each of their tokens also attends."""
    each = bytes_per_token + 4 * SCORE_COPIES * runner.n_heads * start
    of_row = 4 * KEY_COPIES * runner.n_heads * runner.d_head * start
    return budget_of(runner, each, memory_budget)._replace(per_row=of_row // each)


def group_rows(widths: Sequence[int], budget: Budget) -> Iterator[slice]:
    """Runs of rows that make one pass each, once they are padded to their widest."""
    start = widest = used = 0
    for place, width in enumerate(widths):
        size = (place + 1 - start) * max(widest, width)
        padding = size - used - width
        is_full = size + (place + 1 - start) * budget.per_row > budget.tokens
        if place > start and (is_full or padding > budget.overhead + size * USUAL_PADDING):
            yield slice(start, place)
            start, widest, used = place, 0, 0
        widest = max(widest, width)
        used += width
    if widths:
        yield slice(start, len(widths))
