"""Every way of following a fact, in one call."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from relrecall.datasets.fact_sources import as_facts
from relrecall.datasets.facts import Fact, Facts
from relrecall.errors import RelrecallError, Unsupported, require_count
from relrecall.flow.direct_effects.method import effects_of
from relrecall.flow.dissection.story import Dissection
from relrecall.flow.dissection.swapping import Swap, subjects_to_swap, swapped_probabilities
from relrecall.flow.knockout.method import knock_out
from relrecall.flow.lens.logit_lens import lens_of
from relrecall.knowledge_scores.knowledge import knowledge_of
from relrecall.knowledge_scores.result import Knowledge
from relrecall.models.analysis import analysis
from relrecall.models.load import ModelLike, load_runner
from relrecall.network.editing.positions import Span
from relrecall.network.runner import Runner
from relrecall.network.running.tokenizer import Bos
from relrecall.options import NotGiven
from relrecall.options.general import MentionOptions, RunningOptions
from relrecall.options.recall import (
    AnswerOptions,
    ContextOptions,
    DependenceOptions,
    KnockoutOptions,
    LensOptions,
    WindowOptions,
)
from relrecall.options.tracing import SamplingOptions
from relrecall.questions.asking import Asked, PromptsOrFacts, Subjects, Targets, ask
from relrecall.questions.framing import Chat, Framing, Occurrence
from relrecall.questions.resuming import Run
from relrecall.questions.targets import spaced_answer
from relrecall.runs.jobs import Client
from relrecall.tracing.gate import require_threshold
from relrecall.tracing.restoring.dispatch import require_traceable
from relrecall.tracing.restoring.restoration import Kind, Restoration, Sever
from relrecall.tracing.tracer import traces_of

Part = TypeVar("Part")
TRACES: dict[str, tuple[Kind, Sever | None]] = {
    "resid": ("resid", None),
    "mlp severed": ("resid", "mlp"),
    "attn severed": ("resid", "attn"),
    "head": ("head", None),
}


@analysis(
    AnswerOptions,
    ContextOptions,
    MentionOptions,
    RunningOptions,
    WindowOptions,
    SamplingOptions,
    DependenceOptions,
)
def dissect(
    model: ModelLike,
    prompt: PromptsOrFacts,
    *,
    subject: Subjects = AnswerOptions.subject,
    target: Targets = AnswerOptions.target,
    context: bool = ContextOptions.context,
    window: int | None = WindowOptions.window,
    samples: int = SamplingOptions.samples,
    seed: int = SamplingOptions.seed,
    threshold: float = SamplingOptions.threshold,
    swap: Swap = DependenceOptions.swap,
    bos: Bos | NotGiven = MentionOptions.bos,
    chat: Chat | NotGiven = MentionOptions.chat,
    occurrence: Occurrence = MentionOptions.occurrence,
    cache: bool = RunningOptions.cache,
    client: Client | None = RunningOptions.client,
) -> Dissection:
    """Tell a fact's story: is it known, where is the subject enriched, when does it travel, and who writes it?

    A part that would not be exact on the model is left out, and named with its reason.

    Args:
        model: A `Model`, or anything that `load_model` takes.
        prompt: A prompt, as a text or a chat's messages; a list of prompts; or `Facts`, or anything that
            `load_facts` takes.
    """
    runner = load_runner(model)
    require_threshold(threshold)
    framing = Framing.of(runner, bos, chat, occurrence, context)
    run, asked = Run(runner, cache, client), ask(runner, framing, prompt, subject, target)
    if not all(question.mentions for question in asked.questions):
        raise RelrecallError("Give subject=, as it stands in the prompt.")
    runner.warn_of_rounding("results")
    require_count(samples=samples)
    require_count(0, seed=seed)
    facts = asked.facts or _as_facts(runner, framing, asked)
    is_one_prompt = asked.facts is None and len(asked.questions) == 1
    if not is_one_prompt and facts is None:
        raise RelrecallError(
            "Several prompts are dissected as facts, so give each once, as a text with a target in words."
        )

    others = subjects_to_swap(asked.questions, swap, samples, seed)
    left_out: dict[str, str] = {}

    def if_supported(name: str, compute: Callable[[], Part]) -> Part | None:
        try:
            return compute()
        except Unsupported as refusal:
            left_out[name] = str(refusal)
            return None

    # The quick parts come first, so that a mistake is found early.
    lens = lens_of(run, asked, LensOptions.top)
    knocked_out = if_supported("knockout", lambda: knock_out(run, asked, KnockoutOptions.groups, window))
    effects = if_supported("direct effects", lambda: effects_of(run, asked, by_source=runner.holds("tokens")))
    if effects is not None:
        if_supported(
            "direct effects by source", lambda: runner.require("tokens", "The split by source token")
        )
    restorations = {}
    for name, (kind, sever) in TRACES.items():
        if_supported(f"{name} trace", functools.partial(require_traceable, runner, kind))
        if f"{name} trace" not in left_out:
            token = Span("subject") if sever else None
            restorations[name] = Restoration.of(runner.n_layers, kind, sever=sever, token=token)
    traces = traces_of(run, asked, restorations, samples=samples, seed=seed, threshold=threshold)
    return Dissection(
        settings=(knocked_out or asked).settings | {"samples": samples, "seed": seed, "threshold": threshold},
        knowledge=None if facts is None else _knowledge(run, facts, framing, asked),
        traces=traces,
        knockout=knocked_out,
        lens=lens,
        direct_effects=effects,
        left_out=left_out,
        swaps=swapped_probabilities(run, asked.questions, others),
    )


def _knowledge(run: Run, facts: Facts, framing: Framing, asked: Asked) -> Knowledge:
    """What the model knows of the facts, with a mark on those whose object is only its own prediction."""
    result = knowledge_of(run, facts, framing)
    if not any(question.is_guess for question in asked.questions):
        return result
    marks = [asked.questions[fact].is_guess for fact in result.prompts["fact"]]
    return replace(result, prompts=result.prompts.assign(is_guess=marks))


def _as_facts(runner: Runner, framing: Framing, asked: Asked) -> Facts | None:
    """Typed prompts as facts; None unless those would be asked in the very same tokens."""
    facts = []
    for question in asked.questions:
        answer, offset = runner.tokenizer.decode(question.target), question.subject_offset
        if offset is None:
            return None
        fact = Fact(question.subject, answer.strip(), "", question.prompt, offset)
        if not fact.object or spaced_answer(question, fact.object) != answer:
            return None
        if framing.located(runner, question.prompt, (offset, offset + len(fact.subject))).ids != question.ids:
            return None
        facts.append(fact)
    return as_facts(facts) if len(set(facts)) == len(facts) else None
