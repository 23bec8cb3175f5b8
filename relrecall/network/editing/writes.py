"""Every edit of a state as one formula: at some tokens, a state becomes `keep * state + gain * value`.

One token's state is seen as [unit, width]. A unit is a head where the site has heads, and otherwise one number. For
attention scores and weights, the width runs over the tokens that are attended to.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from relrecall.errors import RelrecallError
from relrecall.network.editing.arguments import Values
from relrecall.network.editing.edits import (
    Ablate,
    AddLowRank,
    BlockAttention,
    Declared,
    Replace,
    ScaleAttention,
    ScaleHeads,
    Steer,
    spares_sink,
)
from relrecall.network.editing.positions import Named, Token, Whole, names_several
from relrecall.network.running.invariants import Invariants
from relrecall.network.running.places import ATTENTION_SITES, Place, has_heads

ONE, NO_VALUE = torch.ones(1, 1, 1), torch.zeros(1, 1, 1, 1, 1)


@dataclass(frozen=True, eq=False)
class Write:
    """An axis of length 1 serves all.

    Attributes:
        site: Where it acts.
        layers: The layers in which it does, each with its place on the tensors' axis of layers.
        token: The tokens at which it does.
        keys: Of attention, the tokens that are attended to. By default all.
        hides: Whether those are hidden instead, whatever the tensors say.
        spares_sink: Whether it leaves the first token alone.
        lengths: For how many tokens each question has a value, if each has its own.
        turn: How many of its variant's writes must act at its places before it.
    """

    site: str
    layers: Mapping[int, int]
    token: Token
    keep: Float[Tensor, "question layer unit"] = ONE
    gain: Float[Tensor, "question layer unit"] = ONE
    value: Float[Tensor, "question token layer unit width"] = NO_VALUE
    keys: Named | None = None
    hides: bool = False
    spares_sink: bool = False
    lengths: tuple[int, ...] = ()
    turn: int = 0

    @property
    def places(self) -> list[Place]:
        return [(self.site, layer) for layer in self.layers]

    @property
    def tensors(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.keep, self.gain, self.value

    def with_tensors(self, tensors: Sequence[Tensor]) -> "Write":
        keep, gain, value = tensors
        return replace(self, keep=keep, gain=gain, value=value)

    def for_question(self, row: int) -> "Write":
        """With copies of that question's values alone."""
        own = self.with_tensors([part[[row]] if len(part) > 1 else part for part in self.tensors])
        return replace(own, lengths=self.lengths[row : row + 1])


def writes_of(edit: Declared, invariants: Invariants, n_questions: int | None = None) -> list[Write]:
    """The edit's writes. Without `n_questions`, it must be the same for every prompt."""
    if isinstance(edit, AddLowRank):  # it changes a matrix, and no state
        return []
    if isinstance(edit, Replace):
        return [_replacing(edit, invariants, n_questions)]
    if isinstance(edit, Ablate):
        return _ablating(edit, invariants)
    if isinstance(edit, Steer):
        shape = invariants.shape(("resid", edit.layer))
        value, lengths = _by_question("Steer's vector", edit.vector, shape, n_questions, edit.token)
        gain = _factors("Steer's scale", edit.scale, n_questions)
        return [
            Write(
                "resid", {edit.layer: 0}, edit.token, ONE, gain, value[:, :, None, :, None], lengths=lengths
            )
        ]
    if isinstance(edit, BlockAttention):
        with_attention = invariants.attention_layers
        layers = [layer for layer in with_attention if edit.layers is None or layer in edit.layers]  # type: ignore[operator]
        slots = dict.fromkeys(layers, 0)
        return [Write(invariants.hiding_site, slots, edit.token, keys=Whole(edit.to), hides=True)]
    return _scaling(edit, invariants, n_questions)


def in_turns(writes: Sequence[Write]) -> tuple[Write, ...]:
    """One variant's writes, each to act after the earlier ones at its places."""
    taken: dict[Place, int] = defaultdict(int)
    ordered = []
    for write in writes:
        turn = max((taken[place] for place in write.places), default=0)
        taken |= dict.fromkeys(write.places, turn + 1)
        ordered.append(replace(write, turn=turn))
    return tuple(ordered)


def _replacing(edit: Replace, invariants: Invariants, n_questions: int | None) -> Write:
    is_one_layer, site = isinstance(edit.layer, int), edit.site
    named = range(invariants.n_layers) if edit.layer is None else edit.layer
    layers = [named] if isinstance(named, int) else named
    slots = invariants.slots(site, layers)
    state = invariants.shape(*((site, layer) for layer in slots))
    n_units, of_layers = state[0], () if is_one_layer else (len(layers),)
    if edit.head is not None and not (has_heads(site) and edit.head < n_units):
        raise RelrecallError(
            f"There is no head {edit.head}: {site!r} has {f'heads 0 to {n_units - 1}' if has_heads(site) else 'none'}."
        )
    shape = (*of_layers, *(state if edit.head is None else state[1:]))
    what = f"Replace's value at {site!r}"
    if site in ATTENTION_SITES:
        if n_questions is None:
            raise RelrecallError(
                f"{what} fits prompts of one length only, so a model cannot keep it. Give it to Questions.score."
            )
        shape = (*shape[:-1], _keys_in(edit.value))
    value, lengths = _by_question(
        what, edit.value, shape, n_questions, edit.token, has_layers=not is_one_layer
    )
    value = value.reshape(*value.shape[:2], len(layers), n_units if edit.head is None else 1, -1)

    share = ONE * edit.share if isinstance(edit.share, float) else edit.share.float()
    if not share.ndim:
        share = share.view(1, 1, 1)
    elif isinstance(edit.share, Tensor):
        of_units = (n_units,) if edit.head is None else ()
        share = _by_question("Replace's share", share, (*of_layers, *of_units), n_questions)[0]
        share = share.reshape(len(share), len(layers), -1)
        if share.is_cpu and not share.requires_grad:  # a layer that is left alone need not be run
            is_changed = share.any(0).any(1).tolist()
            slots = {layer: slot for layer, slot in slots.items() if is_changed[slot]}
    if edit.head is not None:
        share = share * _chosen([edit.head], n_units).to(share.device)
    return Write(site, slots, edit.token, 1 - share, share, value, lengths=lengths)


def _ablating(edit: Ablate, invariants: Invariants) -> list[Write]:
    parts: list[tuple[tuple[str, int], int | slice]] = [(("z", layer), head) for layer, head in edit.heads]
    parts += [(("mlp", layer), slice(None)) for layer in edit.mlps]
    parts += [(("activation", layer), neuron) for layer, neuron in edit.neurons]
    shapes = {place: invariants.shape(place) for place in dict.fromkeys(place for place, _ in parts)}
    gains = {place: torch.zeros(shape[0]).numpy() for place, shape in shapes.items()}
    values = {place: torch.zeros(shape).view(shape[0], -1) for place, shape in shapes.items()}
    for number, (place, unit) in enumerate(parts):
        if isinstance(unit, int) and unit >= shapes[place][0]:
            raise RelrecallError(
                f"There is no neuron {unit}: layer {place[1]} has neurons 0 to {shapes[place][0] - 1}."
            )
        gains[place][unit] = 1
        if edit.means is not None:
            if len(edit.means) != len(parts) or len(edit.means[number]) != values[place][unit].numel():
                raise RelrecallError(
                    "This Ablate's means are of another model. Give mean_over= to compute them afresh."
                )
            values[place][unit] = edit.means[number].view_as(values[place][unit])
    writes = []
    for (site, layer), chosen in gains.items():
        gain = torch.from_numpy(chosen)[None, None]
        value = NO_VALUE if edit.means is None else values[site, layer][None, None, None]
        writes.append(
            Write(site, {layer: 0}, edit.token, 1 - gain, gain, value, spares_sink=spares_sink(edit))
        )
    return writes


def _scaling(
    edit: ScaleHeads | ScaleAttention, invariants: Invariants, n_questions: int | None
) -> list[Write]:
    site, keys = "z", None
    if isinstance(edit, ScaleAttention):
        site, keys = "scores" if edit.before_softmax else "pattern", Whole(edit.to)
    factor, writes = _factors(f"{type(edit).__name__}'s factor", edit.factor, n_questions), []
    for layer in dict.fromkeys(layer for layer, _ in edit.heads):
        heads = [head for own, head in edit.heads if own == layer]
        chosen = _chosen(heads, invariants.shape((site, layer))[0]).to(factor.device)
        writes.append(Write(site, {layer: 0}, edit.token, keep=torch.where(chosen > 0, factor, 1), keys=keys))
    return writes


def _chosen(units: Sequence[int], n_units: int) -> Float[Tensor, "1 1 unit"]:
    return torch.tensor([[[float(unit in units) for unit in range(n_units)]]])


def _factors(what: str, given: float | Tensor, n_questions: int | None) -> Float[Tensor, "question 1 1"]:
    return _by_question(what, torch.as_tensor(given), (), n_questions)[0][..., None]


def _keys_in(value: Values) -> int:
    first = value[0] if isinstance(value, tuple) else value
    return first.shape[-1] if first.ndim else 1


def _by_question(
    what: str,
    given: Values,
    shape: tuple[int, ...],
    n_questions: int | None,
    token: Token = 0,
    *,
    has_layers: bool = False,
) -> tuple[Float[Tensor, "question token ..."], tuple[int, ...]]:
    """Values of some `shape`, with their axes of questions and tokens; and `Write.lengths`."""
    is_shared = isinstance(given, Tensor) and given.shape in (shape, (1, *shape))
    if isinstance(given, Tensor) and (is_shared or given.shape == (n_questions, *shape)):
        return given.float().reshape(-1, 1, *shape), ()
    rows = list(given) if isinstance(given, tuple) or given.ndim else []
    if len(rows) == n_questions:
        if all(row.shape == shape for row in rows):
            return torch.stack(rows).float()[:, None], ()
        # As from `activations`, the axis of tokens follows that of layers.
        by_token = [row.movedim(int(has_layers), 0) for row in rows if row.ndim == len(shape) + 1]
        if (
            names_several(token)
            and len(by_token) == len(rows)
            and all(row.shape[1:] == shape for row in by_token)
        ):
            return pad_sequence(by_token, batch_first=True).float(), tuple(map(len, by_token))
    if isinstance(given, tuple):
        found = f"is a list of {len(given)}, of which the first has the shape {list(given[0].shape)}"
    else:
        found = f"has the shape {list(given.shape)}"
    others = "A value for each question goes to the methods of rr.ask's questions, not to a model."
    if n_questions is not None:
        others = f"For one with each question's own, it must be {[n_questions, *shape]}."
        others += " A question's own may also have an axis of tokens." if names_several(token) else ""
    raise RelrecallError(f"{what} {found}, but must be {list(shape)}. {others}")
