"""From questions to their traces: one by one for typed prompts, and averaged for facts."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd

from relrecall.datasets.fact_sources import as_facts
from relrecall.datasets.facts import Fact, Facts
from relrecall.errors import RelrecallError, require_choice, warn
from relrecall.network.runner import Runner
from relrecall.plurals import counted
from relrecall.questions.asking import Asked, Rivals, for_each, with_rivals
from relrecall.questions.corruption import (
    Noise,
    draw_subjects,
    fitting,
    noise_level,
    swapped,
    where_they_differ,
)
from relrecall.questions.predictions import with_top_rivals
from relrecall.questions.question import Question
from relrecall.questions.resuming import Run
from relrecall.questions.targets import require_answer_next
from relrecall.results.hybrids import existing_heads
from relrecall.results.intervals import fact_clusters
from relrecall.tracing.gate import require_threshold, warn_of_rounding
from relrecall.tracing.restoring.restoration import Case, Restoration
from relrecall.tracing.result import MEASURE_WORDS, Measure, Trace, make_trace
from relrecall.tracing.similarity import similarity
from relrecall.tracing.studies.averages import Averages
from relrecall.tracing.studies.known_result import KnownFacts
from relrecall.tracing.studies.study import Study

Swap = bool | str | Sequence[str] | Facts | None
Cases = dict[int, Case]  # by the question's place


def traces_of(
    run: Run,
    asked: Asked,
    restorations: Mapping[str, Restoration],
    *,
    samples: int,
    seed: int,
    threshold: float,
) -> dict[str, Trace | KnownFacts]:
    """By name: the `Trace` of one typed prompt, or the mean maps of facts or of several prompts."""
    is_one_prompt = asked.facts is None and len(asked.questions) == 1
    noise = Noise(noise_level(run.runner, None), samples, seed, shared_noise=is_one_prompt)
    tracer = Tracer(Study(run, noise), asked, threshold)
    if is_one_prompt and restorations:
        return dict(zip(restorations, tracer.each(list(restorations.values())), strict=True))
    return {name: tracer.averaged([restoration]) for name, restoration in restorations.items()}


@dataclass(frozen=True)
class Tracer:
    """Some questions, with how they are corrupted and measured. The options are those of `trace`."""

    study: Study
    asked: Asked
    threshold: float
    measure: Measure = "probability"
    rival: Rivals = None
    swap: Swap = None

    def __post_init__(self) -> None:
        require_threshold(self.threshold)
        require_choice("measure", self.measure, MEASURE_WORDS)
        if self._has_rival and self.measure != "logit_diff":
            raise RelrecallError("A rival is for measure='logit_diff'. Pass that, or leave rival out.")

    def each(self, restorations: Sequence[Restoration], seconds: Sequence[Question] = ()) -> list[Trace]:
        """Every question's trace for each restoration. With `seconds`, those are the corrupted runs."""
        cases = dict(enumerate(map(Case, self.asked.questions)))
        cases |= {
            row: _against(self._runner, cases[row].question, second) for row, second in enumerate(seconds)
        }
        records = {row: {"corrupted_prompt": second.text, "samples": 1} for row, second in enumerate(seconds)}
        cases = self._with_rivals(cases, may_leave_out=False)
        swaps, swap_records = self._swapped(cases, may_leave_out=False)
        self._runner.warn_of_idle_edits(
            [
                case.paths(draw)[0]
                for case in (swaps or cases).values()
                for draw in (None, *range(len(case.others)))
            ]
        )
        traces = self._traces(cases, restorations, records)
        if swaps:
            with_swaps = zip(self._traces(swaps, restorations, swap_records), traces, strict=True)
            traces = [replace(own, noise_agreement=similarity(own, noisy)) for own, noisy in with_swaps]
        first_kind = traces[:: len(restorations)]
        p_clean, p_corrupted = zip(*((trace.p_clean, trace.p_corrupted) for trace in first_kind), strict=True)
        warn_of_rounding(self._runner, p_clean, p_corrupted, self.threshold)
        return traces

    def averaged(self, restorations: Sequence[Restoration]) -> KnownFacts:
        """The mean maps of the questions that pass the gate. All the restorations have one `sever`."""
        table, questions = self._total_effects, self.asked.questions
        passing = table.index[table["total_effect"] >= self.threshold].tolist() if restorations else []
        cases = self._with_rivals({row: Case(questions[row]) for row in passing}, may_leave_out=True)
        swaps, _ = self._swapped(cases, may_leave_out=True)
        table, averages = table.assign(traced=table.index.isin(cases)), Averages()
        for restoration in restorations:
            _require_a_role(restoration, cases)
            noisy, with_swaps = (
                dict(zip(own, self._traces(own, [restoration], {}), strict=True)) for own in (cases, swaps)
            )
            for corruption, own in (("noise", noisy), ("swap", with_swaps)):
                averages.add(corruption, restoration, list(own.values()), fact_clusters(table.loc[list(own)]))
            if self._has_swap:
                agreement = {row: similarity(trace, noisy[row]) for row, trace in with_swaps.items()}
                table[f"{restoration.kind}_agreement"] = pd.Series(agreement, dtype=float)
        settings = self._settings | {"swap": self._has_swap}
        settings["windows"] = {restoration.kind: restoration.window for restoration in restorations}
        for restoration in restorations:
            is_default = restoration.kind == "head" and restoration.token == -1
            shared = ("sever", "subject_only", *(() if is_default else ("token",)))
            settings |= {name: value for name, value in restoration.settings.items() if name in shared}
        if self._has_rival:
            settings["rival"] = self.rival
        if n_left_out := len(passing) - len(cases):
            settings["left_out_for_rival"] = n_left_out
        return KnownFacts(
            settings=settings,
            facts=table,
            maps=averages.maps,
            heads=None if averages.heads is None else existing_heads(averages.heads, settings),
            effects=averages.effects,
            threshold=self.threshold,
            measure=self.measure,
            sever=restorations[0].sever if restorations else None,
        )

    @property
    def _runner(self) -> Runner:
        return self.study.run.runner

    @property
    def _has_rival(self) -> bool:
        return self.rival is not None and self.rival is not False

    @property
    def _has_swap(self) -> bool:
        return self.swap is not None and self.swap is not False

    @property
    def _settings(self) -> dict[str, Any]:
        own = {"threshold": self.threshold, "measure": self.measure}
        return self.asked.settings | vars(self.study.noise) | own

    @functools.cached_property
    def _total_effects(self) -> pd.DataFrame:
        """A row for each question, with only those of its fact's fields that were used."""
        table = pd.DataFrame(list(map(self._row, self.asked.questions))).dropna(axis=1, how="all")
        table[["p_clean", "p_corrupted"]] = self.study.total_effects(self.asked.questions)
        warn_of_rounding(self._runner, table["p_clean"], table["p_corrupted"], self.threshold)
        return table.assign(total_effect=table["p_clean"] - table["p_corrupted"])

    def _row(self, question: Question) -> dict[str, str | None]:
        fact = question.fact
        return {
            "subject": fact.subject if fact else question.subject,
            "object": fact.object if fact else self._runner.tokenizer.decode(question.target).strip(),
            "relation": fact.relation if fact else "",
            "prompt": question.text,
            "context": fact.context if fact and question.context else None,
            "rival": fact.rival if fact and self.rival is True else None,
        }

    def _with_rivals(self, cases: Cases, *, may_leave_out: bool) -> Cases:
        if self.measure != "logit_diff" or not cases:
            return cases
        runner, rows, questions = self._runner, list(cases), [case.question for case in cases.values()]
        if not self._has_rival:
            seconds = [case.others[0] for case in cases.values() if case.others]
            rivalled = dict(enumerate(with_top_rivals(runner, questions, seconds)))
        elif may_leave_out:
            rivalled = with_rivals(runner, questions, self.rival)
        else:
            rivals = enumerate(for_each(questions, "rival", self.rival))
            rivalled = {place: with_rivals(runner, [questions[place]], [own])[0] for place, own in rivals}
        return {rows[place]: cases[rows[place]]._replace(question=own) for place, own in rivalled.items()}

    def _swapped(self, cases: Cases, *, may_leave_out: bool) -> tuple[Cases, dict[int, dict[str, Any]]]:
        """The cases that have other subjects to swap in, and what their traces record of those."""
        if not self._has_swap:
            return {}, {}
        runner, source = self._runner, _subjects_in(self.asked.facts if self.swap is True else self.swap)
        swaps, records = {}, {}
        for row, (question, *_) in cases.items():
            if isinstance(source, Facts):
                relation = question.fact.relation if question.fact else None
                others = draw_subjects(runner, question, source, self.study.noise, relation)
            else:
                others = list(fitting(runner, question, source)) if may_leave_out else source
            if others:
                swaps[row] = Case(question, swapped(runner, question, others))
                records[row] = {"swap": others, "samples": len(others)}
            elif not may_leave_out:
                length = counted(len(question.subject_tokens), "token")
                raise RelrecallError(f"There is no other subject of {length} to swap in. Add one.")
        if cases and not swaps:
            warn("No traced fact has another subject of as many tokens to swap in, so there is no swap map.")
        return swaps, records

    def _traces(
        self, cases: Cases, restorations: Sequence[Restoration], records: Mapping[int, dict[str, Any]]
    ) -> list[Trace]:
        """Case by case, a trace for each restoration."""
        runner, traces = self._runner, []
        by_case = self.study.restored(list(cases.values()), restorations)
        for (row, (question, *_)), own in zip(cases.items(), by_case, strict=True):
            settings = self._settings | records.get(row, {})
            if question.rival:
                settings["rival"] = runner.tokenizer.decode(question.rival)
            traces += [
                make_trace(runner, question, restoration, runs, settings, self.measure, self.threshold)
                for restoration, runs in zip(restorations, own, strict=True)
            ]
        return traces


def _against(runner: Runner, question: Question, second: Question) -> Case:
    """The case whose corrupted run is a second prompt."""
    if not question.awaits_reply:  # it may be read within the model's reply, which the second prompt lacks
        require_answer_next(second)
    # To an edit, a subject that was given stays the subject, whatever else differs.
    spans = question.path().spans if question.mentions else None
    return Case(where_they_differ(runner, question, second), (second.ids,), spans)


def _subjects_in(swap: Any) -> Facts | list[str]:
    if isinstance(swap, Facts):
        return swap
    given = [swap] if isinstance(swap, str) or not hasattr(swap, "__iter__") else list(swap)
    if given and isinstance(given[0], Fact | dict):
        return as_facts(given)
    if not all(isinstance(name, str) for name in given):
        raise RelrecallError(
            f"swap takes other subjects' names, or facts to draw them from; not {swap!r:.60}."
        )
    return given


def _require_a_role(restoration: Restoration, cases: Cases) -> None:
    questions = [case.question for case in cases.values()]
    if questions and all(restoration.tokens(each)[-1] < each.subject_tokens[0] for each in questions):
        raise RelrecallError(
            "That token stands before the subject, where corruption changes nothing. Choose a later one with token=."
        )
