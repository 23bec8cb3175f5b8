"""Inside one head: where it attends, what it writes, and which tokens it takes that from."""

from collections.abc import Sequence
from typing import NamedTuple

import pandas as pd
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from relrecall.errors import RelrecallError, require_count
from relrecall.flow.direct_effects.method import effects_of
from relrecall.flow.head.result import Head
from relrecall.models.analysis import analysis
from relrecall.models.load import ModelLike, load_runner
from relrecall.network.editing.arguments import head_pairs
from relrecall.network.runner import Runner
from relrecall.network.running.tokenizer import Bos
from relrecall.network.running.weights import Unembedding
from relrecall.network.sites import require_heads
from relrecall.options import NotGiven
from relrecall.options.general import MentionOptions, PathOptions, RunningOptions
from relrecall.options.recall import AnswerOptions, ContextOptions, HeadOptions
from relrecall.questions.asking import PromptsOrFacts, Subjects, Targets, ask
from relrecall.questions.engine.batches import Batch, first_read, run_paths
from relrecall.questions.engine.scoring import rank_of
from relrecall.questions.framing import Chat, Framing, Occurrence
from relrecall.questions.question import Question
from relrecall.questions.resuming import Run, Task
from relrecall.runs.jobs import Client
from relrecall.runs.transfers import upload

PATTERNS, PATTERN_TOKENS = 24, 96  # how many are kept, and of how many last tokens


@analysis(ContextOptions, AnswerOptions, MentionOptions, RunningOptions, HeadOptions, PathOptions)
def head(
    model: ModelLike,
    prompt: PromptsOrFacts,
    head: tuple[int, int],
    *,
    subject: Subjects = AnswerOptions.subject,
    target: Targets = AnswerOptions.target,
    top: int = HeadOptions.top,
    context: bool = ContextOptions.context,
    bos: Bos | NotGiven = MentionOptions.bos,
    chat: Chat | NotGiven = MentionOptions.chat,
    occurrence: Occurrence = MentionOptions.occurrence,
    fast: bool = PathOptions.fast,
    cache: bool = RunningOptions.cache,
    client: Client | None = RunningOptions.client,
) -> Head:
    """Show where one head attends from the last token, what it writes there, and which span it takes that from.

    Args:
        model: A `Model`, or anything that `load_model` takes.
        prompt: A prompt, as a text or a chat's messages; a list of prompts; or `Facts`, or anything that
            `load_facts` takes.
    """
    require_count(top=top)
    runner, pairs = load_runner(model), head_pairs(head)
    if len(pairs) != 1:
        raise RelrecallError(
            f"head must be one (layer, head) pair, such as (9, 8), not {len(pairs)} of them."
        )
    require_heads(runner, pairs)
    layer, number = pairs[0]
    asked = ask(runner, Framing.of(runner, bos, chat, occurrence, context), prompt, subject, target)
    runner.warn_of_rounding("effects and ranks")
    run, questions, decode = Run(runner, cache, client), asked.questions, runner.tokenizer.decode
    effects = effects_of(run, asked, by_source=runner.holds("tokens"), fast=fast)
    views = run.map(_LOOKING, questions, head=pairs[0], top=min(top, runner.vocabulary), fast=fast)

    rows = []
    for question, view in zip(questions, views, strict=True):
        written = ", ".join(repr(decode([token])) for token in view.top_tokens.tolist())
        shares = {
            f"attention_{span}": float(view.attention[list(question.spans[span])].sum())
            for span in effects.sources
        }
        rows.append({"top_tokens": written if view.writes else "", "rank": int(view.rank)} | shares)
    facts = effects.facts[["relation", "subject", "prompt", "target", "token"]].join(pd.DataFrame(rows))
    facts["effect"] = effects.head_effects[:, layer, number].numpy()
    if effects.by_source is not None:
        facts[[f"from_{span}" for span in effects.sources]] = effects.by_source[:, layer, number].numpy()
    return Head(
        settings=asked.settings | {"head": pairs[0], "top": top},
        facts=facts,
        tokens=tuple(
            question.pieces(runner.tokenizer)[-PATTERN_TOKENS:] for question in questions[:PATTERNS]
        ),
        patterns=tuple(view.pattern for view in views[:PATTERNS]),
    )


class _View(NamedTuple):
    """One question's.

    Attributes:
        attention: From the last token to each.
        pattern: Among the last `PATTERN_TOKENS`.
        top_tokens: Those whose logits the head's output raises most.
        rank: Among those, of the token that is read; of a number, the worst.
        writes: Whether the output is not zero, as an ablated head's is.
    """

    attention: Float[Tensor, " key"]
    pattern: Float[Tensor, "query key"]
    top_tokens: Int[Tensor, " top"]
    rank: Int[Tensor, ""]
    writes: Bool[Tensor, ""]


def _look(
    runner: Runner, questions: Sequence[Question], head: tuple[int, int], top: int, fast: bool
) -> list[_View]:
    layer, number = head
    weights, final = runner.weights[layer], Unembedding(runner.network)

    def look(batch: Batch) -> list[_View]:
        own = batch.own(questions)
        states = batch.run(record=[("pattern", layer), ("z", layer)]).states
        z = batch.tokens(question.read_positions for question in own).of(states["z", layer])[:, number]
        output = z.float() @ weights.W_O[number]
        if "ln1_post" in runner.norm_names:
            output = weights.norms["ln1_post"](output)
        # The norms' scales are left out, as they change no rank.
        logits = runner.require_finite(
            final.project(final.norm[0](output.to(final.device))).to(runner.device)
        )
        ranks = rank_of(
            logits, upload([each.target[place] for each in own for place in each.read], runner.device)
        )
        sizes = [len(question.read) for question in own]
        patterns = states["pattern", layer][:, number].to(runner.device, torch.float32)

        def view(question: Question, place: int, written: Tensor, own_ranks: Tensor) -> _View:
            columns = upload(batch.keys(place)[: question.last + 1], runner.device)
            of_row = patterns[batch.routes[place][-1] // batch.width]
            pattern = of_row[columns[-PATTERN_TOKENS:] - batch.start][:, columns]
            top_tokens = written[0].topk(top).indices
            return _View(
                pattern[-1].clone(),
                pattern[:, -PATTERN_TOKENS:].clone(),
                top_tokens,
                own_ranks.max(),
                written[0].any(),
            )

        return list(map(view, own, range(len(own)), logits.split(sizes), ranks.split(sizes)))

    paths = [question.path() for question in questions]
    firsts = first_read(paths, ([max(0, question.last + 1 - PATTERN_TOKENS)] for question in questions))
    return [view for part in run_paths(runner, paths, look, read_from=firsts, fast=fast) for view in part]


_LOOKING = Task("head", 1, "Looking into the head", _look, _View, lambda question, **_: len(question.ids))
