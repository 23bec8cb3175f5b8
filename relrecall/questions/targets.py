"""From an answer in words to its tokens, and which of those are read."""

import operator
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import takewhile

import regex

from relrecall.datasets.templates import spaced, spaced_in
from relrecall.errors import RelrecallError
from relrecall.models.question import Question
from relrecall.models.runner import Runner
from relrecall.models.running.passes import Ids
from relrecall.models.running.tokenizer import Tokenizer

Target = str | Sequence[int]  # a text, or token ids
SIGNS = r"[\p{Sc}+\-\N{MINUS SIGN}]{0,2}"  # and currency symbols
NUMBER = regex.compile(rf"\s*{SIGNS}\.?\d+([.,]\d+)*")
NO_DIFFERENCE = "the target and the rival are the same, or one begins the other"


def with_target(runner: Runner, question: Question, target: Target, *, whole: bool = False) -> Question:
    """The question, following this answer. With `whole`, all its tokens are read."""
    ids = target_ids(runner, question, target)
    runner.tokenizer.require_fit(len(question.ids) + len(ids) - 1, question.text)
    return replace(question, target=ids, read=read_tokens(runner.tokenizer, ids, whole=whole))


def with_rival(runner: Runner, question: Question, rival: Target) -> Question | None:
    """The question, read at the first token at which its target and the rival differ; None if there is none."""
    ids = with_target(runner, question, rival).target
    pairs = enumerate(zip(question.target, ids, strict=False))
    place = next((place for place, (own, other) in pairs if own != other), None)
    return None if place is None else replace(question, rival=ids, read=range(place, place + 1))


def read_tokens(tokenizer: Tokenizer, target: Ids, *, whole: bool = False) -> range:
    """The places in a target that are read: its first token that is not blank, and the rest of a number."""
    texts = (tokenizer.decode([token]) for token in target)
    start = next((place for place, text in enumerate(texts) if text.strip()), 0)
    if whole:
        return range(start, len(target))
    number = NUMBER.match(tokenizer.decode(target))
    stop = start + 1
    while number and len(tokenizer.decode(target[:stop])) < number.end():
        stop += 1
    return range(start, stop)


def common_start(answers: Sequence[Ids]) -> Ids:
    """The tokens that all the answers begin with. Each keeps at least its last."""
    columns = zip(*(answer[:-1] for answer in answers), strict=False)
    return tuple(column[0] for column in takewhile(lambda column: len(set(column)) == 1, columns))


def target_ids(runner: Runner, question: Question, target: Target) -> Ids:
    """The target's tokens after the question's prompt."""
    if not isinstance(target, str):
        return _given_ids(runner, target)
    if not target.strip():
        raise RelrecallError("The target is empty. Give its text, or leave it out for the top prediction.")
    text = spaced_answer(question, unicodedata.normalize("NFC", target.rstrip()))
    return runner.tokenizer.continuation(question.text, text)


def spaced_answer(question: Question, name: str) -> str:
    """The answer, with the space that the template puts before it; without one, that would stand before a word."""
    opens_a_turn = bool(question.turns) and question.turns[-1][1] < len(question.text)
    fact = question.fact
    has_no_slot = fact is not None and fact.prompt is not None and fact.space_before_object is None
    if not question.template or opens_a_turn or has_no_slot:
        return spaced(question.text, name)
    return spaced_in(question.template, question.text, name)


def _given_ids(runner: Runner, target: Iterable[int]) -> Ids:
    try:
        ids = tuple(map(operator.index, target))
    except TypeError:
        raise RelrecallError(f"The target must be text or a list of token ids, not {target!r:.60}.") from None
    if not ids or not all(0 <= token < runner.vocabulary for token in ids):
        raise RelrecallError(f"Target ids must lie from 0 to {runner.vocabulary - 1}, not {list(ids)}.")
    return ids
