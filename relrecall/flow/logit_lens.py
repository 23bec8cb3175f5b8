"""The logit lens, and Geva et al.'s extraction events."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor

from relrecall.errors import require_count
from relrecall.flow.logit_lens_result import POSITIONS, SUBLAYERS, LogitLens
from relrecall.models.analysis import analysis
from relrecall.models.engine.batches import Batch, run_paths
from relrecall.models.engine.budget import budget_of, token_bytes
from relrecall.models.engine.scoring import Scorer, rank_of
from relrecall.models.framing import Chat, Framing, Occurrence
from relrecall.models.load import ModelLike, load_runner
from relrecall.models.question import Question
from relrecall.models.resuming import Run, Task
from relrecall.models.runner import Runner
from relrecall.models.running.tokenizer import Bos
from relrecall.models.running.weights import Unembedding
from relrecall.models.verbs import unembedded
from relrecall.options import NotGiven
from relrecall.options.general import MentionOptions, PathOptions, RunningOptions
from relrecall.options.recall import AnswerOptions, LensOptions, RivalOptions
from relrecall.questions.asking import Asked, PromptsOrFacts, Rivals, Subjects, Targets, ask
from relrecall.questions.predictions import PREDICTIONS, is_unfinished
from relrecall.questions.targets import NUMBER
from relrecall.runs.jobs import Client
from relrecall.runs.transfers import upload


@analysis(AnswerOptions, RivalOptions, MentionOptions, RunningOptions, LensOptions, PathOptions)
def logit_lens(
    model: ModelLike,
    prompt: PromptsOrFacts,
    *,
    subject: Subjects = AnswerOptions.subject,
    target: Targets = AnswerOptions.target,
    context: bool | None = RivalOptions.context,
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


class Readings(NamedTuple):
    """One question's. There is a reading for each token that is read, and a last one at any subject.

    Attributes:
        log_probabilities: Of the token that each reading looks for.
        ranks: Of that token.
        top_tokens: The likeliest first.
        sublayer_tops: The top token of each sublayer's output at the first reading, with no norm.
        whole_log_probability: The model's own, of the whole target.
    """

    log_probabilities: Float[Tensor, "reading layer"]
    ranks: Int[Tensor, "reading layer"]
    top_tokens: Int[Tensor, "reading layer top"]
    sublayer_tops: Int[Tensor, "sublayer layer"]
    whole_log_probability: Float[Tensor, ""]


def read_lens(run: Run, questions: Sequence[Question], top: int, *, fast: bool = True) -> list[Readings]:
    run.runner.require("unembedding", "The logit lens")
    return run.map(_LENS, questions, top=min(top, run.runner.vocabulary), fast=fast)


def _read(runner: Runner, questions: Sequence[Question], top: int, fast: bool) -> list[Readings]:
    unembedding = Unembedding(runner.network)
    at_once = max(1, budget_of(runner, token_bytes(runner)).tokens)

    def read(batch: Batch) -> list[Readings]:
        own, scorer = batch.own(questions), Scorer.of(batch)
        sought = [_sought(question) for question in own]
        at_readings = batch.tokens([position for position, _ in each] for each in sought)
        at_last = batch.tokens([question.last] for question in own)
        states, logits = batch.read(
            {"resid": at_readings.of} | dict.fromkeys(SUBLAYERS, at_last.of), scorer.logits_at
        )
        tokens = upload(
            [token for each in sought for _, token in each for _ in range(runner.n_layers)], runner.device
        )

        def measure(logits: Tensor, rows: slice) -> tuple[Tensor, Tensor, Tensor]:
            log_probabilities = logits.gather(1, tokens[rows, None])[:, 0] - logits.logsumexp(1)
            return log_probabilities, rank_of(logits, tokens[rows]), logits.topk(top).indices

        measured = zip(*unembedded(runner, states["resid"].flatten(0, 1), measure), strict=True)
        by_question = [
            torch.cat(parts).unflatten(0, (-1, runner.n_layers)).split(list(map(len, sought)))
            for parts in measured
        ]
        outputs = torch.stack([states[sublayer] for sublayer in SUBLAYERS], dim=1)
        tops = torch.cat(
            [unembedding.project(rows).argmax(1) for rows in outputs.flatten(0, 2).split(at_once)]
        )
        wholes = scorer.by_token(logits.log_softmax(-1)).sum(1)
        return list(map(Readings, *by_question, tops.view(outputs.shape[:3]), wholes))

    paths = [question.path() for question in questions]
    by_batch = run_paths(runner, paths, read, fast=fast, bytes_per_token=token_bytes(runner, states=1))
    return [readings for part in by_batch for readings in part]


def _sought(question: Question) -> list[tuple[int, int]]:
    """Each reading's position, and the token that it looks for."""
    tokens = [question.target[place] for place in question.read]
    at_subject = [(position, tokens[0]) for position in question.subject_tokens[-1:]]
    return [*zip(question.read_positions, tokens, strict=True), *at_subject]


_LENS = Task("logit lens", 1, "Reading the lens", _read, Readings, lambda question, **_: len(question.ids))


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
        of_rivals = read_lens(run, [question.for_rival() for question in asked.questions], top, fast=fast)
        own, other = (
            torch.cat([each.log_probabilities for each in side]).flatten().double()
            for side in (by_question, of_rivals)
        )
        rival_ranks = torch.cat([each.ranks for each in of_rivals]).flatten()
        table = table.assign(rival_probability=other.exp(), rival_rank=rival_ranks, logit_diff=own - other)
    return LogitLens(
        settings=asked.settings | {"top": top},
        facts=asked.table(runner).join(pd.DataFrame(facts)).assign(token=asked.tokens_read(runner)),
        cells=table,
        events=pd.DataFrame(events, columns=["fact", "sublayer", "layer", "top_token", "event"]),
    )


def _predictions(run: Run, questions: Sequence[Question], by_question: Sequence[Readings]) -> list[str]:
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
