"""Few-shot accuracy over a grid of settings, on shared episodes."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from relrecall.errors import RelrecallError, require_count
from relrecall.models.analysis import analysis
from relrecall.options.general import RunningOptions
from relrecall.options.probing import FewWayOptions, ProbeOptions
from relrecall.probing.activations.features import FeatureName
from relrecall.probing.activations.recall import Recall, open_features, settings_of
from relrecall.probing.evaluation.episodes import Episode, EpisodeSampler, Seeds, SplitBy
from relrecall.probing.evaluation.grid_result import AXES, Combination, Grid
from relrecall.probing.evaluation.running import run_episodes
from relrecall.probing.evaluation.uncertainty import Draws, accuracy_row
from relrecall.probing.fitting.method import Method, ProbeName, Trial
from relrecall.probing.fitting.protocol import Choices, ProtocolName
from relrecall.probing.fitting.ranking import Ties
from relrecall.probing.fitting.selection import SupportSet
from relrecall.results.intervals import OF_A_GAIN
from relrecall.runs.jobs import Client


@analysis(FewWayOptions, ProbeOptions, RunningOptions)
def few_shot_grid(
    recall: Recall,
    *,
    n_way: int | Sequence[int] = FewWayOptions.n_way,
    k_shot: int | Sequence[int] = FewWayOptions.k_shot,
    n_query: int = FewWayOptions.n_query,
    protocol: ProtocolName = ProbeOptions.protocol,
    feature: FeatureName | Sequence[FeatureName] | None = ProbeOptions.feature,
    probe: ProbeName | Sequence[ProbeName] | None = ProbeOptions.probe,
    n_features: int | Sequence[int] | None = ProbeOptions.n_features,
    ties: Ties | Sequence[Ties] | None = ProbeOptions.ties,
    keep_duplicates: bool | None = ProbeOptions.keep_duplicates,
    episodes: int = FewWayOptions.episodes,
    seed: Seeds = FewWayOptions.seed,
    split_by: SplitBy | None = FewWayOptions.split_by,
    client: Client | None = RunningOptions.client,
) -> Grid:
    """`few_shot` for every combination of the listed values, with the same result in each combination.

    `n_way`, `k_shot`, `feature`, `probe`, `n_features` and `ties` each take one value or a list. One that
    is left out has the same value in all cells: "focus" or "att_h", if any cell would have that by default.

    An episode's features are computed once for all sizes, and ranked once for all probes and counts. On a GPU,
    the activations are read once for all features.

    Args:
        recall: Labelled examples, as `extract` returns them.
    """
    axes = _axes(feature=feature, n_way=n_way, k_shot=k_shot, probe=probe, n_features=n_features, ties=ties)
    settled = [
        Choices(protocol, name, kind, count, rule, keep_duplicates).settled()
        for name, kind, count, rule in itertools.product(
            axes["feature"], axes["probe"], axes["n_features"], axes["ties"]
        )
    ]
    usual_feature, usual = max(settled, key=lambda pair: pair[1].n_ranked)
    for name, value in {"feature": usual_feature, **vars(usual)}.items():
        if axes.get(name) == [None]:
            axes[name] = [value]
    sizes = list(itertools.product(axes["n_way"], axes["k_shot"]))
    for ways, shots in sizes:
        require_count(2, n_way=ways)
        require_count(k_shot=shots)
    methods = [
        Method(name, count, rule, usual.keep_duplicates)
        for name, count, rule in itertools.product(axes["probe"], axes["n_features"], axes["ties"])
    ]
    methods.sort(key=lambda method: -method.n_features)  # the order of the table's rows
    sampler = EpisodeSampler(
        recall,
        max(axes["n_way"]),
        max(axes["k_shot"]),
        n_query,
        episodes,
        seed,
        split_by=split_by,
        protocol=protocol,
    )
    sources = open_features(recall, axes["feature"], client)  # refuse before hours are spent

    correct: dict[Combination, list[np.ndarray]] = defaultdict(list)  # by episode
    plan = functools.partial(_plan, sizes, methods)
    for outcome in run_episodes(sources, sampler, plan, client):
        gold = outcome.episode.gold
        for (ways, shots, method), logits in outcome.logits.items():
            combination = Combination(
                outcome.feature, ways, shots, method.probe, method.n_features, method.ties
            )
            correct[combination].append(logits.argmax(1).numpy() == gold[: len(logits)])

    numbers = list(itertools.product(sampler.seeds, range(episodes)))
    rows = [
        (*combination, *number, correct[combination][place].mean())
        for name in axes["feature"]
        for place, number in enumerate(numbers)
        for combination in correct
        if combination.feature == name
    ]
    table = pd.DataFrame(rows, columns=[*AXES, "seed", "episode", "accuracy"])
    draws = sampler.draws
    cells = pd.DataFrame(
        combination._asdict() | accuracy_row(draws.corner(combination.n_way, combination.k_shot), answers)
        for combination, answers in correct.items()
    )
    seed_std = table.groupby([*AXES, "seed"])["accuracy"].mean().groupby(AXES).std().rename("seed_std")
    return Grid(
        settings=settings_of(recall) | sampler.settings | axes | {"keep_duplicates": usual.keep_duplicates},
        cells=cells.join(seed_std, on=AXES)[[*AXES, "accuracy", "standard_error", "seed_std", "low", "high"]],
        episodes=table,
        differences=_differences(draws, correct),
    )


def _differences(draws: Draws, correct: Mapping[Combination, list[np.ndarray]]) -> pd.DataFrame:
    rows = []
    for first, second in itertools.combinations(correct, 2):
        differing = [axis for axis in AXES if getattr(first, axis) != getattr(second, axis)]
        if len(differing) == 1 and (axis := differing[0]) not in ("n_way", "k_shot"):
            gains = np.subtract(correct[second], correct[first], dtype=float)
            interval = draws.corner(first.n_way, first.k_shot).mean_interval(gains, OF_A_GAIN)
            rows.append((*second, axis, str(getattr(first, axis)), gains.mean(), *interval))
    return pd.DataFrame(rows, columns=[*AXES, "varied", "against", "difference", "low", "high"])


def _axes(**given: Any) -> dict[str, list[Any]]:
    axes = {name: list(dict.fromkeys(np.atleast_1d(values).tolist())) for name, values in given.items()}
    for name, values in axes.items():
        if not values:
            raise RelrecallError(f"{name} is empty. List at least one value.")
    return axes


def _plan(sizes: list[tuple[int, int]], methods: list[Method], episode: Episode) -> dict[Hashable, Trial]:
    """Return each combination's trial, on a corner of the episode. The longest ranking serves every probe and count."""
    n_ranked, seed = max(method.n_ranked for method in methods), episode.probe_seed
    trials: dict[Hashable, Trial] = {}
    for n_way, k_shot in sizes:
        labels = np.arange(n_way).repeat(k_shot)
        queries = tuple(episode.query[:n_way].ravel().tolist())
        for method in methods:
            support = SupportSet.of(episode.support[:n_way, :k_shot], labels, n_ranked, method.ties)
            trials[n_way, k_shot, method] = Trial(support, method, seed, queries)
    return trials
