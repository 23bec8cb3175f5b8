"""From episodes' trials to their answers: rank the features, take the best, train on them, and classify.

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
from relrecall.probing.fitting.method import Trial
from relrecall.probing.fitting.products import dense_logits
from relrecall.probing.fitting.ridge import Weights
from relrecall.probing.fitting.selection import Ranking, SupportSet, grouped, select_features
from relrecall.runs.progress import progress
from relrecall.runs.resources import is_out_of_memory, shrinking, with_smaller_pieces
from relrecall.runs.transfers import upload

Rankings = Mapping[SupportSet, Ranking]
Index = Int[np.ndarray, " selected"]  # ascending, with repeats if duplicates are kept


class Fit(NamedTuple):
    """A trial's result, on the device. A dense probe that is solved on inner products has only logits."""

    logits: Float[Tensor, "query class"]
    overshot: Bool[Tensor, ""] | None = None
    classifier: Callable[[], Classifier] | None = None  # made when needed, as it is large


def fit_episodes(
    source: FeatureSource, episodes: Sequence[Sequence[Trial]], *, composed: bool, with_classifiers: bool
) -> Iterator[list[Fit]]:
    """Yield the fits of each episode's trials. The device is waited for once, as the rankings decide the shapes."""
    every_trial = [trial for trials in episodes for trial in trials]
    rankings = select_features(source, [trial.support for trial in every_trial], composed=composed)

    fits: dict[Trial, Fit] = {}
    if not with_classifiers:
        dense = [[trial for trial in trials if trial.method.probe == "dense"] for trials in episodes]
        fits |= {trial: Fit(logits) for trial, logits in dense_logits(source, dense).items()}
    # A lone episode may be what is left of a batch that did not fit, and `fit_alone` needs less memory.
    if rankings and source.projection.device.type != "cpu" and len(episodes) > 1:
        selecting = [trial for trial in every_trial if trial.method.n_ranked]
        fits |= fit_together(source, selecting, rankings)

    def answer_alone(trial: Trial, read: Callable[[tuple[int, ...]], ExampleFactors]) -> Fit:
        classifier, overshot = fit_alone(source.projection, read(trial.support.rows), trial, rankings)
        return Fit(
            classifier.logits(read(trial.queries)),
            overshot,
            (lambda: classifier) if with_classifiers else None,
        )

    for trials in progress(episodes, "Fitting probes"):
        read = functools.cache(lambda rows: source.rows(np.array(rows)))
        yield [fits.get(trial) or answer_alone(trial, read) for trial in trials]


def fit_alone(
    projection: Projection, support: ExampleFactors, trial: Trial, rankings: Rankings
) -> tuple[Classifier, Bool[Tensor, ""] | None]:
    """Return one trial's classifier, and for `adam` whether it overshot."""
    index = _index(projection, trial, rankings)
    selected, originals = _distinct(projection, index)

    def train(x: Float[Tensor, "example distinct"]) -> tuple[Classifier, Tensor | None]:
        if originals is not None:
            x = x.index_select(1, upload(originals, x.device))
        heads = [index // projection.shape[2]]
        weights, (overshot,) = trial.method.train(x[None], trial.support.labels, heads, [trial.seed])
        classifier = _classifier(selected, originals, Weights(*(part[0] for part in weights)))
        return classifier, None if overshot is None else upload(overshot, projection.device)

    try:
        return train(selected.values(support))
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
    # The device then computes the features a few examples at a time, and the CPU trains on them.
    pieces = shrinking(lambda some: selected.values(support.subset(some)).cpu(), range(len(support)))
    return train(torch.cat(list(pieces)))


def fit_together(source: FeatureSource, trials: Sequence[Trial], rankings: Rankings) -> dict[Trial, Fit]:
    """Return the fits of trials that select features, by as many operations as one trial of each shape takes."""
    projection = source.projection
    groups = list(grouped(trials, lambda trial: (trial.method, trial.shape)).values())
    indexes = {trial: _index(projection, trial, rankings) for trial in trials}
    values = _gather(source, groups, indexes)

    def classifier(trial: Trial, weights: Weights) -> Classifier:
        return _classifier(*_distinct(projection, indexes[trial]), weights)

    fits = {}
    for group in groups:
        method, labels = group[0].method, group[0].support.labels
        x, queries = values.pop(0).tensor_split([len(labels)], dim=1)
        heads = [indexes[trial] // projection.shape[2] for trial in group]
        (weight, bias, centre), overshot = method.train(
            x.contiguous(), labels, heads, [trial.seed for trial in group]
        )
        logits = torch.baddbmm(bias[:, None], queries.sub_(centre[:, None]), weight.mT)
        for probe, trial in enumerate(group):
            width = len(indexes[trial])
            own = Weights(weight[probe, :, :width], bias[probe], centre[probe, :width])
            fits[trial] = Fit(logits[probe], overshot[probe], functools.partial(classifier, trial, own))
    return fits


def _index(projection: Projection, trial: Trial, rankings: Rankings) -> Index:
    if not trial.method.n_ranked:
        layer = trial.support.spec.layer
        by_layer = np.arange(projection.size).reshape(projection.shape[0], -1)
        return by_layer.ravel() if layer is None else by_layer[layer]
    index = np.sort(rankings[trial.support][:, : trial.method.n_features].numpy(), axis=None)
    return index if trial.method.keep_duplicates else index[np.diff(index, prepend=-1) > 0]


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
    weight, bias, centre = (upload(part, selected.projection.device) for part in weights)
    if originals is not None:  # the weights of a feature's copies add up
        originals = upload(originals, weight.device)
        weight = weight.new_zeros(len(weight), len(selected.index)).index_add_(1, originals, weight)
        centre = centre.new_zeros(len(selected.index)).index_copy_(0, originals, centre)
    return Classifier(selected, weight, bias, centre)


def _gather(
    source: FeatureSource, groups: Sequence[Sequence[Trial]], indexes: Mapping[Trial, Index]
) -> list[Float[Tensor, "probe example selected"]]:
    """Return each group's selected features, of its support sets and then its queries, from one sweep."""
    projection = source.projection
    examples = np.unique(np.concatenate([trial.rows for trial in indexes]))
    gatherers = [
        Gatherer(
            projection,
            [indexes[trial] for trial in group],
            examples.searchsorted([trial.rows for trial in group]),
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
