"""Attention knockout (Geva et al. 2023): when does the last token need which others?"""

import functools
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from relrecall.datasets.mentions import whole_word_spans
from relrecall.errors import RelrecallError, require_choice, require_count
from relrecall.flow.knockout_result import Knockout
from relrecall.models.analysis import analysis
from relrecall.models.engine.batches import Batch
from relrecall.models.engine.scoring import score_paths
from relrecall.models.framing import Chat, Framing, Occurrence
from relrecall.models.load import ModelLike, load_runner
from relrecall.models.question import Question
from relrecall.models.resuming import Run, Task
from relrecall.models.runner import Runner
from relrecall.models.running.passes import Patch
from relrecall.models.running.tokenizer import OWN_BOS, Bos
from relrecall.options import NotGiven
from relrecall.options.general import MentionOptions, PathOptions, RunningOptions
from relrecall.options.recall import AnswerOptions, KnockoutOptions, RivalOptions
from relrecall.questions.asking import Asked, PromptsOrFacts, Rivals, Subjects, Targets, ask
from relrecall.runs.jobs import Client
from relrecall.runs.transfers import upload
from relrecall.tracing.engine.restoration import default_window, window_around

Groups = Sequence[str] | Mapping[str, str | Sequence[int]]


@analysis(AnswerOptions, RivalOptions, MentionOptions, RunningOptions, KnockoutOptions, PathOptions)
def knockout(
    model: ModelLike,
    prompt: PromptsOrFacts,
    *,
    subject: Subjects = AnswerOptions.subject,
    target: Targets = AnswerOptions.target,
    context: bool | None = RivalOptions.context,
    rival: Rivals = RivalOptions.rival,
    groups: Groups = KnockoutOptions.groups,
    window: int | None = KnockoutOptions.window,
    bos: Bos | NotGiven = MentionOptions.bos,
    chat: Chat | NotGiven = MentionOptions.chat,
    occurrence: Occurrence = MentionOptions.occurrence,
    fast: bool = PathOptions.fast,
    cache: bool = RunningOptions.cache,
    client: Client | None = RunningOptions.client,
) -> Knockout:
    """Block the last token's attention to a group of tokens, in all heads of a window of layers.

    Args:
        model: A `Model`, or anything that `load_model` takes.
        prompt: A prompt, as a text or a chat's messages; a list of prompts; or `Facts`, or anything that
            `load_facts` takes.
    """
    runner = load_runner(model)
    framing = Framing.of(runner, bos, chat, occurrence, context)
    asked = ask(runner, framing, prompt, subject, target, rival)
    runner.warn_of_rounding("changes")
    return knock_out(Run(runner, cache, client), asked, groups, window, fast=fast)


def knock_out(run: Run, asked: Asked, groups: Groups, window: int | None, *, fast: bool = True) -> Knockout:
    runner = run.runner
    runner.hiding_site("Knockout")  # which refuses a model before any work
    window = default_window(runner.n_layers) if window is None else window
    require_count(window=window)
    groups = [groups] if isinstance(groups, str) else groups
    if not groups:
        raise RelrecallError("groups is empty. Name at least one, or leave it out.")
    if groups is KnockoutOptions.groups and any(question.context for question in asked.questions):
        groups = ("context", *groups)
    if not isinstance(groups, Mapping):
        present = [name for each in asked.questions for name, tokens in each.spans.items() if tokens]
        choices = [name for name in dict.fromkeys([*KnockoutOptions.groups, *present]) if name != "prefix"]
        for name in groups:
            require_choice("groups", name, choices)
    blocked = [_blocked(runner, question, groups) for question in asked.questions]
    windows = [window_around(centre, window, runner.n_layers) for centre in range(runner.n_layers)]

    def blocking(questions: Sequence[Question]) -> tuple[Float[Tensor, " fact"], dict[str, Tensor]]:
        """The targets' probabilities, and by group, [fact, layer]: `p_blocked / p_clean - 1`."""
        items = [
            _Blocking(question, tuple(map(tuple, by_group.values())))
            for question, by_group in zip(questions, blocked, strict=True)
        ]
        scores = run.map(_KNOCKOUT, items, windows=windows, fast=fast)
        log_clean, log_blocked = (torch.stack(part).double() for part in zip(*scores, strict=True))
        changes = torch.expm1(log_blocked - log_clean[:, None, None])
        changes[torch.tensor([[not tokens for tokens in item.groups] for item in items])] = torch.nan
        changes[..., [set(layers).isdisjoint(runner.attention_layers) for layers in windows]] = torch.nan
        return log_clean.exp(), dict(zip(blocked[0], changes.float().unbind(1), strict=True))

    p_clean, changes = blocking(asked.questions)
    table = asked.table(runner).assign(p_clean=p_clean.numpy())
    rival_changes: dict[str, Tensor] = {}
    if asked.questions[0].rival:
        table["p_rival"], rival_changes = blocking([question.for_rival() for question in asked.questions])
    return Knockout(
        settings=asked.settings
        | {"window": window, "groups": blocked[0] if len(blocked) == 1 else list(blocked[0])},
        facts=table,
        changes=changes,
        rival_changes=rival_changes,
    )


class _Blocking(NamedTuple):
    question: Question
    groups: tuple[tuple[int, ...], ...]  # the positions of each

    @property
    def cache_key(self) -> object:
        return self.question.cache_key, self.groups


class _LogProbabilities(NamedTuple):
    clean: Float[Tensor, ""]
    blocked: Float[Tensor, "group layer"]


def _score(
    runner: Runner, items: Sequence[_Blocking], windows: Sequence[range], fast: bool
) -> list[_LogProbabilities]:
    """Only the tokens that are read change, so each prompt runs once, with a copy of those for each cell."""
    paths = []
    for question, groups in items:
        paths.append(question.path())
        paths += [
            question.path(
                {reader: (hidden, layers) for reader, hidden in _by_reader(question, group).items()}
            )
            for group in groups
            for layers in windows
        ]
    scores = score_paths(runner, paths, _blocking_patches, fast=fast).log_probability.view(len(items), -1)
    return list(map(_LogProbabilities, scores[:, 0], scores[:, 1:].unflatten(1, (-1, len(windows)))))


def _by_reader(question: Question, group: Sequence[int]) -> dict[int, tuple[int, ...]]:
    """What each position that is read may not attend to. A number has several, and each is its own last token."""
    return {
        reader: tuple(reader if token == question.last else token for token in group)
        for reader in (question.read_positions if group else ())
    }


def _blocking_patches(batch: Batch) -> list[Patch]:
    """A token whose mark is (positions, layers) cannot attend to those positions of its path in those layers."""
    runner, n_rows, width = batch.runner, len(batch.trees), batch.width
    hidden = np.zeros((n_rows * width, width), dtype=bool)
    acts = np.zeros((runner.n_layers, n_rows * width), dtype=bool)
    for path, route in zip(batch.paths, batch.routes, strict=True):
        for position, (blocked, layers) in cast(
            Mapping[int, tuple[Sequence[int], range]], path.marks
        ).items():
            hidden[route[position], [route[key] % width for key in blocked]] = True
            acts[layers, route[position]] = True
    is_hidden = upload(hidden, runner.device).view(n_rows, 1, width, width)
    acts_in = upload(acts, runner.device).view(-1, n_rows, 1, width, 1)

    def hide(layer: int, scores: Float[Tensor, "row head query key"]) -> Tensor:
        return scores.masked_fill(
            (is_hidden & acts_in[layer]).to(scores.device), torch.finfo(scores.dtype).min
        )

    return [
        Patch((runner.hiding_site(), layer), functools.partial(hide, layer))
        for layer in np.flatnonzero(acts.any(1)).tolist()
    ]


_KNOCKOUT = Task(
    "knockout",
    2,
    "Knocking out",
    _score,
    _LogProbabilities,
    lambda item, windows, fast: (
        len(item.question.ids) + len(item.groups) * len(windows) * len(item.question.target)
    ),
)


def _blocked(runner: Runner, question: Question, groups: Groups) -> dict[str, list[int]]:
    """The positions of each group."""
    if isinstance(groups, Mapping):
        by_group = {str(name): _positions(runner, question, given) for name, given in groups.items()}
    else:
        for name in groups:
            if name != "last" and not question.mentions:
                raise RelrecallError(f"The group {name!r} needs subject=, as it stands in the prompt.")
        # A chat's scaffolding counts as the relation, but for its first token, on which attention rests.
        sink = max(runner.tokenizer.bos_length(question.ids, bos) for bos in (question.bos, OWN_BOS))
        scaffolding = [token for token in question.spans["prefix"] if token >= sink]
        spans = question.spans | {"relation": (*scaffolding, *question.spans["relation"])}
        by_group = {name: sorted(spans.get(name, ())) for name in groups}
    for name, tokens in by_group.items():
        readers = _by_reader(question, tokens).items()
        if any(
            set(hidden).issuperset(seen) for reader, hidden in readers for seen in _attended(runner, reader)
        ):
            raise RelrecallError(
                f"The group {name!r} is all that the last token of {question.text[-60:]!r} sees in some layer, which "
                "leaves nothing to attend to. Keep a BOS, or choose fewer tokens."
            )
    return by_group


def _attended(runner: Runner, last: int) -> list[range]:
    """The positions that `last` attends to: in a layer of full attention, and in each kind of local one."""
    firsts = [0]
    for name, size in runner.network.windows.items():
        if name == "attention_chunk_size":
            firsts.append(last // size * size)
        elif name in ("sliding_window", "window_size"):
            firsts.append(max(0, last + 1 - size))
    return [range(first, last + 1) for first in firsts]


def _positions(runner: Runner, question: Question, given: Any) -> list[int]:
    text = question.text
    if isinstance(given, str):
        extents = whole_word_spans(text, given) if given.strip() else ()
        if not extents:
            raise RelrecallError(
                f"{given!r} is not in {text[-60:]!r} as whole words. Match its spelling and case."
            )
        return list(question.tokens_in(extents))
    length, positions = question.last + 1, np.atleast_1d(given).tolist()
    if not positions or not all(
        isinstance(place, Integral) and -length <= int(place) < length for place in positions
    ):
        raise RelrecallError(
            f"A group is words, or positions from 0 to {length - 1} in {text[-60:]!r}; not {given!r:.60}."
        )
    return sorted({place % length for place in positions})
