"""Traces side by side, with the similarity of each pair."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from relrecall.errors import RelrecallError
from relrecall.results.intervals import if_defined
from relrecall.results.phrases import describe_model, label_models
from relrecall.results.result import Page, Result, shared_settings
from relrecall.tracing.engine.restoration import Restoration
from relrecall.tracing.result import Trace, effect_blocks, effect_maps
from relrecall.tracing.similarity import MetricName, Scorer, Values, metric_title, require_metric
from relrecall.views.blocks import HeatMaps, Lead, Map, Note, Table

SHOWN_MAPS = 6
MOST_WITH_DIGITS = 12


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Comparison(Result):
    """Traces side by side.

    Attributes:
        traces: The traces, in the order given.
        similarities: [trace, trace]: the metric over the subjects' tokens; NaN for maps of different sizes.
    """

    traces: tuple[Trace, ...]
    similarities: pd.DataFrame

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
        yield from effect_blocks(self.traces[0]) if len(questions) == 1 else self._listing(models)
        if count <= SHOWN_MAPS:
            labels = label_models([trace.settings for trace in self.traces])
            names = [f" {label}:" if len(set(labels)) > 1 else "" for label in labels]
            yield effect_maps(self.traces, [f"{number}.{name}" for number, name in enumerate(names, 1)])
        if count > SHOWN_MAPS or (count > 2 and len(questions) > 1):
            numbers = [str(number) for number in range(1, count + 1)]
            yield HeatMaps(
                [Map(self.similarities, rows=list(self.similarities.index), columns=numbers)],
                title=f"Similarity over {self._rows_compared}: {metric_title(self.settings['metric'])}",
                x_title="trace",
                y_title="trace",
                unit="similarity",
                signed=False,
                digits=".3f" if count <= MOST_WITH_DIGITS else "",
                caption="Each cell compares two maps. It is empty where their "
                "subjects have different numbers of tokens.",
            )

    def __repr__(self) -> str:
        pair = f" {self.similarities.iloc[0, 1]:.3f}" if len(self.traces) == 2 else ""
        lines = [f"Comparison({len(self.traces)} traces, {self.settings['metric']}{pair})"]
        lines += map(repr, self.traces[:SHOWN_MAPS])
        if len(self.traces) > SHOWN_MAPS:
            lines.append("...")
        return "\n  ".join(lines)

    @property
    def _rows_compared(self) -> str:
        is_of_one_token = Restoration.saved_in(self.traces[0].settings).token is not None
        return "the whole maps" if is_of_one_token else "the subject's rows alone"

    def _listing(self, models: Sequence[str]) -> Page:
        pairs = self.similarities.to_numpy()[~np.eye(len(self.traces), dtype=bool)]
        value = self.similarities.iloc[0, 1] if len(self.traces) == 2 else pd.Series(pairs).mean()
        yield Lead(
            f"{len(self.traces)} causal traces of {' and '.join(dict.fromkeys(models))} are compared. Over "
            f"{self._rows_compared}, their "
            f"{'' if len(self.traces) == 2 else 'mean '}{metric_title(self.settings['metric'])} "
            f"is {if_defined(value, '.3f')}."
        )
        columns = ("prompt", "target", "kind", "total_effect", "recalled")
        listed = {name: [getattr(trace, name) for trace in self.traces] for name in columns}
        yield Table(pd.DataFrame({"trace": range(1, len(models) + 1), "model": models} | listed))
        if weak := sum(not trace.recalled for trace in self.traces):
            text = f"{weak} of these fall under the total-effect threshold: their maps are no evidence of recall."
            yield Note(text, warning=True)


def compare_traces(traces: Sequence[Trace], metric: MetricName, values: Values) -> Comparison:
    """The traces next to each other, with their similarity matrix."""
    require_metric(metric, values)
    if len({(trace.kind == "head", trace.measure) for trace in traces}) > 1:
        raise RelrecallError(
            "These traces cannot share a scale. Compare heads with heads, all in one measure."
        )
    score, places = Scorer(traces, metric, values), range(len(traces))
    matrix = [score((row, column) for column in places) for row in places]
    labels = _labels(traces)
    return Comparison(
        settings=shared_settings(traces) | {"metric": metric, "values": values},
        traces=tuple(traces),
        similarities=pd.DataFrame(matrix, index=pd.Index(labels, name="trace"), columns=labels),
    )


def _labels(traces: Sequence[Trace]) -> list[str]:
    """Return each trace's number, and what tells it from the others."""
    traits = [
        {
            "model": model,
            "prompt": trace.prompt.strip(),
            "target": trace.target.strip(),
            "kind": trace.kind
            + (f", {trace.settings['sever']} severed" if "sever" in trace.settings else ""),
        }
        for trace, model in zip(traces, label_models([trace.settings for trace in traces]), strict=True)
    ]
    varying = [name for name in traits[0] if len({of_trace[name] for of_trace in traits}) > 1]
    descriptions = [[of_trace[name] for name in varying or ["prompt"]] for of_trace in traits]
    return [f"{number}. {' → '.join(parts)}" for number, parts in enumerate(descriptions, 1)]
