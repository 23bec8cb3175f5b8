"""Many facts, each traced for its own object: total effects, and ROME's maps averaged by token role."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from relrecall.datasets.fact_sources import FactsLike
from relrecall.models.analysis import analysis
from relrecall.models.framing import Chat, Framing, Occurrence
from relrecall.models.load import ModelLike, load_runner
from relrecall.models.question import Question
from relrecall.models.resuming import Run
from relrecall.models.running.tokenizer import Bos
from relrecall.options import NotGiven
from relrecall.options.general import MemoryOptions, MentionOptions, RunningOptions
from relrecall.options.recall import ContextOptions
from relrecall.options.tracing import FactTraceOptions, MeasuringOptions, NoiseOptions
from relrecall.questions.asking import Asked, ask_facts, with_rivals
from relrecall.questions.corruption import Noise, draw_subjects, noise_level, swapped
from relrecall.questions.predictions import with_top_rivals
from relrecall.results.hybrids import existing_heads
from relrecall.results.intervals import fact_clusters
from relrecall.runs.jobs import Client
from relrecall.tracing.gate import require_threshold, warn_of_rounding
from relrecall.tracing.restoring.restoration import KINDS, Case, Kind, Restoration, Sever, Token
from relrecall.tracing.result import Measure, Trace, make_trace
from relrecall.tracing.similarity import similarity
from relrecall.tracing.studies.averages import Averages
from relrecall.tracing.studies.known_result import KnownFacts
from relrecall.tracing.studies.study import Study, warn_of_unused_window
from relrecall.tracing.trace import require_measure


@analysis(
    ContextOptions,
    FactTraceOptions,
    NoiseOptions,
    MeasuringOptions,
    MentionOptions,
    MemoryOptions,
    RunningOptions,
)
def trace_facts(
    model: ModelLike,
    facts: FactsLike,
    *,
    kinds: Sequence[Kind] | None = FactTraceOptions.kinds,
    window: int | None = MeasuringOptions.window,
    threshold: float = NoiseOptions.threshold,
    swap: bool = FactTraceOptions.swap,
    noise_std: float | str | None = NoiseOptions.noise_std,
    samples: int = NoiseOptions.samples,
    seed: int = NoiseOptions.seed,
    memory_budget: float | None = MemoryOptions.memory_budget,
    cache: bool = RunningOptions.cache,
    client: Client | None = RunningOptions.client,
    bos: Bos | NotGiven = MentionOptions.bos,
    chat: Chat | NotGiven = MentionOptions.chat,
    occurrence: Occurrence = MentionOptions.occurrence,
    sever: Sever | None = MeasuringOptions.sever,
    token: Token | None = MeasuringOptions.token,
    measure: Measure = MeasuringOptions.measure,
    rival: str | bool | None = MeasuringOptions.rival,
    context: bool | None = ContextOptions.context,
) -> KnownFacts:
    """Measure each fact on its own prompt, or its relation's base template, and trace those that pass.

    The table of facts keeps probabilities, whatever the `measure`. With `kinds=[]`, only it is made.

    Args:
        model: A `Model`, or anything that `load_model` takes.
        facts: `Facts`, or anything that `load_facts` takes. Those with several objects are left out, and counted.
    """
    runner = load_runner(model)
    framing = Framing.of(runner, bos, chat, occurrence, context)
    require_threshold(threshold)
    measure = "logit_diff" if rival is True and measure == MeasuringOptions.measure else measure
    require_measure(measure, rival or None)
    if kinds is None:
        kinds = ["resid"] if sever else KINDS
    listed_kinds = list(dict.fromkeys(np.atleast_1d(kinds).tolist()))
    restorations = [
        Restoration.of(runner.n_layers, kind, window, subject_only=False, sever=sever, token=token)
        for kind in listed_kinds
    ]
    warn_of_unused_window(listed_kinds, window)
    asked = ask_facts(runner, framing, facts, rival)
    noise = Noise(noise_level(runner, noise_std, asked.facts), samples, seed)
    gated = GatedFacts(Study(Run(runner, cache, client), noise, memory_budget), asked, threshold)
    return gated.traced(restorations, swap=swap, measure=measure, rival=rival or None)


class GatedFacts:
    """Facts whose total effects have been measured. Those that reach the threshold can then be traced."""

    def __init__(self, study: Study, asked: Asked, threshold: float) -> None:
        assert asked.facts is not None
        self._study, self._runner, self._facts = study, study.run.runner, asked.facts
        self._settings = asked.settings | vars(study.noise) | {"threshold": threshold}
        table = asked.facts.to_frame().assign(prompt=[question.text for question in asked.questions])
        table[["p_clean", "p_corrupted"]] = study.total_effects(asked.questions)
        self._table = table.assign(total_effect=table["p_clean"] - table["p_corrupted"])
        passes = self._table["total_effect"] >= threshold
        self._passing = {row: asked.questions[row] for row in table.index[passes].tolist()}
        warn_of_rounding(self._runner, table["p_clean"], table["p_corrupted"], threshold)

    def traced(
        self,
        restorations: Sequence[Restoration],
        *,
        swap: bool = False,
        measure: Measure = "probability",
        rival: str | bool | None = None,
    ) -> KnownFacts:
        """The mean maps of the facts that pass. All the restorations have one `sever` and one `token`."""
        passing = self._passing if restorations else {}
        if measure == "logit_diff" and passing:
            rows, questions = list(passing), list(passing.values())
            if rival is None:
                passing = dict(zip(rows, with_top_rivals(self._runner, questions), strict=True))
            else:
                passing = {
                    rows[place]: own for place, own in with_rivals(self._runner, questions, rival).items()
                }
        cases = {"noise": {row: Case(question) for row, question in passing.items()}}
        if swap:
            cases["swap"] = self._swapped(passing)
        table = self._table.assign(traced=self._table.index.isin(passing))
        averages = Averages()
        for restoration in restorations:
            traces = {name: self._traces(own, restoration, measure) for name, own in cases.items()}
            for corruption, own in traces.items():
                averages.add(corruption, restoration, list(own.values()), fact_clusters(table.loc[list(own)]))
            if swap:
                agreement = {
                    row: similarity(trace, traces["noise"][row]) for row, trace in traces["swap"].items()
                }
                table[f"{restoration.kind}_agreement"] = pd.Series(agreement, dtype=float)
        windows = {restoration.kind: restoration.window for restoration in restorations}
        optional: dict[str, Any] = {"rival": rival}
        if restorations and len(passing) < len(self._passing):
            optional["left_out_for_rival"] = len(self._passing) - len(passing)
        for restoration in restorations:
            is_default = restoration.kind == "head" and restoration.token == -1
            optional |= {"sever": restoration.sever} | ({} if is_default else {"token": restoration.token})
        return KnownFacts(
            settings=self._settings
            | {"swap": swap, "windows": windows, "measure": measure}
            | {name: value for name, value in optional.items() if value is not None},
            facts=table,
            maps=averages.maps,
            heads=None if averages.heads is None else existing_heads(averages.heads, self._settings),
            effects=averages.effects,
        )

    def _swapped(self, questions: Mapping[int, Question]) -> dict[int, Case]:
        """The case of each question for which there is another subject to swap in."""
        runner, noise, cases = self._runner, self._study.noise, {}
        for row, question in questions.items():
            relation = self._facts[row].relation
            if others := draw_subjects(runner, question, self._facts, noise.samples, noise.seed, relation):
                cases[row] = Case(question, swapped(runner, question, others))
        return cases

    def _traces(
        self, cases: Mapping[int, Case], restoration: Restoration, measure: Measure
    ) -> dict[int, Trace]:
        settings = restoration.settings | {"measure": measure}
        by_case = self._study.traces(list(cases.values()), restoration)
        return {
            row: make_trace(self._runner, case.question, restoration, runs, settings, measure)
            for (row, case), runs in zip(cases.items(), by_case, strict=True)
        }
