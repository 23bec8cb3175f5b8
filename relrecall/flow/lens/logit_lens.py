"""The logit lens, and Geva et al.'s extraction events."""

import functools
import math
from collections.abc import Sequence

import numpy as np
import pandas as pd
import torch

from relrecall.errors import require_count
from relrecall.flow.lens.logit_lens_result import POSITIONS, SUBLAYERS, LogitLens
from relrecall.flow.lens.looking import Looking, Sightings, look
from relrecall.models.analysis import analysis
from relrecall.models.load import ModelLike, load_runner
from relrecall.network.running.tokenizer import Bos
from relrecall.options import NotGiven
from relrecall.options.general import MentionOptions, PathOptions, RunningOptions
from relrecall.options.recall import AnswerOptions, LensOptions, RivalOptions
from relrecall.questions.asking import Asked, PromptsOrFacts, Rivals, Subjects, Targets, ask
from relrecall.questions.framing import Chat, Framing, Occurrence
from relrecall.questions.predictions import PREDICTIONS, is_unfinished
from relrecall.questions.question import Question
from relrecall.questions.resuming import Run
from relrecall.questions.targets import NUMBER
from relrecall.runs.jobs import Client


@analysis(AnswerOptions, RivalOptions, MentionOptions, RunningOptions, LensOptions, PathOptions)
def logit_lens(
    model: ModelLike,
    prompt: PromptsOrFacts,
    *,
    subject: Subjects = AnswerOptions.subject,
    target: Targets = AnswerOptions.target,
    context: bool = RivalOptions.context,
    rival: Rivals = RivalOptions.rival,
    top: int = LensOptions.top,
    whole: bool = LensOptions.whole,
    bos: Bos | NotGiven = MentionOptions.bos,
    chat: Chat | NotGiven = MentionOptions.chat,
    occurrence: Occurrence = MentionOptions.occurrence,
    fast: bool = PathOptions.fast,
    cache: bool = RunningOptions.cache,
    client: Client | None = RunningOptions.client,
) -> LogitLens:
    """Unembed each layer's residual, at the last token and at the subject's last, and find extraction events.

    Args:
        model: A `Model`, or anything that `load_model` takes.
        prompt: A prompt, as a text or a chat's messages; a list of prompts; or `Facts`, or anything that
            `load_facts` takes.
    """
    runner = load_runner(model)
    require_count(top=top)
    framing = Framing.of(runner, bos, chat, occurrence, context)
    asked = ask(runner, framing, prompt, subject, target, rival, whole=whole)
    runner.warn_of_rounding("ranks")
    return lens_of(Run(runner, cache, client), asked, top, fast=fast)


def read_lens(run: Run, questions: Sequence[Question], top: int, *, fast: bool = True) -> list[Sightings]:
    """At each position that is read, and then at any subject: the target's token there, and any rival's."""
    return look(run, list(map(_looking, questions)), top, sublayers=True, fast=fast)


def _looking(question: Question) -> Looking:
    answers = [question.target, question.rival] if question.rival else [question.target]
    tokens = [[answer[place] for answer in answers] for place in question.read]
    at_subject = question.subject_tokens[-1:]
    return Looking(question, [*question.read_positions, *at_subject], tokens + tokens[: len(at_subject)])


def lens_of(run: Run, asked: Asked, top: int, *, fast: bool = True) -> LogitLens:
    """The questions' readings, as tables."""
    runner = run.runner
    decode = functools.cache(lambda token: runner.tokenizer.decode([token]))
    cells, events, facts = [], [], []
    by_question = read_lens(run, asked.questions, top, fast=fast)
    predictions = _predictions(run, asked.questions, by_question)
    for fact, (question, readings) in enumerate(zip(asked.questions, by_question, strict=True)):
        n_read = len(question.read)
        log_probabilities, ranks, tops, sublayer_tops, whole = (part.numpy() for part in readings)
        log_probabilities, ranks = log_probabilities[..., 0], ranks[..., 0]
        at_last = (log_probabilities[:n_read].sum(0), ranks[:n_read].max(0), tops[0])
        at_subject = zip(log_probabilities[n_read:], ranks[n_read:], tops[n_read:], strict=True)
        for position, layers in zip(POSITIONS, [at_last, *at_subject], strict=False):
            for layer, (log_probability, rank, tokens) in enumerate(zip(*layers, strict=True)):
                words = ", ".join(repr(decode(token)) for token in tokens.tolist())
                cells.append((fact, position, layer, math.exp(log_probability), int(rank), words))
        is_event = sublayer_tops == tops[0, -1, 0]
        events += [
            (fact, SUBLAYERS[sublayer], layer, decode(int(token)), bool(is_event[sublayer, layer]))
            for (sublayer, layer), token in np.ndenumerate(sublayer_tops)
        ]
        behind = np.flatnonzero(at_last[1] > 1)
        facts.append(
            {
                "prediction": predictions[fact],
                "probability": math.exp(at_last[0][-1]),
                "rank": int(at_last[1][-1]),
                "first_layer": math.nan if at_last[1][-1] > 1 else behind.max(initial=-1) + 1.0,
                **{
                    f"{sublayer}_event": bool(found.any())
                    for sublayer, found in zip(SUBLAYERS, is_event, strict=True)
                },
                "whole_probability": math.exp(whole),
            }
        )
    table = pd.DataFrame(cells, columns=["fact", "position", "layer", "probability", "rank", "top_tokens"])
    if asked.questions[0].rival:  # one token is read, so there is a reading for each position
        own, other = torch.cat([each.log_probabilities for each in by_question]).flatten(0, 1).double().T
        rival_ranks = torch.cat([each.ranks[..., 1] for each in by_question]).flatten()
        table = table.assign(rival_probability=other.exp(), rival_rank=rival_ranks, logit_diff=own - other)
    return LogitLens(
        settings=asked.settings | {"top": top},
        facts=asked.table(runner).join(pd.DataFrame(facts)).assign(token=asked.tokens_read(runner)),
        cells=table,
        events=pd.DataFrame(events, columns=["fact", "sublayer", "layer", "top_token", "event"]),
    )


def _predictions(run: Run, questions: Sequence[Question], by_question: Sequence[Sightings]) -> list[str]:
    """The model's top token after each prompt. Where a number is expected, it is followed to the end of one."""
    decode = run.runner.tokenizer.decode
    texts = [decode([int(readings.top_tokens[0, -1, 0])]) for readings in by_question]
    longer = [
        place
        for place, question in enumerate(questions)
        if question.read.start or (NUMBER.match(decode(question.target)) and is_unfinished(texts[place]))
    ]
    for place, found in zip(
        longer, run.map(PREDICTIONS, [questions[place] for place in longer]), strict=True
    ):
        texts[place] = decode(found.tokens)
    return texts
