"""Faster float32 arithmetic on x86 CPUs, switched on for one forward pass at a time.

PyTorch sends float32 products to MKL, which leaves AVX-512 unused on AMD processors. The oneDNN
library that PyTorch also ships uses it on any processor, at the same precision. On Intel's, MKL stays: oneDNN
reaches half its rate there on the wide, transposed weights of GPT-2.
"""

import functools
import platform
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn import functional

from relrecall.runs.threads import Undo

Forwards = dict[nn.Module, Callable[..., Any]]
FEWEST_WEIGHTS = 2**16  # below which oneDNN gains nothing, though it compiles a kernel for each new shape


@functools.cache
def _is_onednn_faster() -> bool:
    description = Path("/proc/cpuinfo")
    processor = description.read_text() if description.exists() else platform.processor()
    has_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return torch.backends.mkldnn.is_available() and has_avx512 and "GenuineIntel" not in processor


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `torch.nn.functional.linear`, by the faster route where there is one."""
    primal, tangent = forward_ad.unpack_dual(x)
    if tangent is not None:
        return _with_tangent(primal, tangent, weight, bias)
    is_float32_on_cpu = x.is_cpu and x.dtype == weight.dtype == torch.float32 and x.numel() > 0
    if torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad):
        if not is_float32_on_cpu or weight.requires_grad:
            return functional.linear(x, weight, bias)
        return _Product.apply(x, weight) if bias is None else _Product.apply(x, weight) + bias
    is_large = weight.numel() >= FEWEST_WEIGHTS
    if is_float32_on_cpu and is_large and _is_onednn_faster() and torch.backends.mkldnn.enabled:
        # oneDNN reads either layout, and a copy that keeps the layout is several times faster.
        weight = weight.T.contiguous().T if weight.stride(0) == 1 else weight.contiguous()
        return torch.ops.mkldnn._linear_pointwise(x.contiguous(), weight, bias, "none", [], "")
    return functional.linear(x, weight, bias)


def _with_tangent(primal: Tensor, tangent: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Return a dual product. Many tangents at one point come with copies of it, whose product is needed once."""
    if primal.is_cpu and primal.ndim > 2 and torch.equal(primal, primal[:1].expand_as(primal)):
        output = linear(primal[:1], weight, bias).expand(len(primal), *primal.shape[1:-1], -1).contiguous()
    else:
        output = linear(primal, weight, bias)
    return forward_ad.make_dual(output, _of_nonzero_rows(tangent, weight))


def _of_nonzero_rows(x: Tensor, weight: Tensor) -> Tensor:
    """Return `x @ weight.T`. A derivative is zero at the tokens that it has not reached."""
    rows = x.reshape(-1, x.shape[-1])
    is_nonzero = rows.any(1) if x.is_cpu else None  # elsewhere, asking would mean waiting
    if is_nonzero is None or is_nonzero.all():
        return linear(x, weight)
    output = rows.new_zeros(len(rows), len(weight))
    output[is_nonzero] = linear(rows[is_nonzero], weight)
    return output.view(*x.shape[:-1], -1)


class _Product(torch.autograd.Function):
    """`x @ weight.T` for fixed weights, which takes the faster route backwards too, and under `torch.vmap`."""

    @staticmethod
    def forward(x: Tensor, weight: Tensor) -> Tensor:
        return _of_nonzero_rows(x, weight)

    @staticmethod
    def setup_context(context: Any, inputs: Any, output: Tensor) -> None:
        context.weight = inputs[1]

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:  # type: ignore[override]
        return _Product.apply(gradient, context.weight.T), None

    @staticmethod
    def vmap(info: Any, axes: Any, x: Tensor, weight: Tensor) -> tuple[Tensor, int]:
        return _Product.apply(x.movedim(axes[0], 0), weight), 0


def fast_forwards(root: nn.Module) -> Forwards:
    """Return equivalent, faster `forward` functions for the modules of `root` that have one."""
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
