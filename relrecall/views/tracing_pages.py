"""How tracing results are shown."""

from collections.abc import Sequence
from typing import Any

import pandas as pd
import plotly.graph_objects as go

from relrecall.runs.statistics import mean_intervals
from relrecall.tracing.comparison import Comparison
from relrecall.tracing.consistency import Consistency
from relrecall.tracing.known import KnownFacts
from relrecall.tracing.metric_choice import MetricChoice
from relrecall.tracing.repair import Repair
from relrecall.tracing.similarity import METRICS
from relrecall.tracing.trace import Trace
from relrecall.views.blocks import heading, headline, note, table
from relrecall.views.charts import Map, bars, curves, heat_maps, histograms
from relrecall.views.pages import Page, page

SHOWN_MAPS = 6
TARGET_TYPES = {"top": "top prediction", "candidate": "top candidate"}


def _maps(traces: Sequence[Trace]) -> go.Figure:
    maps = []
    for each in traces:
        # A token that holds the rest of a letter has no text of its own.
        rows = [
            (each.tokens[token] or "\N{HORIZONTAL ELLIPSIS}") + " *" * (token in range(*each.subject_range))
            for token in each.rows
        ]
        title = f"{each.kind}, window {each.window} \N{RIGHTWARDS ARROW} {each.target.strip()}"
        weak = "" if each.recalled else f" (total effect {each.total_effect:.3f}: no evidence of recall)"
        maps.append(Map(each.indirect_effect, title + weak, rows))
    return heat_maps(
        maps,
        "Indirect effect of restoring each state (* marks the subject)",
        "layer",
        "token",
        "indirect effect",
    )


def _metric(settings: dict[str, Any]) -> str:
    direction = "higher" if METRICS[settings["metric"]].higher_is_alike else "lower"
    return f"{settings['metric']} ({direction} is more alike)"


def _effects(result: Trace) -> Page:
    figures: dict[str, object] = {
        "prompt": result.prompt,
        "target": result.target,
        "clean": f"{result.p_clean:.3f}",
        "corrupted": f"{result.p_corrupted:.3f}",
    }
    figures["total effect ± standard error"] = (
        f"{result.total_effect:.3f} ± {result.total_effect_error:.3f}".removesuffix(" ± nan")
    )
    if result.noise_agreement is not None:
        figures |= {
            "swapped in": ", ".join(result.settings["swap"]),
            "cosine with the noise map": f"{result.noise_agreement:.3f}",
        }
    yield headline(figures)
    yield note(result.verdict, warning=not result.recalled)


@page.register
def _trace(result: Trace) -> Page:
    yield from _effects(result)
    yield _maps([result])


@page.register
def _comparison(result: Comparison) -> Page:
    traces, matrix = result.traces, result.similarities
    one_prompt = len({(each.prompt, each.target, round(each.total_effect, 5)) for each in traces}) == 1
    if one_prompt:
        yield from _effects(traces[0])
    else:
        if len(traces) == 2:
            yield headline({_metric(result.settings): f"{matrix.iloc[0, 1]:.3f}"})
        yield table(
            pd.DataFrame(
                [
                    {key: getattr(t, key) for key in ("prompt", "target", "kind", "total_effect", "recalled")}
                    for t in traces
                ]
            )
        )
        if weak := sum(not each.recalled for each in traces):
            yield note(
                f"{weak} of these fall under the total-effect threshold: their maps are no evidence of recall.",
                warning=True,
            )
    if len(traces) <= SHOWN_MAPS:
        yield _maps(traces)
    if len(traces) > SHOWN_MAPS or (len(traces) > 2 and not one_prompt):
        numbers = [str(number) for number in range(1, len(traces) + 1)]
        cells = [Map(matrix, rows=list(matrix.index), columns=numbers)]
        title = f"Similarity over the subject's tokens: {_metric(result.settings)}"
        yield heat_maps(
            cells, title, "trace", "trace", "similarity", signed=False, digits=".3f" * (len(traces) <= 12)
        )


def _split(rows: pd.DataFrame, value: str, flag: str, yes: str, no: str) -> dict[str, dict[str, pd.Series]]:
    groups = rows.groupby("target_type", sort=False)
    return {
        TARGET_TYPES[str(kind)]: {yes: own[value][own[flag]], no: own[value][~own[flag]]}
        for kind, own in groups
    }


@page.register
def _consistency(result: Consistency) -> Page:
    pairs, tables, metric = result.pairs, result.tables(), _metric(result.settings)
    top = pairs[pairs["target_type"] == "top"]
    figures = {
        "subjects": top["fact"].nunique(),
        "pairs": len(top),
        "with a factual target": top["factual"].sum(),
        "of those, consistent": f"{top['consistent'][top['factual']].mean():.1%}",
    }
    yield headline(
        figures
        | {"traced for the top prediction": top["traced"].sum(), "threshold": result.settings["threshold"]}
    )
    yield table(result.overview)
    by_consistency = ("consistent", "consistent", "inconsistent")
    panels = _split(pairs[pairs["factual"]], "total_effect", *by_consistency)
    yield histograms(
        panels, "Total effect on the paraphrase, by consistency", "total effect", "pairs", log=True
    )
    base = tables["base_prompts"]
    panels = _split(base[base["factual"]], "base_total_effect", "correct", "correct", "incorrect")
    yield histograms(
        panels,
        "Total effect on the base prompt, by correctness (candidates: those not also top)",
        "total effect",
        "prompts",
        log=True,
    )
    if result.traces:
        panels = _split(pairs[pairs["traced"]], "similarity", *by_consistency)
        yield histograms(panels, "Similarity of a pair's two maps, by consistency", metric, "pairs", log=True)
        compared = result.fact_similarity.sort_values("subject_tokens")
        compared = compared.assign(
            facts=compared["same_fact"].map({True: "same fact", False: "different facts"})
        )
        means = mean_intervals(compared, ["facts", "subject_tokens"], "similarity")
        yield curves(
            means,
            "subject_tokens",
            "similarity",
            "facts",
            "Same fact against different facts, with 95% intervals",
            "subject tokens",
            metric,
        ).update_xaxes(dtick=1)
        peaks = tables["peak_tokens"].pivot_table("traces", "subject_tokens", "peak_token")
        counts = Map(peaks, rows=list(map(str, peaks.index)), columns=list(map(str, peaks.columns)))
        title = "The subject token with the largest summed effect"
        yield heat_maps([counts], title, "peak token", "subject tokens", "traces", signed=False, digits=".0f")
    else:
        yield note("No pair passed the total-effect threshold, so nothing was traced.", warning=True)
    yield heading("Pairs left by each filter")
    yield table(result.counts, rows=80)
    yield heading("The commonest surviving targets")
    yield note("Add any that is not a fact to non_factual.")
    yield table(tables["surviving_targets"], rows=12)
    yield heading("Two objects traced on one prompt")
    yield table(result.two_objects, rows=8)


@page.register
def _metric_choice(result: MetricChoice) -> Page:
    scores = {name: result.metrics[name] for name in ("auroc", "agreement") if name in result.metrics}
    yield bars(
        list(result.metrics["metric"]),
        scores,
        "AUROC for same against different facts, and agreement with any judgements",
        "score",
    )
    yield table(result.metrics)


@page.register
def _known(result: KnownFacts) -> Page:
    facts = result.facts
    yield headline(
        {
            "facts": len(facts),
            "mean total effect": f"{facts['total_effect'].mean():.3f}",
            "traced": facts["traced"].sum(),
            "threshold": result.settings["threshold"],
        }
    )
    yield histograms(
        {"": {"": facts["total_effect"]}},
        "Total effect on each fact's object",
        "total effect",
        "facts",
        log=True,
    )
    for (kind, window), own in result.maps.groupby(["kind", "window"], sort=False):  # a scale for each kind
        maps = []
        for corruption, cells in own.groupby("corruption", sort=False):
            grid = cells.pivot_table("indirect_effect", "role", "layer", sort=False)
            roles = [role.removesuffix("s").removesuffix(" token") for role in grid.index]
            maps.append(Map(grid, f"under {corruption}", roles))
        title = f"Mean indirect effect by token role: {kind}, window {window}"
        yield heat_maps(maps, title, "layer", "token", "indirect effect")
    if agreement := {
        str(name).removesuffix("_agreement"): {"": facts[name]} for name in facts.filter(like="_agreement")
    }:
        yield histograms(agreement, "Agreement of the swap map with the noise map", "cosine", "facts")


@page.register
def _repair(result: Repair) -> Page:
    pairs = result.pairs
    yield headline(
        {
            "pairs": len(pairs),
            "mean p, base prompt": f"{pairs['p_base'].mean():.3f}",
            "mean p, paraphrase": f"{pairs['p_paraphrase'].mean():.3f}",
        }
    )
    yield curves(
        result.layers,
        "layer",
        "gain",
        "kind",
        "Patching the base prompt's last-token state into the paraphrase",
        "layer",
        "gain in p(target), 95% interval",
    )
    heads = result.heads.pivot_table("gain", "head", "layer")
    yield heat_maps([Map(heads)], "Patching one head at a time", "layer", "head", "gain in p(target)")
    yield heading("The first layer whose residual brings the answer back")
    yield table(pairs, rows=10)
