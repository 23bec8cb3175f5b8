"""A device that is no GPU, but is as strict as one. It computes on the CPU.

It refuses mixed devices and `.numpy()`, counts the times that the host would wait for it or send it something, and can
run out of memory. Importing this registers it for the whole process, so `test_devices.py` runs its users in another.
"""

import functools
from collections import Counter

import torch
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils.backend_registration import _DummyBackendModule, _setup_privateuseone_for_python_backend

from relrecall.runs.transfers import PINNING_DEVICES

NAME = "fake"
aten = torch.ops.aten
INDEXING = {aten.index, aten.index_put_, aten.index_put, aten._index_put_impl_}
# Their result, or its shape, is needed on the host.
WAITING = {
    *(aten._local_scalar_dense, aten.item, aten.is_nonzero, aten.equal, aten._linalg_check_errors),
    *(
        aten.nonzero,
        aten.masked_select,
        aten.bincount,
        aten._unique2,
        aten.unique_consecutive,
        aten.repeat_interleave,
    ),
}
transfers = Counter()  # "waits" and "uploads". An upload from memory that is not pinned is both


class Backend(_DummyBackendModule):
    free_bytes = 2**36
    largest_tensor = 2**36

    def device_count(self):
        return 2

    def mem_get_info(self, device):
        return self.free_bytes, 2**36

    def memory_reserved(self, device):
        return 0

    memory_allocated = memory_reserved


backend = Backend()
_setup_privateuseone_for_python_backend(NAME, backend)
_grad = torch.autograd.grad


def _grad_on_this_thread(*args, **kwargs):
    """Autograd has a thread of its own for only one such device."""
    with torch.autograd.set_multithreading_enabled(False):
        return _grad(*args, **kwargs)


def _pin_memory(tensor):
    pinned = tensor.clone()
    pinned.is_pinned_for_fake = True
    return pinned


torch.autograd.grad = _grad_on_this_thread
torch.Tensor.pin_memory = _pin_memory
PINNING_DEVICES.add(NAME)


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values, device):
        layout = dict(strides=values.stride(), storage_offset=values.storage_offset(), dtype=values.dtype)
        tensor = cls._make_wrapper_subclass(
            cls, values.shape, device=torch.device(NAME, device.index or 0), **layout
        )
        tensor.values_on_cpu = values
        return tensor

    def __repr__(self):
        return f"{self.values_on_cpu} on {self.device}"

    def __deepcopy__(self, memo):
        copied = self.detach().clone()
        return (
            torch.nn.Parameter(copied, self.requires_grad) if isinstance(self, torch.nn.Parameter) else copied
        )

    def tolist(self):
        return self.cpu().tolist()

    def data_ptr(self):
        return self.values_on_cpu.data_ptr()

    def untyped_storage(self):
        return self.values_on_cpu.untyped_storage()

    @classmethod
    def __torch_dispatch__(cls, operation, types, args, kwargs=None):
        return _run(operation, *args, **kwargs or {})


def _run(operation, *args, **kwargs):
    device, kind = _device_of(operation, args, kwargs), operation.overloadpacket
    if kind in WAITING or (kind in INDEXING and any(_is_mask_on_device(index) for index in args[1])):
        transfers["waits"] += 1
    result = operation(*_mapped(_to_cpu, args), **{name: _to_cpu(value) for name, value in kwargs.items()})
    if kind is aten.copy_:
        return args[0]
    if device.type == "cpu":
        return result
    is_new = _makes_new_tensors(operation)
    if is_new and any(part.nbytes > backend.largest_tensor for part in _tensors_in([result])):
        raise torch.OutOfMemoryError("The fake device is out of memory.")
    wrapped = _mapped(lambda part: OnDevice(part, device) if torch.is_tensor(part) else part, result)
    return wrapped if is_new else return_and_correct_aliasing(operation, args, kwargs, wrapped)


def _device_of(operation, args, kwargs):
    """Where the result goes."""
    kind = operation.overloadpacket
    tensors = list(_tensors_in([*args, *kwargs.values()]))
    if kind is aten.copy_ or kwargs.get("device") is not None:
        target = args[0].device if kind is aten.copy_ else kwargs["device"]
        source = args[1] if kind is aten.copy_ else args[0] if kind is aten._to_copy else None
        if torch.is_tensor(source) and source.numel() and source.device.type != target.type:
            if target.type != "cpu":
                transfers["uploads"] += 1
            if target.type == "cpu" or not hasattr(source, "is_pinned_for_fake"):
                transfers["waits"] += 1
        return target
    if kind in INDEXING and not args[0].is_cpu:  # indices may come from the CPU
        from_cpu = [index for index in args[1] if index is not None and index.is_cpu]
        transfers.update(["uploads", "waits"] * len(from_cpu))
        tensors = [tensor for tensor in tensors if not any(tensor is index for index in from_cpu)]
    devices = {tensor.device for tensor in tensors if tensor.ndim or not tensor.is_cpu}
    if len(devices) > 1:
        raise RuntimeError(f"Expected all tensors to be on the same device, but {operation} got {devices}.")
    return devices.pop()


@functools.cache
def _makes_new_tensors(operation):
    return not any(returned.alias_info for returned in operation._schema.returns)


# torch's pytree functions would take most of the time.
def _mapped(change, value):
    if isinstance(value, (list, tuple)):
        return (list if isinstance(value, list) else tuple)(_mapped(change, part) for part in value)
    return change(value)


def _tensors_in(values):
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, (list, tuple)):
            yield from _tensors_in(value)


def _is_mask_on_device(index):
    return isinstance(index, OnDevice) and index.dtype == torch.bool


def _to_cpu(value):
    if isinstance(value, torch.device):
        return torch.device("cpu")
    return value.values_on_cpu if isinstance(value, OnDevice) else value


# Functions that make a tensor have no tensor to dispatch on.
_factories = torch.library.Library("aten", "IMPL")
for _operation in (aten.empty.memory_format, aten.empty_strided.default):
    _factories.impl(
        _operation, lambda *args, op=_operation, **kwargs: _run(op, *args, **kwargs), "PrivateUse1"
    )
for _operation in (aten.arange.default, aten.arange.start, aten.arange.start_step, aten.eye.default):
    _factories.impl(
        _operation, lambda *args, op=_operation, **kwargs: _run(op, *args, **kwargs), "PrivateUse1"
    )
_factories.impl(
    "_copy_from",
    lambda source, target, blocking=False: _run(aten.copy_.default, target, source),
    "PrivateUse1",
)
