"""Drawing few-shot episodes."""

import functools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pandas as pd

from relrecall.datasets.examples import Example, require_labels
from relrecall.errors import RelrecallError, require_choice, require_count, warn
from relrecall.plurals import counted
from relrecall.probing.activations.recall import Recall, distinct_rows, fact_numbers, require_recall
from relrecall.probing.evaluation.uncertainty import Draws

Seeds = int | Sequence[int]
SplitBy = Literal["template", "subject"]
SPLIT_ATTEMPTS = 50


@dataclass(frozen=True)
class Episode:
    """Row numbers by class. A smaller episode with the same seed and number is a corner of this one."""

    seed: int
    number: int
    relations: np.ndarray  # [class], as places in `EpisodeSampler.relations`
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
    def rows(self) -> np.ndarray:
        return np.concatenate([self.support.ravel(), self.query.ravel(), self.unseen])

    @property
    def probe_seed(self) -> int:
        return probe_seed(self.seed, self.number)


class EpisodeSampler:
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
        split_by: SplitBy | None = None,
    ) -> None:
        self.relations = tuple(sorted(require_labels(require_recall(recall).examples)))
        self.n_way = len(self.relations) if n_way is None else n_way
        self.k_shot, self.n_query = k_shot, n_query
        self.episodes = episodes
        self.held_out = held_out
        self.seeds = list(dict.fromkeys(np.atleast_1d(seed).tolist()))
        self._require_sizes()
        self._examples = recall.examples
        self.split_by = split_by
        if split_by is not None:
            require_choice("split_by", split_by, ("template", "subject"))
            if not all(getattr(example, split_by) for example in recall.examples):
                raise RelrecallError(
                    "Some examples have no template. Extract facts, or add a template column."
                )

        # Of identical prompts only the first is drawn, so none is in both the support and the queries.
        rows = distinct_rows(recall)
        self.duplicates = len(recall) - len(rows)
        if self.duplicates:
            warn(f"Examples that repeat an earlier prompt are not drawn: {self.duplicates:,} here.")
        pools: dict[str, list[int]] = {relation: [] for relation in self.relations}
        for row in rows:
            pools[recall.examples[row].relation].append(row)
        if short := [f"{name} ({len(pool)})" for name, pool in pools.items() if len(pool) < k_shot + n_query]:
            raise RelrecallError(
                f"An episode takes {k_shot} + {n_query} distinct examples of a relation, and these have fewer: "
                f"{', '.join(short)}. Add examples, lower k_shot or n_query, or choose others with relations=."
            )
        self._pools = list(pools.values())
        self.pool_sizes = {relation: len(pool) for relation, pool in pools.items()}

    @property
    def settings(self) -> dict[str, Any]:
        sizes = {
            "n_way": self.n_way,
            "k_shot": self.k_shot,
            "n_query": self.n_query,
            "episodes": self.episodes,
        }
        return sizes | {"seed": self.seeds, "duplicates": self.duplicates, "split_by": self.split_by}

    @property
    def draws(self) -> Draws:
        parts = zip(*((episode.relations, episode.support, episode.query) for episode in self), strict=True)
        relations, support, query = map(np.stack, parts)
        return Draws(
            relations,
            support,
            query,
            np.array(list(self.pool_sizes.values())),
            sampling_units(self._examples),
        )

    def __iter__(self) -> Iterator[Episode]:
        return iter(self._drawn)

    @functools.cached_property
    def _drawn(self) -> list[Episode]:
        return [self._draw(seed, number) for seed in self.seeds for number in range(self.episodes)]

    def _require_sizes(self) -> None:
        require_count(2, n_way=self.n_way)
        require_count(k_shot=self.k_shot, n_query=self.n_query, episodes=self.episodes, seeds=len(self.seeds))
        for seed in self.seeds:
            require_count(0, seed=seed)
        asked, needed = f"n_way={self.n_way}", self.n_way
        if self.held_out:
            asked, needed = f"{asked} with held-out relations", needed + 1
        if needed > len(self.relations):
            raise RelrecallError(
                f"{asked} needs more than the {len(self.relations)} relations here. Lower n_way."
            )

    def _draw(self, seed: int, number: int) -> Episode:
        generator = np.random.default_rng([seed, number])
        n_drawn = 2 * self.n_way if self.held_out else self.n_way
        relations = generator.permutation(len(self.relations))[:n_drawn]
        is_query: dict[str, bool] = {}  # by template or subject, as relations may share one
        rows = np.stack([self._draw_rows(generator, place, is_query) for place in relations])
        seen, unseen = rows[: self.n_way], rows[self.n_way :]
        return Episode(
            seed=seed,
            number=number,
            relations=relations[: self.n_way],
            support=seen[:, self.n_query :],
            query=seen[:, : self.n_query],
            unseen=unseen[:, : self.n_query].ravel(),
        )

    def _draw_rows(
        self, generator: np.random.Generator, relation: int, is_query: dict[str, bool]
    ) -> np.ndarray:
        """Return one relation's rows: the queries, and then the support set."""
        if self.split_by is None:
            return generator.permutation(self._pools[relation])[: self.n_query + self.k_shot]
        for _ in range(SPLIT_ATTEMPTS):
            rows = generator.permutation(self._pools[relation])
            groups = [getattr(self._examples[row], self.split_by) for row in rows]
            sides = _split(Counter(groups), is_query, self.n_query)
            in_queries = np.array([sides[group] for group in groups])
            queries, support = rows[in_queries], rows[~in_queries]
            if len(queries) >= self.n_query and len(support) >= self.k_shot:
                is_query |= sides
                return np.concatenate([queries[: self.n_query], support[: self.k_shot]])
        raise RelrecallError(
            f"The {len(rows)} examples of {self.relations[relation]!r}, with "
            f"{counted(len(set(groups)), str(self.split_by))}, "
            f"do not split into {self.n_query} queries and {self.k_shot} support examples with no {self.split_by} "
            "in common. Add some, lower n_query or k_shot, or leave that relation out."
        )


def _split(sizes: Mapping[str, int], settled: Mapping[str, bool], n_query: int) -> dict[str, bool]:
    """Return whether each group goes to the queries. They are filled first, and then the smaller side."""
    sides = {group: settled[group] for group in sizes if group in settled}
    totals = {side: sum(sizes[group] for group in sides if sides[group] == side) for side in (True, False)}
    for group, size in sizes.items():
        if group not in sides:
            sides[group] = totals[True] < max(n_query, totals[False])
            totals[sides[group]] += size
    return sides


def sampling_units(examples: Sequence[Example]) -> np.ndarray:
    """Return each example's fact, as a number. In a relation of one fact, each sentence stands for itself."""
    facts = pd.Series(fact_numbers(examples))
    is_alone = facts.groupby(np.array([example.relation for example in examples])).transform("nunique") == 1
    return np.where(is_alone, len(facts) + np.arange(len(facts)), facts)


def probe_seed(seed: int, episode: int) -> int:
    return int(np.random.SeedSequence([int(seed), int(episode)]).generate_state(1)[0])
