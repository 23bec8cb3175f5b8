"""The consistency paper's tables, from a study's pairs and traces."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd

from relrecall.tracing.similarity import MetricName, Values, similarity, subject_map
from relrecall.tracing.trace import Trace

Key = tuple[int, int, int]  # a trace's fact, template and target token
COMPARISONS = 800


class Scorer:
    """The similarity of traces by their places; NaN where the subjects' token counts differ."""

    def __init__(self, traces: Sequence[Trace], metric: MetricName, values: Values) -> None:
        self.traces, self._metric = traces, metric
        self.maps = [subject_map(each, values) for each in traces]

    def __call__(self, pairs: Iterable[Sequence[int]]) -> np.ndarray:
        both = ((self.maps[first], self.maps[second]) for first, second in pairs)
        return np.array(
            [similarity(a, b, metric=self._metric) if a.shape == b.shape else np.nan for a, b in both]
        )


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
    return pairs.loc[pairs["traced"], "target"].value_counts().rename("pairs").reset_index()


def peak_tokens(traces: Sequence[Trace]) -> pd.DataFrame:
    """Figure 8: which subject token (from 1) has the largest indirect effect, summed over layers."""
    peaks = [(len(values), int(values.sum(1).argmax()) + 1) for values in map(subject_map, traces)]
    table = pd.DataFrame(peaks, columns=["subject_tokens", "peak_token"])
    return table.value_counts().rename("traces").sort_index().reset_index()


def fact_similarity(keys: Sequence[Key], score: Scorer, seed: int) -> pd.DataFrame:
    """Figure 1: paraphrases of one fact, against different subjects with equally many tokens."""
    generator, sizes = np.random.default_rng(seed), np.array([len(values) for values in score.maps])
    same = [pair for pair in _within(keys, (0, 2)) if sizes[pair[0]] == sizes[pair[1]]]
    same = [same[place] for place in generator.permutation(len(same))[:COMPARISONS]]
    # Each different-fact pair keeps one trace of a same-fact pair, so both have the same subject lengths.
    subjects = np.array([each.subject for each in score.traces])
    different = {
        tuple(sorted((first, int(generator.choice(others)))))
        for first, _ in same
        if len(others := np.flatnonzero((sizes == sizes[first]) & (subjects != subjects[first])))
    }
    table = pd.DataFrame([*same, *sorted(different)], columns=["first", "second"], dtype=int)
    return table.assign(
        same_fact=table.index < len(same),
        subject_tokens=sizes[table["first"]],
        similarity=score(table.to_numpy()),
    )


def two_objects(keys: Sequence[Key], score: Scorer) -> pd.DataFrame:
    """Section 4.3: prompts on which both the top prediction and another top candidate were traced."""
    both, traces = _within(keys, (0, 1)), score.traces
    rows = [(traces[a].prompt, traces[a].target, traces[b].target) for a, b in both]
    return pd.DataFrame(rows, columns=["prompt", "first_target", "second_target"]).assign(
        similarity=score(both)
    )


def _within(keys: Sequence[Key], shared: tuple[int, int]) -> list[tuple[int, int]]:
    """Every two traces whose keys agree at the `shared` places."""
    groups = defaultdict(list)
    for place, key in enumerate(keys):
        groups[key[shared[0]], key[shared[1]]].append(place)
    return [pair for group in groups.values() for pair in itertools.combinations(group, 2)]
