"""The commands that belong to neither method."""

import json
from dataclasses import dataclass
from typing import Any

import relrecall as rr
from relrecall.cli.command import Analysis, Command, Results
from relrecall.cli.printing import jsonable
from relrecall.options import REQUIRED, option


@dataclass(kw_only=True)
class Demo(Analysis, name="demo"):
    """Probe, explain, trace and dissect, on the bundled sample. The report goes to out/demo."""

    def __post_init__(self) -> None:
        self.out = self.out or "out/demo"

    def run(self) -> Results:
        model = self.load_model(bos=True)
        recall = rr.extract(model, rr.load_examples("sample"), features=["att_h"])
        probe = rr.fit_probe(recall, probe="ridge")
        sentence = "The Margaret Bridge carries trams over the Danube."
        return {
            "Explanation": probe.explain(sentence, subject="Margaret Bridge", object="Danube"),
            "Causal trace": rr.trace(model, "Nairobi is the capital of", subject="Nairobi", target="Kenya"),
            "Dissection": rr.dissect(
                model, "The capital of Kenya is the city of", subject="Kenya", target="Nairobi", samples=3
            ),
            "Adam probe": rr.few_shot(recall, probe="adam-scaled", episodes=20),
            "Ridge probe": rr.few_shot(recall, probe="ridge", episodes=20),
        }

    def printed_table(self, result: "rr.Explanation") -> object:
        return result.top_heads(5)


@dataclass(kw_only=True)
class Check(Analysis, name="check"):
    """Compare a model with its own forward pass, and verify the invariants on it."""

    def run(self) -> Results:
        return {"Check": rr.check(self.load_model())}


def name_or_inches(text: str) -> str | float:
    return text if text.isalpha() else float(text)


@dataclass(kw_only=True)
class Export(Command, name="export"):
    """Write a saved result's figure as SVG, PDF or PNG, or its table as LaTeX or CSV."""

    load: str = option(REQUIRED, "A saved result, or a report's folder.", metavar="FILE")
    to: str = option(
        REQUIRED, "The file to write. Its ending chooses the format.", metavar="FILE", heading="Output"
    )
    figure: int = option(0, "Which figure of the page, from 0.")
    table: str | None = option(None, "Which table, by name. By default the first.", metavar="NAME")
    width: Any = option(None, "column (the default), page, or inches.", type=name_or_inches, heading="Output")

    def execute(self) -> tuple[str, int]:
        path = rr.load(self.load).export(self.to, figure=self.figure, table=self.table, width=self.width)
        return json.dumps({"written": str(path)}) if self.json else f"Wrote {path}", 0


@dataclass(kw_only=True)
class Cache(Command, name="cache"):
    """Show or clear the cache."""

    clear: str | None = option(
        None,
        "Delete all (the default), activations, traces, flow, wikidata or downloads.",
        nargs="?",
        const="all",
        metavar="KIND",
    )

    def execute(self) -> tuple[str, int]:
        if self.clear is not None:
            rr.clear_cache(self.clear)
        table = rr.cache_info()
        return json.dumps({"cache": jsonable(table)}) if self.json else table.to_string(index=False), 0
