"""One causal trace: corrupt the subject, then restore one state at a time."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from relrecall.datasets.fact_sources import as_facts
from relrecall.datasets.facts import Fact, Facts
from relrecall.errors import RelrecallError, require_choice
from relrecall.models.analysis import analysis
from relrecall.models.framing import Chat, Framing, Occurrence, Prompt, is_chat
from relrecall.models.load import ModelLike, load_runner
from relrecall.models.question import Question
from relrecall.models.runner import Runner
from relrecall.models.running.tokenizer import Bos
from relrecall.options import NotGiven
from relrecall.options.general import MemoryOptions, MentionOptions, PathOptions
from relrecall.options.recall import AnswerOptions
from relrecall.options.tracing import MeasuringOptions, NoiseOptions, TraceOptions
from relrecall.plurals import counted
from relrecall.questions.asking import Subjects, Targets, ask_prompts, for_each, prompts_in, with_rivals
from relrecall.questions.corruption import Noise, draw_subjects, noise_level, swapped, where_they_differ
from relrecall.questions.predictions import with_top_rivals
from relrecall.tracing.gate import require_threshold, warn_of_rounding
from relrecall.tracing.restoring.dispatch import trace_cases
from relrecall.tracing.restoring.restoration import Case, Kind, Restoration, Sever, Token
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
    framing = Framing.of(runner, bos, chat, occurrence)
    restoration = Restoration.of(
        runner.n_layers, kind, window, subject_only=subject_only, sever=sever, token=token
    )
    if kind in ("resid", "head") and window not in (None, 1):
        raise RelrecallError(
            f"A {kind} trace restores one layer at a time. Leave window out, or use mlp or attn."
        )
    require_threshold(threshold)
    require_measure(measure, rival)
    if isinstance(rival, bool):
        raise RelrecallError(
            "A prompt has no rival of its own. Give the rival's text, or facts to trace_facts."
        )
    if subject is None and corrupted_prompt is None:
        raise RelrecallError("Give subject=, the words to corrupt; or corrupted_prompt=, a second prompt.")
    if swap is not None and corrupted_prompt is not None:
        raise RelrecallError("Give swap or corrupted_prompt, not both.")
    if (prompts := prompts_in(prompt, is_asked_about=True)) is None:
        raise RelrecallError(
            f"A prompt is a text or a chat's messages, not a {type(prompt).__name__}. For facts, use trace_facts."
        )
    asked = ask_prompts(runner, framing, prompts, subject, target)
    settings = asked.settings | restoration.settings | {"threshold": threshold}
    settings |= {} if measure == "probability" else {"measure": measure}
    noise = Noise(noise_level(runner, noise_std if corrupted_prompt is None else 0), samples, seed)
    if corrupted_prompt is not None:
        plans = _with_second_prompts(runner, framing, asked.questions, corrupted_prompt)
    elif swap is not None:
        plans = [_with_swap(runner, question, swap, noise) for question in asked.questions]
    else:
        plans = [_Plan(Case(question), vars(noise)) for question in asked.questions]
    cases = [plan.case for plan in plans]
    if measure == "logit_diff":
        seconds = [] if corrupted_prompt is None else [case.others[0] for case in cases]
        questions = [case.question for case in cases]
        if rival is None:
            questions = with_top_rivals(runner, questions, seconds)
        else:  # each prompt must have a trace, so none may be left out
            rivals = zip(questions, for_each(questions, "rival", rival), strict=True)
            questions = [with_rivals(runner, [question], [own])[0] for question, own in rivals]
        cases = [case._replace(question=question) for case, question in zip(cases, questions, strict=True)]
    runner.warn_of_idle_edits(
        [case.paths(draw)[0] for case in cases for draw in (None, *range(len(case.others)))]
    )

    def run(cases: Sequence[Case]) -> list[Trace]:
        by_case = runner.without_waiting(
            lambda deferring: trace_cases(deferring, cases, noise, [restoration], memory_budget, fast=fast)
        )
        traces = []
        for (question, *_), (runs,), plan in zip(cases, by_case, plans, strict=True):
            of_rival = {"rival": runner.tokenizer.decode(question.rival)} if question.rival else {}
            traces.append(
                make_trace(runner, question, restoration, runs, settings | of_rival | plan.settings, measure)
            )
        return traces

    traces = run(cases)
    if swap is not None:
        with_noise = run([Case(case.question) for case in cases])
        traces = [
            replace(own, noise_agreement=similarity(own, other))
            for own, other in zip(traces, with_noise, strict=True)
        ]
    warn_of_rounding(
        runner, [each.p_clean for each in traces], [each.p_corrupted for each in traces], threshold
    )
    return traces[0] if isinstance(prompt, str) or is_chat(prompt) else traces


def require_measure(measure: Measure, rival: object) -> None:
    require_choice("measure", measure, MEASURE_WORDS)
    if rival is not None and measure != "logit_diff":
        raise RelrecallError("A rival is for measure='logit_diff'. Pass that, or leave rival out.")


class _Plan(NamedTuple):
    case: Case
    settings: dict[str, Any]  # of its corruption


def _with_second_prompts(
    runner: Runner, framing: Framing, questions: Sequence[Question], given: Any
) -> list[_Plan]:
    prompts = [given] * len(questions) if is_chat(given) else for_each(questions, "corrupted_prompt", given)
    plans = []
    for question, prompt in zip(questions, prompts, strict=True):
        second = framing.question(runner, prompt)
        # To an edit, a subject that was given stays the subject, whatever else differs.
        spans = question.path().spans if question.mentions else None
        case = Case(where_they_differ(runner, question, second), (second.ids,), spans)
        plans.append(_Plan(case, {"corrupted_prompt": second.text, "samples": 1}))
    return plans


def _with_swap(runner: Runner, question: Question, swap: Any, noise: Noise) -> _Plan:
    others = [swap] if isinstance(swap, str) else list(swap)
    if others and isinstance(others[0], Fact | dict):
        facts = as_facts(swap if isinstance(swap, Facts) else others)
        others = draw_subjects(runner, question, facts, noise.samples, noise.seed)
    if not others:
        raise RelrecallError(
            f"There is no other subject of {counted(len(question.subject_tokens), 'token')} to swap in. Add one."
        )
    case = Case(question, swapped(runner, question, others))
    return _Plan(case, vars(noise) | {"swap": others, "samples": len(others)})
