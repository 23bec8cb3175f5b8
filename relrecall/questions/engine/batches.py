"""Trees side by side as one pass, and the loop that runs any number of paths."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple, TypeVar

import numpy as np
import torch
from jaxtyping import Bool, Int
from torch import Tensor
from torch.nn import functional

from relrecall.network.runner import Runner
from relrecall.network.running.passes import (
    Ids,
    Output,
    Packing,
    Pass,
    Past,
    Patch,
    Path,
    Resume,
    Shortcuts,
    Tokens,
)
from relrecall.network.running.places import Place, every_layer
from relrecall.questions.engine.budget import Budget, budget_after, budget_of, group_rows, token_bytes
from relrecall.questions.engine.prefixes import (
    LONGEST_IN_A_ROW,
    NO_OPENING,
    Prefix,
    by_opening,
    long_opening_of,
)
from relrecall.questions.engine.trees import IN_PREFIX, Tree, grow_trees
from relrecall.runs.progress import progress
from relrecall.runs.resources import shrinking
from relrecall.runs.transfers import upload

Value = TypeVar("Value")
Mode = Literal["fast", "plain", "gradient"]
LAST = -1  # as `read_from`: the last token of each prompt


class Inputs(NamedTuple):
    """The [row, token] inputs of a pass, on the model's device. Without a packing, each row is one path."""

    ids: Int[Tensor, "row token"]
    edited: Int[Tensor, "row token"]
    packing: Packing | None
    prefix: Past | None = None  # of what all rows follow

    def repeated(self, times: int) -> "Inputs":
        """All the rows, and then all of them again."""
        packing = self.packing and Packing(*(torch.cat([part] * times) for part in self.packing))
        return Inputs(self.ids.repeat(times, 1), self.edited.repeat(times, 1), packing, self.prefix)

    def to_pass(
        self,
        patches: Sequence[Patch] = (),
        record: Sequence[Place] = (),
        logits_at: Tokens | None = None,
        past: Past | None = None,
        resume: Resume | None = None,
        mode: Mode = "fast",
    ) -> Pass:
        if past is not None and not past.is_frozen:
            past.prefix = self.prefix
        shortcuts = Shortcuts(self.prefix if past is None else past, self.packing, resume)
        return Pass(self.ids, patches, record, logits_at or (), shortcuts, mode, self.edited)


class Batch:
    """Some trees, one in each row. A token's number counts row by row through the padded rows.

    Attributes:
        paths: The trees' paths.
        first: The place of the first of them among all that are being run.
        routes: Each path's tokens, by number. Those of the prefix have none.
        prefix: What all the paths open with, which has run already.
        start: Its length. A row's attention is over the prefix's tokens, and then its own.
        width: The length of a row.
    """

    def __init__(
        self,
        runner: Runner,
        trees: Sequence[Tree],
        prefix: Prefix | None = None,
        *,
        first: int = 0,
        packed: bool = True,
        fast: bool = True,
    ) -> None:
        self.runner, self.trees, self.first = runner, trees, first
        self.prefix = prefix or Prefix(runner)
        self.start = self.prefix.length
        self.width = max(map(len, trees))
        self.paths = [path for tree in trees for path in tree.paths]
        self.routes = [
            [IN_PREFIX] * self.start + [row * self.width + node for node in route]
            for row, tree in enumerate(trees)
            for route in tree.routes
        ]
        self._fast = fast
        self.contents = np.zeros((len(trees), self.width, 2), dtype=np.int64)  # each token's id and edits
        for row, tree in enumerate(trees):
            self.contents[row, : len(tree)] = [(node.token, node.edited) for node in tree.nodes]
        packing = self.packing(self.ancestry) if packed else None
        ids, edited = upload(self.contents, runner.device).unbind(2)
        self.inputs = Inputs(ids, edited, packing, self.prefix.past)

    @functools.cached_property
    def ancestry(self) -> Bool[np.ndarray, "row token token"]:
        """Whether the second token of a row is the first or comes before it in its path."""
        return np.stack([tree.ancestry(self.width) for tree in self.trees])

    def packing(self, visible: Bool[np.ndarray, "row token key"]) -> Packing:
        """That of tokens which see the whole prefix, and then what is `visible`."""
        positions, seen = (
            upload(part, self.runner.device) for part in (self.start + visible.sum(2) - 1, visible)
        )
        return Packing(positions, functional.pad(seen, (self.start, 0), value=True) if self.start else seen)

    def keys(self, place: int) -> list[int]:
        """For each token of a path, its column in the attention of the path's row."""
        own = (self.start + number % self.width for number in self.routes[place][self.start :])
        return [*range(self.start), *own]

    def own(self, items: Sequence[Value]) -> Sequence[Value]:
        """Of some items, one for each path that is being run, those of this batch's paths."""
        return items[self.first : self.first + len(self.paths)]

    def numbers(self, positions: Iterable[Iterable[int]]) -> list[int]:
        """The numbers of some positions of each path, path by path."""
        numbers = [
            route[position] for route, own in zip(self.routes, positions, strict=True) for position in own
        ]
        assert IN_PREFIX not in numbers, "a token before `read_from` is read"
        return numbers

    def tokens(self, positions: Iterable[Iterable[int]]) -> Tokens:
        """Some positions of each path, path by path."""
        return self.numbered(self.numbers(positions))

    def numbered(self, numbers: Sequence[int] | Tensor) -> Tokens:
        return Tokens.numbered(numbers, self.width, self.runner.device)

    def marked(self) -> dict[int, Hashable]:
        """Each marked token's mark, by its number."""
        return {
            row * self.width + number: node.mark
            for row, tree in enumerate(self.trees)
            for node, number in tree.nodes.items()
            if node.mark is not None
        }

    def run(
        self,
        patches: Sequence[Patch] = (),
        record: Sequence[Place] = (),
        logits_at: Tokens | None = None,
        past: Past | None = None,
    ) -> Output:
        mode: Mode = "fast" if self._fast else "plain"
        return self.runner.run(self.inputs.to_pass(patches, record, logits_at, past, mode=mode))

    def read(
        self,
        wanted: Mapping[str, Callable[[Tensor], Tensor]],
        logits_at: Tokens | None = None,
        layers: Sequence[int] = (),
    ) -> tuple[dict[str, Tensor], Tensor]:
        """By site, the part that is `wanted` of each layer's state, as float32 [chosen, layer, ...]; and the logits.

        Only those parts are kept as the pass goes by. Without `layers`, all are read.
        """
        runner, layers, kept = self.runner, layers or range(self.runner.n_layers), {}

        def keep(site: str, layer: int, state: Tensor) -> None:
            kept[site, layer] = wanted[site](state).to(runner.device)

        patches = [
            Patch((site, layer), functools.partial(keep, site, layer)) for site in wanted for layer in layers
        ]
        # A pass that records nothing runs its last block only for the tokens that it unembeds.
        logits = self.run(patches, [("resid", runner.n_layers - 1)] if logits_at else [], logits_at).logits
        stacked = {site: torch.stack([kept[site, layer] for layer in layers], dim=1) for site in wanted}
        if "scores" in stacked:  # a hidden token's may be -inf
            stacked["scores"] = stacked["scores"].float().clamp(min=torch.finfo(torch.float32).min)
        return {site: runner.require_finite(state.float()) for site, state in stacked.items()}, logits

    def read_at(
        self,
        positions: Mapping[str, Sequence[Sequence[int]]],
        logits_at: Tokens | None = None,
        layers: Sequence[int] = (),
    ) -> tuple[dict[str, Tensor], Tensor]:
        """As `read`, at each site's positions of each path. Those in the prefix must have been recorded."""
        layers = layers or range(self.runner.n_layers)
        # A token of the row stands in for each of the prefix's.
        tokens = {
            site: self.tokens(
                [self.start if 0 <= each < self.start else each for each in own] for own in by_path
            )
            for site, by_path in positions.items()
        }
        states, logits = self.read({site: own.of for site, own in tokens.items()}, logits_at, layers)
        for site, by_path in positions.items():
            chosen = enumerate(itertools.chain(*by_path))
            if early := [(place, position) for place, position in chosen if 0 <= position < self.start]:
                places, columns = upload(early, self.runner.device).T
                for slot, layer in enumerate(layers):
                    recorded = self.prefix.states[site, layer][0].to(states[site])
                    states[site][places, slot] = self.runner.require_finite(recorded[columns])
        return states, logits


def run_paths(
    runner: Runner,
    paths: Sequence[Path],
    work: Callable[[Batch], Value],
    *,
    read_from: int | Sequence[int] = 0,
    record_prefix: Sequence[Place] = (),
    fast: bool = True,
    bytes_per_token: int | None = None,
    pack: bool = True,
    memory_budget: float | None = None,
) -> Iterator[Value]:
    """Yield `work(batch)` for batches that hold the paths in order. One that runs out of memory is halved.

    Args:
        runner: The model.
        paths: What to run.
        work: It runs a batch.
        read_from: The first position whose states `work` needs, in all paths or in each; or `LAST`. What comes
            before that and before any mark runs as a `Prefix`, if it is long.
        record_prefix: The states to keep of such a prefix.
        fast: If false, each path is a plain pass of its own.
        bytes_per_token: As `token_bytes` gives, for a row without a prefix.
        pack: Whether paths may share a row. Where they cannot, each is one.
        memory_budget: The bytes of activations to hold.
    """
    each = bytes_per_token or token_bytes(runner)
    firsts = [read_from] * len(paths) if isinstance(read_from, int) else read_from
    openings = [
        long_opening_of(runner, [path], first % len(path.prompt)) if fast else NO_OPENING
        for path, first in zip(paths, firsts, strict=True)
    ]

    def can_pack(place: int) -> bool:
        length = len(paths[place].ids)
        return fast and pack and runner.can_pack(length, length)

    def repeats(places: range) -> int:
        return 1 if can_pack(places[0]) else len(places)

    runs = list(by_opening(openings, budget_of(runner, each, memory_budget), repeats))
    for places, opening in runs:
        longest = max(len(paths[place].ids) for place in places)
        runner.require_room(longest - len(opening), longest)
    for places, opening in runs:
        prefix = Prefix(runner, opening, record_prefix, memory_budget)
        budget = budget_after(runner, prefix.length, each, memory_budget)
        for packed, alike in itertools.groupby(places, can_pack):  # one beyond a window unpacks no other
            own = list(alike)
            yield from run_after(
                runner,
                prefix,
                paths[own[0] : own[-1] + 1],
                work,
                budget,
                first=own[0],
                packed=packed,
                fast=fast,
            )
        del prefix  # before the next is run


def run_after(
    runner: Runner,
    prefix: Prefix,
    paths: Sequence[Path],
    work: Callable[[Batch], Value],
    budget: Budget,
    *,
    first: int = 0,
    packed: bool = True,
    fast: bool = True,
) -> Iterator[Value]:
    """As `run_paths`, for paths that all open with `prefix`."""
    start, longest = prefix.length, max((len(path.ids) for path in paths), default=0)
    if packed:
        trees = list(grow_trees(runner, paths, min(budget.tokens, runner.tokenizer.max_tokens), start))
        packed = all(runner.can_pack(longest, start + len(tree)) for tree in trees)
    if not packed:
        trees = [Tree(runner, [path], start) for path in paths]
    firsts = list(itertools.accumulate((len(tree.paths) for tree in trees), initial=first))

    def run(rows: Sequence[int]) -> Value:
        own = [trees[row] for row in rows]
        return work(Batch(runner, own, prefix, first=firsts[rows[0]], packed=packed, fast=fast))

    if not fast:
        groups = [slice(row, row + 1) for row in range(len(trees))]
    elif packed:
        groups = list(group_rows(list(map(len, trees)), budget))
    else:
        groups = list(group_prompts(runner, [path.ids for path in paths], budget, start))
    for group in groups:
        yield from shrinking(run, range(len(trees))[group])


def run_by_length(
    runner: Runner,
    paths: Sequence[Path],
    work: Callable[[Batch, Sequence[int]], Sequence[Value]],
    read_from: int | Sequence[int] = 0,
) -> list[Value]:
    """Each path's value. `work` gets batches of one length, which have no padding, and their paths' places."""
    places_by_length = defaultdict(list)
    for place, path in enumerate(paths):
        places_by_length[len(path.ids)].append(place)

    def values_of(places: Sequence[int]) -> Iterator[Value]:
        own = [paths[place] for place in places]
        firsts = read_from if isinstance(read_from, int) else [read_from[place] for place in places]
        for part in run_paths(
            runner, own, lambda batch: work(batch, batch.own(places)), read_from=firsts, pack=False
        ):
            yield from part

    values: dict[int, Value] = {}
    for places in progress(places_by_length.values(), "Running the model"):
        values.update(zip(places, values_of(places), strict=True))
    return [values[place] for place in range(len(paths))]


def read_states(
    runner: Runner, paths: Sequence[Path], positions: Sequence[Sequence[int]], sites: Iterable[str]
) -> dict[str, Tensor]:
    """By site, the states at some positions of each path, path by path: float32 [chosen, layer, ...]."""

    def read(batch: Batch) -> dict[str, Tensor]:
        return batch.read_at(dict.fromkeys(sites, batch.own(positions)))[0]

    places = [place for site in sites for place in every_layer(site, runner.n_layers)]
    (firsts, recorded), each = to_read_at(paths, positions, places), token_bytes(runner, unembedded=0)
    parts = list(
        run_paths(runner, paths, read, read_from=firsts, record_prefix=recorded, bytes_per_token=each)
    )
    return {site: torch.cat([part[site] for part in parts]) for site in sites}


def widest_row(paths: Sequence[Path], read_from: Sequence[int]) -> int:
    """The most tokens of a path that may stand in a row, and not in a prefix."""
    widths = (
        len(path.ids) - first * (first >= LONGEST_IN_A_ROW)
        for path, first in zip(paths, read_from, strict=True)
    )
    return max(widths, default=0)


def first_read(paths: Sequence[Path], positions: Iterable[Iterable[int]]) -> list[int]:
    """As `read_from`, for work that reads some positions of each path, and perhaps its target."""
    return [
        min([len(path.prompt) - 1, *(position % len(path.ids) for position in own)])
        for path, own in zip(paths, positions, strict=True)
    ]


def to_read_at(
    paths: Sequence[Path], positions: Sequence[Sequence[int]], places: Sequence[Place]
) -> tuple[list[int], Sequence[Place]]:
    """`read_from` and `record_prefix` for `Batch.read_at`. A long stretch that is read runs as a prefix too."""
    firsts = first_read(paths, positions)
    if all(len(path.prompt) - first < LONGEST_IN_A_ROW for path, first in zip(paths, firsts, strict=True)):
        return firsts, ()
    return first_read(paths, ([each for each in own if each < 0] for own in positions)), places


def group_prompts(
    runner: Runner, prompts: Sequence[Ids], budget: Budget, skipped: int = 0
) -> Iterator[slice]:
    """Runs of prompts that may be the rows of one pass, of which the first `skipped` tokens are not run.

    They are padded on the right, where causal attention never looks. A Hook sees only copies of one prompt, and no
    padding may carry a prompt past a length at which attention changes.
    """

    def kind(ids: Ids) -> Hashable:
        return ids if runner.has_hooks else len(ids) > runner.window and len(ids)

    start = 0
    for _, alike in itertools.groupby(prompts, kind):
        widths = [len(ids) - skipped for ids in alike]
        for rows in group_rows(widths, budget):
            yield slice(start + rows.start, start + rows.stop)
        start += len(widths)
