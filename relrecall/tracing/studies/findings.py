"""The consistency paper's tables, from a study's pairs and traces."""

import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from relrecall.results.intervals import Bounds, mean_intervals
from relrecall.tracing.result import Trace
from relrecall.tracing.similarity import Similarities, subject_map

COMPARISONS = 800
FEWEST_COMPARED = 4  # subjects, for an interval. Fewer share nearly all their comparisons.


class TraceKey(NamedTuple):
    fact: int
    template: int  # 0 is the base one
    target: int  # a token
    noise_of: str | None = None  # the subject whose draws it gets, if that is not its own


def counts(pairs: pd.DataFrame, threshold: float) -> pd.DataFrame:
    """How many pairs each filter leaves (Tables 1 and 2)."""
    steps = pairs.assign(
        base_passes=pairs["factual"] & (pairs["base_total_effect"] >= threshold),
        traced_consistent=pairs["traced"] & pairs["consistent"],
    )
    table = steps.groupby(["target_type", "relation"], sort=False).agg(
        templates=("paraphrase", lambda numbers: numbers.nunique() + 1),
        subjects=("fact", "nunique"),
        pairs=("fact", "size"),
        **{step: (step, "sum") for step in ("factual", "base_passes", "traced", "traced_consistent")},
        compared=("similarity", "count"),
    )
    return table.reset_index().sort_values("target_type", ascending=False, kind="stable", ignore_index=True)


def steps(pairs: pd.DataFrame, threshold: float) -> pd.DataFrame:
    """What becomes of every pair, under each type of target. Each row's `left` is the one above, less its `dropped`."""
    n_pairs = int((pairs["target_type"] == "top").sum())
    columns: dict[str, np.ndarray] = {}
    for target_type in ("top", "candidate"):
        own = pairs[pairs["target_type"] == target_type]
        base_passes = own["factual"] & (own["base_total_effect"] >= threshold)
        left = np.array(
            [
                n_pairs,
                len(own),
                own["factual"].sum(),
                base_passes.sum(),
                own["traced"].sum(),
                own["similarity"].count(),
            ]
        )
        columns |= {f"{target_type}_dropped": -np.diff(left, prepend=n_pairs), f"{target_type}_left": left}
    reasons = [
        "",
        "the base prompt has no such target: none of its top 10 tokens is a whole object of the relation",
        "the target is on the list of words that state no fact",
        "the base prompt's total effect is under the threshold",
        "the paraphrase's total effect is under the threshold",
        "the two maps cannot be compared, as the subject splits into other tokens",
    ]
    return pd.DataFrame(
        {
            "step": ["pairs", "has a target", "factual", "base_passes", "traced", "compared"],
            "why_dropped": reasons,
        }
        | columns
    )


def factual_targets(pairs: pd.DataFrame) -> pd.DataFrame:
    """The top predictions that count as factual, commonest first."""
    top = pairs[(pairs["target_type"] == "top") & pairs["factual"]]
    by_target = top.groupby("target").agg(
        pairs=("fact", "size"), correct=("correct", "sum"), traced=("traced", "sum")
    )
    return by_target.sort_values("pairs", ascending=False, kind="stable").reset_index()


def overview(pairs: pd.DataFrame) -> pd.DataFrame:
    """Figures 2, 3 and 9 in numbers."""
    groups = pairs[pairs["factual"]].groupby(["target_type", "consistent"])
    table = groups.agg(
        pairs=("fact", "size"),
        mean_total_effect=("total_effect", "mean"),
        traced=("traced", "sum"),
        mean_similarity=("similarity", "mean"),
    )
    return table.sort_index(ascending=False).reset_index()


def base_prompts(pairs: pd.DataFrame) -> pd.DataFrame:
    """Figure 6: top predictions, and top candidates that are not the top prediction."""
    base = pairs.drop_duplicates(["fact", "target_type"])
    columns = [
        "relation",
        "base_prompt",
        "object",
        "target_type",
        "target",
        "factual",
        "correct",
        "base_total_effect",
    ]
    return base.loc[(base["target_type"] == "top") | ~base["is_top"], columns].reset_index(drop=True)


def surviving_targets(pairs: pd.DataFrame) -> pd.DataFrame:
    """What is left after the filters, commonest first: look here for words to add to `non_factual`."""
    traced = pairs[pairs["traced"]].drop_duplicates(
        ["fact", "paraphrase", "target"]
    )  # it may be of both types
    return traced["target"].value_counts().rename("pairs").reset_index()


def peak_tokens(traces: Sequence[Trace]) -> pd.DataFrame:
    """Figure 8: which subject token (from 1) has the largest indirect effect, summed over layers."""
    peaks = [(len(effects), int(effects.sum(1).argmax()) + 1) for effects in map(subject_map, traces)]
    table = pd.DataFrame(peaks, columns=["subject_tokens", "peak_token"])
    return table.value_counts().rename("traces").sort_index().reset_index()


def draw_comparisons(traces: Mapping[TraceKey, Trace], seed: int, *, one_partner: bool) -> pd.DataFrame:
    """Figure 1: paraphrases of one fact, and different subjects with equally many tokens, by their traces' places.

    With `one_partner`, all of a subject's traces are set against the same `second` one.
    """
    generator = np.random.default_rng(seed)
    lengths = np.array([len(trace.rows) for trace in traces.values()])
    subjects = np.array([trace.subject for trace in traces.values()])

    paraphrases = _pairs_alike((key.fact, key.target) for key in traces)
    same = [(first, second) for first, second in paraphrases if lengths[first] == lengths[second]]
    same = [same[place] for place in generator.permutation(len(same))[:COMPARISONS]]
    # Each different-fact pair keeps one trace of a same-fact pair, so both have the same subject lengths.
    different = set()
    partners: dict[tuple[str, int], int] = {}
    for first, _ in same:
        others = np.flatnonzero((lengths == lengths[first]) & (subjects != subjects[first]))
        if len(others):
            second = int(generator.choice(others))
            partner = partners.setdefault((subjects[first], lengths[first]), second)
            different.add((first, partner) if one_partner else (min(first, second), max(first, second)))

    table = pd.DataFrame([*same, *sorted(different)], columns=["first", "second"], dtype=int)
    return table.assign(same_fact=table.index < len(same), subject_tokens=lengths[table["first"]])


def similarity_by_length(compared: pd.DataFrame, subjects: Sequence[str], bounds: Bounds) -> pd.DataFrame:
    """The means of `fact_similarity`, with 95% intervals over the `subjects` of the traces.

    A comparison of different facts rests on two subjects, so it stands in the cluster of each. A subject moves the
    mean by both its places, which doubles the interval: as much as four clusterings do.
    """
    both = pd.concat(
        compared.assign(subject=[subjects[place] for place in compared[side]]) for side in ("first", "second")
    )
    by, tables = ["same_fact", "subject_tokens"], []
    for (is_same, _), rows in both.groupby(by):
        mean = mean_intervals(
            rows, by, "similarity", [rows["subject"]] * (1 if is_same else 4), bounds=bounds
        )
        if not is_same and rows["subject"].nunique() < FEWEST_COMPARED:
            mean[["low", "high"]] = np.nan
        tables.append(mean.drop(columns="count"))
    return pd.concat(tables).sort_values(by, ascending=[False, True], ignore_index=True)


def two_objects(keys: Sequence[TraceKey], score: Similarities) -> pd.DataFrame:
    """Section 4.3: prompts on which both the top prediction and another top candidate were traced."""
    on_one_prompt, traces = _pairs_alike((key.fact, key.template) for key in keys), score.traces
    rows = [
        (traces[first].prompt, traces[first].target, traces[second].target) for first, second in on_one_prompt
    ]
    table = pd.DataFrame(rows, columns=["prompt", "first_target", "second_target"])
    return table.assign(similarity=score(on_one_prompt))


def _pairs_alike(marks: Iterable[Hashable]) -> list[tuple[int, int]]:
    """Every two places whose marks are equal."""
    places = defaultdict(list)
    for place, mark in enumerate(marks):
        places[mark].append(place)
    return [pair for group in places.values() for pair in itertools.combinations(group, 2)]
