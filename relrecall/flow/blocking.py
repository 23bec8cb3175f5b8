"""The target's probability while the last token may not attend to some others.

Only the last token changes, so a prompt runs once, with a copy of that token packed beside it for each variant.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from jaxtyping import Bool
from torch import Tensor

from relrecall.models.runner import Runner
from relrecall.models.running.passes import Ids, Packing, Pass, Patch, Shortcuts
from relrecall.questions.scoring import score_target, token_log_probabilities
from relrecall.runs.resources import batches, shrinking

PACKED_TOKENS = 256


class Variant(NamedTuple):
    blocked: Sequence[int]  # positions in the prompt
    layers: range


class Blocking(NamedTuple):
    prompt: Ids
    target: Ids
    variants: Sequence[Variant]

    @property
    def size(self) -> int:
        """In packed tokens."""
        return len(self.prompt) - 1 + len(self.variants) * len(self.target)


def score_blockings(fast: bool, runner: Runner, blockings: Sequence[Blocking]) -> list[list[float]]:
    """The target's log-probability under each variant."""
    longest = max(len(prompt + target) for prompt, target, _ in blockings)
    if not (fast and runner.can_pack(longest, PACKED_TOKENS + longest)):
        return [
            [_alone(runner, blocking, variant) for variant in blocking.variants] for blocking in blockings
        ]
    pieces = [
        blocking._replace(variants=variants)
        for blocking in blockings
        for variants in batches(blocking.variants, max(1, PACKED_TOKENS // len(blocking.target)))
    ]
    run = functools.partial(_packed, runner)
    scores = iter([score for group in _groups(pieces) for part in shrinking(run, group) for score in part])
    return [[next(scores) for _ in blocking.variants] for blocking in blockings]


def _alone(runner: Runner, blocking: Blocking, variant: Variant) -> float:
    length = len(blocking.prompt + blocking.target) - 1
    hidden = torch.zeros(length, length, dtype=torch.bool)
    hidden[len(blocking.prompt) - 1, list(variant.blocked)] = True
    patches = [Patch(("scores", layer), functools.partial(_hide, hidden)) for layer in variant.layers]
    return float(
        score_target(runner, blocking.prompt, blocking.target, patches=patches, mode="plain").log_probability
    )


def _groups(pieces: Sequence[Blocking]) -> Iterator[list[Blocking]]:
    group: list[Blocking] = []
    for piece in pieces:
        if group and sum(member.size for member in group) + piece.size > PACKED_TOKENS:
            yield group
            group = []
        group.append(piece)
    yield group


def _packed(runner: Runner, pieces: Sequence[Blocking]) -> list[float]:
    size = sum(piece.size for piece in pieces)
    visible = torch.zeros(size, size, dtype=torch.bool)
    hidden = torch.zeros(runner.n_layers, size, size, dtype=torch.bool)
    ids: list[int] = []
    positions: list[int] = []
    scored: list[int] = []
    targets: list[Ids] = []

    def append(tokens: Ids, first_position: int, sees: range) -> range:
        places = range(len(ids), len(ids) + len(tokens))
        own = slice(places.start, places.stop)
        visible[own, own] = torch.ones(len(tokens), len(tokens), dtype=torch.bool).tril()
        visible[own, sees.start : sees.stop] = True
        ids.extend(tokens)
        positions.extend(range(first_position, first_position + len(tokens)))
        return places

    for prompt, target, variants in pieces:
        shared = append(prompt[:-1], 0, range(0))
        for blocked, layers in variants:
            ending = append(prompt[-1:] + target[:-1], len(shared), shared)
            keys = [*shared, ending[0]]
            hidden[layers.start : layers.stop, ending[0], [keys[position] for position in blocked]] = True
            scored += ending
            targets.append(target)

    on_device = hidden.to(runner.device)
    patches = [
        Patch(("scores", layer), functools.partial(_hide, on_device[layer]))
        for layer in range(runner.n_layers)
    ]
    step = Pass(
        [ids],
        patches,
        logits_at=scored,
        shortcuts=Shortcuts(packing=Packing(torch.tensor(positions), visible)),
    )
    tokens = [token for target in targets for token in target]
    by_token = token_log_probabilities(runner.run(step).logits, range(len(tokens)), tokens)[0].cpu()
    return [float(part.sum()) for part in by_token.split(list(map(len, targets)))]


def _hide(hidden: Bool[Tensor, "query key"], scores: Tensor) -> Tensor:
    return scores.masked_fill(hidden.to(scores.device), torch.finfo(scores.dtype).min)
