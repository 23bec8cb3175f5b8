"""What some paths open with runs once, in pieces, and all that follows reads its keys and values."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from relrecall.network.runner import Runner
from relrecall.network.running.passes import Pass, Past, Patch, Path, Resume, Shortcuts
from relrecall.network.running.places import Place
from relrecall.questions.engine.budget import ROW_TOKENS, Budget, budget_of, token_bytes
from relrecall.runs.resources import with_smaller_pieces

# Each token's id, and in the high bits what `Runner.edited` gives it.
Opening = Int[np.ndarray, " token"]
NO_OPENING: Opening = np.zeros(0, dtype=np.int64)
ID_BITS = 32
LONGEST_IN_A_ROW = 1024  # beyond this, the square of a row's scores costs more than a pass of its own
OVERHEADS_PER_PIECE = 4


class Prefix:
    """An opening that has been run. The runner keeps its last long one, so a later one runs only where it differs.

    Attributes:
        length: Its number of tokens.
        past: Its frozen keys and values, unless it is empty.
        states: What was to be recorded of it, as [1, token, ...].
    """

    def __init__(
        self,
        runner: Runner,
        opening: Opening = NO_OPENING,
        record: Sequence[Place] = (),
        memory_budget: float | None = None,
    ) -> None:
        self._runner, self.length = runner, len(opening)
        self.past: Past | None = None
        self.states: dict[Place, Tensor] = {}
        if self.length:
            each = token_bytes(runner, keys=self.length, unembedded=0)
            budget = budget_of(runner, each, memory_budget)
            piece = min(budget.tokens, max(ROW_TOKENS, OVERHEADS_PER_PIECE * budget.overhead))
            with (
                torch.inference_mode(False),
                torch.no_grad(),
            ):  # derivatives may be taken through what follows
                run = functools.partial(_run_in_pieces, runner, opening, record)
                self.past, self.states = with_smaller_pieces(run, piece)

    def followed_by(
        self,
        paths: Sequence[Path],
        patches: Sequence[Patch] = (),
        record: Sequence[Place] = (),
        resume: Resume | None = None,
    ) -> Pass:
        """The pass over the rest of each path, padded on the right."""
        rests = [torch.tensor([path.ids, self._runner.edited(path)]).T[self.length :] for path in paths]
        ids, edited = pad_sequence(rests, batch_first=True).unbind(2)
        return Pass(ids, patches, record, shortcuts=Shortcuts(self.past, resume=resume), edited=edited)


def opening_of(runner: Runner, paths: Iterable[Path], most_tokens: int) -> Opening:
    """What the paths share before any mark, up to `most_tokens`. It is empty if the model cannot reuse a prefix."""
    paths = list(paths)
    length = min(most_tokens, *(min([len(path.prompt) - 1, *path.marks]) for path in paths))
    if length <= 0 or not runner.can_reuse_prefix(max(len(path.ids) for path in paths)):
        return NO_OPENING
    distinct = {(path.ids[:length], runner.edited(path)[:length]) for path in paths}
    return functools.reduce(
        _shared, (np.array(ids) + (np.array(edited) << ID_BITS) for ids, edited in distinct)
    )


def long_opening_of(runner: Runner, paths: Iterable[Path], most_tokens: int) -> Opening:
    """As `opening_of`, but empty where it is too short ever to repay a pass of its own."""
    return opening_of(runner, paths, most_tokens) if most_tokens >= ROW_TOKENS else NO_OPENING


def by_opening(
    openings: Sequence[Opening], budget: Budget, repeats: Callable[[range], int] = lambda run: 1
) -> Iterator[tuple[range, Opening]]:
    """Runs of items, each with the opening to run before it. That is empty where it would not repay its passes.

    `repeats` says how many rows would otherwise hold a run's opening.
    """

    def pays(found: tuple[range, Opening]) -> bool:
        run, length = found[0], len(found[1])
        fills_half_a_pass = length >= ROW_TOKENS and 2 * length * repeats(run) >= budget.tokens
        return fills_half_a_pass or length >= LONGEST_IN_A_ROW

    for is_paying, runs in itertools.groupby(_nearly_alike(openings), pays):
        found = list(runs)
        yield from found if is_paying else [(range(found[0][0].start, found[-1][0].stop), NO_OPENING)]


def _nearly_alike(openings: Sequence[Opening]) -> Iterator[tuple[range, Opening]]:
    """Runs of openings that differ in no more than a row's tokens at their ends, and what each run shares."""
    start = 0
    while start < len(openings):
        stop, shared, longest = start + 1, openings[start], len(openings[start])
        while stop < len(openings):
            with_next, longest = _shared(shared, openings[stop]), max(longest, len(openings[stop]))
            if longest - len(with_next) > ROW_TOKENS or len(with_next) < min(longest, ROW_TOKENS):
                break
            stop, shared = stop + 1, with_next
        yield range(start, stop), shared
        start = stop


def _shared(one: Opening, other: Opening) -> Opening:
    if not (length := min(len(one), len(other))):
        return NO_OPENING
    differences = np.flatnonzero(one[:length] != other[:length])
    return one[: differences[0] if len(differences) else length]


def _run_in_pieces(
    runner: Runner, opening: Opening, record: Sequence[Place], piece: int
) -> tuple[Past, dict[Place, Tensor]]:
    done, past, piece = 0, Past(), max(1, piece)
    parts: dict[Place, list[Tensor]] = {place: [] for place in record}
    if len(opening) >= ROW_TOKENS and runner.last_prefix:
        tokens, kept, states = runner.last_prefix[0]
        if set(record) <= set(states) and (done := len(_shared(tokens, opening))):
            past, parts = kept.first(done), {place: [states[place][:, :done]] for place in record}
        if done < len(opening):  # or two long pasts would stand side by side
            runner.last_prefix.clear()
        del kept, states
    edited, ids = np.divmod(opening, 1 << ID_BITS)
    for start in range(done, len(opening), piece):
        own = np.s_[None, start : start + piece]
        step = Pass(
            torch.from_numpy(ids[own]),
            record=record,
            shortcuts=Shortcuts(past),
            edited=torch.from_numpy(edited[own]),
        )
        for place, state in runner.run(step).states.items():
            parts[place].append(state)
    past.freeze()
    states = {place: own[0] if len(own) == 1 else torch.cat(own, dim=1) for place, own in parts.items()}
    if done < len(opening) and len(opening) >= ROW_TOKENS:
        runner.last_prefix[:] = [(opening, past, states)]
    return past, states
