"""A causal trace's numbers, and how they are shown."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pandas as pd
from jaxtyping import Float
from torch import Tensor

from relrecall.excerpts import excerpt
from relrecall.network.runner import Runner
from relrecall.questions.question import Question
from relrecall.results.archive import register
from relrecall.results.hybrids import existing_heads
from relrecall.results.intervals import OF_A_GAIN, UNBOUNDED, Bounds, standard_error, with_error
from relrecall.results.peaks import HEAD_NAMES, Peak, in_cells, name_tokens, outlined
from relrecall.results.phrases import decimals, describe_framing, describe_model, framing_in_brackets
from relrecall.results.result import Page, Result
from relrecall.tracing.gate import NON_FACTUAL
from relrecall.tracing.phrases import (
    STRONGEST,
    STRONGEST_AT_SUBJECT,
    beside_gate,
    describe_change,
    describe_restored_heads,
    effect_at,
    map_caption,
    outlined_among,
    restored_in_words,
    the_gate,
)
from relrecall.tracing.restoring.restoration import Kind, Restoration, Runs, Sever
from relrecall.views.blocks import Headline, HeatMaps, Lead, Map, Note, Table

Measure = Literal["probability", "log_prob", "logit_diff"]
MEASURE_WORDS = {
    "probability": "probability",
    "log_prob": "log-probability",
    "logit_diff": "logit difference",
}
NOISE = "noise on the subject"
TOP_HEADS = 8
SHOWN_CHARACTERS = 48  # of a prompt, in a title


@dataclass(frozen=True)
class Measured:
    """A trace's runs in another measure than probability, shaped as its own."""

    clean: float
    corrupted: Tensor
    restored: Tensor
    unrestored: Tensor | None = None


register(Measured)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Trace(Result):
    """The target's probability: clean, corrupted, and with each state restored. Maps are over `rows`.

    Attributes:
        prompt: The prompt.
        subject: Its subject.
        target: The text whose probability is followed.
        target_ids: That text's tokens.
        tokens: The text of each of the prompt's tokens, and of any that the target has before the one that is read.
        subject_range: The subject's tokens, as (first, one past the last).
        kind: The states that were restored: "resid", "mlp", "attn" or "head".
        window: How many layers were restored at once.
        sever: The sublayer that was held meanwhile, if any.
        rows: The positions of the tokens that the maps' rows stand for.
        measure: What the effects are differences of: "probability", "log_prob" or "logit_diff".
        threshold: The gate on the total effect.
        p_clean: The target's probability without corruption.
        corrupted_samples: [sample]: its probability under each corruption.
        restored_samples: [sample, token, layer]: the same with that token's clean state put back at that layer.
        noise_agreement: With a swap, the cosine between this map and the one that noise gives.
        earlier_mentions: With occurrence="all", the tokens of the mentions before that of `subject_range`.
        measured: With another `measure` than probability, the `clean`, `corrupted` and `restored` runs in it.
        unrestored_samples: In a severed trace, [sample, token]: the probability with that token's sublayer held and
            nothing restored. Its indirect effects are taken against this.
        is_guess: Whether the target is only the model's own top prediction, as none was given.
    """

    prompt: str
    subject: str
    target: str
    target_ids: tuple[int, ...]
    tokens: tuple[str, ...]
    subject_range: tuple[int, int]
    kind: Kind
    window: int
    sever: Sever | None
    rows: list[int]
    measure: Measure
    threshold: float
    p_clean: float
    corrupted_samples: Float[Tensor, " sample"]
    restored_samples: Float[Tensor, "sample token layer"]
    noise_agreement: float | None = None
    earlier_mentions: tuple[int, ...] = ()
    measured: Measured | None = None
    unrestored_samples: Float[Tensor, "sample token"] | None = None
    is_guess: bool = False

    @property
    def subject_tokens(self) -> list[int]:
        """The tokens that were corrupted."""
        return [*self.earlier_mentions, *range(*self.subject_range)]

    @property
    def p_corrupted(self) -> float:
        """The target's mean probability under corruption."""
        return float(self.corrupted_samples.mean())

    @property
    def p_restored(self) -> Float[Tensor, "token layer"]:
        """[token, layer]: the target's mean probability with one state restored."""
        return self.restored_samples.mean(0)

    @property
    def total_effect(self) -> float:
        """`p_clean - p_corrupted`, or the same in another `measure`."""
        return self._runs.clean - float(self._runs.corrupted.mean())

    @property
    def total_effect_error(self) -> float:
        """Its standard error over samples; NaN with one sample."""
        return standard_error(self._runs.corrupted.tolist())

    @property
    def effect_samples(self) -> Float[Tensor, "sample token layer"]:
        """[sample, token, layer]: the indirect effect under each corruption."""
        runs = self._runs
        return (
            runs.restored
            - (runs.corrupted[:, None] if runs.unrestored is None else runs.unrestored)[..., None]
        )

    @property
    def indirect_effect(self) -> Float[Tensor, "token layer"]:
        """[token, layer]: `p_restored - p_corrupted`, or the same in another `measure`. See `unrestored_samples`."""
        return self.effect_samples.mean(0)

    @property
    def indirect_effect_error(self) -> Float[Tensor, "token layer"]:
        """[token, layer]: the standard error of each sample's own difference; NaN with one sample."""
        samples = len(self.restored_samples)
        squares = (self.effect_samples - self.indirect_effect).square().sum(0)
        return (squares / (samples * (samples - 1))).sqrt()

    @property
    def recalled(self) -> bool:
        """Whether the total effect, in probability, reaches the threshold. That is a gate, and no proof either way."""
        return bool(self.p_clean - self.p_corrupted >= self.threshold)

    @property
    def verdict(self) -> str:
        """What corruption does to the target's probability, and on which side of the gate that falls."""
        threshold, effect = self.threshold, self.p_clean - self.p_corrupted
        text = (
            f"With {_corruption(self)}, the probability {describe_change(self.p_clean, self.p_corrupted)}. That total "
            f"effect, {beside_gate(effect, threshold)}, {'reaches' if self.recalled else 'is under'} "
            f"{the_gate(threshold)}"
        )
        text += ", which so low a probability can never reach." if self.p_clean < threshold else "."
        if self.target.strip() in NON_FACTUAL:
            text += f" That paper drops {self.target.strip()!r} as no fact. Choose another with target=."
        return text

    def summary(self) -> dict[str, Any]:
        question = ("prompt", "subject", "target", "kind", "window", "measure", "tokens", "subject_range")
        gate = ("p_clean", "p_corrupted", "total_effect", "total_effect_error", "recalled", "verdict")
        maps = ("p_restored", "indirect_effect", "noise_agreement")
        return {name: getattr(self, name) for name in (*question, *gate, *maps)}

    def tables(self) -> dict[str, pd.DataFrame]:
        cells = self._cell_labels() | {
            "p_restored": self.p_restored.flatten().numpy(),
            "indirect_effect": self.indirect_effect.flatten().numpy(),
            "indirect_effect_error": self.indirect_effect_error.flatten().numpy(),
        }
        return {"trace": pd.DataFrame(cells)}

    def page(self) -> Page:
        yield from effect_blocks(self)
        yield from self._peak_notes()
        yield effect_maps([self])

    def __repr__(self) -> str:
        swap = "" if self.noise_agreement is None else f", agreement with noise {self.noise_agreement:.3f}"
        return (
            f"Trace({excerpt(self.prompt)!r} -> {self.target!r}, {what_was_restored(self)}{swap}. "
            f"{self.verdict} {describe_strongest(self)})"
        )

    @property
    def _runs(self) -> Measured:
        return self.measured or Measured(
            self.p_clean, self.corrupted_samples, self.restored_samples, self.unrestored_samples
        )

    def _cell_labels(self) -> dict[str, Any]:
        rows, layers = np.indices(self.p_restored.shape).reshape(2, -1)
        positions = np.array(self.rows)[rows]
        return {
            "position": positions,
            "token": [self.tokens[position] for position in positions],
            "in_subject": [position in self.subject_tokens for position in positions],
            "layer": layers,
        }

    def _peak_notes(self) -> Page:
        why = " The very last cell is the state from which the target is read, so it says little."
        yield Note(describe_strongest(self) + why * (_ends_in_the_answer(self) and self.total_effect > 0))


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class HeadTrace(Trace):
    """A trace of single heads at one token, `rows[0]`. Its maps are [layer, head], not [token, layer]."""

    def top_heads(self, count: int = TOP_HEADS) -> pd.DataFrame:
        """The heads with the largest indirect effect.

        Args:
            count: How many to list.
        """
        return self.to_frame().nlargest(count, "indirect_effect")

    def tables(self) -> dict[str, pd.DataFrame]:
        return {"trace": existing_heads(super().tables()["trace"], self.settings)}

    def page(self) -> Page:
        yield from super().page()
        yield Table(self.top_heads(), caption="The heads that bring most back.")

    def _cell_labels(self) -> dict[str, Any]:
        layers, heads = np.indices(self.p_restored.shape).reshape(2, -1)
        return {"layer": layers, "head": heads}

    def _peak_notes(self) -> Page:
        yield from (Note(describe_strongest(self)), HEAD_NAMES)


def make_trace(
    runner: Runner,
    question: Question,
    restoration: Restoration,
    runs: Runs,
    settings: dict[str, Any],
    measure: Measure,
    threshold: float,
) -> Trace:
    """The trace that some runs on the CPU make."""

    def shaped(clean: Tensor, corrupted: Tensor, restored: Tensor, unrestored: Tensor) -> Measured:
        restored = restored.mT if restoration.kind == "head" else restored
        held = unrestored.clone() if restoration.sever else None
        return Measured(float(clean), corrupted.clone(), restored.contiguous().clone(), held)

    probabilities, measured = shaped(*(part[0].exp() for part in runs)), None
    if measure == "logit_diff":
        measured = shaped(*(part[0] - part[1] for part in runs))
    elif measure == "log_prob":
        measured = shaped(*(part[0] for part in runs))
    return (HeadTrace if restoration.kind == "head" else Trace)(
        settings=settings | restoration.settings,
        prompt=question.text,
        subject=question.subject,
        target=runner.tokenizer.decode(question.target),
        target_ids=question.target,
        tokens=question.pieces(runner.tokenizer),
        subject_range=question.subject_range,
        earlier_mentions=tuple(
            token for token in question.subject_tokens if token < question.subject_range[0]
        ),
        kind=restoration.kind,
        window=restoration.window,
        sever=restoration.sever,
        rows=list(restoration.tokens(question)),
        measure=measure,
        threshold=threshold,
        p_clean=probabilities.clean,
        corrupted_samples=probabilities.corrupted,
        restored_samples=probabilities.restored,
        unrestored_samples=probabilities.unrestored,
        measured=measured,
        is_guess=question.is_guess,
    )


def effect_blocks(result: Trace) -> Page:
    settings = result.settings
    framing = framing_in_brackets(settings)
    guess = ", its own top prediction," if result.is_guess else ""
    clean, corrupted = (format(value, decimals(value)) for value in (result.p_clean, result.p_corrupted))
    yield Lead(
        f"{describe_model(settings)} was given {result.prompt!r}{framing}. It gives {result.target!r}{guess} a "
        f"probability of {clean}, and {corrupted} with {_corruption(result, in_full=True)}. Clean states were then put "
        f"back, {'one' if result.window == 1 else f'{result.window} layers of one token'} at a time."
    )
    error = "" if len(result.corrupted_samples) == 1 else " ± standard error"
    figures = {
        f"total effect in {MEASURE_WORDS[result.measure]}{error}": with_error(
            result.total_effect, result.total_effect_error, decimals(result.total_effect)
        )
    }
    if "rival" in settings:
        figures["rival"] = settings["rival"]
    if result.noise_agreement is not None:
        figures[f"cosine with the noise map, over {rows_compared([result])}"] = (
            f"{result.noise_agreement:.3f}"
        )
    yield Headline(figures)
    is_untested = result.recalled and _corruption(result) == NOISE
    advice = (
        " Noise also destroys an answer that every subject gets: swap= tests for that." if is_untested else ""
    )
    yield Note(result.verdict + advice, warning=not result.recalled)


def effect_bounds(measure: str) -> Bounds:
    """The values that an indirect effect can take."""
    return OF_A_GAIN if measure == "probability" else UNBOUNDED


def effect_maps(traces: Sequence[Trace], labels: Sequence[str] = (), *, at_subject: bool = False) -> HeatMaps:
    """`labels` tell several traces apart. The cell that `describe_strongest` names is outlined, or the subject's."""
    unit = f"indirect effect ({MEASURE_WORDS[traces[0].measure]})"
    maps = [_map(trace, label, at_subject) for trace, label in zip(traces, labels or [""], strict=True)]
    outlined_cell = STRONGEST_AT_SUBJECT if at_subject else _strongest_in_words(traces)
    windows = {trace.window for trace in traces}
    caption = map_caption(
        maps,
        outlined_cell,
        windows,
        of_heads=traces[0].kind == "head",
        is_severed=any(trace.sever for trace in traces),
    )
    if traces[0].kind == "head":
        return HeatMaps(
            maps,
            title="Indirect effect of restoring each head",
            x_title="layer",
            y_title="head",
            unit=unit,
            caption=caption,
        )
    # The whole answer would leave the other rows pale.
    rows = [
        panel.values[:-1] if _ends_in_the_answer(trace) else panel.values
        for trace, panel in zip(traces, maps, strict=True)
    ]
    if any(len(panel.values) < len(trace.rows) for trace, panel in zip(traces, maps, strict=True)):
        caption += " Tokens before the subject are left out, as corruption cannot reach them."
    return HeatMaps(
        maps,
        title="Indirect effect of restoring each state (* marks the subject)",
        x_title="layer",
        y_title="token",
        unit=unit,
        limit=max((float(values.abs().max()) for values in rows if len(values)), default=None),
        caption=caption,
    )


def what_was_restored(result: Trace) -> str:
    return restored_in_words(result.kind, result.window, result.sever)


def describe_strongest(result: Trace) -> str:
    if result.total_effect <= 0:
        return "Corruption takes nothing away, so there is nothing to bring back."
    if result.kind == "head":
        return describe_restored_heads(result.to_frame(), result.indirect_effect[None])
    if _is_last_row_set_aside(result):
        return _describe_peak(result, "Before the last token, most", slice(-1))
    return _describe_peak(result, "Most", slice(None)) or "No single state brings anything back."


def gate_in_brief(result: Trace) -> str:
    threshold = result.threshold
    effect = beside_gate(result.p_clean - result.p_corrupted, threshold)
    return f"total effect {effect}" + ("" if result.recalled else f", under the gate of {threshold:g}")


def rows_compared(traces: Sequence[Trace]) -> str:
    """What `similarity` reads of these traces."""
    return "the whole maps" if all(len(trace.rows) == 1 for trace in traces) else "the subject's rows alone"


def _corruption(result: Trace, *, in_full: bool = False) -> str:
    settings = result.settings
    if "swap" in settings:
        others = "another subject" if len(settings["swap"]) == 1 else "other subjects"
        return f"{', '.join(settings['swap'])} in place of {result.subject!r}" if in_full else others
    if "corrupted_prompt" in settings:
        return f"{settings['corrupted_prompt']!r} as the prompt" if in_full else "the second prompt"
    return f"noise on {result.subject!r}" if in_full else NOISE


def _describe_peak(result: Trace, opening: str, first_rows: slice) -> str:
    peak, tokens = Peak.of(result.indirect_effect[first_rows]), name_tokens(result.tokens)
    names = [tokens[row] for row in result.rows]
    return f"{opening} comes back {in_cells(peak, names, effect_at(peak))}." if peak.value > 0 else ""


def _ends_in_the_answer(result: Trace) -> bool:
    """Whether the map's last cell is the residual from which the target is read."""
    return result.kind == "resid" and result.rows[-1] == len(result.tokens) - 1


def _strongest_in_words(traces: Sequence[Trace]) -> str:
    is_set_aside = list(map(_is_last_row_set_aside, traces))
    if all(is_set_aside):
        return f"{STRONGEST} before the last token"
    if any(is_set_aside):
        return f"{STRONGEST}, which for resid is sought before the last token,"
    return "The strongest head" if traces[0].kind == "head" else STRONGEST


def _is_last_row_set_aside(result: Trace) -> bool:
    """Such a row ends in the whole effect, whatever the model does, so the strongest cell is sought before it."""
    has_earlier_rows = result.subject_tokens[0] < result.rows[-1]
    return _ends_in_the_answer(result) and has_earlier_rows and bool((result.indirect_effect[:-1] > 0).any())


def _map(result: Trace, label: str, at_subject: bool) -> Map:
    prompt = excerpt(result.prompt, SHOWN_CHARACTERS)
    title = f"{prompt} \N{RIGHTWARDS ARROW} {result.target.strip()}; {what_was_restored(result)}"
    if result.kind == "head":
        title += f" at {result.tokens[result.rows[0]]!r}"
    if framing := describe_framing(result.settings):
        title += f", {framing}"
    if not result.recalled:
        title += f"; {gate_in_brief(result)}"
    title = f"{label} {title}".strip()
    if result.kind == "head":
        return outlined(Map(result.indirect_effect.T, title))
    first = next((row for row, token in enumerate(result.rows) if token >= result.subject_tokens[0]), 0)
    labels, shown = [], [result.tokens[token].strip() for token in result.rows[first:]]
    for token in result.rows[first:]:
        text = result.tokens[token] or "\N{HORIZONTAL ELLIPSIS}"  # it holds the rest of a letter
        if text.strip() and shown.count(text.strip()) > 1:
            text += f" (token {token})"
        labels.append(f"{text} *" if token in result.subject_tokens else text)
    panel = Map(result.indirect_effect[first:], title, labels)
    if result.total_effect <= 0:
        return panel
    if at_subject:
        return outlined_among(panel, [result.rows.index(result.subject_tokens[-1]) - first])
    return outlined_among(panel, range(len(labels) - _is_last_row_set_aside(result)))
