"""Choosing between the fast and the plain path."""

from collections.abc import Sequence

from relrecall.errors import RelrecallError
from relrecall.models.runner import Runner
from relrecall.questions.corruption import Noise
from relrecall.runs.resources import shrinking
from relrecall.tracing.engine.fast import can_trace_fast, trace_fast
from relrecall.tracing.engine.plain import trace_plainly
from relrecall.tracing.engine.restoration import Case, Restoration, Runs


def trace_cases(
    runner: Runner,
    cases: Sequence[Case],
    noise: Noise,
    restorations: Sequence[Restoration],
    memory_budget: float | None = None,
    *,
    fast: bool = True,
) -> list[list[Runs]]:
    """Each case's runs for each restoration, on the model's device."""
    runner.require("patches", "Tracing")
    if any(restoration.kind == "head" for restoration in restorations) and not runner.invariants.takes_effect(
        ("z", 0)
    ):
        raise RelrecallError(f"{runner.name} ignores changes to its heads' outputs. Use kind='attn'.")
    if fast and can_trace_fast(runner, cases, restorations):
        parts = shrinking(lambda some: trace_fast(runner, some, noise, restorations, memory_budget), cases)
        return [runs for part in parts for runs in part]
    if fast and len(cases) > 1:  # one long prompt must not slow the others
        return [trace_cases(runner, [case], noise, restorations, memory_budget)[0] for case in cases]
    return [
        [trace_plainly(runner, case, noise, restoration) for restoration in restorations] for case in cases
    ]
