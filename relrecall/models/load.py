"""From a name, a folder or a loaded model to a `Model`."""

import os
from collections.abc import Mapping
from typing import Any

import torch
from transformers import PreTrainedTokenizerBase

from relrecall.errors import RelrecallError, keeps_warnings
from relrecall.models.model import Model, runner_of
from relrecall.network.editing.edits import edits_from_settings
from relrecall.network.opening import open_weights, reopen_weights
from relrecall.network.runner import Runner
from relrecall.network.running.tokenizer import Bos
from relrecall.options import NotGiven, documented
from relrecall.options.general import FramingOptions, LoadingOptions
from relrecall.questions.framing import Chat, given

ModelLike = str | os.PathLike[str] | torch.nn.Module | Model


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
    if not isinstance(model, Model):
        precision = {"dtype": dtype, "compute_dtype": compute_dtype}
        model = Model(
            open_weights(
                model,
                device=device,
                tokenizer=tokenizer,
                trust_remote_code=trust_remote_code,
                revision=revision,
                **precision,
            )
        )
    elif (device, dtype, tokenizer, revision, compute_dtype) != ("auto", None, None, None, None):
        raise RelrecallError("This model is already loaded. Load it again by name to change its options.")
    return model.with_framing(bos=bos, chat=chat) if given(bos=bos, chat=chat) else model


def load_runner(model: ModelLike) -> Runner:
    return runner_of(load_model(model))


def model_from_settings(settings: Mapping[str, Any]) -> Model:
    """Return the model that a result names, with its edits."""
    edits = edits_from_settings(settings)
    return Model(reopen_weights(settings)).with_edits(*edits)
