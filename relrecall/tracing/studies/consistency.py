"""The factual-consistency study: total effects first, then traces of the pairs that pass."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from relrecall.datasets.fact_sources import as_facts
from relrecall.datasets.facts import Facts, with_one_object
from relrecall.datasets.templates import fill
from relrecall.errors import RelrecallError, require_choice
from relrecall.models.load import load_runner
from relrecall.models.runner import Runner
from relrecall.questions.corruption import Noise, noise_level
from relrecall.questions.framing import Framing, Occurrence
from relrecall.questions.query import Query
from relrecall.results.intervals import if_defined
from relrecall.results.result import Page, Result
from relrecall.tracing.comparison import Comparison, compare
from relrecall.tracing.engine.paths import MEMORY_BUDGET
from relrecall.tracing.engine.restoration import KINDS, Kind, Restoration
from relrecall.tracing.gate import NON_FACTUAL, THRESHOLD, require_threshold, warn_of_rounding
from relrecall.tracing.result import Trace, make_trace
from relrecall.tracing.similarity import MetricName, Scorer, Values, require_metric
from relrecall.tracing.studies import findings
from relrecall.tracing.studies.consistency_page import consistency_page
from relrecall.tracing.studies.findings import TraceKey
from relrecall.tracing.studies.study import Effect, Paraphrases, Study, warn_of_unused_window


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Consistency(Result):
    """Whether paraphrases of a fact get the same answer, and by the same route.

    Attributes:
        pairs: One row per paraphrase and type of target. `target` is the base prompt's answer, and `correct`
            says whether that is the fact's object. `prediction` is the paraphrase's own answer, and
            `paraphrase_correct` says the same of it. `p_clean` and `total_effect` are the target's on the
            paraphrase. `base_trace` and `trace` are places in `traces`.
        counts: How many pairs each filter leaves, by type of target and relation.
        fact_similarity: The similarity of drawn pairs of traces, of one fact or of different ones.
        two_objects: The similarity of two targets' traces on one prompt.
        traces: Every trace that was needed, over the subject's tokens.
    """

    pairs: pd.DataFrame
    counts: pd.DataFrame
    fact_similarity: pd.DataFrame
    two_objects: pd.DataFrame
    traces: tuple[Trace, ...]

    def __post_init__(self) -> None:
        if "paraphrase_correct" not in self.pairs:  # derived here, so that older saved studies have it too
            answers = self.pairs["prediction"].fillna("").str.strip()
            object.__setattr__(
                self, "pairs", self.pairs.assign(paraphrase_correct=answers == self.pairs["object"])
            )

    @property
    def overview(self) -> pd.DataFrame:
        """Total effect and similarity of factual pairs, by target type and consistency."""
        return findings.overview(self.pairs)

    def compare(self, pair: int) -> Comparison:
        """The two maps of a pair.

        Args:
            pair: The index of a row of `pairs` that was traced.
        """
        if pair not in self.pairs.index[self.pairs["traced"]]:
            raise RelrecallError(f"Pair {pair} was not traced. Choose a row of pairs whose `traced` is true.")
        both = [self.traces[self.pairs.loc[pair, column]] for column in ("base_trace", "trace")]
        return compare(both, metric=self.settings["metric"], values=self.settings["values"])

    def summary(self) -> dict[str, Any]:
        return {"counts": self.counts, "overview": self.overview}

    def tables(self) -> dict[str, pd.DataFrame]:
        return super().tables() | {
            "steps": findings.steps(self.pairs, self.settings["threshold"]),
            "factual_targets": findings.factual_targets(self.pairs),
            "overview": self.overview,
            "base_prompts": findings.base_prompts(self.pairs),
            "peak_tokens": findings.peak_tokens(self.traces),
            "surviving_targets": findings.surviving_targets(self.pairs),
        }

    def page(self) -> Page:
        return consistency_page(self.tables(), self.settings)

    def __repr__(self) -> str:
        top = self.pairs[self.pairs["target_type"] == "top"]
        factual = top[top["factual"]]
        consistent = f", {factual['consistent'].mean():.1%} of them consistent" if len(factual) else ""
        return (
            f"Consistency({len(top)} pairs; {len(factual)} have a factual top prediction{consistent}; "
            f"{top['traced'].sum()} traced, "
            f"mean {self.settings['metric']} {if_defined(top['similarity'].mean(), '.3f')})"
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
    bos: bool | None = None,
    chat: bool | str = False,
    occurrence: Occurrence = None,
) -> Consistency:
    """Pair each fact's base prompt with its paraphrases, and compare their predictions and their traces.

    Args:
        model: A `Model`, or anything that `load_model` takes.
        facts: `Facts`, or anything that `load_facts` takes. Those with several objects are left out, and counted.
            Each relation needs two templates or more.
        kind: The states to restore: "mlp", "attn" or "resid".
        window: How many layers of "mlp" or "attn" to restore at once, as in `trace`.
        threshold: The total effect that both prompts of a pair must reach to be traced.
        metric: How two maps are compared, as in `similarity`.
        values: The maps to compare: "indirect_effect" or "p_restored".
        non_factual: Targets to drop, besides the paper's.
        noise_std: As in `trace`; or "subjects", for three standard deviations of the subjects' embeddings.
        samples: How many draws of noise to average over.
        seed: The seed of the noise, and of the pairs drawn for `fact_similarity`.
        memory_budget: The most bytes of activations to hold.
        cache: Keep finished work, and reuse what was kept.
        client: A Dask client, to spread the subjects over its workers.
        bos: True puts a BOS first if the tokenizer has one, False leaves it out, and None follows the tokenizer.
        chat: True makes the prompt a user's turn, in the model's chat template. A text is the user's turn, and
            the prompt then opens the assistant's.
        occurrence: "all" corrupts every mention of a subject, not only the one that the fact means.
    """
    framing = Framing(bos, chat, occurrence)
    runner, facts = load_runner(model), with_one_object(as_facts(facts))
    require_metric(metric, values)
    require_threshold(threshold)
    _require_paraphrases(facts)
    require_choice("kind", kind, KINDS)
    restoration = Restoration.of(runner.n_layers, kind, window, subject_only=True)
    warn_of_unused_window([kind], window)
    dropped_words = sorted(
        {word.strip() for word in ([non_factual] if isinstance(non_factual, str) else non_factual)}
    )
    noise = Noise(noise_level(runner, noise_std, facts), samples, seed)
    study = Study(runner, noise, memory_budget, cache, client)
    paraphrases = _paraphrases(runner, facts, framing)
    settings = runner.settings | restoration.settings | vars(noise) | {"threshold": threshold}
    settings |= framing.settings(runner, paraphrases[0].queries[0])

    rows = [
        row
        for number, effects in enumerate(study.effects(paraphrases))
        for row in _pairs_of_fact(runner, facts, number, paraphrases[number].queries, effects)
    ]
    pairs = pd.DataFrame(rows).rename_axis("pair")
    pairs["factual"] = ~pairs["target"].str.strip().isin({*NON_FACTUAL, *dropped_words})
    pairs["traced"] = pairs["factual"] & (
        pairs[["base_total_effect", "total_effect"]].min(axis=1) >= threshold
    )
    warn_of_rounding(runner, *_gated_probabilities(pairs), threshold)

    passing = pairs[pairs["traced"]]
    keys = {"base_trace": _keys(passing.assign(paraphrase=0)), "trace": _keys(passing)}
    needed = [key for both in zip(*keys.values(), strict=True) for key in both]
    traces = _traces(study, restoration, needed, paraphrases, settings)
    place_of = {key: place for place, key in enumerate(traces)}
    for column, column_keys in keys.items():
        pairs[column] = pd.Series([place_of[key] for key in column_keys], index=passing.index, dtype="Int64")
    score = Scorer(list(traces.values()), metric, values)
    pairs["similarity"] = pd.Series(
        score(pairs.loc[passing.index, list(keys)].to_numpy()), index=passing.index
    )

    return Consistency(
        settings=settings
        | facts.settings
        | {"metric": metric, "values": values, "non_factual": dropped_words},
        pairs=pairs,
        counts=findings.counts(pairs, threshold),
        fact_similarity=findings.fact_similarity(list(traces), score, seed),
        two_objects=findings.two_objects(list(traces), score),
        traces=tuple(traces.values()),
    )


def _require_paraphrases(facts: Facts) -> None:
    if short := [
        relation or "(none)" for relation, templates in facts.templates.items() if len(templates) < 2
    ]:
        raise RelrecallError(
            f"A pair needs two templates, and these relations have fewer: {', '.join(short[:10])}. Add some, "
            "choose others with relations=, or use trace_facts for facts that have one prompt."
        )


def _paraphrases(runner: Runner, facts: Facts, framing: Framing) -> list[Paraphrases]:
    opens_a_turn = framing.chat is True
    candidates = {
        relation: _single_tokens(runner, objects, opens_a_turn) for relation, objects in facts.objects.items()
    }
    return [
        Paraphrases(
            [
                framing.located(runner, *fill(template, fact.subject))
                for template in facts.templates[fact.relation]
            ],
            candidates[fact.relation],
        )
        for fact in facts
    ]


def _single_tokens(runner: Runner, objects: Sequence[str], opens_a_turn: bool) -> list[int]:
    """The objects that are one token, in mid-sentence or at a turn's start."""
    before, space = ("\n", "") if opens_a_turn else ("in", " ")
    tokenised = (runner.tokenizer.continuation(before, space + name) for name in objects)
    return sorted({ids[0] for ids in tokenised if len(ids) == 1})


def _pairs_of_fact(
    runner: Runner, facts: Facts, number: int, queries: Sequence[Query], effects: list[dict[str, Effect]]
) -> Iterator[dict[str, Any]]:
    def text_of(token: int | None) -> str | None:
        return None if token is None else runner.tokenizer.decode([token])

    fact = facts[number]
    for target_type, base in effects[0].items():
        target = str(text_of(base.prediction))
        for paraphrase in range(1, len(queries)):
            effect = effects[paraphrase][target_type]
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
                "target_type": target_type,
                "target": target,
                "target_id": base.prediction,
                "is_top": base.prediction == effects[0]["top"].prediction,
                "correct": target.strip() == fact.object,
                "prediction": text_of(effect.prediction),
                "consistent": effect.prediction == base.prediction,
                "base_p_clean": base.p_clean,
                "base_total_effect": base.p_clean - base.p_corrupted,
                "p_clean": effect.p_clean,
                "total_effect": effect.p_clean - effect.p_corrupted,
            }


def _gated_probabilities(pairs: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    """The clean and corrupted probabilities of each distinct prompt and factual target."""
    factual = pairs[pairs["factual"]]
    base = factual.drop_duplicates(["fact", "target_id"])
    others = factual.drop_duplicates(["fact", "paraphrase", "target_id"])
    p_clean = np.concatenate([base["base_p_clean"], others["p_clean"]])
    return p_clean, p_clean - np.concatenate([base["base_total_effect"], others["total_effect"]])


def _keys(pairs: pd.DataFrame) -> list[TraceKey]:
    return [TraceKey(*row) for row in pairs[["fact", "paraphrase", "target_id"]].to_numpy().tolist()]


def _traces(
    study: Study,
    restoration: Restoration,
    keys: Sequence[TraceKey],
    paraphrases: Sequence[Paraphrases],
    settings: dict[str, Any],
) -> dict[TraceKey, Trace]:
    """The distinct traces among `keys`, fact by fact."""
    by_fact: dict[int, dict[TraceKey, Query]] = defaultdict(dict)
    for key in keys:
        by_fact[key.fact][key] = replace(paraphrases[key.fact].queries[key.template], target=(key.target,))
    results = study.traces([list(queries.values()) for queries in by_fact.values()], restoration)
    in_order = [item for queries in by_fact.values() for item in queries.items()]
    return {
        key: make_trace(study.runner, query, restoration, runs, settings)
        for (key, query), runs in zip(in_order, results, strict=True)
    }
