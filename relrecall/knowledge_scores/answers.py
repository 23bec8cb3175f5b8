"""A model's answer to a prompt: how likely the right objects are, and which candidate is likeliest.

A candidate is never likelier than its first token. So one pass bounds them all, and only those whose bound
beats the best so far are run to their end, the most promising first. The result is exact.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch

from relrecall.knowledge_scores.continuations import Continuation, Scored, score_continuations
from relrecall.models.runner import Runner
from relrecall.models.running.passes import Ids

TOP = 10
FIRST_ROUND, GROWTH = 4, 4  # candidates that are run for each prompt


class Question(NamedTuple):
    prompt: Ids
    candidates: Sequence[Ids]
    right: Sequence[int]  # places among the candidates


class Answer(NamedTuple):
    log_probability: float  # of the likeliest right candidate
    rank: int  # of the best of their first tokens, from 1
    is_top: bool  # whether greedy decoding gives one of them
    top_tokens: list[int]
    top_log_probability: float
    candidate: int
    candidate_log_probability: float


class _Search:
    """For one question's likeliest candidate."""

    def __init__(self, question: Question, first: Scored) -> None:
        self.question, distribution = question, first.after_prompt
        bounds = distribution[[tokens[0] for tokens in question.candidates]]
        self._bounds: list[float] = bounds.tolist()
        self._scores = {
            place: bound for place, bound in enumerate(self._bounds) if len(question.candidates[place]) == 1
        }
        self._rank = int((distribution > bounds[list(question.right)].max()).sum()) + 1
        self._top, self._is_top = torch.topk(distribution, TOP), False

    def record(self, place: int, scored: Scored) -> None:
        self._scores[place] = scored.log_probability
        self._is_top |= scored.is_greedy and place in self.question.right

    def hopeful(self, count: int) -> list[int]:
        best = max(self._scores.values(), default=-math.inf)
        places = [
            place for place, bound in enumerate(self._bounds) if bound >= best and place not in self._scores
        ]
        return sorted(places, key=lambda place: -self._bounds[place])[:count]

    def answer(self) -> Answer:
        candidate = max(sorted(self._scores), key=self._scores.__getitem__)
        return Answer(
            log_probability=max(self._scores[place] for place in self.question.right),
            rank=self._rank,
            is_top=self._is_top,
            top_tokens=self._top.indices.tolist(),
            top_log_probability=float(self._top.values[0]),
            candidate=candidate,
            candidate_log_probability=self._scores[candidate],
        )


def answer_questions(fast: bool, runner: Runner, questions: Sequence[Question]) -> list[Answer]:
    """Unless `fast`, every candidate is run, alone."""
    searches: dict[int, _Search] = {}
    wanted = {
        number: question.right if fast else range(len(question.candidates))
        for number, question in enumerate(questions)
    }
    count = FIRST_ROUND
    while any(wanted.values()):
        askers = defaultdict(list)
        for number, places in wanted.items():
            prompt, candidates, _ = questions[number]
            for place in places:
                askers[Continuation(prompt, candidates[place])].append((number, place))
        for continuation, scored in score_continuations(runner, list(askers), fast=fast):
            for number, place in askers[continuation]:
                if number not in searches:
                    searches[number] = _Search(questions[number], scored)
                searches[number].record(place, scored)
        wanted = {number: search.hopeful(count) for number, search in searches.items()}
        count *= GROWTH
    return [searches[number].answer() for number in range(len(questions))]
