"""A donor's last word is a confound. Its control has the same subject and last token, and poses no relation."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from relrecall.datasets.templates import fill
from relrecall.errors import RelrecallError
from relrecall.network.runner import Runner
from relrecall.questions.framing import Framing
from relrecall.questions.question import Question
from relrecall.relations.transplant.pairs import END

NEUTRAL = (
    "What I remember about [X] is",
    "What I remember about [X] was",
    "When I think of [X],",
    "When I think of [X], I think of",
    "When I think of [X], I think of the",
    "When I think of [X], I think of a",
    "Ever since I heard of [X], I have been interested in",
    "Ever since I heard of [X], I have been surprised by",
    "Ever since I heard of [X], I have looked forward to",
)


def control_texts(given: Sequence[str] | None) -> list[str]:
    given = NEUTRAL if given is None else given
    texts: list[Any] = list(given) if isinstance(given, list | tuple) else [given]
    for text in texts:
        if not isinstance(text, str) or text.count("[X]") != 1 or "[Y]" in text:
            raise RelrecallError(
                f"Each of controls is a text with one [X] and no [Y], such as {NEUTRAL[0]!r}; not {text!r:.60}."
            )
    return texts


def control_of(runner: Runner, framing: Framing, texts: Sequence[str], donor: Question) -> Question:
    """It is plain text, as a chat's other turns may pose the relation."""
    plain, token = Framing(framing.bos), donor.path().ids[donor.named[END.name][0]]
    for text in texts:
        question = plain.located(runner, *fill(text, donor.subject))
        if question.ids[-1] == token:
            return replace(question, target=(token,), named={END.name: (question.last,)})
    # The token joins the subject as the blank start of an answer joins a prompt.
    question = plain.located(runner, *fill("[X]", donor.subject))
    return replace(question, target=(token, token), read=range(1, 2), named={END.name: (question.last + 1,)})
