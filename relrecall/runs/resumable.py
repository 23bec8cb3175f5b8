"""The one loop of every long run: find what is stored, compute the rest, and keep it as it comes."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from relrecall.runs.cache import read_json, write_json

Key = TypeVar("Key", bound=Hashable)
Value = TypeVar("Value")


class Shelf(Protocol, Generic[Key, Value]):
    def find(self, keys: Sequence[Key]) -> dict[Key, Value]:
        """Those of `keys` that are stored and intact."""

    def keep(self, values: Mapping[Key, Value]) -> None: ...


def cached_map(
    keys: Sequence[Key],
    shelf: Shelf[Key, Value],
    compute: Callable[[list[Key]], Iterable[Mapping[Key, Value]]],
) -> list[Value]:
    """The value of each key. `compute` gets the missing keys, and yields their values in parts."""
    distinct = list(dict.fromkeys(keys))
    values = shelf.find(distinct)
    if missing := [key for key in distinct if key not in values]:
        for finished in compute(missing):
            shelf.keep(finished)
            values.update(finished)
    return [values[key] for key in keys]


class Entry(NamedTuple):
    """A key of a `JsonShelf`. Entries that are computed together share a file."""

    file: str
    name: str


class JsonShelf:
    """Small values in checksummed JSON files. Without a folder, it keeps nothing."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder

    def find(self, keys: Sequence[Entry]) -> dict[Entry, Any]:
        if self._folder is None:
            return {}
        files = {file: read_json(self._folder / f"{file}.json") or {} for file in {key.file for key in keys}}
        return {key: files[key.file][key.name] for key in keys if key.name in files[key.file]}

    def keep(self, values: Mapping[Entry, Any]) -> None:
        if self._folder is None:
            return
        additions: dict[Path, dict[str, Any]] = defaultdict(dict)
        for key, value in values.items():
            additions[self._folder / f"{key.file}.json"][key.name] = value
        for path, added in additions.items():
            write_json(path, (read_json(path) or {}) | added)
