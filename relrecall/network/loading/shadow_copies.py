"""Copies of a Hugging Face model that share its weights' memory. TransformerLens rewires what it is given."""

import copy
from collections import Counter
from typing import Any

import torch
from torch import nn
from torch.nn.utils import prune
from torch.utils._pytree import tree_leaves

from relrecall.errors import RelrecallError
from relrecall.runs.resources import available_memory, readable_size

MORE_MEMORY = "device='split' spreads the weights over all GPUs, and device='cpu' uses the main memory."


def inner_model(model: Any) -> Any:
    """Return the transformers model inside a PeftModel or a compiled one. Adapters are layers within it."""
    model = getattr(model, "_orig_mod", model)
    if not hasattr(model, "get_base_model"):
        return model
    for config in model.peft_config.values():
        if config.is_prompt_learning:
            raise RelrecallError(
                f"This adapter ({config.peft_type.value}) adds virtual tokens, which have no place in a prompt's "
                "text. relrecall takes adapters that change weights, such as LoRA."
            )
    return model.get_base_model()


def require_plain_weights(model: nn.Module, name: str) -> None:
    weights = list(model.parameters())
    is_packed = any(not weight.is_floating_point() or weight.element_size() < 2 for weight in weights)
    if is_packed or getattr(model, "is_quantized", False):
        raise quantised(name)
    if any(weight.is_meta for weight in weights):
        raise RelrecallError(
            f"Some weights of {name} are offloaded, and the analyses read them directly. Load it whole: "
            "dtype='bfloat16' halves it, and device='split' spreads it over all GPUs."
        )


def quantised(name: str) -> RelrecallError:
    return RelrecallError(
        f"{name} has quantised weights (as bitsandbytes makes), and the analyses need the exact matrices. Call its "
        "dequantize(), or load the unquantised model with dtype='bfloat16'."
    )


def shadow_copy(model: Any, dtype: str | None = None, device: torch.device | None = None) -> Any:
    """Return a copy with eager attention, which alone shows its pattern. It shares weights not cast or moved."""
    cast = getattr(torch, dtype) if dtype else None
    shared = {
        id(weight): nn.Parameter(weight.data.to(device, cast), requires_grad=False)
        for weight in model.parameters()
    }
    attributes = tree_leaves([vars(module) for module in model.modules()])
    in_a_graph = {
        id(value): value.detach() for value in attributes if torch.is_tensor(value) and not value.is_leaf
    }
    copied = copy.deepcopy(model, shared | in_a_graph).eval().apply(_apply_pruning)
    copied.config._attn_implementation = "eager"
    return copied if device is None else copied.to(device)


def with_adapters_merged(model: Any) -> Any:
    """Fold the active adapters of a shadow copy into its weights, so that head features include them."""
    _require_room_for_merging(model)
    for name, module in reversed(list(model.named_modules())):  # inner wrappers first
        if _is_adapter_layer(module):
            model.set_submodule(name, _merged(module, name))
        elif hasattr(module, "original_module") and hasattr(module, "modules_to_save"):
            active = [] if module.disable_adapters else module.active_adapters
            trained = (module.modules_to_save[key] for key in active if key in module.modules_to_save)
            model.set_submodule(name, next(trained, module.original_module))
        elif hasattr(module, "token_adapter"):
            model.set_submodule(name, module.token_adapter)
    return model


def active_adapters(model: nn.Module) -> list[str]:
    layers = [layer for layer in model.modules() if _is_adapter_layer(layer) and not layer.disable_adapters]
    return sorted({name for layer in layers for name in layer.merged_adapters or layer.active_adapters})  # type: ignore[union-attr]


def _require_room_for_merging(model: nn.Module) -> None:
    needed: Counter[torch.device] = Counter()
    layers: list[Any] = [layer for layer in model.modules() if _is_adapter_layer(layer)]
    for layer in layers:
        if layer.disable_adapters == layer.merged:
            for weight in layer.get_base_layer().parameters(recurse=False):
                needed[weight.device] += 4 * weight.numel()
    for device, size in needed.items():
        if size > (free := available_memory(device)):
            raise RelrecallError(
                f"Folding the adapter in takes float32 copies of the weights that it changes: {readable_size(size)}, "
                f"where {device} has {readable_size(free)}. {MORE_MEMORY} Or save peft's merge_and_unload() and load "
                "that, which needs no copies, but rounds the adapter to the weights' type."
            )


def _is_adapter_layer(module: nn.Module) -> bool:
    return all(hasattr(type(module), name) for name in ("merge", "unmerge", "get_base_layer"))


def _merged(layer: Any, name: str) -> nn.Module:
    """Return a plain layer that computes the same. It is float32, as half precision would round an adapter away."""
    base = layer.get_base_layer()
    if layer.disable_adapters != layer.merged:  # the weights already are what the layer computes
        return base
    for key, weight in list(base.named_parameters(recurse=False)):  # merging writes in place
        copied = weight.detach().to(weight.dtype if layer.merged else torch.float32, copy=True)
        setattr(base, key, nn.Parameter(copied, requires_grad=False))
    try:
        if layer.merged:
            layer.unmerge()
        else:
            layer.float().merge()
    except (NotImplementedError, ValueError, RuntimeError) as error:
        raise RelrecallError(
            f"The adapter on {name} cannot be folded into its weights ({error}). Use one that can, such as LoRA."
        ) from error
    return layer.get_base_layer()  # LN-tuning merges by putting another module in its place


def _apply_pruning(module: nn.Module) -> None:
    """Make torch's pruning permanent. Until then, it keeps each pruned `x` as `x_orig` and `x_mask`."""
    for name, _ in list(module.named_parameters(recurse=False)):
        if name.endswith("_orig") and hasattr(module, name.removesuffix("_orig") + "_mask"):
            prune.remove(module, name.removesuffix("_orig"))
