"""The commands that follow a fact through the model."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import relrecall as rr
from relrecall.cli.command import TRACING_MODEL, DataAnalysis, Results, load_probe
from relrecall.errors import RelrecallError
from relrecall.options import option
from relrecall.options.general import MentionOptions
from relrecall.options.recall import (
    AnswerOptions,
    CircuitOptions,
    ContextOptions,
    DependenceOptions,
    DirectOptions,
    HeadOptions,
    KnockoutOptions,
    LensMapOptions,
    LensOptions,
    RivalOptions,
    WindowOptions,
)
from relrecall.options.tracing import SamplingOptions


@dataclass(kw_only=True)
class Following(DataAnalysis):
    takes: ClassVar[tuple[type, ...]] = (AnswerOptions, MentionOptions)
    default_model = TRACING_MODEL

    prompt: str | None = option(None, "One prompt, instead of the facts of --data.", heading="The question")

    def follow(self, analysis: Callable[..., Any], **options: Any) -> Any:
        if self.prompt is not None and self.data:
            raise RelrecallError("Give --prompt or --data, not both.")
        asked = self.load_facts() if self.prompt is None else self.prompt
        options = self.given(*Following.takes, *self.takes) | self.running_options() | options
        return analysis(self.load_model(), asked, **options)


@dataclass(kw_only=True)
class Knockout(Following, name="knockout"):
    """Block the last token's attention to the subject, the relation or itself."""

    takes = (RivalOptions, KnockoutOptions)

    def run(self) -> Results:
        own_groups = {"groups": dict(self.flags["groups"])} if "groups" in self.flags else {}
        return {"Knockout": self.follow(rr.knockout, **own_groups)}


@dataclass(kw_only=True)
class Lens(Following, name="lens"):
    """The logit lens, with extraction events."""

    takes = (RivalOptions, LensOptions)

    def run(self) -> Results:
        return {"Logit lens": self.follow(rr.logit_lens)}

    def printed_table(self, result: "rr.LogitLens") -> object:
        return result.cells.drop(columns="fact") if len(result.facts) == 1 else result.layers


@dataclass(kw_only=True)
class LensMap(Following, name="lens-map"):
    """The logit lens at every token, for several targets."""

    takes = (LensMapOptions,)
    prints = "peaks"

    def run(self) -> Results:
        if "target" in self.flags:
            self.flags["targets"] = [self.flags.pop("target"), *self.flags.get("targets", ())]
        return {"Lens map": self.follow(rr.lens_map)}


@dataclass(kw_only=True)
class DirectEffects(Following, name="direct-effects"):
    """Split the answer's logit by head, source token and MLP."""

    takes = (RivalOptions, DirectOptions)

    def run(self) -> Results:
        return {"Direct effects": self.follow(rr.direct_effects)}

    def printed_table(self, result: "rr.DirectEffects") -> object:
        return result.top_heads().dropna(axis=1, how="all")


@dataclass(kw_only=True)
class Dissect(Following, name="dissect"):
    """Every way of following a fact, as one story."""

    takes = (ContextOptions, WindowOptions, SamplingOptions, DependenceOptions)

    def run(self) -> Results:
        return {"Dissection": self.follow(rr.dissect)}


@dataclass(kw_only=True)
class Circuit(DataAnalysis, name="circuit"):
    """Find each relation's heads, and test them on unseen facts."""

    takes = (CircuitOptions, ContextOptions, MentionOptions)
    default_model = TRACING_MODEL

    load: str | None = option(
        None,
        "Test the heads that this saved probe reads most, on its model.",
        metavar="FILE",
        heading="The circuit",
    )

    def run(self) -> Results:
        options = self.given(*self.takes) | self.running_options()
        if not self.load:
            return {"Circuit": rr.circuit(self.load_model(), self.load_facts(), **options)}
        if "heads" in options:
            raise RelrecallError("Give --heads or --load, not both.")
        probe = load_probe(self.load)
        return {"Circuit": rr.circuit(self.model_of(probe), self.load_facts(), heads=probe, **options)}

    def printed_table(self, result: "rr.Circuit") -> object:
        return result.curves.filter(regex="^(relation|heads|(alone|without)(_random|_search|_low|_high)?)$")


@dataclass(kw_only=True)
class Head(Following, name="head"):
    """Where one head attends, and what it writes."""

    takes = (HeadOptions, ContextOptions)

    def run(self) -> Results:
        return {"Head": self.follow(rr.head)}

    def printed_table(self, result: "rr.Head") -> object:
        return result.facts[["prompt", "token", "rank", "effect", "top_tokens"]]
