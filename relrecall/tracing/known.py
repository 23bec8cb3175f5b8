"""Many facts, each traced for its own object: total effects, and ROME's maps averaged by token role."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from relrecall.datasets.facts import Fact, Facts, as_facts, base_prompt
from relrecall.models.loading import load_model
from relrecall.models.model import Model
from relrecall.runs.results import Result
from relrecall.tracing.corruption import draw_subjects, noise_level
from relrecall.tracing.engine import MEMORY_BUDGET, Noise
from relrecall.tracing.plain import Kind, Restoration
from relrecall.tracing.query import Query, make_query, target_ids
from relrecall.tracing.similarity import similarity
from relrecall.tracing.study import Study
from relrecall.tracing.trace import THRESHOLD, Trace, make_trace, require_threshold

ROLES = (
    "first subject token",
    "middle subject tokens",
    "last subject token",
    "first subsequent token",
    "further tokens",
    "last token",
)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class KnownFacts(Result):
    """`facts` has every fact's total effect. `maps` averages the indirect effects of those that pass."""

    facts: pd.DataFrame
    maps: pd.DataFrame

    def summary(self) -> dict[str, Any]:
        return {"facts": self.facts}

    def __repr__(self) -> str:
        swaps = self.facts.filter(like="agreement").mean()
        agreement = "".join(f", mean {name} {value:.3f}" for name, value in swaps.items())
        effect = self.facts["total_effect"].mean()
        sizes = f"{len(self.facts)} facts, {self.facts['traced'].sum()} traced"
        return f"KnownFacts({sizes}, mean total effect {effect:.3f}{agreement})"


def trace_facts(
    model: Any,
    facts: Any,
    *,
    kinds: Sequence[Kind] = ("resid", "mlp", "attn"),
    window: int | None = None,
    threshold: float = THRESHOLD,
    swap: bool = False,
    noise_std: float | str | None = None,
    samples: int = 10,
    seed: int = 1,
    memory_budget: float = MEMORY_BUDGET,
    cache: bool = True,
    client: Any = None,
) -> KnownFacts:
    """Measure each fact on its own prompt, or its relation's base template, and trace those that pass.

    `kinds=()` measures total effects only. `swap` also traces each fact with other subjects of its relation
    swapped in, and adds that map's cosine with the noise one.
    """
    model, facts = load_model(model), as_facts(facts)
    require_threshold(threshold)
    restorations = [Restoration.of(model, kind, window, False) for kind in np.atleast_1d(kinds).tolist()]
    study = Study(
        model, Noise(noise_level(model, noise_std, facts), samples, seed), memory_budget, cache, client
    )
    settings = model._settings | facts.settings | vars(study.noise) | {"threshold": threshold, "swap": swap}
    queries = [_query(model, facts, fact) for fact in facts]
    table = facts.to_frame().assign(prompt=[query.text for query in queries])
    table[["p_clean", "p_corrupted"]] = study.total_effects(queries)
    table["total_effect"] = table["p_clean"] - table["p_corrupted"]
    table["traced"] = (table["total_effect"] >= threshold) & bool(restorations)
    passing = table.index[table["traced"]].tolist()
    drawn = {
        n: draw_subjects(model, queries[n], facts, samples, seed, facts[n].relation) for n in passing if swap
    }
    swaps = {n: others for n, others in drawn.items() if others}

    def traced(
        numbers: Sequence[int], restoration: Restoration, others: Sequence[list[str]] = ()
    ) -> dict[int, Trace]:
        found = study.traces([[queries[n]] for n in numbers], restoration, others)
        own = settings | vars(restoration)
        return {
            n: make_trace(model, queries[n], each, own) for n, (each,) in zip(numbers, found, strict=True)
        }

    rows = []
    for restoration in restorations:
        by_corruption = {"noise": traced(passing, restoration)}
        if swap:
            by_corruption["swap"] = traced(list(swaps), restoration, list(swaps.values()))
            agreement = {
                n: similarity(each, by_corruption["noise"][n]) for n, each in by_corruption["swap"].items()
            }
            table[f"{restoration.kind}_agreement"] = pd.Series(agreement, dtype=float)
        for corruption, traces in by_corruption.items():
            for role, (mean, count) in average_by_role(list(traces.values())).items():
                rows += [
                    (corruption, restoration.kind, restoration.window, role, *cell, count)
                    for cell in enumerate(mean)
                ]
    columns = ["corruption", "kind", "window", "role", "layer", "indirect_effect", "tokens"]
    windows = {restoration.kind: restoration.window for restoration in restorations}
    return KnownFacts(
        settings=settings | {"windows": windows}, facts=table, maps=pd.DataFrame(rows, columns=columns)
    )


def average_by_role(traces: Sequence[Trace]) -> dict[str, tuple[np.ndarray, int]]:
    """Each role's mean row, and how many tokens had it. As in ROME, one token can have two roles."""
    rows: dict[str, list[np.ndarray]] = {role: [] for role in ROLES}
    for each in traces:
        start, end = each.subject_range
        effect = each.indirect_effect.numpy()
        subject, after = effect[start:end], effect[end:]
        parts = (subject[:1], subject[1:-1], subject[-1:], after[:1], after[1:-1], effect[-1:])
        for role, part in zip(ROLES, parts, strict=True):
            rows[role].extend(part)
    return {role: (np.mean(own, axis=0), len(own)) for role, own in rows.items() if own}


def _query(model: Model, facts: Facts, fact: Fact) -> Query:
    query = make_query(model, *base_prompt(facts, fact))
    return replace(query, target=target_ids(model, query.text, fact.object))
