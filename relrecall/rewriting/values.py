"""The change to an MLP's output, at a subject's last token, that makes the model say a new object."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from relrecall.experiments.questions import Questions
from relrecall.experiments.states import GRAPH_STATES
from relrecall.network.editing.edits import Replace
from relrecall.network.editing.positions import Span
from relrecall.network.runner import Runner
from relrecall.questions.asking import Asked
from relrecall.questions.engine.budget import ROW_TOKENS, memory_of, token_bytes
from relrecall.questions.resuming import Run, Task
from relrecall.rewriting.requests import Request
from relrecall.runs.resources import shrinking
from relrecall.runs.transfers import upload

SUBJECT = Span("subject")
# Meng et al.'s settings for gpt2-medium.
EVALUATIONS, RATE, GOOD_ENOUGH = 20, 0.5, 0.05
KL_WEIGHT, DECAY, MOST_CHANGE = 0.0625, 0.5, 3
GPT2 = "GPT2LMHeadModel"
GPT2_OUTPUT = 0.7  # about the root mean square of the outputs for which those were chosen


class Value(NamedTuple):
    """What is found for one fact in one layer."""

    key: Float[Tensor, " d_mlp"]  # in its prompt alone
    mean_key: Float[Tensor, " d_mlp"]  # over its prompts
    change: Float[Tensor, " d_model"]
    losses: Float[Tensor, " evaluation"]  # NaN once it has stopped


def find_values(run: Run, requests: Sequence[Request], layer: int, *, fast: bool) -> list[Value]:
    return run.map(_FINDING, requests, layer=layer, fast=fast)


def _find(runner: Runner, requests: Sequence[Request], layer: int, fast: bool) -> list[Value]:
    """As many facts share their steps as the graph has room for."""
    each_token = token_bytes(runner, keys=runner.n_layers * ROW_TOKENS, states=GRAPH_STATES)
    mean_bytes = (
        each_token * sum(map(_changed_tokens, requests)) / len(requests) * (1 - layer / runner.n_layers)
    )
    size = math.ceil(len(requests) / math.ceil(len(requests) * mean_bytes / memory_of(runner, None)))
    groups = (requests[start : start + size] for start in range(0, len(requests), size))
    return [
        value
        for group in groups
        for part in shrinking(lambda some: _optimise(runner, some, layer, fast), group)
        for value in part
    ]


@torch.inference_mode(False)
@torch.enable_grad()
def _optimise(runner: Runner, requests: Sequence[Request], layer: int, fast: bool) -> list[Value]:
    """Each fact's loss depends on its own change alone, and Adam acts number by number. So no fact affects another."""
    n_facts, device = len(requests), runner.device
    # Prefix by prefix, so that neighbouring prompts share their first tokens.
    by_prefix = [each for own in zip(*(request.prompts for request in requests), strict=True) for each in own]
    prompts, subjects = (
        Questions(Run(runner), Asked(own, {}), fast=fast)
        for own in (by_prefix, [request.subject for request in requests])
    )
    keys = prompts.read("activation", token=SUBJECT, layer=layer).unflatten(0, (-1, n_facts))
    outputs = upload(prompts.read("down", token=SUBJECT, layer=layer), device).unflatten(0, (-1, n_facts))
    subjects_outputs = upload(subjects.read("down", token=SUBJECT, layer=layer), device)
    n_tokens = upload([len(request.prompts[0].target) for request in requests], device)
    unit = _unit(runner, outputs[0])
    size = (outputs[0] / unit).norm(dim=1)

    change = torch.zeros_like(outputs[0], requires_grad=True)  # in units
    optimiser = torch.optim.Adam([change], lr=RATE)
    found, losses = torch.zeros_like(change), torch.full((n_facts, EVALUATIONS), torch.nan, device=device)
    going = torch.arange(n_facts)
    with prompts.kept() as prompts, subjects.kept() as subjects:
        original = subjects.distribution()
        for evaluation in range(EVALUATIONS):
            rows, shift = (
                (going + n_facts * torch.arange(len(outputs))[:, None]).flatten(),
                (change * unit)[going],
            )
            said = prompts[rows].log_probability(
                Replace("down", layer, (outputs[:, going] + shift).flatten(0, 1), token=SUBJECT)
            )
            edited = subjects[going].distribution(
                Replace("down", layer, subjects_outputs[going] + shift, token=SUBJECT)
            )
            loss = (
                -said.view(-1, len(going)).mean(0) / n_tokens[going]
                + KL_WEIGHT * (edited.exp() * (edited - original[going])).sum(1)
                + DECAY * change[going].norm(dim=1) / size[going] ** 2
            )
            found[going], losses[going, evaluation] = shift.detach(), loss.detach()
            going = going[(loss >= GOOD_ENOUGH).cpu()]
            if not len(going) or evaluation == EVALUATIONS - 1:
                break
            (change.grad,) = torch.autograd.grad(loss.sum(), change)
            optimiser.step()
            with torch.no_grad():
                change *= (MOST_CHANGE * size / change.norm(dim=1)).clamp(max=1)[:, None]
    return list(map(Value, keys[0], keys.mean(0), runner.require_finite(found), losses))


def _unit(runner: Runner, outputs: Float[Tensor, "fact d_model"]) -> Float[Tensor, "fact 1"]:
    """The rate and the decay are in GPT-2's units. Other models' outputs may be ten times smaller or larger."""
    network = runner.network
    if (network.config.architectures if network.wraps_module else [network.config.original_architecture]) == [
        GPT2
    ]:
        return torch.ones_like(outputs[:, :1])
    return outputs.square().mean(1, keepdim=True).sqrt() / GPT2_OUTPUT


def _changed_tokens(request: Request) -> int:
    return sum(len(each.path().ids) - each.subject_tokens[-1] for each in (*request.prompts, request.subject))


def _tokens(request: Request, **_: object) -> int:
    return sum(len(each.ids) for each in request.prompts)


_FINDING = Task("new values", 1, "Finding new values", _find, Value, _tokens)
