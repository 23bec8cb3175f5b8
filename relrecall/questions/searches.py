"""Searches in which what to ask next depends on the model's last answer.

A search is a generator. It yields a list of `Continuation`s, is sent what the model makes of them, and returns its
finding. So each reads as a plain procedure, and any number of them still share their passes.
"""

import functools
from collections.abc import Callable, Generator, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from jaxtyping import Float
from torch import Tensor

from relrecall.datasets.mentions import is_inside_word
from relrecall.network.runner import Runner
from relrecall.network.running.passes import Path
from relrecall.network.running.tokenizer import Tokenizer
from relrecall.questions.engine.batches import LAST, Batch, run_paths
from relrecall.questions.engine.scoring import Scorer, padded
from relrecall.questions.resuming import Run, Task
from relrecall.runs.transfers import upload

Finding = TypeVar("Finding")


class Continuation(NamedTuple):
    """A path to score, and the tokens whose log-probabilities are wanted in the place of its target's last."""

    path: Path
    wanted: Sequence[int] = ()

    @property
    def cache_key(self) -> object:
        return self.path.prompt, self.path.target, sorted(self.path.spans.items()), self.wanted


class Continued(NamedTuple):
    """What the model makes of a continuation. From `top` on, the fields are of the place of its target's last token."""

    log_probabilities: list[float]
    ranks: list[int]
    top: int
    top_log_probability: float
    wanted: list[float]
    p_word_end: float  # that a word before this place ends here
    p_digit: float


Search = Generator[list[Continuation], list[Continued], Finding]


def continued(run: Run, continuations: Sequence[Continuation], *, fast: bool = True) -> list[Continued]:
    """What the model makes of each, kept as it is finished."""
    return _in_prompt_order(functools.partial(run.map, _CONTINUING, fast=fast), continuations)


def run_search(runner: Runner, search: Search[Finding], *, fast: bool = True) -> Finding:
    """The search's finding. Each of its steps waits for the device once."""
    try:
        asked = next(search)
        while True:
            asked = search.send(_in_prompt_order(functools.partial(_read, runner, fast=fast), asked))
    except StopIteration as end:
        return end.value


def together(searches: Iterable[Search[Any]]) -> Search[list[Any]]:
    """One search that takes a step of each at a time, and finds the list of their findings."""
    running = dict(enumerate(searches))
    findings: list[Any] = [None] * len(running)
    replies: dict[int, Any] = dict.fromkeys(running)
    while True:
        asked = {}
        for number, reply in replies.items():
            try:
                asked[number] = running[number].send(reply)
            except StopIteration as end:
                findings[number] = end.value
        if not asked:
            return findings
        answers = iter((yield [continuation for own in asked.values() for continuation in own]))
        replies = {number: [next(answers) for _ in own] for number, own in asked.items()}


def continues_a_word(text: str) -> bool:
    """Whether a token with this text would lengthen the word or number before it."""
    return is_inside_word(f"a{text}", 1)


def _in_prompt_order(
    read: Callable[[list[Continuation]], list[Continued]], continuations: Sequence[Continuation]
) -> list[Continued]:
    """Each one's reading. `read` gets them sorted, so that prompts that begin alike share more of their tokens."""
    order = sorted(range(len(continuations)), key=lambda place: continuations[place].path.prompt)
    by_place = dict(zip(order, read([continuations[place] for place in order]), strict=True))
    return [by_place[place] for place in range(len(order))]


def _read(runner: Runner, continuations: Sequence[Continuation], fast: bool) -> list[Continued]:
    classes = upload(_token_classes(runner.tokenizer), runner.device)

    def read(batch: Batch) -> list[Tensor]:
        scorer = Scorer.of(batch)
        logits = batch.run(logits_at=scorer.logits_at).logits
        log_probabilities = logits.log_softmax(-1)
        final = scorer.rows.amax(1)  # a later token has a later row
        wanted = upload(padded([each.wanted for each in batch.own(continuations)], 0), runner.device)
        top = log_probabilities.max(-1)
        by_class = log_probabilities[:, : len(classes)].exp() @ classes[: logits.shape[1]]
        return [
            scorer.by_token(log_probabilities),
            scorer.ranks(logits),
            top.indices[final],
            top.values[final],
            log_probabilities[final[:, None], wanted],
            *by_class[final].unbind(1),
        ]

    paths = [each.path for each in continuations]
    by_batch = runner.without_waiting(
        lambda deferring: list(run_paths(deferring, paths, read, read_from=LAST, fast=fast))
    )
    rows = (row for columns in by_batch for row in zip(*(column.tolist() for column in columns), strict=True))
    return [Continued(*row) for row in rows]


_CONTINUING = Task(
    "continuations", 1, "Asking the model", _read, Continued, lambda each, fast: len(each.path.ids)
)


@functools.lru_cache(maxsize=4)
def _token_classes(tokenizer: Tokenizer) -> Float[Tensor, "vocab class"]:
    """For each token: whether it ends the word before it, and whether it begins with a digit."""
    return torch.tensor(
        [(not continues_a_word(text), text[:1].isdecimal()) for text in tokenizer.token_texts]
    ).float()
