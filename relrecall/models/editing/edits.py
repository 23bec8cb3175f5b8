"""Changes to a model's forward pass, as data."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from numbers import Integral, Real
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from relrecall.datasets.examples import Example
from relrecall.datasets.facts import Fact
from relrecall.errors import RelrecallError, require_count, require_text


@dataclass(frozen=True)
class Span:
    """Names a part of each prompt, for an edit's `token`. The edit acts on that part's last token.

    Attributes:
        name: "prefix" (a BOS and a chat template's own tokens), "context" (a fact's passage), "subject", "relation"
            (all others before the last) or "last" (the position whose prediction is read). Or "rival", for its
            mentions in the context, or one of a fact's own `spans`. A prompt that lacks the part is left alone.
    """

    name: str

    def __post_init__(self) -> None:
        require_text(name=self.name)


Token = int | str | Span | None


@dataclass(frozen=True)
class Whole:
    """Every token of a text or a span, where a `Token` is only its last."""

    token: int | str | Span

    def __repr__(self) -> str:
        return repr(self.token)


Named = int | str | Span | Whole


class _Declared:
    """An edit that is plain data, so that it can be compared, saved and sent to a worker."""

    def to_settings(self) -> dict[str, Any]:
        """The edit as a result's settings record it."""
        raise NotImplementedError

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Declared) and self.to_settings() == other.to_settings()

    def __hash__(self) -> int:
        return hash(repr(self.to_settings()))


@dataclass(frozen=True, eq=False)
class Ablate(_Declared):
    """Replace the output of heads or MLPs with zero or with its mean.

    Attributes:
        heads: (layer, head) pairs, counted from 0, or a table such as `top_heads()`. Each one's `z` is replaced, so
            the attention's bias stays.
        mlps: Layers whose MLP's whole output is replaced.
        mean_over: A list of texts, `Examples` or `Facts`. The mean is over all their tokens, with any
            earlier edits in force. By default the outputs become zero.
        means: What `with_edits` computed from `mean_over`: a [d_head] vector for each head, and then a
            [d_model] one for each MLP.
        token: Where to replace them, as for `Steer`. By default at every token.
    """

    heads: Sequence[tuple[int, int]] = ()
    mlps: Sequence[int] = ()
    _: KW_ONLY
    mean_over: Iterable[str | Example | Fact] | None = field(default=None, repr=False)
    means: Sequence[Tensor] | None = field(default=None, repr=False)
    token: Token = None

    def __post_init__(self) -> None:
        _require_token(self.token)
        object.__setattr__(self, "heads", head_pairs(self.heads))
        layers = [self.mlps] if isinstance(self.mlps, Integral) else _as_list(self.mlps)
        for layer in layers:
            require_count(0, mlps=layer)
        object.__setattr__(self, "mlps", tuple(dict.fromkeys(map(int, layers))))
        if not self.heads and not self.mlps:
            raise RelrecallError(
                "Ablate names nothing. Give heads=[(layer, head), ...] or mlps=[layer, ...]."
            )
        if self.means is not None:
            object.__setattr__(self, "means", tuple(_vector("means", mean) for mean in self.means))

    def __repr__(self) -> str:
        parts = [
            f"{name}={list(given)}" for name, given in (("heads", self.heads), ("mlps", self.mlps)) if given
        ]
        if self.token is not None:
            parts.append(f"token={self.token!r}")
        return f"Ablate({', '.join(parts)}, to {'zero' if _is_zeroing(self) else 'the mean'})"

    def to_settings(self) -> dict[str, Any]:
        """The edit as a result's settings record it."""
        return {
            "edit": "Ablate",
            "heads": [list(head) for head in self.heads],
            "mlps": list(self.mlps),
            "means": None if self.means is None else [mean.tolist() for mean in self.means],
        } | _token_settings(self.token)


@dataclass(frozen=True, eq=False)
class Steer(_Declared):
    """Add a vector to the residual stream, at every token or at some.

    Attributes:
        layer: The block, counted from 0, to whose output it is added.
        vector: [d_model]. It is copied.
        scale: A factor on the vector.
        token: A position, from 0 and counting any BOS; a `Span`; or a text, for the last token of each place where it
            stands in a prompt as whole words.
        token_ids: Ignored. Older results record it.
    """

    layer: int
    vector: Any = field(repr=False)
    scale: float = 1.0
    _: KW_ONLY
    token: Token = None
    token_ids: Sequence[Sequence[int]] = field(default=(), repr=False)

    def __post_init__(self) -> None:
        require_count(0, layer=self.layer)
        _require_token(self.token)
        _require_finite("scale", self.scale)
        object.__setattr__(self, "vector", _vector("vector", self.vector))

    def to_settings(self) -> dict[str, Any]:
        """The edit as a result's settings record it."""
        settings = {"edit": "Steer", "layer": int(self.layer), "scale": float(self.scale)}
        return settings | _token_settings(self.token) | {"vector": self.vector.tolist()}


@dataclass(frozen=True, eq=False)
class ScaleHeads(_Declared):
    """Multiply the output of some heads.

    Attributes:
        heads: (layer, head) pairs, or a table such as `top_heads()`. Each one's `z` is multiplied.
        factor: The multiplier.
        token: Where, as for `Steer`. By default at every token.
    """

    heads: Sequence[tuple[int, int]]
    factor: float
    _: KW_ONLY
    token: Token = None

    def __post_init__(self) -> None:
        _prepare_scaling(self)

    def to_settings(self) -> dict[str, Any]:
        """The edit as a result's settings record it."""
        return _scaling_settings(self)


@dataclass(frozen=True, eq=False)
class ScaleAttention(_Declared):
    """Multiply the attention that some heads pay from one token to others.

    Attributes:
        heads: (layer, head) pairs, or a table such as `top_heads()`.
        to: The tokens that are attended to: a position, or every token of a `Span` or of a text.
        factor: The multiplier.
        token: The token that attends, as for `Steer`. With None, every token does.
        before_softmax: Whether the scores are multiplied, as in Ortu et al.'s code; a factor over 1 then lowers a
            score that is negative. Otherwise the attention weights are, and they no longer sum to 1.
    """

    heads: Sequence[tuple[int, int]]
    to: int | str | Span
    factor: float
    _: KW_ONLY
    token: Token = Span("last")
    before_softmax: bool = False

    def __post_init__(self) -> None:
        _prepare_scaling(self)
        if self.to is None:
            raise RelrecallError(
                "to names the tokens that are attended to. Give a Span, a text or a position."
            )
        _require_token(self.to)

    def to_settings(self) -> dict[str, Any]:
        """The edit as a result's settings record it."""
        return _scaling_settings(self) | {
            "to": _saved_token(self.to),
            "before_softmax": bool(self.before_softmax),
        }


@dataclass(frozen=True)
class Hook:
    """Run a function of your own at a TransformerLens hook point.

    The function sees whole prompts, without padding or packing, and may see several copies of one in a
    batch. Where a target of several tokens is scored, all but its last follow the prompt. Nothing that is
    computed under it is cached, and it is neither saved with a result nor sent to a cluster.

    Attributes:
        name: The hook point, such as "blocks.5.attn.hook_pattern".
        fn: Called as `fn(state)` or, as in TransformerLens, `fn(state, hook)`. It returns the new state, or
            changes `state` in place, or only looks.
    """

    name: str
    fn: Callable[..., Tensor | None]

    def __post_init__(self) -> None:
        require_text(name=self.name)
        if not callable(self.fn):
            raise RelrecallError(f"A Hook's fn must be a function of the state, not {self.fn!r:.60}.")

    def to_settings(self) -> dict[str, Any]:
        """The edit as a result's settings record it: by name alone."""
        return {
            "edit": "Hook",
            "name": self.name,
            "fn": getattr(self.fn, "__qualname__", type(self.fn).__name__),
        }


Edit = Ablate | Steer | ScaleHeads | ScaleAttention | Hook
_SAVED_EDITS = {kind.__name__: kind for kind in (Ablate, Steer, ScaleHeads, ScaleAttention)}


def head_pairs(heads: Any) -> tuple[tuple[int, int], ...]:
    """Distinct (layer, head) pairs, from a list, an array, one pair alone, or a table such as `top_heads()`."""
    is_named = {"layer", "head"} <= set(getattr(heads, "columns", ()))
    pairs = _as_list(heads[["layer", "head"]] if is_named else heads)
    if len(pairs) == 2 and all(isinstance(number, Integral) for number in pairs):
        pairs = [pairs]
    for pair in pairs:
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise RelrecallError(f"heads must be (layer, head) pairs, such as [(9, 8)], not {heads!r:.60}.")
        require_count(0, layer=pair[0], head=pair[1])
    return tuple(dict.fromkeys((int(layer), int(head)) for layer, head in pairs))


def edits_from_settings(settings: Mapping[str, Any]) -> tuple[Edit, ...]:
    edits: list[Edit] = []
    for saved in settings.get("edits", ()):
        arguments = {name: value for name, value in saved.items() if name != "edit"}
        if saved["edit"] == "Hook":
            raise RelrecallError(
                f"This result was made with a Hook on {saved['name']}, and functions are not saved. Give the edited "
                "model yourself: rr.load(path, model=model.with_edits(rr.Hook(...)))."
            )
        arguments |= {
            name: Span(value["span"]) for name, value in saved.items() if isinstance(value, Mapping)
        }
        edits.append(_SAVED_EDITS[saved["edit"]](**arguments))
    return tuple(edits)


def head_factors(edits: Sequence[Edit], n_layers: int, n_heads: int) -> Float[Tensor, "layer head"]:
    """What the edits multiply each head's output by at every token: 0 for one that is zeroed, and by default 1."""
    factors = torch.ones(n_layers, n_heads)
    for edit in edits:
        if isinstance(edit, Ablate | ScaleHeads) and edit.token is None:
            for head in edit.heads:
                factors[head] = (
                    factors[head] * edit.factor if isinstance(edit, ScaleHeads) else not _is_zeroing(edit)
                )
    return factors


def tokens_of(edit: Edit) -> list[Named]:
    """All that the edit names in a prompt."""
    keys = [Whole(edit.to)] if isinstance(edit, ScaleAttention) else []
    return [*keys] if isinstance(edit, Hook) or edit.token is None else [edit.token, *keys]


def token_in(named: Named) -> int | str | Span:
    """What is named, whether all of it is meant or its last token."""
    return named.token if isinstance(named, Whole) else named


def scaled_site(edit: ScaleHeads | ScaleAttention) -> str:
    """The site of the state that the edit multiplies."""
    if isinstance(edit, ScaleHeads):
        return "z"
    return "scores" if edit.before_softmax else "pattern"


def _prepare_scaling(edit: ScaleHeads | ScaleAttention) -> None:
    object.__setattr__(edit, "heads", head_pairs(edit.heads))
    if not edit.heads:
        raise RelrecallError(f"{type(edit).__name__} names no head. Give heads=[(layer, head), ...].")
    _require_finite("factor", edit.factor)
    _require_token(edit.token)


def _scaling_settings(edit: ScaleHeads | ScaleAttention) -> dict[str, Any]:
    heads = [list(head) for head in edit.heads]
    return {
        "edit": type(edit).__name__,
        "heads": heads,
        "factor": float(edit.factor),
        "token": _saved_token(edit.token),
    }


def _require_finite(name: str, value: object) -> None:
    if not isinstance(value, Real) or not math.isfinite(value):
        raise RelrecallError(f"{name} must be a finite number, not {value!r}.")


def _require_token(token: Token) -> None:
    is_text = isinstance(token, str) and token.strip()
    if token is not None and not is_text and not isinstance(token, Span):
        require_count(0, token=token)


def _token_settings(token: Token) -> dict[str, Any]:
    return {} if token is None else {"token": _saved_token(token)}


def _saved_token(token: Token) -> Any:
    if isinstance(token, Span):
        return {"span": token.name}
    return token if token is None or isinstance(token, str) else int(token)


def _is_zeroing(edit: Any) -> bool:
    return edit.means is None and edit.mean_over is None


def _as_list(values: Any) -> list[Any]:
    values = values.to_numpy() if hasattr(values, "to_numpy") else values
    if hasattr(values, "tolist"):
        return list(values.tolist())
    return list(values) if hasattr(values, "__iter__") else [values]


def _vector(name: str, values: Any) -> Tensor:
    try:
        vector = torch.as_tensor(values).detach().to("cpu", torch.float32, copy=True)
    except (TypeError, ValueError, RuntimeError) as error:
        raise RelrecallError(
            f"{name} must be a tensor, an array or a list of numbers, not {values!r:.60}."
        ) from error
    if vector.squeeze().ndim > 1 or not vector.isfinite().all():
        raise RelrecallError(
            f"{name} must be one row of finite numbers. It has the shape {tuple(vector.shape)}."
        )
    return vector.flatten()
