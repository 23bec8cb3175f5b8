"""Verifying on any model the invariants that the analyses rest on."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import pandas as pd
import torch

from relrecall.datasets.examples import make_example
from relrecall.models.load import ModelLike, load_model
from relrecall.models.model import Model, runner_of
from relrecall.network.loading.fidelity import own_forward_error
from relrecall.network.runner import Runner
from relrecall.network.running.invariants import TOLERANCE, relative_error
from relrecall.network.running.precision import in_full_precision
from relrecall.probing.activations.capture import capture
from relrecall.probing.activations.prompts import Prompter
from relrecall.results.phrases import describe_model
from relrecall.results.result import Page, Result
from relrecall.tracing.restoring.restoration import KINDS, Kind
from relrecall.tracing.trace import trace
from relrecall.views.blocks import Lead, Table


class _Invariant(NamedTuple):
    says: str
    otherwise: str
    required: bool = False  # by a main analysis


INVARIANTS = {
    "causal": _Invariant("later tokens change no earlier one", "the model is refused", required=True),
    "heads": _Invariant("heads sum to the attention output", "head features are refused", required=True),
    "tokens": _Invariant("tokens sum to heads", "TokenScore and the e1 features are refused", required=True),
    "patches": _Invariant("patches take effect", "tracing and ablation are refused", required=True),
    "scores": _Invariant("edits to attention scores take effect", "they cannot be read or edited"),
    "activation": _Invariant("pre-activations give the MLP's activation", "all MLP features are refused"),
    "propagation": _Invariant("the MLP reads this layer's attention", "propagated MLP features are refused"),
    "additive": _Invariant(
        "a block adds its sublayers' outputs",
        "direct effects and MLP ablation are refused",
    ),
    "unembedding": _Invariant(
        "the last residual gives the logits", "unembed, lenses and linear maps are refused"
    ),
    "prefix": _Invariant("a shared prefix can be reused", "whole prompts are run"),
    "packing": _Invariant("sequences can be packed and resumed", "whole prompts are batched as rows"),
}
SENTENCES = [("Oslo is in Norway.", "Oslo", "Norway"), ("Lima is the capital city of Peru.", "Lima", "Peru")]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Check(Result):
    """What `check` measured.

    Attributes:
        checks: One row per `check`: its relative `error`, whether it `holds`, what happens `otherwise`, and
            whether it is `required` by a main analysis.
    """

    checks: pd.DataFrame

    @property
    def passed(self) -> bool:
        """Whether every required check holds."""
        return bool(self.checks.loc[self.checks["required"], "holds"].all())

    def summary(self) -> dict[str, Any]:
        return {"passed": self.passed, "checks": self.checks}

    def page(self) -> Page:
        verdict = (
            "It passed: every required one holds."
            if self.passed
            else "It FAILED: a required one does not hold."
        )
        yield Lead(
            f"The equations that the analyses rest on were measured on {describe_model(self.settings)}, and "
            f"{self.checks['holds'].sum()} of {len(self.checks)} hold. {verdict}"
        )
        yield Table(self.checks, rows=len(self.checks))

    def __repr__(self) -> str:
        lines = [f"Check({self.settings['model']}: {'passed' if self.passed else 'FAILED'})"]
        for row in self.checks.itertuples():
            if row.holds:
                lines.append(f"  ok   {row.check}: error {row.error:.0e}")
            else:
                lines.append(f"  {'FAIL' if row.required else 'no  '} {row.check}: so {row.otherwise}")
        return "\n".join(lines)


@in_full_precision()
def check(model: ModelLike) -> Check:
    """Compare a model with its own forward pass, measure every invariant, and test each fast path.

    Args:
        model: A `Model`, whose edits are then in force; or anything that `load_model` takes.
    """
    model = load_model(model)
    runner = runner_of(model)
    runner = runner.measured_on([runner.invariants.sample])
    rows = []

    def add(invariant: _Invariant, error: float, tolerance: float) -> None:
        rows.append((invariant.says, error, error <= tolerance, invariant.otherwise, invariant.required))

    own_forward = _Invariant(
        "it equals the model's own forward pass", "every result would be wrong", required=True
    )
    add(own_forward, _own_forward_error(runner), TOLERANCE)
    for name, invariant in INVARIANTS.items():
        add(invariant, runner.error(name), TOLERANCE)
    hiding = _Invariant("a token can be hidden from attention", "faithfulness and knockout are refused")
    add(hiding, runner.error("scores" if runner.holds("scores") else "mask"), TOLERANCE)

    fast_paths = {}
    if runner.holds("heads"):
        fast_paths["batched extraction equals one at a time"] = _batching_error(runner)
    if runner.holds("patches"):
        fast_paths |= {f"fast {kind} trace equals plain": _tracing_error(model, kind) for kind in KINDS}
    for says, error in fast_paths.items():
        add(
            _Invariant(says, "the default path would be wrong: do not use it", required=True),
            error,
            runner.rounding,
        )
    table = pd.DataFrame(rows, columns=["check", "error", "holds", "otherwise", "required"])
    return Check(settings=runner.settings | {"tolerance": runner.rounding}, checks=table)


def _own_forward_error(runner: Runner) -> float:
    """The Hugging Face model against TransformerLens, as measured on loading; and that against our own pass."""
    return max(runner.tracker.own_forward_error, own_forward_error(runner.network, runner.invariants.sample))


def _batching_error(runner: Runner) -> float:
    prompts = [Prompter(runner.tokenizer).prompt(make_example(*sentence)) for sentence in SENTENCES]
    alone = [next(capture(runner, [prompt], ["z"]))["z"] for prompt in prompts]
    together = [batch["z"] for batch in capture(runner, prompts, ["z"])]
    return relative_error(torch.cat(together), torch.cat(alone))


def _tracing_error(model: Model, kind: Kind) -> float:
    try:
        fast, plain = (
            trace(
                model, "Paris is", subject="Paris", kind=kind, samples=1, threshold=-1, fast=each, cache=False
            )
            for each in (True, False)
        )
    except RuntimeError:
        return math.inf
    return relative_error(fast.p_restored, plain.p_restored)
