"""Few-shot accuracy over a grid of settings, on shared episodes."""

import functools
import itertools
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from relrecall.errors import RelrecallError, require_count
from relrecall.probing.activations.features import FeatureName
from relrecall.probing.activations.recall import FeatureSource, Recall, open_feature, settings_of
from relrecall.probing.evaluation.episodes import Episode, Sampler, Seeds
from relrecall.probing.evaluation.running import run_episodes
from relrecall.probing.fitting.ranking import Ties
from relrecall.probing.fitting.selection import Request
from relrecall.probing.fitting.support import Method, ProbeName, Support
from relrecall.results.result import Page, Result
from relrecall.views.blocks import Bars, Table

AXES = ["feature", "n_way", "k_shot", "probe", "n_features", "ties"]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Grid(Result):
    """What `few_shot_grid` returns.

    Attributes:
        cells: One row per setting: its `accuracy`, that one's `standard_error` over episodes, and `seed_std`.
        episodes: Each setting's accuracy in each episode, for paired comparisons.
    """

    cells: pd.DataFrame
    episodes: pd.DataFrame

    def summary(self) -> dict[str, Any]:
        return {"cells": self.cells}

    def page(self) -> Page:
        along, *others = [axis for axis in AXES if self.cells[axis].nunique() > 1] or ["feature"]
        titles = [", ".join(f"{axis} {cell[axis]}" for axis in others) for _, cell in self.cells.iterrows()]
        groups = dict(iter(self.cells.groupby(pd.Series(titles, self.cells.index), sort=False)))
        yield Bars(
            list(self.cells[along].unique()),
            {title: cells["accuracy"] for title, cells in groups.items()},
            errors={title: cells["standard_error"] for title, cells in groups.items()},
            title="Few-shot accuracy",
            x_title=along,
            y_title="accuracy ± standard error",
        )
        yield Table(self.cells.dropna(axis=1, how="all"), rows=64)

    def __repr__(self) -> str:
        cells = self.cells.dropna(axis=1, how="all").to_string(index=False, max_rows=40, float_format="%.3f")
        return f"Grid({self.settings['model']})\n{cells}"


def few_shot_grid(
    recall: Recall,
    *,
    n_way: int | Sequence[int] = 5,
    k_shot: int | Sequence[int] = 5,
    n_query: int = 15,
    feature: FeatureName | Sequence[FeatureName] = "att_h",
    probe: ProbeName | Sequence[ProbeName] = "adam",
    n_features: int | Sequence[int] = 3000,
    ties: Ties | Sequence[Ties] = "effect",
    episodes: int = 100,
    seed: Seeds = 42,
    client: Any = None,
) -> Grid:
    """`few_shot` for every combination of the listed values, with the same result in each cell.

    An episode's features are computed once for all sizes, and ranked once for all probes and counts.

    Args:
        recall: Labelled examples, as `extract` returns them.
        n_way: The relations in an episode: one number or a list. So may `k_shot` be, and all from `feature` to `ties`.
        k_shot: The support examples of each relation.
        n_query: The test examples of each relation: one number.
        feature: What the probe reads; see `Recall.features`.
        probe: "adam", "ridge" or "focus".
        n_features: How many features each relation selects.
        ties: How equal average precisions are ordered: by "effect" size, or by "index".
        episodes: How many to run for each seed.
        seed: One seed or several.
        client: A Dask client to spread the episodes over.
    """
    axes = _axes(feature=feature, n_way=n_way, k_shot=k_shot, probe=probe, n_features=n_features, ties=ties)
    sizes = list(itertools.product(axes["n_way"], axes["k_shot"]))
    for ways, shots in sizes:
        require_count(2, n_way=ways)
        require_count(k_shot=shots)
    methods = [
        Method(*choice) for choice in itertools.product(axes["probe"], axes["n_features"], axes["ties"])
    ]
    methods.sort(key=lambda method: -method.n_features)  # the order of the table's rows
    sampler = Sampler(recall, max(axes["n_way"]), max(axes["k_shot"]), n_query, episodes, seed)
    sources = {name: open_feature(recall, name) for name in axes["feature"]}  # refuse before hours are spent

    plan, work = functools.partial(_plan, sizes, methods), functools.partial(_run_episode, sizes, methods)
    rows = [
        (name, *cell, episode.seed, episode.number, accuracy)
        for name, source in sources.items()
        for episode, accuracies in run_episodes(source, sampler, plan, work, client)
        for cell, accuracy in accuracies.items()
    ]
    table = pd.DataFrame(rows, columns=[*AXES, "seed", "episode", "accuracy"])
    cells = table.groupby(AXES, sort=False)["accuracy"].agg(accuracy="mean", standard_error="sem")
    cells["seed_std"] = table.groupby([*AXES, "seed"])["accuracy"].mean().groupby(AXES).std()
    return Grid(
        settings=settings_of(recall) | sampler.settings | axes, cells=cells.reset_index(), episodes=table
    )


def _axes(**given: Any) -> dict[str, list[Any]]:
    axes = {name: list(dict.fromkeys(np.atleast_1d(values).tolist())) for name, values in given.items()}
    for name, values in axes.items():
        if not values:
            raise RelrecallError(f"{name} is empty. List at least one value.")
    return axes


def _plan(sizes: list[tuple[int, int]], methods: list[Method], episode: Episode) -> dict[Hashable, Request]:
    """The largest count's ranking serves the others."""
    count = max(method.n_features for method in methods)
    return {
        (n_way, k_shot, method.ties): Request.of(
            episode.support[:n_way, :k_shot], np.arange(n_way).repeat(k_shot), count, method.ties
        )
        for n_way, k_shot in sizes
        for method in methods
    }


def _run_episode(
    sizes: list[tuple[int, int]],
    methods: list[Method],
    source: FeatureSource,
    episode: Episode,
    supports: Mapping[Any, Support],
) -> dict[tuple[Any, ...], float]:
    queries = {n_way: source.rows(episode.query[:n_way]) for n_way in {n_way for n_way, _ in sizes}}
    accuracies = {}
    for n_way, k_shot in sizes:
        for method in methods:
            support = supports[n_way, k_shot, method.ties]
            predicted = support.fit(method, episode.probe_seed).logits(queries[n_way]).argmax(1).cpu().numpy()
            cell = (n_way, k_shot, method.probe, method.n_features, method.ties)
            accuracies[cell] = float(np.mean(predicted == episode.gold[: len(predicted)]))
    return accuracies
