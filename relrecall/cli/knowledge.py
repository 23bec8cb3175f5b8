"""The commands that ask which facts a model knows, and why it misses others."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import relrecall as rr
from relrecall.cli.command import TRACING_MODEL, DataAnalysis, Results
from relrecall.options import option
from relrecall.options.general import LoadingOptions, MentionOptions
from relrecall.options.recall import DiagnosisOptions, KnowledgeOptions


@dataclass(kw_only=True)
class Knowledge(DataAnalysis, name="knowledge"):
    """Which facts a model knows, and how consistently."""

    takes = (KnowledgeOptions, MentionOptions)
    prints = "relations"
    default_model = TRACING_MODEL

    against: Sequence[str] = option(
        (), "Also ask these models, and line them up. NAME@REVISION is a checkpoint.", metavar="MODEL"
    )

    def run(self) -> Results:
        facts, options = self.load_facts(), self.given(*self.takes) | self.running_options()
        results = [rr.knowledge(self.load_model(), facts, **options)]
        if not self.against:
            return {"Knowledge": results[0]}
        for other in self.against:
            name, _, revision = other.partition("@")
            loading: dict[str, Any] = self.given(LoadingOptions) | {"revision": revision or None}
            results.append(rr.knowledge(rr.load_model(name, **loading), facts, **options))
        return {"Knowledge of several models": rr.compare(results)}


@dataclass(kw_only=True)
class Diagnose(DataAnalysis, name="diagnose"):
    """Why the model misses the facts that it misses."""

    takes = (DiagnosisOptions, MentionOptions)
    default_model = TRACING_MODEL

    def run(self) -> Results:
        facts, options = self.load_facts(), self.given(*self.takes) | self.running_options()
        return {"Diagnosis": rr.diagnose(self.load_model(), facts, **options)}

    def printed_table(self, result: "rr.Diagnosis") -> object:
        return result.facts[["prompt", "object", "prediction", "cause"]]
