"""Drawing few-shot episodes, and running a function over them here or on a cluster."""

import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch

from relrecall.datasets.examples import require_labels
from relrecall.errors import RelrecallError, require_count
from relrecall.models.model import Model
from relrecall.probing.classifier import Support
from relrecall.probing.features import Projection
from relrecall.probing.recall import Recall, require_recall
from relrecall.probing.store import Rows, Store
from relrecall.runs.jobs import run_jobs

Output = TypeVar("Output")
Seeds = int | Sequence[int]
EPISODES_PER_JOB = 5


@dataclass(frozen=True)
class Episode:
    """Row numbers by class. A smaller episode with the same seed and number is a corner of this one."""

    seed: int
    number: int
    relations: np.ndarray  # [class], as places in `Sampler.relations`
    support: np.ndarray  # [class, shot]
    query: np.ndarray  # [class, query]
    unseen: np.ndarray  # queries of relations outside the episode, when asked for

    @property
    def labels(self) -> np.ndarray:
        return np.arange(len(self.relations)).repeat(self.support.shape[1])

    @property
    def gold(self) -> np.ndarray:
        return np.arange(len(self.relations)).repeat(self.query.shape[1])

    @property
    def probe_seed(self) -> int:
        return probe_seed(self.seed, self.number)


class Sampler:
    """Episodes over the distinct prompts of a `Recall`. `n_way=None` takes every relation."""

    def __init__(
        self,
        recall: Recall,
        n_way: int | None,
        k_shot: int,
        n_query: int,
        episodes: int,
        seed: Seeds,
        *,
        held_out: bool = False,
    ) -> None:
        self.relations = tuple(sorted(require_labels(require_recall(recall).examples)))
        self.n_way = len(self.relations) if n_way is None else n_way
        self.k_shot, self.n_query, self.episodes, self.held_out = k_shot, n_query, episodes, held_out
        self.seeds = list(dict.fromkeys(np.atleast_1d(seed).tolist()))
        require_count(2, n_way=self.n_way)
        require_count(k_shot=k_shot, n_query=n_query, episodes=episodes, seeds=len(self.seeds))
        for each in self.seeds:
            require_count(0, seed=each)
        if self.n_way + held_out > len(self.relations):
            needed = f"n_way={self.n_way}" + " with held-out relations" * held_out
            raise RelrecallError(
                f"{needed} needs more than the {len(self.relations)} relations here. Lower n_way."
            )

        # Of identical prompts only the first is drawn, so none is in both the support and the queries.
        first = recall._distinct_rows()
        self.duplicates = len(recall) - len(first)
        if self.duplicates:
            warnings.warn(
                f"{self.duplicates} example(s) repeat an earlier prompt and are not drawn.", stacklevel=3
            )
        pools: dict[str, list[int]] = {relation: [] for relation in self.relations}
        for row in first:
            pools[recall.examples[row].relation].append(row)
        if short := [f"{name} ({len(rows)})" for name, rows in pools.items() if len(rows) < k_shot + n_query]:
            raise RelrecallError(
                f"An episode takes {k_shot} + {n_query} distinct examples of a relation, and these have fewer: "
                f"{', '.join(short)}. Add examples, lower k_shot or n_query, or choose others with relations=."
            )
        self._pools = list(pools.values())

    @property
    def settings(self) -> dict[str, Any]:
        sizes = {
            "n_way": self.n_way,
            "k_shot": self.k_shot,
            "n_query": self.n_query,
            "episodes": self.episodes,
        }
        return sizes | {"seed": self.seeds, "duplicates": self.duplicates}

    def __iter__(self) -> Iterator[Episode]:
        return (self._draw(seed, number) for seed in self.seeds for number in range(self.episodes))

    def _draw(self, seed: int, number: int) -> Episode:
        generator = np.random.default_rng([seed, number])
        order = generator.permutation(len(self.relations))[: self.n_way * (1 + self.held_out)]
        drawn = np.stack([generator.permutation(self._pools[r])[: self.n_query + self.k_shot] for r in order])
        query, support = drawn[:, : self.n_query], drawn[: self.n_way, self.n_query :]
        return Episode(
            seed, number, order[: self.n_way], support, query[: self.n_way], query[self.n_way :].ravel()
        )


@dataclass(frozen=True)
class Bench:
    """What an episode's work needs of a `Recall`, on whichever machine runs it."""

    projection: Projection
    store: Store

    def rows(self, numbers: np.ndarray) -> Rows:
        return Rows(
            self.store.subset(numbers.ravel().tolist()), self.projection.factors, self.projection.model.device
        )

    def support(self, numbers: np.ndarray, labels: np.ndarray) -> Support:
        order = labels.argsort(kind="stable")
        return Support(self.projection, self.rows(numbers.ravel()[order]), torch.from_numpy(labels[order]))


def run_episodes(
    recall: Recall, sampler: Sampler, feature: str, work: Callable[[Bench, Episode], Output], client: Any
) -> Iterator[tuple[Episode, Output]]:
    recall._projection(feature)
    episodes = list(sampler)
    jobs = [episodes[start : start + EPISODES_PER_JOB] for start in range(0, len(episodes), EPISODES_PER_JOB)]
    task = functools.partial(_run_batch, work, feature, recall._store)
    batches = run_jobs(
        task, recall.model, jobs, f"Episodes on {feature}, {EPISODES_PER_JOB} at a time", client
    )
    return zip(episodes, (output for batch in batches for output in batch), strict=True)


def probe_seed(seed: int, episode: int) -> int:
    return int(np.random.SeedSequence([int(seed), int(episode)]).generate_state(1)[0])


def _run_batch(
    work: Callable[[Bench, Episode], Output],
    feature: str,
    store: Store,
    model: Model,
    episodes: list[Episode],
) -> list[Output]:
    bench = Bench(Projection(model, feature), store)
    return [work(bench, episode) for episode in episodes]
