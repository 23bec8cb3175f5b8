"""The model's share of a study. Each subject's results are stored as they come, and found again."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from relrecall.models.model import Model
from relrecall.runs.cache import cache_folder, content_key, read_json, write_json
from relrecall.runs.jobs import run_jobs
from relrecall.runs.resources import announce
from relrecall.tracing.corruption import swapped
from relrecall.tracing.engine import Noise, next_token_probabilities, run_traces, sharing_groups
from relrecall.tracing.plain import Probabilities, Restoration
from relrecall.tracing.query import Query

TOP = 10
Stored = dict[str, Any]


@dataclass
class Study:
    model: Model
    noise: Noise
    memory_budget: float
    cache: bool
    client: Any

    def effects(self, subjects: Sequence[tuple[list[Query], list[int]]]) -> list[list[Stored]]:
        """For each subject's prompts (the base first) and candidate tokens: predictions and total effects."""
        paths = [
            self._path("effects", [_identity(q) for q in queries], tokens) for queries, tokens in subjects
        ]
        stored = [self._read(path) for path in paths]
        todo = [place for place, known in enumerate(stored) if not known]
        disk = 300 * sum(len(subjects[place][0]) for place in todo)
        work = functools.partial(_effects, self.noise)
        self._complete(work, {p: subjects[p] for p in todo}, paths, stored, "Measuring total effects", disk)
        return [known["prompts"] for known in stored]

    def total_effects(self, queries: Sequence[Query]) -> list[tuple[float, float]]:
        """The clean and corrupted probability of each prompt's own target."""
        paths = [self._path("total effect", _identity(query)) for query in queries]
        stored = [self._read(path) for path in paths]
        jobs = {place: query for place, query in enumerate(queries) if not stored[place]}
        work = functools.partial(_total_effect, self.noise)
        self._complete(work, jobs, paths, stored, "Measuring total effects", 100 * len(jobs))
        return [(known["clean"], known["corrupted"]) for known in stored]

    def traces(
        self,
        subjects: Sequence[Sequence[Query]],
        restoration: Restoration,
        swaps: Sequence[Sequence[str]] = (),
    ) -> list[list[Probabilities]]:
        """Trace each subject's prompts, with noise or with its `swaps`. Only what is not stored is run.

        A subject's file is named after its first prompt, and grows as lower thresholds add others.
        """
        swaps = swaps or [()] * len(subjects)
        paths = [
            self._path("traces", vars(restoration), queries[0].ids, queries[0].subject, others)
            for queries, others in zip(subjects, swaps, strict=True)
        ]
        stored = [self._read(path) for path in paths]
        jobs = {
            place: (missing, swaps[place])
            for place, queries in enumerate(subjects)
            if (missing := [query for query in queries if _key(query) not in stored[place]])
        }
        cells = sum(len(q.rows(restoration.subject_only)) for own, _ in jobs.values() for q in own)
        disk = 24 * cells * self.noise.samples * self.model.n_layers
        work = functools.partial(_traces, self.noise, restoration, self.memory_budget)
        self._complete(work, jobs, paths, stored, f"Tracing {restoration.kind}", disk)
        return [
            [Probabilities(*map(torch.tensor, known[_key(query)])) for query in queries]
            for queries, known in zip(subjects, stored, strict=True)
        ]

    def _complete(
        self,
        work: Callable[..., Stored],
        jobs: dict[int, Any],
        paths: list[Path],
        stored: list[Stored],
        label: str,
        disk: int,
    ) -> None:
        if not jobs:
            return
        memory = int(min(self.memory_budget, 2e9)) + 2 * disk
        announce(
            f"{label} for {len(jobs)} subjects",
            memory=memory,
            device=self.model.device,
            disk=disk * self.cache,
            folder=paths[0].parent,
        )
        for place, found in zip(
            jobs, run_jobs(work, self.model, list(jobs.values()), label, self.client), strict=True
        ):
            stored[place] |= found
            if self.cache:
                write_json(paths[place], stored[place])

    @functools.cached_property
    def _fingerprint(self) -> str:
        return self.model._fingerprint()

    def _path(self, *parts: object) -> Path:
        return cache_folder("traces") / f"{content_key(self._fingerprint, vars(self.noise), *parts)}.json"

    def _read(self, path: Path) -> Stored:
        return (read_json(path) if self.cache else None) or {}


def _identity(query: Query) -> tuple[Any, ...]:
    return query.ids, query.subject, query.target


def _key(query: Query) -> str:
    return content_key(_identity(query))


def _effects(noise: Noise, model: Model, job: tuple[list[Query], list[int]]) -> Stored:
    queries, candidates = job
    found: dict[int, Stored] = {}
    for group in sharing_groups(queries):  # the base prompt comes first, and fixes the targets
        own = [queries[place] for place in group]
        chances = next_token_probabilities(model, own, noise.draw(model, own[0]))
        clean, corrupted = chances[0], chances[1:].mean(0)
        for row, place in enumerate(group):
            ranked = clean[row].topk(TOP).indices.tolist()
            found[place] = {"top": ranked[0], "candidate": next((t for t in ranked if t in candidates), None)}
            targets = {kind: found[0][kind] for kind in ("top", "candidate") if found[0][kind] is not None}
            found[place]["p"] = {
                k: [float(clean[row, t]), float(corrupted[row, t])] for k, t in targets.items()
            }
    return {"prompts": [found[place] for place in range(len(queries))]}


def _total_effect(noise: Noise, model: Model, query: Query) -> Stored:
    target = query.target
    # Each of the target's tokens is the next token of a longer prompt, and the tree runs them as one.
    steps = [replace(query, ids=query.ids + target[:done], target=()) for done in range(len(target))]
    chances = next_token_probabilities(model, steps, noise.draw(model, query))
    joint = chances[:, range(len(target)), target].prod(1)
    return {"clean": float(joint[0]), "corrupted": float(joint[1:].mean())}


def _traces(
    noise: Noise,
    restoration: Restoration,
    budget: float,
    model: Model,
    job: tuple[list[Query], Sequence[str]],
) -> Stored:
    queries, others = job
    stored = {}
    for group in sharing_groups(queries):
        own = [queries[place] for place in group]
        corruption = swapped(model, own[0], others) if others else noise.draw(model, own[0])
        for query, found in zip(own, run_traces(model, own, corruption, restoration, budget), strict=True):
            stored[_key(query)] = [part.tolist() for part in found]
    return stored
