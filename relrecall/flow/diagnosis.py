"""Why is a fact wrong? Known facts of its relation show what a well-posed prompt is, and test the subject in it.

The order of the tests matters. An answer that led at some layer was extracted, whatever else is true. If it was
not, but other prompts bring it out, the subject has it and this prompt fails to ask. If prompts that work for
known subjects do not bring it out either, the subject lacks it.
"""

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from relrecall.datasets.fact_sources import as_facts
from relrecall.datasets.facts import Fact, Facts, all_prompts, base_prompt, right_objects
from relrecall.datasets.templates import fill, spaced
from relrecall.errors import RelrecallError, require_count
from relrecall.flow.logit_lens import read_lens
from relrecall.flow.resuming import Run
from relrecall.knowledge_scores.answers import Answer, Question, answer_questions
from relrecall.knowledge_scores.asking import PROMPTS_PER_JOB
from relrecall.models.load import load_runner
from relrecall.questions.framing import Framing, describe_framing
from relrecall.questions.query import target_ids, with_target
from relrecall.results.phrases import counted, describe_model
from relrecall.results.result import Page, Result
from relrecall.views.blocks import Bars, Lead, Table

LACKING, UNPOSED, OUTVOTED, UNCLEAR = CAUSES = (
    "subject lacks the attribute",
    "prompt fails to pose the relation",
    "extracted, then outvoted",
    "unclear",
)
TEMPLATES, DEMONSTRATIONS, CONTROLS = 3, 4, 3  # at most, for each fact
NEAR = 3  # a rank up to this is too close to call
RELIABLE = 0.5  # the share of known subjects that the posed prompts must get right
NOBODY = "Zorvath Quell"  # a made-up subject, to see what a prompt says by itself


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Diagnosis(Result):
    """A cause for each fact that the model misses.

    Attributes:
        facts: One row per missed fact, with its `cause` and the `evidence` in words. The figures behind it: the
            object's final `rank`; its best `lens_rank` at an earlier layer, the `lens_layer`; its best `posed_rank`
            in prompts that known facts pose, and that `posed_prompt`; whether a made-up subject gets the object
            there too (`guessable`); and the share of known subjects that those prompts get right (`reliability`).
    """

    facts: pd.DataFrame

    @property
    def counts(self) -> pd.DataFrame:
        """How many `facts` have each `cause`."""
        return self.facts["cause"].value_counts().reindex(CAUSES, fill_value=0).rename("facts").reset_index()

    def summary(self) -> dict[str, Any]:
        return {"counts": self.counts, "facts": self.facts}

    def page(self) -> Page:
        yield Lead(
            f"{describe_model(self.settings)} was asked {counted(self.settings['asked'], 'fact')} "
            f"({describe_framing(self.settings)}), and misses {len(self.facts):,}. {self._causes}."
        )
        yield Bars(
            CAUSES,
            {"": self.counts["facts"]},
            title="Why the model misses these facts",
            y_title="facts",
            caption="Each missed fact gets one cause. It is a reading of the evidence below, and can be wrong.",
        )
        yield Table(self.facts[["prompt", "object", "prediction", "cause", "evidence"]], rows=12)

    def __repr__(self) -> str:
        if len(self.facts) == 1:
            (fact,) = self.facts.itertuples()
            return f"Diagnosis({fact.prompt[-70:]!r} misses {fact.object!r}: {fact.cause}. {fact.evidence})"
        return f"Diagnosis({len(self.facts)} missed facts. {self._causes})"

    @property
    def _causes(self) -> str:
        return "; ".join(f"{cause}: {count:,}" for cause, count in self.counts.to_numpy()).capitalize()


class _Ask(NamedTuple):
    prompt: str
    objects: tuple[str, ...]


class _Posing(NamedTuple):
    """One well-posed prompt, for the missed subject, for a made-up one, and for some known ones."""

    own: _Ask
    nobody: _Ask
    controls: list[_Ask]


def diagnose(
    model: Any,
    facts: Any,
    *,
    subjects: str | Sequence[str] | None = None,
    bos: bool | None = True,
    chat: bool | str = False,
    seed: int = 0,
    cache: bool = True,
    client: Any = None,
) -> Diagnosis:
    """Say why each fact that the model misses is wrong, with the evidence, or that it is unclear.

    Args:
        model: A `Model`, or anything that `load_model` takes.
        facts: `Facts`, or anything that `load_facts` takes: the missed ones, with others of their relations that
            the model knows. A fact is missed if greedy decoding does not give an object after its first prompt.
        subjects: Diagnose only these subjects' facts.
        bos: As in `knowledge`.
        chat: As in `knowledge`.
        seed: The seed of the choice of known facts.
        cache: Keep finished work, and reuse what was kept.
        client: A Dask client, to spread the prompts over its workers.
    """
    require_count(0, seed=seed)
    framing, facts, runner = Framing(bos, chat), as_facts(facts), load_runner(model)
    runner.require("unembedding", "A diagnosis")
    run, chosen = Run(runner, cache, client), _chosen(facts, subjects)
    objects, prompts = right_objects(facts), [all_prompts(facts, fact) for fact in facts]
    asks = [
        [_Ask(text, right) for _, (text, _) in of_fact]
        for of_fact, right in zip(prompts, objects, strict=True)
    ]
    answers = _answers(run, framing, [ask for of_fact in asks for ask in of_fact])
    missed = [row for row in chosen if not answers[asks[row][0]].is_top]

    known: dict[str, list[tuple[Fact, str]]] = defaultdict(list)  # by relation, with a template that works
    for row in np.random.default_rng(seed).permutation(len(facts)).tolist():
        templates = [template for template, _ in prompts[row]]
        known[facts[row].relation] += [
            (facts[row], template)
            for template, ask in zip(templates, asks[row], strict=True)
            if answers[ask].is_top
        ]
    posings = [_posings(facts[row], objects[row], known[facts[row].relation]) for row in missed]
    posed = [
        ask for of_fact in posings for own, nobody, controls in of_fact for ask in (own, nobody, *controls)
    ]
    answers |= _answers(run, framing, posed)
    queries = [
        [
            with_target(runner, framing.located(runner, *base_prompt(facts, facts[row])), name)
            for name in objects[row]
        ]
        for row in missed
    ]
    readings = iter(read_lens(run, [query for of_fact in queries for query in of_fact], top=1, fast=True))

    rows = []
    for row, of_fact, its_queries in zip(missed, posings, queries, strict=True):
        by_layer = np.min([[rank for _, rank, _ in next(readings)[0][0]] for _ in its_queries], axis=0)
        final = answers[asks[row][0]]
        evidence = {"rank": final.rank, **_lens_evidence(by_layer), **_posed_evidence(of_fact, answers)}
        fact, prediction = facts[row], runner.tokenizer.decode(final.top_tokens[:1])
        question = (row, fact.relation, fact.subject, fact.object, asks[row][0].prompt, prediction)
        rows.append((*question, *_judge(**evidence), *evidence.values()))
    columns = ["fact", "relation", "subject", "object", "prompt", "prediction", "cause", "evidence", "rank"]
    columns += ["lens_rank", "lens_layer", "posed_rank", "posed_prompt", "guessable", "reliability"]
    framed = framing.settings(runner, framing.query(runner, asks[0][0].prompt, None))
    return Diagnosis(
        settings=runner.settings | facts.settings | framed | {"asked": len(chosen), "seed": seed},
        facts=pd.DataFrame(rows, columns=columns),
    )


def _chosen(facts: Facts, subjects: str | Sequence[str] | None) -> list[int]:
    names = {fact.subject for fact in facts}
    wanted = names if subjects is None else set(np.atleast_1d(subjects).tolist())
    if absent := sorted(wanted - names):
        raise RelrecallError(f"The facts have no subject {absent[0]!r}. Match its spelling and case.")
    return [row for row, fact in enumerate(facts) if fact.subject in wanted]


def _answers(run: Run, framing: Framing, asks: Sequence[_Ask]) -> dict[_Ask, Answer]:
    distinct, questions = sorted(set(asks)), []
    for prompt, objects in distinct:
        query = framing.query(run.runner, prompt, None)
        tokens = [target_ids(run.runner, query.text, name) for name in objects]
        run.runner.tokenizer.require_fit(len(query.ids) + max(map(len, tokens)) - 1, prompt)
        questions.append(Question(query.ids, tokens, list(range(len(tokens)))))
    work = functools.partial(answer_questions, True)
    stored = run.map(work, questions, questions, label="Posing relations", per_job=PROMPTS_PER_JOB)
    return {ask: Answer(*values) for ask, values in zip(distinct, stored, strict=True)}


def _posings(fact: Fact, objects: tuple[str, ...], known: list[tuple[Fact, str]]) -> list[_Posing]:
    """The templates that most known facts work in, each alone and after known facts as demonstrations."""
    others = [(other, template) for other, template in known if other.subject != fact.subject]
    # A demonstration must not give the answer away.
    donors = list(dict.fromkeys(other for other, _ in others if not set(other.objects) & set(objects)))
    controls = donors[: min(CONTROLS, len(donors) // 2)]
    if not controls:
        return []
    posings = []
    for template, _ in Counter(template for _, template in others).most_common(TEMPLATES):
        shown = [
            (fill(template, donor.subject)[0], donor.object)
            for donor in donors[len(controls) :][:DEMONSTRATIONS]
        ]
        for opening in ("", "".join(f"{text}{spaced(text, name)}\n" for text, name in shown)):
            pairs = [
                (fact.subject, objects),
                (NOBODY, objects),
                *((other.subject, other.objects) for other in controls),
            ]
            own, nobody, *rest = (
                _Ask(opening + fill(template, subject)[0], right) for subject, right in pairs
            )
            posings.append(_Posing(own, nobody, rest))
    return posings


def _lens_evidence(ranks: np.ndarray) -> dict[str, Any]:
    earlier = ranks[:-1] if len(ranks) > 1 else ranks
    layer = len(earlier) - 1 - int(earlier[::-1].argmin())  # the last of the best
    return {"lens_rank": int(earlier[layer]), "lens_layer": layer}


def _posed_evidence(posings: Sequence[_Posing], answers: dict[_Ask, Answer]) -> dict[str, Any]:
    if not posings:
        return {"posed_rank": math.nan, "posed_prompt": "", "guessable": False, "reliability": math.nan}

    def rank(ask: _Ask) -> int:
        """Only a whole answer counts as first."""
        return 1 if answers[ask].is_top else max(2, answers[ask].rank)

    best = min(posings, key=lambda posing: (rank(posing.own), answers[posing.nobody].is_top))
    return {
        "posed_rank": rank(best.own),
        "posed_prompt": best.own.prompt,
        "guessable": answers[best.nobody].is_top,
        "reliability": float(np.mean([answers[ask].is_top for posing in posings for ask in posing.controls])),
    }


def _judge(
    rank: int,
    lens_rank: int,
    lens_layer: int,
    posed_rank: float,
    posed_prompt: str,
    guessable: bool,
    reliability: float,
) -> tuple[str, str]:
    """The cause, and the evidence in words."""
    if rank == 1:
        return UNCLEAR, "The object's first token is the top prediction, and a later one is missed."
    if lens_rank == 1:
        return OUTVOTED, f"The object leads at layer {lens_layer}, and ends at rank {rank:,}."
    never = f"The object never leads (its best rank before the last layer is {lens_rank:,})"
    if not posed_prompt:
        return UNCLEAR, f"{never}, and fewer than two known facts of the relation have other objects."
    posed = f"{never}. After {posed_prompt[-80:]!r} it has rank {posed_rank:,}"
    if posed_rank == 1:
        return (
            (UNCLEAR, f"{posed}, but so it has for a made-up subject.")
            if guessable
            else (UNPOSED, f"{posed}.")
        )
    if reliability < RELIABLE:
        return UNCLEAR, f"{posed}, but such prompts work for only {reliability:.0%} of known subjects."
    if min(posed_rank, lens_rank, rank) <= NEAR:
        return UNCLEAR, f"{posed}, and it ends at rank {rank:,}: too close to call."
    return LACKING, f"{posed} at best, though such prompts work for {reliability:.0%} of known subjects."
