"""A model's answer to a prompt: how likely the right objects are, and which candidate is likeliest.

A candidate is never likelier than its first token. So one pass bounds them all, and only those whose bound
beats the best so far are run to their end, the most promising first. The result is exact.
"""

import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from relrecall.network.runner import Runner
from relrecall.network.running.passes import Ids
from relrecall.questions.predictions import after, ending, prediction
from relrecall.questions.question import Question
from relrecall.questions.resuming import Run, Task
from relrecall.questions.searches import Continuation, Search, continued, run_search, together
from relrecall.questions.targets import NUMBER, read_tokens
from relrecall.runs.cache import content_key

FIRST_ROUND, GROWTH = 4, 4  # candidates that are run for each prompt


@dataclass(frozen=True)
class Candidates:
    """The answers to choose among, as their names and as their tokens."""

    names: tuple[str, ...] = ()
    tokens: tuple[Ids, ...] = ()

    @functools.cached_property
    def longer(self) -> dict[int, set[int]]:
        """For each candidate that begins another, by its place: the tokens that would turn it into one."""
        order = sorted(range(len(self.names)), key=self.names.__getitem__)
        longer: dict[int, set[int]] = {}
        for rank, place in enumerate(order):
            own = self.tokens[place]
            for other in itertools.islice(order, rank + 1, None):
                if not self.names[other].startswith(self.names[place]):
                    break
                ids = self.tokens[other]
                longer.setdefault(place, set()).update(ids[len(own) :][:1] if ids[: len(own)] == own else ())
        return longer

    @functools.cached_property
    def cache_key(self) -> str:
        return content_key(self.tokens)


class Asking(NamedTuple):
    """A question, the answers that count as right, and any candidates."""

    question: Question
    accepted: tuple[Ids, ...]
    candidates: Candidates = Candidates()

    @property
    def cache_key(self) -> object:
        return self.question.cache_key, self.accepted, self.candidates.cache_key


class Answer(NamedTuple):
    """Of several accepted answers, the best counts.

    Attributes:
        log_probability: Of the whole answer.
        rank: Of the token that is read; of a number, the worst.
        is_top: Whether greedy decoding gives the answer, and ends its last word there.
        prediction: The tokens of the model's top prediction.
        prediction_log_probability: Of those.
        candidate: The place of the likeliest candidate; None if there are none.
        candidate_log_probability: Its score.
    """

    log_probability: float
    rank: int
    is_top: bool
    prediction: Sequence[int]
    prediction_log_probability: float
    candidate: int | None
    candidate_log_probability: float


def answers_to(run: Run, askings: Sequence[Asking], *, fast: bool = True) -> list[Answer]:
    """Each answer. Unless `fast`, every candidate is run, alone."""
    return run.map(_ANSWERS, askings, fast=fast)


def ranks_of(run: Run, questions: Sequence[Question], *, fast: bool = True) -> list[int]:
    """The rank of what is read of each question's target."""
    paths = [question.up_to_read().path() for question in questions]
    found = continued(run, list(map(Continuation, paths)), fast=fast)
    return [max(own.ranks[each.read.start :]) for each, own in zip(questions, found, strict=True)]


def following(runner: Runner, question: Question, answer: Ids) -> Question:
    """The question, with these tokens as its target."""
    return replace(question, target=answer, read=read_tokens(runner.tokenizer, answer))


def _answer(runner: Runner, asking: Asking, fast: bool) -> Search[Answer]:
    question, accepted, candidates = asking
    followed = [following(runner, question, answer) for answer in accepted]
    first, *scored = yield [
        after(runner.tokenizer, question, wanted=[tokens[0] for tokens in candidates.tokens]),
        *(Continuation(each.path()) for each in followed),
    ]
    known = {answer: sum(own.log_probabilities) for answer, own in zip(accepted, scored, strict=True)}
    greedy = [answer for answer, own in zip(accepted, scored, strict=True) if max(own.ranks) == 1]
    expects_a_number = any(NUMBER.match(runner.tokenizer.decode(answer)) for answer in accepted)
    top, best, *endings = yield from together(
        [
            prediction(runner, question, first, any_number=expects_a_number),
            _likeliest(runner, asking, first.wanted, known, fast),
            *(ending(runner, question, answer) for answer in greedy),
        ]
    )
    return Answer(
        max(known.values()),
        min(
            max(own.ranks[each.read.start : each.read.stop])
            for each, own in zip(followed, scored, strict=True)
        ),
        any(end.is_said for end in endings),
        *top,
        *best,
    )


def _likeliest(
    runner: Runner, asking: Asking, of_first_tokens: Sequence[float], known: dict[Ids, float], fast: bool
) -> Search[tuple[int | None, float]]:
    """Find the likeliest candidate and its score. `known` are the log-probabilities of some answers."""
    question, _, candidates = asking
    bounds = list(of_first_tokens[: len(candidates.tokens)])
    if runner.named_tokens:  # an edit at the token that is read moves on when a blank one is put before it
        texts = runner.tokenizer.token_texts
        bounds = [
            bound if texts[tokens[0]].strip() else 0.0
            for bound, tokens in zip(bounds, candidates.tokens, strict=True)
        ]
    if fast:
        known = {
            tokens: bound for tokens, bound in zip(candidates.tokens, bounds, strict=True) if len(tokens) == 1
        } | known

    def score(place: int) -> Search[float]:
        tokens = candidates.tokens[place]

        def whole() -> Search[float]:
            if tokens in known:
                return known[tokens]
            (own,) = yield [Continuation(following(runner, question, tokens).path())]
            return sum(own.log_probabilities)

        ends = (
            [ending(runner, question, tokens, candidates.longer[place])] if place in candidates.longer else []
        )
        log_probability, *endings = yield from together([whole(), *ends])
        return log_probability + sum(end.log_probability for end in endings)

    scores = {
        place: known[tokens]
        for place, tokens in enumerate(candidates.tokens)
        if tokens in known and place not in candidates.longer
    }
    count = FIRST_ROUND if fast else len(bounds)
    while True:
        best = max(scores.values(), default=-math.inf) if fast else -math.inf
        hopeful = [place for place, bound in enumerate(bounds) if bound >= best and place not in scores]
        if not hopeful:
            break
        places = sorted(hopeful, key=lambda place: -bounds[place])[:count]
        scores |= zip(places, (yield from together(map(score, places))), strict=True)
        count *= GROWTH
    likeliest = max(sorted(scores), key=scores.__getitem__, default=None)
    return likeliest, max(scores.values(), default=-math.inf)


def _answers(runner: Runner, askings: Iterable[Asking], fast: bool) -> list[Answer]:
    return run_search(runner, together(_answer(runner, asking, fast) for asking in askings), fast=fast)


_ANSWERS = Task(
    "answers", 2, "Asking the model", _answers, Answer, lambda asking, fast: len(asking.question.ids)
)
