"""From a name, a folder or a loaded model to weights that can be run."""

import gc
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel

from relrecall.errors import RelrecallError, require_choice, require_text, warn
from relrecall.network.editing.edits import Edit
from relrecall.network.loading import folders, shadow_copies
from relrecall.network.loading.bridges import quietly
from relrecall.network.loading.hub import DECODERS_ONLY, Checkpoint, require_decoder
from relrecall.network.loading.shadow_copies import MORE_MEMORY
from relrecall.network.loading.tracking import Provenance, Tracker, shortened
from relrecall.network.runner import Runner
from relrecall.network.running.precision import ROUNDING, dtype_name, restore_embedding_scale
from relrecall.network.running.tokenizer import Tokenizer
from relrecall.runs.resources import is_out_of_memory


@torch.inference_mode(False)  # GxA needs gradients through these weights
def open_weights(
    model: str | os.PathLike[str] | torch.nn.Module,
    *,
    device: str | torch.device = "auto",
    dtype: str | torch.dtype | None = None,
    tokenizer: Any = None,
    trust_remote_code: bool = False,
    revision: str | None = None,
    compute_dtype: str | torch.dtype | None = None,
) -> Tracker:
    """The work of `load_model`, which explains the arguments."""
    provenance = Provenance(revision=revision, trust_remote_code=trust_remote_code)
    if dtype is not None:
        provenance.dtype = dtype_name(dtype)
        require_choice("dtype", provenance.dtype, ROUNDING)
    if compute_dtype is not None:
        provenance.compute_dtype = dtype_name(compute_dtype)
        require_choice("compute_dtype", provenance.compute_dtype, ROUNDING)
    if provenance.compute_dtype != "float32":
        if provenance.dtype not in (None, provenance.compute_dtype):
            raise RelrecallError(
                f"Arithmetic in {provenance.compute_dtype} needs weights of that type. Leave dtype out."
            )
        provenance.dtype = provenance.compute_dtype
    if revision is not None:
        require_text(revision=revision)

    try:
        with quietly():
            if isinstance(model, str | os.PathLike):
                module, tokenizer = _from_files(_name_or_folder(model), device, tokenizer, provenance)
            else:
                module, tokenizer = _from_memory(model, device, tokenizer, provenance)
            tracker = Tracker(module, Tokenizer(tokenizer, context=0), provenance)  # which learns the context
            runner = current_runner(tracker)
            is_causal = runner.holds("causal")
    except Exception as error:  # its class depends on the device and the file format
        if is_out_of_memory(error):
            halving = (
                "dtype='bfloat16' halves float32 weights. "
                if dtype_name(dtype or "float32") == "float32"
                else ""
            )
            raise RelrecallError(f"Out of memory while loading the model. {halving}{MORE_MEMORY}") from error
        raise
    if not is_causal:
        raise RelrecallError(f"{runner.name} lets later tokens change earlier ones. {DECODERS_ONLY}")
    has_folded_norms = str(runner.network.bridge.cfg.normalization_type).endswith("Pre")
    if has_folded_norms or getattr(runner.network.bridge, "compatibility_mode", False):
        warn(
            "This model's weights were processed by TransformerLens, which changes per-head contributions. "
            "For numbers that match the original model, load it by name or without processing."
        )
    return tracker


def reopen_weights(settings: Mapping[str, Any], *, trust_remote_code: bool = False) -> Tracker:
    """The weights that a result names."""
    options: dict[str, Any] = {"revision": settings.get("revision"), **precision_of(settings)}
    tracker = open_weights(folders.location_of(settings), trust_remote_code=trust_remote_code, **options)
    require_saved_weights(current_runner(tracker), settings)
    return tracker


def current_runner(
    tracker: Tracker, edits: Sequence[Edit] = (), framing: Mapping[str, Any] | None = None
) -> Runner:
    """It first takes up any change to the weights."""
    tracker.refresh()
    return Runner(tracker, tracker.provenance.name, edits, framing)


def precision_of(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options that repeat a result's arithmetic. It records `compute_dtype` only beside another `dtype`."""
    return {
        "dtype": settings.get("dtype"),
        "compute_dtype": settings.get("compute_dtype", settings.get("dtype")),
    }


def require_saved_weights(runner: Runner, settings: Mapping[str, Any]) -> None:
    """Refuse a model that was loaded by a result's name, but lacks the adapters or weights it had in memory."""
    if settings.get("adapters") and "adapters" not in runner.settings:
        raise RelrecallError(
            f"This needs {runner.name} with the adapter {settings['adapters']}, which is not stored under that name. "
            "Save the adapter to a folder and load that, or give the model itself, as in rr.load(path, model=...)."
        )
    if "weights" not in settings:
        return
    found = shortened(runner.hash_weights(with_buffers=True))
    if found.partition("-")[0] != settings["weights"].partition("-")[0]:
        raise RelrecallError(
            f"The stored {runner.name} differs from yours, which had other weights on disk or in memory (or ran "
            "under other library versions). Write yours to a folder with save_pretrained and load that, or give "
            "the model itself, as in rr.load(path, model=...)."
        )
    if found != settings["weights"]:
        warn(
            f"The stored {runner.name} has your weights, but other buffers. Another machine may round them otherwise. "
            "If you changed or cast them in memory, give the model itself, as in rr.load(path, model=...)."
        )


def _from_files(
    name: str, device: str | torch.device, tokenizer: Any, provenance: Provenance
) -> tuple[Any, Any]:
    """Return a Hugging Face model and its tokenizer, and complete `provenance`."""
    gc.collect()  # garbage, such as an old traceback, may still hold a model, whose weights would stand beside these
    placement = "auto" if device == "split" else _device(device)
    checkpoint = Checkpoint(name, provenance.revision, provenance.trust_remote_code).resolved()
    provenance.location = name
    provenance.is_from_files = True
    provenance.revision = checkpoint.revision
    base = checkpoint.base()
    model = (base or checkpoint).load(placement, provenance.dtype)
    provenance.dtype = None  # it has that type now, but for any weights that transformers keeps in float32
    if provenance.compute_dtype == "float32" or base is not None:  # an adapter computes in float32 too
        restore_embedding_scale(model)
    if tokenizer is None:
        tokenizer = (checkpoint if base is None or checkpoint.has_tokenizer() else base).tokenizer()
    if base is None:
        return model, tokenizer
    if base != checkpoint:
        provenance.base = folders.public_name(base.name) + (f"@{base.revision}" if base.revision else "")
        provenance.has_local_base = folders.is_local(base.name)
    return shadow_copies.inner_model(checkpoint.adapt(model, len(tokenizer))), tokenizer


def _from_memory(
    model: Any, device: str | torch.device, tokenizer: Any, provenance: Provenance
) -> tuple[Any, Any]:
    """Return a Hugging Face or TransformerLens model and its tokenizer, and complete `provenance`."""
    if (
        hasattr(model, "hook_dict")
        and device == "auto"
        and provenance.dtype in (None, dtype_name(model.W_E.dtype))
    ):
        name, dtype = model.eval().cfg.model_name, model.W_E.dtype
        # The tokenizer is read again, as TransformerLens makes its own add a BOS.
        tokenizer_home = Checkpoint(
            getattr(model.tokenizer, "name_or_path", name), None, provenance.trust_remote_code
        )
    else:
        model = shadow_copies.inner_model(model)
        name, dtype = _require_language_model(model), model.dtype
        tokenizer_home = None
        provenance.device = None if device == "auto" else _device(device)
    shadow_copies.require_plain_weights(getattr(model, "original_model", model), name)
    require_choice("dtype", provenance.dtype or dtype_name(dtype), ROUNDING)
    checkpoint = Checkpoint(name, provenance.revision, provenance.trust_remote_code)
    if provenance.revision is not None:  # a loaded model does not know its commit, unless the user states it
        checkpoint = checkpoint.resolved()
    provenance.location = name
    provenance.revision = checkpoint.revision
    return model, (tokenizer_home or checkpoint).tokenizer() if tokenizer is None else tokenizer


def _require_language_model(model: Any) -> str:
    """Return the name of a Hugging Face decoder with a head, and refuse anything else."""
    if not isinstance(model, PreTrainedModel):
        raise RelrecallError(
            "model must be a hub name, a folder, or a Hugging Face, PEFT or TransformerLens model. "
            "Move or cast a TransformerLens model yourself, and leave device and dtype out."
        )
    name = str(model.name_or_path or type(model).__name__)
    require_decoder(model.config, name)
    if model.get_output_embeddings() is None:
        raise RelrecallError(f"{name} has no language-model head. Load it with AutoModelForCausalLM.")
    return name


def _name_or_folder(model: str | os.PathLike[str]) -> str:
    folder = Path(model).expanduser()
    return str(folder.resolve()) if folder.is_dir() else os.fspath(model)


def _device(device: str | torch.device) -> torch.device:
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"  # MPS has given wrong numbers in silence
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError) as error:
        raise RelrecallError(f"device={device!r} is not available here. Use 'auto' or 'cpu'.") from error
