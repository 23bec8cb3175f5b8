"""Choosing the reader for a file or a table in memory."""

import dataclasses
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from relrecall.datasets.readers.delimited import delimited_rows
from relrecall.datasets.readers.json_files import is_json, json_rows
from relrecall.datasets.readers.parquet import parquet_rows
from relrecall.datasets.readers.rows import Cells, Row, Schema, record_rows, table_rows
from relrecall.datasets.readers.text import read_text, require_size
from relrecall.datasets.readers.workbooks import workbook_rows
from relrecall.errors import RelrecallError
from relrecall.runs.files import remember_input


def read_rows(source: Any, schema: Schema, encoding: str | None = None) -> Iterator[Row]:
    if isinstance(source, str | os.PathLike):
        return _file_rows(Path(source).expanduser(), schema, encoding)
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


def source_name(source: Any) -> str:
    return os.fspath(source) if isinstance(source, str | os.PathLike) else type(source).__name__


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
    return json_rows(text, path, schema) if is_json(text, path) else delimited_rows(text, path, schema)


def _as_record(item: Any) -> Any:
    return vars(item) if dataclasses.is_dataclass(item) else item


def _dataset_records(dataset: Any) -> Iterator[tuple[str, Any]]:
    """A Hugging Face Dataset's records, with its numbered classes by name."""
    classes = {column: kind.names for column, kind in dataset.features.items() if hasattr(kind, "names")}
    for number, record in enumerate(dataset.to_list()):
        for column, names in classes.items():
            is_labelled = record[column] is not None and record[column] >= 0
            record[column] = names[record[column]] if is_labelled else None
        yield f"Dataset row {number}", record
