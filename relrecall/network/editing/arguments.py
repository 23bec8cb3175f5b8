"""Reading the numbers, tensors and lists of heads that an edit is given."""

import math
from numbers import Integral, Real
from typing import Any

import torch
import xxhash
from torch import Tensor

from relrecall.errors import RelrecallError, require_count

Pairs = tuple[tuple[int, int], ...]
Values = Tensor | tuple[Tensor, ...]  # a tuple has one for each question, and they may differ in length


class Digest(str):
    """A large tensor in a result's settings. It prints and compares as its shape and hash, and is saved whole, once."""

    tensor: Tensor

    @classmethod
    def of(cls, values: Tensor) -> "Digest":
        values = values.detach().to("cpu", torch.float32).contiguous()
        digest = cls(f"{list(values.shape)} {xxhash.xxh3_128_hexdigest(values.numpy().data)}")
        digest.tensor = values
        return digest


def head_pairs(heads: Any) -> Pairs:
    """Distinct (layer, head) pairs, from a list, an array, one pair alone, or a table such as `top_heads()`."""
    return layer_pairs("head", heads)


def layer_pairs(unit: str, given: Any) -> Pairs:
    """The same for any `unit` of a layer, which also names the table's second column."""
    is_named = {"layer", unit} <= set(getattr(given, "columns", ()))
    pairs = _as_list(given[["layer", unit]] if is_named else given)
    if len(pairs) == 2 and all(isinstance(number, Integral) for number in pairs):
        pairs = [pairs]
    pairs = [_as_list(pair) for pair in pairs]
    for pair in pairs:
        if len(pair) != 2:
            raise RelrecallError(
                f"{unit}s must be (layer, {unit}) pairs, such as [(9, 8)], not {given!r:.60}."
            )
        require_count(0, layer=pair[0], **{unit: pair[1]})
    return tuple(dict.fromkeys((int(layer), int(number)) for layer, number in pairs))


def layer_list(name: str, given: Any) -> tuple[int, ...]:
    """One layer or several, in the order given."""
    layers = _as_list(given)
    for layer in layers:
        require_count(0, **{name: layer})
    return tuple(map(int, layers))


def as_values(name: str, given: Any) -> Values:
    """A tensor is neither copied nor detached, so that gradients reach it."""
    if isinstance(given, list | tuple) and given and all(getattr(part, "ndim", 0) for part in given):
        return tuple(as_tensor(name, part) for part in given)
    return as_tensor(name, given)


def as_tensor(name: str, given: Any) -> Tensor:
    given = given.tensor if isinstance(given, Digest) else given
    try:
        values = given if isinstance(given, Tensor) else torch.tensor(_plain(given), dtype=torch.float32)
    except (TypeError, ValueError, RuntimeError) as error:
        raise RelrecallError(
            f"{name} must be a tensor, an array or a list of numbers, not {given!r:.60}."
        ) from error
    if values.is_cpu and not values.isfinite().all():  # to ask a device would be to wait for it
        raise RelrecallError(f"{name} must hold finite numbers only, but has NaN or infinity.")
    return values


def as_factor(name: str, given: Any) -> float | Tensor:
    """A number; or a tensor, to learn it or to give each question its own."""
    if isinstance(given, Real) and math.isfinite(given):
        return float(given)
    if given is None or isinstance(given, Real | str):
        raise RelrecallError(f"{name} must be a finite number, not {given!r}.")
    return as_tensor(name, given)


def frozen(values: Tensor) -> Tensor:
    """A copy that no later change or gradient reaches."""
    return values.detach().to("cpu", torch.float32, copy=True)


def listed(values: Any) -> Any:
    """As JSON holds it."""
    if isinstance(values, tuple | list):
        return list(map(listed, values))
    return values.tolist() if isinstance(values, Tensor) else values


def _plain(values: Any) -> Any:
    values = values.to_numpy() if hasattr(values, "to_numpy") else values
    return values.copy() if hasattr(values, "strides") else values  # torch takes no reversed array


def _as_list(values: Any) -> list[Any]:
    values = values.to_numpy() if hasattr(values, "to_numpy") else values
    values = values.tolist() if hasattr(values, "tolist") else values
    if not hasattr(values, "__iter__") or isinstance(values, str):
        return [values]
    return [each.tolist() if hasattr(each, "tolist") else each for each in values]
