"""From a user's words or positions to a span in each question."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np

from relrecall.datasets.mentions import whole_word_spans
from relrecall.errors import RelrecallError
from relrecall.excerpts import excerpt
from relrecall.plurals import counted
from relrecall.questions.question import Question

GivenSpan = str | int | Sequence[int] | None


def positions_in(questions: Sequence[Question], name: str, given: Any) -> list[tuple[int, ...]]:
    """Each question's positions. A list of numbers serves them all, and any other list has an item for each."""
    given = given.tolist() if hasattr(given, "tolist") else given
    if not isinstance(given, list | tuple) or all(isinstance(each, Integral) for each in given):
        given = [given] * len(questions)
    elif len(given) != len(questions):
        raise RelrecallError(
            f"The span {name!r} has {counted(len(given), 'value')} for {counted(len(questions), 'question')}. Give "
            "one text or one list of positions, or one for each question."
        )
    return list(map(_positions, questions, given))


def _positions(question: Question, given: Any) -> tuple[int, ...]:
    text = question.text
    if given is None:
        return ()
    if isinstance(given, str):
        if not (extents := whole_word_spans(text, given)):
            raise RelrecallError(
                f"{given!r} is not in {excerpt(text)!r} as whole words. Match its spelling and case."
            )
        return question.tokens_in(extents)
    length, positions = question.last + 1, np.atleast_1d(given).tolist()
    if not positions or not all(
        isinstance(place, int) and -length <= place < question.read_positions.stop for place in positions
    ):
        raise RelrecallError(
            f"A span is words, or positions from 0 to {length - 1} in {excerpt(text)!r}; not {given!r:.60}."
        )
    return tuple(sorted({place + length if place < 0 else place for place in positions}))
