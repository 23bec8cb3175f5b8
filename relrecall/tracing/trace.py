"""One causal trace: corrupt the subject, then restore one state at a time."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float
from torch import Tensor

from relrecall.datasets.facts import Facts
from relrecall.errors import RelrecallError
from relrecall.models.loading import load_model
from relrecall.models.model import Model
from relrecall.runs.results import Result
from relrecall.runs.statistics import standard_error
from relrecall.tracing.corruption import draw_subjects, noise_level, swapped
from relrecall.tracing.engine import MEMORY_BUDGET, Noise, run_traces
from relrecall.tracing.plain import Kind, Probabilities, Restoration
from relrecall.tracing.query import Query, locate, make_query, target_ids
from relrecall.tracing.similarity import similarity

THRESHOLD = 0.1
# The predictions that the consistency paper's Table 5 drops, with its "tradgedy" in both spellings.
_TABLE_5 = """a the collaboration response public " order partnership honor AD open H age creating disgrace
her his in left not providing tradgedy tragedy which whom"""
NON_FACTUAL = frozenset(_TABLE_5.split())


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Trace(Result):
    """The target's probability, clean, corrupted and restored. Maps are [token, layer], over `rows`."""

    prompt: str
    subject: str
    target: str
    target_ids: tuple[int, ...]
    tokens: tuple[str, ...]
    subject_range: tuple[int, int]
    p_clean: float
    corrupted_samples: Float[Tensor, " sample"]
    restored_samples: Float[Tensor, "sample token layer"]
    noise_agreement: float | None = None  # with a swap: the cosine between this map and the noise one

    @property
    def kind(self) -> str:
        return str(self.settings["kind"])

    @property
    def window(self) -> int:
        return int(self.settings["window"])

    @property
    def rows(self) -> range:
        """The tokens that the maps' rows stand for."""
        return range(*self.subject_range) if self.settings["subject_only"] else range(len(self.tokens))

    @property
    def p_corrupted(self) -> float:
        return float(self.corrupted_samples.mean())

    @property
    def p_restored(self) -> Float[Tensor, "token layer"]:
        return self.restored_samples.mean(0)

    @property
    def total_effect(self) -> float:
        return self.p_clean - self.p_corrupted

    @property
    def total_effect_error(self) -> float:
        """The standard error over samples."""
        return standard_error(self.corrupted_samples.tolist())

    @property
    def indirect_effect(self) -> Float[Tensor, "token layer"]:
        return (self.restored_samples - self.corrupted_samples[:, None, None]).mean(0)

    @property
    def indirect_effect_error(self) -> Float[Tensor, "token layer"]:
        """The standard error of each sample's own difference; NaN with one sample."""
        effects, count = (
            self.restored_samples - self.corrupted_samples[:, None, None],
            len(self.restored_samples),
        )
        return ((effects - effects.mean(0)).square().sum(0) / (count * (count - 1))).sqrt()

    @property
    def recalled(self) -> bool:
        return bool(self.total_effect >= self.settings["threshold"])

    @property
    def verdict(self) -> str:
        effect, threshold = f"Total effect {self.total_effect:.3f}", self.settings["threshold"]
        if not self.recalled:
            return f"{effect} is under the threshold {threshold}: this map is no evidence of recall."
        if self.target.strip() in NON_FACTUAL:
            return f"{effect} reaches the threshold {threshold}, but the target is no fact. Choose one with target=."
        return f"{effect} reaches the threshold {threshold}: the answer depends on the subject."

    def summary(self) -> dict[str, Any]:
        names = "prompt subject target kind window tokens subject_range p_clean p_corrupted total_effect"
        more = "total_effect_error recalled verdict p_restored indirect_effect noise_agreement"
        return {name: getattr(self, name) for name in f"{names} {more}".split()}

    def tables(self) -> dict[str, pd.DataFrame]:
        rows, layers = np.indices(self.p_restored.shape).reshape(2, -1)
        places = rows + self.rows.start
        table = pd.DataFrame({"position": places, "token": [self.tokens[place] for place in places]})
        table = table.assign(
            in_subject=[place in range(*self.subject_range) for place in places], layer=layers
        )
        maps = ("p_restored", "indirect_effect", "indirect_effect_error")
        return {"trace": table.assign(**{name: getattr(self, name).flatten().numpy() for name in maps})}

    def __repr__(self) -> str:
        row, layer = divmod(int(self.indirect_effect.argmax()), self.restored_samples.shape[2])
        peak = f"peak at {self.tokens[self.rows[row]]!r}, layer {layer}"
        swap = "" if self.noise_agreement is None else f", agreement with noise {self.noise_agreement:.3f}"
        return (
            f"Trace({self.prompt[-70:]!r} -> {self.target!r}, {self.kind}, window {self.window}: "
            f"p {self.p_clean:.3f} clean, {self.p_corrupted:.3f} corrupted, {peak}{swap}. {self.verdict})"
        )


def trace(
    model: Any,
    prompt: str,
    *,
    subject: str,
    kind: Kind = "resid",
    target: str | Sequence[int] | None = None,
    window: int | None = None,
    noise_std: float | None = None,
    samples: int = 10,
    seed: int = 1,
    occurrence: int | None = None,
    subject_only: bool = False,
    swap: str | Sequence[str] | Facts | None = None,
    threshold: float = THRESHOLD,
    memory_budget: float = MEMORY_BUDGET,
    fast: bool = True,
) -> Trace:
    """Trace where the subject's effect on `target` (by default the top prediction) passes through the model.

    `occurrence` counts from 1. `swap` corrupts with other subjects instead of noise: the ones given, or up
    to `samples` drawn from facts. `memory_budget` is in bytes. `fast=False` runs one plain pass per cell.
    """
    model = load_model(model)
    restoration = Restoration.of(model, kind, window, subject_only)
    if kind == "resid" and window not in (None, 1):
        raise RelrecallError(
            "A resid trace restores one layer at a time. Leave window out, or use mlp or attn."
        )
    require_threshold(threshold)
    noise = Noise(noise_level(model, noise_std), samples, seed)
    query = make_query(model, *locate(prompt, subject, occurrence))
    if target is None:
        ids: tuple[int, ...] = (int(model._run([query.ids], logits_at=[-1]).argmax()),)
    else:
        ids = target_ids(model, query.text, target)
    query = replace(query, target=ids)
    settings = model._settings | vars(restoration) | vars(noise) | {"threshold": threshold}

    def run(corruption: Tensor, **extra: Any) -> Trace:
        (found,) = run_traces(model, [query], corruption, restoration, memory_budget, fast)
        return make_trace(model, query, found, settings | extra)

    if swap is None:
        return run(noise.draw(model, query))
    others = draw_subjects(model, query, swap, samples, seed) if isinstance(swap, Facts) else swap
    others = [others] if isinstance(others, str) else list(others)
    if not others:
        raise RelrecallError(f"There is no other subject of {query.n_subject} token(s) to swap in. Add one.")
    result = run(swapped(model, query, others), swap=others, samples=len(others))
    return replace(result, noise_agreement=similarity(result, run(noise.draw(model, query))))


def require_threshold(threshold: float) -> None:
    if not -1 <= threshold <= 1:
        raise RelrecallError(f"threshold is a difference of probabilities, from -1 to 1, not {threshold}.")


def make_trace(model: Model, query: Query, found: Probabilities, settings: dict[str, Any]) -> Trace:
    tokenizer = model.tokenizer
    return Trace(
        settings=settings,
        prompt=query.text,
        subject=query.text[slice(*query.span)],
        target=tokenizer.decode(query.target),
        target_ids=query.target,
        tokens=tokenizer.pieces(tokenizer.encode(query.text, [query.span])),
        subject_range=query.subject,
        p_clean=float(found.clean),
        corrupted_samples=found.corrupted.clone(),
        restored_samples=found.restored.clone(),
    )
