"""Ridge regression on standardised features and centred one-hot targets, solved in dual form."""

import numpy as np
import torch
from jaxtyping import Float, Int
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax
from torch import Tensor
from torch.nn.functional import one_hot

from relrecall.models.kernels import linear
from relrecall.probing.selection import widest

PENALTY = 0.1  # times the mean of the Gram matrix's diagonal


def fit_ridge(
    x: Float[Tensor, "example feature"], labels: Int[Tensor, " example"], emphasis: Tensor | float = 1.0
) -> tuple[Float[Tensor, "class feature"], Float[Tensor, " class"], Float[Tensor, " feature"]]:
    """The weight, bias and centre of `logits = weight @ (x - centre) + bias`."""
    centre = x.mean(0)
    standard = x - centre
    spread = standard.square().mean(0).sqrt()
    # A constant feature's rounding noise must not be scaled up into a signal.
    scale = torch.where(spread > 1e-6 * centre.abs(), emphasis / spread, 0)
    standard *= scale
    gram = linear(standard, standard).to(widest(x.device))
    targets = one_hot(labels).to(gram)
    prior = targets.mean(0)
    gram.diagonal().add_((PENALTY * gram.diagonal().mean()).clamp_min(1e-12))
    inverse = torch.linalg.inv(gram)
    dual = inverse @ (targets - prior)
    sharpness = _sharpness(inverse, dual, targets)
    weight = (sharpness * dual.T).to(x) @ standard * scale
    return weight, (sharpness * prior).to(x), centre


def _sharpness(inverse: Tensor, dual: Tensor, targets: Tensor) -> float:
    """The logit scale that best fits the leave-one-out predictions, which ridge gives in closed form."""
    n_examples, n_classes = targets.shape
    counts = targets.sum(0)
    if counts.min() > 1:
        # The subtracted term accounts for the intercept, which is refitted too.
        scores = targets - dual / (inverse.diagonal() - inverse.mean(1))[:, None]
    else:
        scores = targets  # leaving a class's only example out says nothing
    # Laplace's rule, as in Platt scaling: a support set classified perfectly is still a small one.
    soft = (targets * counts + 1 / (n_classes - 1) * (1 - targets) + targets) / (targets @ counts + 2)[
        :, None
    ]
    soft_array, score_array = soft.cpu().numpy(), scores.cpu().numpy()

    def loss(log_scale: float) -> float:
        return float(-(soft_array * log_softmax(np.exp(log_scale) * score_array, axis=1)).sum() / n_examples)

    return float(np.exp(minimize_scalar(loss, bounds=(-3, 6), method="bounded").x))
