"""Changes to a model's forward pass, as data."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from numbers import Integral
from typing import Any, ClassVar

import torch
from jaxtyping import Float
from torch import Tensor

from relrecall.errors import RelrecallError, require_choice, require_count, require_text
from relrecall.network.editing.arguments import (
    Digest,
    as_factor,
    as_tensor,
    as_values,
    frozen,
    head_pairs,
    layer_list,
    layer_pairs,
    listed,
)
from relrecall.network.editing.positions import (
    LAST,
    SINK,
    Named,
    Span,
    Token,
    Whole,
    as_token,
    loaded_token,
    saved_token,
)
from relrecall.network.running.places import LENS_SPELLINGS, SITES


class _Declared:
    """An edit that is plain data, so that it can be compared, saved and sent to a worker."""

    def to_settings(self) -> dict[str, Any]:
        """The edit as a result's settings record it."""
        return {name: listed(value) for name, value in self.record().items()}

    def record(self) -> dict[str, Any]:
        """For the package's own use: `to_settings`, with its tensors left as they are."""
        return {"edit": type(self).__name__} | self._fields()

    def _fields(self) -> dict[str, Any]:
        raise NotImplementedError

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Declared) and self.to_settings() == other.to_settings()

    def __hash__(self) -> int:
        return hash(repr(self.to_settings()))

    def _set(self, **fields: Any) -> None:
        vars(self).update(fields)


@dataclass(frozen=True, eq=False)
class Replace(_Declared):
    """Put a value in place of a state, such as one that `Questions.read` gave.

    Attributes:
        site: Any site of `Model.activations`, such as "resid", "mlp", "z" or "activation".
        layer: Its layer, counted from 0. With a list of layers, or None for all, `value` and `share` have an axis of
            layers.
        value: The state, in the shape that `read` gives for one question; or one for each question, stacked or in
            a list. Where `token` names several, each question's may have an axis of tokens too.
        token: Where, as for `Steer`. By default at the last token.
        head: Replace only this head, at a site that has heads. `value` is then that head's alone.
        share: How far to go from the state to the value, where 1 is all the way. It is a number, or has one for each
            head of a site that has heads, and otherwise for each of the state's numbers; for all questions, or each.
    """

    site: str
    layer: int | Sequence[int] | None
    value: Any = field(repr=False)
    _: KW_ONLY
    token: Token = LAST
    head: int | None = None
    share: Any = field(default=1.0, repr=False)

    def __post_init__(self) -> None:
        require_choice("site", self.site, [*SITES, *LENS_SPELLINGS])
        if self.layer is not None:
            layers = layer_list("layer", self.layer)
            if not layers or len(set(layers)) < len(layers):
                raise RelrecallError(
                    f"layer must name one or more layers, each once, not {self.layer!r:.60}."
                )
            is_one = isinstance(self.layer, Integral) or getattr(self.layer, "ndim", None) == 0
            self._set(layer=layers[0] if is_one else layers)
        if self.head is not None:
            require_count(0, head=self.head)
            self._set(head=int(self.head))
        self._set(
            site=LENS_SPELLINGS.get(self.site, self.site),
            value=as_values("value", self.value),
            token=as_token(self.token),
            share=as_factor("share", self.share),
        )

    def __repr__(self) -> str:
        head = "" if self.head is None else f", head={self.head}"
        share = "in part" if isinstance(self.share, Tensor) else f"share={self.share:g}"
        share = "" if share == "share=1" else f", {share}"
        return f"Replace({self.site!r}, layer={self.layer}{head}, token={self.token!r}{share})"

    def _fields(self) -> dict[str, Any]:
        return {
            "site": self.site,
            "layer": self.layer,
            "token": saved_token(self.token),
            "head": self.head,
            "share": self.share,
            "value": self.value,
        }


@dataclass(frozen=True, eq=False)
class Ablate(_Declared):
    """Replace the output of heads, MLPs or neurons with zero or with its mean.

    Attributes:
        heads: (layer, head) pairs, counted from 0, or a table such as `top_heads()`. Each one's `z` is replaced, so
            the attention's bias stays.
        mlps: Layers whose MLP's whole output is replaced.
        neurons: (layer, neuron) pairs, or a table with those columns. A neuron is one input of an MLP's output matrix.
        mean_over: A list of texts, `Examples`, `Facts` or `Questions`. The mean is over all their tokens but the
            first, which is the attention sink, with any earlier edits in force. By default the outputs become zero.
        means: What was computed from `mean_over`: a [d_head] vector for each head, then a [d_model] one for each
            MLP, and then a [1] one for each neuron.
        token: Where to replace them, as for `Steer`. By default at every token, but a mean spares the first.
    """

    heads: Sequence[tuple[int, int]] = ()
    mlps: Sequence[int] = ()
    _: KW_ONLY
    neurons: Sequence[tuple[int, int]] = ()
    mean_over: Iterable[Any] | None = field(default=None, repr=False)
    means: Sequence[Tensor] | None = field(default=None, repr=False)
    token: Token = None

    def __post_init__(self) -> None:
        self._set(
            heads=head_pairs(self.heads),
            mlps=tuple(dict.fromkeys(layer_list("mlps", self.mlps))),
            neurons=layer_pairs("neuron", self.neurons),
            token=as_token(self.token),
        )
        if not (self.heads or self.mlps or self.neurons):
            raise RelrecallError(
                "Ablate names nothing. Give heads=[(layer, head), ...], mlps=[layer, ...] or "
                "neurons=[(layer, neuron), ...]."
            )
        if self.means is not None:
            self._set(means=tuple(frozen(as_tensor("means", mean)).flatten() for mean in self.means))

    def __repr__(self) -> str:
        parts = [
            f"{name}={list(given)}" if len(given) <= 20 else f"{len(given):,} {name}"
            for name in ("heads", "mlps", "neurons")
            if (given := getattr(self, name))
        ]
        if self.token is not None:
            parts.append(f"token={self.token!r}")
        return f"Ablate({', '.join(parts)}, to {'zero' if _is_zeroing(self) else 'the mean'})"

    def _fields(self) -> dict[str, Any]:
        neurons = {"neurons": self.neurons} if self.neurons else {}
        # Until a model has computed the means, this tells the edit from one that zeroes.
        pending = {"mean_over": id(self.mean_over)} if self.means is None and not _is_zeroing(self) else {}
        return dict(
            heads=self.heads, mlps=self.mlps, **neurons, means=self.means, **pending, **_at(self.token)
        )


@dataclass(frozen=True, eq=False)
class Steer(_Declared):
    """Add a vector to the residual stream, at every token or at some.

    Attributes:
        layer: The block, counted from 0, to whose output it is added.
        vector: [d_model], or one for each question. It is copied, unless it requires a gradient.
        scale: A factor on the vector, or one for each question.
        token: A `Span`; a position, from 0 and counting any BOS, or from -1 for the last token; a list of positions;
            or a text, for the last token of each place where it stands as whole words. None is every token.
    """

    layer: int
    vector: Any = field(repr=False)
    scale: Any = 1.0
    _: KW_ONLY
    token: Token = None

    def __post_init__(self) -> None:
        require_count(0, layer=self.layer)
        vector = as_values("vector", self.vector)
        if isinstance(vector, Tensor) and not vector.requires_grad:
            vector = frozen(vector).flatten() if vector.squeeze().ndim <= 1 else frozen(vector)
        self._set(
            layer=int(self.layer),
            vector=vector,
            scale=as_factor("scale", self.scale),
            token=as_token(self.token),
        )

    def _fields(self) -> dict[str, Any]:
        return dict(layer=self.layer, scale=self.scale, **_at(self.token), vector=self.vector)


@dataclass(frozen=True, eq=False)
class ScaleHeads(_Declared):
    """Multiply the output of some heads.

    Attributes:
        heads: (layer, head) pairs, or a table such as `top_heads()`. Each one's `z` is multiplied.
        factor: The multiplier, or one for each question.
        token: Where, as for `Steer`. By default at every token.
    """

    heads: Sequence[tuple[int, int]]
    factor: Any
    _: KW_ONLY
    token: Token = None

    def __post_init__(self) -> None:
        self._set(**_scaling(self))

    def _fields(self) -> dict[str, Any]:
        return {"heads": self.heads, "factor": self.factor, "token": saved_token(self.token)}


@dataclass(frozen=True, eq=False)
class ScaleAttention(_Declared):
    """Multiply the attention that some heads pay from one token to others.

    Attributes:
        heads: (layer, head) pairs, or a table such as `top_heads()`.
        to: The tokens that are attended to: some positions, or every token of a `Span` or of a text.
        factor: The multiplier, or one for each question.
        token: The token that attends, as for `Steer`. With None, every token does.
        before_softmax: Whether the scores are multiplied, as in Ortu et al.'s code; a factor over 1 then lowers a
            score that is negative. Otherwise the attention weights are, and they no longer sum to 1.
    """

    heads: Sequence[tuple[int, int]]
    to: int | str | Span | Sequence[int]
    factor: Any
    _: KW_ONLY
    token: Token = LAST
    before_softmax: bool = False

    def __post_init__(self) -> None:
        self._set(**_scaling(self), to=_keys(self.to))

    def _fields(self) -> dict[str, Any]:
        return {
            "heads": self.heads,
            "factor": self.factor,
            "token": saved_token(self.token),
            "to": saved_token(self.to),
            "before_softmax": bool(self.before_softmax),
        }


@dataclass(frozen=True, eq=False)
class BlockAttention(_Declared):
    """Hide some tokens from another, in all heads of some layers. Its attention goes to the rest instead.

    Attributes:
        to: The tokens to hide: some positions, or every token of a `Span` or of a text.
        layers: One layer or several. By default all.
        token: The token that may not attend to them, as for `Steer`. With None, no token may.
    """

    to: int | str | Span | Sequence[int]
    layers: int | Iterable[int] | None = None
    _: KW_ONLY
    token: Token = LAST

    def __post_init__(self) -> None:
        self._set(to=_keys(self.to), token=as_token(self.token))
        if self.layers is not None:
            self._set(layers=tuple(sorted(set(layer_list("layers", self.layers)))))
            if not self.layers:
                raise RelrecallError("layers is empty. Name at least one, or leave it out for all.")

    def _fields(self) -> dict[str, Any]:
        return {"to": saved_token(self.to), "layers": self.layers, "token": saved_token(self.token)}


@dataclass(frozen=True, eq=False)
class AddLowRank(_Declared):
    """Add a matrix of low rank to an MLP's output matrix, as `rewrite` does. The weights themselves stay as they are.

    At every token, the matrix's output gains `key @ reads.T @ writes`, where the key is its input.

    Attributes:
        layer: The MLP's layer, counted from 0.
        reads: [rank, d_mlp].
        writes: [rank, d_model].
    """

    layer: int
    reads: Any
    writes: Any
    token: ClassVar[None] = None

    def __post_init__(self) -> None:
        require_count(0, layer=self.layer)
        reads, writes = (
            torch.atleast_2d(as_tensor(name, getattr(self, name))).float() for name in ("reads", "writes")
        )
        if reads.ndim > 2 or writes.ndim > 2 or len(reads) != len(writes):
            raise RelrecallError(
                f"reads must be [rank, d_mlp] and writes [rank, d_model], not {list(reads.shape)} and "
                f"{list(writes.shape)}."
            )
        self._set(layer=int(self.layer), reads=reads, writes=writes)

    def __repr__(self) -> str:
        return f"AddLowRank(layer={self.layer}, rank {len(self.reads)})"

    def _fields(self) -> dict[str, Any]:
        return {"layer": self.layer, "reads": Digest.of(self.reads), "writes": Digest.of(self.writes)}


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
        token: Where, as for `Steer`. The function then gets the state of those tokens alone, with the same axes.
    """

    name: str
    fn: Callable[..., Tensor | None]
    _: KW_ONLY
    token: Token = None

    def __post_init__(self) -> None:
        require_text(name=self.name)
        if not callable(self.fn):
            raise RelrecallError(f"A Hook's fn must be a function of the state, not {self.fn!r:.60}.")
        object.__setattr__(self, "token", as_token(self.token))

    def __repr__(self) -> str:
        token = "" if self.token is None else f", token={self.token!r}"
        return f"Hook({self.name!r}, {self.to_settings()['fn']}{token})"

    def to_settings(self) -> dict[str, Any]:
        """The edit as a result's settings record it: by name alone."""
        function = getattr(self.fn, "__qualname__", type(self.fn).__name__)
        return {"edit": "Hook", "name": self.name, "fn": function} | _at(self.token)

    record = to_settings


Declared = Replace | Ablate | Steer | ScaleHeads | ScaleAttention | BlockAttention | AddLowRank
Edit = Declared | Hook
_SAVED_EDITS = {kind.__name__: kind for kind in Declared.__args__}


def edits_from_settings(settings: Mapping[str, Any]) -> tuple[Edit, ...]:
    edits: list[Edit] = []
    for saved in settings.get("edits", ()):
        if saved["edit"] == "Hook":
            raise RelrecallError(
                f"This result was made with a Hook on {saved['name']}, and functions are not saved. Give the edited "
                "model yourself: rr.load(path, model=model.with_edits(rr.Hook(...)))."
            )
        arguments = {
            name: loaded_token(value) if isinstance(value, Mapping) else value
            for name, value in saved.items()
            if name != "edit"
        }
        edits.append(_SAVED_EDITS[saved["edit"]](**arguments))
    return tuple(edits)


def with_frozen_values(edit: Edit) -> Edit:
    """The edit with copies of its tensors, as a model keeps it."""
    tensors: dict[str, Any] = {
        name: frozen(value) for name, value in vars(edit).items() if isinstance(value, Tensor)
    }
    return dataclasses.replace(edit, **tensors) if tensors else edit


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
    own = [SINK] if spares_sink(edit) else [] if edit.token is None else [edit.token]
    return [*own, Whole(edit.to)] if isinstance(edit, ScaleAttention | BlockAttention) else [*own]


def spares_sink(edit: Edit) -> bool:
    return isinstance(edit, Ablate) and edit.token is None and not _is_zeroing(edit)


def _scaling(edit: ScaleHeads | ScaleAttention) -> dict[str, Any]:
    if not (heads := head_pairs(edit.heads)):
        raise RelrecallError(f"{type(edit).__name__} names no head. Give heads=[(layer, head), ...].")
    return {"heads": heads, "factor": as_factor("factor", edit.factor), "token": as_token(edit.token)}


def _keys(to: Any) -> Token:
    if to is None:
        raise RelrecallError("to names the tokens that are attended to. Give a Span, a text or a position.")
    return as_token(to)


def _at(token: Token) -> dict[str, Any]:
    return {} if token is None else {"token": saved_token(token)}


def _is_zeroing(edit: Ablate) -> bool:
    return edit.means is None and edit.mean_over is None
