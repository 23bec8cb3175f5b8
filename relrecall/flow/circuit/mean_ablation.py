"""Replacing sets of heads by their means, at the token whose prediction is read.

A number has several such tokens. Each is asked for on its own, after those before it, and has a mean of its own.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from relrecall.experiments.questions import Questions
from relrecall.experiments.scores import TARGET
from relrecall.network.editing.edits import Replace
from relrecall.network.editing.positions import Span
from relrecall.questions.asking import Asked
from relrecall.questions.head_sets import all_heads
from relrecall.questions.question import Question
from relrecall.questions.resuming import Run

Means = Float[Tensor, "digit layer head d_head"]
READER = Span("the token that is read")


class MeanAblation:
    """Some questions, whose heads are read and replaced."""

    def __init__(self, run: Run, questions: Sequence[Question], *, fast: bool = True) -> None:
        self._runner, self._n_questions = run.runner, len(questions)
        digits = [
            (row, digit) for row, question in enumerate(questions) for digit in range(len(question.read))
        ]
        self._rows, self._digits = torch.tensor(digits).T
        self._asked = Questions(
            run, Asked([_at_digit(questions[row], digit) for row, digit in digits], {}), fast=fast
        )

    def means(self) -> Means:
        """Each head's mean `z` at the first token that is read, at the second where there is one, and so on."""
        z = self._asked.read("z", token=READER)
        return torch.stack([z[self._digits == digit].mean(0) for digit in self._digits.unique()])

    def single_head_drops(self, means: Means) -> Float[Tensor, "question layer head"]:
        """How far the log-probability falls when each head alone is replaced. It is NaN in a layer without heads."""
        heads, values = all_heads(self._runner), self._values(means)
        unedited, ablated = self._scores(
            {
                (layer, head): Replace("z", layer, values[:, layer, head], head=head, token=READER)
                for layer, head in heads
            }
        )
        drops = ablated.new_full((self._n_questions, self._runner.n_layers, self._runner.n_heads), torch.nan)
        drops[:, *torch.tensor(heads).T] = unedited[:, None] - ablated
        return drops

    def scores(
        self, means: Means, replaced: Bool[Tensor, "question variant layer head"]
    ) -> Float[Tensor, "question variant"]:
        """The log-probability of what is read, with the heads that are `replaced`."""
        values, shares = self._values(means), replaced[self._rows].unbind(1)
        variants = [Replace("z", None, values, share=share, token=READER) for share in shares]
        return self._scores(dict(enumerate(variants)))[1]

    def _values(self, means: Means) -> Tensor:
        """One for all, or each digit's. The means may be of shorter numbers."""
        return means[self._digits.clamp(max=len(means) - 1)] if self._digits.any() else means[:1]

    def _scores(self, variants: Mapping[Any, Replace]) -> tuple[Tensor, Tensor]:
        scores = self._asked.score(variants)
        unedited, edited = (
            torch.tensor(scores.with_no_edit("log_probability")),
            scores.log_probabilities[TARGET],
        )
        return self._by_question(unedited), self._by_question(edited.double())

    def _by_question(self, by_digit: Tensor) -> Tensor:
        return by_digit.new_zeros(self._n_questions, *by_digit.shape[1:]).index_add_(0, self._rows, by_digit)


def _at_digit(question: Question, digit: int) -> Question:
    """The question whose target is one token of what is read, and whose prompt has those before it."""
    place, encoding = question.read[digit], question.encoding
    end = (len(encoding.text),) * 2
    encoding = replace(
        encoding, ids=encoding.ids + question.target[:place], offsets=encoding.offsets + (end,) * place
    )
    spans = {**question.spans, "subject": question.subject_tokens, READER.name: (question.last + digit,)}
    return replace(question, encoding=encoding, named=spans, target=(question.target[place],), read=range(1))
