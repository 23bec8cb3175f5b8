"""Causal tracing without the repeated work.

The clean and the corrupted runs of many questions go in one pass, whose states, keys and values are kept. A restored
state changes only later layers, and only its own token and those after it. So each cell is a branch of its corrupted
run that starts at the cell's layer, and the branches of one layer, or of a few, share a pass.
"""

import functools
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from relrecall.errors import RelrecallError
from relrecall.network.runner import Runner
from relrecall.network.running.passes import Past
from relrecall.network.running.places import Place, every_layer
from relrecall.questions.corruption import Noise
from relrecall.questions.engine.batches import Batch
from relrecall.questions.engine.branches import subtree
from relrecall.questions.engine.budget import (
    ROW_TOKENS,
    Budget,
    budget_after,
    budget_of,
    group_rows,
    memory_of,
    token_bytes,
)
from relrecall.questions.engine.prefixes import Opening, Prefix, by_opening
from relrecall.questions.engine.scoring import Scorer
from relrecall.questions.engine.trees import Tree
from relrecall.runs.resources import readable_size, with_smaller_pieces
from relrecall.runs.transfers import upload
from relrecall.tracing.restoring.cells import FirstPass, RestoredBranches, RestoredToken
from relrecall.tracing.restoring.restoration import Case, Restoration, Runs

MOST_SHARED_TOKENS = 256  # of the prompts in one tree
# Of each token and layer: the residual, a key, a value, what is restored, what is held, and a baseline.
KEPT_STATES = 6


class _Sample(NamedTuple):
    """One sample of some cases that share a tree."""

    cases: tuple[int, ...]
    number: int


def trace_fast(
    runner: Runner,
    cases: Sequence[Case],
    noise: Noise,
    restorations: Sequence[Restoration],
    memory_budget: float | None,
) -> list[list[Runs]]:
    """Each case's runs for each restoration, on the model's device."""
    openings = [case.opening(runner) for case in cases]
    budget = budget_of(runner, token_bytes(runner, states=KEPT_STATES), memory_budget)
    found = []
    for own, opening in by_opening(openings, budget, lambda own: 1 + cases[own[0]].n_samples(noise)):
        found += _trace_after(
            runner, opening, cases[own.start : own.stop], noise, restorations, memory_budget
        )
    return found


def _trace_after(
    runner: Runner,
    opening: Opening,
    cases: Sequence[Case],
    noise: Noise,
    restorations: Sequence[Restoration],
    memory_budget: float | None,
) -> list[list[Runs]]:
    start = len(opening)
    sizes = {
        group: len(Tree(runner, [path for case in group for path in cases[case].paths(0)], start))
        for group in _sharing(cases, start)
    }
    budget = _budget(runner, cases, restorations, max(sizes.values()), start, memory_budget)
    prefix = Prefix(runner, opening, memory_budget=memory_budget)
    samples = [
        _Sample(group, number) for group in sizes for number in range(cases[group[0]].n_samples(noise))
    ]
    draws_per_sample = 2 if any(restoration.sever for restoration in restorations) else 1

    def run(tokens: int) -> list[list[Runs]]:
        by_sample: dict[tuple[int, int], list[Runs]] = defaultdict(list)
        within = budget._replace(tokens=tokens)
        for some in group_rows([draws_per_sample * sizes[sample.cases] for sample in samples], within):
            first = _SampleRuns(runner, prefix, cases, samples[some], noise, restorations)
            for place, restoration in enumerate(restorations):
                for case, runs in first.restore(restoration, within):
                    by_sample[case, place].append(runs)
            del first  # or its states would stand beside the next samples', at twice the budget
        return [
            [_joined(by_sample[case, place]) for place in range(len(restorations))]
            for case in range(len(cases))
        ]

    return with_smaller_pieces(run, budget.tokens)


def can_trace_fast(runner: Runner, cases: Sequence[Case], restorations: Sequence[Restoration]) -> bool:
    restores_mlps = any(restoration.kind == "mlp" for restoration in restorations)
    if restores_mlps and not (runner.network.layers.ends_with_mlp and runner.holds("additive")):
        return False
    longest = max(len(path.ids) for case in cases for path in case.paths(None))
    widest = max(sum(_length(cases[case]) for case in group) for group in _sharing(cases))
    widest = max(widest, longest + MOST_SHARED_TOKENS) if longest > ROW_TOKENS else widest  # after a prefix
    return runner.can_pack(longest, widest + max(widest, ROW_TOKENS))


class _SampleRuns:
    """The clean and corrupted runs of some samples, from which every restored run starts."""

    def __init__(
        self,
        runner: Runner,
        prefix: Prefix,
        cases: Sequence[Case],
        samples: Sequence[_Sample],
        noise: Noise,
        restorations: Sequence[Restoration],
    ) -> None:
        self._runner, self._cases, self._noise = runner, cases, noise
        self._samples = [(case, sample.number) for sample in samples for case in sample.cases]
        rows: dict[tuple[tuple[int, ...], int | None], None] = {}
        for group, number in samples:
            restored = [
                cases[group[0]].restored_draw(number, noise, restoration) for restoration in restorations
            ]
            rows |= dict.fromkeys((group, draw) for draw in (None, number, *restored))
        trees, numbers = [], itertools.count()
        # By case and draw: its answers' places in the batch.
        self._paths: dict[tuple[int, int | None], list[int]] = {}
        for group, draw in rows:
            by_case = {case: cases[case].paths(draw) for case in group}
            trees.append(Tree(runner, itertools.chain(*by_case.values()), prefix.length))
            self._paths |= {(case, draw): [next(numbers) for _ in paths] for case, paths in by_case.items()}

        batch, past = Batch(runner, trees, prefix), Past()
        sites = {
            "resid",
            *(each.site for each in restorations),
            *(each.sever for each in restorations if each.sever),
        }
        places: list[Place] = [
            ("resid_pre", 0),
            *(place for site in sites for place in every_layer(site, runner.n_layers)),
        ]
        scorer = Scorer.of(batch)
        logits, states = batch.run(noise.patches(batch), places, scorer.logits_at, past)
        past.freeze()
        self._first = FirstPass(batch, states, past, scorer.by_token(logits.log_softmax(-1)))
        self._totals = self._first.by_token.sum(1)

    def restore(self, restoration: Restoration, budget: Budget) -> Iterator[tuple[int, Runs]]:
        """Yield each sample's case, and its runs without the sample axis."""
        by_sample = [self._outcomes(case, sample, restoration) for case, sample in self._samples]
        scores = self._scores(
            [outcome for outcomes in by_sample for outcome in outcomes], restoration, budget
        )
        for (case, sample), own in zip(self._samples, scores.split(list(map(len, by_sample))), strict=True):
            clean, corrupted = (self._paths[case, draw] for draw in (None, sample))
            own = own.unflatten(0, (len(clean), -1))
            of_clean, of_corrupted = (self._totals[paths[0] : paths[-1] + 1] for paths in (clean, corrupted))
            yield case, Runs(of_clean, of_corrupted, restored=own[..., 1:], unrestored=own[..., 0])

    def _outcomes(
        self, case: int, sample: int, restoration: Restoration
    ) -> list[tuple[int, RestoredToken | None]]:
        """For each answer and row: the path that is restored, and its cell."""
        question, routes = self._cases[case].question, self._first.batch.routes
        draws = (self._cases[case].restored_draw(sample, self._noise, restoration), None, sample)
        outcomes: list[tuple[int, RestoredToken | None]] = []
        for restored, clean, held in zip(*(self._paths[case, draw] for draw in draws), strict=True):
            for token, head in restoration.rows(question, self._runner.n_heads):
                cell = None  # a token before the subject is the same in both runs, so restoring it changes nothing
                if token >= question.subject_tokens[0]:
                    cell = RestoredToken(
                        routes[restored][token], routes[clean][token], routes[held][token], head
                    )
                outcomes.append((restored, cell))
        return outcomes

    def _scores(
        self, outcomes: Sequence[tuple[int, RestoredToken | None]], restoration: Restoration, budget: Budget
    ) -> Float[Tensor, "outcome 1+layer"]:
        """Each outcome's log-probability with nothing restored, and then with each layer's window restored."""
        device = self._runner.device
        unchanged = self._totals[upload([path for path, _ in outcomes], device)]
        scores = unchanged[:, None].repeat(1, 1 + self._runner.n_layers)
        places_by_cell = defaultdict(list)
        for place, (_, cell) in enumerate(outcomes):
            if cell is not None:
                places_by_cell[cell].append(place)
        rows = _rows_of_cells(self._first.batch, list(places_by_cell), min(ROW_TOKENS, budget.tokens))
        for some in group_rows([width for width, _ in rows], budget):
            cells = [of_row for _, of_row in rows[some]]
            places = [places_by_cell[cell] for of_row in cells for cell in of_row]
            paths = [[outcomes[place][0] for place in of_cell] for of_cell in places]
            found = RestoredBranches(self._first, cells, paths, restoration).scores(budget)
            scores.index_copy_(0, upload(list(itertools.chain(*places)), device), found)
        return scores


def _sharing(cases: Sequence[Case], start: int = 0) -> Iterator[tuple[int, ...]]:
    """Runs of cases that are alike up to their subject's end, as paraphrases often are, and can share their cells."""

    def opening(number: int) -> object:
        question, others, _, noise_of = cases[number]
        if others:
            return number
        return question.ids[: question.subject_tokens[-1] + 1], question.subject_tokens, noise_of

    for _, alike in itertools.groupby(range(len(cases)), opening):
        group: list[int] = []
        for number in alike:
            if (
                group
                and sum(_length(cases[member]) - start for member in (*group, number)) > MOST_SHARED_TOKENS
            ):
                yield tuple(group)
                group = []
            group.append(number)
        yield tuple(group)


def _length(case: Case) -> int:
    return len(case.question.ids + case.question.target[:-1] + case.question.rival[:-1])


def _budget(
    runner: Runner,
    cases: Sequence[Case],
    restorations: Sequence[Restoration],
    size: int,
    start: int,
    memory_budget: float | None,
) -> Budget:
    """The budget for trees of up to `size` tokens after a prefix of `start`, one of which must fit."""
    unembedded = max(
        len(restoration.rows(question, runner.n_heads))
        * len(question.target + question.rival)
        / restoration.changed_tokens(question, runner.n_heads)
        for question, *_ in cases
        for restoration in restorations
    )
    for width in (max(size, ROW_TOKENS), size):  # a narrower row attends over fewer keys
        bytes_at = functools.partial(token_bytes, runner, unembedded=min(1, unembedded), states=KEPT_STATES)
        each = bytes_at(keys=start + size + width)
        if (memory := memory_of(runner, memory_budget)) >= width * each:
            budget = budget_after(runner, start, bytes_at(keys=size + width), memory)
            return budget if width >= ROW_TOKENS else budget._replace(tokens=size)
    raise RelrecallError(
        f"Tracing these {size} tokens takes {readable_size(size * each)} even one sample at a time. "
        "Raise memory_budget, or shorten the prompt."
    )


def _rows_of_cells(
    batch: Batch, cells: Sequence[RestoredToken], most_tokens: int
) -> list[tuple[int, list[RestoredToken]]]:
    """Rows of cells from one corrupted run each, with their widths, the widest first."""
    rows: list[tuple[int, list[RestoredToken]]] = []
    for _, of_run in itertools.groupby(cells, lambda cell: cell.root // batch.width):
        rows.append((0, []))
        for cell in of_run:
            size = len(subtree(batch, cell.root))
            if rows[-1][1] and rows[-1][0] + size > most_tokens:
                rows.append((0, []))
            rows[-1] = (rows[-1][0] + size, [*rows[-1][1], cell])
    return sorted(rows, key=lambda row: -row[0])


def _joined(by_sample: Sequence[Runs]) -> Runs:
    _, *varying = zip(*by_sample, strict=True)
    return Runs(by_sample[0].clean, *(torch.stack(parts, dim=1) for parts in varying))
