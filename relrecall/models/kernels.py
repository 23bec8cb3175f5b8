"""Faster float32 arithmetic on x86 CPUs, switched on for one forward pass at a time.

PyTorch sends float32 products to MKL, which leaves AVX-512 unused on AMD processors. The oneDNN
library that PyTorch also ships uses it on any processor, at the same precision.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from relrecall.runs.threads import Undo

Forwards = dict[nn.Module, Callable[..., Any]]


@functools.cache
def _has_onednn() -> bool:
    return (
        torch.backends.mkldnn.is_available()
        and torch.backends.cpu.get_cpu_capability() == "AVX512"
        and hasattr(torch.ops.mkldnn, "_linear_pointwise")
    )


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`torch.nn.functional.linear`, by the faster route where there is one."""
    needs_gradient = torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad)
    suits = x.is_cpu and x.dtype == weight.dtype == torch.float32 and x.numel() > 0 and not needs_gradient
    if suits and _has_onednn() and torch.backends.mkldnn.enabled:
        # oneDNN reads either layout, and a copy that keeps the layout is several times faster.
        weight = weight.T.contiguous().T if weight.stride(0) == 1 else weight.contiguous()
        return torch.ops.mkldnn._linear_pointwise(x.contiguous(), weight, bias, "none", [], "")
    return functional.linear(x, weight, bias)


def fast_forwards(root: nn.Module) -> Forwards:
    """Equivalent, faster `forward` functions for the modules of `root` that have one."""
    by_class: dict[str, Callable[..., Tensor]] = {
        "Linear": lambda module, x: linear(x, module.weight, module.bias),
        "Conv1D": lambda module, x: linear(x, module.weight.T, module.bias),
        "NewGELUActivation": lambda module, x: functional.gelu(x, approximate="tanh"),
    }
    return {
        module: functools.partial(by_class[type(module).__name__], module)
        for module in root.modules()
        if type(module).__name__ in by_class
        and type(module).__module__.startswith(("torch.", "transformers."))
        and "forward" not in vars(module)
    }


def only_at(kept: Tensor, shape: torch.Size, forward: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """A token-wise `forward` on the `kept` tokens of a [batch, token] `shape`, with zeros for the rest."""
    if x.shape[:-1] != shape:
        return forward(x)
    at_kept = forward(x[:, kept])
    output = at_kept.new_zeros(*shape, at_kept.shape[-1])
    output[:, kept] = at_kept
    return output


def replace_forwards(forwards: Forwards, undo: Undo) -> None:
    """Give modules other `forward` functions until `undo` is applied."""
    undo.later(_restore_forwards, {module: vars(module).get("forward") for module in forwards})
    for module, forward in forwards.items():
        vars(module)["forward"] = forward


def _restore_forwards(originals: dict[nn.Module, Any]) -> None:
    for module, original in originals.items():
        if original is None:
            vars(module).pop("forward", None)
        else:
            vars(module)["forward"] = original
