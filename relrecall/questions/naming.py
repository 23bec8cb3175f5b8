"""Which answers a text names, and whether an answer could be copied from its question."""

import functools
from collections.abc import Iterable, Sequence

from relrecall.datasets.mentions import is_inside_word, whole_word_spans
from relrecall.extents import Extent
from relrecall.questions.question import Question


def named_in(
    text: str, subject: str, names: Iterable[str], others: tuple[str, ...] = ()
) -> list[tuple[Extent, str]]:
    """The text's mentions of answers, in order, but for those within the subject or within a longer answer.

    So "The Toyota Camry is made by Volvo" does not name Toyota, nor does "Juba is in South Sudan" name Sudan. Case
    counts only in a name of capitals alone, as "US" is. `others` may be thousands, and cost no search each.
    """
    lowered = _lower(text)
    mentions: dict[Extent, str] = {}
    for name in reversed([*names, *_index(others).found_in(lowered)]):
        spans = whole_word_spans(text, name) if name.isupper() else whole_word_spans(lowered, _lower(name))
        mentions |= dict.fromkeys(spans, name)
    subjects = whole_word_spans(lowered, _lower(subject))
    if subjects and subjects[0] in mentions:  # as in "The capital of Singapore is Singapore"
        is_alone = not any(map(str.isalnum, text[: subjects[0][0]] + text[subjects[0][1] :]))
        subjects = () if is_alone else subjects[:1]
    return sorted(
        ((start, end), name)
        for (start, end), name in mentions.items()
        if not any(
            first <= start and end <= last for first, last in {*subjects, *(mentions.keys() - {(start, end)})}
        )
    )


def in_subject(subject: str, answers: Iterable[str]) -> bool:
    """Whether an answer begins or ends a word of the subject, in any case. A number must do both.

    So "Tunis" is in "Tunisia" and "dog" in "bulldog", but "Oman" is not in "Romania", nor "1" in "Apollo 11".
    """
    subject = _lower(subject)
    return any(
        (all if name.isdecimal() else any)(
            not is_inside_word(subject, edge) for edge in (start, start + len(name))
        )
        for name in map(_lower, answers)
        if name in subject
        for start in range(len(subject))
        if subject.startswith(name, start)
    )


def in_context(question: Question, answers: Sequence[str]) -> bool:
    """Whether an answer stands in the passage, or anywhere else in the question but its subject."""
    return any(named_in(question.text[slice(*part)], question.subject, answers) for part in question.written)


class _Index:
    """Names by their spelling, so that a text is searched once for each length, however many they are."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names = {" ".join(_lower(name).split()): name for name in reversed(names)}
        self._lengths = sorted(set(map(len, self._names)))

    def found_in(self, lowered: str) -> list[str]:
        text = " ".join(lowered.split())
        starts = (start for start in range(len(text)) if self._lengths and not is_inside_word(text, start))
        pieces = dict.fromkeys(text[start : start + length] for start in starts for length in self._lengths)
        return [self._names[piece] for piece in pieces if piece in self._names]


_index = functools.lru_cache(maxsize=64)(_Index)


def _lower(text: str) -> str:
    """In lower case, with every letter in its place: "İ" would become two."""
    return text.replace("İ", "i").lower()
