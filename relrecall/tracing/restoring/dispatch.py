"""Choosing between branches of packed runs, rows of whole prompts, and the plain path."""

from collections.abc import Sequence

from relrecall.errors import Unsupported
from relrecall.network.runner import Runner
from relrecall.questions.corruption import Noise
from relrecall.runs.resources import shrinking
from relrecall.tracing.restoring.fast import can_trace_fast, trace_fast
from relrecall.tracing.restoring.plain import trace_plainly
from relrecall.tracing.restoring.restoration import Case, Kind, Restoration, Runs
from relrecall.tracing.restoring.rows import trace_in_rows


def require_traceable(runner: Runner, kind: Kind) -> None:
    runner.require("patches", "Tracing")
    if kind == "head":
        runner.unedited.require("heads", "Tracing heads")
        if not runner.invariants.takes_effect(("z", runner.attention_layers[0])):
            raise Unsupported(f"{runner.name} ignores changes to its heads' outputs. Use kind='attn'.")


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
    for restoration in restorations:
        require_traceable(runner, restoration.kind)
    if fast and can_trace_fast(runner, cases, restorations):
        parts = shrinking(lambda some: trace_fast(runner, some, noise, restorations, memory_budget), cases)
        return [runs for part in parts for runs in part]
    if fast and len(cases) > 1:  # one long prompt must not slow the others
        return [trace_cases(runner, [case], noise, restorations, memory_budget)[0] for case in cases]
    if fast and len(restorations) > 1:  # nor one kind the others
        return [[trace_cases(runner, cases, noise, [each], memory_budget)[0][0] for each in restorations]]
    if fast and not runner.has_hooks:
        return [[trace_in_rows(runner, cases[0], noise, each, memory_budget) for each in restorations]]
    return [[trace_plainly(runner, case, noise, each) for each in restorations] for case in cases]
