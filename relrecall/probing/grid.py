"""Few-shot accuracy over a grid of settings, on shared episodes."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from relrecall.errors import RelrecallError, require_count
from relrecall.probing.classifier import Method, ProbeName
from relrecall.probing.episodes import Bench, Episode, Sampler, Seeds, run_episodes
from relrecall.probing.features import FeatureName
from relrecall.probing.recall import Recall
from relrecall.probing.selection import Ties
from relrecall.runs.results import Result

AXES = ["feature", "n_way", "k_shot", "probe", "n_features", "ties"]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Grid(Result):
    """`cells` has one row per setting; `episodes` has each one's accuracy, for paired comparisons."""

    cells: pd.DataFrame
    episodes: pd.DataFrame

    def summary(self) -> dict[str, Any]:
        return {"cells": self.cells}

    def __repr__(self) -> str:
        return f"Grid({self.settings['model']})\n{self.cells.to_string(index=False, max_rows=40, float_format='%.3f')}"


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
    """
    given = zip(AXES, (feature, n_way, k_shot, probe, n_features, ties), strict=True)
    axes: dict[str, list[Any]] = {name: list(dict.fromkeys(np.atleast_1d(v).tolist())) for name, v in given}
    if empty := [name for name, values in axes.items() if not values]:
        raise RelrecallError(f"{empty[0]} is empty. List at least one value.")
    sizes = list(itertools.product(axes["n_way"], axes["k_shot"]))
    for ways, shots in sizes:
        require_count(2, n_way=ways)
        require_count(k_shot=shots)
    # The largest count first, so that its ranking serves the others.
    methods = list(
        itertools.starmap(Method, itertools.product(axes["probe"], axes["n_features"], axes["ties"]))
    )
    methods.sort(key=lambda method: -method.n_features)
    sampler = Sampler(recall, max(axes["n_way"]), max(axes["k_shot"]), n_query, episodes, seed)
    for name in axes["feature"]:
        recall._projection(name)  # refuse before hours are spent on the others
    work = functools.partial(_episode, sizes, methods)
    table = pd.DataFrame(
        [
            (name, *cell, episode.seed, episode.number, accuracy)
            for name in axes["feature"]
            for episode, cells in run_episodes(recall, sampler, name, work, client)
            for cell, accuracy in cells.items()
        ],
        columns=[*AXES, "seed", "episode", "accuracy"],
    )
    cells = table.groupby(AXES, sort=False)["accuracy"].agg(accuracy="mean", standard_error="sem")
    cells["seed_std"] = table.groupby([*AXES, "seed"])["accuracy"].mean().groupby(AXES).std()
    return Grid(
        settings=recall._settings | sampler.settings | axes, cells=cells.reset_index(), episodes=table
    )


def _episode(
    sizes: list[tuple[int, int]], methods: list[Method], bench: Bench, episode: Episode
) -> dict[tuple[Any, ...], float]:
    whole = bench.support(episode.support, episode.labels)
    queries = {n_way: bench.rows(episode.query[:n_way]) for n_way in {n_way for n_way, _ in sizes}}
    cells = {}
    for n_way, k_shot in sizes:
        support = whole.subset(
            np.arange(episode.support.size).reshape(episode.support.shape)[:n_way, :k_shot].ravel().tolist()
        )
        for method in methods:
            predicted = support.fit(method, episode.probe_seed).logits(queries[n_way]).argmax(1).cpu().numpy()
            cells[n_way, k_shot, *vars(method).values()] = float(
                np.mean(predicted == episode.gold[: len(predicted)])
            )
    return cells
