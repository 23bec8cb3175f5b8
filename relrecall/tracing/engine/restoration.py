"""Which states a trace puts back, and what it measures."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Literal, NamedTuple

from jaxtyping import Float
from torch import Tensor

from relrecall.errors import RelrecallError, require_choice, require_count
from relrecall.questions.query import Query

Kind = Literal["resid", "mlp", "attn", "head"]
Sever = Literal["mlp", "attn"]
Token = int | Literal["subject"]
KINDS: tuple[Kind, ...] = ("resid", "mlp", "attn")  # of whole states
ROME_WINDOW, ROME_LAYERS = 10, 48


@dataclass(frozen=True)
class Restoration:
    kind: Kind
    window: int
    subject_only: bool
    sever: Sever | None = None
    token: Token | None = None  # the only one to restore

    @classmethod
    def of(
        cls,
        n_layers: int,
        kind: Kind,
        window: int | None,
        *,
        subject_only: bool,
        sever: Sever | None = None,
        token: Token | None = None,
    ) -> "Restoration":
        """The default window is ROME's, in proportion. A residual or a head is restored one layer at a time."""
        require_choice("kind", kind, (*KINDS, "head"))
        if window is None:
            window = default_window(n_layers)
        require_count(window=window)
        if sever is not None:
            require_choice("sever", sever, ("mlp", "attn"))
            if kind != "resid":
                raise RelrecallError(
                    "sever holds a sublayer while a block's output is restored. Use kind='resid'."
                )
        if token not in (None, "subject") and (isinstance(token, bool) or not isinstance(token, Integral)):
            raise RelrecallError(f"token must be a position, such as -1, or 'subject', not {token!r:.60}.")
        if kind == "head" and token is None:
            token = "subject" if subject_only else -1
        return cls(kind, window if kind in ("mlp", "attn") else 1, subject_only, sever, token)

    @property
    def site(self) -> str:
        return "z" if self.kind == "head" else self.kind

    @property
    def settings(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}

    def layers(self, centre: int, n_layers: int) -> range:
        return window_around(centre, self.window, n_layers)

    def tokens(self, query: Query) -> Sequence[int]:
        """Those whose states are restored."""
        if self.token is None:
            return query.subject_tokens if self.subject_only else range(len(query.ids))
        if self.token == "subject":
            return query.subject_tokens[-1:]
        if not -len(query.ids) <= self.token < len(query.ids):
            raise RelrecallError(
                f"There is no token {self.token}: {query.text[-60:]!r} has {len(query.ids)}."
            )
        return [self.token % len(query.ids)]


class Runs(NamedTuple):
    """One number for each run of a trace. A row is a token, or in a head trace, a head."""

    clean: Float[Tensor, ""]
    corrupted: Float[Tensor, " sample"]
    restored: Float[Tensor, "sample row layer"]


def default_window(n_layers: int) -> int:
    return min(ROME_WINDOW, math.ceil(ROME_WINDOW * n_layers / ROME_LAYERS))


def window_around(centre: int, window: int, n_layers: int) -> range:
    return range(max(0, centre - window // 2), min(n_layers, centre + math.ceil(window / 2)))
