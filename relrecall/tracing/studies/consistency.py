"""The factual-consistency study: total effects first, then traces of the pairs that pass."""

import functools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from relrecall.datasets.fact_sources import FactsLike
from relrecall.datasets.facts import Facts, with_omissions, with_one_object
from relrecall.datasets.templates import fill, spaced_in
from relrecall.errors import RelrecallError, require_choice, warn
from relrecall.models.analysis import analysis
from relrecall.models.load import ModelLike, load_runner
from relrecall.network.runner import Runner
from relrecall.network.running.tokenizer import Bos
from relrecall.options import NotGiven
from relrecall.options.general import MemoryOptions, MentionOptions, RunningOptions
from relrecall.options.recall import ContextOptions
from relrecall.options.tracing import ConsistencyOptions, NoiseOptions, PairOptions, RestoringOptions
from relrecall.questions.corruption import Noise
from relrecall.questions.framing import Chat, Framing, Occurrence
from relrecall.questions.question import Question
from relrecall.questions.resuming import Run
from relrecall.questions.targets import require_answer_next, spaced_answer, target_ids
from relrecall.runs.jobs import Client
from relrecall.tracing.gate import NON_FACTUAL, require_threshold, warn_of_rounding
from relrecall.tracing.restoring.restoration import KINDS, Case, Kind, Restoration
from relrecall.tracing.result import Trace, make_trace
from relrecall.tracing.similarity import MetricName, Similarities, Values, require_metric
from relrecall.tracing.studies import findings
from relrecall.tracing.studies.consistency_result import Consistency
from relrecall.tracing.studies.controls import draw_controls, trace_controls
from relrecall.tracing.studies.findings import TraceKey
from relrecall.tracing.studies.study import NO_TOKEN, Effects, Paraphrases, Study


@analysis(
    ContextOptions,
    ConsistencyOptions,
    PairOptions,
    NoiseOptions,
    RestoringOptions,
    MentionOptions,
    MemoryOptions,
    RunningOptions,
)
def consistency(
    model: ModelLike,
    facts: FactsLike,
    *,
    context: bool = ContextOptions.context,
    kind: Kind = ConsistencyOptions.kind,
    window: int | None = RestoringOptions.window,
    threshold: float = NoiseOptions.threshold,
    metric: MetricName = ConsistencyOptions.metric,
    values: Values = ConsistencyOptions.values,
    non_factual: Iterable[str] = PairOptions.non_factual,
    noise_std: float | str | None = NoiseOptions.noise_std,
    samples: int = NoiseOptions.samples,
    seed: int = NoiseOptions.seed,
    shared_noise: bool | None = NoiseOptions.shared_noise,
    memory_budget: float | None = MemoryOptions.memory_budget,
    cache: bool = RunningOptions.cache,
    client: Client | None = RunningOptions.client,
    bos: Bos | NotGiven = MentionOptions.bos,
    chat: Chat | NotGiven = MentionOptions.chat,
    occurrence: Occurrence = MentionOptions.occurrence,
) -> Consistency:
    """Pair each fact's base prompt with its paraphrases, and compare their predictions and their traces.

    Where a subject passes the gate in two relations, `controls` also shows whether its maps tell its facts apart.

    A template that spaces its object otherwise than the base one is left out, as no token fits both. A pair whose
    subject splits into different numbers of tokens gets no similarity. Where the model only begins an object of
    several tokens, the columns `correct` and `paraphrase_correct` are missing.

    Args:
        model: A `Model`, or anything that `load_model` takes.
        facts: `Facts`, or anything that `load_facts` takes. Those with several objects are left out, and counted.
            Each relation needs two templates or more.
    """
    runner = load_runner(model)
    framing = Framing.of(runner, bos, chat, occurrence, context)
    facts = _spaced_alike(with_one_object(framing.facts(facts)))
    require_metric(metric, values)
    require_threshold(threshold)
    _require_paraphrases(facts)
    require_choice("kind", kind, KINDS)
    restoration = Restoration.of(runner.n_layers, kind, window, subject_only=True)
    dropped_words = sorted(
        {word.strip() for word in ([non_factual] if isinstance(non_factual, str) else non_factual)}
    )
    paraphrases = _paraphrases(runner, facts, framing)
    bases = [fact.questions[0] for fact in paraphrases]
    noise = Noise.of(runner, bases, noise_std, samples, seed, False if shared_noise is None else shared_noise)
    study = Study(Run(runner, cache, client), noise, memory_budget)
    settings = runner.settings | restoration.settings | vars(noise) | {"threshold": threshold}
    settings |= framing.settings(runner, bases[0])

    rows = [
        row
        for number, effects in enumerate(study.effects(paraphrases))
        for row in _pairs_of_fact(runner, facts, number, paraphrases[number].questions, effects)
    ]
    pairs = pd.DataFrame(rows).rename_axis("pair")
    pairs = pairs.astype(
        {name: "boolean" for name in ("correct", "paraphrase_correct") if pairs[name].hasnans}
    )
    is_dropped = pairs["target"].str.strip().isin({*NON_FACTUAL, *dropped_words})
    pairs["factual"] = ~is_dropped & ~pairs["target"].str.isspace()
    pairs["traced"] = pairs["factual"] & (
        pairs[["base_total_effect", "total_effect"]].min(axis=1) >= threshold
    )
    warn_of_rounding(runner, *_gated_probabilities(pairs), threshold)

    traced = _TraceMaker(study, restoration, paraphrases, threshold, settings)
    passing = pairs[pairs["traced"]]
    keys = {"base_trace": _keys(passing.assign(paraphrase=0)), "trace": _keys(passing)}
    needed = [key for both in zip(*keys.values(), strict=True) for key in both]
    traces = traced(needed)
    place_of = {key: place for place, key in enumerate(traces)}
    for column, column_keys in keys.items():
        pairs[column] = pd.Series([place_of[key] for key in column_keys], index=passing.index, dtype="Int64")
    compared, partners = _fact_comparisons(traces, traced, noise)
    all_traces = (*traces.values(), *partners)
    score = Similarities(all_traces, metric, values)
    pairs["similarity"] = pd.Series(
        score(pairs.loc[passing.index, list(keys)].to_numpy()), index=passing.index
    )
    drawn = draw_controls(pairs, threshold, noise)
    controls, control_traces = trace_controls(drawn, traced, metric, values) if drawn else (None, ())

    return Consistency(
        settings=settings
        | facts.settings
        | {"metric": metric, "values": values, "non_factual": dropped_words},
        pairs=pairs,
        counts=findings.counts(pairs, threshold),
        fact_similarity=compared.assign(similarity=score(compared[["first", "second"]].to_numpy())),
        two_objects=findings.two_objects(list(traces), score),
        traces=all_traces,
        threshold=threshold,
        metric=metric,
        values=values,
        controls=controls,
        control_traces=control_traces,
    )


def _require_paraphrases(facts: Facts) -> None:
    if short := [
        relation or "(none)" for relation, templates in facts.templates.items() if len(templates) < 2
    ]:
        raise RelrecallError(
            f"A pair needs two templates, and these relations have fewer: {', '.join(short[:10])}. Add some, "
            "choose others with relations=, or use trace_facts for facts that have one prompt."
        )


def _spaced_alike(facts: Facts) -> Facts:
    """Without the templates that space the object otherwise than the base one, as no token would fit both."""

    def spacing(template: str) -> str:
        return spaced_in(template, fill(template, "subject")[0], "object")

    alike = {
        relation: tuple(template for template in templates if spacing(template) == spacing(templates[0]))
        for relation, templates in facts.templates.items()
    }
    why = "spaces its object otherwise than the base one"
    omissions = Counter(
        {(name, "templates", why): len(facts.templates[name]) - len(kept) for name, kept in alike.items()}
    )
    if not omissions.total():
        return facts
    warn(f"The study compares tokens, so a template is left out if it {why}. That drops {omissions.total()}.")
    return with_omissions(replace(facts, templates=alike), omissions)


def _paraphrases(runner: Runner, facts: Facts, framing: Framing) -> list[Paraphrases]:
    @functools.cache
    def single_tokens(objects: tuple[str, ...], is_spaced: bool) -> list[int]:
        before, space = ("in", " ") if is_spaced else ("\n", "")
        tokenised = (runner.tokenizer.continuation(before, space + name) for name in objects)
        return sorted({ids[0] for ids in tokenised if len(ids) == 1})

    paraphrases = []
    for fact in facts:
        questions = framing.of_fact(runner, facts, replace(fact, prompt=None))
        require_answer_next(questions[0])
        is_spaced = spaced_answer(questions[0], "object").startswith(" ")
        paraphrases.append(
            Paraphrases(questions, single_tokens(fact.candidates or facts.objects[fact.relation], is_spaced))
        )
    runner.warn_of_idle_edits([question.path() for fact in paraphrases for question in fact.questions])
    return paraphrases


def _pairs_of_fact(
    runner: Runner, facts: Facts, number: int, questions: Sequence[Question], effects: Effects
) -> Iterator[dict[str, Any]]:
    fact, base = facts[number], questions[0]
    names = (fact.object, *fact.aliases)
    beginnings = {ids[0] for name in names if len(ids := target_ids(runner, base, name)) > 1}

    def is_correct(token: int) -> bool | None:
        """None for a token that only begins the object, as the rest is not followed."""
        if token != NO_TOKEN and runner.tokenizer.decode([token]).strip() in names:
            return True
        return None if token in beginnings else False

    for column, target_type in enumerate(("top", "candidate")):
        predictions, p_clean, p_corrupted = (part[:, column].tolist() for part in effects)
        if predictions[0] == NO_TOKEN:
            continue
        texts = [None if token == NO_TOKEN else runner.tokenizer.decode([token]) for token in predictions]
        for paraphrase, question in enumerate(questions[1:], 1):
            yield {
                "fact": number,
                "relation": fact.relation,
                "subject": fact.subject,
                "object": fact.object,
                "subject_tokens": len(base.subject_tokens),
                "paraphrase": paraphrase,
                "template": question.template,
                "base_prompt": base.text,
                "prompt": question.text,
                "target_type": target_type,
                "target": texts[0],
                "target_id": predictions[0],
                "is_top": predictions[0] == int(effects.predictions[0, 0]),
                "correct": is_correct(predictions[0]),
                "prediction": texts[paraphrase],
                "paraphrase_correct": is_correct(predictions[paraphrase]),
                "consistent": predictions[paraphrase] == predictions[0],
                "base_p_clean": p_clean[0],
                "base_total_effect": p_clean[0] - p_corrupted[0],
                "p_clean": p_clean[paraphrase],
                "total_effect": p_clean[paraphrase] - p_corrupted[paraphrase],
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


@dataclass(frozen=True)
class _TraceMaker:
    """Makes each trace once, under the study's seed or the next."""

    study: Study
    restoration: Restoration
    paraphrases: Sequence[Paraphrases]
    threshold: float
    settings: dict[str, Any]
    made: dict[tuple[TraceKey, bool], Trace] = field(default_factory=dict)

    def __call__(self, keys: Sequence[TraceKey], is_reseeded: bool = False) -> dict[TraceKey, Trace]:
        """The distinct traces among `keys`, fact by fact."""
        distinct = sorted(dict.fromkeys(keys), key=lambda key: key.fact)
        missing = [key for key in distinct if (key, is_reseeded) not in self.made]
        noise = replace(self.study.noise, seed=(self.study.noise.seed + is_reseeded) % 2**32)
        questions = [
            replace(self.paraphrases[key.fact].questions[key.template], target=(key.target,))
            for key in missing
        ]
        cases = [
            Case(question, noise_of=key.noise_of) for key, question in zip(missing, questions, strict=True)
        ]
        by_case = replace(self.study, noise=noise).traces(cases, self.restoration)
        runner, settings = self.study.run.runner, self.settings | vars(noise)
        for key, question, runs in zip(missing, questions, by_case, strict=True):
            self.made[key, is_reseeded] = make_trace(
                runner, question, self.restoration, runs, settings, "probability", self.threshold
            )
        return {key: self.made[key, is_reseeded] for key in distinct}


def _fact_comparisons(
    traces: dict[TraceKey, Trace], traced: _TraceMaker, noise: Noise
) -> tuple[pd.DataFrame, list[Trace]]:
    """The pairs of `fact_similarity`, and the further traces that they name.

    Paraphrases share their draws. So must two different facts, or the noise would widen the gap between the groups.
    """
    compared = findings.draw_comparisons(traces, noise.seed, one_partner=not noise.shared_noise)
    if noise.shared_noise:
        return compared, []
    keys, is_different = list(traces), ~compared["same_fact"]
    wanted = [
        keys[second]._replace(noise_of=traces[keys[first]].subject)
        for first, second in compared.loc[is_different, ["first", "second"]].to_numpy()
    ]
    partners = traced(wanted)
    place_of = {key: place for place, key in enumerate(partners, len(traces))}
    compared.loc[is_different, "second"] = np.array([place_of[key] for key in wanted], dtype=int)
    return compared, list(partners.values())
