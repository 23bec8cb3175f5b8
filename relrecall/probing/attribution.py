"""HeadScore and TokenScore: exact splits of a probe's logit contrast; and the baselines beside them.

With `u[layer, head]` the contrast's direction pulled back to `z`, a head scores `z . u`, and a token
scores `pattern * (v . u)` summed over heads. A centring probe is explained relative to its support mean,
which takes an offset from each head; as a pattern's row sums to one, the tokens share it exactly.
"""

from typing import NamedTuple

import torch
from einops import einsum, rearrange
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import one_hot

from relrecall.errors import RelrecallError
from relrecall.models.identities import record
from relrecall.models.model import Hook, Model, Place
from relrecall.probing.classifier import Classifier
from relrecall.probing.features import Projection
from relrecall.probing.prompts import Prompt
from relrecall.probing.store import Rows


class Reading(NamedTuple):
    """What a probe's contrast reads from each head, per example."""

    direction: Float[Tensor, "example layer head d_head"]
    offset: Float[Tensor, "example layer head"]


def require_attributable(projection: Projection, *, tokens: bool) -> None:
    if projection.source is None:
        raise RelrecallError(
            "The mlp feature is not a sum over heads or tokens, so it has no exact HeadScore or TokenScore. "
            "Use mlp_h or att_h."
        )
    if tokens:
        reason = "its attention pattern and values do not give each head's output"
        projection.model._abilities.require("tokens", reason)


def contrast_mix(
    logits: Float[Tensor, "example class"], chosen: Tensor | None = None
) -> Float[Tensor, "example class"]:
    """One for the predicted (or `chosen`) class, and minus the softmax over the others: `dW = mix @ W`."""
    predicted = one_hot(logits.argmax(1) if chosen is None else chosen, logits.shape[1]).bool()
    return predicted.to(logits) - logits.masked_fill(predicted, -torch.inf).softmax(1)


def reading(
    classifier: Classifier, offsets: Tensor, rows: Rows, mix: Float[Tensor, "example class"]
) -> Reading:
    projection = classifier.projection
    if projection.in_mlp:
        layers = [
            projection.pull_back(rows[layer], layer, torch.tensordot(mix, weight, 1))
            for layer, weight in enumerate(classifier.layers())
        ]
        return Reading(torch.stack(layers, dim=1), torch.tensordot(mix, offsets, 1))
    return Reading(torch.tensordot(mix, classifier.directions, 1), torch.tensordot(mix, offsets, 1))


def head_scores(
    read: Reading, z: Float[Tensor, "example layer head d_head"]
) -> Float[Tensor, "example layer head"]:
    return (z * read.direction).sum(-1) - read.offset


def token_scores(
    read: Reading,
    pattern: Float[Tensor, "layer head token"],
    values: Float[Tensor, "layer token kv_head d_head"],
) -> Float[Tensor, "reading layer token"]:
    """One prompt's TokenScores under each of several readings."""
    grouped = rearrange(read.direction, "n layer (kv group) d -> n layer kv group d", kv=values.shape[2])
    along = einsum(grouped, values, "n layer kv group d, layer token kv d -> n layer kv group token")
    return (pattern * (along.flatten(2, 3) - read.offset[..., None])).sum(2)


def gradient_times_activation(model: Model, prompt: Prompt) -> Float[Tensor, "layer token"]:
    """GxA: the norm of gradient x residual, for the logit of the object's first token."""
    residuals: dict[Place, Tensor] = {}
    hooks: dict[Place, Hook] = {("resid_pre", 0): lambda residual: residual.detach().requires_grad_()}
    hooks |= record(residuals, (("resid", layer) for layer in range(model.n_layers)))
    with torch.inference_mode(False), torch.enable_grad():
        logits = model._run([prompt.token_ids], hooks, logits_at=[-1], gradient=True)
        gradients = torch.autograd.grad(logits[0, 0, prompt.object_ids[0]], list(residuals.values()))
    pairs = zip(gradients, residuals.values(), strict=True)
    return model._finite(torch.stack([(g.float() * r.detach())[0].norm(dim=-1).cpu() for g, r in pairs]))


def heads_for_share(scores: Float[Tensor, "example layer head"], share: float = 0.95) -> Tensor:
    """k95: the fewest heads that hold `share` of each example's total absolute HeadScore."""
    running = scores.flatten(1).abs().sort(descending=True).values.cumsum(1)
    return (running < share * running[:, -1:]).sum(1) + 1
