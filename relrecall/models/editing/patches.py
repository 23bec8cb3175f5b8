"""What each edit does to a pass."""

import functools
import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from jaxtyping import Bool
from torch import Tensor

from relrecall.errors import RelrecallError
from relrecall.models.editing.edits import Ablate, Edit, Hook, ScaleHeads, Steer, Whole, scaled_site
from relrecall.models.running.invariants import TOLERANCE, Invariants
from relrecall.models.running.network import Network
from relrecall.models.running.passes import Patch
from relrecall.runs.transfers import upload

Where = Bool[Tensor, "batch token"] | None  # None is every token


class HookPointView(NamedTuple):
    """What a Hook's second argument offers of TransformerLens's own."""

    name: str
    ctx: dict[str, Any]

    def layer(self) -> int:
        return int(self.name.split(".")[1])


def patches_of(
    edit: Edit,
    named: Mapping[Any, Bool[Tensor, "batch key"]],
    width: int,
    network: Network,
    invariants: Invariants,
) -> list[Patch]:
    """The patches that make an edit in a pass of `width` tokens. `named` marks those, after any that it attends to."""
    if isinstance(edit, Hook):
        return _hook_patches(edit, network, invariants)
    where = None if edit.token is None else named[edit.token][:, -width:]
    if isinstance(edit, Steer):
        step = upload(edit.scale * edit.vector, network.device)
        return [Patch(("resid", edit.layer), functools.partial(_add, step, where))]
    if isinstance(edit, Ablate):
        return _ablation_patches(edit, where, network.device)

    patches = []
    for layer in dict.fromkeys(layer for layer, _ in edit.heads):
        heads = upload([(layer, head) in edit.heads for head in range(network.n_heads)], network.device)
        if isinstance(edit, ScaleHeads):
            chosen = (heads if where is None else where[..., None] & heads)[..., None]
        else:
            chosen = heads[:, None, None] & named[Whole(edit.to)][:, None, None]
            chosen = chosen if where is None else chosen & where[:, None, :, None]
        patches.append(Patch((scaled_site(edit), layer), functools.partial(_scale, edit.factor, chosen)))
    return patches


def _scale(factor: float, chosen: Tensor, state: Tensor) -> Tensor:
    is_masked = state < torch.finfo(state.dtype).min / 2  # a score that hides a token must go on hiding it
    return torch.where(chosen.to(state.device) & ~is_masked, factor * state, state)


def _add(step: Tensor, where: Where, residual: Tensor) -> Tensor:
    step = step.to(residual)
    return residual + (step if where is None else step * where.to(step.device)[..., None])


def _ablation_patches(edit: Ablate, where: Where, device: torch.device) -> list[Patch]:
    parts: list[tuple[tuple[str, int], Any]] = [(("z", layer), head) for layer, head in edit.heads]
    parts += [(("mlp", layer), slice(None)) for layer in edit.mlps]
    means = edit.means or [torch.zeros(())] * len(parts)
    return [
        Patch(place, functools.partial(_fill, units, upload(mean, device), where))
        for (place, units), mean in zip(parts, means, strict=True)
    ]


def _fill(units: int | slice, value: Tensor, where: Where, state: Tensor) -> Tensor:
    state, value = state.clone(), value.to(state)
    if where is not None:
        value = torch.where(where.to(state.device)[..., None], value, state[:, :, units])
    state[:, :, units] = value
    return state


def _hook_patches(edit: Hook, network: Network, invariants: Invariants) -> list[Patch]:
    name = _second_name(edit.fn)
    function = functools.partial(edit.fn, **{name: HookPointView(edit.name, {})}) if name else edit.fn
    takes_effect = invariants.takes_effect(edit.name)
    midpoint = re.fullmatch(r"blocks\.(\d+)\.hook_resid_mid", edit.name)
    if not (midpoint and network.wraps_module):
        return [Patch(edit.name, functools.partial(_call_hook, edit.name, function, takes_effect))]

    # The bridge gives this name to the MLP's input, so a change must also be carried to the block's output.
    can_be_carried = max(map(invariants.error, ("midpoint", "additive"))) <= TOLERANCE
    can_be_carried &= network.layers.ends_with_mlp
    changes: list[Tensor] = []

    def change(state: Tensor) -> Tensor | None:
        changed = _call_hook(edit.name, function, takes_effect and can_be_carried, state)
        if changed is not None:
            changes.append(changed - state)
        return changed

    def carry(residual: Tensor) -> Tensor | None:
        return residual + changes.pop() if changes else None

    return [Patch(edit.name, change), Patch(("resid", int(midpoint[1])), carry, is_first=True)]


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
