"""Checking that a model has the layers, heads and states that a user names."""

import difflib
from collections.abc import Sequence

from relrecall.errors import RelrecallError, require_count
from relrecall.network.runner import Runner
from relrecall.network.running.places import LENS_SPELLINGS, SITES, has_heads

NEURON_SITES = ("gate", "up", "activation")


def require_hook_point(runner: Runner, name: str) -> None:
    if not runner.network.has(name):
        similar = difflib.get_close_matches(name, runner.network.hook_names, n=3, cutoff=0)
        raise RelrecallError(
            f"{runner.name} has no hook point {name!r}. The nearest are {', '.join(similar)}; "
            "model.lens.hook_dict lists all."
        )


def require_layer(runner: Runner, layer: int) -> None:
    if layer >= runner.n_layers:
        raise RelrecallError(
            f"There is no layer {layer}: {runner.name} has layers 0 to {runner.n_layers - 1}."
        )


def require_attention(runner: Runner, layer: int) -> None:
    if layer not in runner.attention_layers:
        raise RelrecallError(
            f"Layer {layer} of {runner.name} has no attention heads. Choose from {list(runner.attention_layers)}."
        )


def require_heads(runner: Runner, heads: Sequence[tuple[int, int]]) -> None:
    for layer, head in heads:
        require_layer(runner, layer)
        require_attention(runner, layer)
        runner.unedited.require("heads", "Naming a head")
        if head >= runner.n_heads:
            raise RelrecallError(f"There is no head {head}: each layer has heads 0 to {runner.n_heads - 1}.")


def require_site(runner: Runner, site: str, layers: Sequence[int] | None) -> None:
    """Refuse a site that one of the layers lacks. Among several, one without attention shows heads that are zero."""
    if site == "scores":  # a model that ignores edits shows its pattern there
        runner.unedited.require("scores", "Using the scores")
    layers = range(runner.n_layers) if layers is None else layers
    for layer in layers:
        require_layer(runner, layer)
        if site in NEURON_SITES and layer in runner.network.layers.experts:
            raise RelrecallError(
                f"Layer {layer} of {runner.name} is a mixture of experts, so it has no one set of neurons for "
                f"{site!r}. Choose another layer, or its whole output, 'mlp'."
            )
        if not runner.network.has((site, layer)):
            having = [other for other in range(runner.n_layers) if runner.network.has((site, other))]
            others = [other for other in SITES if runner.network.has((other, layer))]
            fix = f"one of the layers {having}" if having else f"one of the sites {', '.join(others)}"
            raise RelrecallError(f"Layer {layer} of {runner.name} has no site {site!r}. Choose {fix}.")
    if (has_heads(site) or site == "heads_sum") and set(layers).isdisjoint(runner.attention_layers):
        require_attention(runner, layers[0])


def site_and_layers(runner: Runner, site: str, layer: int | None) -> tuple[str, list[int]]:
    """A site's own name, and the one layer that is meant, or else all."""
    if not isinstance(site, str) or LENS_SPELLINGS.get(site, site) not in SITES:
        raise RelrecallError(f"site={site!r} is not known. Choose from: {', '.join(SITES)}.")
    if layer is not None:
        require_count(-runner.n_layers, layer=layer)
        require_layer(runner, layer)
    layers = list(range(runner.n_layers)) if layer is None else [int(layer) % runner.n_layers]
    site = LENS_SPELLINGS.get(site, site)
    require_site(runner, site, layers)
    return site, layers
