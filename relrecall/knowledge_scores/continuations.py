"""Scoring many continuations of many prompts. Whatever begins alike is run once."""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from relrecall.models.runner import Runner
from relrecall.models.running.passes import Ids, Pass, Shortcuts
from relrecall.questions.query import Query
from relrecall.runs.resources import shrinking
from relrecall.tracing.engine.tree import Tree

TREE_TOKENS_ON_CPU, TREE_TOKENS_ELSEWHERE = 256, 1024


class Continuation(NamedTuple):
    prompt: Ids
    tokens: Ids


class Scored(NamedTuple):
    log_probability: float
    is_greedy: bool  # whether greedy decoding gives it
    after_prompt: Float[Tensor, " vocab"]  # log-probabilities


def score_continuations(
    runner: Runner, continuations: Sequence[Continuation], *, fast: bool = True
) -> Iterator[tuple[Continuation, Scored]]:
    """In no fixed order."""
    for group, packs in tree_groups(runner, sorted(set(continuations))):
        if fast and packs:
            for part in shrinking(functools.partial(_as_tree, runner), group):
                yield from part
        else:
            yield from ((continuation, _alone(runner, continuation)) for continuation in group)


def tree_groups(
    runner: Runner, continuations: Sequence[Continuation]
) -> Iterator[tuple[list[Continuation], bool]]:
    """Runs that fit one tree, each with whether the model can take it as one."""
    most = TREE_TOKENS_ON_CPU if runner.device.type == "cpu" else TREE_TOKENS_ELSEWHERE
    for group in _groups(continuations, most):
        longest = max(len(prompt + tokens[:-1]) for prompt, tokens in group)
        yield group, runner.can_pack(longest, max(most, longest))


def _groups(continuations: Sequence[Continuation], most_tokens: int) -> Iterator[list[Continuation]]:
    group: list[Continuation] = []
    nodes: set[Ids] = set()
    for continuation in continuations:
        ids = continuation.prompt + continuation.tokens[:-1]
        path = {ids[:end] for end in range(1, len(ids) + 1)}
        if group and len(nodes) + len(path - nodes) > most_tokens:
            yield group
            group, nodes = [], set()
        group.append(continuation)
        nodes |= path
    if group:
        yield group


def _as_tree(runner: Runner, group: Sequence[Continuation]) -> list[tuple[Continuation, Scored]]:
    tree = Tree([Query("", (), prompt, (0, 0), tokens) for prompt, tokens in group])
    nodes, tokens = torch.tensor(list(tree.scored)).T
    unembedded, places = nodes.unique(return_inverse=True)
    step = Pass(tree.ids[None], logits_at=unembedded.tolist(), shortcuts=Shortcuts(packing=tree.packing))
    log_probabilities = runner.run(step).logits[0].log_softmax(-1).cpu()
    of_tokens = log_probabilities[places, tokens].tolist()
    is_top = (log_probabilities.argmax(-1)[places] == tokens).tolist()
    return [
        (
            continuation,
            Scored(
                sum(of_tokens[factor] for factor in factors),
                all(is_top[factor] for factor in factors),
                log_probabilities[places[factors[0]]],
            ),
        )
        for continuation, factors in zip(group, tree.factors, strict=True)
    ]


def _alone(runner: Runner, continuation: Continuation) -> Scored:
    prompt, tokens = continuation
    step = Pass([prompt + tokens[:-1]], logits_at=range(-len(tokens), 0))
    log_probabilities = runner.run(step).logits[0].log_softmax(-1).cpu()
    return Scored(
        float(log_probabilities[range(len(tokens)), tokens].sum()),
        log_probabilities.argmax(-1).tolist() == list(tokens),
        log_probabilities[0],
    )
