"""A subject's question after some facts of its relation, which show the model what is asked."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from relrecall.datasets.facts import Fact
from relrecall.datasets.templates import fill, spaced_in
from relrecall.errors import RelrecallError
from relrecall.network.runner import Runner
from relrecall.questions.framing import Framing
from relrecall.questions.question import Question


def require_texts(facts: Iterable[Fact], analysis: str) -> None:
    if any(fact.messages for fact in facts):
        raise RelrecallError(
            f"{analysis} puts other facts' prompts before a fact's own, which it cannot do with messages. Give the "
            "facts prompts or templates that are texts, and their turns as chat=."
        )


def demonstrated(
    runner: Runner, framing: Framing, template: str, asked: str | Fact, facts: Sequence[Fact]
) -> Question:
    """One filled template and object on each line, and then the subject's prompt. It is not among them.

    A fact that is `asked` brings its context, which stands before all the lines.
    """
    subject, own = (asked.subject, asked) if isinstance(asked, Fact) else (asked, None)
    lines = [(fill(template, fact.subject)[0], fact.object) for fact in facts if fact.subject != subject]
    opening = "".join(f"{text}{spaced_in(template, text, name)}\n" for text, name in lines)
    text, (start, end) = fill(template, subject)
    question = framing.located(runner, opening + text, (len(opening) + start, len(opening) + end), own)
    return replace(question, template=template)
