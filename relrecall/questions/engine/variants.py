"""Scoring many variants of some paths. Each runs no token before its first mark, and no layer below its lowest.

The paths run once as they are, and their keys, values and residuals are kept. A variant is a branch of that run, and
the branches that start at one layer, or at a few, share a pass. Where that would not repay a second pass, or the
model cannot be packed, each variant is a path of its own. A loop keeps the first run from one call to the next.
"""

import functools
import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn import functional

from relrecall.network.runner import Runner
from relrecall.network.running.passes import Past, Path, Resume
from relrecall.network.running.places import Place, every_layer
from relrecall.questions.engine.batches import LAST, Batch, Mode, run_paths, widest_row
from relrecall.questions.engine.branches import Branches
from relrecall.questions.engine.budget import (
    ROW_TOKENS,
    Budget,
    budget_after,
    budget_of,
    group_rows,
    token_bytes,
)
from relrecall.questions.engine.marks import Marks, first_layer, patches_of_marks
from relrecall.questions.engine.scoring import NOWHERE, Scorer, padded
from relrecall.questions.engine.trees import SHARING_BONUS
from relrecall.runs.resources import shrinking
from relrecall.runs.transfers import upload

KEPT_STATES = 3  # of each token and layer: a key, a value and the residual


class Predicted(NamedTuple):
    """Of each token of a target. Past its end, the log-probability is 0 and the rank is 1."""

    log_probabilities: Float[Tensor, "... place"]  # with `of_vocabulary`, [..., place, vocab]
    ranks: Int[Tensor, "... place"]
    tops: Int[Tensor, "... place"]  # the likeliest token in its place


class _Variant(NamedTuple):
    path: int
    number: int
    marks: Marks
    layer: int  # the first that it must run


class _Branch(NamedTuple):
    """What some variants run: those of one prompt's answers share all but the answers' own tokens."""

    layer: int
    tokens: list[int]  # by their numbers in the first pass
    marks: Marks  # likewise
    variants: list[_Variant]


class _How(NamedTuple):
    mode: Mode
    memory_budget: float | None
    of_vocabulary: bool


Kept = dict[Hashable, tuple["_FirstPass", int]]  # each path's first pass, and its place in that


def score_variants(
    runner: Runner,
    paths: Sequence[Path],
    marks: Sequence[Sequence[Marks]],
    *,
    fast: bool = True,
    gradient: bool = False,
    memory_budget: float | None = None,
    of_vocabulary: bool = False,
    kept: Kept | None = None,
) -> Predicted:
    """[path, 1 + variant, place]: each path as it is, and then under each of its `marks`, of which all have as many.

    With `of_vocabulary`, each place has every token's log-probability. `kept` starts empty, and spares later calls
    with the same runner the first pass of the same paths.
    """
    variants = [
        [_Variant(path, number, own, first_layer(own)) for number, own in enumerate(of_path, 1) if own]
        for path, of_path in enumerate(marks)
    ]
    n_places = max(len(path.target) for path in paths)
    can_branch = [fast and _can_branch(runner, path) for path in paths]
    branching = list(itertools.compress(range(len(paths)), can_branch))
    is_one_off = not gradient and kept is None
    if is_one_off and not _is_worth_branching(runner, [(paths[each], variants[each]) for each in branching]):
        branching = []
    whole = sorted(set(range(len(paths))).difference(branching))
    how = _How("gradient" if gradient else "fast" if fast else "plain", memory_budget, of_vocabulary)
    with torch.set_grad_enabled(gradient):
        found = [
            *_by_branches(runner, paths, variants, branching, how, kept),
            *_by_paths(runner, paths, variants, whole, how, fast=fast),
        ]
        # A variant that marks nothing is the path as it is.
        cells = [cell for own, _ in found for cell in own]
        source = torch.full((len(paths), 1 + len(marks[0])), -1)
        source[tuple(torch.tensor(cells).T)] = torch.arange(len(cells))
        source = upload(torch.where(source < 0, source[:, :1], source), runner.device)
        parts = zip(*(_widened(predicted, n_places) for _, predicted in found), strict=True)
        return Predicted(*(torch.cat(part)[source] for part in parts))


_Found = tuple[list[tuple[int, int]], Predicted]  # each row's path and variant


def _can_branch(runner: Runner, path: Path) -> bool:
    length = len(path.ids)
    return runner.can_pack(length, 2 * ROW_TOKENS + (2 + SHARING_BONUS) * length)


def _is_worth_branching(runner: Runner, by_path: Iterable[tuple[Path, Sequence[_Variant]]]) -> bool:
    """As paths, variants would run their lower layers, and each further row would repeat the prompt."""
    saved = 0.0
    for path, variants in by_path:
        sizes = [len(path.ids) - min(variant.marks) for variant in variants]
        saved += sum(size * each.layer for size, each in zip(sizes, variants, strict=True)) / runner.n_layers
        saved += len(path.ids) * (len(variants) if len(path.ids) > ROW_TOKENS else sum(sizes) // ROW_TOKENS)
    return saved > budget_of(runner, 1).overhead


def _by_paths(
    runner: Runner,
    paths: Sequence[Path],
    variants: Sequence[Sequence[_Variant]],
    chosen: Sequence[int],
    how: _How,
    *,
    fast: bool,
) -> Iterator[_Found]:
    runs = [each for path in chosen for each in (_Variant(path, 0, {}, 0), *variants[path])]

    def score(batch: Batch) -> _Found:
        scorer = Scorer.of(batch)
        patches = patches_of_marks(runner, batch.marked(), batch.width, batch.inputs.packing, batch.start)
        logits = runner.run(batch.inputs.to_pass(patches, logits_at=scorer.logits_at, mode=how.mode)).logits
        return [(each.path, each.number) for each in batch.own(runs)], _read(scorer, logits, how)

    marked = [paths[each.path]._replace(marks=each.marks) for each in runs]
    return run_paths(runner, marked, score, read_from=LAST, fast=fast, memory_budget=how.memory_budget)


def _by_branches(
    runner: Runner,
    paths: Sequence[Path],
    variants: Sequence[Sequence[_Variant]],
    chosen: Sequence[int],
    how: _How,
    kept: Kept | None,
) -> Iterator[_Found]:
    def key(path: int) -> Hashable:
        return paths[path].prompt, paths[path].target, runner.edited(paths[path]), how.of_vocabulary

    def first_mark(path: int) -> int:
        return min([len(paths[path].prompt) - 1, *(min(variant.marks) for variant in variants[path])])

    places_in: dict[_FirstPass, dict[int, int]] = defaultdict(dict)
    new = []
    for path in chosen:
        if kept and key(path) in kept and kept[key(path)][0].batch.start <= first_mark(path):
            first, place = kept[key(path)]
            places_in[first][path] = place
        else:
            new.append(path)
    for first, places in places_in.items():
        yield from _Branching(first, places, variants, how).found()

    def score(batch: Batch) -> list[_Found]:
        places = {path: place for place, path in enumerate(batch.own(new))}
        starts = {each.layer for path in places for each in variants[path] if each.layer}
        record: list[Place] = [("resid", layer - 1) for layer in sorted(starts)]
        first = _FirstPass(batch, record if kept is None else every_layer("resid", runner.n_layers), how)
        if kept is not None:
            kept.update({key(path): (first, place) for path, place in places.items()})
        return _Branching(first, places, variants, how).found()

    firsts = list(map(first_mark, new))
    each = token_bytes(
        runner, keys=max(widest_row([paths[path] for path in new], firsts), ROW_TOKENS), states=KEPT_STATES
    )
    for found in run_paths(
        runner,
        [paths[path] for path in new],
        score,
        read_from=firsts,
        bytes_per_token=each,
        memory_budget=how.memory_budget,
    ):
        yield from found


class _FirstPass:
    """Some paths as they are, and what their branches need of that."""

    def __init__(self, batch: Batch, record: Sequence[Place], how: _How) -> None:
        self.batch, self.past, scorer = batch, Past(), Scorer.of(batch)
        logits, self.residuals = batch.run((), record, scorer.logits_at, self.past)
        self.past.freeze()
        self.predicted = _read(scorer, logits, how)


class _Branching:
    """The variants of some paths of a first pass. `places` says where each path stands in that."""

    def __init__(
        self, first: _FirstPass, places: dict[int, int], variants: Sequence[Sequence[_Variant]], how: _How
    ) -> None:
        self._first, self._places, self._how = first, places, how
        self._batch, self._runner = first.batch, first.batch.runner
        self._branches = self._branches_of([each for path in places for each in variants[path]])

    def found(self) -> list[_Found]:
        # Each row holds a copy of its keys and values in one layer, which is about as large as its scores.
        each = token_bytes(self._runner, keys=2 * self._batch.width + ROW_TOKENS)
        budget = budget_after(self._runner, self._batch.start, each, self._how.memory_budget)
        unchanged, places = self._first.predicted, list(self._places.values())
        if places != list(range(len(self._batch.paths))):
            unchanged = Predicted(*(part[upload(places, self._runner.device)] for part in unchanged))
        found = [([(path, 0) for path in self._places], unchanged)]
        for branches in self._starting_together(budget):
            rows = self._rows(branches, min(ROW_TOKENS, budget.tokens))
            for some in group_rows([_size(row) for row in rows], budget):
                found += shrinking(self._run, rows[some])
        return found

    def _branches_of(self, variants: Sequence[_Variant]) -> list[_Branch]:
        alike = defaultdict(list)
        for variant in variants:
            route = self._route(variant)
            alike[tuple((route[position], acts) for position, acts in variant.marks.items())].append(variant)
        return [
            _Branch(
                own[0].layer,
                sorted({token for each in own for token in self._route(each)[min(each.marks) :]}),
                dict(marks),
                own,
            )
            for marks, own in alike.items()
        ]

    def _starting_together(self, budget: Budget) -> Iterator[list[_Branch]]:
        """Branches join those of a lower layer while the work so wasted is less than another pass's cost."""
        group: list[_Branch] = []
        by_layer = sorted(self._branches, key=lambda branch: branch.layer)
        for layer, of_layer in itertools.groupby(by_layer, lambda branch: branch.layer):
            own = list(of_layer)
            if group:
                wasted = _size(own) * (layer - group[0].layer)
                is_full = _size(group) + _size(own) > budget.tokens
                if is_full or wasted > budget.overhead * (self._runner.n_layers + 1 - layer):
                    yield group
                    group = []
            group += own
        if group:
            yield group

    def _rows(self, branches: Sequence[_Branch], most_tokens: int) -> list[list[_Branch]]:
        """Rows of branches from one row of the first pass each, of about one width, the widest first."""
        by_source = defaultdict(list)
        for branch in branches:
            by_source[branch.tokens[0] // self._batch.width].append(branch)
        rows: list[list[_Branch]] = []
        for own in by_source.values():
            total = _size(own)
            even, used = total / -(-total // max(1, most_tokens)), 0
            for branch in own:
                if not used or used >= even or used + len(branch.tokens) > most_tokens:
                    rows.append([])
                    used = 0
                rows[-1].append(branch)
                used += len(branch.tokens)
        return sorted(rows, key=_size, reverse=True)

    def _run(self, rows: Sequence[Sequence[_Branch]]) -> _Found:
        runner, batch = self._runner, self._batch
        laid = Branches(batch, [[branch.tokens for branch in row] for row in rows])
        branches = list(zip(itertools.chain(*rows), laid.numbers, strict=True))
        marked = {
            numbers[token]: acts for branch, numbers in branches for token, acts in branch.marks.items()
        }
        patches = patches_of_marks(runner, marked, laid.width, laid.inputs.packing)
        resume = None
        if start := min(branch.layer for branch, _ in branches):
            entering: Place = ("resid", start - 1)
            residual = laid.sources.of(self._first.residuals[entering])
            changes = [patch.apply for patch in patches if patch.place == entering]
            resume = Resume(start, functools.reduce(lambda state, apply: apply(state), changes, residual))  # type: ignore[arg-type,return-value]
            patches = [patch for patch in patches if patch.place != entering]

        read = [(variant, numbers) for branch, numbers in branches for variant in branch.variants]
        places = [self._places[variant.path] for variant, _ in read]
        predictors = padded(
            [
                [
                    numbers.get(token, NOWHERE)
                    for token in batch.routes[place][len(batch.paths[place].prompt) - 1 :]
                ]
                for place, (_, numbers) in zip(places, read, strict=True)
            ],
            NOWHERE,
        )
        scorer = Scorer(
            predictors, padded([batch.paths[place].target for place in places], 0), laid.width, runner.device
        )
        past = laid.past(self._first.past)
        step = laid.inputs.to_pass(patches, (), scorer.logits_at, past, resume, self._how.mode)
        changed = _read(scorer, runner.run(step).logits, self._how)
        # A target's token that is predicted before the first mark is as it was.
        is_changed, sources = upload(predictors != NOWHERE, runner.device), upload(places, runner.device)
        predicted = (
            torch.where(
                is_changed[..., None] if new.ndim > 2 else is_changed,
                new,
                old[sources, : predictors.shape[1]],
            )
            for new, old in zip(changed, self._first.predicted, strict=True)
        )
        return [(variant.path, variant.number) for variant, _ in read], Predicted(*predicted)

    def _route(self, variant: _Variant) -> list[int]:
        return self._batch.routes[self._places[variant.path]]


def _size(branches: Iterable[_Branch]) -> int:
    return sum(len(branch.tokens) for branch in branches)


def _read(scorer: Scorer, logits: Tensor, how: _How) -> Predicted:
    of_all = logits.log_softmax(-1)
    wanted = of_all[scorer.rows] if how.of_vocabulary else scorer.by_token(of_all)
    return Predicted(wanted, scorer.ranks(logits.detach()), scorer.tops(logits.detach()))


def _widened(predicted: Predicted, n_places: int) -> Iterator[Tensor]:
    for part, filler in zip(predicted, (0, 1, 0), strict=True):
        missing = n_places - part.shape[1]
        yield functional.pad(part, (0, 0) * (part.ndim - 2) + (0, missing), value=filler) if missing else part
