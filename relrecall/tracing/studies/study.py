"""The model's share of a study: total effects and traces of many questions, kept as they come."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

from relrecall.network.runner import Runner
from relrecall.network.running.passes import Path
from relrecall.questions.corruption import Noise, noised
from relrecall.questions.engine.batches import LAST, Batch, run_paths
from relrecall.questions.engine.scoring import padded, score_paths
from relrecall.questions.question import Question
from relrecall.questions.resuming import Run, Task
from relrecall.runs.transfers import upload
from relrecall.tracing.restoring.dispatch import trace_cases
from relrecall.tracing.restoring.restoration import Case, Restoration, Runs

CANDIDATE_RANKS = 10  # a candidate must be among this many top predictions
NO_TOKEN = -1


class Paraphrases(NamedTuple):
    """One fact's questions, the base one first, and the tokens of its relation's objects."""

    questions: Sequence[Question]
    candidates: Sequence[int]

    @property
    def cache_key(self) -> object:
        return [Case(question).cache_key for question in self.questions], self.candidates


class Effects(NamedTuple):
    """A fact's total effects. The two types of target are the top prediction and the top candidate.

    Attributes:
        predictions: Each prompt's own token of each type, or NO_TOKEN.
        p_clean: The probability that each prompt gives to the base prompt's token.
        p_corrupted: The same, as a mean under noise.
    """

    predictions: Int[Tensor, "prompt type"]
    p_clean: Float[Tensor, "prompt type"]
    p_corrupted: Float[Tensor, "prompt type"]


class TotalEffect(NamedTuple):
    p_clean: Float[Tensor, ""]
    p_corrupted: Float[Tensor, ""]


@dataclass(frozen=True)
class Study:
    run: Run
    noise: Noise
    memory_budget: float | None = None
    fast: bool = True

    def effects(self, facts: Sequence[Paraphrases]) -> list[Effects]:
        return self.run.map(_EFFECTS, facts, noise=self.noise)

    def total_effects(self, questions: Sequence[Question]) -> list[list[float]]:
        """The clean and the corrupted probability of each question's own target."""
        effects = self.run.map(_TOTAL_EFFECTS, list(map(Case, questions)), noise=self.noise)
        return [list(map(float, effect)) for effect in effects]

    def traces(self, cases: Sequence[Case], restoration: Restoration) -> list[Runs]:
        return [runs for (runs,) in self.restored(cases, [restoration])]

    def restored(self, cases: Sequence[Case], restorations: Sequence[Restoration]) -> list[list[Runs]]:
        """Each case's runs for each restoration. These share their clean and corrupted runs, and are kept together."""
        runner = self.run.runner

        def n_rows(case: Case) -> list[int]:
            return [len(restoration.rows(case.question, runner.n_heads)) for restoration in restorations]

        joined = self.run.map(
            replace(_TRACES, label=f"Tracing {', '.join(dict.fromkeys(each.kind for each in restorations))}"),
            cases,
            unkeyed={"memory_budget": self.memory_budget},
            value_bytes=lambda case: 4 * case.n_samples(self.noise) * sum(n_rows(case)) * runner.n_layers,
            noise=self.noise,
            restorations=tuple(restorations),
            fast=self.fast,  # in the key, or the plain path could not check the fast one
        )
        return [runs.split(n_rows(case)) for case, runs in zip(cases, joined, strict=True)]


def _total_effects(runner: Runner, cases: Sequence[Case], noise: Noise) -> list[TotalEffect]:
    runner.require("patches", "Tracing")
    paths = [path for case in cases for path in _clean_and_noised(case.question, noise)]
    chances = score_paths(runner, paths, noise.patches).exp().view(len(cases), -1)
    return list(map(TotalEffect, chances[:, 0], chances[:, 1:].mean(1)))


def _effects(runner: Runner, facts: Sequence[Paraphrases], noise: Noise) -> list[Effects]:
    runner.require("patches", "Tracing")
    candidates = upload(padded([[*fact.candidates, NO_TOKEN] for fact in facts], NO_TOKEN), runner.device)

    def predicted(batch: Batch, of_facts: Tensor) -> tuple[Tensor, Int[Tensor, "path type"]]:
        """The logits after each path, and its top prediction and top candidate."""
        logits = batch.run(noise.patches(batch), logits_at=batch.tokens([-1] for _ in batch.paths)).logits
        ranked = logits.topk(CANDIDATE_RANKS).indices
        is_candidate = (ranked[..., None] == candidates[of_facts][:, None]).any(-1)
        best = ranked.gather(1, is_candidate.float().argmax(1, keepdim=True))[:, 0]
        return logits, torch.stack([ranked[:, 0], torch.where(is_candidate.any(1), best, NO_TOKEN)], dim=1)

    def of_base_prompts(batch: Batch) -> Tensor:
        return predicted(batch, upload(batch.own(range(len(facts))), runner.device))[1]

    targets = torch.cat(
        list(run_paths(runner, [fact.questions[0].path() for fact in facts], of_base_prompts, read_from=LAST))
    )

    # Run by run, so that paraphrases under one draw of noise share their subject's tokens.
    by_fact = [
        [
            path
            for of_run in zip(*(_clean_and_noised(each, noise) for each in fact.questions), strict=True)
            for path in of_run
        ]
        for fact in facts
    ]
    numbers = [number for number, paths in enumerate(by_fact) for _ in paths]

    def of_all_runs(batch: Batch) -> tuple[Tensor, Tensor]:
        of_facts = upload(batch.own(numbers), runner.device)
        logits, predictions = predicted(batch, of_facts)
        return predictions, logits.log_softmax(-1).gather(1, targets[of_facts].clamp_min(0)).exp()

    all_paths = [path for paths in by_fact for path in paths]
    parts = zip(*run_paths(runner, all_paths, of_all_runs, read_from=LAST), strict=True)
    predictions, chances = (torch.cat(part).split(list(map(len, by_fact))) for part in parts)
    effects = []
    for own_predictions, own_chances in zip(predictions, chances, strict=True):
        by_run = own_chances.unflatten(0, (1 + noise.samples, -1))
        effects.append(Effects(own_predictions[: by_run.shape[1]], by_run[0], by_run[1:].mean(0)))
    return effects


def _traces(
    runner: Runner,
    cases: Sequence[Case],
    noise: Noise,
    restorations: Sequence[Restoration],
    memory_budget: float | None,
    fast: bool,
) -> list[Runs]:
    return list(map(Runs.joined, trace_cases(runner, cases, noise, restorations, memory_budget, fast=fast)))


def _clean_and_noised(question: Question, noise: Noise) -> list[Path]:
    return [question.path(), *(noised(question, draw) for draw in range(noise.samples))]


def _noised_tokens(question: Question, noise: Noise) -> int:
    return (1 + noise.samples) * (len(question.ids + question.target[:-1]) - question.subject_tokens[0])


_TOTAL_EFFECTS = Task(
    "total effect",
    2,
    "Measuring total effects",
    _total_effects,
    TotalEffect,
    lambda case, noise: _noised_tokens(case.question, noise),
    "traces",
)
_EFFECTS = Task(
    "paraphrases' effects",
    2,
    "Measuring total effects",
    _effects,
    Effects,
    lambda fact, noise: sum(_noised_tokens(question, noise) for question in fact.questions),
    "traces",
)
_TRACES = Task(
    "trace",
    2,
    "Tracing",
    _traces,
    Runs,
    lambda case, noise, **_: _noised_tokens(case.question, noise),
    "traces",
    sharing=lambda case: case.question.subject,
)
