"""From facts to the table of a model's answers: one row for each fact and template."""

import math
from collections.abc import Iterable
from typing import Any

import pandas as pd

from relrecall.datasets.facts import Facts, right_objects
from relrecall.errors import RelrecallError
from relrecall.extents import Extent
from relrecall.knowledge_scores.answers import Asking, Candidates, answers_to, following, ranks_of
from relrecall.models.framing import Framing, with_spans
from relrecall.models.question import Question
from relrecall.models.resuming import Run
from relrecall.models.runner import Runner
from relrecall.models.running.passes import Ids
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

    askings, rows, rights = [], [], []
    for number, (fact, objects) in enumerate(zip(facts, right_objects(facts), strict=True)):
        names = (
            tuple(dict.fromkeys((*fact.candidates, *objects))) if fact.candidates else choices[fact.relation]
        )
        accepted = (*objects, *fact.aliases)
        for place, question in enumerate(framing.of_fact(runner, facts, fact)):
            askings.append(
                Asking(question, speller.tokens(question, accepted), speller.candidates(question, names))
            )
            rights.append(accepted)
            rows.append(
                (number, fact.relation, fact.subject, fact.object, place, question.template, question.prompt)
            )
    runner.warn_of_idle_edits([asking.question.path() for asking in askings])

    measured = []
    for (question, _, candidates), accepted, answer in zip(
        askings, rights, answers_to(run, askings, fast=fast), strict=True
    ):
        candidate = candidates.names[answer.candidate or 0]
        measured.append(
            {
                "probability": math.exp(answer.log_probability),
                "log_probability": answer.log_probability,
                "rank": answer.rank,
                "top_prediction": runner.tokenizer.decode(answer.prediction),
                "top_probability": math.exp(answer.prediction_log_probability),
                "is_top": answer.is_top,
                "candidate": candidate,
                "candidate_probability": math.exp(answer.candidate_log_probability),
                "correct": candidate in accepted,
                "chance": sum(name in candidates.names for name in set(accepted)) / len(candidates.names),
                "in_subject": any(name.casefold() in question.subject.casefold() for name in accepted),
            }
        )
    table = pd.DataFrame(
        rows, columns=["fact", "relation", "subject", "object", "paraphrase", "template", "prompt"]
    )
    table = table.join(pd.DataFrame(measured)).assign(
        guessable=_guessable(run, framing, askings, pronoun, fast)
    )
    if rival:
        table["rival"] = [facts[number].rival for number in table["fact"]]
        table[["rival_probability", "beats_rival"]] = _against_rivals(run, speller, askings, rights, fast)
    if (cannot_fail := table["chance"] == 1).any():
        table["correct"] = table["correct"].astype("boolean").mask(cannot_fail)
    return table, framing.settings(runner, askings[0].question)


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


def _guessable(run: Run, framing: Framing, askings: list[Asking], pronoun: str, fast: bool) -> list[bool]:
    """For each, whether a right answer ranks high when a pronoun stands for the subject."""
    without_subject: dict[str, Question] = {}
    guesses = []
    for question, accepted, _ in askings:
        text, start = question.prompt, question.turns[-1][0] if question.turns else 0
        for first, last in reversed(question.mentions):
            if first >= start:
                text = _with_pronoun(text, (first - start, last - start), pronoun)
        if text not in without_subject:
            without_subject[text] = framing.question(run.runner, text)
        guess = without_subject[text]
        if run.runner.named_tokens and (
            fact := question.fact
        ):  # else facts of one template share their guess
            guess = with_spans(guess, fact, fact.context if framing.context and fact.context else "")
        guesses.append([following(run.runner, guess, answer) for answer in accepted])
    ranks = iter(ranks_of(run, [guess for own in guesses for guess in own], fast=fast))
    return [min([next(ranks) for _ in own]) <= GUESSABLE_RANK for own in guesses]


def _with_pronoun(prompt: str, subject: Extent, pronoun: str) -> str:
    before, after = prompt[: subject[0]], prompt[subject[1] :]
    if pronoun == "it" and after.startswith(("'s ", "\N{RIGHT SINGLE QUOTATION MARK}s ")):
        pronoun, after = "its", after[2:]
    if before.lower().split()[-1:] in (["the"], ["a"], ["an"]):
        before = before[: before.rstrip().rfind(" ") + 1]
    return before + (pronoun if before.strip() else pronoun.capitalize()) + after
