"""The invariants that the analyses rest on, each measured on a few tokens before its first use.

What fails is refused with its reason; a shortcut that fails is not taken. They are measured in float32
arithmetic whatever the weights' type, so that rounding cannot hide a fault.
"""

import functools
import math
import warnings
from collections.abc import Callable, Collection, Iterable, Sequence

import torch
from einops import einsum
from jaxtyping import Float
from torch import Tensor

from relrecall.errors import RelrecallError
from relrecall.network.running.layers import per_query_head
from relrecall.network.running.network import Absent, Network
from relrecall.network.running.passes import Output, Packing, Pass, Past, Patch, Resume, Shortcuts
from relrecall.network.running.places import ATTENTION_SITES, Place, every_layer, has_heads, hook_name
from relrecall.network.running.weights import LayerWeights, block_scales, norm_names, scales_to_the_end
from relrecall.runs.resources import batches, is_out_of_memory

TOLERANCE = 1e-3
SAMPLE_TEXT = "The capital of France is the city of Paris."
SAMPLE_TOKENS = 8
BEYOND_WINDOW = 24  # tokens, by which a check's prompt exceeds a window
LONGEST_WHOLE, PIECE_TOKENS = 1024 + BEYOND_WINDOW, 256  # a longer check runs in pieces
LIKELY_TOKENS = 10
UNCAPPED_LOGIT = 2.0**-14  # so small that a soft cap leaves it as it is
ROUNDING_ALLOWANCE = 2  # for other prompts than the sample, and for the rounding of the weights themselves
STATE_INVARIANTS = ("heads", "tokens", "activation", "propagation")  # those that an edit can break
States = dict[str, Tensor]  # one layer's, by site, without the batch axis


def relative_error(found: Tensor, expected: Tensor) -> float:
    expected = expected.float()
    error = float((found.to(expected) - expected).norm() / expected.norm().clamp_min(1e-20))
    return math.inf if math.isnan(error) else error


def worst_token_error(found: Float[Tensor, "token ..."], expected: Float[Tensor, "token ..."]) -> float:
    """Token by token, as the first one's states are often a hundred times the others'."""
    expected = expected.float().flatten(1)
    errors = (found.to(expected).flatten(1) - expected).norm(dim=1) / expected.norm(dim=1).clamp_min(1e-20)
    return float(errors.nan_to_num(math.inf, math.inf).max())


class StateInvariants:
    """How the states within a layer follow from each other, with some edits in force."""

    def __init__(
        self,
        network: Network,
        edits: Callable[[Sequence[Sequence[int]]], Sequence[Patch]] = lambda tokens: (),
        head_factors: Float[Tensor, "layer head"] | None = None,
    ) -> None:
        self._network, self._edits, self._head_factors = network, edits, head_factors
        self._weights = [LayerWeights(network, layer) for layer in range(network.n_layers)]

    def errors(
        self, names: Collection[str], ids: Sequence[int], tokens: slice = slice(None)
    ) -> dict[str, float]:
        """The named invariants' errors at some `tokens` of a prompt, from one pass."""
        every, attention = range(self._network.n_layers), self._network.layers.attention
        layers = {name: every if name == "activation" else attention for name in names}
        places = {(site, layer) for name in names for site in self._sites(name) for layer in layers[name]}
        step = Pass([ids], record=sorted(places), mode="plain")
        recorded = self._network.run(step, self._edits([ids]), in_float32=True).states
        states: list[States] = [{} for _ in every]
        for site, layer in places:
            # On a split model, a block's input is seen before it moves to the block's device.
            states[layer][site] = recorded[site, layer][0].to(self._weights[layer].device, torch.float32)
        return {
            name: max(getattr(self, f"_{name}")(layer, states[layer], tokens) for layer in layers[name])
            for name in names
        }

    def _sites(self, name: str) -> list[str]:
        if name == "heads":
            return ["z", "heads_sum"]
        if name == "tokens":
            return ["z", "pattern", "v", *self._network.having("z_gate")]
        inputs = list(self._weights[0].mlp_inputs)
        if name == "activation":
            return [*inputs, "activation"]
        return [*inputs, "resid_pre", "heads_sum", *norm_names(self._network)]

    def _heads(self, layer: int, states: States, tokens: slice) -> float:
        """The heads' contributions, with the bias, sum to the attention's output."""
        weights = self._weights[layer]
        if states["z"].shape[1] != self._network.n_heads:
            return math.inf
        summed = einsum(
            states["z"][tokens], weights.W_O, "token head d_head, head d_head d_model -> token d_model"
        )
        return worst_token_error(summed + weights.b_O, states["heads_sum"][tokens])

    def _tokens(self, layer: int, states: States, tokens: slice) -> float:
        """The source tokens' values, weighted by the pattern, sum to the output of each head that is not zeroed."""
        values = per_query_head(states["v"], self._network.n_heads)
        z = einsum(
            states["pattern"][:, tokens], values, "head query key, key head d_head -> query head d_head"
        )
        if "z_gate" in states:
            z = z * states["z_gate"][tokens]
        if self._head_factors is not None:
            z = z * self._head_factors[layer, :, None].to(z)
        return worst_token_error(z, states["z"][tokens])

    def _activation(self, layer: int, states: States, tokens: slice) -> float:
        """The stored pre-activations give the MLP's activation."""
        activation = self._weights[layer].activation(states["gate"][tokens])
        if "up" in states:
            activation = activation * states["up"][tokens]
        return worst_token_error(activation, states["activation"][tokens])

    def _propagation(self, layer: int, states: States, tokens: slice) -> float:
        """Pre-activations are affine in the attention's output once the norms' scales are frozen."""
        weights = self._weights[layer]
        norms = weights.norms
        if len(norms) > 1 and weights.joint_norm.centres:
            return math.inf  # centring between two gains does not fold into one
        stream = states["heads_sum"]
        if "ln1_post" in norms:
            stream = norms["ln1_post"](stream) / states["ln1_post"]
        stream = weights.attention_scale * stream + states["resid_pre"]
        if "ln2" in norms:
            stream = norms["ln2"](stream) / states["ln2"]
        # The difference from the first token leaves the biases out.
        change = (stream[1:] - stream[0])[tokens]
        return max(
            worst_token_error(change @ weight.float(), (states[name][1:] - states[name][0])[tokens])
            for name, weight in weights.mlp_inputs.items()
        )


class Invariants:
    """Every invariant of a model without edits."""

    def __init__(self, network: Network, sample: Sequence[int]) -> None:
        self._network = network
        self.sample = tuple(sample[:SAMPLE_TOKENS])
        self._ids = torch.tensor([self.sample])
        self._errors: dict[str, float] = {}
        self.causes: dict[str, str] = {}  # of those that could not be measured, where it is known
        self._effective: dict[Place, bool] = {}
        self._shapes: dict[Place, tuple[int, ...]] = {}
        self.n_layers, self.attention_layers = network.n_layers, network.layers.attention

    def error(self, name: str) -> float:
        """The relative error; infinite where it could not be computed."""
        if name not in self._errors:
            self._network.guarded(lambda _: self._network.hook_watch.require_none())
            try:
                self._errors[name] = self._measure(name)
            except Exception as error:  # an unfamiliar architecture may fail in any way; each means "cannot"
                # `causal` takes plain passes alone, so a failure there is the model's and must show.
                if is_out_of_memory(error) or name == "causal":
                    raise
                if isinstance(error, Absent):
                    self.causes[name] = error.cause
                self._errors[name] = math.inf
        return self._errors[name]

    def takes_effect(self, place: Place) -> bool:
        """Whether the model reads back a changed state. Some hook points show only a copy."""

        def spoil(state: Tensor) -> Tensor:
            return torch.full_like(state, torch.nan) if state.is_floating_point() else state.flip(-1)

        if isinstance(place, tuple):
            place = (place[0], self._network.layers.first_alike[place[1]])
        if place not in self._effective:
            with warnings.catch_warnings(action="ignore"):  # TransformerLens may warn of what this finds out
                untouched, spoilt = (
                    self._network.run(Pass(self._ids, [patch], logits_at=[-1], mode="plain")).logits
                    for patch in (Patch(place, torch.clone), Patch(place, spoil))
                )
            self._effective[place] = not torch.equal(untouched, spoilt)
        return self._effective[place]

    def slots(self, site: str, layers: Iterable[int]) -> dict[int, int]:
        """Those of some layers in which a site holds anything, each with its place among them all."""
        return {
            layer: slot
            for slot, layer in enumerate(layers)
            if layer in self.attention_layers or not has_heads(site)
        }

    def shape(self, *places: tuple[str, int]) -> tuple[int, ...]:
        """The shape of one token's state, which the places must share. Attention has a single key here."""
        network = self._network
        for site, layer in places:
            if (site, layer) in self._shapes:
                continue
            if site in ("resid_pre", "resid", "attn", "mlp"):
                self._shapes[site, layer] = (network.d_model,)
            elif site in ("z", *ATTENTION_SITES):
                self._shapes[site, layer] = (network.n_heads, network.d_head if site == "z" else 1)
            else:
                alike = (site, network.layers.first_alike[layer])
                if alike not in self._shapes:
                    self._shapes[alike] = tuple(
                        self._run(Pass(self._ids, record=[alike])).states[alike].shape[2:]
                    )
                self._shapes[site, layer] = self._shapes[alike]
        if len(shapes := {self._shapes[place] for place in places}) > 1:
            raise RelrecallError(
                f"The size of {hook_name(places[0]).split('.', 2)[2]} differs among these layers. Take one at a time."
            )
        return shapes.pop()

    @property
    def hiding_site(self) -> str:
        """Where a key is hidden from a query: in the scores, or else in the model's own mask."""
        return "scores" if self.error("scores") <= TOLERANCE else "mask"

    @property
    def carries_midpoint(self) -> bool:
        """Whether a change between a block's sublayers can be made to reach its output."""
        network = self._network
        is_additive = max(map(self.error, ("midpoint", "additive"))) <= TOLERANCE
        return not network.wraps_module or (is_additive and network.layers.ends_with_mlp)

    @functools.cached_property
    def logit_rounding(self) -> float:
        """How far the weights' own precision may move a likely token's log-odds, in nats."""
        rounded = self._network.run(Pass(self._ids, logits_at=range(len(self.sample)))).logits[0]
        exact = self._plain_logits()
        likely = exact.topk(LIKELY_TOKENS).indices
        errors = (rounded.log_softmax(-1) - exact.log_softmax(-1)).gather(1, likely)
        return ROUNDING_ALLOWANCE * float(errors.abs().max())

    @functools.cached_property
    def logit_scale(self) -> float:
        """The factor on the unembedding's output, as Cohere and Granite have one."""
        if not self._network.has("unembed.hook_out"):
            return 1.0
        small = Patch("unembed.hook_out", lambda logits: torch.full_like(logits, UNCAPPED_LOGIT))
        logits = self._run(Pass(self._ids, [small], logits_at=[0], mode="plain")).logits
        return float(f"{float(logits[0, 0, 0]) / UNCAPPED_LOGIT:.6g}")

    def _measure(self, name: str) -> float:
        layers = self._network.layers
        if name in ("heads", "tokens", "scores", "mask") and not layers.attention:
            raise Absent(("pattern", 0))
        if name in ("activation", "propagation") and not self._has_alike_dense_mlps():
            return math.inf
        # A recurrent state is not among the keys and values, and a resumed pass would lack those that are shared.
        if (name in ("prefix", "packing") and layers.recurrent) or (
            name == "packing" and layers.shares_values
        ):
            return math.inf
        if name in STATE_INVARIANTS:
            return StateInvariants(self._network).errors([name], self.sample)[name]
        return self._hiding(name) if name in ("scores", "mask") else getattr(self, f"_{name}")()

    def _has_alike_dense_mlps(self) -> bool:
        network = self._network
        shapes = {LayerWeights(network, layer).mlp_inputs["gate"].shape for layer in range(network.n_layers)}
        return len(shapes) == 1 and not network.layers.experts

    def _run(self, step: Pass) -> Output:
        return self._network.run(step, in_float32=True)

    def _plain_logits(self) -> Float[Tensor, "token vocab"]:
        """Never kept, as the weights may be edited between two measurements."""
        return self._run(Pass(self._ids, logits_at=range(len(self.sample)), mode="plain")).logits[0]

    def _logit_error(self, found: Float[Tensor, "kept vocab"], tokens: Sequence[int]) -> float:
        """Softmax ignores a common shift, which in GPT-2 is far larger than the rest."""
        expected = self._plain_logits()[list(tokens)]
        return worst_token_error(found - found.mean(-1, True), expected - expected.mean(-1, True))

    def _causal(self) -> float:
        return self._logit_error(self._run(Pass(self._ids[:, :3], logits_at=[2])).logits[0], [2])

    def _patches(self) -> float:
        """Given this text's states, at the input or in every sublayer, another text behaves as this one."""
        n_layers, other_ids = self._network.n_layers, self._ids.flip(1)
        sublayers = [place for site in self._sublayers for place in every_layer(site, n_layers)]
        first, last = ("resid_pre", 0), ("resid", n_layers - 1)
        inputs = [first, *filter(self._network.has, every_layer("layer_input", n_layers))]
        states = self._run(Pass(self._ids, record=[*sublayers, *inputs, last])).states

        def patched(places: Sequence[Place]) -> dict[Place, Tensor]:
            patches = [Patch(place, functools.partial(_instead, states[place])) for place in places]
            recorded = self._run(Pass(other_ids, patches, record=[first, last])).states
            return {place: state.cpu() for place, state in recorded.items()}

        by_sublayers = patched(sublayers)
        of_embedding = scales_to_the_end(self._network)[0].cpu() * (states[first].cpu() - by_sublayers[first])
        endings = (by_sublayers[last] + of_embedding, patched(inputs)[last])
        from_last = Pass(other_ids, [Patch(last, functools.partial(_instead, states[last]))], logits_at=[-1])
        return max(
            *(worst_token_error(ending[0], states[last][0]) for ending in endings),
            self._logit_error(self._run(from_last).logits[0], [-1]),
        )

    @property
    def _sublayers(self) -> list[str]:
        return ["attn", "mlp", *self._network.having("layer_embedding")]

    def _hiding(self, site: str) -> float:
        """A token that is hidden in the attention's scores, or in its mask, gets no attention."""

        def hide_first_token(scores: Tensor) -> Tensor:
            scores = scores.clone()
            scores[:, :, 1:, 0] = torch.finfo(scores.dtype).min
            return scores

        n_layers = self._network.n_layers
        patches = [Patch((site, layer), hide_first_token) for layer in self._network.layers.attention]
        if not self.takes_effect(patches[0].place):
            return math.inf
        patterns = self._run(Pass(self._ids, patches, record=every_layer("pattern", n_layers))).states
        leaked = max(float(pattern[:, :, 1:, 0].abs().max()) for pattern in patterns.values())
        if self.error("tokens") > TOLERANCE:  # then the values cannot confirm that this pattern is in use
            return leaked
        return max(
            leaked,
            StateInvariants(self._network, lambda tokens: patches).errors(["tokens"], self.sample)["tokens"],
        )

    def _additive(self) -> float:
        """A block adds its sublayers' outputs to the residual stream, and may then scale that."""
        layers, parts = range(self._network.n_layers), ("resid_pre", *self._sublayers)
        places = [(site, layer) for site in (*parts, "resid") for layer in layers]
        states = {
            place: state.cpu() for place, state in self._run(Pass(self._ids, record=places)).states.items()
        }
        sums = [torch.stack([states[site, layer][0] for site in parts]).sum(0) for layer in layers]
        scales = block_scales(self._network).cpu()
        return max(
            worst_token_error(scales[layer] * sums[layer], states["resid", layer][0]) for layer in layers
        )

    def _midpoint(self) -> float:
        """The state that `resid_mid` shows is the residual stream after the attention."""
        layers = range(self._network.n_layers)
        places = [(site, layer) for site in ("resid_pre", "attn", "resid_mid") for layer in layers]
        states = {
            place: state[0].cpu() for place, state in self._run(Pass(self._ids, record=places)).states.items()
        }
        return max(
            worst_token_error(states["resid_pre", layer] + states["attn", layer], states["resid_mid", layer])
            for layer in layers
        )

    def _unembedding(self) -> float:
        """The logits follow from the last residual alone."""
        n_layers = self._network.n_layers
        (residual,) = self._run(Pass(self._ids, record=[("resid", n_layers - 1)])).states.values()
        shortcuts = Shortcuts(resume=Resume(n_layers, residual[0, :, None]))
        logits = self._run(Pass(torch.zeros_like(self._ids.T), logits_at=[0], shortcuts=shortcuts)).logits
        return self._logit_error(logits[:, 0], range(len(self.sample)))

    def _prefix(self) -> float:
        """A shared prefix's keys and values stand in for running it."""
        past = Past()
        self._run(Pass(self._ids[:, :3], shortcuts=Shortcuts(past)))
        past.freeze()
        logits = self._run(
            Pass(self._ids[:, 3:].expand(2, -1), logits_at=[-1], shortcuts=Shortcuts(past))
        ).logits
        return self._logit_error(logits[1], [-1])

    def _windowed_prefix(self) -> float:
        """Beyond the widest window too, it does not matter where a prompt is cut into pieces."""
        network, context = self._network, self._network.bridge.cfg.n_ctx
        longest = min(context, network.longest_in_pieces)
        widest = max(window for window in network.windows.values() if window < longest)
        ids = lengthened(self.sample, int(min(widest + BEYOND_WINDOW, longest)))

        def last_logits(pieces: Sequence[Sequence[int]]) -> Tensor:
            past = Past()
            for piece in pieces[:-1]:
                self._run(Pass([piece], shortcuts=Shortcuts(past)))
            shortcuts = Shortcuts(past if len(pieces) > 1 else None)
            logits = self._run(Pass([pieces[-1]], logits_at=[-2, -1], shortcuts=shortcuts)).logits[0]
            return logits - logits.mean(-1, True)

        def cut(size: int) -> list[Sequence[int]]:
            return [*batches(ids[:-2], size), ids[-2:]]

        expected = last_logits([ids] if len(ids) <= LONGEST_WHOLE else cut(2 * PIECE_TOKENS))
        return worst_token_error(last_logits(cut(min(PIECE_TOKENS, len(ids) // 3))), expected)

    def _packing(self) -> float:
        """Two endings packed into one sequence, resumed from a middle layer, equal the plain pass."""
        past, layer, length = Past(), self._network.n_layers // 2, len(self.sample)
        (residual,) = self._run(
            Pass(self._ids, record=[("resid_pre", layer)], shortcuts=Shortcuts(past))
        ).states.values()
        past.freeze()
        # The last token on its own, and then the two before it.
        positions, starts = torch.tensor([-1, -3, -2]) + length, torch.tensor([-1, -3, -3]) + length
        sees_past = torch.arange(length) < starts[:, None]
        sees_packed = (starts[:, None] == starts) & (positions[:, None] >= positions)
        packing = Packing(positions[None], torch.cat([sees_past, sees_packed], dim=1)[None])
        shortcuts = Shortcuts(past, packing, Resume(layer, residual[:, positions]))
        logits = self._run(Pass([[0, 0, 0]], logits_at=[0, 2], shortcuts=shortcuts)).logits
        return self._logit_error(logits[0], [-1, -2])


def lengthened(ids: Sequence[int], length: int) -> list[int]:
    """Return `ids` and then other tokens: in a text that repeats, attention to the wrong place hardly shows."""
    others = torch.randint(max(ids), (length,), generator=torch.Generator().manual_seed(0))
    return [*ids, *others.tolist()][:length]


def _instead(new: Tensor, state: Tensor) -> Tensor:
    return new.clone()
