"""Moving tensors to and from a device, with as few waits as can be."""

from collections import defaultdict
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

Nested = TypeVar("Nested")
PINNING_DEVICES = {"cuda"}
MOST_PINNED_BYTES = 2**26  # torch keeps what it has pinned


def upload(values: Any, device: torch.device) -> Tensor:
    """A tensor, or a list of numbers, on `device`. Unless it is pinned first, the copy may wait for queued work."""
    tensor = torch.as_tensor(values)
    if device.type in PINNING_DEVICES and tensor.is_cpu and 0 < tensor.nbytes <= MOST_PINNED_BYTES:
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def download(values: Nested) -> Nested:
    """The same lists, tuples and dicts, with their tensors on the CPU. Those of one type travel together."""
    leaves, layout = tree_flatten(values)
    remote = defaultdict(list)
    for place, leaf in enumerate(leaves):
        if isinstance(leaf, Tensor) and not leaf.is_cpu:
            remote[leaf.device, leaf.dtype].append(place)
    for places in remote.values():
        joined = torch.cat([leaves[place].reshape(-1) for place in places]).cpu()
        for place, part in zip(
            places, joined.split([leaves[place].numel() for place in places]), strict=True
        ):
            leaves[place] = part.view(leaves[place].shape).clone()  # a view would pickle all that was joined
    return tree_unflatten(leaves, layout)
