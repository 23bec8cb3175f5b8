"""The commands that look for a relation itself, apart from any one subject."""

from dataclasses import dataclass

import relrecall as rr
from relrecall.cli.command import TRACING_MODEL, DataAnalysis, Results, load_probe
from relrecall.errors import RelrecallError
from relrecall.options import REQUIRED, option
from relrecall.options.general import MentionOptions
from relrecall.options.recall import ContextOptions
from relrecall.options.relations import KnownOptions, NeuronOptions, TransplantOptions


@dataclass(kw_only=True)
class Transplant(DataAnalysis, name="transplant"):
    """Move a relation from one prompt into another, by layers or by heads."""

    takes = (TransplantOptions, KnownOptions, ContextOptions, MentionOptions)
    default_model = TRACING_MODEL

    data: str = option(
        REQUIRED, "A file, a folder or a data set whose relations share subjects.", heading="Choosing rows"
    )
    load: str | None = option(
        None,
        "Move the heads that this saved probe reads most, on its model.",
        metavar="FILE",
        heading="The transplant",
    )

    def run(self) -> Results:
        options = self.given(*self.takes) | self.running_options()
        if not self.load:
            return {"Transplant": rr.transplant(self.load_model(), self.load_facts(), **options)}
        if "heads" in options:
            raise RelrecallError("Give --heads or --load, not both.")
        probe = load_probe(self.load)
        return {"Transplant": rr.transplant(self.model_of(probe), self.load_facts(), heads=probe, **options)}

    def printed_table(self, result: "rr.Transplant") -> object:
        return result.layers[["layer", "own", "relation_moved", "answer_moved", "other", "control"]]


@dataclass(kw_only=True)
class Neurons(DataAnalysis, name="neurons"):
    """Find each relation's neurons, and test them on unseen facts."""

    takes = (NeuronOptions, KnownOptions, ContextOptions, MentionOptions)
    default_model = TRACING_MODEL

    def run(self) -> Results:
        options = self.given(*self.takes) | self.running_options()
        return {"Neurons": rr.neurons(self.load_model(), self.load_facts(), **options)}

    def printed_table(self, result: "rr.Neurons") -> object:
        return result.curves[
            ["relation", "ranking", "neurons", "own", "own_low", "own_high", "others", "random"]
        ]
