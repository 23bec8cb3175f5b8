"""Float32 arithmetic on half-precision weights, which are widened one operation at a time."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, overrides
from torch.nn import functional

from relrecall.models.running.kernels import linear
from relrecall.runs.threads import Undo

ROUNDING = {"float32": 1e-3, "float16": 2e-2, "bfloat16": 1e-1}  # the relative error of a whole pass
WIDENED_VALUES = 2**24  # the most of one matrix that is held in float32
_HALF = (torch.float16, torch.bfloat16)
_NO_ARITHMETIC = frozenset(
    {"__get__", "__len__", "size", "dim", "numel", "stride", "data_ptr", "is_floating_point", "is_contiguous"}
    | {"t", "transpose", "permute", "view", "detach", "__setitem__", "__hash__"}
)


def dtype_name(dtype: torch.dtype | str) -> str:
    return str(dtype).removeprefix("torch.")


def pin_arithmetic(device: torch.device, undo: Undo) -> None:
    """Until `undo` is applied, switch off the caller's modes that would lower the precision."""
    kind = device.type
    if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
        undo.later(torch.set_autocast_enabled, kind, True)
        torch.set_autocast_enabled(kind, False)


def compute_in_float32(undo: Undo) -> None:
    """Until `undo` is applied, this thread computes what it would with float32 copies of all tensors."""
    mode = _Float32Arithmetic()
    undo.later(_leave, mode)
    mode.__enter__()


def restore_embedding_scale(model: Any) -> None:
    """Gemma's is no stored weight, yet loading rounds it to the weights' type."""
    embeddings = model.get_input_embeddings()
    if hasattr(embeddings, "scalar_embed_scale"):
        embeddings.embed_scale = torch.tensor(embeddings.scalar_embed_scale, device=embeddings.weight.device)


def _leave(mode: overrides.TorchFunctionMode) -> None:
    if overrides._get_current_function_mode() is mode:
        mode.__exit__(None, None, None)


class _Float32Arithmetic(overrides.TorchFunctionMode):
    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        name = getattr(function, "__name__", "")
        is_in_place = name.endswith("_") and not name.endswith("__")
        if name in _NO_ARITHMETIC or (is_in_place and _is_half(args[0])):
            return function(*args, **kwargs)
        if function is functional.embedding:  # only the rows that are read
            return function(*args, **kwargs).float()
        if function is functional.linear and len(args) > 1 and _is_half(args[1]):
            return _linear(*args, **kwargs)
        return function(*_widened(args), **{key: _widened(value) for key, value in kwargs.items()})


def _is_half(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype in _HALF


def _widened(value: Any) -> Any:
    if _is_half(value):
        return value.float()
    if isinstance(value, torch.dtype) and value in _HALF:
        return torch.float32
    if type(value) in (tuple, list):
        return type(value)(map(_widened, value))
    return value


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    product = _WidenedProduct.apply(x.float(), weight)
    return product if bias is None else product + bias.float()


class _WidenedProduct(torch.autograd.Function):
    """`x @ weight.T`. Autograd's own product would keep every widened weight for the backward pass."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor) -> Tensor:
        context.parts = weight.split(max(1, WIDENED_VALUES // weight.shape[1]))
        products = [linear(x, part.float()) for part in context.parts]
        return products[0] if len(products) == 1 else torch.cat(products, dim=-1)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:  # type: ignore[override]
        pieces = gradient.split([len(part) for part in context.parts], dim=-1)
        return sum(piece @ part.float() for piece, part in zip(pieces, context.parts, strict=True)), None
