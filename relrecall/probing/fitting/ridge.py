"""Ridge regression on standardised features and centred one-hot targets, solved in dual form.

`focus` is the same probe after each head's features are scaled by how well that head alone groups the
support set. `dense` centres the features but does not standardise them, and `dense-focus` scales its heads
in the same way. All stay linear, so their attributions stay exact.

Probes that share their labels are solved together. Features that are zero, as padding is, change nothing.
"""

import functools
from typing import NamedTuple

import numpy as np
import torch
from einops import rearrange
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import one_hot

from relrecall.network.running.kernels import linear
from relrecall.probing.fitting.adam import Features, Labels
from relrecall.probing.fitting.devices import widest
from relrecall.runs.transfers import upload

PENALTY = 0.1  # times the mean of the Gram matrix's diagonal
FOCUS = 2  # chosen on FewRel's val_nyt, as were the next two
DENSE_FOCUS_PENALTY = 0.3
EVENING = 0.25  # a head is also divided by this power of its variance
LOG_SHARPNESS = (-3, 6)
BISECTIONS = 22
Heads = Int[np.ndarray, "probe feature"]  # each feature's head; a head's features stand together


class Weights(NamedTuple):
    """The parameters of `logits = weight @ (x - centre) + bias`."""

    weight: Float[Tensor, "*probe class feature"]
    bias: Float[Tensor, "*probe class"]
    centre: Float[Tensor, "*probe feature"]


def fit_ridge(x: Features, labels: Labels, heads: Heads | None = None) -> Weights:
    """Return the `ridge` probes, or with `heads` the `focus` ones."""
    centre = x.mean(1, keepdim=True)
    standard = x - centre
    spread = standard.square().mean(1, keepdim=True).sqrt()
    # A constant feature's rounding noise must not be scaled up into a signal.
    scale = torch.where(spread > 1e-6 * centre.abs(), 1 / spread, 0)
    standard *= scale
    if heads is not None and labels.bincount().max() > 1:  # with one shot, no two examples share a class
        emphasis = head_emphasis(standard, labels, heads)[:, None]
        standard *= emphasis
        scale *= emphasis
    dual, bias = solve_dual(_gram(standard), labels)
    return Weights(dual.to(x) @ standard * scale, bias.to(x), centre[:, 0])


def fit_dense(x: Features, labels: Labels) -> Weights:
    centre = x.mean(1)
    centred = x - centre[:, None]
    dual, bias = solve_dual(_gram(centred), labels)
    return Weights(dual.to(x) @ centred, bias.to(x), centre)


def fit_dense_focus(x: Features, labels: Labels, n_heads: int) -> Weights:
    if labels.bincount().max() == 1:
        return fit_dense(x, labels)
    centre = x.mean(1)
    centred = x - centre[:, None]
    by_head = rearrange(centred, "probe example (head unit) -> probe head example unit", head=n_heads)
    variance = by_head.square().sum((2, 3))
    is_constant = variance <= 1e-12 * len(labels) * centre.unflatten(1, (n_heads, -1)).square().sum(2)
    alignment = _alignment(by_head, _centred_targets(labels, x)).masked_fill(is_constant, 0)
    of_heads = (_emphasis(alignment) / variance**EVENING).masked_fill(is_constant, 0)
    scale = of_heads.repeat_interleave(by_head.shape[3], dim=1)[:, None]
    scaled = centred * scale
    dual, bias = solve_dual(_gram(scaled), labels, DENSE_FOCUS_PENALTY)
    return Weights(dual.to(x) @ scaled * scale, bias.to(x), centre)


def solve_dual(
    gram: Float[Tensor, "probe example example"], labels: Labels, penalty: float = PENALTY
) -> tuple[Float[Tensor, "probe class example"], Float[Tensor, "probe class"]]:
    """Return each centred example's weight in each class's logit, and the bias."""
    gram = gram.to(widest(gram.device), copy=True)
    targets = upload(one_hot(labels), gram.device).to(gram)
    prior = targets.mean(0)
    diagonal = gram.diagonal(dim1=1, dim2=2)
    diagonal += (penalty * diagonal.mean(1, keepdim=True)).clamp_min(1e-12)
    inverse = torch.linalg.inv_ex(gram).inverse  # the penalty makes it exist, so no check is waited for
    dual = inverse @ (targets - prior)
    left_out = targets.expand_as(dual)  # leaving a class's only example out would say nothing
    if labels.bincount().min() > 1:
        # The subtracted mean accounts for the intercept, which is refitted too.
        left_out = targets - dual / (inverse.diagonal(dim1=1, dim2=2) - inverse.mean(2))[..., None]
    sharpness = best_sharpness(left_out, targets)
    return sharpness * dual.mT, sharpness[:, 0] * prior


def best_sharpness(
    scores: Float[Tensor, "probe example class"], targets: Float[Tensor, "example class"]
) -> Float[Tensor, "probe 1 1"]:
    """Return the factor on the leave-one-out `scores` that gives the least cross-entropy.

    The loss is convex in that factor, so bisection on the sign of its slope finds it.
    """
    n_examples, n_classes = targets.shape
    # Laplace's rule, as in Platt scaling: a support set classified perfectly is still a small one.
    soft = (targets * (n_examples + 1) + (1 - targets) / (n_classes - 1)) / (n_examples + 2)
    low, high = LOG_SHARPNESS
    log_sharpness = scores.new_full((len(scores), 1, 1), (low + high) / 2)
    for halvings in range(2, 2 + BISECTIONS):
        probabilities = (log_sharpness.exp() * scores).softmax(2)
        slope = ((probabilities - soft) * scores).sum((1, 2), keepdim=True)
        log_sharpness.sub_(slope.sign(), alpha=(high - low) / 2**halvings)
    return log_sharpness.exp()


def head_emphasis(standard: Features, labels: Labels, heads: Heads) -> Float[Tensor, "probe feature"]:
    """Return each feature's scale, which is its head's. Heads of about one size are padded and taken together."""
    targets = _centred_targets(labels, standard)
    is_first = np.diff(heads, prepend=heads[:, :1] - 1) != 0
    probes, firsts = is_first.nonzero()
    head_of_feature = is_first.cumsum().reshape(heads.shape) - 1
    sizes = np.bincount(head_of_feature.ravel())
    alignments = standard.new_empty(len(sizes))
    size_classes = np.log2(sizes).astype(int)
    beside = functools.partial(upload, device=standard.device)
    for size_class in np.unique(size_classes):
        (some,) = (size_classes == size_class).nonzero()
        steps = np.arange(sizes[some].max())
        places = np.minimum(firsts[some, None] + steps, heads.shape[1] - 1)
        by_head = standard.mT[beside(probes[some, None]), beside(places)]
        by_head *= beside(steps < sizes[some, None]).to(by_head)[..., None]
        alignments[beside(some)] = _alignment(by_head.mT, targets)
    return _emphasis(alignments[beside(head_of_feature)])


def _gram(x: Features) -> Float[Tensor, "probe example example"]:
    return linear(x, x[0]) if len(x) == 1 else x @ x.mT  # `linear` is faster on a CPU, and takes no batch


def _centred_targets(labels: Labels, like: Tensor) -> Float[Tensor, "example class"]:
    targets = upload(one_hot(labels), like.device).to(like)
    return targets - targets.mean(0)


def _alignment(
    x: Float[Tensor, "*head example unit"], targets: Float[Tensor, "example class"]
) -> Float[Tensor, "*head"]:
    """Return the cosine between a head's Gram matrix and the labels', off the diagonal, up to a common factor."""
    diagonal = x.square().sum(-1)
    gram = x @ x.mT if x.shape[-2] < x.shape[-1] else x.mT @ x  # both have the same norm
    agreement = (targets.T @ x).square().sum((-2, -1)) - diagonal @ targets.square().sum(1)
    return agreement / (gram.square().sum((-2, -1)) - diagonal.square().sum(-1)).clamp_min(1e-12).sqrt()


def _emphasis(alignment: Float[Tensor, "probe head"]) -> Float[Tensor, "probe head"]:
    alignment = alignment.clamp_min(1e-6)
    return (alignment / alignment.amax(1, keepdim=True)) ** FOCUS
