"""Attention knockout (Geva et al. 2023): when does the last token need which others?"""

from collections.abc import Mapping, Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from relrecall.errors import RelrecallError, require_choice, require_count
from relrecall.experiments.own_spans import positions_in
from relrecall.experiments.questions import Questions
from relrecall.experiments.scores import RIVAL, TARGET
from relrecall.flow.knockout.result import AVERAGES, Knockout
from relrecall.models.analysis import analysis
from relrecall.models.load import ModelLike, load_runner
from relrecall.network.editing.edits import BlockAttention
from relrecall.network.editing.positions import Span
from relrecall.network.running.tokenizer import Bos
from relrecall.options import NotGiven
from relrecall.options.general import MentionOptions, PathOptions, RunningOptions
from relrecall.options.recall import AnswerOptions, KnockoutOptions, RivalOptions
from relrecall.questions.asking import Asked, PromptsOrFacts, Rivals, Subjects, Targets, ask
from relrecall.questions.framing import Chat, Framing, Occurrence
from relrecall.questions.question import Question
from relrecall.questions.resuming import Run
from relrecall.runs.jobs import Client
from relrecall.tracing.restoring.restoration import default_window, window_around

Groups = Sequence[str] | Mapping[str, str | Sequence[int]]
Blocked = Mapping[str, Sequence[Sequence[int]]]  # by group, each question's positions


@analysis(AnswerOptions, RivalOptions, MentionOptions, RunningOptions, KnockoutOptions, PathOptions)
def knockout(
    model: ModelLike,
    prompt: PromptsOrFacts,
    *,
    subject: Subjects = AnswerOptions.subject,
    target: Targets = AnswerOptions.target,
    context: bool = RivalOptions.context,
    rival: Rivals = RivalOptions.rival,
    groups: Groups = KnockoutOptions.groups,
    window: int | None = KnockoutOptions.window,
    average: str = KnockoutOptions.average,
    bos: Bos | NotGiven = MentionOptions.bos,
    chat: Chat | NotGiven = MentionOptions.chat,
    occurrence: Occurrence = MentionOptions.occurrence,
    fast: bool = PathOptions.fast,
    cache: bool = RunningOptions.cache,
    client: Client | None = RunningOptions.client,
) -> Knockout:
    """Block the last token's attention to a group of tokens, in all heads of a window of layers.

    For a number of several tokens, each position that predicts one of them is blocked, and counts as its own last
    token. A group is refused if nothing would be left to attend to.

    Args:
        model: A `Model`, or anything that `load_model` takes.
        prompt: A prompt, as a text or a chat's messages; a list of prompts; or `Facts`, or anything that
            `load_facts` takes.
    """
    require_choice("average", average, AVERAGES)
    runner = load_runner(model)
    framing = Framing.of(runner, bos, chat, occurrence, context)
    asked = ask(runner, framing, prompt, subject, target, rival)
    runner.warn_of_rounding("changes")
    return knock_out(Run(runner, cache, client), asked, groups, window, average=average, fast=fast)


def knock_out(
    run: Run,
    asked: Asked,
    groups: Groups,
    window: int | None,
    *,
    average: str = AVERAGES[0],
    fast: bool = True,
) -> Knockout:
    runner = run.runner
    runner.hiding_site("Knockout")  # which refuses a model before any work
    window = default_window(runner.n_layers) if window is None else window
    require_count(window=window)
    blocked = _blocked(asked.questions, groups)
    spans, n_readers = _spans(asked.questions, blocked)
    variants = {
        (group, centre): [
            BlockAttention(Span(f"{group} for reader {reader}"), layers, token=Span(f"reader {reader}"))
            for reader in range(n_readers)
        ]
        for group, positions in blocked.items()
        for centre in range(runner.n_layers)
        if any(positions)
        and (layers := {*window_around(centre, window, runner.n_layers)} & {*runner.attention_layers})
    }
    scores = Questions(run, asked, fast=fast).with_spans(**spans).score(variants or None)

    def relative_changes(answer: str) -> dict[str, Float[Tensor, "fact layer"]]:
        changes = {group: torch.full((len(asked.questions), runner.n_layers), torch.nan) for group in blocked}
        for (group, centre), change in zip(variants, scores.changes[answer].T, strict=False):
            changes[group][:, centre] = torch.expm1(change)  # p_blocked / p_clean - 1
        return changes

    facts = asked.table(runner).assign(
        p_clean=scores.probabilities(TARGET), on_top=scores.with_no_edit("rank") == 1
    )
    has_rival = RIVAL in scores.ranks
    recorded = {group: list(own[0]) for group, own in blocked.items()} if len(facts) == 1 else list(blocked)
    return Knockout(
        settings=asked.settings | {"window": window, "groups": recorded},
        facts=facts.assign(p_rival=scores.probabilities(RIVAL)) if has_rival else facts,
        changes=relative_changes(TARGET),
        rival_changes=relative_changes(RIVAL) if has_rival else {},
        average=average,
    )


def _blocked(questions: Sequence[Question], groups: Groups) -> Blocked:
    groups = [groups] if isinstance(groups, str) else groups
    if not groups:
        raise RelrecallError("groups is empty. Name at least one, or leave it out.")
    if isinstance(groups, Mapping):
        return {str(name): positions_in(questions, str(name), given) for name, given in groups.items()}
    if groups is KnockoutOptions.groups and any(question.context for question in questions):
        groups = ("context", *groups)
    present = [name for each in questions for name, tokens in each.spans.items() if tokens]
    for name in groups:
        require_choice("groups", name, dict.fromkeys([*KnockoutOptions.groups, *present]))
        if name in ("subject", "relation") and not all(question.mentions for question in questions):
            raise RelrecallError(f"The group {name!r} needs subject=, as it stands in the prompt.")
    return {name: [question.spans.get(name, ()) for question in questions] for name in groups}


def _spans(questions: Sequence[Question], blocked: Blocked) -> tuple[dict[str, list[list[int] | None]], int]:
    """Each position that is read, and what it may not attend to. A number has several, each its own last token."""
    n_readers = max(len(question.read) for question in questions)
    spans: dict[str, list[list[int] | None]] = {}
    for reader in range(n_readers):
        readers = [min(question.last + reader, question.read_positions[-1]) for question in questions]
        spans[f"reader {reader}"] = [[position] for position in readers]
        for group, positions in blocked.items():
            spans[f"{group} for reader {reader}"] = [
                [own if token == question.last else token for token in tokens] or None
                for question, own, tokens in zip(questions, readers, positions, strict=True)
            ]
    return spans, n_readers
