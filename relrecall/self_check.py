"""Verifying on any model the identities that the analyses rest on."""

from dataclasses import dataclass
from typing import Any

import pandas as pd
import torch

from relrecall.datasets.examples import make_example
from relrecall.models.identities import relative_error
from relrecall.models.loading import load_model
from relrecall.models.model import Model
from relrecall.probing.capture import capture
from relrecall.probing.prompts import Prompter
from relrecall.runs.results import Result
from relrecall.tracing.plain import KINDS, Kind
from relrecall.tracing.trace import trace

# identity -> (what it says, what happens without it, whether a main analysis needs it)
IDENTITIES = {
    "causal": ("later tokens change no earlier one", "the model is refused", True),
    "heads": ("heads sum to the attention output", "head features are refused", True),
    "tokens": ("tokens sum to heads", "TokenScore and the e1 features are refused", True),
    "patches": ("patches take effect", "tracing and ablation are refused", True),
    "activation": ("pre-activations give the MLP's activation", "all MLP features are refused", False),
    "propagation": ("the MLP reads this layer's attention", "propagated MLP features are refused", False),
    "additive": ("a block adds its sublayers' outputs", "mlp traces take the plain path", False),
    "prefix": ("a shared prefix can be reused", "whole prompts are run", False),
    "packing": ("sequences can be packed and resumed", "traces take the plain path", False),
}


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Check(Result):
    """One row per identity, with its relative error. `passed` covers the required ones."""

    checks: pd.DataFrame

    @property
    def passed(self) -> bool:
        return bool(self.checks.loc[self.checks["required"], "holds"].all())

    def summary(self) -> dict[str, Any]:
        return {"passed": self.passed, "checks": self.checks}

    def __repr__(self) -> str:
        lines = [f"Check({self.settings['model']}: {'passed' if self.passed else 'FAILED'})"]
        for row in self.checks.itertuples():
            outcome = f"error {row.error:.0e}" if row.holds else f"so {row.otherwise}"
            lines.append(
                f"  {'ok  ' if row.holds else 'FAIL' if row.required else 'no  '} {row.check}: {outcome}"
            )
        return "\n".join(lines)


def check(model: Any) -> Check:
    """Measure every identity, and compare each fast path with its plain one."""
    model = load_model(model)
    abilities, wrong = model._abilities, "the default path would be wrong: do not use it"
    rows = [
        (says, abilities.errors[name], otherwise, needed)
        for name, (says, otherwise, needed) in IDENTITIES.items()
    ]
    if abilities.holds("heads"):
        rows.append(("batched extraction equals one at a time", _batching_error(model), wrong, True))
    if abilities.holds("patches"):
        rows += [
            (f"fast {kind} trace equals plain", _tracing_error(model, kind), wrong, True) for kind in KINDS
        ]
    table = pd.DataFrame(rows, columns=["check", "error", "otherwise", "required"])
    table.insert(2, "holds", table["error"] <= abilities.tolerance)
    return Check(settings=model._settings | {"tolerance": abilities.tolerance}, checks=table)


def _batching_error(model: Model) -> float:
    sentences = [
        ("Oslo is in Norway.", "Oslo", "Norway"),
        ("Lima is the capital city of Peru.", "Lima", "Peru"),
    ]
    prompts = [Prompter(model.tokenizer).prompt(make_example(*sentence)) for sentence in sentences]
    alone = [next(capture(model, [prompt], ["z"]))["z"] for prompt in prompts]
    return relative_error(
        torch.cat([batch["z"] for batch in capture(model, prompts, ["z"])]), torch.cat(alone)
    )


def _tracing_error(model: Model, kind: Kind) -> float:
    try:
        fast, plain = (
            trace(model, "Paris is", subject="Paris", kind=kind, samples=1, fast=f) for f in (True, False)
        )
    except RuntimeError:
        return float("inf")
    return relative_error(fast.p_restored, plain.p_restored)
