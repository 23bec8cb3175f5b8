"""From a name, a folder or a loaded model to a `Model`, under TransformerLens 4 or 3.9."""

import copy
import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.errors import GatedRepoError
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedModel
from transformers.utils import logging as transformers_logging

from relrecall.errors import RelrecallError, require_choice
from relrecall.models.identities import TOLERANCES
from relrecall.models.model import Model
from relrecall.models.tokenizer import Tokenizer

IS_LENS_3 = version("transformer-lens").startswith("3.")
DECODERS_ONLY = "relrecall needs a decoder-only language model, such as openai-community/gpt2."


@torch.inference_mode(False)  # GxA needs gradients through these weights
def load_model(
    model: Any,
    *,
    device: str | torch.device = "auto",
    dtype: str | torch.dtype | None = None,
    tokenizer: Any = None,
    trust_remote_code: bool = False,
) -> Model:
    """Load a causal language model by hub name or folder, or adopt a loaded one.

    `device` is "auto" (CUDA, else MPS, else the CPU), a torch device, or "split" to spread the layers
    over all GPUs. `dtype` defaults to float32. A loaded model keeps its device and dtype unless they are
    given, and a Hugging Face one is not changed: the `Model` shares its weights.
    """
    precision = None if dtype is None else str(dtype).removeprefix("torch.")
    if precision is not None:
        require_choice("dtype", precision, TOLERANCES)
    if isinstance(model, Model):
        if (device, dtype, tokenizer) != ("auto", None, None):
            raise RelrecallError("This model is already loaded. Load it again by name to change its options.")
        return model

    with _quietly():
        if isinstance(model, str | os.PathLike):
            name = os.fspath(model)
            if Path(name).expanduser().is_dir():
                name = str(Path(name).expanduser().resolve())
            loaded = _download(name, device, precision or "float32", trust_remote_code)
        elif isinstance(model, PreTrainedModel):
            name = model.name_or_path or type(model).__name__
            _require_decoder(model.config, name)
            if model.get_output_embeddings() is None:
                raise RelrecallError(f"{name} has no language-model head. Load it with AutoModelForCausalLM.")
            loaded = _twin(model, precision)
            loaded = loaded if device == "auto" else loaded.to(_device(device))
        elif hasattr(model, "hook_dict") and (device, dtype) == ("auto", None):
            name, loaded = model.cfg.model_name, None
        else:
            raise RelrecallError(
                "model must be a hub name, a folder, or a Hugging Face or TransformerLens model. "
                "Move or cast a TransformerLens model yourself, and leave device and dtype out."
            )

        # Not the lens's own tokenizer: TransformerLens makes that one add a BOS.
        if tokenizer is None:
            location = name if loaded is not None else getattr(model.tokenizer, "name_or_path", name)
            tokenizer = _tokenizer(location, trust_remote_code)
        lens = model if loaded is None else _wrap(loaded, name, tokenizer)

    ready = Model(
        lens.eval(), Tokenizer(tokenizer, lens.cfg.n_ctx), name, trust_remote_code=trust_remote_code
    )
    require_choice("dtype", ready.dtype, TOLERANCES)
    if getattr(lens, "compatibility_mode", False) or str(lens.cfg.normalization_type).endswith("Pre"):
        warnings.warn(
            "This model's weights were processed by TransformerLens, which changes per-head contributions. "
            "For numbers that match the original model, load it by name or without processing.",
            stacklevel=2,
        )
    if max(tokenizer.backend_tokenizer.get_vocab(with_added_tokens=False).values()) >= len(lens.W_E):
        raise RelrecallError(f"The tokenizer has more tokens than {name}. Give the model's own tokenizer=.")
    if not ready._abilities.holds("causal"):
        raise RelrecallError(f"{name} lets later tokens change earlier ones. {DECODERS_ONLY}")
    return ready


@dataclass(frozen=True)
class Recipe:
    """What a cluster's worker needs to load the same model."""

    name: str
    dtype: str
    fingerprint: str
    trust_remote_code: bool

    @classmethod
    def of(cls, model: Model) -> "Recipe":
        return cls(model.name, model.dtype, model._fingerprint(), model._trust_remote_code)

    def load(self) -> Model:
        model = load_model(self.name, dtype=self.dtype, trust_remote_code=self.trust_remote_code)
        if model._fingerprint() != self.fingerprint:
            raise RelrecallError(
                f"A worker's {self.name} differs from yours. Save your model to a folder that the workers "
                "share, load it from there, and install the same versions everywhere."
            )
        return model


@contextmanager
def _quietly() -> Iterator[None]:
    """Hide the libraries' loading bars and notices; what matters in them is raised as an error here."""
    disabled = logging.root.manager.disable
    hook = transformers_logging.set_tqdm_hook(lambda make, args, kw: make(*args, **kw | {"disable": True}))
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(disabled)
        transformers_logging.set_tqdm_hook(hook)


def _device(device: str | torch.device) -> torch.device:
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "mps" if torch.mps.is_available() else "cpu"
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError) as error:
        raise RelrecallError(f"device={device!r} is not available here. Use 'auto' or 'cpu'.") from error


def _require_decoder(config: Any, name: str) -> None:
    from transformers.models.auto.modeling_auto import (
        MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    )

    kind = config.model_type
    unfit = kind not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES and not hasattr(config, "auto_map")
    if config.is_encoder_decoder or kind in MODEL_FOR_MASKED_LM_MAPPING_NAMES or unfit:
        raise RelrecallError(f"{name} is a {kind} model, an encoder or not a text model. {DECODERS_ONLY}")


def _download(name: str, device: str | torch.device, dtype: str, trust_remote_code: bool) -> Any:
    placement = "auto" if device == "split" else _device(device)
    try:
        _require_decoder(AutoConfig.from_pretrained(name, trust_remote_code=trust_remote_code), name)
        loaded, report = AutoModelForCausalLM.from_pretrained(
            name,
            dtype=getattr(torch, dtype),
            device_map=placement,
            attn_implementation="eager",
            trust_remote_code=trust_remote_code,
            output_loading_info=True,
        )
    except RelrecallError:
        raise
    except Exception as error:  # the hub's and the weight readers' errors share no base class
        if isinstance(error.__cause__, GatedRepoError):
            fix = f"It is gated: accept its licence at huggingface.co/{name}, then run `hf auth login`."
        elif "trust_remote_code" in str(error):
            fix = (
                "It runs code of its own. If you trust it, pass trust_remote_code=True (--trust-remote-code)."
            )
        else:
            fix = (
                "Check the name (such as openai-community/gpt2) or the folder, and the network; for a gated "
                f"or private model, run `hf auth login`. The cause: {str(error).partition(chr(10))[0]}"
            )
        raise RelrecallError(f"Cannot load the model {name!r}. {fix}") from error
    if missing := sorted(report["missing_keys"]):
        raise RelrecallError(
            f"{name} lacks {len(missing)} weights, such as {missing[0]}, which would be left random. "
            "Use a complete causal language model checkpoint."
        )
    return loaded


def _tokenizer(location: str, trust_remote_code: bool) -> Any:
    advice = f"Found no tokenizer for {location!r}. Save one beside the model, or give load_model tokenizer=."
    if "/" not in location and location.endswith(("ForCausalLM", "LMHeadModel")):
        raise RelrecallError(advice)
    try:
        tokenizer = AutoTokenizer.from_pretrained(location, trust_remote_code=trust_remote_code)
    except (OSError, ValueError) as error:
        raise RelrecallError(advice) from error
    if not tokenizer("Paris", add_special_tokens=False).input_ids or len(tokenizer) < 16:
        raise RelrecallError(advice)  # a folder without tokenizer files yields an empty one
    return tokenizer


def _twin(model: Any, precision: str | None) -> Any:
    """A copy that shares the weights' memory: TransformerLens rewires the model it is given."""
    dtype = getattr(torch, precision) if precision else None
    shared = {id(w): torch.nn.Parameter(w.data.to(dtype), requires_grad=False) for w in model.parameters()}
    return copy.deepcopy(model, shared)


def _wrap(loaded: Any, name: str, tokenizer: Any) -> Any:
    import transformer_lens
    from transformer_lens.model_bridge import TransformerBridge

    loaded.config.architectures = [type(loaded).__name__]
    own_tokenizer = copy.deepcopy(tokenizer)
    own_tokenizer.init_kwargs |= {"add_bos_token": True, "name_or_path": name}  # or it is downloaded again
    try:
        if IS_LENS_3 and (listed := _hooked_name(name)):
            return transformer_lens.HookedTransformer.from_pretrained_no_processing(
                listed, hf_model=loaded, tokenizer=own_tokenizer, dtype=loaded.dtype, device=loaded.device
            ).requires_grad_(False)
        lens = TransformerBridge.boot_transformers(
            name, hf_model=loaded, tokenizer=own_tokenizer, dtype=loaded.dtype if IS_LENS_3 else None
        )
    except (ValueError, NotImplementedError) as error:
        raise RelrecallError(
            f"TransformerLens cannot run {name}: {error} Upgrade it, or use an architecture that it supports."
        ) from error
    return lens.requires_grad_(False)


def _hooked_name(name: str) -> str | None:
    """The name under which HookedTransformer lists this model. Unlisted ones go through the bridge."""
    from transformer_lens.loading_from_pretrained import get_official_model_name

    if Path(name).is_dir():
        return None
    try:
        return str(
            get_official_model_name(name.removeprefix("openai-community/").removeprefix("distilbert/"))
        )
    except ValueError:
        return None
