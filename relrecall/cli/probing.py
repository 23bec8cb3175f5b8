"""The commands that measure probes over episodes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import relrecall as rr
from relrecall.cli.command import DataAnalysis, Results
from relrecall.errors import RelrecallError, warn
from relrecall.options import option
from relrecall.options.general import BosOptions, ChoosingOptions, ExampleOptions
from relrecall.options.probing import (
    AllWayOptions,
    ControlOptions,
    FewWayOptions,
    MethodOptions,
    ProbeOptions,
    WikidataOptions,
    WordingOptions,
)


@dataclass(kw_only=True)
class ExamplesAnalysis(DataAnalysis):
    takes: ClassVar[tuple[type, ...]] = (WordingOptions, BosOptions, ExampleOptions)

    facts: bool = option(
        False, "Read --data as facts, and make a sentence of each fact and template.", heading="Reading facts"
    )

    @property
    def feature(self) -> Any:
        return self.flags.get("feature", "z")  # which is all that the other default, att_h, is made from

    def load_examples(self, source: str | None, **wording: Any) -> "rr.Examples":
        if self.facts or "templates" in self.flags or source in ("pararel", "relations"):
            return rr.load_examples(self.load_facts(source))
        wording = self.wording() | wording
        # Only those sentences show the subject before the object.
        is_plain = (
            wording.get("layout") == "plain" and wording.get("position", "before-object") == "before-object"
        )
        choices = self.given(ChoosingOptions, ExampleOptions)
        if is_plain:
            choices.setdefault("order", "subject-first")
        return rr.load_examples(source or "sample", **self.reading_options(), **choices)

    def wording(self) -> dict[str, Any]:
        return self.given(WordingOptions, BosOptions)

    def extract(
        self, features: Sequence[Any], model: "rr.Model | None" = None, **wording: Any
    ) -> "rr.Recall":
        examples = self.load_examples(self.data, **wording)
        reads_subjects = any("e1" in feature for feature in features)
        if reads_subjects and any(example.order != "subject-first" for example in examples):
            raise RelrecallError(
                "The e1 features read the subject before the object. Add --order subject-first."
            )
        model = model or self.load_model()
        return rr.extract(
            model, examples, features=features, **self.running_options(), **self.wording() | wording
        )


@dataclass(kw_only=True)
class FewShot(ExamplesAnalysis, name="probe"):
    """Few-shot accuracy of a linear probe."""

    takes = (FewWayOptions, ProbeOptions, ControlOptions)
    prints = "layers"

    def run(self) -> Results:
        return {
            "Few-shot probe": rr.few_shot(
                self.extract([self.feature]), client=self.client, **self.given(*self.takes)
            )
        }


@dataclass(kw_only=True)
class FewShotGrid(ExamplesAnalysis, name="grid"):
    """Few-shot accuracy for every combination of settings."""

    takes = (FewWayOptions, ProbeOptions)
    several = ("feature", "probe", "n-features", "ties", "n-way", "k-shot")

    def run(self) -> Results:
        recall = self.extract(self.flags.get("feature", ["z"]))
        return {"Few-shot grid": rr.few_shot_grid(recall, client=self.client, **self.given(*self.takes))}

    def printed_table(self, result: "rr.Grid") -> object:
        return result.differences if len(result.differences) else None


@dataclass(kw_only=True)
class Relations(ExamplesAnalysis, name="relations"):
    """Precision, recall and F1 per relation, and what predicts them."""

    takes = (AllWayOptions, ProbeOptions, WikidataOptions)
    prints = "relations"

    offline: bool = option(False, "Query no endpoint.", heading="Wikidata")

    def run(self) -> Results:
        options = self.given(AllWayOptions, ProbeOptions)
        scores = rr.score_relations(self.extract([self.feature]), client=self.client, **options)
        try:
            correlates = rr.correlates(
                scores, **self.given(WikidataOptions) | ({"endpoint": None} if self.offline else {})
            )
        except RelrecallError as error:  # the episodes are worth more than two correlates
            warn(f"{error} Going on without it.")
            correlates = rr.correlates(scores, endpoint=None)
        return {"Relations": scores, "Correlates": correlates}


@dataclass(kw_only=True)
class Lexical(ExamplesAnalysis, name="lexical"):
    """How far TokenScore follows lexical cues."""

    takes = (AllWayOptions, MethodOptions)

    def run(self) -> Results:
        return {
            "Lexical cues": rr.lexical_cues(
                self.extract([self.feature]), client=self.client, **self.given(*self.takes)
            )
        }
