"""Precision, recall and F1 for each relation, with where its evidence sits among the heads."""

import functools
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from sklearn.metrics import confusion_matrix, precision_recall_fscore_support
from torch import Tensor

from relrecall.datasets.relation_names import name_of
from relrecall.models.analysis import analysis
from relrecall.options.general import RunningOptions
from relrecall.options.probing import AllWayOptions, ProbeOptions
from relrecall.probing.activations.features import FeatureName
from relrecall.probing.activations.recall import FeatureSource, Recall, open_feature
from relrecall.probing.evaluation.episodes import Episode, EpisodeSampler, Seeds, SplitBy
from relrecall.probing.evaluation.episodic import EpisodeLog
from relrecall.probing.evaluation.relations_result import RelationScores
from relrecall.probing.evaluation.running import MAIN, main_trial, run_episodes
from relrecall.probing.explaining import attribution
from relrecall.probing.fitting.classifier import Classifier
from relrecall.probing.fitting.method import ProbeName
from relrecall.probing.fitting.protocol import Choices, ProtocolName
from relrecall.probing.fitting.ranking import Ties
from relrecall.runs.jobs import Client
from relrecall.runs.transfers import upload


@analysis(AllWayOptions, ProbeOptions, RunningOptions)
def score_relations(
    recall: Recall,
    *,
    n_way: int | None = AllWayOptions.n_way,
    k_shot: int = AllWayOptions.k_shot,
    n_query: int = AllWayOptions.n_query,
    protocol: ProtocolName = ProbeOptions.protocol,
    feature: FeatureName | None = ProbeOptions.feature,
    probe: ProbeName | None = ProbeOptions.probe,
    n_features: int | None = ProbeOptions.n_features,
    ties: Ties | None = ProbeOptions.ties,
    keep_duplicates: bool | None = ProbeOptions.keep_duplicates,
    episodes: int = AllWayOptions.episodes,
    seed: Seeds = AllWayOptions.seed,
    split_by: SplitBy | None = AllWayOptions.split_by,
    client: Client | None = RunningOptions.client,
) -> RelationScores:
    """Run few-shot episodes, and score each relation.

    Args:
        recall: Labelled examples, as `extract` returns them.
    """
    feature, method = Choices(protocol, feature, probe, n_features, ties, keep_duplicates).settled(
        by_relation=True
    )
    sampler = EpisodeSampler(
        recall, n_way, k_shot, n_query, episodes, seed, split_by=split_by, protocol=protocol
    )
    source = open_feature(recall, feature, client)
    log = EpisodeLog(recall, sampler)
    names = list(sampler.relations)
    k95 = []
    totals = torch.zeros(len(names), recall.model.n_layers, recall.model.n_heads)
    attribute = _head_scores if source.projection.source else None  # mlp has no HeadScore
    for outcome in run_episodes([source], sampler, functools.partial(main_trial, method), client, attribute):
        episode = outcome.episode
        log.add(episode, outcome.logits[MAIN])
        n_heads, sums = outcome.attributions or (np.full(episode.query.size, np.nan), torch.nan)
        k95.append(np.asarray(n_heads).copy())  # a tensor kept from each episode fragments the heap
        totals[episode.relations] += sums

    fields = log.fields(feature, method)
    queries = fields["queries"]
    queries["k95"] = np.concatenate(k95)
    relations, confusion = per_relation(queries["relation"].cat.codes, queries["prediction"].cat.codes, names)
    relations.insert(1, "name", [name_of(name, recall.examples.relation_names) for name in names])
    relations["k95"] = queries.groupby("relation", observed=False)["k95"].mean().to_numpy()
    n_correct = torch.tensor(np.diag(confusion))[:, None, None]
    return RelationScores(**fields, relations=relations, confusion=confusion, head_scores=totals / n_correct)


def per_relation(gold: Any, predicted: Any, names: list[str]) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return scores and the confusion matrix. A relation never predicted has precision 0; one never drawn, NaN."""
    labels = list(range(len(names)))
    precision, recall, f1, count = precision_recall_fscore_support(
        gold, predicted, labels=labels, zero_division=0
    )
    table = pd.DataFrame(
        {"relation": names, "precision": precision, "recall": recall, "f1": f1, "queries": count}
    )
    table.loc[count == 0, ["precision", "recall", "f1"]] = np.nan
    counts = confusion_matrix(gold, predicted, labels=labels)
    return table, pd.DataFrame(counts, index=pd.Index(names, name="true relation"), columns=names)


def _head_scores(
    source: FeatureSource, episode: Episode, classifier: Classifier, logits: Float[Tensor, "query class"]
) -> list[Tensor]:
    """Return each query's k95, and each class's HeadScores summed over its rightly answered queries."""
    queries = source.rows(episode.query)
    offsets = classifier.head_offsets(source.rows(episode.support))
    read = attribution.readout(classifier, offsets, queries, attribution.contrast_mix(logits))
    scores = attribution.head_scores(read, queries.whole(source.projection.source))
    is_correct = logits.softmax(1).argmax(1) == upload(episode.gold, logits.device)
    of_correct = torch.where(is_correct[:, None, None], scores, 0)
    return [attribution.heads_for_share(scores), of_correct.unflatten(0, episode.query.shape).sum(1)]
