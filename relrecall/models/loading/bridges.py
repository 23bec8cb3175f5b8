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


def make_bridge(twin: Any, name: str, tokenizer: Any) -> Any:
    """Wrap `twin`, which is rewired. No weights are loaded, and nothing is installed."""
    # The usual `boot_transformers` runs `pip install` when a multimodal model's processor fails to load.
    from transformer_lens.model_bridge.sources._bridge_builder import build_bridge_from_module

    architecture = _architecture(twin)
    twin.config.architectures = [architecture]
    lens_tokenizer = copy.deepcopy(tokenizer)
    lens_tokenizer.init_kwargs |= {"add_bos_token": True, "name_or_path": name}  # or it is downloaded again
    try:
        with quietly(), torch.random.fork_rng(devices=[]):
            if IS_LENS_3 and (listed := _hooked_name(name)):
                from transformer_lens import HookedTransformer

                lens = HookedTransformer.from_pretrained_no_processing(
                    listed, hf_model=twin, tokenizer=lens_tokenizer, dtype=twin.dtype, device=twin.device
                )
            else:
                lens = build_bridge_from_module(
                    twin, architecture, hf_config=twin.config, tokenizer=lens_tokenizer, model_name=name
                )
    except (ValueError, NotImplementedError, AttributeError) as error:
        raise RelrecallError(
            f"TransformerLens cannot run {name}: {error} Upgrade it, or use an architecture that it supports."
        ) from error
    return lens.requires_grad_(False).eval()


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


def _architecture(model: Any) -> str:
    """A user's subclass has the architecture of the class that it extends."""
    return next(cls.__name__ for cls in type(model).__mro__ if cls.__module__.startswith("transformers"))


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
