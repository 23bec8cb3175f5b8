"""Which similarity metric to trust: by a user's judgements, or by telling facts apart."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score

from relrecall.datasets.readers.rows import Row, convert_rows, whole_number
from relrecall.datasets.readers.schema import Schema
from relrecall.datasets.readers.sources import read_rows, source_name
from relrecall.errors import RelrecallError
from relrecall.models.analysis import analysis
from relrecall.options.general import ReadingOptions
from relrecall.results.phrases import describe_model
from relrecall.results.result import Page, Result
from relrecall.tracing.phrases import shared_noise_notes
from relrecall.tracing.similarity import METRICS, MetricName, Similarities
from relrecall.tracing.studies.consistency_result import Consistency
from relrecall.tracing.studies.controls import OTHER_FACT, control_overview
from relrecall.views.blocks import Bars, Lead, Table

SCHEMA = Schema(
    {"first": ("first_pair",), "second": ("second_pair",), "more_alike": ()},
    required=("first", "second", "more_alike"),
)
_SCORES = {
    "auroc": "AUROC against another subject",
    "subject_auroc": "AUROC against the subject's other fact",
    "agreement": "agreement with the judgements",
}
_SIGNS = {"first": 1, "second": -1, "tie": 0}


class _Judgement(NamedTuple):
    first: int
    second: int
    sign: int  # of the first pair's likeness less the second's


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class MetricChoice(Result):
    """How well each similarity metric does.

    Attributes:
        metrics: One row per metric. `auroc` is for telling one fact's traces from different facts', over that
            many `comparisons`. Different facts have different subjects there. So if the study has `controls`,
            `subject_auroc` is for telling a paraphrase from the same subject's other fact, with its 95% interval from
            `subject_low` to `subject_high`. `agreement` is the share of any `judgements` that it agrees with.
    """

    metrics: pd.DataFrame

    def summary(self) -> dict[str, Any]:
        return {"metrics": self.metrics}

    def page(self) -> Page:
        scores = {words: self.metrics[name] for name, words in _SCORES.items() if name in self.metrics}
        title = "How well each metric tells maps apart"
        best = self.metrics.dropna(subset="auroc").nlargest(1, "auroc")
        finding = "".join(
            f" The highest AUROC is {row.metric}'s, {row.auroc:.2f}." for row in best.itertuples()
        )
        yield Lead(
            f"Six metrics were asked whether two causal traces of {describe_model(self.settings)} "
            f"are of the same fact, or of different subjects.{finding}"
        )
        caption = "The higher a bar, the better that metric suits these maps."
        y_title = "AUROC or agreement" if "agreement" in self.metrics else "AUROC"
        yield Bars(list(self.metrics["metric"]), scores, title=title, y_title=y_title, caption=caption)
        yield Table(
            self.metrics,
            caption="Cosine compares the maps' directions. Wasserstein and kl (Kullback-Leibler) compare them as "
            "distributions. The others compare them as images: ssim is structural similarity, nrmse the normalised "
            "root mean square error, and nmi normalised mutual information.",
        )
        yield from shared_noise_notes(self.settings) if "subject_auroc" in self.metrics else ()

    def __repr__(self) -> str:
        return f"MetricChoice\n{self.metrics.to_string(index=False, float_format='%.3f')}"


@analysis(ReadingOptions)
def choose_metric(
    study: Consistency,
    judgements: str | os.PathLike[str] | pd.DataFrame | Iterable[Mapping[str, Any]] | None = None,
    *,
    encoding: str | None = ReadingOptions.encoding,
) -> MetricChoice:
    """Score all six metrics on a study's traces.

    Args:
        study: What `consistency` returns.
        judgements: A table whose `first` and `second` are row numbers of `study.pairs`, and whose `more_alike`
            is "first", "second" or "tie". Ties, and pairs without a similarity, are not scored.
    """
    if not isinstance(study, Consistency):
        raise RelrecallError("choose_metric takes what consistency(model, facts) returns. Call that first.")
    if study.fact_similarity["same_fact"].nunique() < 2 and judgements is None:
        raise RelrecallError("Too few traces passed to compare facts. Add facts, or lower the threshold.")
    judged = source = None
    if judgements is not None:
        rows = read_rows(judgements, SCHEMA, encoding)
        read, _ = convert_rows(rows, lambda row: _judgement(study, row), skip_bad_rows=False)
        judged = pd.DataFrame([row for row in read if row.sign], columns=list(_Judgement._fields), dtype=int)
        source = source_name(judgements)
    table = pd.DataFrame([_scores(study, metric, judged) for metric in METRICS])
    return MetricChoice(settings=study.settings | {"judgements": source}, metrics=table)


def _scores(study: Consistency, metric: MetricName, judged: pd.DataFrame | None) -> dict[str, Any]:
    score = Similarities(study.traces, metric, study.values)
    higher_is_alike = METRICS[metric].higher_is_alike

    def likeness(pairs_of_traces: pd.DataFrame) -> np.ndarray:
        values = score(pairs_of_traces.to_numpy())
        return values if higher_is_alike else -values

    compared = study.fact_similarity
    compared = compared.assign(likeness=likeness(compared[["first", "second"]])).dropna(subset="likeness")
    has_both_classes = compared["same_fact"].nunique() == 2
    row = {
        "metric": metric,
        "higher_is_alike": higher_is_alike,
        "comparisons": len(compared),
        "auroc": roc_auc_score(compared["same_fact"], compared["likeness"]) if has_both_classes else np.nan,
    }
    if study.controls is not None:
        places = study.controls[["first", "second"]].to_numpy()
        similarity = Similarities(study.control_traces, metric, study.values)(places)
        overview = control_overview(study.controls.assign(similarity=similarity), metric).set_index(
            "comparison"
        )
        auroc, low, high = overview.loc[OTHER_FACT, ["auroc", "auroc_low", "auroc_high"]]
        row |= {"subject_auroc": auroc, "subject_low": low, "subject_high": high}
    if judged is None:
        return row
    first, second = (
        likeness(study.pairs.loc[judged[side], ["base_trace", "trace"]]) for side in ("first", "second")
    )
    lead = first - second
    agrees = (judged["sign"] == np.sign(lead))[~np.isnan(lead)]
    return row | {"judgements": len(agrees), "agreement": agrees.mean()}


def _judgement(study: Consistency, row: Row) -> _Judgement:
    first, second = (whole_number(row.text(field), field) for field in ("first", "second"))
    for number in (first, second):
        if not study.pairs["traced"].get(number, False):
            raise RelrecallError(f"{number} is not the row number of a traced pair in this study.")
    choice = row.text("more_alike")
    if choice.lower() not in _SIGNS:
        raise RelrecallError(f"more_alike is {choice!r}. Write first, second or tie.")
    return _Judgement(first, second, _SIGNS[choice.lower()])
