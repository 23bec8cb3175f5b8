"""Writes that differ from token to token of one pass: as marks on paths, and as the patches that make them."""

import functools
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple, cast

import numpy as np
import torch
from jaxtyping import Bool, Int
from torch import Tensor
from torch.nn import functional

from relrecall.network.editing.patches import as_it_was, by_token, hidden, in_layer, patches_at, written
from relrecall.network.editing.positions import SINK, last_of
from relrecall.network.editing.writes import Write
from relrecall.network.runner import Runner
from relrecall.network.running.passes import Packing, Patch, Path, Tokens
from relrecall.network.running.places import ATTENTION_SITES
from relrecall.runs.transfers import upload


class Act(NamedTuple):
    """One write at one token."""

    write: Write
    question: int  # whose value it takes
    ordinal: int  # for which of that question's tokens
    keys: tuple[int, ...] | None  # the positions attended to that it changes; None is all


Marks = Mapping[int, tuple[Act, ...]]  # by position in a path, or by number in a pass


def positions_written(runner: Runner, write: Write, path: Path) -> Sequence[int]:
    if write.token is not None:
        return runner.positions(write.token, path)
    return range(last_of(path) + 1) if write.lengths else range(SINK + write.spares_sink, len(path.ids))


def marks_of(runner: Runner, writes: Iterable[Write], question: int, path: Path) -> Marks:
    marks: dict[int, tuple[Act, ...]] = defaultdict(tuple)
    for write in writes:
        keys = None if write.keys is None else tuple(runner.positions(write.keys, path))
        if write.layers and keys != ():
            row = question if any(len(part) > 1 for part in write.tensors) else 0
            for ordinal, position in enumerate(positions_written(runner, write, path)):
                marks[position] += (Act(write, row, ordinal if write.lengths else 0, keys),)
    return dict(marks)


def first_layer(marks: Marks) -> int:
    """The lowest block that the marks change. A block's output can be changed without running the block."""
    writes = {act.write for acts in marks.values() for act in acts}
    return min(min(write.layers) + (write.site == "resid") for write in writes)


def patches_of_marks(
    runner: Runner, marked: Mapping[int, Hashable], width: int, packing: Packing | None, n_earlier: int = 0
) -> list[Patch]:
    """For a pass whose tokens have these marks. Without a packing, each row follows `n_earlier` tokens."""
    acts = [(number, act) for number, mark in cast(Marks, marked).items() for act in mark]
    if not acts:
        return []
    pending = _Acts(runner, acts, width, packing, n_earlier)
    together: dict[tuple[int, str, int, bool], list[Write]] = defaultdict(list)
    for write in pending.of_write:
        for layer in write.layers:
            together[write.turn, write.site, layer, write.hides].append(write)
    return [
        patch
        for (_, site, layer, _), writes in sorted(together.items(), key=lambda item: item[0])
        for patch in patches_at(
            (site, layer),
            layer,
            functools.partial(pending.apply, writes, layer),
            runner.network,
            is_midpoint=site == "resid_mid",
        )
    ]


class _Acts:
    """All the acts of one pass. Those at one place and turn are made at once, however many writes they are of."""

    def __init__(
        self,
        runner: Runner,
        acts: Sequence[tuple[int, Act]],
        width: int,
        packing: Packing | None,
        n_earlier: int,
    ) -> None:
        self._runner, self._packing, self._n_earlier = runner, packing, n_earlier
        self._acts = [act for _, act in acts]
        numbers, self._questions, self._ordinals = np.array(
            [(number, act.question, act.ordinal) for number, act in acts]
        ).T
        self._rows, self._columns = np.divmod(numbers, width)
        places = defaultdict(list)
        for place, act in enumerate(self._acts):
            places[act.write].append(place)
        self.of_write = {write: np.array(own) for write, own in places.items()}
        self._keys: tuple[Tensor, Tensor] | None = None

    def apply(self, writes: Sequence[Write], layer: int, state: Tensor) -> Tensor:
        site, device = writes[0].site, state.device
        own = [self.of_write[write] for write in writes]
        places = np.concatenate(own)
        rows, columns, chosen = upload(np.stack([self._rows[places], self._columns[places], places]), device)
        if site == "mask":  # rows that are alike may share one
            state = state.expand(max(len(state), self._rows.max() + 1), -1, -1, -1)
        before = by_token(site, state)[rows, columns]
        is_named = positions = None
        if site in ATTENTION_SITES:
            is_named, positions = (part.to(device) for part in self._keys_of(state.shape[-1]))
            is_named = is_named[chosen][:, None]
        if writes[0].hides:
            assert is_named is not None
            after = hidden(before, is_named, layer, self._runner.require_true)
        else:
            keeps, gains, values = zip(*(in_layer(write, layer) for write in writes), strict=True)
            keep, gain = (
                self._gathered([part[:, None] for part in parts], own, device) for parts in (keeps, gains)
            )
            value = self._gathered(values, own, device)
            if positions is not None and value.shape[-1] > 1:
                value = value.take_along_dim(positions[chosen].clamp(max=value.shape[-1] - 1)[:, None], -1)
            after = written(site, before, keep, gain * value, is_named)
        return as_it_was(site, by_token(site, state).index_put((rows, columns), after), state)

    def _gathered(self, tables: Sequence[Tensor], own: Sequence[np.ndarray], device: torch.device) -> Tensor:
        """Each act's row of its write's table, which is [question, token, unit, width]."""
        n_units, width = (max(table.shape[axis] for table in tables) for axis in (2, 3))
        parts, picks, count = [], [], 0
        for table, places in zip(tables, own, strict=True):
            n_questions, n_tokens, _, own_width = table.shape
            if n_questions == n_tokens == 1:
                part, pick = table[0], np.zeros_like(places)
            else:
                wanted = self._questions[places] % n_questions * n_tokens + self._ordinals[places] % n_tokens
                used, pick = np.unique(wanted, return_inverse=True)
                part = table[tuple(upload(np.stack(np.divmod(used, n_tokens)), table.device))]
            if 1 < own_width < width:  # attention over fewer tokens
                part = functional.pad(part, (0, width - own_width))
            parts.append(part.expand(-1, n_units, width))
            picks.append(count + pick)
            count += len(part)
        if not all(part.is_cpu for part in parts):
            parts = [upload(part, device) for part in parts]
        return upload(torch.cat(parts), device)[upload(np.concatenate(picks), device)]

    def _keys_of(self, n_keys: int) -> tuple[Bool[Tensor, "act key"], Int[Tensor, "act key"]]:
        """Whether each act names a key, and that key's position in the path of the act's token."""
        if self._keys is None:
            device = self._runner.device
            tokens = Tokens(*upload(np.stack([self._rows, self._columns]), device))
            if self._packing is None:
                sees = torch.arange(n_keys, device=device) <= self._n_earlier + tokens.columns[:, None]
            else:
                sees = tokens.of(self._packing.visible)
            positions = (sees.cumsum(1) - 1).clamp(min=0)  # a path's tokens stand in their order
            names = np.zeros((len(self._acts), n_keys), dtype=bool)
            for place, act in enumerate(self._acts):
                names[
                    place, slice(None) if act.keys is None else [key for key in act.keys if key < n_keys]
                ] = True
            self._keys = upload(names, device).gather(1, positions) & sees, positions
        return self._keys
