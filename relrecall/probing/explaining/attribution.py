"""HeadScore and TokenScore: exact splits of a probe's logit contrast; and the baselines beside them.

With `u[layer, head]` the contrast's direction pulled back to `z`, a head scores `z . u`, and a token
scores `pattern * (v . u)` summed over heads. A centring probe is explained relative to its support mean,
which takes an offset from each head; the tokens share it in proportion to the head's attention.
"""

import functools
from typing import NamedTuple

import torch
from einops import einsum, rearrange
from jaxtyping import Float, Int
from torch import Tensor

from relrecall.errors import RelrecallError
from relrecall.network.runner import Runner
from relrecall.network.running.passes import Pass, Patch
from relrecall.network.running.places import every_layer
from relrecall.probing.activations.features import Projection
from relrecall.probing.activations.prompts import ProbePrompt
from relrecall.probing.activations.store import ExampleFactors
from relrecall.probing.fitting.classifier import Classifier


class Readout(NamedTuple):
    """What a probe's contrast reads from each head, per example."""

    direction: Float[Tensor, "example layer head d_head"]
    offset: Float[Tensor, "example layer head"]


def require_attributable(projection: Projection, *, tokens: bool) -> None:
    if not projection.source:
        raise RelrecallError(
            "The mlp feature is not a sum over heads or tokens, so it has no exact HeadScore or TokenScore. "
            "Use mlp_h or att_h."
        )
    if tokens:
        projection.runner.require("tokens", "TokenScore")


def contrast_mix(
    logits: Float[Tensor, "example class"], chosen: Int[Tensor, " example"] | None = None
) -> Float[Tensor, "example class"]:
    """One for the predicted (or `chosen`) class, and minus the softmax over the others: `dW = mix @ W`."""
    chosen = logits.argmax(1) if chosen is None else chosen
    is_chosen = chosen[:, None] == torch.arange(logits.shape[1], device=logits.device)
    return is_chosen.to(logits) - logits.masked_fill(is_chosen, -torch.inf).softmax(1)


def readout(
    classifier: Classifier,
    offsets: Float[Tensor, "class layer head"],
    rows: ExampleFactors,
    mix: Float[Tensor, "example class"],
) -> Readout:
    mixed = functools.partial(torch.tensordot, mix, dims=1)
    if classifier.projection.in_mlp:
        return Readout(classifier.selected.pull_back(mixed(classifier.weight), rows), mixed(offsets))
    return Readout(mixed(classifier.directions), mixed(offsets))


def head_scores(
    read: Readout, z: Float[Tensor, "example layer head d_head"]
) -> Float[Tensor, "example layer head"]:
    return (z * read.direction).sum(-1) - read.offset


def token_scores(
    read: Readout,
    pattern: Float[Tensor, "layer head token"],
    values: Float[Tensor, "layer token kv_head d_head"],
    head_factors: Float[Tensor, "layer head"],
) -> Float[Tensor, "readout layer token"]:
    """One prompt's TokenScores under each of several readouts. A zeroed head passes on no value."""
    direction = read.direction * head_factors[..., None].to(read.direction)
    grouped = rearrange(
        direction, "readout layer (kv group) d_head -> readout layer kv group d_head", kv=values.shape[2]
    )
    along = einsum(
        grouped,
        values,
        "readout layer kv group d_head, layer token kv d_head -> readout layer kv group token",
    )
    return (pattern * along.flatten(2, 3) - _shares(pattern) * read.offset[..., None]).sum(2)


def gradient_times_activation(runner: Runner, prompt: ProbePrompt) -> Float[Tensor, "layer token"]:
    """GxA: the norm of gradient x residual, for the logit of the object's first token."""

    def tracked(residual: Tensor) -> Tensor:  # a Hook may have cut the graph, at any layer
        return residual if residual.requires_grad else residual.detach().requires_grad_()

    places = every_layer("resid", runner.n_layers)
    patches = [Patch(place, tracked) for place in places]
    with torch.inference_mode(False), torch.enable_grad():
        logits, states = runner.run(
            Pass(
                [prompt.token_ids],
                patches,
                places,
                logits_at=[-1],
                mode="gradient",
                edited=[runner.edited(prompt.path)],
            )
        )
        residuals = [states[place] for place in places]
        gradients = torch.autograd.grad(logits[0, 0, prompt.object_ids[0]], residuals, materialize_grads=True)
    norms = [
        (gradient.float() * residual.detach())[0].norm(dim=-1).cpu()
        for gradient, residual in zip(gradients, residuals, strict=True)
    ]
    return runner.require_finite(torch.stack(norms))


def heads_for_share(
    scores: Float[Tensor, "example layer head"], share: float = 0.95
) -> Int[Tensor, " example"]:
    """k95: the fewest heads that hold `share` of each example's total absolute HeadScore."""
    running_total = scores.flatten(1).abs().sort(descending=True).values.cumsum(1)
    return (running_total < share * running_total[:, -1:]).sum(1) + 1


def _shares(pattern: Float[Tensor, "layer head token"]) -> Float[Tensor, "layer head token"]:
    """Each row scaled to sum to one, as it may not under a Hook. An empty row goes to the recall position."""
    total = pattern.sum(-1, keepdim=True)
    on_last_token = torch.zeros_like(pattern)
    on_last_token[..., -1] = 1
    return torch.where(total == 0, on_last_token, pattern / total)
