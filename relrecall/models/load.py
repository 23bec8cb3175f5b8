"""From a name, a folder or a loaded model to a `Model`."""

import gc
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from relrecall.errors import RelrecallError, keeps_warnings, require_choice, require_text, warn
from relrecall.models.editing.edits import edits_from_settings
from relrecall.models.framing import Chat, given
from relrecall.models.loading import folders, shadow_copies
from relrecall.models.loading.bridges import quietly
from relrecall.models.loading.hub import DECODERS_ONLY, Checkpoint, require_decoder
from relrecall.models.loading.shadow_copies import MORE_MEMORY
from relrecall.models.loading.tracking import Provenance, Tracker, shortened
from relrecall.models.model import Model, runner_of
from relrecall.models.runner import Runner
from relrecall.models.running.precision import ROUNDING, dtype_name, restore_embedding_scale
from relrecall.models.running.tokenizer import MAX_PROMPT_TOKENS, Bos, Tokenizer
from relrecall.options import NotGiven, documented
from relrecall.options.general import FramingOptions, LoadingOptions
from relrecall.runs.resources import is_out_of_memory

ModelLike = str | os.PathLike[str] | torch.nn.Module | Model


@torch.inference_mode(False)  # GxA needs gradients through these weights
@keeps_warnings
@documented(LoadingOptions, FramingOptions)
def load_model(
    model: ModelLike,
    *,
    device: str | torch.device = LoadingOptions.device,
    dtype: str | torch.dtype | None = LoadingOptions.dtype,
    tokenizer: PreTrainedTokenizerBase | None = None,
    trust_remote_code: bool = LoadingOptions.trust_remote_code,
    revision: str | None = LoadingOptions.revision,
    compute_dtype: str | torch.dtype | None = LoadingOptions.compute_dtype,
    bos: Bos | NotGiven = FramingOptions.bos,
    chat: Chat | NotGiven = FramingOptions.chat,
) -> Model:
    """Load a causal language model, or adopt a loaded one. It is refused unless its own forward pass is reproduced.

    `bos` and `chat` bind one framing to every verb and analysis, as `Model.with_framing` does.

    Args:
        model: A hub name or a folder, of a model or an adapter; or a Hugging Face, PEFT or TransformerLens
            model. A loaded one is not changed, and the `Model` follows later changes to its weights and adapters.
        tokenizer: A Hugging Face tokenizer. By default the one stored with the model.
    """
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
    if isinstance(model, Model):
        if (device, dtype, tokenizer, revision, compute_dtype) != ("auto", None, None, None, None):
            raise RelrecallError("This model is already loaded. Load it again by name to change its options.")
        return model.with_framing(bos=bos, chat=chat) if given(bos=bos, chat=chat) else model
    if revision is not None:
        require_text(revision=revision)

    try:
        with quietly():
            if isinstance(model, str | os.PathLike):
                module, tokenizer = _from_files(_name_or_folder(model), device, tokenizer, provenance)
            else:
                module, tokenizer = _from_memory(model, device, tokenizer, provenance)
            tracker = Tracker(module, Tokenizer(tokenizer, MAX_PROMPT_TOKENS), provenance)
            ready = Model(tracker)
            is_causal = runner_of(ready).holds("causal")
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
        raise RelrecallError(f"{ready.name} lets later tokens change earlier ones. {DECODERS_ONLY}")
    has_folded_norms = str(ready.lens.cfg.normalization_type).endswith("Pre")
    if has_folded_norms or getattr(ready.lens, "compatibility_mode", False):
        warn(
            "This model's weights were processed by TransformerLens, which changes per-head contributions. "
            "For numbers that match the original model, load it by name or without processing."
        )
    return ready.with_framing(bos=bos, chat=chat) if given(bos=bos, chat=chat) else ready


def load_runner(model: ModelLike) -> Runner:
    return runner_of(load_model(model))


def model_from_settings(settings: Mapping[str, Any], *, trust_remote_code: bool = False) -> Model:
    """Return the model that a result names, with its edits."""
    edits = edits_from_settings(settings)
    options: dict[str, Any] = {"revision": settings.get("revision"), **precision_of(settings)}
    model = load_model(folders.location_of(settings), trust_remote_code=trust_remote_code, **options)
    require_saved_weights(model, settings)
    return model.with_edits(*edits)


def precision_of(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options that repeat a result's arithmetic. It records `compute_dtype` only beside another `dtype`."""
    return {
        "dtype": settings.get("dtype"),
        "compute_dtype": settings.get("compute_dtype", settings.get("dtype")),
    }


def require_saved_weights(model: Model, settings: Mapping[str, Any]) -> None:
    """Refuse a model that was loaded by a result's name, but lacks the adapters or weights it had in memory."""
    runner = runner_of(model)
    if settings.get("adapters") and "adapters" not in runner.settings:
        raise RelrecallError(
            f"This needs {model.name} with the adapter {settings['adapters']}, which is not stored under that name. "
            "Save the adapter to a folder and load that, or give the model itself, as in rr.load(path, model=...)."
        )
    if "weights" not in settings:
        return
    found = shortened(runner.hash_weights(with_buffers=True))
    if found.partition("-")[0] != settings["weights"].partition("-")[0]:
        raise RelrecallError(
            f"The stored {model.name} differs from yours, which had other weights on disk or in memory (or ran "
            "under other library versions). Write yours to a folder with save_pretrained and load that, or give "
            "the model itself, as in rr.load(path, model=...)."
        )
    if found != settings["weights"]:
        warn(
            f"The stored {model.name} has your weights, but other buffers. Another machine may round them otherwise. "
            "If you changed or cast them in memory, give the model itself, as in rr.load(path, model=...)."
        )


def _from_files(
    name: str, device: str | torch.device, tokenizer: Any, provenance: Provenance
) -> tuple[Any, Any]:
    """Return a Hugging Face model and its tokenizer, and complete `provenance`."""
    gc.collect()  # a dropped model's modules refer to each other, and would keep its weights beside the new ones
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
