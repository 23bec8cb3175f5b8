"""Writing a model, with its changes to the weights, as a folder that plain transformers loads."""

from pathlib import Path
from typing import Any

import torch
from torch import nn

from relrecall.errors import RelrecallError, Unsupported
from relrecall.network.editing.edits import AddLowRank
from relrecall.network.loading import shadow_copies
from relrecall.network.loading.bridges import quietly
from relrecall.network.loading.hub import Checkpoint
from relrecall.network.runner import Runner
from relrecall.network.running.invariants import TOLERANCE, worst_token_error
from relrecall.network.running.passes import Pass
from relrecall.network.running.precision import restore_embedding_scale
from relrecall.runs.files import replacing, require_empty


@torch.inference_mode(False)
@torch.no_grad()
def save_pretrained(runner: Runner, folder: Path) -> Path:
    require_empty(folder)
    edits = [edit for edit in runner.edits if isinstance(edit, AddLowRank)]
    if others := [edit for edit in runner.edits if not isinstance(edit, AddLowRank)]:
        raise RelrecallError(
            f"{others[0]!r} changes states and no weights, so a folder cannot hold it. Save the model without it."
        )
    with quietly():
        plain = _plain_copy(runner)
        matrices = {layer: _output_matrix(runner, plain, layer) for layer in {edit.layer for edit in edits}}
        for edit in edits:
            module, is_transposed = matrices[edit.layer]
            change = edit.reads.T @ edit.writes
            # A new tensor, as the old one may be the user's own.
            module.weight = nn.Parameter(module.weight + (change.T if is_transposed else change), False)
        _require_same_logits(runner, plain)
        with replacing(folder.resolve()) as scratch:
            plain.save_pretrained(scratch)
            runner.tokenizer.source.save_pretrained(scratch)
    return folder


def _plain_copy(runner: Runner) -> Any:
    """On the CPU, with any adapter folded in. It is float32, as half precision would round a change."""
    tracker = runner.tracker
    if tracker.is_changed_through_lens():
        raise Unsupported(
            f"The weights of {runner.name} were given or changed through TransformerLens, which transformers cannot "
            "load. Give load_model a name, a folder or a Hugging Face model, and make any change in that."
        )
    cast = shadow_copies.shadow_copy(_source(runner), tracker.provenance.dtype, torch.device("cpu"))
    plain = shadow_copies.shadow_copy(shadow_copies.with_adapters_merged(cast), "float32")
    restore_embedding_scale(plain)
    for name in ("peft_config", "_hf_peft_config_loaded"):  # or transformers would write the adapter alone
        vars(plain).pop(name, None)
    return plain


def _source(runner: Runner) -> Any:
    """A model that came from files is read from them again."""
    if runner.tracker.source is not None:
        return runner.tracker.source
    origin = runner.tracker.provenance
    checkpoint = Checkpoint(origin.location, origin.revision, origin.trust_remote_code)
    base = checkpoint.base()
    model = (base or checkpoint).load("cpu", runner.network.dtype)
    if base is not None:
        model = shadow_copies.inner_model(checkpoint.adapt(model, len(runner.tokenizer.source)))
    return model


def _output_matrix(runner: Runner, plain: nn.Module, layer: int) -> tuple[Any, bool]:
    """The module, and whether it holds [d_model, d_mlp]. Architectures name it differently, so its values tell."""
    wanted = runner.network.bridge.blocks[layer].mlp.W_out.detach().to("cpu", torch.float32)
    for name, module in plain.named_modules():
        if str(layer) in name.split(".") and isinstance(
            weight := getattr(module, "weight", None), torch.Tensor
        ):
            for is_transposed, own in enumerate((wanted, wanted.T)):
                if weight.shape == own.shape and torch.allclose(weight, own, rtol=1e-4, atol=1e-6):
                    return module, bool(is_transposed)
    raise Unsupported(
        f"The MLP of layer {layer} is not among the weights that {runner.name} was loaded from. Load it again."
    )


def _require_same_logits(runner: Runner, plain: Any) -> None:
    ids = [runner.invariants.sample]
    expected = runner.run(Pass(ids, logits_at=range(len(ids[0])))).logits[0].cpu()
    found = plain(torch.tensor(ids)).logits[0]
    error = worst_token_error(*(each - each.mean(-1, keepdim=True) for each in (found, expected)))
    if error > max(TOLERANCE, runner.rounding):
        raise Unsupported(
            f"Under plain transformers, the logits of {runner.name} would differ by {error:.1%}, so nothing was "
            "written. If its files have changed since it was loaded, load it again."
        )
