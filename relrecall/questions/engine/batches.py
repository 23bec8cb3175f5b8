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
from relrecall.network.running.places import Place
from relrecall.questions.engine.budget import Budget, budget_of, group_rows, token_bytes
from relrecall.questions.engine.trees import Tree, grow_trees
from relrecall.runs.progress import progress
from relrecall.runs.resources import shrinking
from relrecall.runs.transfers import upload

Value = TypeVar("Value")
Mode = Literal["fast", "plain", "gradient"]


class Inputs(NamedTuple):
    """The [row, token] inputs of a pass, on the model's device. Without a packing, each row is one path."""

    ids: Int[Tensor, "row token"]
    edited: Int[Tensor, "row token"]
    packing: Packing | None

    def repeated(self, times: int) -> "Inputs":
        """All the rows, and then all of them again."""
        packing = self.packing and Packing(*(torch.cat([part] * times) for part in self.packing))
        return Inputs(self.ids.repeat(times, 1), self.edited.repeat(times, 1), packing)

    def to_pass(
        self,
        patches: Sequence[Patch] = (),
        record: Sequence[Place] = (),
        logits_at: Tokens | None = None,
        past: Past | None = None,
        resume: Resume | None = None,
        mode: Mode = "fast",
    ) -> Pass:
        shortcuts = Shortcuts(past, self.packing, resume)
        return Pass(self.ids, patches, record, logits_at or (), shortcuts, mode, self.edited)


class Batch:
    """Some trees, one in each row. A token's number counts row by row through the padded rows.

    Attributes:
        paths: The trees' paths.
        first: The place of the first of them among all that are being run.
        routes: Each path's tokens, by number.
        width: The length of a row.
    """

    def __init__(
        self, runner: Runner, trees: Sequence[Tree], *, first: int = 0, packed: bool = True, fast: bool = True
    ) -> None:
        self.runner, self.trees, self.first = runner, trees, first
        self.width = max(map(len, trees))
        self.paths = [path for tree in trees for path in tree.paths]
        self.routes = [
            [row * self.width + node for node in route]
            for row, tree in enumerate(trees)
            for route in tree.routes
        ]
        self._fast = fast
        self.contents = np.zeros((len(trees), self.width, 2), dtype=np.int64)  # each token's id and edits
        for row, tree in enumerate(trees):
            self.contents[row, : len(tree)] = [(node.token, node.edited) for node in tree.nodes]
        packing = None
        if packed:
            packing = Packing(
                *(upload(part, runner.device) for part in (self.ancestry.sum(2) - 1, self.ancestry))
            )
        ids, edited = upload(self.contents, runner.device).unbind(2)
        self.inputs = Inputs(ids, edited, packing)

    @functools.cached_property
    def ancestry(self) -> Bool[np.ndarray, "row token token"]:
        """Whether the second token of a row is the first or comes before it in its path."""
        return np.stack([tree.ancestry(self.width) for tree in self.trees])

    def own(self, items: Sequence[Value]) -> Sequence[Value]:
        """Of some items, one for each path that is being run, those of this batch's paths."""
        return items[self.first : self.first + len(self.paths)]

    def numbers(self, positions: Iterable[Iterable[int]]) -> list[int]:
        """The numbers of some positions of each path, path by path."""
        return [
            route[position] for route, own in zip(self.routes, positions, strict=True) for position in own
        ]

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


def run_paths(
    runner: Runner,
    paths: Sequence[Path],
    work: Callable[[Batch], Value],
    *,
    fast: bool = True,
    bytes_per_token: int | None = None,
    pack: bool = True,
    memory_budget: float | None = None,
) -> Iterator[Value]:
    """Yield `work(batch)` for batches that hold the paths in order. One that runs out of memory is halved.

    Unless `fast`, each path is a plain pass of its own. Where paths cannot be packed, each is a row.
    """
    budget = budget_of(runner, bytes_per_token or token_bytes(runner), memory_budget)
    longest = max((len(path.ids) for path in paths), default=0)
    packed = fast and pack and runner.can_pack(longest, longest)
    if packed:
        trees = list(grow_trees(runner, paths, min(budget.tokens, runner.tokenizer.max_tokens)))
        packed = all(runner.can_pack(longest, len(tree)) for tree in trees)
    if not packed:
        trees = [Tree(runner, [path]) for path in paths]
    firsts = [0, *itertools.accumulate(len(tree.paths) for tree in trees)]

    def run(rows: Sequence[int]) -> Value:
        return work(
            Batch(runner, [trees[row] for row in rows], first=firsts[rows[0]], packed=packed, fast=fast)
        )

    if not fast:
        groups = [slice(row, row + 1) for row in range(len(trees))]
    elif packed:
        groups = list(group_rows(list(map(len, trees)), budget))
    else:
        groups = list(group_prompts(runner, [path.ids for path in paths], budget))
    for group in groups:
        yield from shrinking(run, range(len(trees))[group])


def run_by_length(
    runner: Runner, paths: Sequence[Path], work: Callable[[Batch, Sequence[int]], Sequence[Value]]
) -> list[Value]:
    """Each path's value. `work` gets batches of one length, which have no padding, and their paths' places."""
    places_by_length = defaultdict(list)
    for place, path in enumerate(paths):
        places_by_length[len(path.ids)].append(place)

    def values_of(places: Sequence[int]) -> Iterator[Value]:
        own = [paths[place] for place in places]
        for part in run_paths(runner, own, lambda batch: work(batch, batch.own(places)), pack=False):
            yield from part

    values: dict[int, Value] = {}
    for places in progress(places_by_length.values(), "Running the model"):
        values.update(zip(places, values_of(places), strict=True))
    return [values[place] for place in range(len(paths))]


def read_states(
    runner: Runner, paths: Sequence[Path], positions: Sequence[Iterable[int]], sites: Iterable[str]
) -> dict[str, Tensor]:
    """By site, the states at some positions of each path, path by path: float32 [chosen, layer, ...]."""

    def read(batch: Batch) -> dict[str, Tensor]:
        return batch.read(dict.fromkeys(sites, batch.tokens(batch.own(positions)).of))[0]

    parts = list(run_paths(runner, paths, read, bytes_per_token=token_bytes(runner, unembedded=0)))
    return {site: torch.cat([part[site] for part in parts]) for site in sites}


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
