"""What every result can do: show itself, become tables, and be saved.

A saved result is one zip file of `result.json`, `arrays.safetensors` and Parquet tables. Loading builds
only this package's exported classes, and runs no stored code.
"""

import dataclasses
import functools
import io
import json
import os
import zipfile
import zlib
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd
import safetensors.torch
import torch

import relrecall
from relrecall.errors import RelrecallError
from relrecall.runs.files import replacing

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

FORMAT = 1
FILE_NAME = "result.zip"
MAX_UNPACKED_BYTES = 8 * 2**30


@functools.cache
def versions() -> dict[str, str]:
    return {name: version(name) for name in ("relrecall", "transformer-lens", "transformers", "torch")}


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Result:
    """Base of all results. `settings` holds the model and every argument that shaped the numbers."""

    settings: dict[str, Any]
    versions: dict[str, str] = dataclasses.field(default_factory=lambda: dict(versions()))

    def summary(self) -> dict[str, Any]:
        """The headline attributes by name, as `--json` prints them."""
        raise NotImplementedError

    def tables(self) -> dict[str, pd.DataFrame]:
        """Every table by name, as `--out` writes them. The first is `to_frame()`."""
        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return {name: value for name, value in values.items() if isinstance(value, pd.DataFrame)}

    def to_frame(self) -> pd.DataFrame:
        return next(iter(self.tables().values())).copy()

    def figure(self) -> "Figure":
        """The main plotly figure."""
        if not (figures := self.figures()):
            raise RelrecallError(f"A {type(self).__name__} has no figure. Use to_frame().")
        return figures[0]

    def figures(self) -> list["Figure"]:
        """Every plotly figure of the report, in order."""
        from relrecall.views.pages import figures_of

        return figures_of(self)

    def report(self, folder: str | os.PathLike[str]) -> Path:
        """Write `report.html`, the tables as CSV and `result.zip` into `folder`; return the page's path."""
        from relrecall.views.report import write_report

        return write_report(Path(folder), {"": self})

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write one file that `relrecall.load` reads (`result.zip`, if `path` is a folder)."""
        target = _file(path)
        arrays: dict[str, torch.Tensor] = {}
        frames: list[pd.DataFrame] = []
        document = {"format": FORMAT, "result": _encode(self, arrays, frames)}
        with replacing(target) as scratch, zipfile.ZipFile(scratch, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("result.json", json.dumps(document, indent=1))
            archive.writestr("arrays.safetensors", safetensors.torch.save(arrays))
            for number, frame in enumerate(frames):
                archive.writestr(f"table-{number}.parquet", frame.to_parquet())
        return target

    def _attached(self, model: Any) -> Self:
        """This result, able to run `model`. Most results never need one."""
        return self

    def _repr_html_(self) -> str:
        from relrecall.views.report import fragment

        return fragment(self)

    def _ipython_display_(self) -> None:
        from relrecall.views.report import display

        display(self)


def load(path: str | os.PathLike[str], *, model: Any = None) -> Any:
    """Open a saved result. A probe uses `model`, or else loads the one it names when first asked."""
    source = _file(path)
    try:
        with zipfile.ZipFile(source) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED_BYTES:
                raise RelrecallError(f"{source} unpacks to over 8 GiB, more than any result. Check the path.")
            document = json.loads(archive.read("result.json"))
            if document["format"] > FORMAT:
                raise RelrecallError(
                    f"{source} has the newer format {document['format']}. Upgrade relrecall."
                )
            arrays = safetensors.torch.load(archive.read("arrays.safetensors"))
            result = _decode(document["result"], arrays, archive)
    except RelrecallError:
        raise
    except OSError as error:
        raise RelrecallError(f"Cannot open {source}: {error.strerror or error}. Check the path.") from error
    except (
        zipfile.BadZipFile,
        zlib.error,
        safetensors.SafetensorError,
        LookupError,
        TypeError,
        ValueError,
        AttributeError,
        RecursionError,
    ) as error:
        raise RelrecallError(
            f"{source} is damaged or is not a relrecall result ({error}). Give a file made by .save() or --out."
        ) from error
    return result if model is None else result._attached(model)


def _file(path: str | os.PathLike[str]) -> Path:
    place = Path(path).expanduser()
    return place / FILE_NAME if place.is_dir() or os.fspath(path).endswith(("/", os.sep)) else place


def _encode(value: Any, arrays: dict[str, torch.Tensor], frames: list[pd.DataFrame]) -> Any:
    """Anything but a scalar or a list becomes an object whose key says what it was."""
    if isinstance(value, torch.Tensor):
        name = str(len(arrays))
        arrays[name] = value.detach().cpu().contiguous().clone()
        return {"tensor": name}
    if isinstance(value, pd.DataFrame):
        frames.append(value)
        return {"table": f"table-{len(frames) - 1}.parquet"}
    if dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value) if not field.name.startswith("_")]
        fields = {name: _encode(getattr(value, name), arrays, frames) for name in names}
        return {"class": type(value).__name__, "fields": fields}
    if isinstance(value, Mapping):
        return {"dict": {key: _encode(item, arrays, frames) for key, item in value.items()}}
    if isinstance(value, list | tuple):
        items = [_encode(item, arrays, frames) for item in value]
        return {"tuple": items} if isinstance(value, tuple) else items
    return value.item() if isinstance(value, np.generic) else value


def _decode(value: Any, arrays: dict[str, torch.Tensor], archive: zipfile.ZipFile) -> Any:
    decode = functools.partial(_decode, arrays=arrays, archive=archive)
    match value:
        case {"tensor": name}:
            return arrays[name]
        case {"table": name}:
            return pd.read_parquet(io.BytesIO(archive.read(name)))
        case {"class": name, "fields": fields}:
            built = getattr(relrecall, name)
            if not (isinstance(built, type) and (issubclass(built, Result) or name == "Example")):
                raise TypeError(f"{name} is not a result")
            return built(**{key: decode(item) for key, item in fields.items()})
        case {"dict": items}:
            return {key: decode(item) for key, item in items.items()}
        case {"tuple": items}:
            return tuple(map(decode, items))
        case list():
            return list(map(decode, value))
    return value
