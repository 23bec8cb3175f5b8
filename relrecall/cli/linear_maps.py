"""The commands of linear relational embeddings."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import relrecall as rr
from relrecall.cli.command import TRACING_MODEL, DataAnalysis, Results
from relrecall.errors import RelrecallError
from relrecall.options import REQUIRED, option
from relrecall.options.general import FramingOptions, MemoryOptions
from relrecall.options.recall import MapOptions, MapTrialOptions

FITTING = (MapOptions, FramingOptions, MemoryOptions)


@dataclass(kw_only=True)
class OneMap(DataAnalysis):
    takes: ClassVar[tuple[type, ...]] = FITTING
    default_model = TRACING_MODEL

    load: str | None = option(
        None,
        "Use this saved map, instead of fitting one on all of --data.",
        metavar="FILE",
        heading="The map",
    )
    layer: int | None = option(None, "The block whose output at the subject is mapped.", heading="The map")

    def the_map(self) -> "rr.LRE":
        if self.load:
            if self.layer is not None or self.data or self.given(*FITTING):
                raise RelrecallError(
                    "A saved map has its own facts, layer, beta and prompts. Leave those flags out."
                )
            lre = rr.load(self.load)
            if not isinstance(lre, rr.LRE):
                raise RelrecallError(
                    f"{self.load} holds a {type(lre).__name__}. Save a map with `relrecall fit-lre`."
                )
            return lre.with_model(self.model_of(lre))
        if self.layer is None:
            raise RelrecallError("Give --layer. `relrecall evaluate-lre` shows which is best.")
        facts = self.load_facts()
        return rr.fit_lre(self.load_model(), facts, layer=self.layer, **self.given(*FITTING))


@dataclass(kw_only=True)
class FitLRE(OneMap, name="fit-lre"):
    """Fit one relation's linear map, and predict objects. --out saves it."""

    subjects: Sequence[str] = option((), "Print the map's objects for these.", metavar="SUBJECT")

    def run(self) -> Results:
        return {"Linear relational embedding": self.the_map()}

    def printed_table(self, result: "rr.LRE") -> object:
        return result.predict(self.subjects, top=3) if self.subjects else None


@dataclass(kw_only=True)
class AttributeLens(OneMap, name="attribute-lens"):
    """Read a relation's linear map at every layer and token of a text."""

    text: str = option(REQUIRED, "The text.")
    target: str | None = option(None, "An object whose probability is also shown.")

    def run(self) -> Results:
        return {"Attribute lens": self.the_map().lens(self.text, target=self.target)}


@dataclass(kw_only=True)
class EvaluateLRE(DataAnalysis, name="evaluate-lre"):
    """Faithfulness and causality of each relation's linear map."""

    takes = (MapTrialOptions, FramingOptions, MemoryOptions)
    prints = "relations"
    default_model = TRACING_MODEL

    def run(self) -> Results:
        facts, options = self.load_facts(), self.given(*self.takes) | self.running_options()
        return {"Linear relations": rr.evaluate_lre(self.load_model(), facts, **options)}
