"""Telling the token before an object from every other token: the "none here" of a scan.

It is a logistic regression on `z`, with one class for each relation and one for none, as each relation has its
own signs. A second one also reads the next token's `z`, which shows whether an object did begin.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
import xxhash
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import cross_entropy

from relrecall.network.runner import Runner
from relrecall.network.running.kernels import linear
from relrecall.probing.activations.capture import capture_every_token
from relrecall.probing.activations.prompts import ProbePrompt, Prompter
from relrecall.probing.activations.recall import Recall, wording_of
from relrecall.results.archive import register
from relrecall.runs.progress import progress
from relrecall.runs.resources import announce

MOST_SENTENCES = 320
OTHER_TOKENS = 12  # drawn from each sentence
PENALTY = 0.03  # with features of unit mean norm; chosen on FewRel's val_nyt
JITTER = 1e-3
STEPS = 60


@dataclass(frozen=True)
class Detector:
    """The last class is "none". `ahead_weight` reads a token's `z` followed by the next token's."""

    weight: Float[Tensor, "class feature"]
    bias: Float[Tensor, " class"]
    ahead_weight: Float[Tensor, "class both_features"]
    ahead_bias: Float[Tensor, " class"]
    fitted_on: tuple[str, ...]  # `sentence_keys`, which keep its own sentences out of a calibration

    def probabilities(self, z: Float[Tensor, "token feature"], look_ahead: bool) -> Float[Tensor, " token"]:
        """That an object comes next. The last token has none to look ahead to."""
        logits = linear(z, self.weight, self.bias)
        if look_ahead:
            logits[:-1] = linear(torch.cat([z[:-1], z[1:]], dim=1), self.ahead_weight, self.ahead_bias)
        return logits.softmax(1)[:, :-1].sum(1).clamp(max=1)


register(Detector)


def fit_detector(runner: Runner, recall: Recall, rows: list[int], labels: np.ndarray, seed: int) -> Detector:
    """Return the detector of some of these `rows`. `labels` has the class of every row of `recall`."""
    generator, prompter = np.random.default_rng(seed), Prompter(runner.tokenizer, wording_of(recall))
    rows = some_of_each_class(generator.permutation(rows), labels)
    texts = dict(
        sorted(((row, prompter.whole(recall.examples[row])) for row in rows), key=lambda item: len(item[1]))
    )
    width, none = runner.n_layers * runner.n_heads * runner.d_head, int(labels.max()) + 1
    announce(
        "Fitting the scan's detector",
        memory=16 * len(texts) * (1 + OTHER_TOKENS) * width,
        device=torch.device("cpu"),
    )

    pairs, classes, n_other_tokens = [], [], 0
    captured = progress(
        capture_every_token(runner, list(texts.values()), ["z"]), "Reading every token", len(texts)
    )
    for row, factors in zip(texts, captured, strict=True):
        z, position = factors["z"].flatten(1).cpu(), len(recall.prompts[row].token_ids) - 1
        others = [token for token in range(len(z) - 1) if token != position]
        tokens = torch.tensor([position, *generator.permutation(others)[:OTHER_TOKENS].astype(int)])
        pairs.append(torch.cat([z[tokens], z[(tokens + 1).clamp(max=len(z) - 1)]], dim=1))
        classes += [labels[row], *[none] * (len(tokens) - 1)]
        n_other_tokens += len(others)

    x, targets = torch.cat(pairs), torch.tensor(classes)
    del pairs
    centre = x.mean(0)
    x -= centre
    here, ahead = x.chunk(2, dim=1)
    gram = linear(here, here)
    # Other tokens are commoner in a text than among those drawn.
    prior = torch.zeros(none + 1)
    prior[none] = math.log(max(1, n_other_tokens) / max(1, classes.count(none)))
    parts = []
    for features, products in ((here, gram), (x, gram + linear(ahead, ahead))):
        dual, bias = _logistic_regression(products, targets, none + 1)
        weight = dual @ features
        parts += [weight, bias + prior - weight @ centre[: features.shape[1]]]
    keys = {key for row, text in texts.items() for key in sentence_keys(text, recall.prompts[row])}
    weight, bias, ahead_weight, ahead_bias = parts
    return Detector(weight, bias, ahead_weight, ahead_bias, tuple(sorted(keys)))


def sentence_keys(text: tuple[int, ...], prompt: ProbePrompt) -> list[str]:
    """Two sentences that agree up to the object have the same state there."""
    return [xxhash.xxh3_64_hexdigest(" ".join(map(str, ids)).encode()) for ids in (text, prompt.token_ids)]


def some_of_each_class(rows: np.ndarray, labels: np.ndarray) -> list[int]:
    classes = np.unique(labels)
    per_class = max(1, MOST_SENTENCES // len(classes))
    return [row for label in classes for row in rows[labels[rows] == label][:per_class].tolist()]


def _logistic_regression(
    gram: Float[Tensor, "example example"], targets: Int[Tensor, " example"], n_classes: int
) -> tuple[Float[Tensor, "class example"], Float[Tensor, " class"]]:
    """Each example's weight in each logit, and the bias. It is solved in the span of the examples."""
    size = gram.diagonal().mean().clamp_min(1e-30)
    with torch.inference_mode(False), torch.enable_grad():
        factor = torch.linalg.cholesky(
            gram.clone() / size.clone() + JITTER * torch.eye(len(gram))
        ).contiguous()
        weight, bias = (
            torch.zeros(len(gram), n_classes, requires_grad=True),
            torch.zeros(n_classes, requires_grad=True),
        )
        optimiser, targets = (
            torch.optim.LBFGS([weight, bias], max_iter=STEPS, line_search_fn="strong_wolfe"),
            targets.clone(),
        )

        def loss() -> Tensor:
            optimiser.zero_grad()
            total = (
                cross_entropy(factor @ weight + bias, targets, reduction="sum")
                + PENALTY / 2 * weight.square().sum()
            )
            total.backward()
            return total

        optimiser.step(loss)
    return torch.linalg.solve_triangular(factor.T, weight.detach(), upper=True).T / size, bias.detach()
