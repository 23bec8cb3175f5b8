"""Telling whether a model is still the same: its weights, its options and its code."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
import xxhash
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

_KNOWN_CODE = (
    "torch",
    "transformers",
    "transformers_modules",
    "transformer_lens",
    "accelerate",
    "peft",
    "relrecall",
)
_INCIDENTAL_OPTIONS = ("name", "device", "dtype", "version", "architectures", "token", "output_", "use_cache")
_ADAPTER_SWITCHES = ("_disable_adapters", "_active_adapter")
_CHANGED_BY_A_PASS = ("training", "max_seq_len_cached", "attention_scaling")
_MODULE_INTERNALS = frozenset(vars(nn.Module()))
_SAMPLES = 256
_CHUNK_VALUES = 2**22


def digest(tensor: Tensor) -> str:
    """A hash of every byte, which is the same on any device."""
    in_memory_order = _flat_bytes(tensor).cpu().numpy()
    return f"{_form(tensor)}{xxhash.xxh3_128_hexdigest(in_memory_order.data)}"


def mark(tensor: Tensor) -> str:
    return marks([tensor])[0]


def marks(tensors: Sequence[Tensor]) -> list[str]:
    """Each changes with its tensor, however that is written to. A device computes its own, with one wait."""
    sums = {place: _checksum(tensor) for place, tensor in enumerate(tensors) if not tensor.is_cpu}
    fetched: dict[int, int] = {}
    for device in {total.device for total in sums.values()}:
        places = [place for place, total in sums.items() if total.device == device]
        fetched.update(zip(places, torch.stack([sums[place] for place in places]).tolist(), strict=True))
    return [
        digest(tensor) if tensor.is_cpu else f"{_form(tensor)}{fetched[place]}"
        for place, tensor in enumerate(tensors)
    ]


def _checksum(tensor: Tensor) -> Tensor:
    """Each 16 bits times a random odd multiplier for their place, summed modulo 2**64."""
    raw = _flat_bytes(tensor)
    words = raw.view(torch.int16) if len(raw) % 2 == 0 else raw
    multipliers = _multipliers(tensor.device)
    sums = torch.stack([(part * multipliers[: len(part)]).sum() for part in words.split(_CHUNK_VALUES)])
    return (sums * multipliers[-len(sums) :]).sum()


class Fingerprints:
    """Hashes of one model. They spare a GPU the copy of any weight that has not changed."""

    def __init__(self) -> None:
        self._digests: dict[str, tuple[str, str]] = {}  # by name: a mark, and the digest that goes with it

    def of(self, module: nn.Module, config: Any, *, with_buffers: bool = True) -> str:
        """Buffers are computed on loading, so their last bits can differ between machines."""
        parts = [options(module, config)]
        named = dict(tensors(module, with_buffers=with_buffers))
        for (name, tensor), now in zip(named.items(), marks(list(named.values())), strict=True):
            if name not in self._digests or self._digests[name][0] != now:
                self._digests[name] = now, now if tensor.is_cpu else digest(tensor)
            parts.append(self._digests[name][1])
        return xxhash.xxh3_128_hexdigest(" ".join(parts).encode())


def tensors(module: nn.Module, *, with_buffers: bool = True) -> Iterator[tuple[str, Tensor]]:
    yield from module.named_parameters()
    for owner_name, owner in module.named_modules() if with_buffers else ():
        rope_type = str(getattr(owner, "rope_type", "")) if "rope_type" in vars(owner) else ""
        follows_length = "dynamic" in rope_type or "longrope" in rope_type
        if not follows_length:
            yield from owner.named_buffers(owner_name, recurse=False)


def options(module: nn.Module, config: Any) -> str:
    """The configuration, and the numbers and switches that modules keep, such as a scale or an epsilon."""
    configured = [
        item
        for item in sorted(config.to_dict().items())
        if not any(word in item[0] for word in _INCIDENTAL_OPTIONS)
    ]
    kept = [
        (type(part).__qualname__, [item for item in vars(part).items() if _is_option(*item)])
        for part in module.modules()
        if _library(type(part)) != "transformer_lens" and not hasattr(type(part), "from_pretrained")
    ]
    return repr((configured, kept))


def structure(module: nn.Module) -> list[Any]:
    """Equal lists mean the same modules, running the same functions."""
    return [(part, type(part).forward, vars(part).get("forward")) for part in module.modules()]


def unknown_code(module: nn.Module) -> list[str]:
    """The modules that run a user's own code, which no hash can vouch for."""
    return [
        name or type(part).__name__
        for name, part in module.named_modules()
        if not all(map(_is_known, (type(part).forward, *filter(_is_function, vars(part).values()))))
    ]


def own_attributes(module: nn.Module) -> list[Any]:
    """The tensors and plain values that modules of a user's own keep outside their parameters."""
    parts = [part for part in module.modules() if not _is_known(type(part).forward)]
    kept = [value for part in parts for name, value in vars(part).items() if name not in _MODULE_INTERNALS]
    leaves = tree_leaves(kept)
    return [*filter(_is_plain, leaves), *marks([leaf for leaf in leaves if isinstance(leaf, Tensor)])]


def buffer_samples(module: nn.Module) -> tuple[float, ...]:
    """Values from all over each buffer. Unlike a hash, they can be compared to within rounding."""
    weights = set(map(id, module.parameters()))
    buffers = [tensor.flatten() for _, tensor in tensors(module) if id(tensor) not in weights]
    return tuple(value for flat in buffers for value in flat[:: 1 + len(flat) // _SAMPLES].float().tolist())


def _is_option(name: str, value: Any) -> bool:
    is_public = not name.startswith("_") and name not in _CHANGED_BY_A_PASS
    return (is_public or name in _ADAPTER_SWITCHES) and _is_plain(value)


def _is_plain(value: Any) -> bool:
    if isinstance(value, Mapping):
        return all(map(_is_plain, value.values()))
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return value is None or isinstance(value, int | float | str)


def _is_function(value: Any) -> bool:
    return callable(value) and not isinstance(value, nn.Module | type)


def _is_known(function: Callable[..., Any]) -> bool:
    function = getattr(function, "func", function)
    # Not `__module__`, which `functools.wraps` copies from the function that was replaced.
    if (defined_in := getattr(function, "__globals__", None)) is not None:
        return str(defined_in.get("__name__")).partition(".")[0] in _KNOWN_CODE
    return _library(function) in _KNOWN_CODE or _library(type(function)) in ("builtins", *_KNOWN_CODE)


def _library(owner: Any) -> str:
    return str(getattr(owner, "__module__", "")).partition(".")[0]


def _form(tensor: Tensor) -> str:
    """A square matrix and its transpose have the same shape and bytes, in another order of axes."""
    return f"{tensor.dtype}{tuple(tensor.shape)}{_memory_order(tensor)}"


def _memory_order(tensor: Tensor) -> list[int]:
    strides = tensor.stride()
    return sorted(range(tensor.ndim), key=lambda axis: -strides[axis])


def _flat_bytes(tensor: Tensor) -> Tensor:
    """In memory order, so that a transposed weight is not copied."""
    return (
        tensor.detach()
        .permute(_memory_order(tensor))
        .contiguous()
        .view(math.prod(tensor.shape))
        .view(torch.uint8)
    )


@functools.cache
def _multipliers(device: torch.device) -> Tensor:
    drawn = torch.randint(2**62, (_CHUNK_VALUES,), generator=torch.Generator().manual_seed(0))
    return (2 * drawn + 1).to(device)
