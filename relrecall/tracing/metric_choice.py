"""Which similarity metric to trust: by a user's judgements, or by telling facts apart."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score

from relrecall.datasets.readers.rows import Row, Schema, convert_rows, whole_number
from relrecall.datasets.readers.sources import read_rows, source_name
from relrecall.errors import RelrecallError
from relrecall.runs.results import Result
from relrecall.tracing.consistency import Consistency
from relrecall.tracing.findings import Scorer
from relrecall.tracing.similarity import METRICS

SCHEMA = Schema(
    {"first": ("first_pair",), "second": ("second_pair",), "more_alike": ()},
    ("first", "second", "more_alike"),
)
_SIGNS = {"first": 1, "second": -1, "tie": 0}


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class MetricChoice(Result):
    """One row per metric: `auroc` for same against different facts, and `agreement` with any judgements."""

    metrics: pd.DataFrame

    def summary(self) -> dict[str, Any]:
        return {"metrics": self.metrics}

    def __repr__(self) -> str:
        return f"MetricChoice\n{self.metrics.to_string(index=False, float_format='%.3f')}"


def choose_metric(study: Consistency, judgements: Any = None) -> MetricChoice:
    """Score all six metrics on a study's traces.

    `judgements` is a table whose `first` and `second` are row numbers of `study.pairs`, and whose
    `more_alike` is "first", "second" or "tie". Ties, and pairs without a similarity, are not scored.
    """
    compared = study.fact_similarity
    if compared["same_fact"].nunique() < 2 and judgements is None:
        raise RelrecallError("Too few traces passed to compare facts. Add facts, or lower the threshold.")
    judged = np.empty((0, 3), dtype=int)
    if judgements is not None:
        read, _ = convert_rows(
            read_rows(judgements, SCHEMA), lambda row: _judgement(study, row), skip_bad_rows=False
        )
        judged = np.array([row for row in read if row[2]], dtype=int).reshape(-1, 3)
    rows = []
    for name, metric in METRICS.items():
        score = Scorer(study.traces, name, study.settings["values"])
        sign = 1 if metric.higher_is_alike else -1
        scored = compared.assign(alike=sign * score(compared[["first", "second"]].to_numpy())).dropna(
            subset="alike"
        )
        separable = scored["same_fact"].nunique() == 2
        row: dict[str, Any] = {
            "metric": name,
            "higher_is_alike": metric.higher_is_alike,
            "comparisons": len(scored),
        }
        row["auroc"] = roc_auc_score(scored["same_fact"], scored["alike"]) if separable else np.nan
        if judgements is not None:
            first, second = (
                score(study.pairs.loc[own, ["base_trace", "trace"]].to_numpy()) for own in judged.T[:2]
            )
            agrees = pd.Series(np.sign(sign * (first - second)) == judged[:, 2])[~np.isnan(first - second)]
            row |= {"judgements": len(agrees), "agreement": agrees.mean()}
        rows.append(row)
    source = None if judgements is None else source_name(judgements)
    return MetricChoice(settings=study.settings | {"judgements": source}, metrics=pd.DataFrame(rows))


def _judgement(study: Consistency, row: Row) -> tuple[int, int, int]:
    first, second = (whole_number(row.text(field), field) for field in ("first", "second"))
    for number in (first, second):
        if not study.pairs["traced"].get(number, False):
            raise RelrecallError(f"{number} is not the row number of a traced pair in this study.")
    choice = row.text("more_alike")
    if choice.lower() not in _SIGNS:
        raise RelrecallError(f"more_alike is {choice!r}. Write first, second or tie.")
    return first, second, _SIGNS[choice.lower()]
