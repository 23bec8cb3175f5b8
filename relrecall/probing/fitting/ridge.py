"""Ridge regression on standardised features and centred one-hot targets, solved in dual form.

`focus` is the same probe after each head's features are scaled by how well that head alone groups the
support set. `dense` centres the features but does not standardise them, and `dense-focus` scales its heads
in the same way. All stay linear, so their attributions stay exact.
"""

import numpy as np
import torch
from einops import rearrange
from jaxtyping import Float, Int
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax
from torch import Tensor
from torch.nn.functional import one_hot

from relrecall.models.running.kernels import linear
from relrecall.probing.fitting.ranking import widest

PENALTY = 0.1  # times the mean of the Gram matrix's diagonal
FOCUS = 2  # chosen on FewRel's val_nyt, as were the next two
DENSE_FOCUS_PENALTY = 0.3
EVENING = 0.25  # a head is also divided by this power of its variance
Fitted = tuple[Float[Tensor, "class feature"], Float[Tensor, " class"], Float[Tensor, " feature"]]


def fit_ridge(
    x: Float[Tensor, "example feature"],
    labels: Int[Tensor, " example"],
    heads: Int[Tensor, " feature"] | None = None,
) -> Fitted:
    """The weight, bias and centre of `logits = weight @ (x - centre) + bias`.

    `heads` numbers each feature's head, in ascending order, and turns on the focus. It and `labels` are on the CPU.
    """
    centre = x.mean(0)
    standard = x - centre
    spread = standard.square().mean(0).sqrt()
    # A constant feature's rounding noise must not be scaled up into a signal.
    scale = torch.where(spread > 1e-6 * centre.abs(), 1 / spread, 0)
    standard *= scale
    if heads is not None and labels.bincount().max() > 1:  # with one shot, no two examples share a class
        emphasis = head_emphasis(standard, labels, heads)
        standard *= emphasis
        scale *= emphasis
    dual, bias = solve_dual(linear(standard, standard), labels)
    return dual.to(x) @ standard * scale, bias.to(x), centre


def fit_dense(x: Float[Tensor, "example feature"], labels: Int[Tensor, " example"]) -> Fitted:
    centre = x.mean(0)
    centred = x - centre
    dual, bias = solve_dual(linear(centred, centred), labels)
    return dual.to(x) @ centred, bias.to(x), centre


def fit_dense_focus(
    x: Float[Tensor, "example feature"], labels: Int[Tensor, " example"], n_heads: int
) -> Fitted:
    if labels.bincount().max() == 1:
        return fit_dense(x, labels)
    centre = x.mean(0)
    by_head = rearrange(x - centre, "example (head unit) -> head example unit", head=n_heads)
    variance = by_head.square().sum((1, 2))
    is_constant = variance <= 1e-12 * len(x) * centre.view(n_heads, -1).square().sum(1)
    alignment = _alignment(by_head, _centred_targets(labels, x)).masked_fill(is_constant, 0)
    of_heads = (_emphasis(alignment) / variance**EVENING).masked_fill(is_constant, 0)
    scale = of_heads.repeat_interleave(by_head.shape[2])
    scaled = (x - centre) * scale
    dual, bias = solve_dual(linear(scaled, scaled), labels, DENSE_FOCUS_PENALTY)
    return dual.to(x) @ scaled * scale, bias.to(x), centre


def solve_dual(
    gram: Float[Tensor, "example example"], labels: Int[Tensor, " example"], penalty: float = PENALTY
) -> tuple[Float[Tensor, "class example"], Float[Tensor, " class"]]:
    """Each centred example's weight in each class's logit, and the bias."""
    gram = gram.to(widest(gram.device), copy=True)
    targets = one_hot(labels).to(gram)
    prior = targets.mean(0)
    gram.diagonal().add_((penalty * gram.diagonal().mean()).clamp_min(1e-12))
    inverse = torch.linalg.inv(gram)
    dual = inverse @ (targets - prior)
    # The subtracted term accounts for the intercept, which is refitted too.
    left_out_errors = dual / (inverse.diagonal() - inverse.mean(1))[:, None]
    sharpness = _sharpness(left_out_errors.cpu(), one_hot(labels).to(gram.dtype))
    return sharpness * dual.T, sharpness * prior


def head_emphasis(
    standard: Float[Tensor, "example feature"],
    labels: Int[Tensor, " example"],
    heads: Int[Tensor, " feature"],
) -> Float[Tensor, " feature"]:
    """Each feature's scale, which is its head's."""
    targets = _centred_targets(labels, standard)
    _, head_places, sizes = heads.unique_consecutive(return_inverse=True, return_counts=True)
    alignments = [_alignment(x, targets) for x in standard.split(sizes.tolist(), dim=1)]
    return _emphasis(torch.stack(alignments))[head_places]


def _centred_targets(labels: Int[Tensor, " example"], like: Tensor) -> Float[Tensor, "example class"]:
    targets = one_hot(labels).to(like)
    return targets - targets.mean(0)


def _alignment(
    x: Float[Tensor, "*head example unit"], targets: Float[Tensor, "example class"]
) -> Float[Tensor, "*head"]:
    """The cosine between a head's Gram matrix and the labels', off the diagonal, up to a common factor."""
    diagonal = x.square().sum(-1)
    gram = x @ x.mT if x.shape[-2] < x.shape[-1] else x.mT @ x  # both have the same norm
    agreement = (targets.T @ x).square().sum((-2, -1)) - diagonal @ targets.square().sum(1)
    return agreement / (gram.square().sum((-2, -1)) - diagonal.square().sum(-1)).clamp_min(1e-12).sqrt()


def _emphasis(alignment: Float[Tensor, " head"]) -> Float[Tensor, " head"]:
    alignment = alignment.clamp_min(1e-6)
    return (alignment / alignment.max()) ** FOCUS


def _sharpness(
    left_out_errors: Float[Tensor, "example class"], targets: Float[Tensor, "example class"]
) -> float:
    """The logit scale that best fits the leave-one-out predictions, which ridge gives in closed form."""
    n_examples, n_classes = targets.shape
    scores = targets  # leaving a class's only example out would say nothing
    if targets.sum(0).min() > 1:
        scores = targets - left_out_errors
    # Laplace's rule, as in Platt scaling: a support set classified perfectly is still a small one.
    soft = (targets * (n_examples + 1) + (1 - targets) / (n_classes - 1)) / (n_examples + 2)
    soft_array, score_array = soft.numpy(), scores.numpy()

    def loss(log_scale: float) -> float:
        return float(-(soft_array * log_softmax(np.exp(log_scale) * score_array, axis=1)).sum() / n_examples)

    return float(np.exp(minimize_scalar(loss, bounds=(-3, 6), method="bounded").x))
