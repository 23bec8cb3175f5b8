"""The affine map of some training facts: `W` is their mean Jacobian, and `b` the mean of `z - J s`."""

import itertools
import math
from collections.abc import Sequence
from numbers import Real
from typing import NamedTuple

import torch
from einops import einsum
from jaxtyping import Float, Int
from torch import Tensor

from relrecall.datasets.facts import Fact
from relrecall.errors import RelrecallError, require_count
from relrecall.linear_maps.jacobians import Tail
from relrecall.linear_maps.prompts import Demonstrated, states_of
from relrecall.models.verbs import unembedded
from relrecall.network.runner import Runner
from relrecall.runs.resources import announce
from relrecall.runs.transfers import download, upload


class Maps(NamedTuple):
    weight: Float[Tensor, "layer d_model d_model"]
    bias: Float[Tensor, "layer d_model"]


class Training:
    """Each fact is prompted after the others."""

    def __init__(self, prompts: Demonstrated, facts: Sequence[Fact], memory_budget: float | None) -> None:
        self._runner, self._budget = prompts.runner, memory_budget
        self._questions = [prompts.question(fact, facts) for fact in facts]
        self.states = states_of(self._runner, self._questions)

    def maps(self, layers: Sequence[int]) -> Maps:
        width = self._runner.d_model
        announce("Taking Jacobians", memory=8 * len(layers) * width**2, device=self._runner.device)
        weight = torch.zeros(len(layers), width, width, device=self._runner.device)
        bias = torch.zeros(len(layers), width, device=self._runner.device)
        for question, subject, final in zip(self._questions, *self.states, strict=True):
            jacobians = Tail(self._runner, question, self._budget).jacobians(layers)
            weight += jacobians
            bias += final - einsum(
                jacobians, subject[upload(list(layers), subject.device)], "layer z s, layer s -> layer z"
            )
            del jacobians  # or they would be held beside the next fact's
        self._runner.require_finite(weight)  # once, as it waits for the device
        return Maps(weight.div_(len(self._questions)), bias / len(self._questions))

    def applied(
        self, layers: Sequence[int], subjects: Float[Tensor, "subject layer d_model"]
    ) -> tuple[Float[Tensor, "layer subject d_model"], Float[Tensor, "layer d_model"]]:
        """`W s` for each subject, and `b`; without `W`, where that is cheaper. `subjects` has every layer."""
        # A forward derivative starts at its layer, so on average it crosses half of them. It costs two rows.
        tails = (Tail(self._runner, question, self._budget) for question in self._questions)
        first = next(tails)
        if (len(subjects) + 1) * len(layers) > self._runner.d_model or not first.has_forward_derivatives:
            maps = self.maps(layers)
            return apply_maps(maps, layers, subjects), maps.bias
        total = torch.zeros(len(layers), len(subjects) + 1, self._runner.d_model, device=self._runner.device)
        for tail, own in zip(itertools.chain([first], tails), self.states.subject, strict=True):
            for place, layer in enumerate(layers):
                total[place] += tail.products(layer, torch.cat([subjects[:, layer], own[None, layer]]))
        mean = self._runner.require_finite(total) / len(self._questions)
        return mean[:, :-1], self.states.final.mean(0) - mean[:, -1]


def apply_maps(
    maps: Maps, layers: Sequence[int], subjects: Float[Tensor, "subject layer d_model"]
) -> Float[Tensor, "layer subject d_model"]:
    return einsum(maps.weight, subjects[:, list(layers)], "layer z s, subject layer s -> layer subject z")


def inverse_changes(
    weight: Float[Tensor, "d_model d_model"], ranks: Sequence[int], wanted: Float[Tensor, "edit d_model"]
) -> Float[Tensor, "rank edit d_model"]:
    """For each rank, `pinv_rank(W)` times each `wanted` change of `z`."""
    left, values, right = torch.linalg.svd(weight)
    is_null = values <= values[0] * len(values) * torch.finfo(values.dtype).eps
    along = (wanted @ left / values).masked_fill(is_null, 0)
    return torch.stack([along[:, :rank] @ right[:rank] for rank in ranks])


def require_layers(runner: Runner, layers: Sequence[int]) -> None:
    for layer in layers:
        require_count(0, layer=layer)
        if layer >= runner.n_layers - 1:
            raise RelrecallError(
                f"layer must be from 0 to {runner.n_layers - 2}, not {layer}: {runner.name} has {runner.n_layers} "
                "blocks, and after the last the subject no longer reaches the answer."
            )


def require_numbers(**values: object) -> None:
    for name, value in values.items():
        if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < math.inf:
            raise RelrecallError(f"{name} must be a positive number, not {value!r:.60}.")


def read_tops(
    runner: Runner, finals: Float[Tensor, "*batch d_model"], tokens: Int[Tensor, "*batch"], top: int = 1
) -> tuple[Int[Tensor, "*batch top"], Float[Tensor, "*batch top"], Float[Tensor, "*batch"]]:
    """On the CPU: each final state's top tokens, their log-probabilities, and that of its own of `tokens`."""
    shape = finals.shape[:-1]
    own = upload(tokens.expand(shape).reshape(-1, 1), runner.device)

    def read(logits: Tensor, rows: slice) -> tuple[Tensor, Tensor, Tensor]:
        log_probabilities = logits.log_softmax(-1)
        best = log_probabilities.topk(min(top, logits.shape[1]))
        return best.indices, best.values, log_probabilities.gather(1, own[rows])

    parts = zip(*unembedded(runner, finals.flatten(0, -2), read), strict=True)
    tops, of_tops, of_own = (part.view(*shape, -1) for part in download(list(map(torch.cat, parts))))
    return tops, of_tops, of_own[..., 0]
