"""Replacing sets of heads by their means, at the token whose prediction is read.

A number has several such tokens. Each is a reading of its own, after those before it, with a mean of its own.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import xxhash
from jaxtyping import Bool, Float
from torch import Tensor

from relrecall.models.engine.batches import Batch, run_paths
from relrecall.models.question import Question
from relrecall.models.resuming import Run, Task
from relrecall.models.runner import Runner
from relrecall.questions.head_sets import all_heads, head_mask
from relrecall.questions.variants import Reading, score_variants
from relrecall.runs.transfers import upload

Means = Float[Tensor, "reading layer head d_head"]


class Ablating(NamedTuple):
    """A question, and for each variant the heads that are `replaced` by their `means`."""

    question: Question
    means: Means
    replaced: Bool[Tensor, "variant layer head"]

    @property
    def cache_key(self) -> object:
        tensors = (self.means, self.replaced)
        return self.question.cache_key, [
            xxhash.xxh3_128_hexdigest(each.numpy().tobytes()) for each in tensors
        ]


class _Outputs(NamedTuple):
    z: Float[Tensor, "reading layer head d_head"]


class _Scores(NamedTuple):
    log_probabilities: Float[Tensor, " variant"]


def mean_outputs(run: Run, questions: Sequence[Question], *, fast: bool) -> Means:
    """Each head's mean `z` at the questions' first reading, at the second of those that have one, and so on."""
    outputs = [each.z for each in run.map(_OUTPUTS, questions, fast=fast)]
    return torch.stack(
        [
            torch.stack([z[reading] for z in outputs if reading < len(z)]).mean(0)
            for reading in range(max(map(len, outputs)))
        ]
    )


def ablated_scores(run: Run, items: Sequence[Ablating], *, fast: bool) -> Float[Tensor, "question variant"]:
    """The log-probability of what is read of each target. All items must have as many variants."""
    return torch.stack([each.log_probabilities for each in run.map(_ABLATING, items, fast=fast)]).double()


def single_head_drops(
    run: Run, questions: Sequence[Question], means: Means, *, fast: bool
) -> Float[Tensor, "question layer head"]:
    """How far that falls when each head alone is replaced. It is NaN in a layer that has no heads."""
    runner, heads = run.runner, all_heads(run.runner)
    replaced = torch.from_numpy(
        np.array([head_mask(runner, each) for each in [[], *([head] for head in heads)]])
    )
    scores = ablated_scores(run, [Ablating(question, means, replaced) for question in questions], fast=fast)
    drops = scores.new_full((len(questions), runner.n_layers, runner.n_heads), torch.nan)
    drops[:, replaced.any(0)] = scores[:, :1] - scores[:, 1:]
    return drops


def _read_outputs(runner: Runner, questions: Sequence[Question], fast: bool) -> list[_Outputs]:
    def read(batch: Batch) -> Tensor:
        tokens = batch.tokens(question.read_positions for question in batch.own(questions))
        return batch.read({"z": tokens.of})[0]["z"]

    z = torch.cat(list(run_paths(runner, [question.path() for question in questions], read, fast=fast)))
    return list(map(_Outputs, z.split([len(question.read) for question in questions])))


def _score(runner: Runner, items: Sequence[Ablating], fast: bool) -> list[_Scores]:
    readings, owners, means = [], [], []
    for owner, item in enumerate(items):
        for number, place in enumerate(item.question.read):
            readings.append(Reading(item.question, place))
            owners.append(owner)
            means.append(item.means[min(number, len(item.means) - 1)])  # the means may be of shorter numbers
    owner_of, mean_of = upload(owners, runner.device), upload(torch.stack(means), runner.device)
    replaced = upload(torch.stack([item.replaced for item in items]), runner.device)

    def change(site: str, layer: int, reading: Tensor, variant: Tensor, z: Tensor) -> Tensor:
        return torch.where(
            replaced[:, :, layer, :, None][owner_of[reading], variant], mean_of[:, layer][reading], z
        )

    scores = score_variants(runner, readings, replaced.shape[1], ["z"], change, fast=fast).log_probability
    return list(map(_Scores, scores.new_zeros(replaced.shape[:2]).index_add_(0, owner_of, scores)))


_OUTPUTS = Task(
    "head outputs", 1, "Reading heads", _read_outputs, _Outputs, lambda question, fast: len(question.ids)
)
_ABLATING = Task(
    "mean ablation",
    1,
    "Ablating heads",
    _score,
    _Scores,
    lambda item, fast: len(item.question.ids) + len(item.replaced) * len(item.question.read),
)
