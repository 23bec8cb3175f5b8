"""A table's rows and headers, whatever format they came in, and what to do with bad ones."""

import contextlib
import re
import unicodedata
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pandas as pd

from relrecall.errors import RelrecallError

Item = TypeVar("Item")
MAX_TITLE_ROWS = 30
LISTED_PROBLEMS = 5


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

    def text(self, field: str, *, required: bool = True) -> str:
        """A cell as trimmed, tidied text."""
        value = self.cells.get(field)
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


@dataclass(frozen=True)
class Schema:
    """The fields of a table, each with the other headers that people give it."""

    synonyms: Mapping[str, tuple[str, ...]]
    required: tuple[str, ...]

    def field(self, header: object) -> str | None:
        for field, synonyms in self.synonyms.items():
            if _simplified(header) in map(_simplified, (field, *synonyms)):
                return field
        return None

    def columns(self, headers: Iterable[Any], where: str) -> dict[str, int]:
        """Each field's column. Its own name wins over a synonym; two equal claims are an error."""
        claims: dict[str, list[tuple[int, Any]]] = {}
        for column, header in enumerate(headers):
            if field := self.field(header):
                claims.setdefault(field, []).append((column, header))
        columns = {}
        for field, claimants in claims.items():
            by_own_name = [claim for claim in claimants if _simplified(claim[1]) == _simplified(field)]
            best = by_own_name or claimants
            if len(best) > 1:
                names = " and ".join(repr(header) for _, header in best)
                raise RelrecallError(f"{where}: both {names} could be the {field}. Rename or remove one.")
            columns[field] = best[0][0]
        return columns

    def is_header(self, cells: Sequence[Any]) -> bool:
        return set(self.required) <= set(map(self.field, cells))

    def no_header(self, name: object) -> RelrecallError:
        return RelrecallError(f"{name} has no header with the columns {', '.join(self.required)}. Add one.")


def table_rows(name: str, header: Sequence[Any], lines: Iterable[Cells], schema: Schema) -> Iterator[Row]:
    columns = schema.columns(header, name)
    if not columns:
        raise schema.no_header(name)
    width = max(column + 1 for column, title in enumerate(header) if not is_blank(title))
    for where, values in lines:
        cells = {field: values[column] if column < len(values) else None for field, column in columns.items()}
        repeats_header = all(
            isinstance(cell, str) and cell == header[columns[field]] for field, cell in cells.items()
        )
        if all(map(is_blank, values)) or repeats_header:
            continue
        spills = not all(map(is_blank, values[width:]))
        yield Row(where, cells, "it has more cells than the header. Quote the text." if spills else None)


def rows_below_header(name: str, lines: Sequence[Cells], schema: Schema) -> Iterator[Row] | None:
    """A title may precede the header. None if there is no header."""
    for number, line in enumerate(lines[:MAX_TITLE_ROWS]):
        if schema.is_header(line.values):
            return table_rows(name, line.values, lines[number + 1 :], schema)
    return None


def record_rows(records: Iterable[tuple[str, Any]], schema: Schema) -> Iterator[Row]:
    """Rows from (where, mapping) pairs, whose keys may differ from one to the next."""
    columns_by_keys: dict[tuple[Any, ...], dict[str, int]] = {}
    for where, record in records:
        if isinstance(record, Row):
            yield record
        elif not isinstance(record, Mapping):
            yield Row(where, {}, f"expected a record with {', '.join(schema.required)}.")
        elif not all(map(is_blank, record.values())):
            keys, values = tuple(record), list(record.values())
            if keys not in columns_by_keys:
                columns_by_keys[keys] = schema.columns(keys, where)
            yield Row(where, {field: values[column] for field, column in columns_by_keys[keys].items()})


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
        warnings.warn(f"Skipped {len(problems)} bad row(s):\n{listed}", stacklevel=3)
    if not items:
        raise RelrecallError("The data has no usable rows. Check that it is the file you meant.")
    return items, tuple(problems)


def tidy(text: str) -> str:
    """Composed accents and ordinary spaces: the other forms look the same but tokenise differently."""
    return re.sub("[\xa0\u2007\u202f]", " ", unicodedata.normalize("NFC", text))


def whole_number(value: Any, name: str) -> int:
    """Spreadsheets and data frames write 12 as 12.0."""
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        if (number := float(value)).is_integer() and number >= 0:
            return int(number)
    raise RelrecallError(f"{name} must be a whole number from 0, not {value!r}.")


def _simplified(header: object) -> str:
    return re.sub(r"[\W_]+", "", str(header)).casefold()


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return bool(pd.api.types.is_scalar(value) and pd.isna(value))
