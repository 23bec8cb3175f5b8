"""Keeping a TransformerLens model equal to the model given, which its owner may change at any time."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from relrecall.errors import RelrecallError
from relrecall.models.loading import fidelity, fingerprint, shadow_copies
from relrecall.models.loading.bridges import make_bridge
from relrecall.models.loading.fused import follow, fused_layers
from relrecall.models.running.hooks import HookWatch
from relrecall.models.running.invariants import SAMPLE_TEXT, Invariants
from relrecall.models.running.network import Network
from relrecall.models.running.tokenizer import MAX_PROMPT_TOKENS, Tokenizer
from relrecall.runs.threads import Guard

BEYOND_WINDOW = 24  # tokens, by which a check's prompt exceeds a window
WEIGHTS_SETTINGS = ("dtype", "revision", "compute_dtype", "base", "adapters")


@dataclass(frozen=True)
class Source:
    """A Hugging Face model, and how it was asked to be loaded."""

    model: Any
    name: str
    dtype: str | None = None
    device: torch.device | None = None

    def shadow_copy(self) -> Any:
        return shadow_copies.shadow_copy(self.model, self.dtype, self.device)


@dataclass
class Provenance:
    """What a result must record for the model to be loaded again, besides its name and type."""

    revision: str | None = None
    base: str | None = None  # of an adapter folder
    adapters: list[str] = field(default_factory=list)
    compute_dtype: str | None = None
    trust_remote_code: bool = False


class Tracker:
    """What a model and all its edited forms share. `refresh` is called once at the start of each analysis."""

    def __init__(
        self, given: Any, tokenizer: Tokenizer, provenance: Provenance, *, is_private: bool = False
    ) -> None:
        """`given` is a `Source` or a TransformerLens model. Nobody else can change a private source."""
        self.tokenizer, self.provenance = tokenizer, provenance
        self.fingerprints = fingerprint.Fingerprints()
        self.own_forward_error = 0.0
        self._guard = Guard()
        self._source = given if isinstance(given, Source) else None
        self._watch: _SourceWatch | None = None
        self._checked_length = 0
        if self._source is None:
            self._adopt(given)
        else:
            self._build(self._source, is_watched=not is_private)
        if is_private and not self._windows():
            self._source = None  # it would keep the old weights alive if the lens were moved

    def refresh(self) -> None:
        self.network.require_idle()
        self._guard.run(lambda _: self._refresh())

    @property
    def compute_dtype(self) -> str:
        needs_float32 = self.provenance.compute_dtype or self.provenance.adapters
        return "float32" if needs_float32 else self.network.dtype

    def settings(self, hash_weights: Callable[..., str]) -> dict[str, Any]:
        """What a result records of the weights. `hash_weights` is this class's, remembered for one analysis."""
        optional = {
            "compute_dtype": self.compute_dtype if self.compute_dtype != self.network.dtype else None,
            "base": self.provenance.base,
            "adapters": list(self.provenance.adapters),
        }
        always = {"dtype": self.network.dtype, "revision": self.provenance.revision}
        return always | {name: value for name, value in optional.items() if value}

    def hash_weights(self, *, with_buffers: bool) -> str:
        network = self.network
        return network.guarded(
            lambda _: self.fingerprints.of(network.module, network.config, with_buffers=with_buffers)
        )

    def current_tokenizer(self) -> Tokenizer:
        self.tokenizer = self.tokenizer.refreshed(self.network.bridge.cfg.n_ctx, self.network.vocabulary)
        return self.tokenizer

    def require_faithful_at(self, length: int) -> None:
        """A short sample cannot show whether a window is kept, so the first long prompt prompts a check."""
        passed = [window for window in self._windows() if self._checked_length <= window < length]
        if passed and self._source is not None:
            length = min(max(passed) + BEYOND_WINDOW, self.tokenizer.max_tokens)
            self._faithful_network(self._source, length)  # a fresh one, as ours may have been edited
            self._checked_length = length

    def _windows(self) -> list[int]:
        return [window for window in self.network.windows.values() if window < MAX_PROMPT_TOKENS]

    def _refresh(self) -> None:
        if self._source is not None and self._watch is not None:
            self._watch.warn_of_hooks()
            if self._watch.has_changed():
                self._require_lens_unedited(self._watch)
                self._build(self._source, is_watched=True)
        self.network.guarded(lambda _: self._follow_lens())

    def _follow_lens(self) -> None:
        follow(self._fused)
        if self._lens_state() != self._adopted_state:
            self._adopt(self.network.bridge)
        self.network.hook_watch.require_none()
        self.current_tokenizer()

    def _require_lens_unedited(self, watch: "_SourceWatch") -> None:
        has_edited_copies = any(layer.has_edited_copies for layer in self._fused)
        if self.network.guarded(lambda _: has_edited_copies or watch.lens_has_changed()):
            raise RelrecallError(
                "Both the Hugging Face model and model.lens were changed, and one change would be lost. "
                "Call load_model again, and edit only one of the two."
            )

    @torch.inference_mode(False)  # GxA needs gradients through these weights
    def _build(self, source: Source, *, is_watched: bool) -> None:
        shadow_copies.require_plain_weights(source.model, source.name)
        HookWatch(source.model.modules()).require_none()
        if self._watch is not None:
            self._watch.is_outdated = True  # in case of an interrupt before the new one stands
        network, self.own_forward_error = self._faithful_network(source, fidelity.COMPARED_TOKENS)
        self._adopt(network.bridge)
        self._checked_length = 0
        self.provenance.adapters = shadow_copies.active_adapters(source.model)
        self._watch = _SourceWatch(source.model, network) if is_watched else None

    @torch.inference_mode(False)
    def _faithful_network(self, source: Source, length: int) -> tuple[Network, float]:
        reference = shadow_copies.with_adapters_merged(source.shadow_copy())
        network = Network(
            make_bridge(shadow_copies.shadow_copy(reference), source.name, self.tokenizer.source)
        )
        follow(fused_layers(network))
        ids = _lengthened(self._sample(network), min(length, network.bridge.cfg.n_ctx))
        error = fidelity.require_faithful(network, reference, ids, source.name)
        if shadow_copies.active_adapters(source.model):
            error = max(
                error,
                fidelity.require_merged_alike(network, reference, source.shadow_copy(), ids, source.name),
            )
        return network, error

    def _adopt(self, lens: Any) -> None:
        network = Network(lens)
        fused = fused_layers(network)
        follow(fused)
        self.network, self._fused = network, fused
        self.invariants = Invariants(network, self._sample(network))
        self._adopted_state = self._lens_state()
        self.current_tokenizer()

    def _lens_state(self) -> list[Any]:
        """What the invariants were measured on."""
        network = self.network
        is_processed = getattr(network.bridge, "compatibility_mode", False)
        options = fingerprint.options(network.module, network.config)
        embeddings = network.bridge.W_E
        return [
            fingerprint.structure(network.module),
            options,
            is_processed,
            embeddings.shape,
            embeddings.dtype,
            embeddings.device,
        ]

    def _sample(self, network: Network) -> tuple[int, ...]:
        ids = self.tokenizer.encode(SAMPLE_TEXT).ids
        if self.tokenizer.base_vocabulary > network.vocabulary:
            raise RelrecallError(
                "The tokenizer has more tokens than the model. Give the model's own tokenizer=."
            )
        return ids


class _SourceWatch:
    """Notices the changes to a Hugging Face model that do not reach its twin through shared memory."""

    def __init__(self, model: Any, network: Network) -> None:
        self._model, self._network = model, network
        self.is_outdated = False
        self._shared = _addresses(model) & _addresses(network.module)
        self._source_state, self._lens_state = self._state_of_source(), self._state_of_lens()
        self._hook_watch = HookWatch(model.modules())

    def has_changed(self) -> bool:
        return self.is_outdated or self._state_of_source() != self._source_state

    def lens_has_changed(self) -> bool:
        structure, copies = self._state_of_lens()
        return structure != self._lens_state[0] or any(
            copies.get(name) != mark for name, mark in self._lens_state[1].items()
        )

    def warn_of_hooks(self) -> None:
        if self._hook_watch.has_foreign_hooks():
            warnings.warn(
                "Hooks that were added to the Hugging Face model after load_model do not act in relrecall. "
                "Give them as edits: model.with_edits(rr.Hook(name, fn)).",
                stacklevel=2,
            )

    def _state_of_source(self) -> list[Any]:
        places, copied = [], []
        for name, tensor in fingerprint.tensors(self._model):
            if _address(tensor) in self._shared:
                places.append((name, tensor.data_ptr(), tensor.shape, tensor.stride()))
            else:
                copied.append(tensor)
        options = fingerprint.options(self._model, self._model.config)
        structure, attributes = fingerprint.structure(self._model), fingerprint.own_attributes(self._model)
        return [structure, options, attributes, places, fingerprint.marks(copied)]

    def _state_of_lens(self) -> tuple[list[Any], dict[str, str]]:
        """Its modules, and those of its own weights that are not split from fused ones."""
        split = {id(tensor) for layer in fused_layers(self._network) for tensor in layer.copies()}
        copies = {
            name: fingerprint.mark(tensor)
            for name, tensor in self._network.module.named_parameters()
            if _address(tensor) not in self._shared and id(tensor) not in split
        }
        return fingerprint.structure(self._network.module), copies


def _address(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _addresses(module: torch.nn.Module) -> set[int]:
    return set(map(_address, module.parameters()))


def _lengthened(ids: Sequence[int], length: int) -> list[int]:
    """The sample, and then other tokens: in a text that repeats, attention to the wrong place hardly shows."""
    others = torch.randint(max(ids), (length,), generator=torch.Generator().manual_seed(0))
    return [*ids, *others.tolist()][:length]
