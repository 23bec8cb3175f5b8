"""Traces side by side, with the similarity of each pair."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from relrecall.errors import RelrecallError
from relrecall.excerpts import excerpt
from relrecall.plurals import counted
from relrecall.results.intervals import if_defined
from relrecall.results.phrases import describe_model, label_models, listed
from relrecall.results.result import Page, Result, shared_settings
from relrecall.tracing.phrases import the_gate
from relrecall.tracing.result import (
    Trace,
    describe_strongest,
    effect_blocks,
    effect_maps,
    gate_in_brief,
    rows_compared,
    what_was_restored,
)
from relrecall.tracing.similarity import MetricName, Similarities, Values, metric_title, require_metric
from relrecall.views.blocks import HeatMaps, Lead, Map, Note, Table

SHOWN_MAPS = 6
MOST_WITH_DIGITS = 12


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Comparison(Result):
    """Traces side by side.

    Attributes:
        traces: The traces, in the order given.
        similarities: [trace, trace]: the metric over the subjects' tokens; NaN for maps of different sizes.
        metric: That metric.
        names: The traces' own names, if they were given as a dict.
    """

    traces: tuple[Trace, ...]
    similarities: pd.DataFrame
    metric: MetricName
    names: tuple[str, ...] = ()

    def summary(self) -> dict[str, Any]:
        return {
            "traces": [trace.summary() for trace in self.traces],
            "similarities": self.similarities.to_numpy(),
        }

    def tables(self) -> dict[str, pd.DataFrame]:
        cells = pd.concat([trace.to_frame() for trace in self.traces], keys=self.similarities.index)
        return super().tables() | {"traces": cells.reset_index(level=0).reset_index(drop=True)}

    def page(self) -> Page:
        count = len(self.traces)
        models = [describe_model(trace.settings) for trace in self.traces]
        questions = {
            (model, trace.prompt, trace.target, round(trace.total_effect, 5))
            for model, trace in zip(models, self.traces, strict=True)
        }
        is_one_question = len(questions) == 1
        yield from effect_blocks(self.traces[0]) if is_one_question else self._listing(models)
        if is_one_question:
            yield Note(self._finding)
        if count <= SHOWN_MAPS:
            labels = label_models([trace.settings for trace in self.traces])
            numbered = [
                f"{number}. {label}:" if len(set(labels)) > 1 else f"{number}."
                for number, label in enumerate(labels, 1)
            ]
            titles = [f"{name}:" for name in self.names] or numbered
            yield effect_maps(self.traces, titles)
            for title, trace in zip(titles, self.traces, strict=True):
                yield Note(f"{title} {describe_strongest(trace)}")
        if count > SHOWN_MAPS or (count > 2 and not is_one_question):
            yield HeatMaps(
                [Map(self.similarities, rows=list(self.similarities.index), columns=self._names)],
                title=f"Similarity over {rows_compared(self.traces)}: {metric_title(self.metric)}",
                x_title="trace",
                y_title="trace",
                unit="similarity",
                signed=False,
                digits=".3f" if count <= MOST_WITH_DIGITS else "",
                caption="Each cell compares two maps.",
            )

    def __repr__(self) -> str:
        lines = [f"Comparison({len(self.traces)} traces. {self._finding})"]
        for name, trace in zip(self._names[:SHOWN_MAPS], self.traces, strict=False):
            asked = f"{excerpt(trace.prompt)!r} -> {trace.target!r}, {what_was_restored(trace)}"
            lines.append(f"{name}: {asked}; {gate_in_brief(trace)}")
        if len(self.traces) > SHOWN_MAPS:
            lines.append("...")
        return "\n  ".join(lines)

    @property
    def _names(self) -> list[str]:
        return list(self.names) or [str(number) for number in range(1, len(self.traces) + 1)]

    @property
    def _finding(self) -> str:
        rows, metric = rows_compared(self.traces), metric_title(self.metric)
        matrix = self.similarities.to_numpy()
        pairs = pd.Series(matrix[0, 1:] if len(matrix) == 2 else matrix[~np.eye(len(matrix), dtype=bool)])
        text = f"Over {rows}, the maps' {'mean ' * (len(pairs) > 1)}{metric} is {if_defined(pairs.mean(), '.3f')}."
        if pairs.isna().any():
            text += " Maps with different numbers of those rows or of layers, or with no effect, get no similarity."
        return text

    def _listing(self, models: Sequence[str]) -> Page:
        traces = self.traces
        yield Lead(
            f"{len(traces)} causal traces of {listed(list(dict.fromkeys(models)))} are compared. {self._finding}"
        )
        columns = {
            name: [getattr(trace, name) for trace in traces]
            for name in ("prompt", "target", "kind", "total_effect")
        }
        columns["reaches_gate"] = [trace.recalled for trace in traces]
        yield Table(pd.DataFrame({"trace": self._names, "model": models} | columns))
        if under := [trace.threshold for trace in traces if not trace.recalled]:
            gate = the_gate(under[0]) if len(set(under)) == 1 else "their gates"
            yield Note(
                f"{counted(len(under), 'total effect is', 'total effects are')} under {gate}.", warning=True
            )


def compare_traces(
    traces: Sequence[Trace], metric: MetricName, values: Values, names: Sequence[str] = ()
) -> Comparison:
    """The traces next to each other, with their similarity matrix."""
    require_metric(metric, values)
    if len({(trace.kind == "head", trace.measure) for trace in traces}) > 1:
        raise RelrecallError(
            "These traces cannot share a scale. Compare heads with heads, all in one measure."
        )
    score, places = Similarities(traces, metric, values), range(len(traces))
    matrix = [score((row, column) for column in places) for row in places]
    labels = list(names) or _labels(traces)
    return Comparison(
        settings=shared_settings(traces) | {"metric": metric, "values": values},
        traces=tuple(traces),
        similarities=pd.DataFrame(matrix, index=pd.Index(labels, name="trace"), columns=labels),
        metric=metric,
        names=tuple(names),
    )


def _labels(traces: Sequence[Trace]) -> list[str]:
    """Return each trace's number, and what tells it from the others."""
    traits = [
        {
            "model": model,
            "prompt": trace.prompt.strip(),
            "target": trace.target.strip(),
            "kind": trace.kind + (f", {trace.sever} severed" if trace.sever else ""),
        }
        for trace, model in zip(traces, label_models([trace.settings for trace in traces]), strict=True)
    ]
    varying = [name for name in traits[0] if len({of_trace[name] for of_trace in traits}) > 1]
    descriptions = [[of_trace[name] for name in varying or ["prompt"]] for of_trace in traits]
    return [f"{number}. {' → '.join(parts)}" for number, parts in enumerate(descriptions, 1)]
