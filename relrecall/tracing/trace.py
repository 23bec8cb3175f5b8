"""One causal trace: corrupt the subject, then restore one state at a time."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from relrecall.datasets.fact_sources import as_facts
from relrecall.datasets.facts import Fact, Facts
from relrecall.errors import RelrecallError, require_choice
from relrecall.models.analysis import analysis
from relrecall.models.framing import Chat, Framing, Occurrence, Prompt, is_chat
from relrecall.models.load import ModelLike, load_runner
from relrecall.models.question import Question
from relrecall.models.runner import Runner
from relrecall.models.running.passes import Ids
from relrecall.models.running.tokenizer import Bos
from relrecall.options import NotGiven
from relrecall.options.general import MemoryOptions, MentionOptions, PathOptions
from relrecall.options.recall import AnswerOptions
from relrecall.options.tracing import MeasuringOptions, NoiseOptions, TraceOptions
from relrecall.questions.asking import Subjects, Targets, ask_prompts, for_each, prompts_in
from relrecall.questions.corruption import Noise, draw_subjects, noise_level, swapped, where_they_differ
from relrecall.questions.predictions import with_top_rivals
from relrecall.questions.targets import Target, with_rival
from relrecall.tracing.engine.dispatch import trace_cases
from relrecall.tracing.engine.restoration import Case, Kind, Restoration, Sever, Token
from relrecall.tracing.gate import require_threshold, warn_of_rounding
from relrecall.tracing.result import MEASURE_WORDS, Measure, Trace, make_trace
from relrecall.tracing.similarity import similarity


@analysis(
    AnswerOptions, TraceOptions, NoiseOptions, MeasuringOptions, MentionOptions, MemoryOptions, PathOptions
)
def trace(
    model: ModelLike,
    prompt: Prompt | Sequence[Prompt],
    *,
    subject: Subjects = AnswerOptions.subject,
    kind: Kind = TraceOptions.kind,
    target: Targets = AnswerOptions.target,
    window: int | None = MeasuringOptions.window,
    noise_std: float | None = NoiseOptions.noise_std,
    samples: int = NoiseOptions.samples,
    seed: int = NoiseOptions.seed,
    occurrence: Occurrence = MentionOptions.occurrence,
    subject_only: bool = TraceOptions.subject_only,
    swap: str | Sequence[str] | Facts | None = TraceOptions.swap,
    threshold: float = NoiseOptions.threshold,
    memory_budget: float | None = MemoryOptions.memory_budget,
    fast: bool = PathOptions.fast,
    bos: Bos | NotGiven = MentionOptions.bos,
    chat: Chat | NotGiven = MentionOptions.chat,
    sever: Sever | None = MeasuringOptions.sever,
    token: Token | None = MeasuringOptions.token,
    measure: Measure = MeasuringOptions.measure,
    rival: Targets = MeasuringOptions.rival,
    corrupted_prompt: Prompt | Sequence[Prompt] | None = TraceOptions.corrupted_prompt,
) -> Any:
    """Trace where the subject's effect on a target passes through the model.

    `subject` is what is corrupted.

    Args:
        model: A `Model`, or anything that `load_model` takes.
        prompt: The text up to the answer, such as "The Eiffel Tower is in"; or a chat, as a list of messages. A list
            of prompts gives a list of traces. `subject`, `target`, `rival` and `corrupted_prompt` may then be lists.
    """
    runner = load_runner(model)
    framing = Framing.of(runner, bos, chat, occurrence, default_bos=None)
    restoration = Restoration.of(
        runner.n_layers, kind, window, subject_only=subject_only, sever=sever, token=token
    )
    if kind in ("resid", "head") and window not in (None, 1):
        raise RelrecallError(
            f"A {kind} trace restores one layer at a time. Leave window out, or use mlp or attn."
        )
    require_threshold(threshold)
    require_measure(measure, rival)
    if subject is None and corrupted_prompt is None:
        raise RelrecallError("Give subject=, the words to corrupt; or corrupted_prompt=, a second prompt.")
    if swap is not None and corrupted_prompt is not None:
        raise RelrecallError("Give swap or corrupted_prompt, not both.")
    if (prompts := prompts_in(prompt, is_asked_about=True)) is None:
        raise RelrecallError(
            f"A prompt is a text or a chat's messages, not a {type(prompt).__name__}. For facts, use trace_facts."
        )
    asked = ask_prompts(runner, framing, prompts, subject, target)
    questions, settings = asked.questions, asked.settings | restoration.settings | {"threshold": threshold}
    seconds = []
    if corrupted_prompt is not None:
        listed = for_each(
            prompts,
            "corrupted_prompt",
            [corrupted_prompt] * len(prompts) if is_chat(corrupted_prompt) else corrupted_prompt,
        )
        seconds = [framing.question(runner, second) for second in listed]
        questions = [where_they_differ(runner, *pair) for pair in zip(questions, seconds, strict=True)]
    if measure != "probability":
        settings["measure"] = measure
    if measure == "logit_diff":
        questions = with_rivals(runner, questions, rival, [second.ids for second in seconds])
    noise = Noise(0.0 if seconds else noise_level(runner, noise_std), samples, seed)

    def run(cases: Sequence[Case], of_corruptions: Sequence[dict[str, Any]]) -> list[Trace]:
        by_case = runner.without_waiting(
            lambda deferring: trace_cases(deferring, cases, noise, [restoration], memory_budget, fast=fast)
        )
        traces = []
        for (question, *_), (runs,), own in zip(cases, by_case, of_corruptions, strict=True):
            of_rival = {"rival": runner.tokenizer.decode(question.rival)} if question.rival else {}
            traces.append(make_trace(runner, question, restoration, runs, settings | of_rival | own, measure))
        return traces

    if seconds:
        # To an edit, a subject that was given stays the subject, whatever else differs.
        spans = [given.path().spans if given.mentions else None for given in asked.questions]
        cases = [
            Case(question, (second.ids,), own)
            for question, second, own in zip(questions, seconds, spans, strict=True)
        ]
        traces = run(cases, [{"corrupted_prompt": second.text, "samples": 1} for second in seconds])
    else:
        swaps = (
            [] if swap is None else [_other_subjects(runner, question, swap, noise) for question in questions]
        )
        cases = [
            Case(question, swapped(runner, question, others))
            for question, others in zip(questions, swaps, strict=False)
        ]
        traces = run(list(map(Case, questions)), [vars(noise)] * len(questions))
        if swaps:
            with_swaps = run(
                cases, [vars(noise) | {"swap": others, "samples": len(others)} for others in swaps]
            )
            traces = [
                replace(with_swap, noise_agreement=similarity(with_swap, with_noise))
                for with_swap, with_noise in zip(with_swaps, traces, strict=True)
            ]
    warn_of_rounding(
        runner, [each.p_clean for each in traces], [each.p_corrupted for each in traces], threshold
    )
    return traces[0] if isinstance(prompt, str) or is_chat(prompt) else traces


def with_rivals(
    runner: Runner, questions: Sequence[Question], rival: Targets, prompts: Sequence[Ids] = ()
) -> list[Question]:
    """The questions with their rivals. By default each is the likeliest other token, if given on one of `prompts`."""
    if rival is None:
        return with_top_rivals(runner, questions, prompts) if questions else []
    rivals: list[Target] = for_each(questions, "rival", rival)
    return [with_rival(runner, question, own) for question, own in zip(questions, rivals, strict=True)]


def require_measure(measure: Measure, rival: object) -> None:
    require_choice("measure", measure, MEASURE_WORDS)
    if rival is not None and measure != "logit_diff":
        raise RelrecallError("A rival is for measure='logit_diff'. Pass that, or leave rival out.")


def _other_subjects(runner: Runner, question: Question, swap: Any, noise: Noise) -> list[str]:
    others = [swap] if isinstance(swap, str) else list(swap)
    if others and isinstance(others[0], Fact | dict):
        facts = as_facts(swap if isinstance(swap, Facts) else others)
        others = draw_subjects(runner, question, facts, noise.samples, noise.seed)
    if not others:
        raise RelrecallError(
            f"There is no other subject of {len(question.subject_tokens)} token(s) to swap in. Add one."
        )
    return others
