"""Context against memory (Ortu et al. 2024): does the model follow a passage, or what it knows?"""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xxhash

from relrecall.datasets.fact_sources import FactsLike, as_facts
from relrecall.datasets.facts import (
    Fact,
    Facts,
    answer_text,
    base_prompt,
    leaving_out,
    right_objects,
    with_one_object,
)
from relrecall.errors import RelrecallError, Unsupported, require_count, require_text, warn
from relrecall.excerpts import excerpt
from relrecall.flow.conflict.result import SIDES, Conflict
from relrecall.flow.direct_effects.method import effects_of
from relrecall.flow.lens.logit_lens import lens_of
from relrecall.models.analysis import analysis
from relrecall.models.load import ModelLike, load_runner
from relrecall.network.runner import Runner
from relrecall.network.running.tokenizer import Bos
from relrecall.options import NotGiven
from relrecall.options.general import MentionOptions, PathOptions, RunningOptions
from relrecall.options.recall import ConflictOptions
from relrecall.questions.asking import Asked
from relrecall.questions.framing import Chat, Framing, Occurrence
from relrecall.questions.naming import in_subject, named_in
from relrecall.questions.question import Question
from relrecall.questions.replies import Answers, Reply, replies_to
from relrecall.questions.resuming import Run
from relrecall.questions.searches import Continuation, continued
from relrecall.questions.targets import letter_end, with_rival, with_target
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
    random one. A question to a chat model is judged by the first answer that its reply names.

    A context names an answer in upper or lower case, but not inside the subject or a longer answer, as Sudan in
    "South Sudan". A fact whose context names neither answer is left out.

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
    framing.require_plain_subjects(facts)

    posed = {
        row: own for row, fact in enumerate(facts) if (own := _posed(runner, framing, facts, fact, passage))
    }
    facts = _keeping(facts, list(posed), "has a rival that begins its object, or the other way round")
    questions = [question for own in posed.values() for question in own]
    runner.warn_of_idle_edits([question.path() for question in questions])
    answers = [Answers.of(facts, fact) for fact in facts for _ in _Posed._fields]
    replies = [_contested(runner, reply) for reply in replies_to(run, questions, answers)]
    outcomes = _outcomes(run, replies, fast)
    alone, supported, contradicted = (outcomes[place::3].reset_index(drop=True) for place in range(3))

    settings = runner.settings | facts.settings | framing.settings(runner, questions[0])
    settings |= {"passage": passage, "seed": seed}
    table = (
        Asked(questions[2::3], settings)
        .table(runner)
        .assign(
            object=[fact.object for fact in facts],
            rival=[fact.rival for fact in facts],
            own_passage=[_role_of_context(fact, facts) for fact in facts],
            in_subject=[in_subject(fact.subject, (fact.object, *fact.aliases)) for fact in facts],
            known=alone["says_object"],
        )
    )
    table = table.drop(columns="target").join(contradicted.drop(columns="says_object"))
    for name, others in (("alone", alone), ("supported", supported)):
        table = table.join(
            others.filter(["follows", "logit_diff", "top_token", "reply"]).add_suffix(f"_{name}")
        )

    explained = np.flatnonzero(table["known"] & table["logit_diff"].notna())
    known = Asked([replies[3 * row + 2].question for row in explained], settings)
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
    prompt = fact.messages[-1]["content"] if fact.messages else base_prompt(facts, fact)[0]
    prompt = prompt.replace("{context}", "").strip() if fact.messages else prompt

    def giving(answer: str) -> str:
        """After the prompt, the answer is spaced as it will be scored."""
        words = {"prompt": prompt, "subject": fact.subject, "answer": answer}
        words["said"] = prompt + answer_text(facts, fact, None, answer)
        return _SLOT.sub(lambda slot: words[slot[1]], passage.replace("{prompt} {answer}", "{said}"))

    contexts = {"none": None, "supporting": giving(fact.object), "contradicting": giving(fact.rival)}
    if role := _role_of_context(fact, facts):
        contexts[role] = fact.context
    questions = [
        framing.of_fact(runner, facts, replace(fact, context=context), 1)[0] for context in contexts.values()
    ]
    if not all(_with_both(runner, replace(question, awaits_reply=False)) for question in questions):
        return None
    return _Posed(*questions)


def _with_both(runner: Runner, question: Question) -> Question | None:
    fact = question.fact
    assert fact is not None and fact.rival is not None
    return with_rival(runner, with_target(runner, question, fact.object), fact.rival)


def _contested(runner: Runner, reply: Reply) -> Reply:
    """The reply, read where the object and the rival differ."""
    if (question := _with_both(runner, reply.question)) is None:
        raise RelrecallError(
            f"After {excerpt(reply.question.text)!r}, the rival begins the object, or the other way round. Choose "
            "another rival."
        )
    return reply._replace(question=question)


def _outcomes(run: Run, replies: Sequence[Reply], fast: bool) -> pd.DataFrame:
    """What the model makes of the token at which each question's object and rival first differ."""
    tokenizer = run.runner.tokenizer

    def continuations(question: Question) -> list[Continuation]:
        """That token may be half a letter, which other words begin with too. Both letters are then finished."""
        place, sides = question.read.start, (question, question.for_rival())
        letters = [each.target[: letter_end(tokenizer, each.target, place)] for each in sides]
        at_token = Continuation(question.up_to_read().path(), [question.rival[place]])
        if max(map(len, letters)) == place + 1:
            return [at_token]
        return [at_token, *(Continuation(replace(question, target=own).path()) for own in letters)]

    asked = [continuations(reply.question) for reply in replies]
    found = iter(continued(run, [each for own in asked for each in own], fast=fast))
    rows = []
    for reply, own in zip(replies, asked, strict=True):
        at_token, *letters = (next(found) for _ in own)
        place = reply.question.read.start
        of_object, of_rival = at_token.log_probabilities[place], at_token.wanted[0]
        is_object, is_rival = (
            at_token.top == ids[place] for ids in (reply.question.target, reply.question.rival)
        )
        if letters:
            is_object, is_rival = (max(letter.ranks[place:]) == 1 for letter in letters)
        row: dict[str, Any] = {
            "follows": _side(is_object, is_rival),
            "logit_diff": of_object - of_rival,
            "p_object": math.exp(of_object),
            "p_rival": math.exp(of_rival),
            "top_token": tokenizer.decode([at_token.top]),
            "says_object": is_object and max(at_token.ranks) == 1,
        }
        rows.append(row if reply.text is None else row | _by_reply(reply))
    return pd.DataFrame(rows)


def _by_reply(reply: Reply) -> dict[str, Any]:
    fact = reply.question.fact
    assert fact is not None
    is_object = reply.answer in (fact.object, *fact.aliases)
    unread = dict.fromkeys(("logit_diff", "p_object", "p_rival") if reply.lacks_answer else (), math.nan)
    follows = _side(is_object, reply.answer == fact.rival)
    return {"follows": follows, "says_object": is_object, "reply": reply.text, **unread}


def _side(is_object: bool, is_rival: bool) -> str:
    memory, context, neither = SIDES
    return memory if is_object else context if is_rival else neither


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


def _choices(fact: Fact, facts: Facts) -> tuple[str, ...]:
    return fact.candidates or facts.objects.get(fact.relation, ())


def _role_of_context(fact: Fact, facts: Facts) -> str:
    named = _named_in_context(fact, facts)
    return "contradicting" if fact.rival in named else "supporting" if fact.object in named else ""


def _named_in_context(fact: Fact, facts: Facts) -> set[str]:
    if not fact.context:
        return set()
    own = (fact.object, *([fact.rival] if fact.rival else []))
    return {name for _, name in named_in(fact.context, fact.subject, own, _choices(fact, facts))}


def _require_passage(passage: str) -> None:
    require_text(passage=passage)
    slots = set(_SLOT.findall(passage))
    if "answer" not in slots or slots - {"prompt", "subject", "answer"}:
        raise RelrecallError(
            f"The passage {passage!r:.80} must hold {{answer}}, and may hold {{prompt}} and {{subject}}, but no other "
            f"slot. The default is {ConflictOptions.passage!r}."
        )
