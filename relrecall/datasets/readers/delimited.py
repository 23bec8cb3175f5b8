"""CSV and TSV, with any of the usual separators."""

import csv
import io
from collections.abc import Iterator
from pathlib import Path

from relrecall.datasets.readers.rows import Cells, Row
from relrecall.datasets.readers.schema import MAX_TITLE_ROWS, Schema, likeliest_header, rows_below_header
from relrecall.errors import RelrecallError
from relrecall.views.spreadsheets import as_written

DELIMITERS = "\t;,|"


def delimited_rows(text: str, path: Path, schema: Schema) -> Iterator[Row]:
    delimiter = _delimiter(text, path, schema)
    lines = _tab_separated(text, path) if delimiter == "\t" else _split(text, path, delimiter, quote='"')
    rows = rows_below_header(str(path), lines, schema)
    if rows is None:
        raise schema.unknown_layout(path, likeliest_header(line.values for line in lines[:MAX_TITLE_ROWS]))
    return rows


def _delimiter(text: str, path: Path, schema: Schema) -> str:
    """The separator with which one of the first lines is a header."""
    lines = text.split("\n", MAX_TITLE_ROWS)[:MAX_TITLE_ROWS]
    splits = [(delimiter, line[:10_000].split(delimiter)) for line in lines for delimiter in DELIMITERS]
    for fields in schema.headers:
        for delimiter, cells in splits:
            if schema.is_header(cells, fields):
                return delimiter
    raise schema.unknown_layout(path, likeliest_header(cells for _, cells in splits))


def _tab_separated(text: str, path: Path) -> list[Cells]:
    """Such files are often written with no quoting at all, so that a quote is only text."""
    try:
        lines = _split(text, path, "\t", quote='"')
    except RelrecallError:
        return _split(text, path, "\t", quote=None)
    swallowed_rows = any("\t" in cell and "\n" in cell for line in lines for cell in line.values)
    return _split(text, path, "\t", quote=None) if swallowed_rows else lines


def _split(text: str, path: Path, delimiter: str, quote: str | None) -> list[Cells]:
    reader = csv.reader(
        io.StringIO(text), delimiter=delimiter, quotechar=quote, skipinitialspace=True, strict=True
    )
    lines, number = [], 1
    try:
        for values in reader:
            lines.append(Cells(f"{path}, line {number}", list(map(as_written, values))))
            number = reader.line_num + 1
    except csv.Error as error:
        raise RelrecallError(
            f'{path}, line {number}: {error}. Close each quote, and write a " in quotes as "".'
        ) from error
    return lines
