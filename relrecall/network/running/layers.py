"""What each layer is made of, and where its states are found.

Analyses see every layer alike: `n_heads` heads of one width. A narrower head is padded with zeros. A layer that mixes
its tokens without attention has heads that are zero and ignore changes, and its "attn" is its mixer's output.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn import functional

from relrecall.network.running.hooks import Argument
from relrecall.network.running.places import INNER_SITES, SITES, Place

MIXERS = ("linear_attn", "conv", "mamba", "ssm", "mixer")  # TransformerLens's names for all but attention
NORMS = ("ln1_post", "ln2")  # those that may stand between the attention and the MLP


class Point(NamedTuple):
    """Where a state passes.

    Attributes:
        source: A hook point, or a module's argument.
        show: From what passes there, the state in the shape that all layers share.
        take_back: From a changed state and what passed, what goes on instead.
    """

    source: Any
    show: Callable[[Tensor], Tensor] = lambda passing: passing
    take_back: Callable[[Tensor, Tensor], Tensor] = lambda changed, passing: changed


class Layers:
    """A model's blocks, each described by the parts that TransformerLens gives it.

    Attributes:
        attention: The layers that have heads and a pattern.
        recurrent: Those that mix tokens in another way, by a recurrence or a convolution.
        d_head: The width of the widest head.
        shares_values: Whether some layers attend over an earlier one's keys and values.
        experts: The layers whose MLP is a mixture of experts.
        first_alike: For each layer, the first that is made of the same parts. What is measured of one holds for both.
        ends_with_mlp: Whether a block is done once it has added its MLP's output.
        points: Each site of each layer, and each hook point by its name.
    """

    def __init__(self, bridge: Any) -> None:
        self._blocks, self._config = list(bridge.blocks), bridge.cfg
        self._hooks: Mapping[str, Any] = dict(bridge.hook_dict)
        numbers = range(len(self._blocks))
        self.attention = tuple(layer for layer in numbers if self._hook(layer, SITES["pattern"]))
        self.recurrent = tuple(layer for layer in numbers if self._mixer_output(layer))
        self.d_head: int = max(map(self._head_width, self.attention), default=bridge.cfg.d_head)
        self.shares_values = any(self._value_layer(layer) != layer for layer in self.attention)
        parts = list(map(_parts, self._blocks))
        self.experts = tuple(
            layer for layer in numbers if any(name.endswith("experts") for name, _ in parts[layer])
        )
        self.first_alike = tuple(map(parts.index, parts))
        self.ends_with_mlp = not any(hasattr(block, "layer_scalar") for block in self._blocks)
        self.points: dict[Place, Point] = {name: Point(hook) for name, hook in self._hooks.items()}
        for layer in numbers:
            self.points |= {
                (site, layer): point for site, point in self._sites(layer).items() if point.source
            }
        for norm in NORMS:  # where a layer lacks one that others have, its scale is one
            if any((norm, layer) in self.points for layer in numbers):
                for layer in numbers:
                    self.points.setdefault(
                        (norm, layer), Point(self._hook(layer, SITES["resid"]), _ones, _unchanged)
                    )

    def W_O(self, layer: int) -> Float[Tensor, "head width d_model"]:
        """Return a view of an attention layer's output weights, at that layer's own width."""
        attention = self._blocks[layer].attn
        try:
            return attention.W_O.detach()
        except (AttributeError, ValueError):  # TransformerLens expects the configuration's one width
            return attention.o.weight.detach().T.unflatten(0, (self._config.n_heads, -1))

    def _sites(self, layer: int) -> dict[str, Point]:
        hook = functools.partial(self._hook, layer)
        sites = {site: Point(hook(name)) for site, name in (SITES | INNER_SITES).items()}
        for norm in NORMS:
            if not sites[norm].source:
                sites[norm] = Point(hook(f"{norm}.hook_in"), self._root_mean_square, _unchanged)
        if sites["activation"].source and not sites["down"].source:  # a HookedTransformer has no such point
            norm_after = getattr(self._blocks[layer], "ln2_post", None)
            sites["down"] = sites["mlp"] if norm_after is None else Point(Argument(norm_after, "x", 0))
        if sites["layer_embedding"].source:
            sites["layer_input"] = Point(
                Argument(self._blocks[layer].original_component, "per_layer_input", 1)
            )
        if layer in self.attention:
            return sites | self._attention_sites(layer)
        output = self._mixer_output(layer)
        heads, weights = (Point(output, show, _unchanged) for show in (self._no_heads, self._no_weights))
        sites |= dict.fromkeys(["z", "v", *(["z_gate"] if self._is_gated else [])], heads)
        return sites | dict.fromkeys(["scores", "mask", "pattern"], weights) | {"attn": Point(output)}

    def _attention_sites(self, layer: int) -> dict[str, Point]:
        hook = functools.partial(self._hook, layer)
        sites = {
            "mask": Point(Argument(self._blocks[layer].attn, "attention_mask")),
            "z": Point(hook(SITES["z"]), self._by_head, _as_it_passed),
            "z_gate": Point(
                hook(INNER_SITES["z_gate"]) if self._is_gated else None,
                lambda gate: self._by_head(gate.sigmoid()),
                _unchanged,
            ),
        }
        # BLOOM's attention adds the residual itself, and a HookedTransformer's has no hook point at its end.
        if hook(SITES["attn"]) is hook("attn.o.hook_out") or not hook(SITES["heads_sum"]):
            sites["heads_sum"] = Point(hook(SITES["attn"]))
        normed_values = self._hook(self._value_layer(layer), "attn.v_norm.hook_out")
        if hook("attn.hook_kv_latent"):  # latent attention's hook points misplace the axis of heads
            sites["z"] = sites["z"]._replace(show=lambda z: self._by_head(z.flatten(2)))
            sites["v"] = Point(hook(SITES["v"]), lambda values: values.transpose(1, 2), _unchanged)
        elif normed_values or self.recurrent:
            sites["v"] = Point(normed_values or hook(SITES["v"]), self._values, _unchanged)
        return sites

    def _hook(self, layer: int, name: str) -> Any:
        return self._hooks.get(f"blocks.{layer}.{name}")

    def _mixer_output(self, layer: int) -> Any:
        return next(filter(None, (self._hook(layer, f"{mixer}.hook_out") for mixer in MIXERS)), None)

    @property
    def _is_gated(self) -> bool:
        """Whether each head's output is multiplied by a gate that its query token computes."""
        return getattr(self._config, "gated_q_proj", False)

    def _head_width(self, layer: int) -> int:
        try:
            return self.W_O(layer).shape[1]
        except (AttributeError, ValueError, RuntimeError):  # then the `heads` invariant fails
            return self._config.d_head

    def _value_layer(self, layer: int) -> int:
        """Return the layer that computes the values over which this one attends."""
        own = self._blocks[layer].attn
        if not getattr(own, "is_kv_shared_layer", False):
            return layer
        earlier = {number: self._blocks[number].attn for number in self.attention if number < layer}
        return max(
            number
            for number, other in earlier.items()
            if not other.is_kv_shared_layer and other.is_sliding == own.is_sliding
        )

    def _by_head(self, state: Tensor) -> Float[Tensor, "batch token head d_head"]:
        if state.ndim == 3:
            state = state.unflatten(2, (self._config.n_heads, -1))
        missing = self.d_head - state.shape[3]
        return functional.pad(state, (0, missing)) if missing > 0 else state

    def _values(self, values: Tensor) -> Float[Tensor, "batch token head d_head"]:
        return self._by_head(per_query_head(values, self._config.n_heads))

    def _no_heads(self, output: Tensor) -> Float[Tensor, "batch token head d_head"]:
        return output.new_zeros(*output.shape[:2], self._config.n_heads, self.d_head)

    def _no_weights(self, output: Tensor) -> Float[Tensor, "batch head query key"]:
        n_rows, n_tokens = output.shape[:2]
        return output.new_zeros(n_rows, self._config.n_heads, n_tokens, n_tokens)

    def _root_mean_square(self, state: Tensor) -> Float[Tensor, "batch token 1"]:
        return (state.float().square().mean(-1, keepdim=True) + self._config.eps).sqrt()


def per_query_head(
    values: Float[Tensor, "*batch kv_head d_head"], n_heads: int
) -> Float[Tensor, "*batch head d_head"]:
    return values.repeat_interleave(n_heads // values.shape[-2], dim=-2)


def _parts(block: torch.nn.Module) -> list[tuple[str, object]]:
    return [
        (name, (type(module), [weight.shape for weight in module.parameters(recurse=False)]))
        for name, module in block.named_modules()
    ]


def _as_it_passed(changed: Float[Tensor, "batch token head d_head"], passing: Tensor) -> Tensor:
    width = passing.shape[2:].numel() // changed.shape[2]
    return changed[..., :width].reshape(passing.shape)


def _ones(residual: Tensor) -> Float[Tensor, "batch token 1"]:
    return torch.ones_like(residual[..., :1])


def _unchanged(changed: Tensor, passing: Tensor) -> Tensor:
    return passing
