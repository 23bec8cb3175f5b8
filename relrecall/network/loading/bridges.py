"""From a Hugging Face model to a TransformerLens one, under version 4 or 3.9."""

import copy
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from transformers.utils import logging as transformers_logging

from relrecall.errors import RelrecallError

IS_LENS_3 = version("transformer-lens").startswith("3.")


def make_bridge(shadow_copy: Any, name: str, tokenizer: Any) -> Any:
    """Return a TransformerLens model around `shadow_copy`, which is rewired. Nothing is loaded or installed."""
    # The usual `boot_transformers` runs `pip install` when a multimodal model's processor fails to load.
    from transformer_lens.model_bridge.sources import build_bridge_from_module

    # A user's subclass has the architecture of the class that it extends.
    architecture = next(
        cls.__name__ for cls in type(shadow_copy).__mro__ if cls.__module__.startswith("transformers")
    )
    shadow_copy.config.architectures = [architecture]
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.init_kwargs |= {"add_bos_token": True, "name_or_path": name}  # or it is downloaded again
    try:
        with quietly(), torch.random.fork_rng(devices=[]):
            if IS_LENS_3 and (listed := _hooked_name(name)):
                from transformer_lens import HookedTransformer

                bridge = HookedTransformer.from_pretrained_no_processing(
                    listed,
                    hf_model=shadow_copy,
                    tokenizer=tokenizer,
                    dtype=shadow_copy.dtype,
                    device=shadow_copy.device,
                )
                # In any other layout, it copies the whole unembedding in every pass.
                bridge.unembed.W_U.data = bridge.unembed.W_U.data.T.contiguous().T
            else:
                bridge = build_bridge_from_module(
                    shadow_copy,
                    architecture,
                    hf_config=shadow_copy.config,
                    tokenizer=tokenizer,
                    model_name=name,
                )
    except ImportError as error:  # it names the package to install
        raise RelrecallError(f"TransformerLens cannot run {name}: {error}") from error
    except (ValueError, NotImplementedError, AttributeError) as error:
        raise RelrecallError(
            f"TransformerLens cannot run {name}: {error} Upgrade it, or use an architecture that it supports."
        ) from error
    return bridge.requires_grad_(False).eval()


@contextmanager
def quietly() -> Iterator[None]:
    """Hide the libraries' loading bars and notices; what matters in them is raised as an error here."""
    disabled = logging.root.manager.disable
    hook = transformers_logging.set_tqdm_hook(lambda make, args, kw: make(*args, **kw | {"disable": True}))
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(disabled)
        transformers_logging.set_tqdm_hook(hook)


def _hooked_name(name: str) -> str | None:
    """Return the name under which HookedTransformer lists this model, or None if it needs the bridge."""
    from transformer_lens.loading_from_pretrained import get_official_model_name

    if Path(name).is_dir():
        return None
    try:
        return get_official_model_name(name.removeprefix("openai-community/").removeprefix("distilbert/"))
    except ValueError:
        return None
