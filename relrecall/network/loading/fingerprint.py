"""Telling whether a model is still the same: its weights, its options and its code."""

import functools
import re
import weakref
from collections.abc import Callable, Mapping, Sequence
from enum import Enum
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from torch import Tensor, nn
from transformers import PreTrainedModel

_KNOWN_CODE = re.compile(r"(torch|transformers(_modules)?|transformer_lens|accelerate|peft|relrecall)\b")
# Attributes and configuration options that say how a model was loaded, stored or trained, not what it computes.
_RECORDS = re.compile(
    r"_?name_or_path|model_name|architectures|transformers_version|(torch_)?dtype|device|n_devices|hf_device_map"
    r"|\w+_token_id|tokenizer\w*|default_prepend_bos|output_(attentions|hidden_states|router_logits)|loss_type"
    r"|use_(cache|attn_result|split_qkv_input|attn_in|hook_mlp_in)|(generation|kernel|peft)_config|warnings_issued"
    r"|all_tied_weights_keys|_?gradient_checkpointing\w*|_is_hf_initialized|_hf_hook|_old_forward|forward|_caches"
)
_LONGROPE_OUTPUTS = re.compile(r"(?!.*original).*inv_freq")  # a pass chooses them by its length
_WRAPPERS = ("transformer_lens.model_bridge", "transformer_lens.hook_points")
_CONFIGS = ("cfg", "config")
_MODULE_INTERNALS = frozenset(vars(nn.Module()))
_PLAIN = (type(None), int, float, str, Enum, torch.dtype)
_DEPTH = 6  # to which objects within an attribute are followed
_SAMPLES = 256
_CHUNK_VALUES = 2**22

_written_by_passes: "weakref.WeakKeyDictionary[nn.Module, set[str]]" = weakref.WeakKeyDictionary()


class Contents(NamedTuple):
    """All that a model computes from."""

    code: list[Any]  # its modules and their functions, to be compared by identity
    options: str  # its configuration, and what modules keep besides tensors, such as a scale or an epsilon
    weights: list[Tensor]
    buffers: list[Tensor]  # with the tensors that are plain attributes


def contents(model: nn.Module) -> Contents:
    code, options = [], []
    describer = _Describer(model)
    for module in model.modules():
        attributes = _attributes(module)
        forwards = [type(module).forward, vars(module).get("forward")]
        code.append([module, *forwards, *filter(_is_function, attributes.values())])
        own_code = [forward for forward in forwards if forward and not _is_known(forward)]
        options += [
            type(module).__qualname__,
            *attributes,
            *map(describer, [*attributes.values(), *own_code]),
        ]
    return Contents(code, repr(options), list(model.parameters()), describer.tensors)


def ignore_what_a_pass_writes(model: nn.Module, run_pass: Callable[[], object]) -> None:
    """Leave out of `contents` the attributes that `run_pass` changes, such as a module's note of its input."""

    def read() -> dict[tuple[nn.Module, str], Any]:
        describer, found = _Describer(model), {}
        for module in model.modules():
            for name, value in _attributes(module).items():
                describer.tensors.clear()
                found[module, name] = describer(value), marks(describer.tensors)
        return found

    before = read()
    run_pass()
    for (module, name), now in read().items():
        if before.get((module, name)) != now and name not in _CONFIGS:
            _written_by_passes.setdefault(module, set()).add(name)


def unknown_code(model: nn.Module) -> list[str]:
    """Return the names of the modules that run a user's own code, which no hash can vouch for."""
    return [
        name or type(module).__name__
        for name, module in model.named_modules()
        if not all(map(_is_known, (type(module).forward, *filter(_is_function, vars(module).values()))))
    ]


def buffer_samples(model: nn.Module) -> tuple[float, ...]:
    """Return values from all over each buffer. Unlike a hash, they can be compared to within rounding."""
    buffers = [tensor.flatten() for tensor in contents(model).buffers]
    return tuple(value for flat in buffers for value in flat[:: 1 + len(flat) // _SAMPLES].float().tolist())


def hash_of(*parts: object) -> str:
    return xxhash.xxh3_128_hexdigest(repr(parts).encode())


def digest(tensor: Tensor) -> str:
    """Return a hash of every byte, which is the same on any device."""
    in_memory_order = _flat_bytes(tensor).cpu().numpy()
    return f"{_form(tensor)}{xxhash.xxh3_128_hexdigest(in_memory_order.data)}"


def marks(tensors: Sequence[Tensor]) -> list[str]:
    """Return for each tensor a text that changes with it. A device computes its own, with one wait for all."""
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
    """Return each 16 bits times a random odd multiplier for their place, summed modulo 2**64."""
    raw = _flat_bytes(tensor)
    words = raw.view(torch.int16) if len(raw) % 2 == 0 else raw
    multipliers = _multipliers(tensor.device)
    sums = torch.stack([(part * multipliers[: len(part)]).sum() for part in words.split(_CHUNK_VALUES)])
    return (sums * multipliers[-len(sums) :]).sum()


class _Describer:
    """Turns attributes into plain values that are equal in any process. It sets their tensors aside."""

    def __init__(self, model: nn.Module) -> None:
        self.tensors: list[Tensor] = []
        self._model = model
        self._configs: dict[int, str] = {}  # most modules hold the same one

    def __call__(self, value: Any, depth: int = _DEPTH) -> Any:
        if isinstance(value, _PLAIN):
            return value
        if isinstance(value, Tensor):
            self.tensors.append(value)
            return "tensor"
        if isinstance(value, np.ndarray | np.generic):
            return value.tolist()
        if id(value) in self._configs:
            return self._configs[id(value)]
        if depth == 0 or (isinstance(value, nn.Module) and value in self._model.modules()):
            return type(value).__qualname__
        inner = functools.partial(self, depth=depth - 1)
        if isinstance(value, Mapping):
            return [(key, inner(value[key])) for key in sorted(value, key=str) if not _is_record(key)]
        if isinstance(value, list | tuple):
            return list(map(inner, value))
        if isinstance(value, set | frozenset):
            return sorted(repr(inner(item)) for item in value)
        if isinstance(value, functools.partial):
            return inner([value.func, value.args, value.keywords])
        if hasattr(value, "__qualname__"):
            return value.__qualname__
        if hasattr(value, "to_dict"):
            return self._configs.setdefault(id(value), hash_of(self(value.to_dict())))
        return type(value).__qualname__, inner(getattr(value, "__dict__", None))


def _attributes(module: nn.Module) -> dict[str, Any]:
    """Return the buffers and attributes that a module may compute from."""
    kept = vars(module).copy()
    if "hook_dict" in kept or type(module).__module__.startswith(_WRAPPERS):  # the rest serves their hooks
        return {name: kept[name] for name in _CONFIGS if name in kept}
    kept.update(module.named_buffers(recurse=False, remove_duplicate=False))
    names = kept.keys() - _MODULE_INTERNALS - _written_by_passes.get(module, set())
    if "longrope" in str(kept.get("rope_type")):
        names = {name for name in names if not _LONGROPE_OUTPUTS.fullmatch(name)}
    if isinstance(module, PreTrainedModel) and _is_known(type(module).forward):
        names = {name for name in names if not name.startswith("_")}  # the rest is transformers's bookkeeping
    return {name: kept[name] for name in sorted(names) if not _is_record(name)}


@functools.cache
def _is_record(name: Any) -> bool:
    return _RECORDS.fullmatch(str(name)) is not None


def _is_function(value: Any) -> bool:
    return callable(value) and not isinstance(value, nn.Module | type)


def _is_known(function: Callable[..., Any]) -> bool:
    function = getattr(function, "func", function)
    # Not `__module__`, which `functools.wraps` copies from the function that was replaced.
    if (defined_in := getattr(function, "__globals__", None)) is not None:
        return bool(_KNOWN_CODE.match(str(defined_in.get("__name__"))))
    libraries = [str(getattr(owner, "__module__", "")) for owner in (function, type(function))]
    return libraries[1] == "builtins" or any(map(_KNOWN_CODE.match, libraries))


def _form(tensor: Tensor) -> str:
    """Return its type, shape and order of axes. Only the last tells a square matrix from its transpose."""
    return f"{tensor.dtype}{tuple(tensor.shape)}{_memory_order(tensor)}"


def _memory_order(tensor: Tensor) -> list[int]:
    strides = tensor.stride()
    return sorted(range(tensor.ndim), key=lambda axis: -strides[axis])


def _flat_bytes(tensor: Tensor) -> Tensor:
    """Return its bytes in memory order, so that a transposed weight is not copied."""
    in_order = tensor.detach().permute(_memory_order(tensor)).contiguous()
    return in_order.view(tensor.numel()).view(torch.uint8)


@functools.cache
def _multipliers(device: torch.device) -> Tensor:
    drawn = torch.randint(2**62, (_CHUNK_VALUES,), generator=torch.Generator().manual_seed(0))
    return (2 * drawn + 1).to(device)
