"""What `rewrite` and `rewrite_layers` share: the checked options, the steps of the method, and a trial of layers."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from relrecall.comparing.edit_scores import EditScores
from relrecall.comparing.score_edit import Exam
from relrecall.datasets.facts import Facts
from relrecall.datasets.prose import ProseLike, held_out_prose
from relrecall.errors import RelrecallError, Unsupported
from relrecall.network.editing.arguments import layer_list
from relrecall.network.editing.edits import AddLowRank
from relrecall.network.runner import Runner
from relrecall.questions.framing import Framing
from relrecall.questions.preparing import require_output_matrix
from relrecall.questions.resuming import Run
from relrecall.rewriting.moments import Sample, directions_of, reads_of, second_moments, widest
from relrecall.rewriting.requests import Request
from relrecall.rewriting.values import Value, find_values
from relrecall.runs.cache import content_key


class Solution(NamedTuple):
    """For each fact, all that an edit is made of."""

    layer: int
    keys: Float[Tensor, "fact d_mlp"]
    directions: Float[Tensor, "fact d_mlp"]
    changes: Float[Tensor, "fact d_model"]

    def edit(self, rows: slice = slice(None)) -> AddLowRank:
        """The one change to the weights that gives each of these facts its new value."""
        return AddLowRank(self.layer, reads_of(self.directions[rows], self.keys[rows]), self.changes[rows])

    def each_alone(self) -> list[AddLowRank]:
        return [self.edit(slice(row, row + 1)) for row in range(len(self.keys))]


@dataclass(frozen=True)
class Rewriter:
    run: Run
    framing: Framing
    sample: Sample
    held_out: list[str]
    ridge: float
    fast: bool

    @classmethod
    def of(
        cls,
        run: Run,
        framing: Framing,
        layers: Sequence[int],
        texts: ProseLike | None,
        held_out: ProseLike | None,
        ridge: float,
        *,
        fast: bool,
    ) -> "Rewriter":
        if isinstance(ridge, bool) or not isinstance(ridge, Real) or not 0 <= float(ridge) < math.inf:
            raise RelrecallError(f"ridge must be a number from 0, such as 1e-4, not {ridge!r}.")
        held_out = held_out_prose(held_out)
        sample = Sample.of(run.runner, framing, texts, held_out, widest(run.runner, layers))
        run.runner.warn_of_rounding("scores")
        return cls(run, framing, sample, held_out, float(ridge), fast)

    @property
    def settings(self) -> dict[str, Any]:
        texts = {"text_tokens": self.sample.n_tokens, "texts_hash": content_key(self.sample.texts)[:12]}
        return texts | {"ridge": self.ridge}

    def solved(
        self, requests: Sequence[Request], layers: Sequence[int]
    ) -> Iterator[tuple[Solution, Float[Tensor, "fact evaluation"]]]:
        """Each layer's solution, with the losses on the way to it."""
        for layer, moment in zip(layers, second_moments(self.run, self.sample, layers), strict=True):
            values = find_values(self.run, requests, layer, fast=self.fast)
            keys, mean_keys, changes, losses = Value(*map(torch.stack, zip(*values, strict=True)))
            yield Solution(layer, keys, directions_of(moment, mean_keys, self.ridge), changes), losses

    def tried(
        self, facts: Facts, requests: Sequence[Request], layers: Sequence[int], texts: Sequence[str]
    ) -> dict[int, EditScores]:
        """By layer, the scores of each fact's edit in a model of its own."""
        runner = self.run.runner
        exam = Exam(self.run, self.framing, facts, texts)
        return {
            solution.layer: exam.each_alone(
                Run(runner.with_only([*runner.edits, edit])) for edit in solution.each_alone()
            )
            for solution, _ in self.solved(requests, layers)
        }


def checked_prefixes(prefixes: Iterable[str]) -> list[str]:
    given = [prefixes] if isinstance(prefixes, str) or not isinstance(prefixes, Iterable) else list(prefixes)
    if not all(isinstance(prefix, str) and prefix.strip() for prefix in given):
        raise RelrecallError(f"prefixes must be a list of texts, none of them empty, not {prefixes!r:.60}.")
    return [prefix.strip().removesuffix(".") for prefix in given]


def checked_layers(runner: Runner, name: str, given: Any) -> list[int]:
    if not (layers := sorted(set(layer_list(name, given)))):
        raise RelrecallError(f"{name} is empty. Name at least one layer, or leave it out.")
    for layer in layers:
        require_output_matrix(runner, layer)
        if layer == runner.n_layers - 1:
            raise RelrecallError(
                f"Layer {layer} is the last of {runner.name}, so no later token sees a change at the subject there. "
                "Choose an earlier one."
            )
    return layers


def layers_at(runner: Runner, depths: Iterable[float]) -> list[int]:
    """The layers with a dense MLP that are nearest to some depths, from 0 to 1. The last is never among them."""
    dense = [layer for layer in range(runner.n_layers - 1) if layer not in runner.network.layers.experts]
    if not dense:
        raise Unsupported(
            f"Rewriting needs a dense MLP before the last layer, and {runner.name} has none"
            + (": it is a mixture of experts." if runner.network.layers.experts else ".")
        )
    nearest = [min(dense, key=lambda layer: abs(layer - depth * runner.n_layers)) for depth in depths]
    return checked_layers(runner, "layers", nearest)
