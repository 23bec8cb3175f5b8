"""The dense probe without its weights: it needs only the inner products of examples, which episodes share."""

import functools
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from einops import rearrange
from jaxtyping import Float
from torch import Tensor

from relrecall.network.running.kernels import linear
from relrecall.probing.activations.recall import FeatureSource
from relrecall.probing.activations.sweep import is_worth_composing, layer_chunks
from relrecall.probing.fitting.devices import chunk_size, widest
from relrecall.probing.fitting.method import Trial
from relrecall.probing.fitting.ridge import solve_dual
from relrecall.probing.fitting.selection import grouped
from relrecall.runs.progress import progress
from relrecall.runs.resources import batches, with_smaller_pieces
from relrecall.runs.transfers import upload

MOST_SHARED_CHUNKS = 4  # the size of the shared products
SHARING_ADVANTAGE = 8  # one large product runs this much faster than many small ones, and reads less
Logits = Float[Tensor, "query class"]


def dense_logits(source: FeatureSource, episodes: Sequence[Sequence[Trial]]) -> dict[Trial, Logits]:
    """Return what `fit_dense` would answer. Episodes share their products if they have enough examples in common."""
    size = chunk_size(source.projection.device)
    every_trial = [trial for trials in episodes for trial in trials]
    if _n_products(every_trial) <= min(
        SHARING_ADVANTAGE * sum(map(_n_products, episodes)), MOST_SHARED_CHUNKS * size
    ):
        episodes = [every_trial]
    logits: dict[Trial, Logits] = {}
    for trials in progress(episodes, "Taking inner products"):
        for of_layer in grouped(trials, lambda trial: trial.support.spec.layer).values():
            logits |= with_smaller_pieces(functools.partial(_solve, source, of_layer), size)
    return logits


def products_memory(trial: Trial) -> int:
    """Return the bytes of one trial's inner products, and of the float64 inverse of its support set's."""
    n_support = len(trial.support.rows)
    return 4 * n_support * len(trial.queries) + 28 * n_support**2


def _examples(trials: Sequence[Trial]) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows that are in a support set, and all rows."""
    supports = {row for trial in trials for row in trial.support.rows}
    return np.array(sorted(supports)), np.array(sorted(supports.union(*(trial.queries for trial in trials))))


def _n_products(trials: Sequence[Trial]) -> int:
    supports, examples = _examples(trials)
    return len(supports) * len(examples)


def _solve(source: FeatureSource, trials: Sequence[Trial], size: int) -> dict[Trial, Logits]:
    supports, examples = _examples(trials)
    shared = _inner_products(source, supports, examples, trials[0].support.spec.layer, size)
    logits: dict[Trial, Logits] = {}
    for batch in _alike(trials, size):
        labels = batch[0].support.labels
        rows = torch.from_numpy(supports.searchsorted([trial.support.rows for trial in batch]))
        columns = torch.from_numpy(examples.searchsorted([trial.rows for trial in batch]))
        products = shared[upload(rows[:, :, None], shared.device), upload(columns[:, None], shared.device)]
        products = products.to(widest(shared.device))
        # Centring both sides on the support set's mean.
        products -= products.mean(1, keepdim=True)
        products -= products[..., : len(labels)].mean(2, keepdim=True)
        dual, bias = solve_dual(products[..., : len(labels)], labels)
        answers = (dual @ products[..., len(labels) :]).mT + bias[:, None]
        logits.update(zip(batch, answers.float().contiguous(), strict=True))
    return logits


def _alike(trials: Sequence[Trial], size: int) -> Iterator[Sequence[Trial]]:
    """Yield batches of trials of one shape, each with about `size` products."""
    for group in grouped(trials, lambda trial: trial.shape).values():
        yield from batches(group, max(1, size // _n_products(group[:1])))


def _inner_products(
    source: FeatureSource, supports: np.ndarray, examples: np.ndarray, only_layer: int | None, size: int
) -> Float[Tensor, "support example"]:
    projection, rows = source.projection, source.rows(examples)
    places = upload(examples.searchsorted(supports), projection.device)
    composed = is_worth_composing(projection, len(rows))
    products = torch.zeros(len(supports), len(examples), device=projection.device)
    for layer in range(projection.shape[0]) if only_layer is None else [only_layer]:
        for chunk in layer_chunks(projection, rows.layer(layer), layer, size, composed=composed):
            values = rearrange(chunk.values, "head example unit -> example (head unit)")
            # Centring undoes any shift. Without this one, a large mean would round the differences away.
            values = values - values.index_select(0, places).mean(0)
            products += linear(values.index_select(0, places), values)
    return products
