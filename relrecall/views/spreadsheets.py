"""Tables as CSV files that a spreadsheet shows and does not run."""

import functools
import re
from typing import Any

import pandas as pd

# Text that already has apostrophes before such a start gets one more, so that `as_written` can take one off.
_FORMULA = re.compile(r"'*([\t\r]|\s*[=+\-@])")
_NUMBER = re.compile(r" *[+-][0-9]+([.,][0-9]+)*")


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


def as_written(cell: str) -> str:
    """A cell's text, without the apostrophe that kept it from running."""
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell


def _inert(value: Any) -> Any:
    is_formula = isinstance(value, str) and _FORMULA.match(value) and not _NUMBER.fullmatch(value)
    return f"'{value}" if is_formula else value
