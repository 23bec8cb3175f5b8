"""Choosing the reader for a file, a folder or a table in memory."""

import hashlib
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import is_dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from relrecall.datasets.readers.delimited import delimited_rows
from relrecall.datasets.readers.json_files import is_json, json_rows
from relrecall.datasets.readers.parquet import parquet_rows
from relrecall.datasets.readers.rows import Cells, Row
from relrecall.datasets.readers.schema import Schema, UnknownLayout, record_rows, table_rows
from relrecall.datasets.readers.semeval import is_semeval, semeval_rows
from relrecall.datasets.readers.text import read_text, require_size
from relrecall.datasets.readers.workbooks import workbook_rows
from relrecall.errors import RelrecallError, warn
from relrecall.plurals import counted
from relrecall.runs.files import remember_input

DATA_SUFFIXES = (".csv", ".tsv", ".txt", ".json", ".jsonl", ".ndjson", ".parquet", ".xlsx")


class Reading(NamedTuple):
    rows: list[Row]
    other_files: dict[Path, UnknownLayout]  # of a folder or a list: those in which nothing fits


def read_rows(source: Any, schema: Schema, encoding: str | None = None) -> list[Row]:
    """The rows of a table, a file, a folder or a list of files."""
    reading = read_source(source, schema, encoding)
    pass_over(source, reading.other_files)
    return reading.rows


def read_source(source: Any, schema: Schema, encoding: str | None) -> Reading:
    if not is_collection(source):
        return Reading(_one_source(source, schema, encoding), {})
    reading = Reading([], {})
    for path, name in _files(source).items():
        try:
            reading.rows.extend(_one_file(path, name, schema, encoding))
        except UnknownLayout as error:
            reading.other_files[path] = error
    if reading.other_files and not reading.rows:
        raise next(iter(reading.other_files.values()))
    return reading


def pass_over(source: Any, files: Mapping[Path, UnknownLayout]) -> None:
    """A folder may hold other files. One that was named must be read."""
    for path, error in files.items():
        if not isinstance(source, str | os.PathLike) and path in [Path(name).expanduser() for name in source]:
            raise error
    if files:
        names = ", ".join(path.name for path in list(files)[:10])
        warn(
            f"Passed over {counted(len(files), 'file')} in no known layout.",
            aside=f"To see why, load one alone: {names}.",
        )


def require_one_version(rows: Iterable[Row]) -> None:
    """mParaRel and BEAR have a folder for each language, with the same files in each."""
    first_by_name: dict[str, Path] = {}
    for file in dict.fromkeys(row.file for row in rows if row.file is not None):
        if (first := first_by_name.setdefault(file.name, file)) != file and re.match(
            r"P\d+\b|metadata", file.name
        ):
            raise RelrecallError(
                f"{first} and {file} seem to be two versions of one relation, as in two languages. Give the folder "
                "of one, and its templates' folder as templates= (--templates)."
            )


def is_collection(source: Any) -> bool:
    if isinstance(source, str | os.PathLike):
        return os.path.isdir(os.path.expanduser(source))
    is_list = isinstance(source, list | tuple) and len(source) > 0
    return is_list and all(isinstance(item, str | os.PathLike) for item in source)


def source_name(source: Any) -> str:
    """Never a path, as results are sent on."""
    if isinstance(source, str | os.PathLike):
        return os.path.basename(os.path.abspath(os.path.expanduser(source)))
    return ", ".join(map(source_name, source)) if is_collection(source) else type(source).__name__


def source_record(source: Any, rows: Sequence[Row]) -> dict[str, Any]:
    """What results record of a user's source: its name, and a hash of its files, or of its cells in memory."""
    hashes = [short_hash(file.read_bytes()) for file in dict.fromkeys(row.file for row in rows) if file]
    if len(hashes) != 1:
        hashes = [short_hash(repr(hashes or [row.cells for row in rows]).encode())]
    name = source_name(source)
    return {"data": "./sample" if name == "sample" else name, "data_hash": hashes[0]}  # not the bundled one


def short_hash(content: bytes) -> str:
    """The start of what `sha256sum` prints."""
    return hashlib.sha256(content).hexdigest()[:12]


def _files(source: Any) -> dict[Path, str]:
    """Each file, with its name from the folder that was given."""
    files: dict[Path, str] = {}
    for name in [source] if isinstance(source, str | os.PathLike) else source:
        path = Path(name).expanduser()
        inside = [
            file
            for file in sorted(path.rglob("*"))
            if file.suffix.lower() in DATA_SUFFIXES
            and file.is_file()
            and not any(part.startswith((".", "~$")) for part in file.relative_to(path).parts)
        ]
        if path.is_dir() and not inside:
            raise RelrecallError(
                f"The folder {path} holds no {', '.join(DATA_SUFFIXES)} file. Check the path."
            )
        files |= {file: (source_name(path) / file.relative_to(path)).as_posix() for file in inside or [path]}
    return files


def _one_source(source: Any, schema: Schema, encoding: str | None) -> list[Row]:
    if isinstance(source, str | os.PathLike):
        return _one_file(Path(source).expanduser(), source_name(source), schema, encoding)
    return schema.completed(_rows_in_memory(source, schema), f"The {type(source).__name__}")


def _one_file(path: Path, name: str, schema: Schema, encoding: str | None) -> list[Row]:
    """Its rows say where they are by `name`, as the message of a skipped one is kept."""
    rows = (
        replace(row, file=path, where=name + row.where.removeprefix(str(path)))
        for row in _file_rows(path, schema, encoding)
    )
    return schema.completed(rows, path)


def _rows_in_memory(source: Any, schema: Schema) -> Iterator[Row]:
    if isinstance(source, pd.DataFrame):
        lines = (Cells(f"DataFrame row {label}", values) for label, *values in source.itertuples(name=None))
        return table_rows("DataFrame", list(source.columns), lines, schema)
    if hasattr(source, "features") and hasattr(source, "to_list"):
        return record_rows(_dataset_records(source), schema)
    if isinstance(source, Sequence) and not isinstance(source, bytes):
        return record_rows(((f"item {n}", _as_record(item)) for n, item in enumerate(source)), schema)
    raise RelrecallError(
        f"Cannot read a {type(source).__name__}. Give a path, a DataFrame, a list of dicts or one split of "
        "a Hugging Face Dataset."
    )


def _file_rows(path: Path, schema: Schema, encoding: str | None) -> Iterator[Row]:
    try:
        require_size(path, path.stat().st_size)
        with path.open("rb") as file:
            magic = file.read(4)
        remember_input(path)
        if magic == b"PAR1":
            return parquet_rows(path, schema)
        if magic == b"PK\x03\x04":
            return workbook_rows(path, schema)
        text = read_text(path, encoding)
    except OSError as error:
        raise RelrecallError(
            f"Cannot read {path}: {error.strerror or error}. Give a file's path or a bundled data set's name."
        ) from error
    if is_semeval(text):
        return semeval_rows(text, path, schema)
    return json_rows(text, path, schema) if is_json(text, path) else delimited_rows(text, path, schema)


def _as_record(item: Any) -> Any:
    return vars(item) if is_dataclass(item) else item


def _dataset_records(dataset: Any) -> Iterator[tuple[str, Any]]:
    """A Hugging Face Dataset's records, with its numbered classes by name."""
    classes = {column: kind.names for column, kind in dataset.features.items() if hasattr(kind, "names")}
    for number, record in enumerate(dataset.to_list()):
        for column, names in classes.items():
            is_labelled = record[column] is not None and record[column] >= 0
            record[column] = names[record[column]] if is_labelled else None
        yield f"Dataset row {number}", record
