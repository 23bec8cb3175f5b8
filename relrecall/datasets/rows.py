"""A table's rows and headers, whatever format they came in, and what to do with bad ones."""

import contextlib
import os
import re
import unicodedata
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import pandas as pd

from relrecall.errors import RelrecallError

Item = TypeVar("Item")


@dataclass(frozen=True)
class Row:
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
        name = _plain(header)
        return next((k for k, others in self.synonyms.items() if name in map(_plain, (k, *others))), None)

    def columns(self, headers: Iterable[Any], where: str) -> dict[str, int]:
        """Each field's column. Its own name wins over a synonym; two equal claims are an error."""
        claims: dict[str, list[tuple[int, Any]]] = {}
        for column, header in enumerate(headers):
            if field := self.field(header):
                claims.setdefault(field, []).append((column, header))
        for field, found in claims.items():
            found[:] = [claim for claim in found if _plain(claim[1]) == _plain(field)] or found
            if len(found) > 1:
                names = " and ".join(repr(header) for _, header in found)
                raise RelrecallError(f"{where}: both {names} could be the {field}. Rename or remove one.")
        return {field: found[0][0] for field, found in claims.items()}

    def is_header(self, cells: Sequence[Any]) -> bool:
        return set(self.required) <= set(map(self.field, cells))

    def no_header(self, name: object) -> RelrecallError:
        return RelrecallError(f"{name} has no header with the columns {', '.join(self.required)}. Add one.")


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
        listed = "\n".join(problems[:5] + [f"... and {len(problems) - 5} more."] * (len(problems) > 5))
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


def source_name(source: Any) -> str:
    return os.fspath(source) if isinstance(source, str | os.PathLike) else type(source).__name__


def _plain(header: object) -> str:
    return re.sub(r"[\W_]+", "", str(header)).casefold()


def is_blank(value: Any) -> bool:
    return not value.strip() if isinstance(value, str) else pd.api.types.is_scalar(value) and pd.isna(value)
