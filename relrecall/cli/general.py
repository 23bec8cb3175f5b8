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

    title = "A tour of relrecall"

    def __post_init__(self) -> None:
        self.out = self.out or "out/demo"

    def run(self) -> Results:
        model = self.load_model()
        recall = rr.extract(model, rr.load_examples("sample"))
        probe = rr.fit_probe(recall)
        sentence = "The Margaret Bridge carries trams over the Danube."
        return {
            "Explanation": probe.explain(sentence, subject="Margaret Bridge", object="Danube"),
            "Causal trace": rr.trace(model, "Nairobi is the capital of", subject="Nairobi", target="Kenya"),
            "Dissection": rr.dissect(
                model,
                "The capital of Kenya is the city of",
                subject="Kenya",
                target="Nairobi",
                samples=3,
                swap=["Peru", "Norway", "Japan"],
            ),
            "Few-shot probe": rr.few_shot(recall, episodes=20),
        }

    def opening(self, results: Results) -> list[Any]:
        return _opening(*results.values())

    def printed_table(self, result: "rr.Explanation") -> object:
        return result.top_heads(5)


def _opening(
    why: "rr.Explanation",
    trace: "rr.Trace",
    dissection: "rr.Dissection",
    few: "rr.FewShot",
) -> list[Any]:
    """What the demo asked, and what it found."""
    import pandas as pd

    from relrecall.probing.explaining.explanation import evidence
    from relrecall.results.phrases import decimals, describe_model

    (fact,) = dissection.lens.facts.itertuples()
    findings = {
        f"Which relation does a probe read in {why.example.text!r}, and from which tokens?": (
            f"{why.prediction!r}, with probability {why.probabilities[why.prediction]:.2f}. "
            f"The tokens that speak most for it, in logits: {evidence(why)}."
        ),
        f"After {trace.prompt!r}, what does noise on {trace.subject!r} cost the answer?": (
            f"The probability of {trace.target!r} goes from {trace.p_clean:.3f} to "
            f"{trace.p_corrupted:{decimals(trace.p_corrupted)}}. The causal trace shows which states bring it back."
        ),
        f"After {fact.prompt!r}, when does the answer appear?": (
            f"From layer {fact.first_layer:g} on, {fact.token!r} is the likeliest token."
            if fact.rank == 1
            else f"It does not end on top: {fact.token!r} has rank {fact.rank:,}."
        )
        + " The dissection follows it through the layers.",
        "Can a probe tell {n_way} relations apart from {k_shot} examples of each?".format_map(few.settings): (
            f"It is right for {few.accuracy:.1%} of other sentences. Shuffled labels give {few.shuffled_accuracy:.1%}, "
            f"and the words alone, without the model, {few.tfidf_accuracy:.1%}."
        ),
    }
    lead = (
        f"This demo asks how {describe_model(why.settings)} recalls facts and relations. The probes learn from "
        f"{why.settings['examples']} model-written sentences, so their numbers show the tool at work, and are not "
        "for publishing."
    )
    return [rr.blocks.Lead(lead), rr.blocks.Table(pd.DataFrame(findings.items(), columns=["Asked", "Found"]))]


@dataclass(kw_only=True)
class Check(Analysis, name="check"):
    """Compare a model with its own forward pass, and verify the invariants on it."""

    def run(self) -> Results:
        return {"Check": rr.check(self.load_model())}


def name_or_inches(text: str) -> str | float:
    return text if text.isalpha() else float(text)


def number_or_name(text: str) -> int | str:
    return int(text) if text.isdecimal() else text


@dataclass(kw_only=True)
class Export(Command, name="export"):
    """Write a saved result's figure as SVG, PDF or PNG, or its table as LaTeX or CSV."""

    load: str = option(REQUIRED, "A saved result, or a report's folder.", metavar="FILE")
    to: str = option(
        REQUIRED, "The file to write. Its ending chooses the format.", metavar="FILE", heading="Output"
    )
    figure: Any = option(
        0, "Which figure of the page: its number from 0, or some words of its title.", type=number_or_name
    )
    table: str | None = option(None, "Which table, by name. By default the first.", metavar="NAME")
    rows: int | None = option(None, "Only so many of the table's first rows.")
    columns: Any = option(
        None, "Only these of its columns, in this order.", nargs="+", type=str, metavar="NAME"
    )
    title: str | None = option(
        None,
        "A title in place of the figure's own, or '' for none; a LaTeX table's caption.",
        heading="Output",
    )
    width: Any = option(None, "column (the default), page, or inches.", type=name_or_inches, heading="Output")
    overwrite: bool = option(
        False, "Replace a file that is not an earlier export of this table.", heading="Output"
    )

    def execute(self) -> tuple[str, int]:
        names = ("figure", "table", "rows", "columns", "title", "width", "overwrite")
        path = rr.load(self.load).export(self.to, **{name: getattr(self, name) for name in names})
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
