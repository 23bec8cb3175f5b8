"""Direct effects (Chughtai et al. 2024): which heads write the answer, and from which tokens."""

import math
from collections.abc import Sequence

import pandas as pd
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from relrecall.datasets.facts import SPANS
from relrecall.flow.direct_effects.result import SOURCES, DirectEffects
from relrecall.flow.direct_effects.splitting import TOTALS, Split, split_logits
from relrecall.models.analysis import analysis
from relrecall.models.load import ModelLike, load_runner
from relrecall.network.running.tokenizer import Bos
from relrecall.network.running.weights import Unembedding
from relrecall.options import NotGiven
from relrecall.options.general import MentionOptions, PathOptions, RunningOptions
from relrecall.options.recall import AnswerOptions, DirectOptions, RivalOptions
from relrecall.questions.asking import Asked, PromptsOrFacts, Rivals, Subjects, Targets, ask
from relrecall.questions.framing import Chat, Framing, Occurrence
from relrecall.questions.question import Question
from relrecall.questions.resuming import Run
from relrecall.runs.jobs import Client


@analysis(AnswerOptions, RivalOptions, MentionOptions, RunningOptions, DirectOptions, PathOptions)
def direct_effects(
    model: ModelLike,
    prompt: PromptsOrFacts,
    *,
    subject: Subjects = AnswerOptions.subject,
    target: Targets = AnswerOptions.target,
    context: bool = RivalOptions.context,
    rival: Rivals = RivalOptions.rival,
    by_source: bool = DirectOptions.by_source,
    whole: bool = DirectOptions.whole,
    bos: Bos | NotGiven = MentionOptions.bos,
    chat: Chat | NotGiven = MentionOptions.chat,
    occurrence: Occurrence = MentionOptions.occurrence,
    fast: bool = PathOptions.fast,
    cache: bool = RunningOptions.cache,
    client: Client | None = RunningOptions.client,
) -> DirectEffects:
    """Split the logit of the token that is read exactly, by head, by source token and by MLP.

    The mean logit is subtracted from it, or with a rival, that one's.

    Each part includes any factor on its way into the residual stream or the logits. Edits, a hybrid's mixers and
    Gemma 4's per-layer embeddings are further parts. A head's mean effect from a span is over the facts that have it.

    Args:
        model: A `Model`, or anything that `load_model` takes.
        prompt: A prompt, as a text or a chat's messages; a list of prompts; or `Facts`, or anything that
            `load_facts` takes.
    """
    runner = load_runner(model)
    framing = Framing.of(runner, bos, chat, occurrence, context)
    asked = ask(runner, framing, prompt, subject, target, rival, whole=whole)
    runner.warn_of_rounding("effects")
    return effects_of(Run(runner, cache, client), asked, by_source=by_source, fast=fast)


def effects_of(run: Run, asked: Asked, *, by_source: bool, fast: bool = True) -> DirectEffects:
    runner, questions = run.runner, asked.questions
    splits = split_logits(run, questions, by_source=by_source, fast=fast)
    heads, mlps = (
        torch.stack([split.heads for split in splits]),
        torch.stack([split.mlps for split in splits]),
    )
    totals = pd.DataFrame(
        torch.stack([split.totals for split in splits]).double().numpy(), columns=list(TOTALS)
    )
    if not runner.network.having("layer_embedding"):
        totals = totals.drop(columns="layer_embeddings")
    mixers = torch.stack([split.mixers for split in splits]) if runner.network.layers.recurrent else None
    if mixers is not None:
        totals["mixers"] = mixers.sum(1).numpy()
    table = (
        asked.table(runner)
        .join(totals)
        .assign(
            heads=heads.sum((1, 2)).numpy(),
            mlps=mlps.sum(1).numpy(),
            token=asked.tokens_read(runner),
            whole_probability=[math.exp(split.whole_log_probability) for split in splits],
        )
    )
    rivals = [
        runner.tokenizer.decode([question.rival[question.read.start]])
        for question in questions
        if question.rival
    ]
    sources = SPANS if any(question.context for question in questions) else SOURCES
    named = (
        list(dict.fromkeys(name for question in questions for name in question.named)) if by_source else []
    )
    is_single = by_source and len(splits) == 1
    return DirectEffects(
        settings=asked.settings
        | {
            "rival": rivals[0] if len(set(rivals)) == 1 else None,
            "soft_cap": Unembedding(runner.network).soft_cap,
        },
        facts=table.assign(rival=rivals) if rivals else table,
        head_effects=heads,
        mlp_effects=mlps,
        mixer_effects=mixers,
        source_effects=_by_span(questions, splits, sources) if by_source else None,
        sources=sources,
        has_sources=_having(questions, sources),
        span_effects={
            name: _by_span(questions, splits, [name])[..., 0].masked_fill(
                ~_having(questions, [name])[..., None], torch.nan
            )
            for name in named
        },
        tokens=questions[0].pieces(runner.tokenizer, splits[0].by_token.shape[-1]) if is_single else (),
        token_effects=splits[0].by_token if is_single else None,
    )


def _having(questions: Sequence[Question], names: Sequence[str]) -> Bool[Tensor, "fact span"]:
    return torch.tensor([[bool(question.spans.get(name)) for name in names] for question in questions])


def _by_span(
    questions: Sequence[Question], splits: Sequence[Split], names: Sequence[str]
) -> Float[Tensor, "fact layer head span"]:
    """Each head's effect from the tokens of each span. It is 0 where a prompt has none."""
    effects = []
    for question, split in zip(questions, splits, strict=True):
        spans = question.spans | {"last": tuple(question.read_positions)}
        effects.append(
            torch.stack([split.by_token[..., list(spans.get(name, ()))].sum(-1) for name in names], dim=-1)
        )
    return torch.stack(effects)
