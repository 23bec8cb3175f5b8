"""Posing questions for an experiment of the user's own."""

import functools

from relrecall.experiments.questions import Questions
from relrecall.models.analysis import analysis
from relrecall.models.load import ModelLike, load_model
from relrecall.models.model import runner_of
from relrecall.network.running.tokenizer import Bos
from relrecall.options import NotGiven
from relrecall.options.general import MemoryOptions, MentionOptions, PathOptions, RunningOptions
from relrecall.options.recall import AnswerOptions, RivalOptions
from relrecall.questions import asking
from relrecall.questions.asking import PromptsOrFacts, Rivals, Subjects, Targets
from relrecall.questions.engine.budget import memory_of
from relrecall.questions.framing import Chat, Framing, Occurrence
from relrecall.questions.resuming import Run
from relrecall.runs.jobs import Client


@analysis(AnswerOptions, RivalOptions, MentionOptions, RunningOptions, PathOptions, MemoryOptions)
def ask(
    model: ModelLike,
    prompt: PromptsOrFacts,
    *,
    subject: Subjects = AnswerOptions.subject,
    target: Targets = AnswerOptions.target,
    context: bool = RivalOptions.context,
    rival: Rivals = RivalOptions.rival,
    bos: Bos | NotGiven = MentionOptions.bos,
    chat: Chat | NotGiven = MentionOptions.chat,
    occurrence: Occurrence = MentionOptions.occurrence,
    fast: bool = PathOptions.fast,
    memory_budget: float | None = MemoryOptions.memory_budget,
    cache: bool = RunningOptions.cache,
    client: Client | None = RunningOptions.client,
) -> Questions:
    """Put questions to a model, to read their states, change them, and score their answers.

    Args:
        model: A `Model`, or anything that `load_model` takes.
        prompt: A prompt, as a text or a chat's messages; a list of prompts; or `Facts`, or anything that
            `load_facts` takes.
    """
    model = load_model(model)
    runner = runner_of(model)
    memory_of(runner, memory_budget)  # for its error
    framing = Framing.of(runner, bos, chat, occurrence, context)
    asked = asking.ask(runner, framing, prompt, subject, target, rival)
    runner.warn_of_rounding("scores")
    runner.last_prefix.clear()  # the questions keep this runner
    return Questions(
        Run(runner, cache, client),
        asked,
        fast=fast,
        memory_budget=memory_budget,
        framing=framing,
        current_runner=functools.partial(runner_of, model),
    )
