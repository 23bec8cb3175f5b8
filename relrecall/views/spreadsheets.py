"""Tables as CSV files that a spreadsheet shows and does not run."""

import functools
import re
from pathlib import Path
from typing import Any

import pandas as pd

from relrecall.runs.files import replacing


def write_csv(path: Path, frame: pd.DataFrame) -> None:
    with replacing(path) as scratch:
        scratch.write_bytes(csv_bytes(frame))


def csv_bytes(frame: pd.DataFrame) -> bytes:
    frame = with_named_index(frame)
    for place, kind in enumerate(frame.dtypes):
        if not pd.api.types.is_numeric_dtype(kind):
            frame.isetitem(place, frame.iloc[:, place].astype(object).map(_inert))
    write = functools.partial(frame.rename(columns=_inert).to_csv, index=False)
    if "\r" in (text := write()):  # before Python 3.13, such a cell is quoted only if rows end in a CR too
        text = write(lineterminator="\r\n")
    return str(text).encode("utf-8-sig")


def with_named_index(frame: pd.DataFrame) -> pd.DataFrame:
    """A copy, in which an index that has a name is a column."""
    return frame.reset_index(allow_duplicates=True) if any(frame.index.names) else frame.copy()


def cell_text(value: Any) -> str:
    """As a reader sees it."""
    if pd.api.types.is_scalar(value) and pd.isna(value):
        return "\N{EN DASH}"
    if not isinstance(value, float):
        return str(value)
    if value.is_integer() and abs(value) > 1:
        return f"{value:,.0f}"
    return f"{value:.1e}" if 0 < abs(value) < 5e-4 else f"{value:.3f}"


def _inert(value: Any) -> Any:
    is_formula = isinstance(value, str) and re.match(r"[\t\r]|\s*[=+\-@]", value)
    return f"'{value}" if is_formula else value
