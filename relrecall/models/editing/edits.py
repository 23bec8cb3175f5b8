"""Changes to a model's forward pass, as data."""

import functools
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from numbers import Integral, Real
from typing import Any, NamedTuple

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from relrecall.errors import RelrecallError, require_count, require_text
from relrecall.models.running.passes import Patch
from relrecall.models.running.places import Place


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
    """Replace the output of heads or MLPs, at every token, with zero or with its mean.

    Attributes:
        heads: (layer, head) pairs, counted from 0. Each one's `z` is replaced, so the attention's bias stays.
        mlps: Layers whose MLP's whole output is replaced.
        mean_over: A list of texts, `Examples` or `Facts`. The mean is over all their tokens, with any
            earlier edits in force. By default the outputs become zero.
        means: What `with_edits` computed from `mean_over`: a [d_head] vector for each head, and then a
            [d_model] one for each MLP.
    """

    heads: Sequence[tuple[int, int]] = ()
    mlps: Sequence[int] = ()
    _: KW_ONLY
    mean_over: Any = field(default=None, repr=False)
    means: Sequence[Tensor] | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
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
        return f"Ablate({', '.join(parts)}, to {'zero' if _is_zeroing(self) else 'the mean'})"

    def to_settings(self) -> dict[str, Any]:
        """The edit as a result's settings record it."""
        return {
            "edit": "Ablate",
            "heads": [list(head) for head in self.heads],
            "mlps": list(self.mlps),
            "means": None if self.means is None else [mean.tolist() for mean in self.means],
        }


@dataclass(frozen=True, eq=False)
class Steer(_Declared):
    """Add a vector to the residual stream, at every token or at some.

    Attributes:
        layer: The block, counted from 0, to whose output it is added.
        vector: [d_model]. It is copied.
        scale: A factor on the vector.
        token: A position, from 0 and counting any BOS; or a text, for the last token of each place where it
            stands in a prompt. Prompts then run whole and unpacked, which is slower.
        token_ids: What `with_edits` made of that text: its tokens at a line's start, and after a space.
    """

    layer: int
    vector: Any = field(repr=False)
    scale: float = 1.0
    _: KW_ONLY
    token: int | str | None = None
    token_ids: Sequence[Sequence[int]] = field(default=(), repr=False)

    def __post_init__(self) -> None:
        require_count(0, layer=self.layer)
        if self.token is not None and not (isinstance(self.token, str) and self.token.strip()):
            require_count(0, token=self.token)
        if not isinstance(self.scale, Real) or not math.isfinite(self.scale):
            raise RelrecallError(f"scale must be a finite number, not {self.scale!r}.")
        object.__setattr__(self, "vector", _vector("vector", self.vector))

    def to_settings(self) -> dict[str, Any]:
        """The edit as a result's settings record it."""
        settings = {"edit": "Steer", "layer": int(self.layer), "scale": float(self.scale)}
        if self.token is not None:
            settings["token"] = self.token if isinstance(self.token, str) else int(self.token)
            settings["token_ids"] = list(map(list, self.token_ids))
        return settings | {"vector": self.vector.tolist()}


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


class HookPointView(NamedTuple):
    """What a Hook's second argument offers of TransformerLens's own."""

    name: str
    ctx: dict[str, Any]

    def layer(self) -> int:
        return int(self.name.split(".")[1])


def head_pairs(heads: Any) -> tuple[tuple[int, int], ...]:
    """Distinct (layer, head) pairs, from a list, an array, or one pair alone."""
    pairs = _as_list(heads)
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
        edits.append(Ablate(**arguments) if saved["edit"] == "Ablate" else Steer(**arguments))
    return tuple(edits)


def needs_whole_prompts(edit: Edit) -> bool:
    return isinstance(edit, Hook) or (isinstance(edit, Steer) and edit.token is not None)


def patches_of(
    edit: Edit,
    takes_effect: Callable[[Place], bool],
    tokens: Int[Tensor, "batch token"] | Sequence[Sequence[int]],
) -> list[Patch]:
    """For a pass over `tokens`."""
    if isinstance(edit, Hook):
        view = HookPointView(edit.name, {})
        name = _second_name(edit.fn)
        call = functools.partial(edit.fn, **{name: view}) if name else edit.fn
        return [Patch(edit.name, functools.partial(_call_hook, edit.name, call, takes_effect(edit.name)))]
    if isinstance(edit, Steer):
        step = edit.scale * edit.vector
        if edit.token is not None:
            is_named = _named_tokens(edit, torch.as_tensor(tokens).cpu())[..., None]
            if not is_named.any():
                return []
            step = step * is_named
        return [Patch(("resid", edit.layer), lambda residual: residual + step.to(residual))]
    means = edit.means or [torch.zeros(())] * (len(edit.heads) + len(edit.mlps))
    patches = [
        Patch(("z", layer), functools.partial(_fill, (slice(None), slice(None), head), mean))
        for (layer, head), mean in zip(edit.heads, means, strict=False)
    ]
    return patches + [
        Patch(("mlp", layer), functools.partial(_fill, ..., mean))
        for layer, mean in zip(edit.mlps, means[len(edit.heads) :], strict=True)
    ]


def live_heads(edits: Sequence[Edit], n_layers: int, n_heads: int) -> Bool[Tensor, "layer head"]:
    """False for the heads that end up zeroed."""
    live = torch.ones(n_layers, n_heads, dtype=torch.bool)
    for edit in edits:
        for head in edit.heads if isinstance(edit, Ablate) else ():
            live[head] = not _is_zeroing(edit)
    return live


def _named_tokens(edit: Steer, ids: Int[Tensor, "batch token"]) -> Bool[Tensor, "batch token"]:
    if not isinstance(edit.token, str):
        return torch.arange(ids.shape[1]).eq(edit.token or 0).expand_as(ids)
    is_named = torch.zeros_like(ids, dtype=torch.bool)
    for spelling in edit.token_ids:
        if len(spelling) <= ids.shape[1]:
            is_named[:, len(spelling) - 1 :] |= (
                ids.unfold(1, len(spelling), 1) == torch.tensor(spelling)
            ).all(-1)
    return is_named


def _is_zeroing(edit: Any) -> bool:
    return edit.means is None and edit.mean_over is None


def _fill(index: Any, value: Tensor, state: Tensor) -> Tensor:
    state = state.clone()
    state[index] = value.to(state)
    return state


def _second_name(function: Callable[..., Any]) -> str | None:
    """The parameter that takes the hook point: one named `hook`, or a second one that has no default."""
    function = function.forward if isinstance(function, torch.nn.Module) else function
    try:
        parameters = list(inspect.signature(function).parameters.values())[1:]
    except ValueError:  # torch's own functions have no signature
        return None
    if any(parameter.name == "hook" or parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        return "hook"
    named = [
        parameter
        for parameter in parameters
        if parameter.default is parameter.empty and parameter.kind is not parameter.VAR_POSITIONAL
    ]
    return named[0].name if named else None


def _call_hook(
    name: str, function: Callable[[Tensor], Any], takes_effect: bool, state: Tensor
) -> Tensor | None:
    given = state.clone()  # the function may write in place
    returned = function(given)
    changed = given if returned is None else returned
    if not isinstance(changed, Tensor) or changed.shape != state.shape:
        found = tuple(changed.shape) if isinstance(changed, Tensor) else f"a {type(changed).__name__}"
        raise RelrecallError(
            f"The Hook on {name} must return None or a {tuple(state.shape)} tensor, not {found}."
        )
    if takes_effect:
        return changed.to(state)
    if not torch.equal(changed.to(state), state):
        raise RelrecallError(
            f"This model ignores changes to {name}: it can only be read. Choose another hook point."
        )
    return None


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
