"""Changes to a model's forward pass, as data."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from numbers import Integral, Real
from typing import Any

import torch
from jaxtyping import Bool
from torch import Tensor

from relrecall.errors import RelrecallError, require_choice, require_count, require_text

SPANS = ("prefix", "subject", "relation", "last")  # together they cover a prompt, without overlap


@dataclass(frozen=True)
class Span:
    """Names a part of each prompt, for an edit's `token`. The edit acts on that part's last token.

    Attributes:
        name: "prefix" (a BOS and a chat template's own tokens), "subject", "relation" (all others before the last)
            or "last" (the position whose prediction is read). A prompt that lacks the part is left alone.
    """

    name: str

    def __post_init__(self) -> None:
        require_choice("Span", self.name, SPANS)


Token = int | str | Span | None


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
        heads: (layer, head) pairs, counted from 0. Each one's `z` is replaced, so the attention's bias stays.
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
    mean_over: Any = field(default=None, repr=False)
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
        if not isinstance(self.scale, Real) or not math.isfinite(self.scale):
            raise RelrecallError(f"scale must be a finite number, not {self.scale!r}.")
        object.__setattr__(self, "vector", _vector("vector", self.vector))

    def to_settings(self) -> dict[str, Any]:
        """The edit as a result's settings record it."""
        settings = {"edit": "Steer", "layer": int(self.layer), "scale": float(self.scale)}
        return settings | _token_settings(self.token) | {"vector": self.vector.tolist()}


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


Edit = Ablate | Steer | Hook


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
        if isinstance(saved.get("token"), Mapping):
            arguments["token"] = Span(saved["token"]["span"])
        edits.append(Ablate(**arguments) if saved["edit"] == "Ablate" else Steer(**arguments))
    return tuple(edits)


def live_heads(edits: Sequence[Edit], n_layers: int, n_heads: int) -> Bool[Tensor, "layer head"]:
    """False for the heads that end up zeroed at every token."""
    live = torch.ones(n_layers, n_heads, dtype=torch.bool)
    for edit in edits:
        for head in edit.heads if isinstance(edit, Ablate) else ():
            live[head] = not (_is_zeroing(edit) and token_of(edit) is None)
    return live


def token_of(edit: Edit) -> Token:
    """What the edit names to act on; None if it acts everywhere."""
    return None if isinstance(edit, Hook) else edit.token


def _require_token(token: Token) -> None:
    is_text = isinstance(token, str) and token.strip()
    if token is not None and not is_text and not isinstance(token, Span):
        require_count(0, token=token)


def _token_settings(token: Token) -> dict[str, Any]:
    if isinstance(token, Span):
        return {"token": {"span": token.name}}
    return {} if token is None else {"token": token if isinstance(token, str) else int(token)}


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
