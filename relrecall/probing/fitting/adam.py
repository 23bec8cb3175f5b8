"""The paper's probe: full-batch cross-entropy with Adam, on raw features or on features of a fixed size.

Probes that share their labels are trained together. Each has `widths[probe]` features, followed by zeros.
"""

from collections.abc import Sequence

import torch
from einops import rearrange
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn.functional import one_hot, pad

from relrecall.probing.fitting.fused_adam import ADAM_BLOCK, TILE, fused_adam
from relrecall.runs.transfers import upload

EPOCHS = 200
LEARNING_RATE = 1e-2
SCALED_RMS = 1e-2
SATURATED_LOGITS = 10  # on FewRel's val_nyt, rescaling gained nothing below this spread
MAX_FUSED_EXAMPLES = 512  # beyond this a block no longer fits the cache
Features = Float[Tensor, "probe example feature"]
Labels = Int[Tensor, " example"]  # on the CPU
Trained = tuple[Float[Tensor, "probe class feature"], Float[Tensor, "probe class"]]


def fit_adam(x: Features, labels: Labels, widths: Sequence[int], seeds: Sequence[int]) -> Trained:
    """Return the weights and the biases."""
    weight, bias = _initial(x, int(labels.max()) + 1, widths, seeds)
    if not x.is_cpu or len(labels) > MAX_FUSED_EXAMPLES:
        _train_together(x, upload(one_hot(labels), x.device).to(x), weight, bias)
        return weight, bias
    for probe in range(len(x)):
        _train_in_compiled_loop(x[probe], labels, weight[probe], bias[probe])
    return weight, bias


def fit_scaled_adam(x: Features, labels: Labels, widths: Sequence[int], seeds: Sequence[int]) -> Trained:
    """Return the same after one number brings each probe's RMS to `SCALED_RMS`. The weights are for raw features."""
    filled = upload(widths, x.device).to(x) / x.shape[2]
    rms = (x.square().mean((1, 2)) / filled).sqrt()
    scale = torch.where(rms > 0, SCALED_RMS / rms, 0)[:, None, None]
    weight, bias = fit_adam(x * scale, labels, widths, seeds)
    return weight * scale, bias


def overshoots(x: Features, labels: Labels) -> Bool[Tensor, " probe"]:
    """Return whether Adam's first step alone saturates the softmax, after which little more is learnt.

    From zero weights that step is the rate times the gradient's sign, whatever the features' size.
    """
    targets = upload(one_hot(labels), x.device).to(x)
    step = LEARNING_RATE * ((targets - 1 / targets.shape[1]).T @ x).sign()
    lowest, highest = torch.aminmax(x @ step.mT, dim=2)
    return (highest - lowest).mean(1) > SATURATED_LOGITS


def _initial(x: Features, n_classes: int, widths: Sequence[int], seeds: Sequence[int]) -> Trained:
    """Return nn.Linear's initial values. The CPU draws them, so that a seed means the same on every device."""
    weight = torch.zeros(len(x), n_classes, x.shape[2])
    bias = torch.empty(len(x), n_classes)
    for probe, (width, seed) in enumerate(zip(widths, seeds, strict=True)):
        uniform = torch.rand(n_classes, width + 1, generator=torch.Generator().manual_seed(seed))
        start = (2 * uniform - 1) / width**0.5
        weight[probe, :, :width] = start[:, :-1]
        bias[probe] = start[:, -1]
    return upload(weight, x.device).to(x), upload(bias, x.device).to(x)


def _train_together(
    x: Features, targets: Float[Tensor, "example class"], weight: Tensor, bias: Tensor
) -> None:
    optimiser = torch.optim.Adam([weight, bias], lr=LEARNING_RATE, fused=True)
    for _ in range(EPOCHS):
        logits = torch.baddbmm(bias[:, None], x, weight.mT)
        error = (logits.softmax(2) - targets) / len(targets)  # the loss's gradient with respect to the logits
        weight.grad = error.mT @ x
        bias.grad = error.sum(1)
        optimiser.step()
    optimiser.zero_grad()


def _train_in_compiled_loop(x: Tensor, labels: Labels, weight: Tensor, bias: Tensor) -> None:
    n_examples, n_features = x.shape

    def in_blocks(matrix: Tensor, extra_rows: int = 0) -> Tensor:
        padded = pad(matrix, (0, -n_features % ADAM_BLOCK, 0, extra_rows))
        return rearrange(padded, "row (block feature) -> block row feature", feature=ADAM_BLOCK).contiguous()

    x = in_blocks(x, extra_rows=-n_examples % TILE)
    trained = in_blocks(weight)
    fused_adam(x.numpy(), trained.numpy(), bias.numpy(), labels.numpy(), EPOCHS, LEARNING_RATE)
    weight[:] = rearrange(trained, "block row feature -> row (block feature)")[:, :n_features]
