"""Running a user's `Hook` as a patch."""

import functools
import inspect
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from jaxtyping import Bool
from torch import Tensor

from relrecall.errors import RelrecallError
from relrecall.network.editing.edits import Hook
from relrecall.network.editing.patches import Change, patches_at
from relrecall.network.running.invariants import Invariants
from relrecall.network.running.network import Network
from relrecall.network.running.passes import Patch


class HookPointView(NamedTuple):
    """What a Hook's second argument offers of TransformerLens's own."""

    name: str
    ctx: dict[str, Any]

    def layer(self) -> int:
        return int(self.name.split(".")[1])


def hook_patches(
    edit: Hook, tokens: Bool[Tensor, "batch token"] | None, network: Network, invariants: Invariants
) -> list[Patch]:
    """`tokens` are those that the hook names, if it names any."""
    name = _second_name(edit.fn)
    function = functools.partial(edit.fn, **{name: HookPointView(edit.name, {})}) if name else edit.fn
    midpoint = re.fullmatch(r"blocks\.(\d+)\.hook_resid_mid", edit.name)
    takes_effect = invariants.takes_effect(edit.name) and (not midpoint or invariants.carries_midpoint)
    change: Change = functools.partial(_call_hook, edit.name, function, takes_effect)
    if tokens is not None:
        change = functools.partial(_at_tokens, edit.name, change, tokens)
    return patches_at(
        edit.name, int(midpoint[1]) if midpoint else 0, change, network, is_midpoint=bool(midpoint)
    )


def _at_tokens(
    name: str, change: Change, tokens: Bool[Tensor, "batch token"], state: Tensor
) -> Tensor | None:
    # The bridge shows rotated queries and keys with their heads first.
    has_heads_first = name.endswith(("hook_pattern", "hook_attn_scores")) or (
        state.shape[:2] != tokens.shape and state.ndim == 4
    )
    axis = 2 if has_heads_first else 1
    if state.ndim <= axis or (len(state), state.shape[axis]) != tokens.shape:
        raise RelrecallError(
            f"{name} has no axis of tokens, so a Hook there cannot name one. Leave token out."
        )
    changed, is_changed = state.clone(), False
    for pattern in tokens.cpu().unique(
        dim=0
    ):  # copies of one prompt name the same tokens, and are seen together
        rows, columns = (tokens.cpu() == pattern).all(1).nonzero(), pattern.nonzero()[:, 0]
        if (
            len(columns)
            and (new := change(state.movedim(axis, 1)[rows, columns].movedim(1, axis))) is not None
        ):
            changed.movedim(axis, 1)[rows, columns], is_changed = new.movedim(axis, 1), True
    return changed if is_changed else None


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
