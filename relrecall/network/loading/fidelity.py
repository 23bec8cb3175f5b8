"""Checking that the bridge computes what the model given does, as it re-implements some attention."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import DynamicCache

from relrecall.errors import RelrecallError
from relrecall.network.loading.fingerprint import unknown_code
from relrecall.network.loading.shadow_copies import active_adapters
from relrecall.network.running.invariants import PIECE_TOKENS, TOLERANCE, worst_token_error
from relrecall.network.running.layers import MIXERS
from relrecall.network.running.network import Network
from relrecall.network.running.passes import Pass, Past
from relrecall.runs.resources import batches, is_out_of_memory
from relrecall.runs.threads import Undo

COMPARED_TOKENS = 16
DOUBTED_DEVICES = ("mps",)  # their kernels can be wrong in silence, so the reference runs on the CPU
Outputs = dict[str, Tensor]  # [token, ...] by module name, in the order computed
_SIZES = ("_id", "_size", "_dim", "_heads", "_layers", "n_embd", "n_head", "n_layer", "position", "drop")
_RECORDS = ("architectures", "dtype", "name", "version", "task_specific", "label", "use_cache", "initializer")


def require_faithful(
    network: Network, reference: Any, ids: Sequence[int], name: str, *, in_pieces: bool = False
) -> float:
    """Compare each sublayer's output and the logits with `reference`'s, and return the largest error.

    With `in_pieces`, each runs on a cache of its own kind, and neither holds the square of a long prompt's scores.
    """
    sublayers = _sublayers(network)
    own_sublayers = {part: module for part, module in reference.named_modules() if part in sublayers}
    options: dict[str, Any] = {"use_cache": False} if network.wraps_module else {}
    own_options: dict[str, Any] = {"use_cache": False}
    pieces = [ids]
    if in_pieces:
        own_options = {"use_cache": True, "past_key_values": DynamicCache(config=reference.config)}
        options = {"past_key_values": Past()}
        pieces = [*batches(ids[:-COMPARED_TOKENS], PIECE_TOKENS), ids[-COMPARED_TOKENS:]]
    own_forward = functools.partial(reference, logits_to_keep=COMPARED_TOKENS, **own_options)
    expected = _outputs(
        network, lambda tokens: own_forward(tokens.to(reference.device)).logits, pieces, own_sublayers
    )
    try:
        found = _outputs(network, functools.partial(network.bridge, **options), pieces, sublayers)
    except RuntimeError as failure:
        if is_out_of_memory(failure):
            raise
        raise RelrecallError(
            f"TransformerLens fails on {name}, which runs by itself: {failure} {_likely_cause(reference)}"
        ) from failure
    errors = {
        part: worst_token_error(found[part], output)
        for part, output in expected.items()
        if part in found and found[part].shape == output.shape
    }
    if "logits" not in errors:
        raise RelrecallError(
            f"TransformerLens gives {name} another vocabulary. Save it to a folder, and load that."
        )
    if not expected["logits"].isfinite().all():
        raise RelrecallError(
            f"{name} gave NaN or infinite logits. Load it with sound weights, in 'bfloat16' or 'float32'."
        )
    for part, error in errors.items():
        if error > TOLERANCE:
            cause = (
                "Try device='cpu'." if network.device.type in DOUBTED_DEVICES else _likely_cause(reference)
            )
            raise RelrecallError(
                f"TransformerLens does not reproduce {name}'s own forward pass on {len(ids)} tokens: {part} is off by "
                f"{error:.1%}, so every result would be wrong. {cause}"
            )
    return max(errors.values())


def own_forward_error(network: Network, ids: Sequence[int]) -> float:
    """Return how far a pass of ours, with its faster arithmetic, is from simply calling the bridge."""
    expected = _outputs(network, network.bridge, [ids], {})["logits"]
    found = network.run(Pass([ids], logits_at=range(len(ids))), in_float32=True).logits[0].cpu()
    return worst_token_error(found - found.mean(-1, keepdim=True), expected)


def _outputs(
    network: Network,
    forward: Callable[[Tensor], Tensor],
    pieces: Sequence[Sequence[int]],
    sublayers: dict[str, nn.Module],
) -> Outputs:
    outputs: Outputs = {}

    def keep(name: str, module: nn.Module, inputs: Any, output: Any) -> None:
        state = output[0] if isinstance(output, tuple) else output
        # Layers that share keys and values may run on the compared tokens alone.
        outputs[name] = state.flatten(0, -2)[-COMPARED_TOKENS:].float().cpu().clone()

    def run(undo: Undo) -> None:
        network.prepare(undo, in_float32=True)
        for name, module in sublayers.items():
            undo.later(module.register_forward_hook(functools.partial(keep, name)).remove)
        for ids in pieces:
            logits = forward(torch.tensor([ids], device=network.device))[0, -COMPARED_TOKENS:].float().cpu()
        outputs["logits"] = logits - logits.mean(-1, keepdim=True)

    network.guarded(run)
    return outputs


def _sublayers(network: Network) -> dict[str, nn.Module]:
    """Return the bridge's mixers and MLPs, under the names of those that they stand for."""
    parts = {
        getattr(block, part, None) for block in network.bridge.blocks for part in ("attn", *MIXERS, "mlp")
    }
    named = network.module.named_modules()
    return {name.replace("._original_component", ""): module for name, module in named if module in parts}


def _likely_cause(reference: Any) -> str:
    if foreign := unknown_code(reference):
        return (
            f"It runs code that TransformerLens bypasses, in {', '.join(foreign[:3])}. Fold the change into the "
            "weights, or give it as model.with_edits(rr.Hook(name, fn))."
        )
    config = reference.config.get_text_config()
    defaults = type(config)().to_dict()
    unusual = [
        f"{option}={value!r}"
        for option, value in config.to_dict().items()
        if value != defaults.get(option) and not any(word in option for word in _SIZES + _RECORDS)
    ]
    cause = (
        f"Its attention may lack one of these configuration options: {', '.join(unusual)}. "
        if unusual
        else ""
    )
    if active_adapters(reference):
        cause += "If it loads without its adapter, use one that is a change of weights, such as LoRA. "
    return f"{cause}Upgrade TransformerLens, or use another architecture."
