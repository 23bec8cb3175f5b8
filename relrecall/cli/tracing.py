"""The commands of causal tracing."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import relrecall as rr
from relrecall.cli.command import TRACING_MODEL, Analysis, DataAnalysis, Results
from relrecall.errors import RelrecallError
from relrecall.options import REQUIRED, option
from relrecall.options.general import MemoryOptions, MentionOptions, PathOptions
from relrecall.options.recall import AnswerOptions, ContextOptions
from relrecall.options.tracing import (
    ConsistencyOptions,
    FactTraceOptions,
    MeasuringOptions,
    NoiseOptions,
    PairOptions,
    RepairOptions,
    RestoringOptions,
    TraceOptions,
)

NOISING = (NoiseOptions, RestoringOptions, MentionOptions, MemoryOptions)


@dataclass(kw_only=True)
class Trace(Analysis, name="trace"):
    """Causal trace of a prompt. Several prompts or kinds are compared."""

    takes = (AnswerOptions, TraceOptions, MeasuringOptions, *NOISING, PathOptions)
    several = ("kind",)
    default_model = TRACING_MODEL

    prompt: Sequence[str] = option(REQUIRED, "The text up to the answer.", heading="The question")
    swap_from: str | None = option(
        None,
        "Corrupt with subjects of the same relation, drawn from these facts.",
        metavar="DATA",
        heading="The trace",
    )
    encoding: str | None = option(None, "That file's encoding.", heading="The trace")

    def run(self) -> Results:
        options = self.given(*self.takes)
        if self.swap_from:
            if "swap" in options:
                raise RelrecallError("Give --swap or --swap-from, not both.")
            options["swap"] = rr.load_facts(self.swap_from, encoding=self.encoding)
        model, kinds, traces = self.load_model(), options.pop("kind", [TraceOptions.kind]), []
        for prompt in self.prompt:
            for kind in kinds:
                own = dict(options)
                if kind in ("resid", "head") and len(kinds) > 1:  # the window is for the other kinds
                    own["window"] = None
                traces.append(rr.trace(model, prompt, kind=kind, **own))
                options.setdefault("target", traces[0].target_ids)  # compared maps must trace one target
        return {"Causal trace": traces[0] if len(traces) == 1 else rr.compare(traces)}


@dataclass(kw_only=True)
class Study(DataAnalysis):
    takes: ClassVar[tuple[type, ...]] = NOISING
    default_model = TRACING_MODEL

    def study_options(self, *groups: type) -> dict[str, Any]:
        return self.given(*NOISING, *groups) | self.running_options()


@dataclass(kw_only=True)
class Consistency(Study, name="consistency"):
    """Whether paraphrases get the same answer, and by the same route."""

    takes = (ConsistencyOptions, PairOptions)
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
class TraceFacts(Study, name="trace-facts"):
    """Total effects of many facts, and their maps averaged by token role."""

    takes = (ContextOptions, FactTraceOptions, MeasuringOptions)

    effects_only: bool = option(False, "Measure total effects, and trace nothing.", heading="The traces")

    def run(self) -> Results:
        facts = self.load_facts()
        options = self.study_options(*self.takes)
        if self.effects_only:
            options["kinds"] = []
        return {"Known facts": rr.trace_facts(self.load_model(), facts, **options)}


@dataclass(kw_only=True)
class Repair(Study, name="repair"):
    """Patch states into the paraphrases that fail. --seed also seeds the noise."""

    takes = (RepairOptions, PairOptions)

    def run(self) -> Results:
        facts, model = self.load_facts(), self.load_model()
        study = rr.consistency(model, facts, **self.study_options(PairOptions))
        return {"Repair": rr.repair(model, study, client=self.client, **self.given(RepairOptions))}
