"""A chat model's own reply to a question, and the place in it where the answer stands."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from relrecall.datasets.facts import Fact, Facts
from relrecall.datasets.mentions import whole_word_spans
from relrecall.network.runner import Runner
from relrecall.questions.engine.generation import generate
from relrecall.questions.naming import named_in
from relrecall.questions.question import Question
from relrecall.questions.resuming import Run, Task

LONGEST_REPLY = 48  # tokens


class Answers(NamedTuple):
    """What a reply may name: a question's `own` answers, right or wrong, and the `others` of its relation."""

    own: Sequence[str]
    others: tuple[str, ...] = ()

    @classmethod
    def of(cls, facts: Facts, fact: Fact, rights: Sequence[str] = ()) -> "Answers":
        own = (*fact.objects, *rights, *fact.aliases, *([fact.rival] if fact.rival else []))
        return cls(own, fact.candidates or facts.objects.get(fact.relation, ()))


class Reply(NamedTuple):
    """A greedy reply.

    Attributes:
        question: The question, followed by the reply up to its answer; if it names none, by nothing.
        text: The reply. None if the question awaited none, as a plain prompt does not.
        answer: The first answer that it names, if any.
    """

    question: Question
    text: str | None = None
    answer: str | None = None

    @property
    def lacks_answer(self) -> bool:
        return self.text is not None and self.answer is None


def replies_to(run: Run, questions: Sequence[Question], answers: Sequence[Answers]) -> list[Reply]:
    """Each question's reply. Its `question` is ready for a target."""
    waiting = [question for question in questions if question.awaits_reply]
    generated = iter(run.map(_REPLIES, waiting) if waiting else ())
    return [
        _reply(run.runner, question, next(generated).text, own) if question.awaits_reply else Reply(question)
        for question, own in zip(questions, answers, strict=True)
    ]


def _reply(runner: Runner, question: Question, text: str, answers: Answers) -> Reply:
    if not (named := named_in(text, question.subject, *answers)):
        return Reply(replace(question, awaits_reply=False), text)
    (start, _), name = named[0]
    opening = text[:start].rstrip(" ")
    # Where the reply restates the subject, the model can read it there as well.
    restated = whole_word_spans(opening, question.subject)
    return Reply(
        question.followed_by(runner.tokenizer, opening, restated, text[len(opening) : start]), text, name
    )


class _Generated(NamedTuple):
    text: str


def _generate(runner: Runner, questions: Sequence[Question]) -> list[_Generated]:
    def room(question: Question) -> int:
        return min(LONGEST_REPLY, runner.tokenizer.max_tokens + 1 - len(question.ids))

    texts: dict[int, str] = {}
    for length in set(map(room, questions)):
        places = [place for place, question in enumerate(questions) if room(question) == length]
        paths = [questions[place].path() for place in places]
        texts |= zip(places, generate(runner, paths, length), strict=True)
    return [_Generated(texts[place]) for place in range(len(questions))]


_REPLIES = Task("replies", 1, "Replying", _generate, _Generated, lambda question: len(question.ids))
