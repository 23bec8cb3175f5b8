"""From one prompt, a list of prompts or some facts to questions, under one framing."""

import os
from collections.abc import Sequence
from numbers import Integral
from typing import Any, NamedTuple

import pandas as pd

from relrecall.datasets.fact_sources import FactsLike
from relrecall.datasets.facts import Facts, leaving_out, with_one_object
from relrecall.datasets.named_facts import NAMED_FACTS
from relrecall.datasets.readers.sources import DATA_SUFFIXES
from relrecall.datasets.templates import warn_of_unfilled_slots
from relrecall.errors import RelrecallError, warn
from relrecall.excerpts import excerpt
from relrecall.network.runner import Runner
from relrecall.plurals import counted
from relrecall.questions.chats import is_chat
from relrecall.questions.framing import Framing, Prompt
from relrecall.questions.predictions import with_top_predictions
from relrecall.questions.question import Question
from relrecall.questions.replies import Answers, Reply, replies_to
from relrecall.questions.resuming import Run
from relrecall.questions.targets import NO_DIFFERENCE, OPEN_THE_TURN, Target, with_rival, with_target

PromptsOrFacts = Prompt | Sequence[Prompt] | FactsLike
Subjects = str | Sequence[str] | None  # one for all prompts, or one for each
Targets = Target | Sequence[Target | None] | None
Rivals = Targets | bool  # True is each fact's own


class Asked(NamedTuple):
    """Questions with their targets.

    Attributes:
        questions: One for each prompt or fact.
        settings: What a result records of the model, the data and the framing.
        facts: The facts, if they came from any.
    """

    questions: list[Question]
    settings: dict[str, Any]
    facts: Facts | None = None

    def table(self, runner: Runner) -> pd.DataFrame:
        """Each question's `relation`, `subject`, `prompt` and `target`, any `rival`; of a typed prompt, `is_guess`."""
        rows = [
            (
                each.fact.relation if each.fact else "",
                each.subject,
                each.text,
                runner.tokenizer.decode(each.target),
            )
            for each in self.questions
        ]
        table = pd.DataFrame(rows, columns=["relation", "subject", "prompt", "target"])
        if self.questions[0].rival:
            table["rival"] = [runner.tokenizer.decode(each.rival) for each in self.questions]
        if self.questions[0].fact is None:
            table["is_guess"] = [each.is_guess for each in self.questions]
        return table

    def tokens_read(self, runner: Runner) -> list[str]:
        """The text of what is read of each target."""
        return [
            runner.tokenizer.decode(each.target[each.read.start : each.read.stop]) for each in self.questions
        ]


def ask(
    runner: Runner,
    framing: Framing,
    source: Any,
    subject: Subjects = None,
    target: Targets = None,
    rival: Rivals = False,
    *,
    whole: bool = False,
) -> Asked:
    """The questions of whatever an analysis was given. With `whole`, every token of a target is read."""
    has_rival = rival is not None and rival is not False
    if whole and has_rival:
        raise RelrecallError(
            "A rival is compared at one token, where it first differs. Leave whole or rival out."
        )
    if (prompts := prompts_in(source, is_asked_about=subject is not None or target is not None)) is None:
        if subject is not None or target is not None:
            raise RelrecallError("Facts bring their own subjects and objects. Leave subject and target out.")
        asked = ask_facts(runner, framing, source, rival, whole=whole)
    else:
        if rival is True:
            raise RelrecallError(
                "rival=True takes the rivals that facts carry. For a prompt, give the rival's text."
            )
        asked = ask_prompts(
            runner, framing, prompts, subject, target, rival if has_rival else None, whole=whole
        )
        runner.warn_of_idle_edits([question.path() for question in asked.questions])
    if not has_rival:
        return asked
    rivalled = with_rivals(runner, asked.questions, rival)
    n_left_out = len(asked.questions) - len(rivalled)
    return Asked(
        list(rivalled.values()),
        asked.settings | ({"left_out_for_rival": n_left_out} if n_left_out else {}),
        asked.facts and asked.facts.take(rivalled),
    )


def ask_facts(
    runner: Runner,
    framing: Framing,
    source: Any,
    rival: Rivals = False,
    *,
    whole: bool = False,
) -> Asked:
    """Each fact that has one object, in its own prompt or its first template. `rival` only chooses the facts.

    A question to a chat model is read where its reply names an answer. Facts whose replies name none are left out.
    """
    facts = with_one_object(framing.facts(source, rival))
    questions = [framing.of_fact(runner, facts, fact, 1)[0] for fact in facts]
    replies = replies_to(Run(runner), questions, [Answers.of(facts, fact) for fact in facts])
    if not (kept := [row for row, reply in enumerate(replies) if not reply.lacks_answer]):
        raise RelrecallError(_unanswered(replies[0], facts[0].object))
    questions = [with_target(runner, replies[row].question, facts[row].object, whole=whole) for row in kept]
    facts = leaving_out(
        facts, kept, "gets a reply that names no answer (open the assistant's turn to keep it)"
    )
    runner.warn_of_idle_edits([question.path() for question in questions])
    return _asked(runner, framing, questions, facts, whole=whole)


def ask_prompts(
    runner: Runner,
    framing: Framing,
    prompts: Sequence[Any],
    subject: Subjects,
    target: Targets,
    rival: Rivals = None,
    *,
    whole: bool = False,
) -> Asked:
    """Typed prompts. One that has no target follows the model's top prediction.

    A question to a chat model is read where its reply names the target, or else the `rival`, which is not set here.
    """
    subjects, targets = for_each(prompts, "subject", subject), for_each(prompts, "target", target)
    questions = [
        framing.question(runner, prompt, name) for prompt, name in zip(prompts, subjects, strict=True)
    ]
    warn_of_unfilled_slots(question.prompt for question in questions)
    questions = _at_answers(runner, questions, targets, for_each(prompts, "rival", rival))
    untargeted = [question for question, own in zip(questions, targets, strict=True) if own is None]
    predicted = iter(with_top_predictions(runner, untargeted, whole=whole))
    questions = [
        next(predicted) if own is None else with_target(runner, question, own, whole=whole)
        for question, own in zip(questions, targets, strict=True)
    ]
    return _asked(runner, framing, questions, whole=whole)


def with_rivals(runner: Runner, questions: Sequence[Question], rival: Rivals) -> dict[int, Question]:
    """By their places, the questions with their rivals. Those that have no token to compare are left out."""
    if rival is True:
        rival = [question.fact.rival if question.fact else None for question in questions]
    rivals = zip(questions, for_each(questions, "rival", rival), strict=True)
    rivalled = {place: own for place, each in enumerate(rivals) if (own := with_rival(runner, *each))}
    if not rivalled:
        raise RelrecallError(f"There is no token to compare, as {NO_DIFFERENCE}. Choose another rival.")
    if n_left_out := len(questions) - len(rivalled):
        warn(f"{counted(n_left_out, 'prompt is', 'prompts are')} left out, as {NO_DIFFERENCE}.")
    return rivalled


def for_each(prompts: Sequence[Any], name: str, given: Any) -> list[Any]:
    """An argument's value for each prompt. A text, or a list of token ids, serves them all."""
    values = None if isinstance(given, str) or not hasattr(given, "__iter__") else list(given)
    if not values:
        return [given if values is None else values] * len(prompts)
    if not isinstance(values[0], str) and (
        isinstance(values[0], Integral) or getattr(values[0], "ndim", None) == 0
    ):
        if len(values) == len(prompts) > 1:
            raise RelrecallError(
                f"{name}={values!r:.60} could be one answer's token ids, or one number for each prompt. Give numbers "
                "as texts, and token ids as one list for each prompt."
            )
        return [values] * len(prompts)
    if len(values) != len(prompts):
        raise RelrecallError(
            f"{name} has {counted(len(values), 'value')} for {counted(len(prompts), 'prompt')}. Give one text, or "
            "one for each prompt."
        )
    return values


def prompts_in(source: Any, *, is_asked_about: bool) -> list[Any] | None:
    """The prompts, if the source is one or a list of them; None if it names or holds facts.

    A text is a prompt unless it names a data set or a file. With a subject or a target, it always is.
    """
    listed: Any = [source] if isinstance(source, str) or is_chat(source) else source
    listed = listed.tolist() if getattr(listed, "ndim", None) == 1 else listed  # a column of a table
    if (
        not isinstance(listed, list | tuple)
        or not listed
        or not all(isinstance(each, str) or is_chat(each) for each in listed)
    ):
        return None
    texts = [] if is_asked_about else [each for each in listed if isinstance(each, str)]
    if any(map(_names_facts, texts)):
        return None
    if doubtful := [text for text in texts if text.lower().endswith(DATA_SUFFIXES)]:
        raise RelrecallError(
            f"There is no file {doubtful[0]!r:.80}. If that text is a prompt, give its subject= or target= too."
        )
    return list(listed)


def _at_answers(
    runner: Runner, questions: Sequence[Question], targets: Sequence[Any], rivals: Sequence[Any]
) -> list[Question]:
    """Token ids and top predictions are of the very next token, so only a target in words is looked for."""
    places = [place for place, target in enumerate(targets) if isinstance(target, str) and target.strip()]
    names = [[own.strip() for own in (targets[at], rivals[at]) if isinstance(own, str)] for at in places]
    replies = replies_to(Run(runner), [questions[place] for place in places], list(map(Answers, names)))
    placed = list(questions)
    for place, reply in zip(places, replies, strict=True):
        if reply.lacks_answer:
            raise RelrecallError(_unanswered(reply, targets[place]))
        placed[place] = reply.question
    return placed


def _unanswered(reply: Reply, answer: str) -> str:
    return (
        f"The model's reply to {excerpt(reply.question.prompt)!r} is {reply.text!r:.120}, which has no place for "
        f"{answer!r}. {OPEN_THE_TURN}"
    )


def _names_facts(text: str) -> bool:
    is_a_files_name = len(text.split()) == 1 and text.lower().endswith(DATA_SUFFIXES)
    return text in ("sample", *NAMED_FACTS) or is_a_files_name or os.path.exists(os.path.expanduser(text))


def _asked(
    runner: Runner, framing: Framing, questions: list[Question], facts: Facts | None = None, *, whole: bool
) -> Asked:
    of_data = {} if facts is None else facts.settings
    of_reading = {"whole": True} if whole else {}
    return Asked(
        questions, runner.settings | of_data | framing.settings(runner, questions[0]) | of_reading, facts
    )
