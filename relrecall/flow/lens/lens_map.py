"""The logit lens at every token, for several targets at once."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from relrecall.errors import RelrecallError, warn
from relrecall.flow.lens.lens_map_result import AFTER, BEFORE, LAST_TOKEN, OPENING, PROMPT, SUBJECT, LensMap
from relrecall.flow.lens.looking import Looking, look
from relrecall.models.analysis import analysis
from relrecall.models.load import ModelLike, load_runner
from relrecall.network.runner import Runner
from relrecall.network.running.tokenizer import Bos
from relrecall.options import NotGiven
from relrecall.options.general import MentionOptions, RunningOptions
from relrecall.options.recall import AnswerOptions, LensMapOptions
from relrecall.plurals import counted
from relrecall.questions.asking import PromptsOrFacts, Subjects, ask
from relrecall.questions.framing import Chat, Framing, Occurrence
from relrecall.questions.question import Question
from relrecall.questions.resuming import Run
from relrecall.questions.targets import PART_OF_A_LETTER, common_start, with_target
from relrecall.runs.jobs import Client


@analysis(AnswerOptions, LensMapOptions, MentionOptions, RunningOptions)
def lens_map(
    model: ModelLike,
    prompt: PromptsOrFacts,
    *,
    targets: str | Sequence[str] | Sequence[Sequence[str]] = LensMapOptions.targets,
    subject: Subjects = AnswerOptions.subject,
    context: bool = LensMapOptions.context,
    bos: Bos | NotGiven = MentionOptions.bos,
    chat: Chat | NotGiven = MentionOptions.chat,
    occurrence: Occurrence = MentionOptions.occurrence,
    cache: bool = RunningOptions.cache,
    client: Client | None = RunningOptions.client,
) -> LensMap:
    """Unembed the residual of every token at every layer, and look there for each target's first token.

    A blank token before that, as before a number, is appended to the prompt. Peaks are sought from the subject's last
    token on.

    Without a subject, they are sought past the opening that all prompts share. A first token that is only a part of a
    letter is refused. Over many prompts, the table `roles` has the geometric mean rank by the token's role.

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
    # A blank token that opens a target joins the prompt, and becomes its last. So such targets get a run of their own.
    groups = [(fact, group) for fact, own in enumerate(sought) for group in _by_opening(own)]
    lookings = [_looking([each.question for each in group]) for _, group in groups]
    starts = _reading_starts(asked.questions)
    decode, tables = functools.cache(lambda token: runner.tokenizer.decode([token])), {}
    for (fact, group), looking, found in zip(
        groups, lookings, look(Run(runner, cache, client), lookings, 1), strict=True
    ):
        position, layer = np.indices(found.ranks.shape[:2]).reshape(2, -1)
        for place, target in enumerate(group):
            cells = {
                "fact": fact,
                "sought": target.sought,
                "target": target.name,
                "target_token": decode(looking.tokens[0][place]),
                "position": position,
                "token": np.array(looking.question.pieces(runner.tokenizer))[position],
                "role": np.array(_roles(looking.question, starts[fact]))[position],
                "layer": layer,
                "probability": found.log_probabilities[..., place].flatten().double().exp(),
                "rank": found.ranks[..., place].flatten(),
                "top_token": list(map(decode, found.top_tokens.flatten().tolist())),
            }
            tables[fact, target.name] = pd.DataFrame(cells)
    return LensMap(
        settings=asked.settings,
        facts=asked.table(runner).drop(columns=["target", "is_guess"], errors="ignore"),
        cells=pd.concat(
            [tables[fact, each.name] for fact, own in enumerate(sought) for each in own], ignore_index=True
        ),
    )


class _Target(NamedTuple):
    sought: str  # what it is to every prompt: the "object", the "rival", or "target 1" and so on
    name: str
    question: Question


def _targets_by_prompt(targets: Any, count: int) -> list[list[str]]:
    listed = [targets] if isinstance(targets, str) or not hasattr(targets, "__iter__") else list(targets)
    by_prompt: list[Any] = [listed] * count if all(isinstance(each, str) for each in listed) else listed
    if len(by_prompt) != count or not all(isinstance(each, list | tuple) for each in by_prompt):
        raise RelrecallError(
            f"targets is a list of texts, or one such list for each prompt; not {targets!r:.60} for "
            f"{counted(count, 'prompt')}."
        )
    return list(map(list, by_prompt))


def _sought(runner: Runner, question: Question, targets: Sequence[str]) -> list[_Target]:
    """A fact's object and rival come first."""
    fact = question.fact
    names = {"object": fact.object, "rival": fact.rival} if fact else {}
    names |= {f"target {number}": name for number, name in enumerate(targets, 1)}
    distinct: dict[str, _Target] = {}
    for sought, name in names.items():
        if name is not None:
            distinct.setdefault(
                name, _Target(sought, name, with_target(runner, replace(question, rival=()), name))
            )
    followed = list(distinct.values()) or [
        _Target("prediction", runner.tokenizer.decode(question.target).strip(), question)
    ]
    tokens = {name: each.target[each.read.start] for _, name, each in followed}
    for name, token in tokens.items():
        if PART_OF_A_LETTER in runner.tokenizer.decode([token]):
            raise RelrecallError(
                f"A state predicts one token, and the first of {name!r} is only a part of a letter, which many words "
                "share. logit_lens reads a whole letter, at the last token."
            )
    if len(set(tokens.values())) < len(tokens):
        warn(f"Some of the targets {list(tokens)} begin with the same token, so their maps are the same.")
    return followed


def _by_opening(targets: Sequence[_Target]) -> list[list[_Target]]:
    groups = defaultdict(list)
    for each in targets:
        groups[each.question.target[: each.question.read.start]].append(each)
    return list(groups.values())


def _looking(followed: Sequence[Question]) -> Looking:
    """Every position of a prompt, with the first token that is read of each of its targets."""
    start = followed[0].read.start
    question = replace(followed[0], target=followed[0].target[: start + 1], read=range(start, start + 1))
    positions = range(question.last + 1)
    return Looking(question, positions, [[each.target[start] for each in followed]] * len(positions))


def _reading_starts(questions: Sequence[Question]) -> list[int]:
    """For a prompt with no subject, the first token that is its own: past any BOS, and any opening that all share."""
    prompts = list(dict.fromkeys(question.ids for question in questions))
    shared = len(common_start(prompts)) if len(prompts) > 1 else 0
    return [
        max(shared, next(place for place in itertools.count() if place not in question.prefix))
        for question in questions
    ]


def _roles(question: Question, start: int) -> list[str]:
    end = question.subject_tokens[-1] if question.subject_tokens else None
    if end is None:
        roles = [OPENING if place < start else PROMPT for place in range(question.last)]
    else:
        roles = [
            BEFORE if place < end else SUBJECT if place == end else AFTER for place in range(question.last)
        ]
    return [*roles, LAST_TOKEN]
