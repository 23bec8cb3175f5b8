"""Drawing few-shot episodes."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, get_args

import numpy as np
import pandas as pd

from relrecall.datasets.examples import Example, require_labels
from relrecall.errors import RelrecallError, require_choice, require_count, warn
from relrecall.plurals import counted
from relrecall.probing.activations.holding_out import fact_numbers
from relrecall.probing.activations.recall import Recall, distinct_rows, require_recall
from relrecall.probing.evaluation.uncertainty import Draws

Seeds = int | Sequence[int]
SplitBy = Literal["auto", "both", "template", "subject"]
SPLITS = {"both": ("template", "subject"), "template": ("template",), "subject": ("subject",), None: ()}
Sides = dict[str, bool]  # whether each template, or each subject, is the queries'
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


class _Unsplittable(Exception):
    """A relation has too few templates or subjects for the queries to share none with the support set."""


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
        protocol: str = "default",
    ) -> None:
        self.relations = tuple(sorted(require_labels(require_recall(recall).examples)))
        self.n_way = len(self.relations) if n_way is None else n_way
        self.k_shot, self.n_query = k_shot, n_query
        self.episodes = episodes
        self.held_out = held_out
        self.seeds = list(dict.fromkeys(np.atleast_1d(seed).tolist()))
        self._require_sizes()
        self._examples = recall.examples
        self.protocol = protocol
        splits = self._splits_to_try(split_by)

        # Of identical prompts only the first is drawn, so none is in both the support and the queries.
        rows = distinct_rows(recall)
        self.duplicates = len(recall) - len(rows)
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
        self.split_by, self._drawn = self._draw_all(splits)

    @property
    def settings(self) -> dict[str, Any]:
        sizes = {
            "n_way": self.n_way,
            "k_shot": self.k_shot,
            "n_query": self.n_query,
            "episodes": self.episodes,
        }
        drawing = {"seed": self.seeds, "duplicates": self.duplicates, "split_by": self.split_by}
        return sizes | drawing | {"protocol": self.protocol}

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

    def _splits_to_try(self, split_by: SplitBy | None) -> list[str | None]:
        """From the strictest on."""
        if split_by is None:
            return [None]
        require_choice("split_by", split_by, get_args(SplitBy))
        has_template = [bool(example.template) for example in self._examples]
        if split_by == "auto":
            return list(SPLITS) if any(has_template) and self.protocol != "paper" else [None]
        if split_by != "subject" and not all(has_template):
            raise RelrecallError("Some examples have no template. Extract facts, or add a template column.")
        return [split_by]

    def _draw_all(self, splits: list[str | None]) -> tuple[str | None, list[Episode]]:
        """Return the first of these splits that every episode allows, and its episodes."""
        obstacles = []
        for split in splits:
            try:
                drawn = [
                    self._draw(seed, n, SPLITS[split]) for seed in self.seeds for n in range(self.episodes)
                ]
            except _Unsplittable as obstacle:
                obstacles.append(obstacle)
                continue
            if obstacles:
                shared = " and ".join(f"{name}s" for name in SPLITS["both"] if name not in SPLITS[split])
                warn(
                    f"The queries share {shared} with the support set, which flatters the accuracy. {obstacles[0]} "
                    f"If that is meant, pass split_by={split!r}."
                )
            return split, drawn
        raise RelrecallError(str(obstacles[0]))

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

    def _draw(self, seed: int, number: int, apart: tuple[str, ...]) -> Episode:
        generator = np.random.default_rng([seed, number])
        n_drawn = 2 * self.n_way if self.held_out else self.n_way
        relations = generator.permutation(len(self.relations))[:n_drawn]
        settled: dict[str, Sides] = {
            name: {} for name in apart
        }  # as relations may share a template or a subject
        rows = np.stack([self._draw_rows(generator, place, settled) for place in relations])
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
        self, generator: np.random.Generator, relation: int, settled: dict[str, Sides]
    ) -> np.ndarray:
        """Return one relation's rows: the queries, and then the support set."""
        if not settled:
            return generator.permutation(self._pools[relation])[: self.n_query + self.k_shot]
        for _ in range(SPLIT_ATTEMPTS):
            queries = support = generator.permutation(self._pools[relation]).tolist()
            sides = {}
            for name, known in settled.items():
                groups = self._groups(name, queries)
                own = sides[name] = known | _split(Counter(groups), known, self.n_query)
                queries = [row for row, group in zip(queries, groups, strict=True) if own[group]]
                # A subject that has none of the queries' templates is left to the support set.
                groups = self._groups(name, support)
                support = [
                    row
                    for row, group in zip(support, groups, strict=True)
                    if not own.setdefault(group, False)
                ]
            if len(queries) >= self.n_query and len(support) >= self.k_shot:
                settled |= sides
                return np.array(queries[: self.n_query] + support[: self.k_shot])
        pool = self._pools[relation]
        counts = " and ".join(counted(len(set(self._groups(name, pool))), name) for name in settled)
        raise _Unsplittable(
            f"The {len(pool)} examples of {self.relations[relation]!r}, with {counts}, do not split into "
            f"{self.n_query} queries and {self.k_shot} support examples with no {' or '.join(settled)} in common. "
            "Add some, lower n_query or k_shot, or leave that relation out."
        )

    def _groups(self, name: str, rows: Sequence[int]) -> list[str]:
        """Return each row's template or subject. A sentence without a template is its own."""
        examples = self._examples.items
        return [getattr(examples[row], name) or examples[row].text for row in rows]


def _split(sizes: Mapping[str, int], settled: Sides, n_query: int) -> Sides:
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
