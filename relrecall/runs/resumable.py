"""The one loop of every long run: find what is stored, compute the rest, and keep it as it comes."""

import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Generic, Protocol, TypeVar

import safetensors.torch
import xxhash
from torch import Tensor

from relrecall.runs.files import replacing

Key = TypeVar("Key", bound=Hashable)
Value = TypeVar("Value")
Fields = Mapping[str, Tensor]
SAVE_SECONDS = 5  # the most work that a kill can lose, besides the job in hand


class ResultCache(Protocol, Generic[Key, Value]):
    def find(self, keys: Sequence[Key]) -> dict[Key, Value]:
        """Those of `keys` that are stored and intact."""

    def keep(self, values: Mapping[Key, Value]) -> None: ...


def cached_map(
    keys: Sequence[Key],
    cache: ResultCache[Key, Value] | None,
    compute: Callable[[list[Key]], Iterable[Mapping[Key, Value]]],
) -> list[Value]:
    """The value of each key. `compute` gets the missing keys, and yields their values in parts of any size."""
    distinct = list(dict.fromkeys(keys))
    values = {} if cache is None else cache.find(distinct)
    missing = [key for key in distinct if key not in values]
    unsaved: dict[Key, Value] = {}
    saved_at = time.monotonic()
    try:
        for finished in compute(missing) if missing else ():
            values.update(finished)
            unsaved.update(finished)
            if cache is not None and time.monotonic() - saved_at > SAVE_SECONDS:
                cache.keep(unsaved)
                unsaved, saved_at = {}, time.monotonic()
    finally:  # an interrupt loses nothing that was finished
        if cache is not None and unsaved:
            cache.keep(unsaved)
    return [values[key] for key in keys]


class TensorCache:
    """Named tensors by key, in a folder that only gains files. A file is named by its checksum."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def find(self, keys: Sequence[str]) -> dict[str, Fields]:
        missing = set(keys)
        found: dict[str, Fields] = {}
        for path in sorted(self._folder.glob("*.safetensors")):
            stored = _read(path, missing) if missing else {}
            found |= stored
            missing -= stored.keys()
        return found

    def keep(self, values: Mapping[str, Fields]) -> None:
        tensors = {
            f"{key}/{name}": tensor.contiguous().clone()
            for key, fields in values.items()
            for name, tensor in fields.items()
        }
        content = safetensors.torch.save(tensors)
        with replacing(self._folder / f"{xxhash.xxh3_128_hexdigest(content)}.safetensors") as scratch:
            scratch.write_bytes(content)


def _read(path: Path, wanted: set[str]) -> dict[str, Fields]:
    """What the file holds of the wanted keys; nothing if it is damaged."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            names = [name for name in file.keys() if name.partition("/")[0] in wanted]  # noqa: SIM118 (it is no dict)
        content = path.read_bytes() if names else b""
    except (OSError, safetensors.SafetensorError):
        return {}
    if xxhash.xxh3_128_hexdigest(content) != path.stem:
        return {}
    tensors = safetensors.torch.load(content)
    values: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for name in names:
        key, _, field = name.partition("/")
        values[key][field] = tensors[name]
    return dict(values)
