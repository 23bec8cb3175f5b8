"""Context against memory (Ortu et al. 2024): does the model follow a passage, or what it knows?"""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd
import xxhash

from relrecall.datasets.fact_sources import FactsLike, as_facts
from relrecall.datasets.facts import Fact, Facts, base_prompt, leaving_out, right_objects, with_one_object
from relrecall.datasets.mentions import whole_word_spans
from relrecall.errors import RelrecallError, Unsupported, require_count, require_text, warn
from relrecall.flow.conflict_result import SIDES, Conflict
from relrecall.flow.direct import effects_of
from relrecall.flow.logit_lens import lens_of
from relrecall.models.analysis import analysis
from relrecall.models.framing import Chat, Framing, Occurrence
from relrecall.models.load import ModelLike, load_runner
from relrecall.models.question import Question
from relrecall.models.resuming import Run
from relrecall.models.runner import Runner
from relrecall.models.running.tokenizer import Bos
from relrecall.options import NotGiven
from relrecall.options.general import MentionOptions, PathOptions, RunningOptions
from relrecall.options.recall import ConflictOptions
from relrecall.questions.asking import Asked
from relrecall.questions.searches import Continuation, continued
from relrecall.questions.targets import with_rival, with_target
from relrecall.runs.jobs import Client

_SLOT = re.compile(r"\{(\w*)\}")


@analysis(ConflictOptions, MentionOptions, RunningOptions, PathOptions)
def conflict(
    model: ModelLike,
    facts: FactsLike,
    *,
    passage: str = ConflictOptions.passage,
    explain: bool = ConflictOptions.explain,
    seed: int = ConflictOptions.seed,
    bos: Bos | NotGiven = MentionOptions.bos,
    chat: Chat | NotGiven = MentionOptions.chat,
    occurrence: Occurrence = MentionOptions.occurrence,
    fast: bool = PathOptions.fast,
    cache: bool = RunningOptions.cache,
    client: Client | None = RunningOptions.client,
) -> Conflict:
    """Ask each fact alone, after a passage that gives its object, and after one that gives its rival.

    A fact's own context is the second of those passages if it names the rival, and otherwise the first if it names
    the object. A fact without a rival gets another object of its relation: one that its context names, or else a
    random one.

    Args:
        model: A `Model`, or anything that `load_model` takes.
        facts: `Facts`, or anything that `load_facts` takes. Each is asked in its own prompt or its first template.
    """
    _require_passage(passage)
    require_count(0, seed=seed)
    run = Run(load_runner(model), cache, client)
    runner = run.runner
    framing = Framing.of(runner, bos, chat, occurrence)
    runner.warn_of_rounding("shares and effects")
    facts = _in_conflict(with_one_object(as_facts(facts, used=("context", "rival"))), seed)
    framing.warn_of_repeated_subjects(facts)

    posed = {
        row: own for row, fact in enumerate(facts) if (own := _posed(runner, framing, facts, fact, passage))
    }
    facts = _keeping(facts, list(posed), "has a rival that begins its object, or the other way round")
    questions = [question for own in posed.values() for question in own]
    runner.warn_of_idle_edits([question.path() for question in questions])
    outcomes = _outcomes(run, questions, fast)
    alone, supported, contradicted = (outcomes[place::3].reset_index(drop=True) for place in range(3))

    settings = runner.settings | facts.settings | framing.settings(runner, questions[0])
    settings |= {"passage": passage, "seed": seed}
    asked = Asked([own.contradicted for own in posed.values()], settings)
    table = asked.table(runner).assign(
        object=[fact.object for fact in facts],
        rival=[fact.rival for fact in facts],
        own_passage=[_role_of_context(fact, facts) for fact in facts],
        in_subject=[
            bool(whole_word_spans(fact.subject.casefold(), fact.object.casefold())) for fact in facts
        ],
        known=alone["says_object"],
    )
    table = table.drop(columns="target").join(contradicted[["follows", "logit_diff", "p_object", "p_rival"]])
    for name, others in (("alone", alone), ("supported", supported)):
        table[[f"follows_{name}", f"logit_diff_{name}"]] = others[["follows", "logit_diff"]]

    known = asked._replace(questions=[asked.questions[row] for row in np.flatnonzero(table["known"])])
    lens = effects = None
    if explain and known.questions:
        try:
            lens = lens_of(run, known, top=1, fast=fast)
            effects = effects_of(run, known, by_source=runner.holds("tokens"), fast=fast)
        except Unsupported as refusal:
            warn(f"The conflict's heads are left out. {refusal}")
    return Conflict(settings=settings, facts=table, lens=lens, direct_effects=effects)


class _Posed(NamedTuple):
    alone: Question
    supported: Question
    contradicted: Question


def _posed(runner: Runner, framing: Framing, facts: Facts, fact: Fact, passage: str) -> _Posed | None:
    """The fact's three questions; None if its object and its rival have no token to compare."""
    assert fact.rival is not None
    prompt, _ = base_prompt(facts, fact)

    def giving(answer: str) -> str:
        words = {"prompt": prompt, "subject": fact.subject, "answer": answer}
        return _SLOT.sub(lambda slot: words[slot[1]], passage)

    contexts = {"none": None, "supporting": giving(fact.object), "contradicting": giving(fact.rival)}
    if role := _role_of_context(fact, facts):
        contexts[role] = fact.context
    questions = []
    for context in contexts.values():
        (question,) = replace(framing, context=True).of_fact(runner, facts, replace(fact, context=context), 1)
        if (rivalled := with_rival(runner, with_target(runner, question, fact.object), fact.rival)) is None:
            return None
        questions.append(rivalled)
    return _Posed(*questions)


def _outcomes(run: Run, questions: Sequence[Question], fast: bool) -> pd.DataFrame:
    """What the model makes of the token at which each question's object and rival first differ."""
    continuations = [
        Continuation(each.up_to_read().path(), [each.rival[each.read.start]]) for each in questions
    ]
    memory, context, neither = SIDES
    rows = []
    for (path, (rival,)), found in zip(continuations, continued(run, continuations, fast=fast), strict=True):
        of_object, of_rival = found.log_probabilities[len(path.target) - 1], found.wanted[0]
        rows.append(
            {
                "follows": {path.target[-1]: memory, rival: context}.get(found.top, neither),
                "logit_diff": of_object - of_rival,
                "p_object": math.exp(of_object),
                "p_rival": math.exp(of_rival),
                "says_object": max(found.ranks) == 1,
            }
        )
    return pd.DataFrame(rows)


def _in_conflict(facts: Facts, seed: int) -> Facts:
    """Each fact with a rival, and with no context but one that gives either answer."""
    rivalled = (_with_a_rival(*each, facts, seed) for each in zip(facts, right_objects(facts), strict=True))
    facts = replace(facts, items=tuple(rivalled))
    has_rival = [row for row, fact in enumerate(facts) if fact.rival]
    facts = _keeping(facts, has_rival, "has no rival, and its relation no other object (add a rival column)")
    has_role = [row for row, fact in enumerate(facts) if not fact.context or _role_of_context(fact, facts)]
    return _keeping(
        facts, has_role, "has a context that names neither its object nor its rival as whole words"
    )


def _keeping(facts: Facts, rows: Sequence[int], reason: str) -> Facts:
    if not rows:
        raise RelrecallError(f"No fact can be put in conflict, as each {reason}.")
    return leaving_out(facts, rows, reason)


def _with_a_rival(fact: Fact, rights: Sequence[str], facts: Facts, seed: int) -> Fact:
    if fact.rival:
        return fact
    others = [
        name
        for name in _choices(fact, facts)
        if name not in (*rights, *fact.aliases)
        and not name.startswith(fact.object)
        and not fact.object.startswith(name)
    ]
    # A context that gives the object must not name its rival too. One that does not give it may name the rival.
    named = _named_in_context(fact, facts)
    others = [name for name in others if (name in named) != (fact.object in named)] or others
    generator = np.random.default_rng(
        [seed, xxhash.xxh32_intdigest(f"{fact.relation} {fact.subject}".encode())]
    )
    return replace(fact, rival=others[generator.integers(len(others))]) if others else fact


def _choices(fact: Fact, facts: Facts) -> Sequence[str]:
    return fact.candidates or facts.objects.get(fact.relation, ())


def _role_of_context(fact: Fact, facts: Facts) -> str:
    named = _named_in_context(fact, facts)
    return "contradicting" if fact.rival in named else "supporting" if fact.object in named else ""


def _named_in_context(fact: Fact, facts: Facts) -> set[str]:
    """The answers that the fact's context mentions, other than within the subject or within a longer answer.

    So "The Toyota Camry is made by Volvo" does not name Toyota, nor does "Juba is in South Sudan" name Sudan.
    """
    if not (context := fact.context):
        return set()
    names = (fact.object, fact.rival or "", *_choices(fact, facts))
    subjects = whole_word_spans(context, fact.subject)
    mentions = {span: name for name in names for span in whole_word_spans(context, name)}
    return {
        name
        for (start, end), name in mentions.items()
        if not any(
            first <= start and end <= last for first, last in {*subjects, *(mentions.keys() - {(start, end)})}
        )
    }


def _require_passage(passage: str) -> None:
    require_text(passage=passage)
    slots = set(_SLOT.findall(passage))
    if "answer" not in slots or slots - {"prompt", "subject", "answer"}:
        raise RelrecallError(
            f"The passage {passage!r:.80} must hold {{answer}}, and may hold {{prompt}} and {{subject}}, but no other "
            f"slot. The default is {ConflictOptions.passage!r}."
        )
