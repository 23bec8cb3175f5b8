"""Traces side by side, with the similarity of each pair."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from relrecall.errors import RelrecallError
from relrecall.runs.results import Result
from relrecall.tracing.similarity import MetricName, Values, require_metric, similarity, subject_map
from relrecall.tracing.trace import Trace


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Comparison(Result):
    """`similarities` is NaN for maps of different sizes."""

    traces: tuple[Trace, ...]
    similarities: pd.DataFrame

    def summary(self) -> dict[str, Any]:
        return {
            "traces": [each.summary() for each in self.traces],
            "similarities": self.similarities.to_numpy(),
        }

    def tables(self) -> dict[str, pd.DataFrame]:
        cells = pd.concat([each.to_frame() for each in self.traces], keys=self.similarities.index)
        return super().tables() | {"traces": cells.reset_index(level=0).reset_index(drop=True)}

    def __repr__(self) -> str:
        pair = f" {self.similarities.iloc[0, 1]:.3f}" if len(self.traces) == 2 else ""
        listed = "".join(f"\n  {each!r}" for each in self.traces[:6]) + "\n  ..." * (len(self.traces) > 6)
        return f"Comparison({len(self.traces)} traces, {self.settings['metric']}{pair}){listed}"


def compare(
    traces: Sequence[Trace], *, metric: MetricName = "cosine", values: Values = "indirect_effect"
) -> Comparison:
    """Show kinds, paraphrases or targets next to each other, with their similarity matrix."""
    require_metric(metric, values)
    if not isinstance(traces, Sequence) or len(traces) < 2 or not all(isinstance(t, Trace) for t in traces):
        raise RelrecallError("compare takes a list of two or more traces.")
    maps = [subject_map(each, values) for each in traces]
    matrix = [[similarity(a, b, metric=metric) if a.shape == b.shape else np.nan for b in maps] for a in maps]
    varying = [key for key in ("prompt", "target", "kind") if len({getattr(t, key) for t in traces}) > 1]
    labels = [
        f"{n}. " + " → ".join(getattr(t, key).strip() for key in varying or ["prompt"])
        for n, t in enumerate(traces, 1)
    ]
    shared = {k: v for k, v in traces[0].settings.items() if all(t.settings.get(k) == v for t in traces)}
    return Comparison(
        settings=shared | {"metric": metric, "values": values},
        traces=tuple(traces),
        similarities=pd.DataFrame(matrix, index=pd.Index(labels, name="trace"), columns=labels),
    )
