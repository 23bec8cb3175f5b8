"""Which states a trace puts back, and what it measures."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Literal, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from relrecall.errors import RelrecallError, require_choice, require_count
from relrecall.excerpts import excerpt
from relrecall.network.editing.positions import Span
from relrecall.network.runner import Runner
from relrecall.network.running.passes import Ids, Path, Spans
from relrecall.questions.corruption import Noise, noised
from relrecall.questions.engine.prefixes import Opening, long_opening_of
from relrecall.questions.question import Question

Kind = Literal["resid", "mlp", "attn", "head"]
Sever = Literal["mlp", "attn"]
Position = int | Span | Literal["subject"]
SUBJECT = Span("subject")
KINDS: tuple[Kind, ...] = ("resid", "mlp", "attn")  # of whole states
SUBLAYERS = ("mlp", "attn")
ROME_WINDOW, ROME_LAYERS = 10, 48


@dataclass(frozen=True)
class Restoration:
    kind: Kind
    window: int
    subject_only: bool
    sever: Sever | None = None
    token: int | Span | None = None  # the only one to restore

    @classmethod
    def of(
        cls,
        n_layers: int,
        kind: Kind,
        window: int | None = None,
        *,
        subject_only: bool = False,
        sever: Sever | None = None,
        token: Position | None = None,
    ) -> "Restoration":
        """The default window is ROME's, in proportion."""
        return cls.each_of(n_layers, [kind], window, subject_only=subject_only, sever=sever, token=token)[0]

    @classmethod
    def each_of(
        cls,
        n_layers: int,
        kinds: Sequence[Kind],
        window: int | None,
        *,
        subject_only: bool,
        sever: Sever | None,
        token: Position | None,
    ) -> list["Restoration"]:
        """One for each kind. The window is for those that have one."""
        for kind in kinds:
            require_choice("kind", kind, (*KINDS, "head"))
        width = default_window(n_layers) if window is None else window
        require_count(window=width)
        if window not in (None, 1) and kinds and not set(kinds) & set(SUBLAYERS):
            raise RelrecallError(
                f"A {kinds[0]} trace restores one layer at a time. Leave window out, or use mlp or attn."
            )
        if sever is not None:
            require_choice("sever", sever, SUBLAYERS)
            if set(kinds) - {"resid"}:
                raise RelrecallError(
                    "sever holds a sublayer while a block's output is restored. Use kind='resid'."
                )
        only = _checked(token)
        of_heads = only if only is not None else SUBJECT if subject_only else -1
        return [
            cls(
                kind,
                width if kind in SUBLAYERS else 1,
                subject_only,
                sever,
                of_heads if kind == "head" else only,
            )
            for kind in kinds
        ]

    @property
    def site(self) -> str:
        return "z" if self.kind == "head" else self.kind

    @property
    def settings(self) -> dict[str, Any]:
        named = vars(self) | ({"token": self.token.name} if isinstance(self.token, Span) else {})
        return {name: value for name, value in named.items() if value is not None}

    def layers(self, centre: int, n_layers: int) -> range:
        return window_around(centre, self.window, n_layers)

    def tokens(self, question: Question) -> Sequence[int]:
        """The positions whose states are restored."""
        length = question.last + 1
        if self.token is None:
            return question.subject_tokens if self.subject_only else range(length)
        if isinstance(self.token, Span):
            spans = question.path().spans
            if not spans.get(self.token.name):
                present = ", ".join(name for name, tokens in spans.items() if tokens)
                raise RelrecallError(
                    f"{excerpt(question.text)!r} has no span {self.token.name!r}. Choose one of {present}."
                )
            return spans[self.token.name][-1:]
        if not -length <= self.token < length:
            raise RelrecallError(f"There is no token {self.token}: {excerpt(question.text)!r} has {length}.")
        return [self.token % length]

    def rows(self, question: Question, n_heads: int) -> list[tuple[int, int | None]]:
        """The position, and in a head trace the head, that each row of the map restores."""
        heads: Sequence[int | None] = range(n_heads) if self.kind == "head" else [None]
        return [(token, head) for token in self.tokens(question) for head in heads]

    def changed_tokens(self, question: Question, n_heads: int) -> int:
        """How many tokens the cells of one layer change, in one sample."""
        length = len(question.ids + question.target[:-1] + question.rival[:-1])
        rows = self.rows(question, n_heads)
        return max(1, sum(length - token for token, _ in rows if token >= question.subject_tokens[0]))


class Case(NamedTuple):
    """A question to trace.

    Attributes:
        question: It, and its rival if it has one.
        others: The prompts that stand in its place, one in each sample. With none, it gets noise.
        spans: What edits name, if that is not the question's own spans.
        noise_of: The subject whose draws of noise it gets, if that is not its own.
    """

    question: Question
    others: tuple[Ids, ...] = ()
    spans: Spans | None = None
    noise_of: str | None = None

    @property
    def cache_key(self) -> object:
        return self.question.cache_key, self.others, self.spans, self.noise_of or self.question.subject

    def n_samples(self, noise: Noise) -> int:
        return len(self.others) or noise.samples

    def paths(self, draw: int | None) -> list[Path]:
        """The target's path and any rival's, under one draw of the corruption; for None, clean."""
        answers = [self.question, *([self.question.for_rival()] if self.question.rival else [])]
        if draw is not None and not self.others:
            return [noised(answer, draw, self.noise_of) for answer in answers]
        prompt = self.question.ids if draw is None else self.others[draw]
        return [
            path._replace(prompt=prompt, spans=self.spans or path.spans)
            for path in map(Question.path, answers)
        ]

    def opening(self, runner: Runner) -> Opening:
        """What its clean and corrupted runs share before the subject, if that is long."""
        paths = (path for draw in (None, *range(len(self.others))) for path in self.paths(draw))
        return long_opening_of(runner, paths, self.question.subject_tokens[0])

    def restored_draw(self, sample: int, noise: Noise, restoration: Restoration) -> int:
        """The draw under which states are restored. As in ROME's code, a severed trace takes the next of the noise."""
        return sample + noise.samples if restoration.sever and not self.others else sample


class Runs(NamedTuple):
    """The log-probabilities of a trace's answers: its target, and any rival.

    Attributes:
        clean: Without corruption.
        corrupted: With it.
        restored: With one state put back. A row is a token, or in a head trace, a head.
        unrestored: In the run that each row's cells start from. Only holding a sublayer makes that differ by row.
    """

    clean: Float[Tensor, " answer"]
    corrupted: Float[Tensor, "answer sample"]
    restored: Float[Tensor, "answer sample row layer"]
    unrestored: Float[Tensor, "answer sample row"]

    @classmethod
    def joined(cls, parts: Sequence["Runs"]) -> "Runs":
        """One case's runs for several restorations, with their rows in turn."""
        _, _, restored, unrestored = zip(*parts, strict=True)
        return cls(parts[0].clean, parts[0].corrupted, torch.cat(restored, 2), torch.cat(unrestored, 2))

    def split(self, n_rows: list[int]) -> list["Runs"]:
        """The parts that were `joined`."""
        parts = zip(self.restored.split(n_rows, 2), self.unrestored.split(n_rows, 2), strict=True)
        return [Runs(self.clean, self.corrupted, *part) for part in parts]


def _checked(token: Any) -> int | Span | None:
    if isinstance(token, Integral) and not isinstance(token, bool):
        return int(token)
    if isinstance(token, str) and token == "subject":
        return SUBJECT
    if isinstance(token, Span) and token.whole:
        raise RelrecallError(
            "A trace restores one token at a time. Leave whole out for the span's last token, or leave token out "
            "for a row at each."
        )
    if token is None or isinstance(token, Span):
        return token
    raise RelrecallError(
        f"token must be a position, such as -1, or a span, such as Span('subject'), not {token!r:.60}."
    )


def default_window(n_layers: int) -> int:
    return min(ROME_WINDOW, math.ceil(ROME_WINDOW * n_layers / ROME_LAYERS))


def window_around(centre: int, window: int, n_layers: int) -> range:
    return range(max(0, centre - window // 2), min(n_layers, centre + math.ceil(window / 2)))
