"""From a name, a folder or a loaded model to a `Model`."""

import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel

from relrecall.errors import RelrecallError, require_choice, require_text
from relrecall.models.editing.edits import edits_from_settings
from relrecall.models.loading import shadow_copies
from relrecall.models.loading.bridges import quietly
from relrecall.models.loading.hub import DECODERS_ONLY, Checkpoint, out_of_memory, require_decoder
from relrecall.models.loading.tracking import Provenance, Source, Tracker
from relrecall.models.model import Model, runner_of
from relrecall.models.runner import Runner
from relrecall.models.running.precision import ROUNDING, dtype_name, restore_embedding_scale
from relrecall.models.running.tokenizer import MAX_PROMPT_TOKENS, Tokenizer
from relrecall.runs.resources import is_out_of_memory


@torch.inference_mode(False)  # GxA needs gradients through these weights
def load_model(
    model: Any,
    *,
    device: str | torch.device = "auto",
    dtype: str | torch.dtype | None = None,
    tokenizer: Any = None,
    trust_remote_code: bool = False,
    revision: str | None = None,
    compute_dtype: str | torch.dtype | None = None,
) -> Model:
    """Load a causal language model, or adopt a loaded one. It is refused unless its own forward pass is reproduced.

    Args:
        model: A hub name or a folder, of a model or an adapter; or a Hugging Face, PEFT or TransformerLens
            model. A loaded one is not changed, and the `Model` follows later changes to its weights and adapters.
        device: "auto" (CUDA, else MPS, else the CPU), a torch device, or "split" to spread the layers over
            all GPUs. With "auto", a loaded model stays where it is.
        dtype: The weights' type: "float32", "bfloat16" or "float16". By default float32, or a loaded model's own.
        tokenizer: A Hugging Face tokenizer. By default the one stored with the model.
        trust_remote_code: Let the model's repository run its own code.
        revision: A branch, tag or commit on the hub, such as Pythia's "step1000". Results record the commit.
            With a loaded model, it only says which one that was, as transformers does not keep it.
        compute_dtype: "float32" computes in full precision on half-precision weights.
    """
    weights_type, compute_type = (
        None if given is None else dtype_name(given) for given in (dtype, compute_dtype)
    )
    if weights_type is not None:
        require_choice("dtype", weights_type, ROUNDING)
    if compute_type is not None:
        require_choice("compute_dtype", compute_type, ["float32"])
    if isinstance(model, Model):
        if (device, dtype, tokenizer, revision, compute_dtype) != ("auto", None, None, None, None):
            raise RelrecallError("This model is already loaded. Load it again by name to change its options.")
        return model
    if revision is not None:
        require_text(revision=revision)

    provenance = Provenance(revision, compute_dtype=compute_type, trust_remote_code=trust_remote_code)
    try:
        with quietly():
            if isinstance(model, str | os.PathLike):
                ready = _from_name(_name_or_folder(model), device, weights_type, tokenizer, provenance)
            elif hasattr(model, "hook_dict") and (device, dtype) == ("auto", None):
                ready = _from_lens(model, tokenizer, provenance)
            else:
                ready = _from_module(
                    shadow_copies.inner_model(model), device, weights_type, tokenizer, provenance
                )
            is_causal = runner_of(ready).holds("causal")
    except (RuntimeError, MemoryError) as error:
        if is_out_of_memory(error):
            raise out_of_memory("the model") from error
        raise
    if not is_causal:
        raise RelrecallError(f"{ready.name} lets later tokens change earlier ones. {DECODERS_ONLY}")
    if getattr(ready.lens, "compatibility_mode", False) or str(ready.lens.cfg.normalization_type).endswith(
        "Pre"
    ):
        warnings.warn(
            "This model's weights were processed by TransformerLens, which changes per-head contributions. "
            "For numbers that match the original model, load it by name or without processing.",
            stacklevel=3,
        )
    return ready


def load_runner(model: Any) -> Runner:
    return runner_of(load_model(model))


def model_from_settings(settings: Mapping[str, Any], *, trust_remote_code: bool = False) -> Model:
    """The model that a result names, with its edits."""
    edits = edits_from_settings(settings)
    options: dict[str, Any] = {name: settings.get(name) for name in ("dtype", "revision", "compute_dtype")}
    model = load_model(settings["model"], trust_remote_code=trust_remote_code, **options)
    require_saved_adapters(model, settings)
    return model.with_edits(*edits)


def require_saved_adapters(model: Model, settings: Mapping[str, Any]) -> None:
    """A PeftModel goes by its base model's name."""
    if settings.get("adapters") and "adapters" not in model.settings:
        raise RelrecallError(
            f"This needs {model.name} with the adapter {settings['adapters']}, which is not stored under that name. "
            "Save the adapter to a folder and load that, or give the model itself, as in rr.load(path, model=...)."
        )


def _from_name(
    name: str, device: str | torch.device, dtype: str | None, tokenizer: Any, provenance: Provenance
) -> Model:
    placement = "auto" if device == "split" else _device(device)
    checkpoint = Checkpoint(name, provenance.revision, provenance.trust_remote_code).resolved()
    provenance.revision = checkpoint.revision
    base = checkpoint.base()
    loaded = (base or checkpoint).load(placement, dtype or "float32")
    if provenance.compute_dtype or base is not None:  # an adapter computes in float32 too
        restore_embedding_scale(loaded)
    if tokenizer is None:
        tokenizer = (checkpoint if base is None or checkpoint.has_tokenizer() else base).tokenizer()
    if base is not None and base != checkpoint:
        provenance.base = base.name if base.revision is None else f"{base.name}@{base.revision}"
    if base is not None:
        loaded = shadow_copies.inner_model(checkpoint.adapt(loaded, len(tokenizer)))
    return _ready(Source(loaded, name), name, tokenizer, provenance, is_private=True)


def _from_module(
    module: Any, device: str | torch.device, dtype: str | None, tokenizer: Any, provenance: Provenance
) -> Model:
    if not isinstance(module, PreTrainedModel):
        raise RelrecallError(
            "model must be a hub name, a folder, or a Hugging Face, PEFT or TransformerLens model. "
            "Move or cast a TransformerLens model yourself, and leave device and dtype out."
        )
    name = module.name_or_path or type(module).__name__
    require_decoder(module.config, name)
    if module.get_output_embeddings() is None:
        raise RelrecallError(f"{name} has no language-model head. Load it with AutoModelForCausalLM.")
    shadow_copies.require_plain_weights(module, name)
    require_choice("dtype", dtype or dtype_name(module.dtype), ROUNDING)
    checkpoint = _origin(name, provenance)
    if tokenizer is None:
        tokenizer = checkpoint.tokenizer()
    return _ready(
        Source(module, name, dtype, None if device == "auto" else _device(device)),
        name,
        tokenizer,
        provenance,
    )


def _from_lens(lens: Any, tokenizer: Any, provenance: Provenance) -> Model:
    name = lens.cfg.model_name
    shadow_copies.require_plain_weights(getattr(lens, "original_model", lens), name)
    require_choice("dtype", dtype_name(lens.W_E.dtype), ROUNDING)
    _origin(name, provenance)
    if tokenizer is None:  # not the lens's own: TransformerLens makes that one add a BOS
        location = getattr(lens.tokenizer, "name_or_path", name)
        tokenizer = Checkpoint(location, None, provenance.trust_remote_code).tokenizer()
    return _ready(lens.eval(), name, tokenizer, provenance)


def _origin(name: str, provenance: Provenance) -> Checkpoint:
    """A loaded model does not know its commit. It is recorded if the user says which revision it was."""
    checkpoint = Checkpoint(name, provenance.revision, provenance.trust_remote_code)
    if provenance.revision is not None:
        checkpoint = checkpoint.resolved()
        provenance.revision = checkpoint.revision
    return checkpoint


def _ready(
    given: Any, name: str, tokenizer: Any, provenance: Provenance, *, is_private: bool = False
) -> Model:
    tracker = Tracker(given, Tokenizer(tokenizer, MAX_PROMPT_TOKENS), provenance, is_private=is_private)
    return Model(tracker, tracker.tokenizer, name)


def _name_or_folder(model: str | os.PathLike[str]) -> str:
    folder = Path(model).expanduser()
    return str(folder.resolve()) if folder.is_dir() else os.fspath(model)


def _device(device: str | torch.device) -> torch.device:
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "mps" if torch.mps.is_available() else "cpu"
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError) as error:
        raise RelrecallError(f"device={device!r} is not available here. Use 'auto' or 'cpu'.") from error
