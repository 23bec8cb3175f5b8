"""From an answer in words to its tokens, and which of those are read."""

import operator
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import takewhile

import regex

from relrecall.datasets.templates import spaced, spaced_in
from relrecall.errors import RelrecallError
from relrecall.excerpts import excerpt
from relrecall.network.runner import Runner
from relrecall.network.running.passes import Ids
from relrecall.network.running.tokenizer import Tokenizer
from relrecall.questions.question import Question

Target = str | Sequence[int]  # a text, or token ids
SIGNS = r"[\p{Sc}+\-\N{MINUS SIGN}]{0,2}"  # and currency symbols
NUMBER = regex.compile(rf"\s*{SIGNS}\.?\d+([.,]\d+)*")
PART_OF_A_LETTER = "\N{REPLACEMENT CHARACTER}"  # what such a token decodes to
OPEN_THE_TURN = (
    "Open the assistant's turn so that the answer comes next: with chat='What is the capital of {subject}?', the "
    "prompt 'The capital of France is' opens it. To read the reply's very first word, end the messages with "
    "{'role': 'assistant', 'content': ''}."
)
NO_DIFFERENCE = "the target and the rival are the same, or one begins the other"


def with_target(runner: Runner, question: Question, target: Target, *, whole: bool = False) -> Question:
    """The question, following this answer. With `whole`, all its tokens are read."""
    ids = target_ids(runner, question, target)
    runner.tokenizer.require_fit(len(question.ids) + len(ids) - 1, question.text)
    read = read_tokens(runner.tokenizer, ids, whole=whole)
    return replace(question, target=ids, read=read, awaits_reply=False)


def with_rival(runner: Runner, question: Question, rival: Target) -> Question | None:
    """The question, read at the first token at which its target and the rival differ; None if there is none."""
    ids = with_target(runner, question, rival).target
    pairs = enumerate(zip(question.target, ids, strict=False))
    place = next((place for place, (own, other) in pairs if own != other), None)
    return None if place is None else replace(question, rival=ids, read=range(place, place + 1))


def read_tokens(tokenizer: Tokenizer, target: Ids, *, whole: bool = False) -> range:
    """The places in a target that are read: its first token that is not blank, and the rest of a letter or number."""
    texts = (tokenizer.decode([token]) for token in target)
    start = next((place for place, text in enumerate(texts) if text.strip()), 0)
    if whole:
        return range(start, len(target))
    number = NUMBER.match(tokenizer.decode(target))
    stop = letter_end(tokenizer, target, start)
    while number and len(tokenizer.decode(target[:stop])) < number.end():
        stop += 1
    return range(start, stop)


def letter_end(tokenizer: Tokenizer, target: Ids, place: int) -> int:
    """One past the token that finishes the first letter to which the token at `place` adds."""

    def n_letters(stop: int) -> int:
        return len("".join(tokenizer.decode(target[:stop]).replace(PART_OF_A_LETTER, "").split()))

    if PART_OF_A_LETTER not in tokenizer.decode(target[: place + 1]):
        return place + 1
    before = max(map(n_letters, range(place + 1)))
    return next((stop for stop in range(place + 1, len(target)) if n_letters(stop) > before), len(target))


def require_answer_next(question: Question) -> None:
    if question.awaits_reply:
        raise RelrecallError(
            f"This reads the answer at the next token, and a chat model's reply to {excerpt(question.prompt)!r} need "
            f"not begin with it. {OPEN_THE_TURN}"
        )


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
    require_answer_next(question)
    text = spaced_answer(question, unicodedata.normalize("NFC", target.rstrip()))
    return runner.tokenizer.continuation(question.text, text)


def spaced_answer(question: Question, name: str) -> str:
    """The answer, with the space that the template puts before it; without one, that would stand before a word."""
    if name[:1].isspace():
        return name
    if question.gap is not None:
        return question.gap + name
    ends_otherwise = question.written[-1][1] < len(question.text)
    fact = question.fact
    has_no_slot = fact is not None and fact.prompt is not None and fact.space_before_object is None
    if not question.template or ends_otherwise or has_no_slot:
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
