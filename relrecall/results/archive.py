"""A result as one zip file of `result.json`, `arrays.safetensors` and Parquet tables.

Reading builds registered classes only, and runs no stored code. In the JSON, anything but a scalar or a
list is an object whose key says what it was.
"""

import dataclasses
import io
import json
import os
import zipfile
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import safetensors.torch
import torch

from relrecall.errors import RelrecallError
from relrecall.network.editing.arguments import Digest
from relrecall.results.migrations import from_format_1

FORMAT = 2
FILE_NAME = "result.zip"
MAX_UNPACKED_BYTES = 8 * 2**30
LONG_LIST = 16  # from this length, equal lists of floats are stored once
USERS_PREFIX = "user:"  # so that a user's class never clashes with one of the package's, now or later
_DAMAGE = (zipfile.BadZipFile, zlib.error, safetensors.SafetensorError, RecursionError)
_MISFIT = (LookupError, TypeError, ValueError, AttributeError)

_classes: dict[str, type] = {}


def register(cls: type) -> None:
    """Let a dataclass be stored. Its name alone is saved, so it may move; a redefinition replaces it."""
    _classes[stored_name(cls)] = cls


def archive_path(path: str | os.PathLike[str]) -> Path:
    place = Path(path).expanduser()
    is_folder = place.is_dir() or os.fspath(path).endswith(("/", os.sep))
    return place / FILE_NAME if is_folder else place


def archive_bytes(result: Any) -> bytes:
    """One result always gives the same bytes, as its members have no date."""
    encoder, content = _Encoder(), io.BytesIO()
    document = {"format": FORMAT, "result": encoder.encode(result)}
    members = {
        "result.json": json.dumps(document, indent=1).encode(),
        "arrays.safetensors": safetensors.torch.save(encoder.arrays),
    }
    with zipfile.ZipFile(content, "w") as archive:
        for name, member in (members | encoder.tables).items():
            archive.writestr(zipfile.ZipInfo(name), member, zipfile.ZIP_DEFLATED)
    return content.getvalue()


def stored_kind(path: Path) -> str | None:
    """The `stored_name` of the result in a file; None if it holds none."""
    try:
        with zipfile.ZipFile(path) as archive:
            return str(json.loads(archive.read("result.json"))["result"]["class"])
    except (OSError, *_DAMAGE, *_MISFIT):
        return None


def read_archive(path: Path, import_class: Callable[[str], object]) -> Any:
    """`import_class` is called with each class's name, as a class registers itself only once imported."""
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED_BYTES:
                raise RelrecallError(f"{path} unpacks to over 8 GiB, more than any result. Check the path.")
            document = json.loads(archive.read("result.json"))
            if document["format"] > FORMAT:
                raise RelrecallError(f"{path} has the newer format {document['format']}. Upgrade relrecall.")
            return _Decoder(archive, import_class, document["format"]).decode(document["result"])
    except RelrecallError:
        raise
    except OSError as error:
        raise RelrecallError(f"Cannot open {path}: {error.strerror or error}. Check the path.") from error
    except (*_DAMAGE, *_MISFIT) as error:
        raise RelrecallError(
            f"{path} is damaged or is not a relrecall result ({error}). Give a file made by .save() or --out."
        ) from error


def stored_name(cls: type) -> str:
    is_the_packages = cls.__module__.partition(".")[0] == "relrecall"
    return cls.__name__ if is_the_packages else USERS_PREFIX + cls.__name__


class _Encoder:
    def __init__(self) -> None:
        self.arrays: dict[str, torch.Tensor] = {}
        self.tables: dict[str, bytes] = {}
        self._float_lists: dict[tuple[float, ...], str] = {}
        self._digests: dict[str, str] = {}

    def encode(self, value: Any) -> Any:
        match value:
            case np.generic():
                return self.encode(value.item())
            case Digest():
                if value not in self._digests:
                    self._digests[value] = self._add_array(value.tensor)
                return {"digest": self._digests[value]}
            case None | bool() | int() | float() | str():
                return value
            case torch.Tensor():
                return {"tensor": self._add_array(value)}
            case np.ndarray() if value.dtype.kind in "biuf":
                return {"array": self._add_array(torch.from_numpy(value.copy()))}
            case pd.DataFrame():
                return {"table": self._add_table(value)}
            case pd.Series():
                return {"series": self._add_table(value.to_frame("values")), "name": self.encode(value.name)}
            case Mapping() if all(isinstance(key, str) for key in value):
                return {"dict": {key: self.encode(item) for key, item in value.items()}}
            case Mapping():
                return {"pairs": [[self.encode(key), self.encode(item)] for key, item in value.items()]}
            case tuple():
                return {"tuple": [self.encode(item) for item in value]}
            case list() if len(value) >= LONG_LIST and all(type(item) is float for item in value):
                return {"floats": self._add_floats(tuple(value))}
            case list():
                return [self.encode(item) for item in value]
        return self._encode_instance(value)

    def _encode_instance(self, value: Any) -> Any:
        name = stored_name(type(value))
        if name not in _classes:
            raise RelrecallError(
                f"A {type(value).__name__} cannot be saved. A result's fields may hold numbers, text, tensors, "
                "arrays, tables, results, and lists, tuples and dicts of those. A field whose name starts with "
                "an underscore is not saved."
            )
        saved = [field.name for field in dataclasses.fields(value) if field.init and field.name[0] != "_"]
        return {"class": name, "fields": {field: self.encode(getattr(value, field)) for field in saved}}

    def _add_array(self, tensor: torch.Tensor) -> str:
        name = str(len(self.arrays))
        self.arrays[name] = tensor.detach().cpu().contiguous().clone()
        return name

    def _add_floats(self, values: tuple[float, ...]) -> str:
        """A study repeats its model's steering vectors in the settings of each of its traces."""
        if values not in self._float_lists:
            self._float_lists[values] = self._add_array(torch.tensor(values, dtype=torch.float64))
        return self._float_lists[values]

    def _add_table(self, frame: pd.DataFrame) -> str:
        name = f"table-{len(self.tables)}.parquet"
        try:
            self.tables[name] = frame.to_parquet()
        except (TypeError, ValueError, NotImplementedError) as error:
            raise RelrecallError(
                f"A table cannot be saved: {error}. Keep one plain type in each column."
            ) from error
        return name


class _Decoder:
    def __init__(self, archive: zipfile.ZipFile, import_class: Callable[[str], object], version: int) -> None:
        self._archive, self._import_class, self._version = archive, import_class, version
        self._arrays = safetensors.torch.load(archive.read("arrays.safetensors"))
        self._float_lists: dict[str, list[float]] = {}

    def decode(self, value: Any) -> Any:
        match value:
            case {"tensor": name}:
                return self._arrays[name]
            case {"array": name}:
                return self._arrays[name].numpy()
            case {"digest": name}:
                return Digest.of(self._arrays[name])
            case {"floats": name}:
                if name not in self._float_lists:
                    self._float_lists[name] = self._arrays[name].tolist()
                return self._float_lists[name]
            case {"table": name}:
                return pd.read_parquet(io.BytesIO(self._archive.read(name)))
            case {"series": table, "name": name}:
                return self.decode({"table": table})["values"].rename(self.decode(name))
            case {"class": name, "fields": fields}:
                self._import_class(name)  # first, as that also registers the records within it
                fields = {field: self.decode(item) for field, item in fields.items()}
                if self._version == 1:
                    name, fields = from_format_1(name, fields)
                return self._class(name)(**fields)
            case {"dict": items}:
                return {key: self.decode(item) for key, item in items.items()}
            case {"pairs": pairs}:
                return {self.decode(key): self.decode(item) for key, item in pairs}
            case {"tuple": items}:
                return tuple(map(self.decode, items))
            case list():
                return list(map(self.decode, value))
        return value

    def _class(self, name: str) -> type:
        if name in _classes:
            return _classes[name]
        if name.startswith(USERS_PREFIX):
            raise RelrecallError(
                f"{self._archive.filename} holds a {name.removeprefix(USERS_PREFIX)}, which is not one of "
                "relrecall's own results. Import or define that class first."
            )
        raise TypeError(f"{name} is not a result of this version")
