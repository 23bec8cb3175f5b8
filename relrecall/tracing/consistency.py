"""The factual-consistency study: total effects first, then traces of the pairs that pass."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from relrecall.datasets.facts import Fact, Facts, as_facts
from relrecall.datasets.templates import fill
from relrecall.errors import RelrecallError
from relrecall.models.loading import load_model
from relrecall.models.model import Model
from relrecall.runs.results import Result
from relrecall.tracing import findings
from relrecall.tracing.comparison import Comparison, compare
from relrecall.tracing.corruption import noise_level
from relrecall.tracing.engine import MEMORY_BUDGET, Noise
from relrecall.tracing.plain import Kind, Restoration
from relrecall.tracing.query import Query, make_query
from relrecall.tracing.similarity import MetricName, Values, require_metric
from relrecall.tracing.study import Study
from relrecall.tracing.trace import NON_FACTUAL, THRESHOLD, Trace, make_trace, require_threshold


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Consistency(Result):
    """`pairs` has one row per paraphrase and target; its `base_trace` and `trace` index `traces`."""

    pairs: pd.DataFrame
    counts: pd.DataFrame
    fact_similarity: pd.DataFrame
    two_objects: pd.DataFrame
    traces: tuple[Trace, ...]

    def compare(self, pair: int) -> Comparison:
        """The two maps of a traced row of `pairs`."""
        if pair not in self.pairs.index[self.pairs["traced"]]:
            raise RelrecallError(f"Pair {pair} was not traced. Choose a row of pairs whose `traced` is true.")
        both = [self.traces[self.pairs.loc[pair, column]] for column in ("base_trace", "trace")]
        return compare(both, metric=self.settings["metric"], values=self.settings["values"])

    def summary(self) -> dict[str, Any]:
        return {"counts": self.counts, "overview": self.overview}

    @property
    def overview(self) -> pd.DataFrame:
        """Total effect and similarity of factual pairs, by target type and consistency."""
        return findings.overview(self.pairs)

    def tables(self) -> dict[str, pd.DataFrame]:
        return super().tables() | {
            "overview": self.overview,
            "base_prompts": findings.base_prompts(self.pairs),
            "peak_tokens": findings.peak_tokens(self.traces),
            "surviving_targets": findings.surviving_targets(self.pairs),
        }

    def __repr__(self) -> str:
        top = self.pairs[self.pairs["target_type"] == "top"]
        factual = top[top["factual"]]
        return (
            f"Consistency({len(top)} pairs; {len(factual)} have a factual top prediction, "
            f"{factual['consistent'].mean():.1%} of them consistent; {top['traced'].sum()} traced, "
            f"mean {self.settings['metric']} {top['similarity'].mean():.3f})"
        )


def consistency(
    model: Any,
    facts: Any,
    *,
    kind: Kind = "mlp",
    window: int | None = None,
    threshold: float = THRESHOLD,
    metric: MetricName = "cosine",
    values: Values = "indirect_effect",
    non_factual: Iterable[str] = (),
    noise_std: float | str | None = None,
    samples: int = 10,
    seed: int = 1,
    memory_budget: float = MEMORY_BUDGET,
    cache: bool = True,
    client: Any = None,
) -> Consistency:
    """Pair each fact's base prompt with its paraphrases, and compare their predictions and their traces.

    `non_factual` extends the list of targets to drop. `noise_std="subjects"` is ROME's noise level.
    """
    model, facts = load_model(model), as_facts(facts)
    require_metric(metric, values)
    require_threshold(threshold)
    if short := [relation or "(none)" for relation, forms in facts.templates.items() if len(forms) < 2]:
        raise RelrecallError(
            f"A pair needs two templates, and these relations have fewer: {', '.join(short[:10])}. Add some, "
            "choose others with relations=, or use trace_facts for facts that have one prompt."
        )
    restoration = Restoration.of(model, kind, window, subject_only=True)
    study = Study(
        model, Noise(noise_level(model, noise_std, facts), samples, seed), memory_budget, cache, client
    )
    extra = sorted(
        {word.strip() for word in ([non_factual] if isinstance(non_factual, str) else non_factual)}
    )
    settings = model._settings | vars(restoration) | vars(study.noise) | {"threshold": threshold}

    queries = [
        [make_query(model, *fill(form, f.subject)) for form in facts.templates[f.relation]] for f in facts
    ]
    candidates = {relation: _candidates(model, names) for relation, names in facts.objects.items()}
    effects = study.effects(
        [(own, candidates[fact.relation]) for fact, own in zip(facts, queries, strict=True)]
    )
    pairs = pd.DataFrame(
        [row for n, fact in enumerate(facts) for row in _pairs(model, facts, n, fact, queries[n], effects[n])]
    )
    pairs["factual"] = ~pairs["target"].str.strip().isin({*NON_FACTUAL, *extra})
    pairs["traced"] = pairs["factual"] & (
        pairs[["base_total_effect", "total_effect"]].min(axis=1) >= threshold
    )

    traces, places = _trace_passing(study, restoration, pairs[pairs["traced"]], queries, settings)
    for column, paraphrase in (("base_trace", 0 * pairs["paraphrase"]), ("trace", pairs["paraphrase"])):
        keys = zip(pairs["fact"], paraphrase, pairs["target_id"], strict=True)
        pairs[column] = pd.Series([places.get(key) for key in keys], dtype="Int64").where(pairs["traced"])
    score = findings.Scorer(traces, metric, values)
    pairs["similarity"] = np.nan
    pairs.loc[pairs["traced"], "similarity"] = score(
        pairs.loc[pairs["traced"], ["base_trace", "trace"]].to_numpy()
    )
    return Consistency(
        settings=settings | facts.settings | {"metric": metric, "values": values, "non_factual": extra},
        pairs=pairs.rename_axis("pair"),
        counts=findings.counts(pairs, threshold),
        fact_similarity=findings.fact_similarity(list(places), score, seed),
        two_objects=findings.two_objects(list(places), score),
        traces=tuple(traces),
    )


def _candidates(model: Model, objects: Sequence[str]) -> list[int]:
    """The objects that are one token in mid-sentence."""
    tokens = (model.tokenizer.continuation("in", f" {name}") for name in objects)
    return sorted({ids[0] for ids in tokens if len(ids) == 1})


def _pairs(
    model: Model, facts: Facts, number: int, fact: Fact, queries: list[Query], effects: list[dict[str, Any]]
) -> Iterable[dict[str, Any]]:
    base = effects[0]
    for kind, (base_clean, base_corrupted) in base["p"].items():
        target = model.tokenizer.decode([base[kind]])
        for paraphrase, own in enumerate(effects[1:], 1):
            clean, corrupted = own["p"][kind]
            yield {
                "fact": number,
                "relation": fact.relation,
                "subject": fact.subject,
                "object": fact.object,
                "subject_tokens": queries[0].n_subject,
                "paraphrase": paraphrase,
                "template": facts.templates[fact.relation][paraphrase],
                "base_prompt": queries[0].text,
                "prompt": queries[paraphrase].text,
                "target_type": kind,
                "target": target,
                "target_id": base[kind],
                "is_top": base[kind] == base["top"],
                "correct": target.strip() == fact.object,
                "prediction": None if own[kind] is None else model.tokenizer.decode([own[kind]]),
                "consistent": own[kind] == base[kind],
                "base_p_clean": base_clean,
                "base_total_effect": base_clean - base_corrupted,
                "p_clean": clean,
                "total_effect": clean - corrupted,
            }


def _trace_passing(
    study: Study,
    restoration: Restoration,
    passing: pd.DataFrame,
    queries: list[list[Query]],
    settings: dict[str, Any],
) -> tuple[list[Trace], dict[findings.Key, int]]:
    """The distinct traces that the passing pairs need, and each one's place by (fact, template, target)."""
    needed: dict[int, dict[tuple[int, int], Query]] = {}
    for fact, paraphrase, target in passing[["fact", "paraphrase", "target_id"]].to_numpy().tolist():
        for template in (0, paraphrase):
            needed.setdefault(fact, {})[template, target] = replace(queries[fact][template], target=(target,))
    found = study.traces([list(own.values()) for own in needed.values()], restoration)
    traces = {
        (fact, *key): make_trace(study.model, query, result, settings)
        for (fact, own), results in zip(needed.items(), found, strict=True)
        for (key, query), result in zip(own.items(), results, strict=True)
    }
    return list(traces.values()), {key: place for place, key in enumerate(traces)}
