"""What the package's analyses use of a model: one way to run a pass, and what is known to be exact."""

import copy
import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from relrecall.errors import RelrecallError
from relrecall.models.editing.edits import Ablate, Edit, Hook, live_heads, needs_whole_prompts, patches_of
from relrecall.models.loading.fingerprint import unknown_code
from relrecall.models.loading.tracking import WEIGHTS_SETTINGS, Tracker
from relrecall.models.running.invariants import STATE_INVARIANTS, TOLERANCE, StateInvariants
from relrecall.models.running.passes import Output, Pass, Patch
from relrecall.models.running.places import Place
from relrecall.models.running.precision import ROUNDING
from relrecall.models.running.weights import LayerWeights, norm_names
from relrecall.runs.cache import content_key
from relrecall.runs.progress import progress

MODEL_SETTINGS = ("model", *WEIGHTS_SETTINGS, "edits")
WITHOUT = {  # why an analysis is refused when an invariant fails
    "heads": "its heads' contributions do not sum to the attention's output",
    "tokens": "its attention pattern and values do not give each head's output",
    "activation": "it needs a dense MLP whose pre-activations give its activation",
    "propagation": (
        "its MLPs do not read their own layer's attention output through a norm and a known activation "
        "(parallel blocks and mixtures of experts do not)"
    ),
    "patches": "a patched state does not take effect",
    "scores": "it ignores edits to its attention scores",
    "additive": "a block does not add its sublayers' outputs to the residual stream",
    "unembedding": "its logits do not follow from the last residual alone",
}


class Runner:
    """A model as it stands at the start of one analysis. It is made anew for each, so nothing in it goes stale."""

    def __init__(self, tracker: Tracker, name: str, edits: Sequence[Edit] = ()) -> None:
        self.name, self.edits = name, tuple(edits)
        self.tracker, self.network, self.invariants = tracker, tracker.network, tracker.invariants
        self.tokenizer = tracker.tokenizer
        self.n_layers, self.n_heads = self.network.n_layers, self.network.n_heads
        self.d_head, self.d_model = self.network.d_head, self.network.d_model
        self.device, self.vocabulary = self.network.device, self.network.vocabulary
        self.compute_dtype = tracker.compute_dtype
        self._weight_hashes: dict[bool, str] = {}
        self.has_hooks = any(isinstance(edit, Hook) for edit in edits)
        self.live_heads = live_heads(edits, self.n_layers, self.n_heads)
        self.weights = [LayerWeights(self.network, layer) for layer in range(self.n_layers)]
        self.norm_names = norm_names(self.network)
        self.errors_under_edits: dict[str, float] = {}

    @functools.cached_property
    def unedited(self) -> "Runner":
        return Runner(self.tracker, self.name) if self.edits else self

    @property
    def settings(self) -> dict[str, Any]:
        edits = {"edits": self._edit_settings} if self.edits else {}
        return {"model": self.name} | self._weights_settings | edits

    @functools.cached_property
    def _weights_settings(self) -> dict[str, Any]:
        return self.tracker.settings(self.hash_weights)

    @functools.cached_property
    def _edit_settings(self) -> list[dict[str, Any]]:
        return [edit.to_settings() for edit in self.edits]

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash of the weights, the options and the declared edits."""
        return content_key(self.hash_weights(with_buffers=True), self.compute_dtype, self._edit_settings)

    def hash_weights(self, *, with_buffers: bool) -> str:
        if with_buffers not in self._weight_hashes:
            self._weight_hashes[with_buffers] = self.tracker.hash_weights(with_buffers=with_buffers)
        return self._weight_hashes[with_buffers]

    @functools.cached_property
    def is_cacheable(self) -> bool:
        """Whether the fingerprint covers all that the model does."""
        return not self.has_hooks and not self.network.guarded(lambda _: unknown_code(self.network.module))

    @property
    def rounding(self) -> float:
        """The relative error that the model's arithmetic may give a whole pass."""
        return ROUNDING[self.compute_dtype]

    def run(self, step: Pass) -> Output:
        """The one way to run the model, with its edits in force."""
        if step.shortcuts.packing is None:
            self.tracker.require_faithful_at(len(step.tokens[0]))
        if self.has_hooks and step.mode == "fast":
            step = replace(step, mode="plain")
        output = self.network.run(
            step, self._patches(step.tokens), in_float32=self.compute_dtype == "float32"
        )
        if output.logits.numel():
            self.require_finite(output.logits)
        return output

    def embed(self, ids: Sequence[int]) -> Float[Tensor, "token d_model"]:
        """Embeddings as the first block receives them (Gemma scales its own), less any learnt position."""
        is_learnt = self.network.bridge.cfg.positional_embedding_type == "standard" and self.network.has(
            "hook_pos_embed"
        )
        places: list[Place] = [("resid_pre", 0), "hook_pos_embed"] if is_learnt else [("resid_pre", 0)]
        states = self.unedited.run(Pass(torch.tensor(ids)[:, None], record=places)).states
        embedded = self.require_finite(states["resid_pre", 0][:, 0].to(self.device, torch.float32))
        if is_learnt:
            return embedded - states["hook_pos_embed"].reshape(-1, self.d_model)[0].to(embedded)
        return embedded

    def require_finite(self, values: Tensor) -> Tensor:
        if not torch.stack(torch.aminmax(values.detach())).isfinite().all():
            fix = (
                "Load it with dtype='bfloat16' or 'float32'"
                if self.compute_dtype == "float16"
                else "Check its weights"
            )
            raise RelrecallError(
                f"{self.name} gave NaN or infinite activations in {self.compute_dtype}. {fix}"
                + (", and check its edits." if self.edits else ".")
            )
        return values

    def error(self, invariant: str) -> float:
        """An invariant's relative error, with the edits in force. For a Hook, see `measured_on`."""
        if any(map(needs_whole_prompts, self.edits)) and invariant in ("prefix", "packing"):
            return math.inf
        base_error = self.invariants.error(invariant)
        ablates_heads = any(isinstance(edit, Ablate) and edit.heads for edit in self.edits)
        may_be_broken = invariant == "tokens" and ablates_heads and not self.has_hooks
        if may_be_broken and base_error <= TOLERANCE and invariant not in self.errors_under_edits:
            self.errors_under_edits |= self._state_invariants().errors([invariant], self.invariants.sample)
        return max(base_error, self.errors_under_edits.get(invariant, 0))

    def holds(self, invariant: str) -> bool:
        return self.error(invariant) <= TOLERANCE

    def require(self, invariant: str, what: str = "This analysis") -> None:
        if self.holds(invariant):
            return
        if self.unedited.holds(invariant):
            raise RelrecallError(
                f"{what} would not be exact with the edits {list(self.edits)}: under them, {WITHOUT[invariant]}. "
                "Use the model without them, or a feature or analysis that they leave exact."
            )
        raise RelrecallError(
            f"{what} would not be exact on this model: {WITHOUT[invariant]}. `relrecall check` lists what it supports."
        )

    def measured_on(self, prompts: Sequence[Sequence[int]]) -> "Runner":
        """A Hook may act on one prompt and not on another, so its effect is measured at each one's last token."""
        names = [name for name in STATE_INVARIANTS if self.unedited.holds(name)] if self.has_hooks else []
        if not names:
            return self
        invariants, worst = self._state_invariants(), dict.fromkeys(names, 0.0)
        for ids in progress(list(dict.fromkeys(map(tuple, prompts))), "Checking the hooks"):
            errors = invariants.errors(names, ids, slice(-1, None))
            worst = {name: max(worst[name], errors[name]) for name in names}
        return self.knowing(worst)

    def knowing(self, errors: dict[str, float]) -> "Runner":
        runner = copy.copy(self)
        runner.errors_under_edits = dict(errors)
        return runner

    def can_reuse_prefix(self, length: int) -> bool:
        """For prompts of up to `length` tokens. Shortcuts are measured only within any attention window."""
        return length <= self.window and self.holds("prefix")

    def can_pack(self, length: int, keys: int) -> bool:
        """For prompts of up to `length` tokens, in a sequence whose tokens attend over `keys` in all."""
        counts_places = "window_size" in self.network.windows  # GPT-Neo's window ignores positions
        return (keys if counts_places else length) <= self.window and self.holds("packing")

    @property
    def window(self) -> float:
        return min(self.network.windows.values(), default=math.inf)

    def _patches(self, tokens: Any) -> list[Patch]:
        return [
            patch for edit in self.edits for patch in patches_of(edit, self.invariants.takes_effect, tokens)
        ]

    def _state_invariants(self) -> StateInvariants:
        return StateInvariants(self.network, self._patches, self.live_heads)
