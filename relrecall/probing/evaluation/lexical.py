"""Does TokenScore follow the words that happen to mark a relation in the support set?

Values are too large to keep, so the episodes are fitted first, and what their probes read is set aside on
disk. Then the distinct queries are run once, a group at a time, and scored under every episode that drew them.
"""

import functools
import math
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from scipy import stats
from torch import Tensor

from relrecall.models.analysis import analysis
from relrecall.network.runner import Runner
from relrecall.options.general import RunningOptions
from relrecall.options.probing import AllWayOptions, MethodOptions
from relrecall.probing.activations.capture import Factors, capture_each
from relrecall.probing.activations.recall import FeatureSource, Recall, open_feature
from relrecall.probing.evaluation.episodes import Episode, EpisodeSampler, Seeds, SplitBy
from relrecall.probing.evaluation.episodic import EpisodeLog
from relrecall.probing.evaluation.lexical_result import LexicalCues
from relrecall.probing.evaluation.running import MAIN, main_trial, run_episodes
from relrecall.probing.explaining import attribution
from relrecall.probing.fitting.classifier import Classifier
from relrecall.probing.fitting.method import ProbeName
from relrecall.probing.fitting.protocol import Choices, ProtocolName
from relrecall.probing.fitting.ranking import Ties
from relrecall.runs.jobs import Client
from relrecall.runs.progress import progress
from relrecall.runs.resources import announce
from relrecall.runs.shards import read_arrays, write_shard

GROUP_BYTES = 2**30  # of patterns and values


@analysis(AllWayOptions, MethodOptions, RunningOptions)
def lexical_cues(
    recall: Recall,
    *,
    n_way: int | None = AllWayOptions.n_way,
    k_shot: int = AllWayOptions.k_shot,
    n_query: int = AllWayOptions.n_query,
    protocol: ProtocolName = MethodOptions.protocol,
    probe: ProbeName | None = MethodOptions.probe,
    n_features: int | None = MethodOptions.n_features,
    ties: Ties | None = MethodOptions.ties,
    keep_duplicates: bool | None = MethodOptions.keep_duplicates,
    episodes: int = AllWayOptions.episodes,
    seed: Seeds = AllWayOptions.seed,
    split_by: SplitBy | None = AllWayOptions.split_by,
    client: Client | None = RunningOptions.client,
) -> LexicalCues:
    """Compare TokenScore with each episode's TF-IDF profile of the predicted relation.

    Args:
        recall: Labelled examples, as `extract` returns them.
    """
    feature, method = Choices(protocol, None, probe, n_features, ties, keep_duplicates).settled(
        by_relation=True
    )
    sampler = EpisodeSampler(
        recall, n_way, k_shot, n_query, episodes, seed, split_by=split_by, protocol=protocol
    )
    source = open_feature(recall, feature)
    attribution.require_attributable(source.projection, tokens=True)
    log = EpisodeLog(recall, sampler)
    plan = functools.partial(main_trial, method)
    with tempfile.TemporaryDirectory(prefix="relrecall-") as scratch:
        fitted = _FittedEpisodes(recall, source.projection.runner, sampler, Path(scratch))
        for outcome in run_episodes([source], sampler, plan, client, _readouts):
            log.add(outcome.episode, outcome.logits[MAIN])
            fitted.add(outcome.episode, outcome.logits[MAIN], *outcome.attributions)
        cues = fitted.score_queries()
    fields = log.fields(feature, method)
    fields["queries"][["rho", "mass"]] = cues.reshape(-1, 2)
    return LexicalCues(**fields)


def lexical_profiles(support: Sequence[Sequence[Sequence[int]]]) -> list[dict[int, float]]:
    """Return, for each class, each token's mean TF-IDF, less the mean of the other classes' means."""
    prompts = [prompt for of_class in support for prompt in of_class]
    vocabulary = np.unique(np.concatenate(prompts))
    tf = np.stack(
        [np.bincount(vocabulary.searchsorted(ids), minlength=len(vocabulary)) / len(ids) for ids in prompts]
    )
    idf = np.log((1 + len(prompts)) / (1 + (tf > 0).sum(0))) + 1
    means = (tf * idf).reshape(len(support), -1, len(vocabulary)).mean(1)
    profiles = means - (means.sum(0) - means) / (len(support) - 1)
    profiles[np.abs(profiles) < 1e-12] = 0  # rounding must not make a neutral token supportive
    return [dict(zip(vocabulary.tolist(), profile.tolist(), strict=True)) for profile in profiles]


def alignment(scores: np.ndarray, profile: np.ndarray) -> tuple[float, float]:
    """Return Spearman's rho, and the share of positive score on tokens whose profile is positive."""
    positive = scores.clip(min=0)
    rho = stats.spearmanr(scores, profile).statistic if np.ptp(scores) and np.ptp(profile) else math.nan
    mass = positive[profile > 0].sum() / positive.sum() if positive.any() else math.nan
    return float(rho), float(mass)


class _QueryPlace(NamedTuple):
    """An example as a query."""

    episode: int
    query: int


class _FittedEpisodes:
    """What scoring needs of each episode, on disk, so that memory does not grow with their number."""

    def __init__(self, recall: Recall, runner: Runner, sampler: EpisodeSampler, folder: Path) -> None:
        self._prompts, self._runner, self._folder = recall.prompts, runner, folder
        self._n_way = sampler.n_way
        n_queries = sampler.n_way * sampler.n_query
        longest = max(len(prompt.token_ids) for prompt in recall.prompts)
        # Each class's direction with its offset; and each query's logits with its tokens' profile.
        self._readouts_shape = (sampler.n_way, runner.n_layers, runner.n_heads, runner.d_head + 1)
        self._queries_shape = (n_queries, sampler.n_way + longest)
        self._stored: list[Any] = []
        self._draws: dict[int, list[_QueryPlace]] = defaultdict(list)
        episode_bytes = 4 * (math.prod(self._readouts_shape) + math.prod(self._queries_shape))
        disk = episode_bytes * sampler.episodes * len(sampler.seeds)
        announce(
            "Lexical cues", memory=GROUP_BYTES + episode_bytes, device=runner.device, disk=disk, folder=folder
        )

    def add(self, episode: Episode, logits: Float[Tensor, "query class"], readouts: Tensor) -> None:
        number = len(self._stored)
        profiles = lexical_profiles(
            [[self._prompts[row].token_ids for row in rows] for rows in episode.support]
        )
        queries = torch.zeros(self._queries_shape)
        for query, row in enumerate(episode.query.flat):
            profile = profiles[int(logits[query].argmax())]
            values = [
                *logits[query].tolist(),
                *(profile.get(token, 0.0) for token in self._prompts[row].token_ids),
            ]
            queries[query, : len(values)] = torch.tensor(values)
            self._draws[row].append(_QueryPlace(number, query))
        self._stored.append(
            [
                write_shard(self._folder / f"{number}.{name}", [name], values[None])
                for name, values in (("readouts", readouts), ("queries", queries))
            ]
        )

    def score_queries(self) -> np.ndarray:
        """Return every query's rho and Mass, as [episode, query, 2]."""
        cues = np.empty((len(self._stored), self._queries_shape[0], 2))
        for group in self._groups():
            by_episode = defaultdict(list)
            for row, factors in group.items():
                for draw in self._draws[row]:
                    by_episode[draw.episode].append((draw.query, factors))
            for episode, drawn in by_episode.items():
                stored_readouts, stored_queries = self._stored[episode]
                readouts = read_arrays(stored_readouts, self._readouts_shape)[0].to(self._runner.device)
                queries = read_arrays(stored_queries, self._queries_shape)[0]
                for query, factors in drawn:
                    cues[episode, query] = self._score(readouts, queries[query], factors)
        return cues

    def _groups(self) -> Iterator[dict[int, Factors]]:
        """Yield patterns and values by row, in groups, so that an episode is not read for each of its queries."""
        rows = sorted(self._draws, key=lambda row: len(self._prompts[row].token_ids))
        captured = capture_each(self._runner, [self._prompts[row] for row in rows], ())
        group: dict[int, Factors] = {}
        size = 0
        for row, factors in progress(zip(rows, captured, strict=True), "Scoring queries", len(rows)):
            group[row] = factors
            size += sum(factor.nbytes for factor in factors.values())
            if size >= GROUP_BYTES or row == rows[-1]:
                yield group
                group.clear()
                size = 0

    def _score(self, readouts: Tensor, query: Tensor, factors: Factors) -> tuple[float, float]:
        logits, profile = query[: self._n_way], query[self._n_way :]
        mixed = torch.tensordot(attribution.contrast_mix(logits[None]).to(readouts), readouts, 1)
        read = attribution.Readout(direction=mixed[..., :-1], offset=mixed[..., -1])
        by_layer = attribution.token_scores(
            read, factors["pattern"][0], factors["v"][0], self._runner.head_factors
        )
        scores = by_layer.sum((0, 1)).cpu().numpy()
        return alignment(scores, profile[: len(scores)].numpy())


def _readouts(
    source: FeatureSource, episode: Episode, classifier: Classifier, logits: Tensor
) -> list[Tensor]:
    """Return what each class reads from each head: its direction, and then its offset."""
    offsets = classifier.head_offsets(source.rows(episode.support))
    return [torch.cat([classifier.directions, offsets[..., None]], dim=-1)]
