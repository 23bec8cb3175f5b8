"""The model's share of a study. Each subject's results are stored as they come, and found again."""

import functools
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from relrecall.models.runner import Runner
from relrecall.models.workers import run_on_model
from relrecall.questions.corruption import Noise, corrupting, swapped, with_clean_run
from relrecall.questions.query import Query
from relrecall.questions.scoring import score_target, token_log_probabilities
from relrecall.runs.cache import cache_folder, content_key
from relrecall.runs.resources import announce, shrinking
from relrecall.runs.resumable import Entry, JsonShelf, cached_map
from relrecall.tracing.engine.paths import MEMORY_BUDGET, next_token_logits, run_traces, sharing_groups
from relrecall.tracing.engine.restoration import Restoration, Runs

CANDIDATE_RANKS = 10  # a candidate must be among this many top predictions
BYTES_PER_PROMPT, BYTES_PER_CELL = 300, 24  # as stored


class Paraphrases(NamedTuple):
    """One fact's prompts, the base one first, and the tokens of its relation's objects."""

    queries: Sequence[Query]
    candidates: Sequence[int]


class Effect(NamedTuple):
    """On one prompt, for one type of target: its own prediction, and the base prompt's one's probability."""

    prediction: int | None
    p_clean: float
    p_corrupted: float


class _Tracing(NamedTuple):
    query: Query
    swaps: Sequence[str]  # none, to corrupt with noise


class Study:
    def __init__(self, runner: Runner, noise: Noise, memory_budget: float, cache: bool, client: Any) -> None:
        self.runner, self.noise = runner, noise
        self._memory_budget, self._client = memory_budget, client
        self._is_cached = cache and runner.is_cacheable

    def effects(self, facts: Sequence[Paraphrases]) -> list[list[dict[str, Effect]]]:
        """For each fact and prompt, by type of target: "top", and "candidate" if the base prompt has one."""
        jobs = [
            (self._entry("effects", [query.identity for query in fact.queries], fact.candidates), fact)
            for fact in facts
        ]
        work = functools.partial(_effects, self.noise)
        stored = self._map(
            work, jobs, "Measuring total effects", lambda fact: BYTES_PER_PROMPT * len(fact.queries)
        )
        return [
            [{kind: Effect(*effect) for kind, effect in prompt.items()} for prompt in fact] for fact in stored
        ]

    def total_effects(self, queries: Sequence[Query]) -> list[list[float]]:
        """The clean and the corrupted probability of each prompt's own target."""
        jobs = [(self._entry("total effect", query.identity), query) for query in queries]
        work = functools.partial(_total_effects, self.noise)
        return self._map(work, jobs, "Measuring total effects", lambda _: BYTES_PER_PROMPT)

    def traces(
        self,
        subjects: Sequence[Sequence[Query]],
        restoration: Restoration,
        swaps: Sequence[Sequence[str]] = (),
    ) -> list[Runs]:
        """Trace each subject's prompts, with noise or with its `swaps`; the log-probabilities come as one list.

        A subject's file is named after its first prompt, and grows as lower thresholds add others.
        """
        jobs = []
        for queries, others in zip(subjects, swaps or [()] * len(subjects), strict=True):
            file = self._entry(
                "log traces", restoration.settings, queries[0].ids, queries[0].subject, others
            ).file
            jobs += [(Entry(file, content_key(query.identity)), _Tracing(query, others)) for query in queries]

        def stored_bytes(job: _Tracing) -> int:
            cells = len(restoration.tokens(job.query)) * self.runner.n_layers
            cells *= self.runner.n_heads if restoration.kind == "head" else 1
            return BYTES_PER_CELL * cells * self.noise.samples

        work = functools.partial(_traces, self.noise, restoration, self._memory_budget)
        stored = self._map(work, jobs, f"Tracing {restoration.kind}", stored_bytes)
        return [Runs(*map(torch.tensor, parts)) for parts in stored]

    def _entry(self, *parts: object) -> Entry:
        model = self.runner.fingerprint if self._is_cached else ""
        return Entry(content_key(model, vars(self.noise), *parts), "value")

    def _map(
        self,
        work: Callable[[Runner, list[Any]], list[Any]],
        jobs: Sequence[tuple[Entry, Any]],
        label: str,
        stored_bytes: Callable[[Any], int],
    ) -> list[Any]:
        """Each job's value. `work` gets, at once, all those that are missing from one file."""
        job_of, folder = dict(jobs), cache_folder("traces")

        def compute(missing: list[Entry]) -> Iterator[Mapping[Entry, Any]]:
            by_file = defaultdict(list)
            for entry in missing:
                by_file[entry.file].append(entry)
            size = sum(stored_bytes(job_of[entry]) for entry in missing)
            announce(
                f"{label} for {len(by_file)} subjects",
                memory=int(min(self._memory_budget, MEMORY_BUDGET)) + 2 * size,
                device=torch.device("cpu"),  # the results gather there; a device's batches shrink to fit
                disk=size if self._is_cached else 0,
                folder=folder,
            )
            grouped = [[job_of[entry] for entry in entries] for entries in by_file.values()]
            outputs = run_on_model(work, self.runner, grouped, label, self._client)
            for entries, values in zip(by_file.values(), outputs, strict=True):
                yield dict(zip(entries, values, strict=True))

        shelf = JsonShelf(folder if self._is_cached else None)
        return cached_map([entry for entry, _ in jobs], shelf, compute)


def warn_of_unused_window(kinds: Sequence[str], window: int | None) -> None:
    if window not in (None, 1) and set(kinds) <= {"resid", "head"} and kinds:
        warnings.warn(
            f"window={window} is ignored: a resid trace restores one layer at a time. "
            "Leave it out, or use mlp or attn.",
            stacklevel=3,
        )


def _effects(noise: Noise, runner: Runner, facts: list[Paraphrases]) -> list[Any]:
    return [_effects_of_fact(noise, runner, *fact) for fact in facts]


def _effects_of_fact(
    noise: Noise, runner: Runner, queries: Sequence[Query], candidates: Sequence[int]
) -> list[dict[str, Effect]]:
    effects: dict[int, dict[str, Effect]] = {}
    targets: dict[str, int] = {}
    for group in sharing_groups(queries):
        together = [queries[place] for place in group]
        logits = next_token_logits(runner, together, noise.draw(runner, together[0]))
        predictions = [
            _predictions(ranked, candidates) for ranked in logits[0].topk(CANDIDATE_RANKS).indices.tolist()
        ]
        if not targets:  # the base prompt comes first, and fixes them
            targets = {kind: token for kind, token in predictions[0].items() if token is not None}
        rows = torch.arange(len(group))[:, None]
        chances = (
            token_log_probabilities(logits, rows, list(targets.values())).exp().cpu()
        )  # [run, prompt, target]
        clean, corrupted = chances[0].tolist(), chances[1:].mean(0).tolist()
        for row, place in enumerate(group):
            effects[place] = {
                kind: Effect(predictions[row][kind], clean[row][column], corrupted[row][column])
                for column, kind in enumerate(targets)
            }
    return [effects[place] for place in range(len(queries))]


def _predictions(ranked: list[int], candidates: Sequence[int]) -> dict[str, int | None]:
    return {"top": ranked[0], "candidate": next((token for token in ranked if token in candidates), None)}


def _total_effects(noise: Noise, runner: Runner, queries: list[Query]) -> list[Any]:
    runner.require("patches", "Tracing")
    return [_total_effect(noise, runner, query) for query in queries]


def _total_effect(noise: Noise, runner: Runner, query: Query) -> list[float]:
    runs = with_clean_run(noise.draw(runner, query))

    def run(rows: Sequence[int]) -> torch.Tensor:
        patches = [corrupting(query.subject_tokens, runs[list(rows)])]
        return score_target(
            runner, query.ids, query.target, patches=patches, copies=len(rows)
        ).log_probability

    chances = torch.cat(list(shrinking(run, range(len(runs))))).exp()
    return [float(chances[0]), float(chances[1:].mean())]


def _traces(
    noise: Noise, restoration: Restoration, budget: float, runner: Runner, jobs: list[_Tracing]
) -> list[Any]:
    queries, swaps = [job.query for job in jobs], jobs[0].swaps
    traced: dict[int, Runs] = {}
    for group in sharing_groups(queries):
        together = [queries[place] for place in group]
        corruption = swapped(runner, together[0], swaps) if swaps else noise.draw(runner, together[0])
        again = None if swaps else noise.draw_again(runner, together[0])
        traced.update(
            zip(
                group, run_traces(runner, together, corruption, restoration, budget, again=again), strict=True
            )
        )
    return [[part.tolist() for part in traced[place]] for place in range(len(queries))]
