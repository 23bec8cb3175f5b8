"""Float32 arithmetic: whatever modes the caller has set, and on half-precision weights too."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, overrides
from torch.nn import functional

from relrecall.network.running.kernels import linear
from relrecall.runs.threads import Guard, Undo

ROUNDING = {"float32": 1e-3, "float16": 2e-2, "bfloat16": 1e-1}  # the relative error of a whole pass
WIDENED_VALUES = 2**24  # the most of one matrix that is held in float32
_HALF = (torch.float16, torch.bfloat16)
_NO_ARITHMETIC = frozenset(
    {"__get__", "__len__", "size", "dim", "numel", "stride", "data_ptr", "is_floating_point", "is_contiguous"}
    | {"t", "transpose", "permute", "view", "detach", "__setitem__", "__hash__"}
)
_MATMUL_SWITCHES = [("cuda", "matmul"), ("mkldnn", "matmul")]
# A switch that is not set inherits from an "all" before it. Public names do not reach every one of them.
_SWITCHES = [
    ("generic", "all"),
    *((backend, kind) for backend in ("cuda", "mkldnn") for kind in ("all", "matmul", "conv", "rnn")),
]
_get_switch = torch._C._get_fp32_precision_getter
_set_switch = torch._C._set_fp32_precision_setter

# The switches belong to the whole process, so they stay pinned until the last holder lets go.
_holders: set[Undo] = set()
_unpin = Undo()
_guards: dict[int, Guard] = {}  # by process, as a fork may copy one that is held


def dtype_name(dtype: torch.dtype | str) -> str:
    return str(dtype).removeprefix("torch.")


def pin_arithmetic(device: torch.device, undo: Undo) -> None:
    """Until `undo` is applied, switch off autocast, TF32 and any other rounding of float32 products."""
    kind = device.type
    if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
        undo.later(torch.set_autocast_enabled, kind, True)
        torch.set_autocast_enabled(kind, False)
    undo.later(_one_thread_at_a_time, _release_switches, undo)
    _one_thread_at_a_time(_hold_switches, undo)


@contextmanager
def in_full_precision() -> Iterator[None]:
    """Pin the arithmetic outside a pass, as `@in_full_precision()` or in a `with` block. It may be nested."""
    undo = Undo()
    try:
        try:
            for kind in ("cpu", "cuda", "mps"):
                pin_arithmetic(torch.device(kind), undo)
            yield
        finally:
            undo.apply()
    finally:
        undo.apply()  # in case an interrupt came during the first


def tf32_settings(device: torch.device) -> dict[str, bool]:
    """Return what a result records of TF32. NVIDIA's own variable overrules torch, so it cannot be pinned."""
    return {"tf32": os.environ.get("NVIDIA_TF32_OVERRIDE") == "1"} if device.type == "cuda" else {}


def compute_in_float32(undo: Undo) -> None:
    """Until `undo` is applied, this thread computes what it would with float32 copies of all tensors."""
    mode = _Float32Arithmetic()
    undo.later(_leave, mode)
    mode.__enter__()


def restore_embedding_scale(model: Any) -> None:
    """Undo the rounding of Gemma's embedding scale, which loading casts to the weights' type."""
    embeddings = model.get_input_embeddings()
    if hasattr(embeddings, "scalar_embed_scale"):
        embeddings.embed_scale = torch.tensor(embeddings.scalar_embed_scale, device=embeddings.weight.device)


def _one_thread_at_a_time(change: Callable[[Undo], None], holder: Undo) -> None:
    _guards.setdefault(os.getpid(), Guard()).run(lambda _: change(holder))


def _hold_switches(holder: Undo) -> None:
    _holders.add(holder)
    were_exact = [switch for switch in _MATMUL_SWITCHES if _get_switch(*switch) == "ieee"]
    for switch in _SWITCHES:
        if (value := _get_switch(*switch)) != "ieee":  # one that inherits is left to go on inheriting
            _unpin.later(_set_switch, *switch, value)
            _set_switch(*switch, "ieee")
    # torch raises where its older switch contradicts these. Setting that one overwrites two of them.
    if (older := torch.get_float32_matmul_precision()) != "highest":
        for switch in _MATMUL_SWITCHES:
            _unpin.later(_set_switch, *switch, "ieee" if switch in were_exact else "none")
        _unpin.later(torch.set_float32_matmul_precision, older)
        torch.set_float32_matmul_precision("highest")


def _release_switches(holder: Undo) -> None:
    _holders.discard(holder)
    if not _holders:
        _unpin.apply()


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
