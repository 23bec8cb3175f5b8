"""A table's rows, whatever format they came in, and what to do with bad ones."""

import ast
import contextlib
import json
import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeGuard, TypeVar

import numpy as np
import pandas as pd

from relrecall.errors import RelrecallError, warn
from relrecall.plurals import counted

Item = TypeVar("Item")
LISTED_PROBLEMS = 5
LABEL_KEYS = ("label", "name", "text", "str", "chosen", "value")  # of a record that stands for an entity
ALIAS_KEYS = ("aliases", "alias", "alternatives", "alternative")
_PYTHON_LITERAL = re.compile(r"""\[\s*(['"{].*['"}]\s*)?\]|\{['"].*:.*\}""", re.DOTALL)


class Cells(NamedTuple):
    """A line of a table, before its header is known."""

    where: str
    values: Sequence[Any]


@dataclass(frozen=True)
class Row:
    """Cells by the schema's field names. A `problem` makes it a bad row."""

    where: str
    cells: Mapping[str, Any]
    problem: str | None = None
    record: Any = ()  # as it came, or the table's header, to list the keys of an unknown layout
    file: Path | None = None

    def text(self, field: str, *, required: bool = True) -> str:
        """A cell as trimmed, tidied text. A record gives its label."""
        value = self.cells.get(field)
        if isinstance(record := _evaluated(value), Mapping):
            value = _label(record, field)
        if is_blank(value):
            if required:
                hint = ' (pandas reads "NA" and "None" as missing unless keep_default_na=False)'
                raise RelrecallError(f"the {field} is missing{hint if isinstance(value, float) else ''}.")
            return ""
        if isinstance(value, bool) or not isinstance(value, str | int | float | np.number):
            raise RelrecallError(f"the {field} is a {type(value).__name__}, not text. Store it as text.")
        whole = isinstance(value, float) and value.is_integer()
        text = tidy(str(int(value) if whole else value)).strip()
        if control := re.search("[\x00-\x08\x0e-\x1f]", text):
            raise RelrecallError(f"the {field} holds the control character {control[0]!r}. Remove it.")
        return text

    def flag(self, field: str) -> bool | None:
        """A cell as True or False, or None if it is blank."""
        value = self.cells.get(field)
        if is_blank(value):
            return None
        word = str(value).strip().casefold()
        if word not in ("true", "false"):
            raise RelrecallError(f"{field} must be true, false or blank, not {value!r}.")
        return word == "true"

    def texts(self, field: str) -> list[str]:
        """The texts of a cell that holds one or a list of them."""
        return [Row(self.where, {field: value}).text(field) for value in self.values(field)]

    def aliases(self, field: str) -> list[str]:
        """The other names that a cell's records list beside their labels."""
        records = [Row(self.where, value) for value in self.values(field) if isinstance(value, Mapping)]
        return [name for record in records for key in ALIAS_KEYS for name in record.texts(key)]

    def values(self, field: str) -> list[Any]:
        """What a cell lists, or else the cell itself, without blanks."""
        cell = _evaluated(self.cells.get(field))
        return [value for value in (cell if is_list(cell) else [cell]) if not is_blank(value)]

    def holds_list(self, field: str) -> bool:
        return is_list(_evaluated(self.cells.get(field)))


def is_list(value: Any) -> TypeGuard[Sequence[Any]]:
    return isinstance(value, list | tuple | np.ndarray)


def _evaluated(cell: Any) -> Any:
    """The list or record in a cell of text, as JSON or as pandas writes it; or else the cell itself."""
    if isinstance(cell, str) and _PYTHON_LITERAL.fullmatch(cell.strip()):
        for parse in (json.loads, ast.literal_eval):
            with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError):
                return parse(cell.strip())
    return cell


def _label(record: Mapping[str, Any], field: str) -> Any:
    for key in LABEL_KEYS:
        if not is_blank(record.get(key)):
            return record[key]
    raise RelrecallError(
        f"the {field} is a record with no label. It has the keys: {', '.join(map(str, record))}. Choose one with "
        "columns=, where a dot goes into a nested key, as in 'head.name'."
    )


def convert_rows(
    rows: Iterable[Row], convert: Callable[[Row], Item], skip_bad_rows: bool
) -> tuple[list[Item], tuple[str, ...]]:
    """The converted rows, and a message for each one skipped."""
    items, problems = [], []
    for row in rows:
        try:
            if row.problem:
                raise RelrecallError(row.problem)
            items.append(convert(row))
        except RelrecallError as error:
            problems.append(f"{row.where}: {error}")
    if problems:
        listed = "\n".join(problems[:LISTED_PROBLEMS])
        if len(problems) > LISTED_PROBLEMS:
            listed += f"\n... and {len(problems) - LISTED_PROBLEMS} more."
        if not skip_bad_rows:
            raise RelrecallError(f"{listed}\nFix this, or pass skip_bad_rows=True (--skip-bad-rows).")
        warn(f"Skipped {counted(len(problems), 'bad row')}.", aside=f"\n{listed}")
    if not items:
        raise RelrecallError("The data has no usable rows. Check that it is the file you meant.")
    return items, tuple(problems)


def tidy(text: str) -> str:
    """Composed accents and ordinary spaces: the other forms look the same but tokenise differently."""
    return re.sub("[\xa0\u2007\u202f]", " ", unicodedata.normalize("NFC", text))


def simplified(keyword: str) -> str:
    """Without the ways in which typing a keyword varies: letter case and width, spaces, and a final full stop."""
    return unicodedata.normalize("NFKC", keyword).strip().casefold().rstrip(".")


def whole_number(value: Any, name: str) -> int:
    """Spreadsheets and data frames write 12 as 12.0."""
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        if (number := float(value)).is_integer() and number >= 0:
            return int(number)
    raise RelrecallError(f"{name} must be a whole number from 0, not {value!r}.")


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return bool(pd.api.types.is_scalar(value) and pd.isna(value))
