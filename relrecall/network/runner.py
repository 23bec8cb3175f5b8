"""What the package's analyses use of a model: one way to run a pass, and what is known to be exact."""

import copy
import functools
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from relrecall.errors import RelrecallError, Unsupported, warn
from relrecall.network.editing.edits import (
    Ablate,
    AddLowRank,
    Edit,
    Hook,
    Replace,
    ScaleHeads,
    head_factors,
    tokens_of,
)
from relrecall.network.editing.patches import low_rank_patches, patches_of
from relrecall.network.editing.positions import Named, positions_of, token_in
from relrecall.network.editing.user_hooks import hook_patches
from relrecall.network.editing.writes import Write, writes_of
from relrecall.network.loading.fingerprint import unknown_code
from relrecall.network.loading.tracking import WEIGHTS_SETTINGS, Tracker
from relrecall.network.running.invariants import LONGEST_WHOLE, STATE_INVARIANTS, TOLERANCE, StateInvariants
from relrecall.network.running.passes import Output, Pass, Past, Patch, Path
from relrecall.network.running.places import Place
from relrecall.network.running.precision import ROUNDING
from relrecall.network.running.weights import LayerWeights, norm_names
from relrecall.runs.cache import content_key
from relrecall.runs.progress import progress
from relrecall.runs.resources import available_memory, readable_size
from relrecall.runs.transfers import download, upload

Value = TypeVar("Value")
FEWEST_SCORE_COPIES = 3  # before and after the mask, and the pattern
MODEL_SETTINGS = ("model", *WEIGHTS_SETTINGS, "attention_layers", "edits")
WITHOUT = {  # why an analysis is refused when an invariant fails
    "heads": "its heads' contributions do not sum to the attention's output",
    "tokens": "its attention pattern and values do not give each head's output",
    "activation": "it needs dense MLPs of one width, without experts, whose pre-activations give their activation",
    "propagation": (
        "its MLPs do not read their own layer's attention output through a norm and a known activation "
        "(those of parallel blocks do not)"
    ),
    "patches": "its residual stream does not follow from patches to its embeddings and its sublayers' outputs",
    "scores": "it ignores edits to its attention scores",
    "mask": "it ignores edits both to its attention scores and to its attention mask",
    "additive": "a block does not add its sublayers' outputs to the residual stream",
    "unembedding": "its logits do not follow from the last residual alone",
}
BROKEN_BY = {  # the invariants that fail where a state no longer follows from those before it
    "z": ("tokens",),
    "heads_sum": ("heads",),
    "attn": ("heads", "propagation"),
    **dict.fromkeys(["ln1_post", "ln2", "gate", "up"], ("propagation",)),
    "resid_mid": ("propagation", "additive"),
    "activation": ("activation",),
    "resid": ("additive",),
}


class Runner:
    """A model as it stands at the start of one analysis. It is made anew for each, so nothing in it goes stale."""

    def __init__(
        self,
        tracker: Tracker,
        name: str,
        edits: Sequence[Edit] = (),
        framing: Mapping[str, Any] | None = None,
    ) -> None:
        self.name, self.edits = name, tuple(edits)
        self.framing = framing or {}  # what `Model.with_framing` has bound
        self.tracker, self.network, self.invariants = tracker, tracker.network, tracker.invariants
        self.tokenizer = tracker.tokenizer
        self.n_layers, self.n_heads = self.network.n_layers, self.network.n_heads
        self.attention_layers = self.network.layers.attention  # those that have heads and a pattern
        self.d_head, self.d_model = self.network.d_head, self.network.d_model
        self.device, self.vocabulary = self.network.device, self.network.vocabulary
        self.compute_dtype = tracker.compute_dtype
        self._weight_hashes: dict[bool, str] = {}
        self.has_hooks = any(isinstance(edit, Hook) for edit in edits)
        self.head_factors = head_factors(edits, self.n_layers, self.n_heads)
        self.weights = [LayerWeights(self.network, layer) for layer in range(self.n_layers)]
        self.norm_names = norm_names(self.network)
        self.errors_under_edits: dict[str, float] = {}
        self.named_tokens = list(dict.fromkeys(token for edit in edits for token in tokens_of(edit)))
        self._edit_sets: dict[frozenset[Named], int] = {frozenset(): 0}
        self._found: dict[Hashable, list[int]] = {}
        self._unchecked: list[tuple[Tensor, str]] | None = None
        self.last_prefix: list[Any] = []  # at most one, for `Prefix`. Copies of this runner share it

    @property
    def unedited(self) -> "Runner":
        return (
            self._without_edits if self.edits else self
        )  # kept, `self` would be a cycle that holds the weights

    @functools.cached_property
    def _without_edits(self) -> "Runner":
        return Runner(self.tracker, self.name)

    def with_only(self, edits: Sequence[Edit]) -> "Runner":
        """The same weights with other edits. It leaves its checks for later if this one does."""
        runner = Runner(self.tracker, self.name, edits)
        runner._unchecked = self._unchecked
        return runner

    @property
    def settings(self) -> dict[str, Any]:
        edits = {"edits": self._edit_settings} if self.edits else {}
        is_hybrid = self.attention_layers and self.network.layers.recurrent
        layers = {"attention_layers": list(self.attention_layers)} if is_hybrid else {}
        return {"model": self.name} | self._weights_settings | layers | edits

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

    def edited(self, path: Path) -> tuple[int, ...]:
        """For each token that is run, a number for the set of edits that name it. The empty set's is 0."""
        numbers = [0] * len(path.ids)
        named_by: dict[int, set[Named]] = defaultdict(set)
        for token in self.named_tokens:
            for position in self.positions(token, path):
                named_by[position].add(token)
        for position, tokens in named_by.items():
            numbers[position] = self._edit_sets.setdefault(frozenset(tokens), len(self._edit_sets))
        return tuple(numbers)

    def warn_of_idle_edits(self, paths: Sequence[Path]) -> None:
        for token in self.named_tokens:
            if not any(self.positions(token, path) for path in paths):
                hint = " A text must stand there as whole words, in the same case." if _is_text(token) else ""
                warn(f"The edit that names {token!r} changes nothing here, as no prompt has that.{hint}")

    def warn_of_rounding(self, what: str) -> None:
        if self.compute_dtype != "float32":
            warn(
                f"In {self.compute_dtype}, rounding can move this model's log-probabilities by about "
                f"{self.invariants.logit_rounding:.2g}, so these {what} may be far from float32's. Before you publish "
                "them, load it without compute_dtype (--compute-dtype); dtype alone keeps the weights' size."
            )

    def run(self, step: Pass) -> Output:
        """The one way to run the model, with its edits in force."""
        width, past = len(step.tokens[0]), step.shortcuts.past
        length = width + (0 if past is None else past.get_seq_length())
        if step.shortcuts.resume is None:
            self.require_room(width, length)
        if step.shortcuts.packing is None:
            self.tracker.require_faithful_at(length)
        if self.has_hooks and step.mode == "fast":
            step = replace(step, mode="plain")
        output = self.network.run(
            step,
            self._patches(step.tokens, step.edited, step.shortcuts.past),
            in_float32=self.compute_dtype == "float32",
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

    def require_room(self, n_queries: int, n_keys: int) -> None:
        """Refuse a row whose attention scores cannot fit."""
        size = 4 * FEWEST_SCORE_COPIES * self.n_heads * n_queries * n_keys
        if n_queries > LONGEST_WHOLE and size > (free := available_memory(self.device)):
            raise RelrecallError(
                f"Here {n_queries:,} tokens must run at once, and their attention takes {readable_size(size)}, where "
                f"{self.device} has {readable_size(free)}. Only what comes before the first token that is read or "
                "changed runs in pieces, and not under a Hook, with fast=False, or on a model that cannot reuse a "
                "prefix. Put the long passage first, or shorten it."
            )

    def require_finite(self, values: Tensor) -> Tensor:
        fix = "Check its weights"
        if self.compute_dtype == "float16":
            fix = "Load it without compute_dtype, or with 'bfloat16'"
        self.require_true(
            torch.stack(torch.aminmax(values.detach())).isfinite().all(),
            f"{self.name} gave NaN or infinite activations in {self.compute_dtype}. {fix}"
            + (", and check its edits." if self.edits else "."),
        )
        return values

    def require_true(self, condition: Bool[Tensor, ""], otherwise: str) -> None:
        """Raise `otherwise` unless the condition holds: now, or within `without_waiting`, when that ends."""
        if self._unchecked is not None:
            self._unchecked.append((condition, otherwise))
        elif not condition:
            raise Unsupported(otherwise)

    def without_waiting(self, work: Callable[["Runner"], Value]) -> Value:
        """What `work` returns, on the CPU. Its checks and its results are fetched from the device together."""
        if self.device.type == "cpu":
            return work(self)
        deferring = copy.copy(self)
        deferring._unchecked = []
        values, checks = download((work(deferring), deferring._unchecked))
        for condition, otherwise in checks:
            self.require_true(condition, otherwise)
        return values

    def error(self, invariant: str) -> float:
        """An invariant's relative error, with the edits in force. For a Hook, see `measured_on`."""
        if self.has_hooks and invariant in ("prefix", "packing"):
            return math.inf
        if any(invariant in BROKEN_BY.get(site, ()) for site in _replaced_sites(self.edits)):
            return math.inf
        base_error = self.invariants.error(invariant)
        ablations = [edit for edit in self.edits if isinstance(edit, Ablate | ScaleHeads) and edit.heads]
        if invariant == "tokens" and any(edit.token is not None for edit in ablations):
            return math.inf  # the sample may lack that token
        may_be_broken = invariant == "tokens" and ablations and not self.has_hooks
        if may_be_broken and base_error <= TOLERANCE and invariant not in self.errors_under_edits:
            self.errors_under_edits |= self._state_invariants().errors([invariant], self.invariants.sample)
        return max(base_error, self.errors_under_edits.get(invariant, 0))

    def holds(self, invariant: str) -> bool:
        return self.error(invariant) <= TOLERANCE

    def require(self, invariant: str, what: str = "This analysis") -> None:
        if self.holds(invariant):
            return
        if self.unedited.holds(invariant):
            raise Unsupported(
                f"{what} would not be exact with the edits {list(self.edits)}: under them, {WITHOUT[invariant]}. "
                "Use the model without them, or a feature or analysis that they leave exact."
            )
        cause = self.invariants.causes.get(invariant, WITHOUT[invariant])
        raise Unsupported(
            f"{what} would not be exact on this model: {cause}. `relrecall check` lists what it supports."
        )

    def hiding_site(self, what: str = "This analysis") -> str:
        """Return the site at which a key is hidden from a query: the scores, or else the model's own mask."""
        site = self.invariants.hiding_site
        self.require(site, what)
        return site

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
        """For prompts of up to `length` tokens."""
        if length > self.network.longest_in_pieces or not self.holds("prefix"):
            return False
        return length <= self.window or self.holds("windowed_prefix")

    def can_pack(self, length: int, keys: int) -> bool:
        """For prompts of up to `length` tokens, in a sequence whose tokens attend over `keys` in all."""
        # GPT-Neo's window ignores positions, and so does the temperature that grows by LLaMA 4's chunks.
        counts_places = self.network.windows.keys() & {"window_size", "attention_chunk_size"}
        return (keys if counts_places else length) <= self.window and self.holds("packing")

    @property
    def window(self) -> float:
        return min(self.network.windows.values(), default=math.inf)

    def positions(self, token: Named, path: Path) -> list[int]:
        """The positions of a path that are named."""
        if not _is_text(token):
            return positions_of(token, path, self.tokenizer)
        # A text takes long to find, and a prompt is run in many variants.
        key = (token, path.prompt, path.target)
        if key not in self._found:
            self._found[key] = positions_of(token, path, self.tokenizer)
        return self._found[key]

    def _patches(self, tokens: Any, edited: Any = None, past: Past | None = None) -> list[Patch]:
        named: dict[Named, Tensor] = {}
        if self.named_tokens:
            if edited is None:
                edited = [self.edited(Path(tuple(ids))) for ids in torch.as_tensor(tokens).tolist()]
            edited = upload(edited, self.device)
            members = [[token in tokens for tokens in self._edit_sets] for token in self.named_tokens]
            is_named = upload(members, self.device)[:, edited if past is None else past.edited_with(edited)]
            named = dict(zip(self.named_tokens, is_named, strict=True))
        patches, width = [], len(tokens[0])
        for edit, writes in zip(self.edits, self._writes, strict=True):
            if isinstance(edit, Hook):
                at = None if edit.token is None else named[edit.token][:, -width:]
                patches += hook_patches(edit, at, self.network, self.invariants)
            elif isinstance(edit, AddLowRank):
                patches += low_rank_patches(edit)
            patches += patches_of(writes, named, width, self.network, self.require_true)
        return patches

    @functools.cached_property
    def _writes(self) -> list[list[Write]]:
        return [[] if isinstance(edit, Hook) else writes_of(edit, self.invariants) for edit in self.edits]

    def _state_invariants(self) -> StateInvariants:
        return StateInvariants(self.network, self._patches, self.head_factors)


def _is_text(named: Named) -> bool:
    return isinstance(token_in(named), str)


def _replaced_sites(edits: Sequence[Edit]) -> set[str]:
    sites = {edit.site for edit in edits if isinstance(edit, Replace)}
    return sites | {"activation" for edit in edits if isinstance(edit, Ablate) and edit.neurons}
