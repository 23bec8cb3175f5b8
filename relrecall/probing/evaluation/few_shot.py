"""n-way k-shot accuracy of a linear probe."""

import functools
from collections import defaultdict
from collections.abc import Hashable

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from sklearn.metrics import roc_auc_score
from torch import Tensor

from relrecall.models.analysis import analysis
from relrecall.options.general import RunningOptions
from relrecall.options.probing import ControlOptions, FewWayOptions, ProbeOptions
from relrecall.probing.activations.features import FeatureName
from relrecall.probing.activations.recall import Recall, open_feature
from relrecall.probing.evaluation.controls import shuffled_labels, tfidf_predictions
from relrecall.probing.evaluation.episodes import Episode, EpisodeSampler, Seeds, SplitBy
from relrecall.probing.evaluation.episodic import EpisodeLog
from relrecall.probing.evaluation.few_shot_result import CONTROL_TITLES, MEASURES, SHUFFLED, TFIDF, FewShot
from relrecall.probing.evaluation.running import MAIN, main_trial, run_episodes
from relrecall.probing.evaluation.uncertainty import accuracy_row
from relrecall.probing.fitting.method import Method, ProbeName, Trial
from relrecall.probing.fitting.protocol import Choices, ProtocolName
from relrecall.probing.fitting.ranking import Ties
from relrecall.runs.jobs import Client


@analysis(FewWayOptions, ProbeOptions, ControlOptions, RunningOptions)
def few_shot(
    recall: Recall,
    *,
    n_way: int = FewWayOptions.n_way,
    k_shot: int = FewWayOptions.k_shot,
    n_query: int = FewWayOptions.n_query,
    protocol: ProtocolName = ProbeOptions.protocol,
    feature: FeatureName | None = ProbeOptions.feature,
    probe: ProbeName | None = ProbeOptions.probe,
    n_features: int | None = ProbeOptions.n_features,
    ties: Ties | None = ProbeOptions.ties,
    keep_duplicates: bool | None = ProbeOptions.keep_duplicates,
    episodes: int = FewWayOptions.episodes,
    seed: Seeds = FewWayOptions.seed,
    controls: bool = ControlOptions.controls,
    per_layer: bool = ControlOptions.per_layer,
    held_out: bool = ControlOptions.held_out,
    split_by: SplitBy | None = FewWayOptions.split_by,
    client: Client | None = RunningOptions.client,
) -> FewShot:
    """Measure how well a probe tells relations apart from a few examples of each.

    An episode depends only on the examples, the seed and its number. Of identical prompts, only the first can be
    drawn. If some relation has too few templates or subjects to keep both apart, all are split by template alone, or
    failing that by subject alone, or not at all.

    Args:
        recall: Labelled examples, as `extract` returns them.
    """
    feature, method = Choices(protocol, feature, probe, n_features, ties, keep_duplicates).settled()
    sampler = EpisodeSampler(
        recall,
        n_way,
        k_shot,
        n_query,
        episodes,
        seed,
        held_out=held_out,
        split_by=split_by,
        protocol=protocol,
    )
    n_layers_alone = recall.model.n_layers if per_layer else 0
    plan = functools.partial(_plan, method, controls, n_layers_alone)
    log = EpisodeLog(recall, sampler)
    correct: dict[Hashable, list[np.ndarray]] = defaultdict(list)  # by control or layer, then by episode
    for outcome in run_episodes([open_feature(recall, feature, client)], sampler, plan, client):
        episode = outcome.episode
        seen, unseen = outcome.logits.pop(MAIN).tensor_split([episode.query.size])
        for name, logits in outcome.logits.items():
            correct[name].append(logits[: len(seen)].argmax(1).numpy() == episode.gold)
        measures = {}
        if controls:
            correct[TFIDF].append(tfidf_predictions(recall.examples, episode) == episode.gold)
            measures = {name: correct[name][-1].mean() for name in CONTROL_TITLES}
        if held_out:
            measures["auroc"] = _auroc(seen, unseen)
        log.add(episode, seen, **measures)

    fields = log.fields(feature, method)
    draws = sampler.draws
    means = dict.fromkeys(MEASURES) | fields["episodes"].filter(MEASURES).mean().to_dict()
    layers = [{"layer": layer} | accuracy_row(draws, correct[layer]) for layer in range(n_layers_alone)]
    by_control = [
        {"control": title} | accuracy_row(draws, correct[name])
        for name, title in CONTROL_TITLES.items()
        if controls
    ]
    return FewShot(
        **fields,
        **means,
        layers=pd.DataFrame(layers) if per_layer else None,
        controls=pd.DataFrame(by_control) if controls else None,
    )


def _plan(method: Method, controls: bool, n_layers_alone: int, episode: Episode) -> dict[Hashable, Trial]:
    trials = main_trial(method, episode)
    trial = functools.partial(
        method.trial, episode.support, seed=trials[MAIN].seed, queries=trials[MAIN].queries
    )
    if controls:
        trials[SHUFFLED] = trial(shuffled_labels(episode))
    for layer in range(n_layers_alone):
        trials[layer] = trial(episode.labels, layer=layer)
    return trials


def _auroc(seen: Float[Tensor, "query class"], unseen: Float[Tensor, "other class"]) -> float:
    ascending = torch.cat([seen, unseen]).sort().values
    # The top class's log-odds rank as its probability does, but never saturate.
    log_odds = ascending[:, -1] - ascending[:, :-1].logsumexp(1)
    return float(roc_auc_score(np.arange(len(ascending)) < len(seen), log_odds))
