"""From facts to the table of a model's answers: one row for each fact and template."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import pandas as pd

from relrecall.datasets.facts import Facts, right_objects
from relrecall.errors import RelrecallError
from relrecall.extents import Extent
from relrecall.knowledge_scores.answers import Asking, Candidates, answers_to, following, ranks_of
from relrecall.network.runner import Runner
from relrecall.network.running.passes import Ids
from relrecall.questions.framing import Framing
from relrecall.questions.naming import in_context, in_subject
from relrecall.questions.question import Question, with_changes
from relrecall.questions.replies import Answers, replies_to
from relrecall.questions.resuming import Run
from relrecall.questions.targets import spaced_answer

GUESSABLE_RANK = 10


def ask_all(
    run: Run, facts: Facts, framing: Framing, pronoun: str, rival: bool, fast: bool
) -> tuple[pd.DataFrame, dict[str, Any]]:
    """The table, and the settings of the framing."""
    runner, speller = run.runner, Speller(run.runner)
    of_relation = {relation: dict.fromkeys(names) for relation, names in facts.objects.items()}
    for fact in facts:  # a set that was joined from others may have more
        of_relation.setdefault(fact.relation, {}).update(dict.fromkeys(fact.objects))
    choices = {relation: tuple(names) for relation, names in of_relation.items()}

    questions, rows, rights, pools, nameable = [], [], [], [], []
    for number, (fact, objects) in enumerate(zip(facts, right_objects(facts), strict=True)):
        names = (
            tuple(dict.fromkeys((*fact.candidates, *objects))) if fact.candidates else choices[fact.relation]
        )
        for place, question in enumerate(framing.of_fact(runner, facts, fact)):
            questions.append(question)
            rights.append((*objects, *fact.aliases))
            pools.append(names)
            nameable.append(Answers.of(facts, fact, objects)._replace(others=names))
            rows.append(
                (number, fact.relation, fact.subject, fact.object, place, question.template, question.prompt)
            )
    runner.warn_of_idle_edits([question.path() for question in questions])
    replies = replies_to(run, questions, nameable)
    askings = [
        Asking(question, speller.tokens(question, accepted), speller.candidates(question, names))
        for (question, *_), accepted, names in zip(replies, rights, pools, strict=True)
    ]

    measured = []
    for (question, _, candidates), accepted, reply, answer in zip(
        askings, rights, replies, answers_to(run, askings, fast=fast), strict=True
    ):
        candidate = candidates.names[answer.candidate or 0]
        measured.append(
            {
                "probability": math.exp(answer.log_probability),
                "log_probability": answer.log_probability,
                "rank": answer.rank,
                "top_prediction": runner.tokenizer.decode(answer.prediction),
                "top_probability": math.exp(answer.prediction_log_probability),
                "is_top": answer.is_top if reply.text is None else reply.answer in accepted,
                "candidate": candidate,
                "candidate_probability": math.exp(answer.candidate_log_probability),
                "correct": candidate in accepted,
                "chance": sum(name in candidates.names for name in set(accepted)) / len(candidates.names),
                "in_subject": in_subject(question.subject, accepted),
                "in_context": in_context(question, accepted),
            }
        )
    table = pd.DataFrame(
        rows, columns=["fact", "relation", "subject", "object", "paraphrase", "template", "prompt"]
    )
    table = table.join(pd.DataFrame(measured)).assign(guessable=_guessable(run, askings, pronoun, fast))
    if any(question.awaits_reply for question in questions):
        table["reply"] = [reply.text for reply in replies]
    if rival:
        table["rival"] = [facts[number].rival for number in table["fact"]]
        table[["rival_probability", "beats_rival"]] = _against_rivals(run, speller, askings, rights, fast)
    if (cannot_fail := table["chance"] == 1).any():
        table["correct"] = table["correct"].astype("boolean").mask(cannot_fail)
    return table, framing.settings(runner, askings[0].question)


def known_without_copying(run: Run, questions: Sequence[Question], *, fast: bool = True) -> list[bool]:
    """For each, whether greedy decoding gives its target, and that stands neither in its subject nor in its context."""
    answers = answers_to(run, [Asking(each, (each.target,)) for each in questions], fast=fast)
    names = [[run.runner.tokenizer.decode(each.target).strip()] for each in questions]
    return [
        answer.is_top and not in_subject(question.subject, own) and not in_context(question, own)
        for question, own, answer in zip(questions, names, answers, strict=True)
    ]


class Speller:
    """Answers as tokens. Those depend on a prompt's end alone, so they are made once for each end."""

    def __init__(self, runner: Runner) -> None:
        self._tokenizer = runner.tokenizer
        self._tokens: dict[tuple[object, ...], Ids] = {}
        self._candidates: dict[tuple[object, ...], tuple[Candidates, int]] = {}

    def tokens(self, question: Question, names: Iterable[str]) -> tuple[Ids, ...]:
        answers = tuple(self._spelt(question, spaced_answer(question, name)) for name in names)
        self._tokenizer.require_fit(len(question.ids) + max(map(len, answers)) - 1, question.text)
        return answers

    def candidates(self, question: Question, names: tuple[str, ...]) -> Candidates:
        key = (
            question.ids[-1],
            question.text[-2:],
            spaced_answer(question, "a"),
            spaced_answer(question, "'"),
            names,
        )
        if key not in self._candidates:
            tokens = self.tokens(question, names)
            self._candidates[key] = Candidates(names, tokens), max(map(len, tokens))
        candidates, longest = self._candidates[key]
        self._tokenizer.require_fit(len(question.ids) + longest - 1, question.text)
        return candidates

    def _spelt(self, question: Question, text: str) -> Ids:
        key = (question.ids[-1], question.text[-2:], text)
        if key not in self._tokens:
            try:
                self._tokens[key] = self._tokenizer.continuation(question.text, text)
            except RelrecallError:  # without spaces, as in Chinese, a token may straddle the prompt's end
                self._tokens[key] = self._tokenizer.continuation("\n", text)
        return self._tokens[key]


def _against_rivals(
    run: Run, speller: Speller, askings: list[Asking], rights: list[tuple[str, ...]], fast: bool
) -> pd.DataFrame:
    """Each rival's probability, and whether a right answer is likelier. They compete as candidates, so "1" must end."""
    contests = []
    for (question, *_), accepted in zip(askings, rights, strict=True):
        assert question.fact is not None and question.fact.rival is not None
        names = (question.fact.rival, *accepted)
        contests.append(
            Asking(question, speller.tokens(question, names[:1]), speller.candidates(question, names))
        )
    answers = answers_to(run, contests, fast=fast)
    return pd.DataFrame([(math.exp(answer.log_probability), answer.candidate != 0) for answer in answers])


def _guessable(run: Run, askings: list[Asking], pronoun: str, fast: bool) -> list[bool]:
    """For each, whether a right answer ranks high when a pronoun stands for the subject."""
    without_subject: dict[str, Question] = {}
    guesses = []
    for question, accepted, _ in askings:
        changes = dict(_as_pronoun(question, mention, pronoun) for mention in question.mentions)
        text = with_changes(question.text, changes)
        if text not in without_subject or run.runner.named_tokens:  # else one template's facts share a guess
            without_subject[text] = replace(question, mentions=()).reworded(run.runner.tokenizer, changes)
        guess = without_subject[text]
        guesses.append([following(run.runner, guess, answer) for answer in accepted])
    ranks = iter(ranks_of(run, [guess for own in guesses for guess in own], fast=fast))
    return [min([next(ranks) for _ in own]) <= GUESSABLE_RANK for own in guesses]


def _as_pronoun(question: Question, mention: Extent, pronoun: str) -> tuple[Extent, str]:
    """The characters that a pronoun replaces, with any article and possessive; and the pronoun."""
    start, end = mention
    opening = min(first for first, last in question.written if first <= start < last)
    before = question.text[opening:start]
    if pronoun == "it" and question.text.startswith(("'s ", "\N{RIGHT SINGLE QUOTATION MARK}s "), end):
        pronoun, end = "its", end + 2
    if before.lower().split()[-1:] in (["the"], ["a"], ["an"]):
        before = before.rstrip().removesuffix(before.split()[-1])
    return (opening + len(before), end), pronoun if before.strip() else pronoun.capitalize()
