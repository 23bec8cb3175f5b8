"""Any results of one kind, paired fact by fact."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, overload

import pandas as pd

from relrecall.comparing.edit_scores import EditScores
from relrecall.comparing.knowledge import KnowledgeComparison
from relrecall.comparing.measures import measures_of
from relrecall.comparing.paired import Paired, paired_fields
from relrecall.errors import RelrecallError, require_choice, warn
from relrecall.knowledge_scores.result import Knowledge
from relrecall.models.analysis import analysis
from relrecall.options.recall import PairingOptions
from relrecall.options.tracing import SimilarityOptions
from relrecall.probing.evaluation.episodic import Episodic
from relrecall.results.matching import FACT
from relrecall.results.pairing import DIFFERENCES, By, Measures, pair
from relrecall.results.result import Result, by_label, shared_settings
from relrecall.tracing.comparison import Comparison, compare_traces
from relrecall.tracing.result import Trace
from relrecall.tracing.similarity import MetricName, Values


@overload
def compare(  # type: ignore[overload-overlap]
    results: Sequence[Trace] | Mapping[Any, Trace], *, metric: MetricName = ..., values: Values = ...
) -> Comparison: ...
@overload
def compare(
    results: Sequence[Knowledge] | Mapping[Any, Knowledge], *, by: By = ...
) -> KnowledgeComparison: ...
@overload
def compare(results: Sequence[Result] | Mapping[Any, Result], *, by: By = ...) -> Paired: ...
@analysis(PairingOptions, SimilarityOptions)
def compare(
    results: Sequence[Result] | Mapping[Any, Result],
    *,
    by: By = PairingOptions.by,
    metric: MetricName = SimilarityOptions.metric,
    values: Values = SimilarityOptions.values,
) -> Comparison | Paired:
    """Compare results of one kind, from other models, edits, prompts or languages, with the first of them.

    Single traces give a `Comparison` of their maps, by `metric`, over the subject's rows alone; of head traces and
    other traces of one token, over the whole maps. All other results give a `Paired`. That of `knowledge` also has
    `known()`, the facts that all know. A measure is left out, with a warning, where the results took it in
    different ways: among other candidates, against another rival, or with another window.

    Args:
        results: Two or more, as a dict by your own names, or as a list. They may be of `knowledge`, `knockout`,
            `logit_lens`, `direct_effects`, `trace_facts`, `conflict`, `dissect`, `few_shot`, `trace`, the `score`
            of `ask`, or `score_edit` and `rewrite`, which are of one kind.
    """
    require_choice("by", by, ("fact", "order"))
    listed: Any = list(results.values()) if isinstance(results, Mapping) else results
    if (
        not isinstance(listed, Sequence)
        or len(listed) < 2
        or not all(isinstance(each, Result) for each in listed)
    ):
        raise RelrecallError(
            "compare takes a list or a dict of two or more traces, or of other results of one kind."
        )
    labelled = by_label(results)
    if all(isinstance(each, Trace) for each in listed):
        return compare_traces(listed, metric, values, list(labelled) if isinstance(results, Mapping) else ())
    kinds = dict.fromkeys(
        (EditScores if isinstance(each, EditScores) else type(each)).__name__ for each in listed
    )
    if len(kinds) > 1:
        raise RelrecallError(
            f"compare takes results of one kind, and these are of several: {', '.join(kinds)}."
        )

    of_episodes = (
        {"differences": _episode_differences(labelled, by)} if isinstance(listed[0], Episodic) else {}
    )
    measured = {name: measures_of(result) for name, result in labelled.items()}
    if by == "order":
        _require_unshifted(labelled, measured)
    pairing = pair(measured, by)
    for omission in pairing.omissions:
        warn(omission)
    if any(each.settings.get("shared_noise") for each in listed):
        warn(
            "All subjects got the same draws of noise, so these intervals cover the facts, and not the draws."
        )
    curves = next(iter(measured.values())).curve_title
    settings = shared_settings(listed) | {"kind": next(iter(kinds)), "by": by, "curves": curves}
    if isinstance(listed[0], Knowledge):
        return KnowledgeComparison(settings=settings, results=labelled, by=by)
    return Paired(settings=settings, **paired_fields(labelled, pairing) | of_episodes)


def _require_unshifted(results: Mapping[str, Result], measured: Mapping[str, Measures]) -> None:
    """Each result may have left out other facts, and as many."""
    first, *others = (each.facts[FACT].to_numpy().tolist() for each in measured.values())
    shifted = [
        name for name, each in results.items() if each.settings.keys() & {"left_out", "left_out_for_rival"}
    ]
    if shifted and any(other != first for other in others):
        raise RelrecallError(
            f"Some facts were left out of {shifted[0]!r}, so its rows may not correspond to the others' by order. "
            "Make the facts correspond row by row, as in facts.to_frame(), and give each analysis that table."
        )


def _episode_differences(results: Mapping[str, Episodic], by: By) -> pd.DataFrame:
    """Queries of one episode share a probe, so they need the episodes' own interval."""
    (_, first), *others = results.items()
    rows = []
    for name, other in others:
        if by == "order" and len(other.examples) == len(first.examples):
            other = replace(other, examples=first.examples)
        rows.append(
            (name, "accuracy", first.accuracy, other.accuracy, *other.difference(first), len(first.queries))
        )
    return pd.DataFrame(rows, columns=DIFFERENCES)
