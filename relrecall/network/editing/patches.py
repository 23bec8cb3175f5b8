"""What a write does to a state, and the patches that make a model's own edits in a pass."""

import functools
from collections.abc import Callable, Mapping, Sequence

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from relrecall.network.editing.edits import AddLowRank
from relrecall.network.editing.positions import SINK, Named
from relrecall.network.editing.writes import Write
from relrecall.network.running.network import Network
from relrecall.network.running.passes import Patch
from relrecall.network.running.places import ATTENTION_SITES, Place
from relrecall.runs.transfers import upload

Require = Callable[[Bool[Tensor, ""], str], None]  # as `Runner.require_true`
Change = Callable[[Tensor], Tensor | None]


def by_token(site: str, state: Tensor) -> Float[Tensor, "batch token unit width"]:
    """A view of a state."""
    if site in ATTENTION_SITES:
        return state.transpose(1, 2)
    return state[..., None] if state.ndim == 3 else state


def as_it_was(site: str, changed: Float[Tensor, "batch token unit width"], state: Tensor) -> Tensor:
    return changed.transpose(1, 2) if site in ATTENTION_SITES else changed.reshape(state.shape)


def written(site: str, state: Tensor, keep: Tensor, shift: Tensor, chosen: Tensor | None) -> Tensor:
    """`keep * state + shift`, where it is `chosen`. All broadcast to [..., unit, width]."""
    chosen = None if chosen is None else chosen.to(state.device)
    seen = state
    if site == "scores":  # a score that hides a token must go on hiding it
        chosen = _is_open(state) if chosen is None else chosen & _is_open(state)
        seen = state.masked_fill(~chosen, 0)
    changed = torch.addcmul(shift.to(state), keep.to(state), seen)
    return changed if chosen is None else torch.where(chosen, changed, state)


def hidden(scores: Float[Tensor, "... key"], chosen: Tensor, layer: int, require: Require) -> Tensor:
    """The scores, or the mask, with the `chosen` hidden."""
    scores = scores.masked_fill(chosen.to(scores.device), torch.finfo(scores.dtype).min)
    require(
        _is_open(scores).any(-1).all(),
        f"The blocked tokens are all that some token sees in layer {layer}, which leaves it nothing to attend to. "
        "Keep a BOS, or block fewer tokens.",
    )
    return scores


def patches_at(
    place: Place, layer: int, change: Change, network: Network, *, is_midpoint: bool
) -> list[Patch]:
    """The bridge's `resid_mid` is the MLP's input, so a change there must also be carried to the block's output."""
    if not (is_midpoint and network.wraps_module):
        return [Patch(place, change)]
    differences: list[Tensor] = []

    def note(state: Tensor) -> Tensor | None:
        if (changed := change(state)) is not None:
            differences.append(changed - state)
        return changed

    def carry(residual: Tensor) -> Tensor | None:
        return residual + differences.pop() if differences else None

    return [Patch(place, note), Patch(("resid", layer), carry, is_first=True)]


def patches_of(
    writes: Sequence[Write],
    named: Mapping[Named, Bool[Tensor, "batch key"]],
    width: int,
    network: Network,
    require: Require,
) -> list[Patch]:
    """For a pass of `width` tokens. `named` marks those, after any earlier ones that they attend to."""
    patches = []
    for write in writes:
        tokens = ~named[SINK] if write.spares_sink else None if write.token is None else named[write.token]
        chosen = None if tokens is None else tokens[:, -width:, None, None]
        if write.keys is not None:
            keys = named[write.keys][:, None, None]
            chosen = keys if chosen is None else chosen & keys
        for layer in write.layers:
            change = functools.partial(_change, write, layer, chosen, require)
            patches += patches_at(
                (write.site, layer), layer, change, network, is_midpoint=write.site == "resid_mid"
            )
    return patches


def low_rank_patches(edit: AddLowRank) -> list[Patch]:
    """As the matrix itself would: it takes the key after every other change, and any change to its output follows."""
    amounts: list[Tensor] = []

    def read(key: Tensor) -> None:
        amounts.append(key.float() @ upload(edit.reads, key.device).T)

    def write(output: Tensor) -> Tensor:
        added = amounts.pop() @ upload(edit.writes, output.device)
        return (output + added.reshape(output.shape)).to(output.dtype)

    return [
        Patch(("activation", edit.layer), read, is_last=True),
        Patch(("down", edit.layer), write, is_first=True),
    ]


def in_layer(write: Write, layer: int) -> list[Tensor]:
    """`keep` and `gain` as [question, unit, 1], and `value` as [question, token, unit, width]."""
    slot = write.layers[layer]
    keep, gain = (part[:, min(slot, part.shape[1] - 1), :, None] for part in (write.keep, write.gain))
    return [keep, gain, write.value[:, :, min(slot, write.value.shape[2] - 1)]]


def _change(write: Write, layer: int, chosen: Tensor | None, require: Require, state: Tensor) -> Tensor:
    rows = by_token(write.site, state)
    if write.hides:
        assert chosen is not None
        return as_it_was(write.site, hidden(rows, chosen, layer, require), state)
    keep, gain, value = in_layer(write, layer)
    keep, shift = upload(keep, state.device), upload(gain * value[:, 0], state.device)
    return as_it_was(write.site, written(write.site, rows, keep, shift, chosen), state)


def _is_open(scores: Tensor) -> Tensor:
    return scores > torch.finfo(scores.dtype).min / 2
