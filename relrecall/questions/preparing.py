"""Making an edit ready for a model: checking that it fits and acts, and computing its means."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from relrecall.errors import RelrecallError, Unsupported
from relrecall.network.editing.edits import (
    Ablate,
    AddLowRank,
    BlockAttention,
    Declared,
    Edit,
    Hook,
    Replace,
    ScaleAttention,
    ScaleHeads,
    Steer,
    with_frozen_values,
)
from relrecall.network.editing.positions import SINK
from relrecall.network.editing.writes import Write, writes_of
from relrecall.network.runner import Runner
from relrecall.network.running.invariants import TOLERANCE, worst_token_error
from relrecall.network.running.passes import Pass
from relrecall.network.running.places import hook_name
from relrecall.network.sites import (
    require_attention,
    require_heads,
    require_hook_point,
    require_layer,
    require_site,
)
from relrecall.questions.engine.batches import Batch, run_paths
from relrecall.questions.framing import Framing
from relrecall.questions.texts import paths_of


def prepared(runner: Runner, framing: Framing, edit: Edit) -> Edit:
    """The edit as a model keeps it, with any means computed. `runner` has the earlier edits in force."""
    if isinstance(edit, Hook):
        require_hook_point(runner, edit.name)
        runner.invariants.takes_effect(edit.name)  # which fails if no pass reaches it
        return edit
    ready = _with_means(runner, framing, _fitting(runner, edit))
    _acting(runner, writes_of(ready, runner.invariants))
    return with_frozen_values(ready)


def prepared_writes(runner: Runner, framing: Framing, edit: Declared, n_questions: int) -> list[Write]:
    """The writes that make an edit in some questions."""
    ready = _with_means(runner, framing, _fitting(runner, edit))
    return _acting(runner, writes_of(ready, runner.invariants, n_questions))


def require_effect(runner: Runner, site: str, layers: Sequence[int]) -> None:
    """Refuse a site at which the model shows only a copy of its state."""
    for layer in layers:
        is_lost = site == "resid_mid" and not runner.invariants.carries_midpoint
        if is_lost or not runner.invariants.takes_effect((site, layer)):
            raise RelrecallError(
                f"{runner.name} ignores changes to {hook_name((site, layer))}: it can only be read. Choose another "
                "site, or change the weights instead."
            )


def require_output_matrix(runner: Runner, layer: int) -> None:
    """Refuse a layer unless its "down" is its "activation" times one matrix, as measured on a few tokens."""
    require_layer(runner, layer)
    if layer in runner.network.layers.experts:
        raise Unsupported(
            f"Layer {layer} of {runner.name} is a mixture of experts, so it has no one output matrix to change. "
            "Choose a layer or a model with a dense MLP."
        )
    places = [(site, runner.network.layers.first_alike[layer]) for site in ("activation", "down")]
    for site, _ in places:
        require_site(runner, site, [layer])
    require_effect(runner, "down", [layer])
    states = runner.network.run(Pass([runner.invariants.sample], record=places), in_float32=True).states
    keys, outputs = (
        states[place][0, 2:].float() - states[place][0, 1] for place in places
    )  # without the bias
    matrix = runner.network.bridge.blocks[places[0][1]].mlp.W_out.detach().to(keys)
    if worst_token_error(keys @ matrix, outputs) > TOLERANCE:
        raise Unsupported(
            f"TransformerLens does not show what the MLP's output matrix gives in layer {layer} of {runner.name}, so "
            "a change to that matrix would not be exact."
        )


def _fitting(runner: Runner, edit: Any) -> Declared:
    """The edit, if the model has all that it names."""
    if isinstance(edit, Replace):
        layers = [edit.layer] if isinstance(edit.layer, int) else edit.layer
        require_site(runner, edit.site, layers)
    elif isinstance(edit, Steer):
        require_layer(runner, edit.layer)
    elif isinstance(edit, Ablate):
        require_heads(runner, edit.heads)
        for layer in edit.mlps:
            require_layer(runner, layer)
            runner.unedited.require("additive", "Ablating an MLP")
        if edit.neurons:
            require_site(runner, "activation", list(dict.fromkeys(layer for layer, _ in edit.neurons)))
    elif isinstance(edit, ScaleHeads | ScaleAttention):
        require_heads(runner, edit.heads)
    elif isinstance(edit, AddLowRank):
        require_output_matrix(runner, edit.layer)
        widths = [runner.invariants.shape((site, edit.layer))[0] for site in ("activation", "down")]
        if (given := [edit.reads.shape[1], edit.writes.shape[1]]) != widths:
            raise RelrecallError(
                f"This AddLowRank's reads and writes are {given[0]} and {given[1]} wide, but the matrix of layer "
                f"{edit.layer} is {widths[0]} by {widths[1]}. It may be of another model."
            )
    elif isinstance(edit, BlockAttention):
        runner.hiding_site("Blocking attention")
        if isinstance(edit.layers, tuple):
            require_layer(runner, edit.layers[-1])
            if set(edit.layers).isdisjoint(runner.attention_layers):
                require_attention(runner, edit.layers[0])
    else:
        kinds = ", ".join(f"rr.{kind.__name__}" for kind in Edit.__args__)
        raise RelrecallError(f"{edit!r:.60} is no edit. The edits are {kinds}.")
    return edit


def _acting(runner: Runner, writes: list[Write]) -> list[Write]:
    for write in writes:
        if not write.hides:  # that is an invariant of its own
            require_effect(runner, write.site, list(write.layers))
    return writes


def _with_means(runner: Runner, framing: Framing, edit: Declared) -> Declared:
    if not isinstance(edit, Ablate) or edit.mean_over is None:
        return edit
    writes_of(replace(edit, mean_over=None), runner.invariants)  # for its errors
    if isinstance(edit.mean_over, str) or not (paths := paths_of(runner, framing, edit.mean_over)):
        raise RelrecallError(
            "mean_over takes a list of one or more texts, or what load_examples, load_facts or ask returns."
        )
    if not (n_tokens := sum(len(path.ids) - 1 for path in paths)):
        raise RelrecallError(
            "mean_over has no token but the first, which is the attention sink. Give longer texts."
        )
    parts: list[tuple[tuple[str, int], Any]] = [(("z", layer), head) for layer, head in edit.heads]
    parts += [(("mlp", layer), slice(None)) for layer in edit.mlps]
    parts += [(("activation", layer), [neuron]) for layer, neuron in edit.neurons]
    places = list(dict.fromkeys(place for place, _ in parts))

    def sums(batch: Batch) -> list[Tensor]:
        tokens = batch.tokens(range(SINK + 1, len(path.ids)) for path in batch.paths)
        states = batch.run(record=places).states
        return [tokens.of(states[place]).cpu().double().sum(0) for place in places]

    by_place = zip(places, zip(*run_paths(runner, paths, sums), strict=True), strict=True)
    means = {
        place: runner.require_finite(torch.stack(totals).sum(0) / n_tokens) for place, totals in by_place
    }
    return replace(edit, mean_over=None, means=[means[place][units] for place, units in parts])
