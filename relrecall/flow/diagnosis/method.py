"""Why is a fact wrong? Other facts of its relation show what a well-posed prompt is, and test the subject in it.

The order of the tests matters. An answer that led at some layer was extracted, unless it leads for a made-up subject
too. If it was not, but other prompts bring it out, the subject has it and this prompt fails to ask. If prompts that
work for other subjects do not bring it out either, the subject lacks it.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from relrecall.datasets.fact_sources import FactsLike
from relrecall.datasets.facts import Fact, Facts, right_objects
from relrecall.datasets.mentions import whole_word_spans
from relrecall.errors import RelrecallError, require_count
from relrecall.extents import overlap
from relrecall.flow.diagnosis.result import LACKING, OUTVOTED, UNCLEAR, UNPOSED, Diagnosis
from relrecall.flow.lens.logit_lens import read_lens
from relrecall.knowledge_scores.answers import Answer, Asking, answers_to, following
from relrecall.knowledge_scores.asking import Speller
from relrecall.models.analysis import analysis
from relrecall.models.load import ModelLike, load_runner
from relrecall.network.runner import Runner
from relrecall.network.running.tokenizer import Bos
from relrecall.options import NotGiven
from relrecall.options.general import MentionOptions, RunningOptions
from relrecall.options.recall import DiagnosisOptions
from relrecall.plurals import counted
from relrecall.questions.demonstrations import demonstrated, require_texts
from relrecall.questions.framing import Chat, Framing, Occurrence
from relrecall.questions.question import Question
from relrecall.questions.resuming import Run
from relrecall.questions.targets import require_answer_next
from relrecall.runs.jobs import Client

TEMPLATES, DEMONSTRATIONS, CONTROLS = 3, 4, 3  # at most, for each fact
NEAR = 3  # an object that ever ranks this high is not called lacking
RELIABLE = 0.5  # the share of other subjects that the posed prompts must get right
NOBODY = "Zorvath Quell"  # a made-up subject, to see what a prompt says by itself


class _Posing(NamedTuple):
    """One well-posed prompt, for the missed subject, for a made-up one, and for some others."""

    own: Asking
    nobody: Asking
    controls: list[Asking]


@analysis(DiagnosisOptions, MentionOptions, RunningOptions)
def diagnose(
    model: ModelLike,
    facts: FactsLike,
    *,
    subjects: str | Sequence[str] | None = DiagnosisOptions.subjects,
    bos: Bos | NotGiven = MentionOptions.bos,
    chat: Chat | NotGiven = MentionOptions.chat,
    occurrence: Occurrence = MentionOptions.occurrence,
    context: bool = DiagnosisOptions.context,
    seed: int = DiagnosisOptions.seed,
    cache: bool = RunningOptions.cache,
    client: Client | None = RunningOptions.client,
) -> Diagnosis:
    """Say why each fact that the model misses is wrong, with the evidence, or that it is unclear.

    Args:
        model: A `Model`, or anything that `load_model` takes.
        facts: `Facts`, or anything that `load_facts` takes: the missed ones, with others of their relations.
            A fact is missed if greedy decoding does not give an object after its first prompt.
    """
    require_count(0, seed=seed)
    runner = load_runner(model)
    runner.require("unembedding", "A diagnosis")
    framing = Framing.of(runner, bos, chat, occurrence, context)
    facts = framing.facts(facts)
    require_texts(facts, "A diagnosis")
    runner.warn_of_rounding("ranks")
    run, chosen, speller = Run(runner, cache, client), _chosen(facts, subjects), Speller(runner)
    accepted = [(*objects, *fact.aliases) for fact, objects in zip(facts, right_objects(facts), strict=True)]
    askings = [
        [
            Asking(question, speller.tokens(question, names))
            for question in framing.of_fact(runner, facts, fact)
        ]
        for fact, names in zip(facts, accepted, strict=True)
    ]
    for first, *_ in askings:
        require_answer_next(first.question)
    runner.warn_of_idle_edits([own[0].question.path() for own in askings])
    answers = _answers(run, [asking for own in askings for asking in own])
    missed = [row for row in chosen if not answers[askings[row][0]].is_top]

    by_relation: dict[str, dict[Fact, list[str]]] = defaultdict(dict)  # with the templates that work for each
    for row in np.random.default_rng(seed).permutation(len(facts)).tolist():
        working = [each.question.template for each in askings[row] if answers[each].is_top]
        by_relation[facts[row].relation][facts[row]] = working

    def pose(template: str, demonstrations: Sequence[Fact], fact: Fact, names: Sequence[str]) -> Asking:
        question = demonstrated(runner, framing, template, fact, demonstrations)
        return Asking(question, speller.tokens(question, names))

    posings = [
        _posings(facts[row], accepted[row], askings[row], by_relation[facts[row].relation], pose)
        for row in missed
    ]
    answers |= _answers(
        run,
        [each for own in posings for posing in own for each in (posing.own, posing.nobody, *posing.controls)],
    )
    lens_ranks = _lens_ranks(run, [askings[row][0] for row in missed])
    lenses = {row: _lens_evidence(by_layer) for row, by_layer in zip(missed, lens_ranks, strict=True)}
    leading = [row for row in missed if lenses[row]["lens_rank"] == 1]
    made_up = [_for_nobody(runner, askings[row][0].question) for row in leading]
    unfounded = _lens_ranks(
        run,
        [
            Asking(each, speller.tokens(each, accepted[row]))
            for row, each in zip(leading, made_up, strict=True)
        ],
    )
    for row, by_layer in zip(leading, unfounded, strict=True):
        lenses[row]["lens_guessable"] = _lens_evidence(by_layer)["lens_rank"] == 1

    rows = []
    for row, own in zip(missed, posings, strict=True):
        fact, asking = facts[row], askings[row][0]
        evidence = {"rank": answers[asking].rank, **lenses[row], **_posed_evidence(own, answers)}
        prediction = runner.tokenizer.decode(answers[asking].prediction)
        asked = (row, fact.relation, fact.subject, fact.object, asking.question.prompt, prediction)
        rows.append((*asked, *_judge(**evidence), *evidence.values()))
    columns = ["fact", "relation", "subject", "object", "prompt", "prediction", "cause", "evidence", "rank"]
    columns += [
        "lens_rank",
        "lens_layer",
        "lens_guessable",
        "posed_rank",
        "posed_prompt",
        "guessable",
        "reliability",
    ]
    framed = framing.settings(runner, askings[0][0].question)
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


def _answers(run: Run, askings: Sequence[Asking]) -> dict[Asking, Answer]:
    return dict(zip(askings, answers_to(run, askings), strict=True))


def _lens_ranks(run: Run, askings: Sequence[Asking]) -> list[np.ndarray]:
    """For each, the best rank of an accepted answer at every layer."""
    followed = [
        [following(run.runner, question, answer) for answer in accepted] for question, accepted, _ in askings
    ]
    readings = iter(read_lens(run, [question for own in followed for question in own], top=1))
    return [
        np.min([next(readings).ranks[: len(question.read), :, 0].amax(0).numpy() for question in own], axis=0)
        for own in followed
    ]


def _for_nobody(runner: Runner, question: Question) -> Question:
    """The same question, with the made-up subject wherever it names its own. Any context stays as it is."""
    # A template may join the subject to a word, as "[X]s" does, so its known mentions come first.
    kept = [*question.mentions, *(question.encoding.offsets[token] for token in question.context)]
    others = {
        (start + first, start + last)
        for start, end in question.written
        for first, last in whole_word_spans(question.text[start:end], question.subject)
    }
    named = [*question.mentions, *(own for own in others if not any(overlap(own, each) for each in kept))]
    return question.reworded(runner.tokenizer, dict.fromkeys(named, NOBODY))


def _posings(
    fact: Fact,
    objects: Sequence[str],
    askings: Sequence[Asking],
    working: Mapping[Fact, Sequence[str]],
    pose: Callable[..., Asking],
) -> list[_Posing]:
    """The templates that most facts work in, each alone and after other facts as demonstrations.

    Known facts serve first. Where a template fails for every subject none is known, and the others still show the
    model what is asked.
    """
    others = [other for other in working if other.subject != fact.subject]
    # A demonstration must not give the answer away.
    donors = [other for other in others if not set(other.objects) & set(objects)]
    known = [other for other in donors if working[other]]
    controls = (known or donors)[: min(CONTROLS, len(donors) // 2)]
    if not controls:
        return []
    examples = [other for other in dict.fromkeys([*known, *donors]) if other not in controls][:DEMONSTRATIONS]
    best = Counter(template for other in others for template in working[other]).most_common(TEMPLATES)
    prompts = [(template, demonstrations) for template, _ in best for demonstrations in ([], examples)]
    if not prompts:
        prompts = [(each.question.template, examples) for each in askings[:TEMPLATES]]
    asked = [
        (fact, objects),
        (replace(fact, subject=NOBODY, prompt=None, subject_offset=None), objects),
        *((other, (*other.objects, *other.aliases)) for other in controls),
    ]
    posings = []
    for template, demonstrations in prompts:
        own, nobody, *rest = (pose(template, demonstrations, *each) for each in asked)
        posings.append(_Posing(own, nobody, rest))
    return posings


def _lens_evidence(ranks: np.ndarray) -> dict[str, Any]:
    earlier = ranks[:-1] if len(ranks) > 1 else ranks
    layer = len(earlier) - 1 - int(earlier[::-1].argmin())  # the last of the best
    return {"lens_rank": int(earlier[layer]), "lens_layer": layer, "lens_guessable": False}


def _posed_evidence(posings: Sequence[_Posing], answers: dict[Asking, Answer]) -> dict[str, Any]:
    if not posings:
        return {"posed_rank": math.nan, "posed_prompt": "", "guessable": False, "reliability": math.nan}

    def rank(ask: Asking) -> int:
        """Only a whole answer counts as first."""
        return 1 if answers[ask].is_top else max(2, answers[ask].rank)

    best = min(posings, key=lambda posing: (rank(posing.own), answers[posing.nobody].is_top))
    return {
        "posed_rank": rank(best.own),
        "posed_prompt": best.own.question.prompt,
        "guessable": answers[best.nobody].is_top,
        "reliability": float(np.mean([answers[ask].is_top for posing in posings for ask in posing.controls])),
    }


def _judge(
    rank: int,
    lens_rank: int,
    lens_layer: int,
    lens_guessable: bool,
    posed_rank: float,
    posed_prompt: str,
    guessable: bool,
    reliability: float,
) -> tuple[str, str]:
    """The cause, and the evidence in words."""
    if rank == 1:
        return UNCLEAR, "The model begins the object, and then departs from it or does not end it there."
    if lens_rank == 1 and not lens_guessable:
        return OUTVOTED, f"The object leads at layer {lens_layer}, and ends at rank {rank:,}."
    if lens_guessable:
        lens = (
            f"The object leads at layer {lens_layer}, but it also leads at some layer for a made-up subject."
        )
    else:
        lens = f"The object never leads: its best rank before the last layer is {lens_rank:,}."
    if not posed_prompt:
        return UNCLEAR, f"{lens} Fewer than two facts of the relation have other objects to pose it with."
    posed = f"{lens} {_after(posed_prompt)} it has rank {posed_rank:,}"
    if posed_rank == 1 and guessable:
        return UNCLEAR, f"{posed}, but so it has for a made-up subject."
    if posed_rank == 1:
        return UNPOSED, f"{posed}."
    if reliability < RELIABLE:
        return UNCLEAR, f"{posed}, but such prompts work for only {reliability:.0%} of other subjects."
    if min(posed_rank, lens_rank, rank) <= NEAR:
        return UNCLEAR, (
            f"{posed}, and in its own prompt it ends at rank {rank:,}. Its best rank, "
            f"{min(posed_rank, lens_rank, rank):,}, is too near the top to say that the subject lacks it."
        )
    return LACKING, f"{posed} at best, though such prompts work for {reliability:.0%} of other subjects."


def _after(prompt: str) -> str:
    """Names a posed prompt by its last line, as the others are its demonstrations."""
    *examples, question = prompt.split("\n")
    return f'After {counted(len(examples), "solved example") + " and " if examples else ""}"{question}"'
