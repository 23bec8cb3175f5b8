"""The logit lens at every token, for several targets at once."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor

from relrecall.errors import RelrecallError, warn
from relrecall.flow.lens_map_result import LensMap
from relrecall.models.analysis import analysis
from relrecall.models.engine.batches import read_states
from relrecall.models.engine.scoring import padded, rank_of
from relrecall.models.framing import Chat, Framing, Occurrence
from relrecall.models.load import ModelLike, load_runner
from relrecall.models.question import Question
from relrecall.models.resuming import Run, Task
from relrecall.models.runner import Runner
from relrecall.models.running.tokenizer import Bos
from relrecall.models.verbs import unembedded
from relrecall.options import NotGiven
from relrecall.options.general import MentionOptions, RunningOptions
from relrecall.options.recall import AnswerOptions, LensMapOptions
from relrecall.plurals import counted
from relrecall.questions.asking import PromptsOrFacts, Subjects, ask
from relrecall.questions.targets import with_target
from relrecall.runs.jobs import Client
from relrecall.runs.transfers import upload


@analysis(AnswerOptions, LensMapOptions, MentionOptions, RunningOptions)
def lens_map(
    model: ModelLike,
    prompt: PromptsOrFacts,
    *,
    targets: str | Sequence[str] | Sequence[Sequence[str]] = LensMapOptions.targets,
    subject: Subjects = AnswerOptions.subject,
    context: bool | None = LensMapOptions.context,
    bos: Bos | NotGiven = MentionOptions.bos,
    chat: Chat | NotGiven = MentionOptions.chat,
    occurrence: Occurrence = MentionOptions.occurrence,
    cache: bool = RunningOptions.cache,
    client: Client | None = RunningOptions.client,
) -> LensMap:
    """Unembed the residual of every token at every layer, and look there for each target's first token.

    A blank token before that, as before a number, is appended to the prompt.

    Args:
        model: A `Model`, or anything that `load_model` takes.
        prompt: A prompt, as a text or a chat's messages; a list of prompts; or `Facts`, or anything that
            `load_facts` takes.
    """
    runner = load_runner(model)
    runner.require("unembedding", "The logit lens")
    asked = ask(runner, Framing.of(runner, bos, chat, occurrence, context), prompt, subject)
    runner.warn_of_rounding("ranks")
    by_prompt = _targets_by_prompt(targets, len(asked.questions))
    sought = [
        _sought(runner, question, own) for question, own in zip(asked.questions, by_prompt, strict=True)
    ]
    items = [_item(list(own.values())) for own in sought]
    decode, tables = functools.cache(lambda token: runner.tokenizer.decode([token])), []
    for fact, (item, own, found) in enumerate(
        zip(items, sought, Run(runner, cache, client).map(_MAP, items), strict=True)
    ):
        target, position, layer = np.indices(found.ranks.shape).reshape(3, -1)
        cells = {
            "fact": fact,
            "target": np.array(list(own))[target],
            "target_token": np.array(list(map(decode, item.tokens)))[target],
            "position": position,
            "token": np.array(item.question.pieces(runner.tokenizer))[position],
            "layer": layer,
            "probability": found.log_probabilities.flatten().double().exp(),
            "rank": found.ranks.flatten(),
            "top_token": list(map(decode, found.tops[position, layer].tolist())),
        }
        tables.append(pd.DataFrame(cells))
    settings = dict(asked.settings)
    if "context" in settings.pop("unused", ()):  # a fact's rival is always looked for
        settings["unused"] = ["context"]
    return LensMap(
        settings=settings,
        facts=asked.table(runner).drop(columns=["target", "is_guess"], errors="ignore"),
        cells=pd.concat(tables, ignore_index=True),
    )


class _Item(NamedTuple):
    question: Question
    tokens: tuple[int, ...]  # those that are sought

    @property
    def cache_key(self) -> object:
        return self.question.cache_key, self.tokens


class _Readings(NamedTuple):
    log_probabilities: Float[Tensor, "target token layer"]
    ranks: Int[Tensor, "target token layer"]
    tops: Int[Tensor, "token layer"]


def _read(runner: Runner, items: Sequence[_Item]) -> list[_Readings]:
    paths = [item.question.path() for item in items]
    lengths = [len(path.ids) for path in paths]
    residuals = read_states(runner, paths, list(map(range, lengths)), ["resid"])["resid"]
    of_rows = torch.tensor(lengths) * runner.n_layers
    sought = upload(
        padded([item.tokens for item in items], 0).repeat_interleave(of_rows, dim=0), runner.device
    )

    def measure(logits: Tensor, rows: slice) -> tuple[Tensor, Tensor, Tensor]:
        ranks = torch.stack([rank_of(logits, tokens) for tokens in sought[rows].T], dim=1)
        return logits.gather(1, sought[rows]) - logits.logsumexp(1, keepdim=True), ranks, logits.argmax(1)

    measured = zip(*unembedded(runner, residuals.flatten(0, 1), measure), strict=True)
    by_item = (torch.cat(parts).unflatten(0, (-1, runner.n_layers)).split(lengths) for parts in measured)
    return [
        _Readings(
            log_probabilities.movedim(2, 0)[: len(item.tokens)], ranks.movedim(2, 0)[: len(item.tokens)], tops
        )
        for item, log_probabilities, ranks, tops in zip(items, *by_item, strict=True)
    ]


_MAP = Task("lens map", 1, "Reading the lens", _read, _Readings, lambda item: 8 * len(item.question.ids))


def _targets_by_prompt(targets: Any, count: int) -> list[list[str]]:
    listed = [targets] if isinstance(targets, str) or not hasattr(targets, "__iter__") else list(targets)
    by_prompt: list[Any] = [listed] * count if all(isinstance(each, str) for each in listed) else listed
    if len(by_prompt) != count or not all(isinstance(each, list | tuple) for each in by_prompt):
        raise RelrecallError(
            f"targets is a list of texts, or one such list for each prompt; not {targets!r:.60} for "
            f"{counted(count, 'prompt')}."
        )
    return list(map(list, by_prompt))


def _item(followed: Sequence[Question]) -> _Item:
    """One prompt with its targets' tokens. A blank token that opens a target joins it, so that the next is reached."""
    longest = max(followed, key=lambda each: each.last)
    any_token = 0  # a target's last token is never run
    start = longest.read.start
    question = replace(longest, target=(*longest.target[:start], any_token), read=range(start, start + 1))
    return _Item(question, tuple(each.target[each.read.start] for each in followed))


def _sought(runner: Runner, question: Question, targets: Sequence[str]) -> dict[str, Question]:
    """The question with each target, by name. A fact's object and rival come first."""
    fact = question.fact
    names = [*(name for name in (fact.object, fact.rival) if name), *targets] if fact else targets
    followed = {name: with_target(runner, question, name) for name in names}
    followed = followed or {runner.tokenizer.decode(question.target).strip(): question}
    tokens = {name: each.target[each.read.start] for name, each in followed.items()}
    if len(set(tokens.values())) < len(tokens):
        warn(f"Some of the targets {list(tokens)} begin with the same token, so their maps are the same.")
    return followed
