"""The dense probe without its weights: it needs only the inner products of examples, which episodes share."""

import functools
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from einops import rearrange
from jaxtyping import Float
from torch import Tensor

from relrecall.models.running.kernels import linear
from relrecall.probing.activations.recall import FeatureSource
from relrecall.probing.activations.sweep import is_worth_composing, layer_chunks
from relrecall.probing.fitting.devices import chunk_size, widest
from relrecall.probing.fitting.method import Task
from relrecall.probing.fitting.ridge import solve_dual
from relrecall.probing.fitting.selection import grouped
from relrecall.runs.progress import progress
from relrecall.runs.resources import batches, with_smaller_pieces

MOST_SHARED_CHUNKS = 4  # the size of the shared products
SHARING_ADVANTAGE = 8  # one large product runs this much faster than many small ones, and reads less
Logits = Float[Tensor, "query class"]


def dense_logits(source: FeatureSource, episodes: Sequence[Sequence[Task]]) -> dict[Task, Logits]:
    """Return what `fit_dense` would answer. Episodes share their products if they have enough examples in common."""
    size = chunk_size(source.projection.device)
    every_task = [task for tasks in episodes for task in tasks]
    if _n_products(every_task) <= min(
        SHARING_ADVANTAGE * sum(map(_n_products, episodes)), MOST_SHARED_CHUNKS * size
    ):
        episodes = [every_task]
    logits: dict[Task, Logits] = {}
    for tasks in progress(episodes, "Taking inner products"):
        for of_layer in grouped(tasks, lambda task: task.support.spec.layer).values():
            logits |= with_smaller_pieces(functools.partial(_solve, source, of_layer), size)
    return logits


def _examples(tasks: Sequence[Task]) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows that are in a support set, and all rows."""
    supports = {row for task in tasks for row in task.support.rows}
    return np.array(sorted(supports)), np.array(sorted(supports.union(*(task.queries for task in tasks))))


def _n_products(tasks: Sequence[Task]) -> int:
    supports, examples = _examples(tasks)
    return len(supports) * len(examples)


def _solve(source: FeatureSource, tasks: Sequence[Task], size: int) -> dict[Task, Logits]:
    supports, examples = _examples(tasks)
    shared = _inner_products(source, supports, examples, tasks[0].support.spec.layer, size)
    logits: dict[Task, Logits] = {}
    for batch in _alike(tasks, size):
        labels = batch[0].support.labels
        rows = torch.from_numpy(supports.searchsorted([task.support.rows for task in batch]))
        columns = torch.from_numpy(examples.searchsorted([task.rows for task in batch]))
        products = shared[rows[:, :, None].to(shared.device), columns[:, None].to(shared.device)]
        products = products.to(widest(shared.device))
        # Centring both sides on the support set's mean.
        products -= products.mean(1, keepdim=True)
        products -= products[..., : len(labels)].mean(2, keepdim=True)
        dual, bias = solve_dual(products[..., : len(labels)], labels)
        answers = (dual @ products[..., len(labels) :]).mT + bias[:, None]
        logits.update(zip(batch, answers.float().contiguous(), strict=True))
    return logits


def _alike(tasks: Sequence[Task], size: int) -> Iterator[Sequence[Task]]:
    """Yield batches of tasks of one shape, each with about `size` products."""
    for group in grouped(tasks, lambda task: task.shape).values():
        yield from batches(group, max(1, size // _n_products(group[:1])))


def _inner_products(
    source: FeatureSource, supports: np.ndarray, examples: np.ndarray, only_layer: int | None, size: int
) -> Float[Tensor, "support example"]:
    projection, rows = source.projection, source.rows(examples)
    places = torch.from_numpy(examples.searchsorted(supports)).to(projection.device)
    composed = is_worth_composing(projection, len(rows))
    products = torch.zeros(len(supports), len(examples), device=projection.device)
    for layer in range(projection.shape[0]) if only_layer is None else [only_layer]:
        for chunk in layer_chunks(projection, rows.layer(layer), layer, size, composed=composed):
            values = rearrange(chunk.values, "head example unit -> example (head unit)")
            # Centring undoes any shift. Without this one, a large mean would round the differences away.
            values = values - values.index_select(0, places).mean(0)
            products += linear(values.index_select(0, places), values)
    return products
