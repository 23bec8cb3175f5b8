"""Does a map belong to its fact, or only to its subject?

Paraphrases share their subject's states and its noise, so their maps may be alike whatever is asked. A subject that
passes the gate in two facts can show that. One of its traces is set against four others, each of which changes one
thing: the noise, the wording, the fact or the subject.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from relrecall.questions.corruption import Noise
from relrecall.results.intervals import mean_intervals, paired_auroc
from relrecall.tracing.result import Trace
from relrecall.tracing.similarity import METRICS, MetricName, Similarities, Values
from relrecall.tracing.studies.findings import TraceKey

SEED, PARAPHRASE, OTHER_FACT, OTHER_SUBJECT = COMPARISONS = (
    "another seed",
    "a paraphrase",
    "the same subject in another fact",
    "another subject",
)


def draw_controls(pairs: pd.DataFrame, threshold: float, noise: Noise) -> dict[TraceKey, dict[str, TraceKey]]:
    """For each subject that passes in two facts, one base prompt's trace, and the trace of each comparison."""
    generator = np.random.default_rng(noise.seed)
    passing = pairs[pairs["factual"] & (pairs["base_total_effect"] >= threshold)]
    passing = passing.iloc[generator.permutation(len(passing))]
    bases = passing.drop_duplicates(["fact", "target_id"])

    def base_of(row: Any) -> TraceKey:
        return TraceKey(int(row.fact), 0, int(row.target_id))

    drawn = {}
    for subject, own in passing[passing["similarity"].notna()].groupby("subject"):
        for pair in own.itertuples():
            alike = bases[bases["subject_tokens"] == pair.subject_tokens]
            is_other_fact = (alike["relation"] != pair.relation) & (alike["target_id"] != pair.target_id)
            other_facts = alike[(alike["subject"] == subject) & is_other_fact]
            if other_facts.empty:
                continue
            base = base_of(pair)
            drawn[base] = {
                SEED: base,
                PARAPHRASE: base._replace(template=int(pair.paraphrase)),
                OTHER_FACT: base_of(other_facts.iloc[0]),
            }
            strangers = alike[(alike["subject"] != subject) & (alike["relation"] == pair.relation)]
            if len(strangers):
                stranger = base_of(strangers.iloc[generator.integers(len(strangers))])
                noise_of = None if noise.shared_noise else str(subject)  # only the subject may change
                drawn[base][OTHER_SUBJECT] = stranger._replace(noise_of=noise_of)
            break
    return drawn


def trace_controls(
    drawn: dict[TraceKey, dict[str, TraceKey]],
    traced: Callable[[Sequence[TraceKey], bool], dict[TraceKey, Trace]],
    metric: MetricName,
    values: Values,
) -> tuple[pd.DataFrame, tuple[Trace, ...]]:
    """One row for each comparison, and the traces that the rows name. `traced(keys, True)` takes another seed."""
    usual = traced([key for others in drawn.values() for key in others.values()], False)
    reseeded = traced(list(drawn), True)
    place = {key: number for number, key in enumerate(usual)}
    reseeded_place = {key: number for number, key in enumerate(reseeded, len(usual))}
    traces = (*usual.values(), *reseeded.values())
    rows = [
        {
            "subject": usual[base].subject,
            "subject_tokens": len(usual[base].subject_tokens),
            "comparison": name,
            "base_prompt": usual[base].prompt,
            "base_target": usual[base].target,
            "prompt": usual[key].prompt,
            "target": usual[key].target,
            "first": place[base],
            "second": (reseeded_place if name == SEED else place)[key],
        }
        for base, others in drawn.items()
        for name, key in others.items()
    ]
    table = pd.DataFrame(rows)
    score = Similarities(traces, metric, values)
    return table.assign(similarity=score(table[["first", "second"]].to_numpy())), traces


def control_overview(controls: pd.DataFrame, metric: MetricName) -> pd.DataFrame:
    """Each comparison's mean similarity, and the AUROC for telling a paraphrase from it, over subjects."""
    by_subject = controls.pivot(index="subject", columns="comparison", values="similarity")
    likeness = by_subject if METRICS[metric].higher_is_alike else -by_subject
    aurocs = pd.DataFrame(
        [
            (name, *paired_auroc(likeness[PARAPHRASE], likeness[name]))
            for name in (OTHER_FACT, OTHER_SUBJECT)
            if name in likeness
        ],
        columns=["comparison", "auroc", "auroc_low", "auroc_high"],
    )
    means = mean_intervals(controls, ["comparison"], "similarity", bounds=METRICS[metric].bounds)
    return means.merge(aurocs, how="left")
