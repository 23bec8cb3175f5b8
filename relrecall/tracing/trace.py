"""Causal tracing: corrupt the subject, then restore one state at a time."""

from collections.abc import Mapping, Sequence
from typing import TypedDict, Unpack, overload

import numpy as np

from relrecall.datasets.fact_sources import FactsLike
from relrecall.errors import RelrecallError
from relrecall.models.analysis import analysis
from relrecall.models.load import ModelLike, load_runner
from relrecall.network.running.tokenizer import Bos
from relrecall.options import NotGiven
from relrecall.options.general import MemoryOptions, MentionOptions, PathOptions, RunningOptions
from relrecall.options.recall import AnswerOptions, ContextOptions
from relrecall.options.tracing import NoiseOptions, SecondPromptOptions, TraceOptions
from relrecall.questions.asking import Subjects, Targets, ask_facts, ask_prompts, for_each, prompts_in
from relrecall.questions.corruption import Noise
from relrecall.questions.framing import Chat, Framing, Occurrence, Prompt, is_chat
from relrecall.questions.resuming import Run
from relrecall.runs.jobs import Client
from relrecall.tracing.restoring.restoration import KINDS, Kind, Position, Restoration, Sever
from relrecall.tracing.result import Measure, Trace
from relrecall.tracing.studies.known_result import KnownFacts
from relrecall.tracing.studies.study import Study
from relrecall.tracing.tracer import Swap, Tracer

OPTIONS = (TraceOptions, NoiseOptions, MentionOptions, MemoryOptions, PathOptions, RunningOptions)


class _Keywords(TypedDict, total=False):
    """Those of `trace` that do not decide whether it returns a list."""

    subject: Subjects
    target: Targets
    corrupted_prompt: Prompt | Sequence[Prompt] | None
    kind: Kind | None
    window: int | None
    token: Position | None
    subject_only: bool
    sever: Sever | None
    swap: Swap
    measure: Measure
    rival: Targets
    noise_std: float | str | None
    samples: int
    seed: int
    shared_noise: bool | None
    threshold: float
    bos: Bos | NotGiven
    chat: Chat | NotGiven
    occurrence: Occurrence
    memory_budget: float | None
    fast: bool
    cache: bool
    client: Client | None


@overload
def trace(  # type: ignore[overload-overlap]  # a text is a sequence of texts too
    model: ModelLike,
    prompt: str | Sequence[Mapping[str, str]],
    *,
    kinds: None = None,
    **keywords: Unpack[_Keywords],
) -> Trace: ...


@overload
def trace(
    model: ModelLike,
    prompt: Prompt | Sequence[Prompt],
    *,
    kinds: Sequence[Kind] | None = None,
    **keywords: Unpack[_Keywords],
) -> list[Trace]: ...


@analysis(AnswerOptions, SecondPromptOptions, *OPTIONS)  # type: ignore[misc]  # it spells the keywords out
def trace(
    model: ModelLike,
    prompt: Prompt | Sequence[Prompt],
    *,
    subject: Subjects = AnswerOptions.subject,
    target: Targets = AnswerOptions.target,
    corrupted_prompt: Prompt | Sequence[Prompt] | None = SecondPromptOptions.corrupted_prompt,
    kind: Kind | None = TraceOptions.kind,
    kinds: Sequence[Kind] | None = TraceOptions.kinds,
    window: int | None = TraceOptions.window,
    token: Position | None = TraceOptions.token,
    subject_only: bool = TraceOptions.subject_only,
    sever: Sever | None = TraceOptions.sever,
    swap: Swap = TraceOptions.swap,
    measure: Measure = TraceOptions.measure,
    rival: Targets = TraceOptions.rival,
    noise_std: float | str | None = NoiseOptions.noise_std,
    samples: int = NoiseOptions.samples,
    seed: int = NoiseOptions.seed,
    shared_noise: bool | None = NoiseOptions.shared_noise,
    threshold: float = NoiseOptions.threshold,
    bos: Bos | NotGiven = MentionOptions.bos,
    chat: Chat | NotGiven = MentionOptions.chat,
    occurrence: Occurrence = MentionOptions.occurrence,
    memory_budget: float | None = MemoryOptions.memory_budget,
    fast: bool = PathOptions.fast,
    cache: bool = RunningOptions.cache,
    client: Client | None = RunningOptions.client,
) -> Trace | list[Trace]:
    """Trace where the subject's effect on a target passes through the model.

    `subject` is what is corrupted. A list of prompts, or `kinds`, gives a list of traces, prompt by prompt.

    With `measure="logit_diff"`, answers of several tokens count whole, and a pair in which one begins the other is
    refused. A target that is read as several tokens, such as a long number, then needs a named `rival`. Gemma 4's
    embeddings of layer `l` draw their noise from `numpy.random.RandomState([seed, l])`.

    Args:
        model: A `Model`, or anything that `load_model` takes.
        prompt: The text up to the answer, such as "The Eiffel Tower is in"; or a chat, as a list of messages; or a
            list of prompts. `subject`, `target`, `rival` and `corrupted_prompt` may then be lists.
    """
    runner = load_runner(model)
    framing = Framing.of(runner, bos, chat, occurrence)
    restorations = Restoration.each_of(
        runner.n_layers,
        _kinds(kind, kinds, ["resid"]),
        window,
        subject_only=subject_only,
        sever=sever,
        token=token,
    )
    if not restorations:
        raise RelrecallError("kinds is empty. Name the states to restore, or leave it out.")
    if rival is True or swap is True:
        raise RelrecallError(
            "A prompt has no rival of its own, and no other subjects. Give their text, or facts to trace_facts."
        )
    if subject is None and corrupted_prompt is None:
        raise RelrecallError("Give subject=, the words to corrupt; or corrupted_prompt=, a second prompt.")
    if swap is not None and swap is not False and corrupted_prompt is not None:
        raise RelrecallError("Give swap or corrupted_prompt, not both.")
    if (prompts := prompts_in(prompt, is_asked_about=True)) is None:
        raise RelrecallError(
            f"A prompt is a text or a chat's messages, not a {type(prompt).__name__}. For facts, use trace_facts."
        )
    asked, seconds = ask_prompts(runner, framing, prompts, subject, target, rival), []
    if corrupted_prompt is not None:
        given = [corrupted_prompt] * len(prompts) if is_chat(corrupted_prompt) else corrupted_prompt
        seconds = [framing.question(runner, each) for each in for_each(prompts, "corrupted_prompt", given)]
    is_shared = True if shared_noise is None else shared_noise
    noise = Noise.of(runner, asked.questions, 0 if seconds else noise_std, samples, seed, is_shared)
    study = Study(Run(runner, cache, client), noise, memory_budget, fast)
    traces = Tracer(study, asked, threshold, measure, rival, swap).each(restorations, seconds)
    return traces[0] if kinds is None and (isinstance(prompt, str) or is_chat(prompt)) else traces


@analysis(ContextOptions, *OPTIONS)
def trace_facts(
    model: ModelLike,
    facts: FactsLike,
    *,
    context: bool = ContextOptions.context,
    kind: Kind | None = TraceOptions.kind,
    kinds: Sequence[Kind] | None = TraceOptions.kinds,
    window: int | None = TraceOptions.window,
    token: Position | None = TraceOptions.token,
    subject_only: bool = TraceOptions.subject_only,
    sever: Sever | None = TraceOptions.sever,
    swap: Swap = TraceOptions.swap,
    measure: Measure = TraceOptions.measure,
    rival: str | bool | None = TraceOptions.rival,
    noise_std: float | str | None = NoiseOptions.noise_std,
    samples: int = NoiseOptions.samples,
    seed: int = NoiseOptions.seed,
    shared_noise: bool | None = NoiseOptions.shared_noise,
    threshold: float = NoiseOptions.threshold,
    bos: Bos | NotGiven = MentionOptions.bos,
    chat: Chat | NotGiven = MentionOptions.chat,
    occurrence: Occurrence = MentionOptions.occurrence,
    memory_budget: float | None = MemoryOptions.memory_budget,
    fast: bool = PathOptions.fast,
    cache: bool = RunningOptions.cache,
    client: Client | None = RunningOptions.client,
) -> KnownFacts:
    """Measure each fact on its own prompt, or its relation's base template, and trace those that pass the gate.

    The table of facts keeps probabilities, whatever the `measure`. With `kinds=[]`, only it is made.

    Args:
        model: A `Model`, or anything that `load_model` takes.
        facts: `Facts`, or anything that `load_facts` takes. Those with several objects are left out, and counted.
    """
    runner = load_runner(model)
    framing = Framing.of(runner, bos, chat, occurrence, context)
    restorations = Restoration.each_of(
        runner.n_layers,
        _kinds(kind, kinds, ["resid"] if sever else KINDS),
        window,
        subject_only=subject_only,
        sever=sever,
        token=token,
    )
    measure = "logit_diff" if rival is True and measure == TraceOptions.measure else measure
    asked = ask_facts(runner, framing, facts, rival)
    is_shared = False if shared_noise is None else shared_noise
    noise = Noise.of(runner, asked.questions, noise_std, samples, seed, is_shared)
    study = Study(Run(runner, cache, client), noise, memory_budget, fast)
    return Tracer(study, asked, threshold, measure, rival, swap).averaged(restorations)


def _kinds(kind: Kind | None, kinds: Sequence[Kind] | None, default: Sequence[Kind]) -> Sequence[Kind]:
    if kind is not None and kinds is not None:
        raise RelrecallError("Give kind or kinds, not both.")
    if kinds is None:
        return default if kind is None else [kind]
    return list(dict.fromkeys(np.atleast_1d(kinds).tolist()))
