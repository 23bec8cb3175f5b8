"""From episodes' tasks to their answers: rank the features, take the best, train on them, and classify.

On a CPU each probe is fitted alone, on values that stay in the cache. A GPU is idle unless its operations are
large, so there a second sweep gathers the selected features of all probes, and those of one shape train together.
"""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from relrecall.probing.activations.features import Projection
from relrecall.probing.activations.recall import FeatureSource
from relrecall.probing.activations.selected import SelectedFeatures, selected_features
from relrecall.probing.activations.store import ExampleFactors
from relrecall.probing.activations.sweep import Gatherer, is_worth_composing, layer_chunks
from relrecall.probing.fitting.classifier import Classifier
from relrecall.probing.fitting.devices import chunk_size
from relrecall.probing.fitting.method import Task
from relrecall.probing.fitting.products import dense_logits
from relrecall.probing.fitting.ridge import Weights
from relrecall.probing.fitting.selection import Ranking, SupportSet, grouped, select_features
from relrecall.runs.progress import progress
from relrecall.runs.resources import is_out_of_memory, shrinking, with_smaller_pieces

Rankings = Mapping[SupportSet, Ranking]
Index = Int[np.ndarray, " selected"]  # ascending, with repeats if duplicates are kept


class Fit(NamedTuple):
    """A task's result, on the device. A dense probe that is solved on inner products has only logits."""

    logits: Float[Tensor, "query class"]
    overshot: Bool[Tensor, ""] | None = None
    classifier: Callable[[], Classifier] | None = None  # made when needed, as it is large


def fit_episodes(
    source: FeatureSource, episodes: Sequence[Sequence[Task]], *, composed: bool, with_classifiers: bool
) -> Iterator[list[Fit]]:
    """Yield the fits of each episode's tasks. The device is waited for once, as the rankings decide the shapes."""
    every_task = [task for tasks in episodes for task in tasks]
    rankings = select_features(source, [task.support for task in every_task], composed=composed)

    fits: dict[Task, Fit] = {}
    if not with_classifiers:
        dense = [[task for task in tasks if task.method.probe == "dense"] for tasks in episodes]
        fits |= {task: Fit(logits) for task, logits in dense_logits(source, dense).items()}
    # A lone episode may be what is left of a batch that did not fit, and `fit_alone` needs less memory.
    if rankings and source.projection.device.type != "cpu" and len(episodes) > 1:
        selecting = [task for task in every_task if task.method.n_ranked]
        fits |= fit_together(source, selecting, rankings)

    def answer_alone(task: Task, read: Callable[[tuple[int, ...]], ExampleFactors]) -> Fit:
        classifier, overshot = fit_alone(source.projection, read(task.support.rows), task, rankings)
        return Fit(
            classifier.logits(read(task.queries)),
            overshot,
            (lambda: classifier) if with_classifiers else None,
        )

    for tasks in progress(episodes, "Fitting probes"):
        read = functools.cache(lambda rows: source.rows(np.array(rows)))
        yield [fits.get(task) or answer_alone(task, read) for task in tasks]


def fit_alone(
    projection: Projection, support: ExampleFactors, task: Task, rankings: Rankings
) -> tuple[Classifier, Bool[Tensor, ""] | None]:
    """Return one task's classifier, and for `adam` whether it overshot."""
    index = _index(projection, task, rankings)
    selected, originals = _distinct(projection, index)

    def train(x: Float[Tensor, "example distinct"]) -> tuple[Classifier, Tensor | None]:
        if originals is not None:
            x = x.index_select(1, originals.to(x.device))
        heads = [index // projection.shape[2]]
        weights, (overshot,) = task.method.train(x[None], task.support.labels, heads, [task.seed])
        classifier = _classifier(selected, originals, Weights(*(part[0] for part in weights)))
        return classifier, None if overshot is None else overshot.to(projection.device)

    try:
        return train(selected.values(support))
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
    # The device then computes the features a few examples at a time, and the CPU trains on them.
    pieces = shrinking(lambda some: selected.values(support.subset(some)).cpu(), range(len(support)))
    return train(torch.cat(list(pieces)))


def fit_together(source: FeatureSource, tasks: Sequence[Task], rankings: Rankings) -> dict[Task, Fit]:
    """Return the fits of tasks that select features, by as many operations as one task of each shape takes."""
    projection = source.projection
    groups = list(grouped(tasks, lambda task: (task.method, task.shape)).values())
    indexes = {task: _index(projection, task, rankings) for task in tasks}
    values = _gather(source, groups, indexes)

    def classifier(task: Task, weights: Weights) -> Classifier:
        return _classifier(*_distinct(projection, indexes[task]), weights)

    fits = {}
    for group in groups:
        method, labels = group[0].method, group[0].support.labels
        x, queries = values.pop(0).tensor_split([len(labels)], dim=1)
        heads = [indexes[task] // projection.shape[2] for task in group]
        (weight, bias, centre), overshot = method.train(
            x.contiguous(), labels, heads, [task.seed for task in group]
        )
        logits = torch.baddbmm(bias[:, None], queries.sub_(centre[:, None]), weight.mT)
        for probe, task in enumerate(group):
            width = len(indexes[task])
            own = Weights(weight[probe, :, :width], bias[probe], centre[probe, :width])
            fits[task] = Fit(logits[probe], overshot[probe], functools.partial(classifier, task, own))
    return fits


def _index(projection: Projection, task: Task, rankings: Rankings) -> Index:
    if not task.method.n_ranked:
        layer = task.support.spec.layer
        by_layer = np.arange(projection.size).reshape(projection.shape[0], -1)
        return by_layer.ravel() if layer is None else by_layer[layer]
    index = np.sort(rankings[task.support][:, : task.method.n_features].numpy(), axis=None)
    return index if task.method.keep_duplicates else index[np.diff(index, prepend=-1) > 0]


def _distinct(
    projection: Projection, index: Index
) -> tuple[SelectedFeatures, Int[Tensor, " selected"] | None]:
    """Return the distinct features, and if any repeats, the place among them of each in `index`."""
    is_first = np.diff(index, prepend=-1) > 0
    if is_first.all():
        return selected_features(projection, torch.from_numpy(index)), None
    originals = torch.from_numpy(is_first.cumsum() - 1)
    return selected_features(projection, torch.from_numpy(index[is_first])), originals


def _classifier(
    selected: SelectedFeatures, originals: Int[Tensor, " selected"] | None, weights: Weights
) -> Classifier:
    weight, bias, centre = (part.to(selected.projection.device) for part in weights)
    if originals is not None:  # the weights of a feature's copies add up
        originals = originals.to(weight.device)
        weight = weight.new_zeros(len(weight), len(selected.index)).index_add_(1, originals, weight)
        centre = centre.new_zeros(len(selected.index)).index_copy_(0, originals, centre)
    return Classifier(selected, weight, bias, centre)


def _gather(
    source: FeatureSource, groups: Sequence[Sequence[Task]], indexes: Mapping[Task, Index]
) -> list[Float[Tensor, "probe example selected"]]:
    """Return each group's selected features, of its support sets and then its queries, from one sweep."""
    projection = source.projection
    examples = np.unique(np.concatenate([task.rows for task in indexes]))
    gatherers = [
        Gatherer(
            projection,
            [indexes[task] for task in group],
            examples.searchsorted([task.rows for task in group]),
        )
        for group in groups
    ]

    def sweep(size: int) -> None:
        rows, composed = source.rows(examples), is_worth_composing(projection, len(examples))
        for layer in progress(range(projection.shape[0]), "Gathering features, by layer"):
            for chunk in layer_chunks(projection, rows.layer(layer), layer, size, composed=composed):
                for gatherer in gatherers:
                    gatherer.offer(chunk)

    with_smaller_pieces(sweep, chunk_size(projection.device))
    return [gatherer.values for gatherer in gatherers]
