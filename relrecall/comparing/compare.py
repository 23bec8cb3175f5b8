"""Any results of one kind, paired fact by fact."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import pandas as pd

from relrecall.comparing.measures import measures_of
from relrecall.comparing.paired import Paired
from relrecall.errors import RelrecallError, require_choice, warn
from relrecall.options import documented
from relrecall.options.recall import PairingOptions
from relrecall.options.tracing import SimilarityOptions
from relrecall.plurals import counted
from relrecall.probing.evaluation.episodic import Episodic
from relrecall.results.pairing import DIFFERENCES, By, Measures, changes, differences, lined_up, mean_curves
from relrecall.results.result import Result, by_label, shared_settings, two_or_more
from relrecall.tracing.comparison import compare_traces
from relrecall.tracing.result import Trace
from relrecall.tracing.similarity import MetricName, Values


@documented(PairingOptions, SimilarityOptions)
def compare(
    traces: Sequence[Result] | Mapping[str, Result],
    *,
    by: By = PairingOptions.by,
    metric: MetricName = SimilarityOptions.metric,
    values: Values = SimilarityOptions.values,
) -> Any:
    """Compare results of one kind, from other models, edits, prompts or languages, with the first of them.

    Single traces give a `Comparison` of their maps, by `metric`, over the subject's rows alone; of head traces and
    other traces of one token, over the whole maps. All other results give a `Paired`.

    Args:
        traces: Two or more results, as a dict by your own names, or as a list. They may be of `knowledge`,
            `knockout`, `logit_lens`, `direct_effects`, `trace_facts`, `conflict`, `dissect`, `few_shot` or `trace`.
    """
    require_choice("by", by, ("fact", "order"))
    listed = two_or_more(
        traces,
        Result,
        "compare takes a list or a dict of two or more traces, or of other results of one kind.",
    )
    if all(isinstance(each, Trace) for each in listed):
        return compare_traces(
            listed, metric, values, list(map(str, traces)) if isinstance(traces, Mapping) else ()
        )
    if len(kinds := dict.fromkeys(type(each).__name__ for each in listed)) > 1:
        raise RelrecallError(
            f"compare takes results of one kind, and these are of several: {', '.join(kinds)}."
        )

    results = by_label(traces)
    of_episodes = _episode_differences(results, by) if isinstance(listed[0], Episodic) else None
    measured = {name: measures_of(result) for name, result in results.items()}
    paired = lined_up(measured, by)
    _warn_of_unlike(paired, listed, by)
    first, shared = next(iter(paired.values())), shared_settings(listed)
    return Paired(
        settings=shared | {"kind": next(iter(kinds)), "by": by, "curves": first.curve_title},
        differences=differences(paired) if of_episodes is None else of_episodes,
        facts=changes(paired),
        curves=mean_curves(paired),
        count=len(first.facts),
        unpaired={name: len(each.facts) - len(first.facts) for name, each in measured.items()},
        own_settings={
            name: {key: value for key, value in result.settings.items() if key not in shared}
            for name, result in results.items()
        },
    )


def _warn_of_unlike(paired: Mapping[str, Measures], results: Sequence[Result], by: By) -> None:
    first, *others = (
        each.facts.get("rival", pd.Series("", each.facts.index)).fillna("").astype(str).str.strip()
        for each in paired.values()
    )
    if by == "fact" and (count := max((other != first).sum() for other in others)):
        warn(
            f"{counted(count, 'fact has', 'facts have')} another rival in one result, or none. A rival decides which "
            "token is read and what it is set against, so a difference may come from that alone."
        )
    if by == "order" and any(
        result.settings.keys() & {"left_out", "left_out_for_rival"} for result in results
    ):
        warn(
            "Some facts were left out of these results, which may shift their rows. Check that they still correspond."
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
