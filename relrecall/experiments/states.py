"""The states at some tokens of each question, and the gradients with respect to them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn import functional

from relrecall.network.editing.writes import Write
from relrecall.network.runner import Runner
from relrecall.network.running.places import ATTENTION_SITES
from relrecall.questions.engine.batches import Batch, first_read, run_paths, to_read_at, widest_row
from relrecall.questions.engine.budget import ROW_TOKENS, budget_of, group_rows, token_bytes
from relrecall.questions.engine.marks import Act
from relrecall.questions.engine.scoring import padded
from relrecall.questions.engine.variants import score_variants
from relrecall.questions.question import Question
from relrecall.questions.resuming import Run, Task
from relrecall.runs.resources import shrinking
from relrecall.runs.transfers import upload

MOST_CACHED_BYTES = 10**8  # more than this is sooner computed again than written
GRAPH_STATES = 32  # how many times its residual the graph keeps of each token and layer


class Sought(NamedTuple):
    """Some positions of a question."""

    question: Question
    positions: Sequence[int]

    @property
    def cache_key(self) -> object:
        return self.question.cache_key, self.positions


class States(NamedTuple):
    values: Float[Tensor, "token layer ..."]  # attention is over the tokens up to the last of those sought


def states_of(
    task: Task[States],
    run: Run,
    sought: Sequence[Sought],
    site: str,
    layers: Sequence[int],
    *,
    fast: bool,
    memory_budget: float | None,
) -> list[Float[Tensor, "token layer ..."]]:
    """What `READING` or `DIFFERENTIATING` finds. Attention is padded to one length, with tokens that are not seen."""
    shape = run.runner.invariants.shape(*((site, layer) for layer in layers))
    n_keys = max(max(each.positions) for each in sought) + 1 if site in ATTENTION_SITES else 1

    def size(each: Sought) -> int:
        return 4 * len(each.positions) * len(layers) * math.prod(shape) * n_keys

    run = run._replace(cache=run.cache and sum(map(size, sought)) <= MOST_CACHED_BYTES)
    found = run.map(
        task,
        sought,
        value_bytes=size,
        unkeyed={"memory_budget": memory_budget},
        site=site,
        layers=tuple(layers),
        fast=fast,
    )
    if site not in ATTENTION_SITES:
        return [each.values for each in found]
    unseen = _unseen(site) if task is READING else 0
    return [functional.pad(each.values, (0, n_keys - each.values.shape[-1]), value=unseen) for each in found]


def _unseen(site: str) -> float:
    return torch.finfo(torch.float32).min if site == "scores" else 0


def _read(
    runner: Runner,
    sought: Sequence[Sought],
    site: str,
    layers: Sequence[int],
    fast: bool,
    memory_budget: float | None,
) -> list[States]:
    positions = [each.positions for each in sought]

    def read(batch: Batch) -> list[States]:
        own = batch.own(sought)
        of_each, counts = batch.own(positions), [len(each.positions) for each in own]
        if site not in ATTENTION_SITES:
            return list(map(States, batch.read_at({site: of_each}, layers=layers)[0][site].split(counts)))
        tokens = batch.tokens(of_each)
        by_column = batch.read({site: lambda state: tokens.of(state.transpose(1, 2))}, layers=layers)[0][site]
        seen = [
            batch.keys(place)[: position + 1] for place, each in enumerate(own) for position in each.positions
        ]
        columns = upload(padded(seen, -1), runner.device)[:, None, None]
        by_position = by_column.take_along_dim(columns.clamp(min=0), -1).masked_fill(
            columns < 0, _unseen(site)
        )
        return [
            States(values[..., : max(each.positions) + 1])
            for values, each in zip(by_position.split(counts), own, strict=True)
        ]

    paths = [each.question.up_to_read().path() for each in sought]
    firsts, recorded = (
        (first_read(paths, positions), ())
        if site in ATTENTION_SITES
        else to_read_at(paths, positions, [(site, layer) for layer in layers])
    )
    each_token = token_bytes(runner, keys=max(2 * ROW_TOKENS, widest_row(paths, firsts)), unembedded=0)
    parts = run_paths(
        runner,
        paths,
        read,
        read_from=firsts,
        record_prefix=recorded,
        fast=fast,
        bytes_per_token=each_token,
        memory_budget=memory_budget,
    )
    return [states for part in parts for states in part]


@torch.inference_mode(False)
def _differentiate(
    runner: Runner,
    sought: Sequence[Sought],
    site: str,
    layers: Sequence[int],
    fast: bool,
    memory_budget: float | None,
) -> list[States]:
    """The gradient with respect to a state is that with respect to a zero that is added to it."""
    shape = runner.invariants.shape(*((site, layer) for layer in layers))
    slots = runner.invariants.slots(site, layers)

    def gradients(some: Sequence[Sought]) -> list[States]:
        zeros, marks = [], []
        for each in some:
            width = max(each.positions) + 1 if site in ATTENTION_SITES else math.prod(shape[1:])
            zero = torch.zeros(1, len(each.positions), len(layers), shape[0], width, device=runner.device)
            zeros.append(zero.requires_grad_())
            write = Write(site, slots, None, value=zero)
            marks.append(
                [{place: (Act(write, 0, number, None),) for number, place in enumerate(each.positions)}]
            )
        paths = [each.question.path() for each in some]
        with torch.enable_grad():
            total = (
                score_variants(runner, paths, marks, fast=fast, gradient=True).log_probabilities[:, 1].sum()
            )
        found = torch.autograd.grad(total, zeros, materialize_grads=True)
        runner.require_finite(torch.cat([each.flatten() for each in found]))
        return [States(each[0] if len(shape) > 1 else each[0, ..., 0]) for each in found]

    lengths = [len(each.question.path().ids) for each in sought]
    each_token = token_bytes(runner, keys=runner.n_layers * max(ROW_TOKENS, *lengths), states=GRAPH_STATES)
    groups = group_rows(lengths, budget_of(runner, each_token, memory_budget))
    return [states for group in groups for part in shrinking(gradients, sought[group]) for states in part]


def _tokens(each: Sought, **_: object) -> int:
    return len(each.question.ids)


READING = Task("states", 1, "Reading states", _read, States, _tokens)
DIFFERENTIATING = Task("gradients", 1, "Taking gradients", _differentiate, States, _tokens)
