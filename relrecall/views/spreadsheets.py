"""Tables as CSV files that a spreadsheet shows and does not run."""

import re
from pathlib import Path
from typing import Any

import pandas as pd

from relrecall.runs.files import replacing


def write_csv(path: Path, frame: pd.DataFrame) -> None:
    frame = frame.reset_index(allow_duplicates=True) if any(frame.index.names) else frame.copy()
    for place, kind in enumerate(frame.dtypes):
        if not pd.api.types.is_numeric_dtype(kind):
            frame.isetitem(place, frame.iloc[:, place].astype(object).map(_inert))
    with replacing(path) as scratch:
        frame.rename(columns=_inert).to_csv(scratch, index=False, encoding="utf-8-sig")


def _inert(value: Any) -> Any:
    is_formula = isinstance(value, str) and re.match(r"[\t\r]|\s*[=+\-@]", value)
    return f"'{value}" if is_formula else value
