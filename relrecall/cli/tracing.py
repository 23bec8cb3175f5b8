"""The commands of causal tracing."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import relrecall as rr
from relrecall.cli.command import TRACING_MODEL, Analysis, DataAnalysis, Results
from relrecall.errors import RelrecallError
from relrecall.options import REQUIRED, option
from relrecall.options.general import MemoryOptions, MentionOptions, PathOptions, RunningOptions
from relrecall.options.recall import AnswerOptions, ContextOptions
from relrecall.options.tracing import (
    ConsistencyOptions,
    NoiseOptions,
    PairOptions,
    RepairOptions,
    RestoringOptions,
    SecondPromptOptions,
    TraceOptions,
)

NOISING = (NoiseOptions, RestoringOptions, MentionOptions, MemoryOptions)


@dataclass(frozen=True)
class SubjectOptions:
    """The question"""

    subject: str | None = option(
        None,
        "Required. The words to corrupt, as they stand in the prompt. With --corrupted-prompt it may be left out.",
    )


@dataclass(kw_only=True)
class Trace(Analysis, name="trace"):
    """Causal trace of a prompt. Several prompts or kinds are compared."""

    takes = (
        SubjectOptions,
        AnswerOptions,
        TraceOptions,
        SecondPromptOptions,
        *NOISING,
        PathOptions,
        RunningOptions,
    )
    default_model = TRACING_MODEL

    prompt: Sequence[str] = option(REQUIRED, "The text up to the answer.", heading="The question")
    swap_from: str | None = option(
        None,
        "Corrupt with subjects of the same relation, drawn from these facts.",
        metavar="DATA",
        heading="Corrupting the subject",
    )
    encoding: str | None = option(None, "That file's encoding.", heading="Corrupting the subject")

    def run(self) -> Results:
        options = self.given(*self.takes)
        if self.swap_from:
            if "swap" in options:
                raise RelrecallError("Give --swap or --swap-from, not both.")
            options["swap"] = rr.load_facts(self.swap_from, encoding=self.encoding)
        model, traces = self.load_model(), []
        options.setdefault("kinds", ["resid"])
        for prompt in self.prompt:
            traces += rr.trace(model, prompt, **options)
            options.setdefault("target", traces[0].target_ids)  # compared maps must trace one target
        return {"Causal trace": traces[0] if len(traces) == 1 else rr.compare(traces)}


@dataclass(kw_only=True)
class Noising(DataAnalysis):
    takes: ClassVar[tuple[type, ...]] = NOISING
    default_model = TRACING_MODEL

    def study_options(self, *groups: type) -> dict[str, Any]:
        return self.given(*NOISING, *groups) | self.running_options()


@dataclass(kw_only=True)
class Consistency(Noising, name="consistency"):
    """Whether paraphrases get the same answer, and by the same route."""

    takes = (ContextOptions, ConsistencyOptions, PairOptions)
    prints = "overview"

    judgements: str | None = option(
        None,
        "A table of which pair is more alike, to score the metrics on.",
        metavar="FILE",
        heading="Comparing maps",
    )

    def run(self) -> Results:
        facts = self.load_facts()
        study = rr.consistency(self.load_model(), facts, **self.study_options(*self.takes))
        results: Results = {"Consistency": study}
        has_both_kinds_of_pair = study.fact_similarity["same_fact"].nunique() == 2
        if self.judgements or has_both_kinds_of_pair:
            results["Metric choice"] = rr.choose_metric(
                study, self.judgements, encoding=self.flags.get("encoding")
            )
        return results


@dataclass(kw_only=True)
class TraceFacts(Noising, name="trace-facts"):
    """Total effects of many facts, and their maps averaged by token role."""

    takes = (ContextOptions, TraceOptions, PathOptions)

    effects_only: bool = option(
        False, "Measure total effects, and trace nothing.", heading="Restoring states"
    )
    with_swap: bool = option(
        False,
        "Also corrupt each fact with other subjects of its relation, and compare the two maps.",
        heading="Corrupting the subject",
    )

    def run(self) -> Results:
        facts = self.load_facts()
        options = self.study_options(*self.takes)
        if self.effects_only:
            options["kinds"] = []
        if self.with_swap:
            if "swap" in options:
                raise RelrecallError("Give --swap or --with-swap, not both.")
            options["swap"] = True
        return {"Known facts": rr.trace_facts(self.load_model(), facts, **options)}


@dataclass(kw_only=True)
class Repair(Noising, name="repair"):
    """Patch states into the paraphrases that fail. --seed also seeds the noise."""

    takes = (ContextOptions, RepairOptions, PairOptions)

    def run(self) -> Results:
        facts, model = self.load_facts(), self.load_model()
        study = rr.consistency(model, facts, **self.study_options(ContextOptions, PairOptions))
        return {"Repair": rr.repair(model, study, client=self.client, **self.given(RepairOptions))}
