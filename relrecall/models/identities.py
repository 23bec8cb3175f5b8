"""The identities that the analyses rest on, measured on a few tokens before a model's first use.

What fails is refused with its reason; a shortcut that fails is not taken.
"""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from einops import einsum
from jaxtyping import Float
from torch import Tensor

from relrecall.errors import RelrecallError
from relrecall.models.model import Model, Past, Place

TEXT = "The capital of France is the city of Paris."
TOLERANCES = {"float32": 1e-3, "float16": 2e-2, "bfloat16": 1e-1}
MLP_REASON = (
    "its MLPs do not read their own layer's attention output through a norm and a known activation "
    "(parallel blocks and mixtures of experts do not)"
)


@dataclass(frozen=True)
class Abilities:
    errors: dict[str, float]  # identity -> relative error; infinite where it could not be computed
    tolerance: float
    norms: tuple[str, ...]  # those between the attention's output and the MLP
    window: float  # custom masks ignore a sliding window, so they are exact only within it

    def holds(self, identity: str) -> bool:
        return self.errors[identity] <= self.tolerance

    def require(self, identity: str, reason: str) -> None:
        if not self.holds(identity):
            raise RelrecallError(
                f"This analysis would not be exact on this model: {reason}. "
                "`relrecall check` lists what the model supports."
            )


def relative_error(found: Tensor, expected: Tensor) -> float:
    expected = expected.float()
    return float((found.to(expected) - expected).norm() / expected.norm().clamp_min(1e-20))


def per_query_head(
    values: Float[Tensor, "*batch kv_head d_head"], n_heads: int
) -> Float[Tensor, "*batch head d_head"]:
    return values.repeat_interleave(n_heads // values.shape[-2], dim=-2)


def record(store: dict[Place, Tensor], places: Iterable[Place]) -> dict[Place, Callable[[Tensor], None]]:
    """Hooks that leave each place's activation in `store`."""
    return {place: functools.partial(store.__setitem__, place) for place in places}


def measure_abilities(model: Model) -> Abilities:
    tokens = torch.tensor([model.tokenizer.encode(TEXT).ids[:8]])
    norms = tuple(name for name in ("ln1_post", "ln2") if model._has(name))
    plain = model._run(tokens, logits_at=range(tokens.shape[1]), plain=True)
    checks = _Checks(model, tokens, plain, norms)
    errors = {}
    for identity, check in {
        "causal": checks.causal,
        "heads": checks.heads,
        "tokens": checks.tokens,
        "activation": checks.activation,
        "propagation": checks.propagation,
        "patches": checks.patches,
        "additive": checks.additive,
        "prefix": checks.prefix,
        "packing": checks.packing,
    }.items():
        try:
            errors[identity] = check()
        except torch.OutOfMemoryError:
            raise
        except Exception:  # an unfamiliar architecture may fail in any way; each means "cannot"
            errors[identity] = float("inf")
    config = model._module.config if model._is_bridge else None
    window = getattr(config, "sliding_window", None) or getattr(config, "window_size", None) or float("inf")
    return Abilities(errors, TOLERANCES[model.dtype], norms, window)


@dataclass
class _Checks:
    model: Model
    ids: Tensor
    logits: Tensor
    norms: tuple[str, ...]

    def _layers(self, *sites: str) -> Iterable[tuple[int, list[Tensor]]]:
        seen: dict[Place, Tensor] = {}
        layers = range(self.model.n_layers)
        self.model._run(self.ids, record(seen, ((site, layer) for site in sites for layer in layers)))
        return ((layer, [seen[site, layer][0].float() for site in sites]) for layer in layers)

    def causal(self) -> float:
        return relative_error(self.model._run(self.ids[:, :3], logits_at=[2]), self.logits[:, 2:3])

    def heads(self) -> float:
        """The heads' contributions, with the bias, sum to the attention's output."""
        errors = []
        for layer, (z, total) in self._layers("z", "heads_sum"):
            weights = self.model._weights(layer)
            summed = einsum(z, weights.W_O, "token head d_head, head d_head d_model -> token d_model")
            errors.append(relative_error(summed + weights.b_O, total))
        return max(errors)

    def tokens(self) -> float:
        """The source tokens' values, weighted by the pattern, sum to each head's output."""
        formula = "head query key, key head d_head -> query head d_head"
        return max(
            relative_error(einsum(pattern, per_query_head(v, self.model.n_heads), formula), z)
            for _, (pattern, v, z) in self._layers("pattern", "v", "z")
        )

    def activation(self) -> float:
        """The stored pre-activations give the MLP's activation."""
        errors = []
        for layer, (post, gate, *up) in self._layers("activation", *self.model._weights(0).mlp_inputs):
            active = self.model._weights(layer).activation(gate)
            errors.append(relative_error(active * up[0] if up else active, post))
        return max(errors)

    def propagation(self) -> float:
        """Pre-activations are affine in the attention's output once the norms' scales are frozen."""
        names, errors = tuple(self.model._weights(0).mlp_inputs), []
        for layer, (before, attention, *rest) in self._layers("resid_pre", "heads_sum", *names, *self.norms):
            weights, scales = (
                self.model._weights(layer),
                dict(zip(self.norms, rest[len(names) :], strict=True)),
            )
            stream = attention
            for norm in ("ln1_post", "ln2"):
                stream = stream + before if norm == "ln2" else stream
                if norm in scales:
                    gain, centres = weights.norms((norm,))
                    if centres and len(scales) > 1:
                        return float("inf")  # centring between two gains does not fold into one
                    stream = (stream - centres * stream.mean(-1, keepdim=True)) * gain / scales[norm]
            for weight, actual in zip(weights.mlp_inputs.values(), rest, strict=False):
                # Differences between tokens leave the biases out.
                errors.append(relative_error(stream.diff(dim=0) @ weight.float(), actual.diff(dim=0)))
        return max(errors)

    def patches(self) -> float:
        """Given this text's states, at the input or in every sublayer, another text behaves as this one."""
        layers, other = range(self.model.n_layers), self.ids.flip(1)
        sublayers = [(site, layer) for site in ("attn", "mlp") for layer in layers]
        ends = [("resid_pre", 0), ("resid", layers[-1])]
        own, seen = dict[Place, Tensor](), dict[Place, Tensor]()
        self.model._run(self.ids, record(own, sublayers + ends))
        self.model._run(other, record(seen, ends))

        def patched(places: list[Place]) -> Tensor:
            return self.model._run(other, {place: functools.partial(own.get, place) for place in places})

        last = own[ends[1]]
        through_sublayers = patched(sublayers) - seen[ends[0]] + own[ends[0]]
        return max(
            relative_error(found, last) for found in (patched(ends[:1]), patched(ends[1:]), through_sublayers)
        )

    def additive(self) -> float:
        """A block adds its two sublayers' outputs to the residual stream."""
        states = self._layers("resid_pre", "attn", "mlp", "resid")
        return max(relative_error(before + attn + mlp, after) for _, (before, attn, mlp, after) in states)

    def prefix(self) -> float:
        """A shared prefix's keys and values stand in for running it."""
        past = Past()
        self.model._run(self.ids[:, :3], past=past)
        found = self.model._run(self.ids[:, 3:].expand(2, -1), past=past, logits_at=[-1])
        return relative_error(found[1], self.logits[0, -1:])

    def packing(self) -> float:
        """Two endings packed into one sequence, resumed from a middle layer, equal the plain pass."""
        past, seen, layer = Past(), dict[Place, Tensor](), self.model.n_layers // 2
        self.model._run(self.ids, record(seen, [("resid_pre", layer)]), past=past)
        n = self.ids.shape[1]
        positions, ending = torch.tensor([n - 1, n - 3, n - 2]), torch.tensor([0, 1, 1])
        earlier = torch.arange(n) < torch.tensor([n - 1, n - 3, n - 3])[:, None]
        own = (ending[:, None] == ending) & (positions[:, None] >= positions)
        found = self.model._run(
            torch.zeros(1, 3, dtype=torch.long),
            past=past,
            positions=positions,
            visible=torch.cat([earlier, own], dim=1),
            resume=(layer, seen["resid_pre", layer][:, positions]),
            logits_at=[0, 2],
        )
        return relative_error(found, self.logits[:, [n - 1, n - 2]])
