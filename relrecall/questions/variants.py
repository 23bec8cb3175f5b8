"""Many different changes at each question's last token. All that comes before it runs once."""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

from jaxtyping import Int
from torch import Tensor

from relrecall.models.engine.batches import Batch
from relrecall.models.engine.scoring import Scores, score_paths
from relrecall.models.question import Question
from relrecall.models.runner import Runner
from relrecall.models.running.passes import Patch, Path
from relrecall.runs.transfers import upload

Numbers = Int[Tensor, " run"]
# From a site, a layer, each run's question and variant, and its state at the last token, to the state that it gets.
Change = Callable[[str, int, Numbers, Numbers, Tensor], Tensor]


class Reading(NamedTuple):
    """One token of a question's target, asked for after the tokens before it."""

    question: Question
    place: int

    @property
    def last(self) -> int:
        return len(self.question.ids) - 1 + self.place

    def path(self, marks: Mapping[int, Hashable] | None = None) -> Path:
        ids, target = self.question.ids, self.question.target
        return self.question.path(marks)._replace(
            prompt=ids + target[: self.place], target=(target[self.place],)
        )


def score_variants(
    runner: Runner,
    questions: Sequence[Question | Reading],
    n_variants: int,
    sites: Sequence[str],
    change: Change,
    *,
    ranked: bool = False,
    fast: bool = True,
) -> Scores:
    """The targets' scores, [question, variant], when `change` acts at some sites of every layer."""
    runner.require("patches")
    paths = [
        question.path({question.last: (number, variant)})
        for number, question in enumerate(questions)
        for variant in range(n_variants)
    ]

    def patches(batch: Batch) -> list[Patch]:
        marks = batch.marked()
        tokens = batch.numbered(list(marks))
        numbers, variants = upload(list(marks.values()), runner.device).T

        def apply(site: str, layer: int, state: Tensor) -> Tensor:
            changed = change(site, layer, numbers, variants, tokens.of(state).to(runner.device))
            return state.index_put(tokens.beside(state), changed.to(state))

        return [
            Patch((site, layer), functools.partial(apply, site, layer))
            for site in sites
            for layer in (runner.attention_layers if site == "z" else range(runner.n_layers))
        ]

    scores = score_paths(runner, paths, patches, ranked=ranked, fast=fast)
    shape = (len(questions), n_variants)
    return Scores(
        scores.log_probability.view(shape), None if scores.is_top is None else scores.is_top.view(shape)
    )
