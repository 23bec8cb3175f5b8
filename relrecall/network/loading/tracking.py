"""Keeping a TransformerLens model equal to the model given, which its owner may change at any time."""

import functools
import gc
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from relrecall.errors import RelrecallError, warn
from relrecall.network.loading import fidelity, fingerprint, folders, shadow_copies
from relrecall.network.loading.bridges import make_bridge
from relrecall.network.loading.fused import SplitWeights
from relrecall.network.running.hooks import HookWatch
from relrecall.network.running.invariants import (
    BEYOND_WINDOW,
    LONGEST_WHOLE,
    SAMPLE_TEXT,
    TOLERANCE,
    Invariants,
    lengthened,
)
from relrecall.network.running.network import Network
from relrecall.network.running.passes import Pass
from relrecall.network.running.precision import in_full_precision, tf32_settings
from relrecall.network.running.tokenizer import Tokenizer
from relrecall.runs.resources import available_memory
from relrecall.runs.threads import Guard

SMALL_MODEL_BYTES = 10**7  # less is not worth a collection, which takes a fraction of a second
SHARE_FOR_KEYS = 0.75  # of the free memory. The rest is for the passes that make and read them
WEIGHTS_SETTINGS = ("dtype", "revision", "compute_dtype", "base", "adapters", "is_local", "weights", "tf32")


@dataclass
class Provenance:
    """Where a model came from, and how it was asked to be loaded."""

    location: str = ""  # a hub name or a path
    is_from_files: bool = False  # then nobody else holds the Hugging Face model
    revision: str | None = None
    base: str | None = None  # of an adapter that was loaded by name
    has_local_base: bool = False
    dtype: str | None = None
    device: torch.device | None = None
    compute_dtype: str = "float32"
    trust_remote_code: bool = False

    @functools.cached_property
    def name(self) -> str:
        """What results and messages call the model. It is never a path."""
        return folders.public_name(self.location)

    @functools.cached_property
    def is_local(self) -> bool:
        return bool(self.location) and folders.is_local(self.location)


class Tracker:
    """What a model and all its edited forms share. `refresh` is called once at the start of each analysis.

    A Hugging Face model, the source, runs as a bridge around a shadow copy. Most edits to its weights reach
    the bridge through shared memory. After any other change, the bridge is built again.
    """

    def __init__(self, given: Any, tokenizer: Tokenizer, provenance: Provenance) -> None:
        """`given` is a Hugging Face model or a TransformerLens one."""
        self.tokenizer = tokenizer
        self.provenance = provenance
        self.own_forward_error = 0.0
        self._guard = Guard()
        self._source: Any = None if hasattr(given, "hook_dict") else given
        self._adapters: list[str] = []
        self._checked_length = 0
        self._digests: dict[str, str] = {}  # by mark, which spares a GPU the copy of an unchanged weight
        if self._source is None:
            self._adopt(Network(given))
        else:
            self._build()
        self._stored_hash = self.hash_weights(with_buffers=True) if provenance.is_from_files else None
        if provenance.is_from_files and not self._windows():
            self._source = None  # it would keep the old weights alive if the bridge were moved

    def __del__(
        self, is_exiting: Callable[[], bool] = sys.is_finalizing
    ) -> None:  # by then, globals are gone
        if not is_exiting() and hasattr(self, "network"):
            size = self.network.weight_bytes
            vars(self).clear()
            _free_dropped_bridges(size)

    def refresh(self) -> None:
        self.network.require_idle()
        self._guard.run(lambda _: self._refresh())

    @property
    def compute_dtype(self) -> str:
        is_exact = self.provenance.compute_dtype == "float32" or self._adapters
        return "float32" if is_exact else self.network.dtype

    def settings(self, hash_weights: Callable[..., str]) -> dict[str, Any]:
        """Return what a result records of the weights. `hash_weights` is this class's, kept for one analysis."""
        current = hash_weights(with_buffers=True)
        is_local = self.provenance.is_local
        if is_local:
            folders.remember(self.provenance.location, shortened(current))
        name_tells_weights = current == self._stored_hash and not (is_local or self.provenance.has_local_base)
        optional = {
            "compute_dtype": self.compute_dtype if self.compute_dtype != self.network.dtype else None,
            "base": self.provenance.base,
            "adapters": list(self._adapters),
            "is_local": is_local,
            "weights": None if name_tells_weights else shortened(current),
        }
        always = {"dtype": self.network.dtype, "revision": self.provenance.revision}
        return (
            always
            | {name: value for name, value in optional.items() if value}
            | tf32_settings(self.network.device)
        )

    def hash_weights(self, *, with_buffers: bool) -> str:
        """Return a hash of the weights and options; then perhaps a dash, and one of what varies by machine."""
        portable, local = self.network.guarded(lambda _: self._hashes())
        return f"{portable}-{local}" if with_buffers else portable

    @property
    def source(self) -> Any:
        """The Hugging Face model, if it is still held."""
        return self._source

    def is_changed_through_lens(self) -> bool:
        """Whether the bridge has weights that neither its source nor its files have."""
        if self._stored_hash is not None:
            return self.hash_weights(with_buffers=False) != self._stored_hash.partition("-")[0]
        return self._source is None or self.network.guarded(lambda _: self._is_bridge_edited())

    def current_tokenizer(self) -> Tokenizer:
        self.tokenizer = self.tokenizer.refreshed(self.network.bridge.cfg.n_ctx, self.network.vocabulary)
        return self.tokenizer

    def _room(self) -> float:
        """How many tokens' keys and values fit in memory. A short prompt is left to try."""
        network, config = self.network, self.network.bridge.cfg
        width = (getattr(config, "n_key_value_heads", None) or network.n_heads) * network.d_head
        each = 2 * len(network.layers.attention) * width * getattr(torch, self.compute_dtype).itemsize
        free = sum(map(available_memory, network.devices))
        if network.device.type == "cpu":  # all of whose memory counts as available
            free -= network.weight_bytes
        return max(LONGEST_WHOLE, SHARE_FOR_KEYS * free // max(1, each))

    def require_faithful_at(self, length: int) -> None:
        """Repeat the check of loading at the first prompt beyond a window, which a short sample cannot test."""
        if self._source is None:
            return
        if passed := [window for window in self._windows() if self._checked_length <= window < length]:
            length = min(max(passed) + BEYOND_WINDOW, self.tokenizer.max_tokens)
            self._faithful_network(length)  # a fresh one, as ours may have been edited
            self._checked_length = length
            _free_dropped_bridges(self.network.weight_bytes)

    def _windows(self) -> list[int]:
        return [window for window in self.network.windows.values() if window < self.tokenizer.max_tokens]

    def _hashes(self) -> tuple[str, str]:
        _, options, weights, buffers = fingerprint.contents(self.network.module)
        marks = fingerprint.marks(weights + buffers)
        self._digests = {
            mark: mark if tensor.is_cpu else self._digests.get(mark) or fingerprint.digest(tensor)
            for mark, tensor in zip(marks, weights + buffers, strict=True)
        }
        digests = [self._digests[mark] for mark in marks]
        has_tf32 = tf32_settings(self.network.device).get("tf32", False)
        # Buffers are computed on loading, so their last bits can differ between machines.
        local = fingerprint.hash_of(digests[len(weights) :], has_tf32)
        return fingerprint.hash_of(options, digests[: len(weights)]), local

    def _refresh(self) -> None:
        network = self.network
        network.guarded(lambda _: self._split_weights.follow())
        if self._source is not None and not self.provenance.is_from_files:
            self._follow_source()
        if self.network is not network:
            del network
            _free_dropped_bridges(self.network.weight_bytes)
        elif network.guarded(lambda _: self._form()) != self._adopted_form:
            self._adopt(network.guarded(lambda _: Network(network.bridge)))
        self.network.guarded(lambda _: self.network.hook_watch.require_none())
        self.current_tokenizer().room = self._room()

    def _follow_source(self) -> None:
        if HookWatch(self._source.modules()).has_foreign_hooks():
            warn(
                "Hooks that were added to the Hugging Face model after load_model do not act in relrecall. "
                "Give them as edits: model.with_edits(rr.Hook(name, fn))."
            )
        if self._unshared_state(self._source) == self._source_state:
            return
        if self._source_state is not None and self.network.guarded(lambda _: self._is_bridge_edited()):
            raise RelrecallError(
                "Both the Hugging Face model and model.lens were changed, and one change would be lost. "
                "Call load_model again, and edit only one of the two."
            )
        self._build()

    def _is_bridge_edited(self) -> bool:
        return self._split_weights.are_edited() or self._unshared_bridge_state() != self._bridge_state

    @torch.inference_mode(False)  # GxA needs gradients through these weights
    def _build(self) -> None:
        shadow_copies.require_plain_weights(self._source, self.provenance.name)
        HookWatch(self._source.modules()).require_none()
        network, error = self._faithful_network(fidelity.COMPARED_TOKENS)
        self._source_state: list[Any] | None = None  # after an interrupt from here on, it is built again
        self._adopt(network)
        self.own_forward_error = error
        self._checked_length = 0
        self._adapters = shadow_copies.active_adapters(self._source)
        if not self.provenance.is_from_files:
            self._shared = set(map(_address, self._source.parameters()))
            self._shared &= set(map(_address, network.module.parameters()))
            self._bridge_state = network.guarded(lambda _: self._unshared_bridge_state())
            self._source_state = self._unshared_state(self._source)

    @torch.inference_mode(False)
    @in_full_precision()  # adapters are folded in by matrix products
    def _faithful_network(self, length: int) -> tuple[Network, float]:
        """Return a new bridge's network, and its error against the source on `length` tokens."""
        name = self.provenance.name
        reference = shadow_copies.shadow_copy(self._source, self.provenance.dtype, self.provenance.device)
        merged = shadow_copies.with_adapters_merged(shadow_copies.shadow_copy(reference))
        network = Network(make_bridge(merged, self.provenance.location, self.tokenizer.source))
        SplitWeights(network)  # which refuses a wrapped fused weight, with the cause
        ids = lengthened(self._sample(network), min(length, network.bridge.cfg.n_ctx))
        if network.device.type in fidelity.DOUBTED_DEVICES:
            reference = shadow_copies.shadow_copy(reference, device=torch.device("cpu"))
        in_pieces = (
            len(ids) > LONGEST_WHOLE
            and len(ids) <= network.longest_in_pieces
            and self.invariants.error("prefix") <= TOLERANCE
        )
        return network, fidelity.require_faithful(network, reference, ids, name, in_pieces=in_pieces)

    def _adopt(self, network: Network) -> None:
        sample = self._sample(network)
        step = Pass([sample[:2]], logits_at=[-1], mode="plain")
        fingerprint.ignore_what_a_pass_writes(network.module, lambda: network.run(step, in_float32=True))
        self._split_weights = network.guarded(lambda _: SplitWeights(network))
        self.network = network
        self.invariants = Invariants(network, sample)
        self._adopted_form = network.guarded(lambda _: self._form())
        self.current_tokenizer()

    def _form(self) -> list[Any]:
        """Return what the network and its invariants depend on, which is all but the tensors' values."""
        bridge = self.network.bridge
        code, options, _, _ = fingerprint.contents(self.network.module)
        is_processed = getattr(bridge, "compatibility_mode", False)
        return [code, options, is_processed, bridge.W_E.shape, bridge.W_E.dtype, bridge.W_E.device]

    def _unshared_state(self, model: nn.Module, without: Sequence[Tensor] = ()) -> list[Any]:
        """Return what changes with any edit to the source or the bridge that would not reach the other."""
        code, options, weights, buffers = fingerprint.contents(model)
        left_out = set(map(id, without))
        tensors = [tensor for tensor in weights + buffers if id(tensor) not in left_out]
        shared = [tensor for tensor in tensors if _address(tensor) in self._shared]
        own = [tensor for tensor in tensors if _address(tensor) not in self._shared]
        places = [(tensor.data_ptr(), tensor.shape, tensor.stride()) for tensor in shared]
        return [code, options, places, fingerprint.marks(own)]

    def _unshared_bridge_state(self) -> list[Any]:
        return self._unshared_state(self.network.module, without=self._split_weights.copies())

    def _sample(self, network: Network) -> tuple[int, ...]:
        if self.tokenizer.base_vocabulary > network.vocabulary:
            raise RelrecallError(
                "The tokenizer has more tokens than the model. Give the model's own tokenizer=."
            )
        return self.tokenizer.encode(SAMPLE_TEXT).ids


def shortened(weights_hash: str) -> str:
    """Return the form in which results record a hash of the weights with their buffers."""
    portable, local = weights_hash.split("-")
    return f"{portable[:8]}-{local[:4]}"


def _free_dropped_bridges(weight_bytes: int) -> None:
    """A bridge's modules refer to each other, so only the collector can free the weights that they hold."""
    if weight_bytes > SMALL_MODEL_BYTES:
        gc.collect()


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
