"""A TransformerLens model behind one way to run it."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

import torch
import xxhash
from jaxtyping import Bool, Float, Int
from torch import Tensor
from transformers import DynamicCache

from relrecall.errors import RelrecallError
from relrecall.models.kernels import Forwards, fast_forwards, only_at, replaced
from relrecall.models.tokenizer import Tokenizer

if TYPE_CHECKING:
    from relrecall.models.identities import Abilities
    from relrecall.models.weights import LayerWeights

SITES = {
    "position": "hook_pos_embed",
    "resid_pre": "hook_resid_pre",
    "resid": "hook_resid_post",
    "attn": "hook_attn_out",
    "mlp": "hook_mlp_out",
    "z": "attn.hook_z",
    "v": "attn.hook_v",
    "scores": "attn.hook_attn_scores",
    "pattern": "attn.hook_pattern",
    "heads_sum": "attn.hook_out",
    "gate": "mlp.hook_pre",
    "up": "mlp.hook_pre_linear",
    "activation": "mlp.hook_post",
    "ln1_post": "ln1_post.hook_scale",
    "ln2": "ln2.hook_scale",
}
_TRUSTED_HOOK_OWNERS = {"transformers", "transformer_lens", "accelerate", "relrecall"}
Place = tuple[str, int]  # a key of SITES, and a layer
Hook = Callable[[Tensor], Tensor | None]
Hooks = Mapping[Place, Hook]


class _Stopped(Exception):
    """Carries an activation out of a forward pass that need go no further."""


def _stop(activation: Tensor) -> None:
    raise _Stopped(activation)


class Past(DynamicCache):
    """Keys and values that one pass records and later passes, of any batch size, read but never extend."""

    recorded = False

    def update(self, keys: Tensor, values: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
        if not self.recorded:
            return super().update(keys, values, layer_idx, *args, **kwargs)
        layer = self.layers[layer_idx]
        return tuple(
            torch.cat([old.expand(len(new), -1, -1, -1), new], dim=2)
            for old, new in ((layer.keys, keys), (layer.values, values))
        )


class Model:
    """A language model ready for analysis. `lens` is its TransformerBridge or HookedTransformer."""

    def __init__(
        self, lens: Any, tokenizer: Tokenizer, name: str, *, trust_remote_code: bool = False
    ) -> None:
        self.lens = lens
        self.tokenizer = tokenizer
        self.name = name
        self.n_layers: int = lens.cfg.n_layers
        self.n_heads: int = lens.cfg.n_heads
        self.d_head: int = lens.cfg.d_head
        self.d_model: int = lens.cfg.d_model
        self._trust_remote_code = trust_remote_code
        self._is_bridge = hasattr(lens, "original_model")
        self._embeddings: Tensor = lens.W_E
        self._points = dict(lens.hook_dict)
        self._torch_hooks = [
            h for m in self._module.modules() for h in (m._forward_hooks, m._forward_pre_hooks)
        ]
        self._fingerprints: dict[str, str] = {}

    def __repr__(self) -> str:
        return (
            f"Model({self.name}: {self.n_layers} layers, {self.n_heads} heads, {self.dtype}, {self.device})"
        )

    @property
    def device(self) -> torch.device:
        return self._embeddings.device

    @property
    def dtype(self) -> str:
        return str(self._embeddings.dtype).removeprefix("torch.")

    @property
    def _settings(self) -> dict[str, Any]:
        return {"model": self.name, "dtype": self.dtype}

    @functools.cached_property
    def _abilities(self) -> "Abilities":
        from relrecall.models.identities import measure_abilities

        return measure_abilities(self)

    def _weights(self, layer: int) -> "LayerWeights":
        from relrecall.models.weights import LayerWeights

        return LayerWeights(self.lens.blocks[layer], self.lens.cfg)

    def _has(self, site: str) -> bool:
        return self._point((site, 0)) is not None

    def _fingerprint(self) -> str:
        """A hash of the configuration and every weight, which follows edits made in place."""
        self._require_no_hooks()
        weights = [weight.detach() for weight in self._module.parameters()]
        # Sums are taken on the device, which spares a GPU the copy while nothing has changed.
        state = str([(w._version, w.data_ptr(), w.sum(dtype=torch.float32).item()) for w in weights])
        if state not in self._fingerprints:
            digest = xxhash.xxh3_128(self._configuration().encode())
            for weight in weights:
                digest.update(f"{weight.dtype}{weight.shape}".encode())
                digest.update(weight.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
            self._fingerprints = {state: digest.hexdigest()}
        return self._fingerprints[state]

    def _run(
        self,
        tokens: Int[Tensor, "batch token"] | Sequence[Sequence[int]],
        hooks: Hooks | None = None,
        *,
        logits_at: Sequence[int] = (),
        past: Past | None = None,
        positions: Int[Tensor, " token"] | None = None,
        visible: Bool[Tensor, "token key"] | None = None,
        resume: tuple[int, Float[Tensor, "batch token d_model"]] | None = None,
        until: Place | None = None,
        plain: bool = False,
        gradient: bool = False,
    ) -> Float[Tensor, "batch kept vocab"]:
        """One forward pass, which unembeds only `logits_at`; with none, it stops at `until`,
        by default the last residual, and returns that.

        `past`, `positions`, `visible` and `resume` (a layer and the residual that enters it) need
        `_abilities.packing`. `plain` leaves every module its own arithmetic.
        """
        self._require_no_hooks()
        ids = torch.as_tensor(tokens, device=self.device)
        options: dict[str, Any] = {}
        if past is not None:
            options["past_key_values"] = past
        elif self._is_bridge:
            options["use_cache"] = False
        if positions is not None:
            options["position_ids"] = positions.to(self.device).expand(ids.shape)
        if visible is not None:
            dtype = self._embeddings.dtype
            mask = torch.zeros(visible.shape, dtype=dtype).masked_fill(~visible, torch.finfo(dtype).min)
            options["attention_mask"] = mask.to(self.device).expand(len(ids), 1, -1, -1)
        kept = torch.tensor([place % ids.shape[1] for place in logits_at], dtype=torch.long)
        trims_itself = self._is_bridge and not plain
        if logits_at and trims_itself:
            options["logits_to_keep"] = kept

        if self.lens.training:
            self.lens.eval()
        with ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(gradient))
            stack.enter_context(replaced({} if plain else self._fast_forwards))
            if resume is not None:
                stack.enter_context(replaced(self._skipping(*resume) | self._trimming(kept, ids.shape)))
            stack.enter_context(self._hooked(hooks or {}))
            if not logits_at:  # the 3.9 bridge's stop_at_layer would still unembed
                stack.enter_context(self._hooked({until or ("resid", self.n_layers - 1): _stop}))
            try:
                output = self.lens(ids, **options)
            except _Stopped as stopped:
                (output,) = stopped.args
        if past is not None:
            past.recorded = True
        if logits_at and not (trims_itself and output.shape[1] == len(kept)):
            output = output[:, kept]
        return self._finite(output.to(self.device, torch.float32))

    def _embed(self, ids: Sequence[int]) -> Float[Tensor, "token d_model"]:
        """Embeddings as the first block receives them (Gemma scales its own), less any learnt position."""
        added: list[Tensor] = []
        hooks = {("position", 0): added.append} if self._has("position") else {}
        embedded = self._run(torch.tensor(ids)[:, None], hooks, until=("resid_pre", 0))[:, 0]
        return embedded - added[0].reshape(-1, self.d_model)[0].to(embedded) if added else embedded

    def _require_no_hooks(self) -> None:
        attached = [hook for hooks in self._torch_hooks if hooks for hook in hooks.values()]
        owners = {
            str(getattr(getattr(hook, "func", hook), "__module__", "")).split(".")[0] for hook in attached
        }
        if owners - _TRUSTED_HOOK_OWNERS or any(point.fwd_hooks for point in self._points.values()):
            raise RelrecallError(
                "The model has hooks of its own, which packed batches and cached results would not respect. "
                "Remove them first: reset_hooks(including_permanent=True), or remove() on a torch hook's handle."
            )

    def _finite(self, values: Tensor) -> Tensor:
        if not all(map(torch.isfinite, torch.aminmax(values.detach()))):
            fix = "dtype='bfloat16' or 'float32'" if self.dtype == "float16" else "sound weights"
            raise RelrecallError(
                f"{self.name} gave NaN or infinite activations in {self.dtype}. Load it with {fix}."
            )
        return values

    def _point(self, place: Place) -> Any:
        site, layer = place
        if site == "position":
            return (
                self._points.get("hook_pos_embed")
                if self.lens.cfg.positional_embedding_type == "standard"
                else None
            )
        if site == "heads_sum" and not self._is_bridge:
            site = "attn"
        return self._points.get(f"blocks.{layer}.{SITES[site]}")

    @contextmanager
    def _hooked(self, hooks: Hooks) -> Iterator[None]:
        """Attach hooks for the length of the block. One that never fires is an error, not a null result."""
        silent = set(hooks)

        def attach(place: Place, point: Any) -> None:
            def call(activation: Tensor, hook: Any) -> Tensor | None:
                silent.discard(place)
                return hooks[place](activation)

            point.add_hook(call)
            handle = point.fwd_hooks[-1]
            stack.callback(point.fwd_hooks.remove, handle)
            stack.callback(handle.hook.remove)

        with ExitStack() as stack:
            for place in hooks:
                if (point := self._point(place)) is not None:
                    attach(place, point)
            yield
        if silent:
            site, layer = min(silent)
            raise RelrecallError(
                f"TransformerLens gives no blocks.{layer}.{SITES[site]} for {self.name}, and this analysis "
                "needs it. `relrecall check` lists what the model supports."
            )

    def _skipping(self, layer: int, residual: Tensor) -> Forwards:
        # The bridge's start_at_layer would still run the lower blocks.
        output = (residual,) if self._blocks_return_tuples else residual
        return dict.fromkeys(self.lens.blocks[:layer], lambda *args, **kwargs: output)

    def _trimming(self, kept: Tensor, shape: torch.Size) -> Forwards:
        """In the last block, a token that is not unembedded matters only for its key and value."""
        block = self.lens.blocks[-1]
        parts = (getattr(block, "mlp", None), getattr(block.attn, "q", None), getattr(block.attn, "o", None))
        return {
            module: functools.partial(only_at, kept, shape, self._fast_forwards[module])
            for part in parts
            if part is not None and len(kept)
            for module in part.modules()
            if module in self._fast_forwards
        }

    @functools.cached_property
    def _blocks_return_tuples(self) -> bool:
        outputs = []
        with self.lens.blocks[0].register_forward_hook(lambda block, args, output: outputs.append(output)):
            self._run([[0]], logits_at=[0])
        return isinstance(outputs[0], tuple)

    @functools.cached_property
    def _fast_forwards(self) -> Forwards:
        return fast_forwards(self._module)

    @property
    def _module(self) -> Any:
        return self.lens.original_model if self._is_bridge else self.lens

    def _configuration(self) -> str:
        config = self._module.config if self._is_bridge else self.lens.cfg
        incidental = ("name", "device", "dtype", "version", "architectures", "token", "output_", "use_cache")
        items = sorted(config.to_dict().items())
        return str([item for item in items if not any(word in item[0] for word in incidental)])
