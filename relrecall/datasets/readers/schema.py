"""Which column or key holds which field: by its usual names, or as the user maps it."""

import difflib
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from relrecall.datasets.readers.rows import Cells, Row, is_blank, is_list
from relrecall.errors import RelrecallError

MAX_TITLE_ROWS = 30
LISTED_KEYS = 40
Fields = tuple[str, ...]


class UnknownLayout(RelrecallError):
    """No row of a file has the fields that are needed."""


class Column(NamedTuple):
    number: int
    inner_keys: tuple[str, ...] = ()

    def read(self, values: Sequence[Any]) -> Any:
        value = values[self.number] if self.number < len(values) else None
        for key in self.inner_keys:
            if isinstance(value, Mapping):
                value = value.get(key)
            elif is_list(value) and key.isdigit() and int(key) < len(value):
                value = value[int(key)]
            else:
                return None
        return value


@dataclass(frozen=True)
class Schema:
    """The fields of a table.

    Attributes:
        synonyms: Each field's other headers.
        required: The fields that a row needs.
        rare_synonyms: Headers that stand for a field only where none of its usual ones does.
        repeated: A field whose cell may list several records, each of which makes a row.
        unshared: The fields that such rows lose, as nothing says which of the records they are for.
        open_prefix: A header that begins with this, such as "spans.", is a field of its own.
        alternatives: Other sets of fields that will do.
        other_headers: Sets of fields that mark a table's header, though only `derive` can tell if they will do.
        derive: The fields that follow from a row in a public layout.
        families: The names of those layouts.
        mapped: The user's own header, or dotted path of keys, for some fields.
    """

    synonyms: Mapping[str, tuple[str, ...]]
    required: Fields
    rare_synonyms: Mapping[str, Fields] = field(default_factory=dict)
    repeated: str = ""
    unshared: Fields = ()
    open_prefix: str = ""
    alternatives: tuple[Fields, ...] = ()
    other_headers: tuple[Fields, ...] = ()
    derive: Callable[[Row], dict[str, Any]] | None = None
    families: str = ""
    mapped: Mapping[str, str] = field(default_factory=dict)

    @property
    def headers(self) -> tuple[Fields, ...]:
        """In order of preference."""
        return self.required, *self.alternatives, *self.other_headers

    def with_columns(self, columns: Mapping[str, str] | None, mappable: Fields) -> "Schema":
        if columns is None:
            return self
        if not isinstance(columns, Mapping) or not all(isinstance(key, str) for key in columns.values()):
            raise RelrecallError("columns maps fields to your keys, as in columns={'subject': 'head.name'}.")
        for name in columns:
            if name not in mappable and not self._is_open(name):
                raise RelrecallError(
                    f"columns names the field {name!r}. Its keys are relrecall's fields ({', '.join(mappable)}), "
                    "and its values are your own."
                )
        return replace(self, mapped=dict(columns))

    def columns(self, headers: Sequence[Any], where: str) -> dict[str, Column]:
        """A mapped key wins, then a field's own name, then a `_label`. Two equal claims are an error."""
        columns = {}
        for name, claims in self._claims(headers).items():
            by_own_name = [
                claim for claim in claims if _simplified(headers[claim.number]) == _simplified(name)
            ]
            by_label = [claim for claim in claims if str(headers[claim.number]).lower().endswith("_label")]
            best = by_own_name or by_label or claims
            if len(best) > 1:
                names = " and ".join(repr(headers[claim.number]) for claim in best)
                raise RelrecallError(
                    f"{where}: both {names} could be the {name}. Rename or remove one, or choose with columns=."
                )
            columns[name] = best[0]
        return columns

    def cells(self, columns: Mapping[str, Column], values: Sequence[Any]) -> Iterator[dict[str, Any]]:
        """A line's cells by field: once, or once for each record of its `repeated` field."""
        column = columns.get(self.repeated)
        lines = [values]
        if column and is_list(records := column.read(values)) and len(records) > 1:
            lines = [[*values[: column.number], [record], *values[column.number + 1 :]] for record in records]
            columns = {name: column for name, column in columns.items() if name not in self.unshared}
        for line in lines:
            yield {name: column.read(line) for name, column in columns.items()}

    def unread_headers(self, rows: Iterable[Row]) -> list[str]:
        """The rows' headers and outer keys that stand for no field."""
        unread: dict[str, None] = {}
        for headers in dict.fromkeys(tuple(row.record) for row in rows):
            read = {column.number for column in self.columns(headers, "").values()}
            unread |= {
                str(header): None
                for number, header in enumerate(headers)
                if number not in read and not is_blank(header)
            }
        return list(unread)

    def is_header(self, cells: Sequence[Any], fields: Fields) -> bool:
        return set(fields) <= set(self._claims(cells))

    def completed(self, rows: Iterable[Row], name: object) -> list[Row]:
        """The rows with their derived fields. Some row must have all that are needed, and each mapped one."""
        rows = [self._with_derived_fields(row) for row in rows]
        sound = [row for row in rows if not row.problem]
        for mapped, key in self.mapped.items():
            if sound and all(is_blank(row.cells.get(mapped)) for row in sound):
                keys = _keys(sound[0].record)
                nearest = difflib.get_close_matches(key, keys, n=1)
                hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
                raise UnknownLayout(
                    f"{name} has nothing under {key!r}. It has the keys: {', '.join(keys)}.{hint}"
                )
        layouts = (self.required, *self.alternatives)
        if sound and not any(set(layout) <= set(row.cells) for row in sound for layout in layouts):
            raise self.unknown_layout(name, sound[0].record)
        return rows

    def unknown_layout(self, name: object, found: Any = ()) -> UnknownLayout:
        keys = _keys(found)
        missing = [needed for needed in self.required if needed not in self._claims(keys)] or self.required
        message = f"{name} has no header or keys for {', '.join(missing)}."
        if keys:
            message += f" It has: {', '.join(keys[:LISTED_KEYS])}."
        if not self.families:
            return UnknownLayout(f"{message} Add them.")
        example = ", ".join(f"{needed!r}: '...'" for needed in self.required)
        return UnknownLayout(
            f"{message} The layouts accepted are a table with those columns, and {self.families}. For any other "
            f"with one record per row, name its keys with columns={{{example}}} (--columns); a dot goes into a "
            "nested key, as in 'head.name'."
        )

    def _claims(self, headers: Sequence[Any]) -> dict[str, list[Column]]:
        simplified = list(map(_simplified, headers))
        claims = {}
        for name, key in self.mapped.items():
            outer, *inner = key.split(".")
            if found := _places(simplified, [key]):
                claims[name] = [Column(number) for number in found]
            elif found := _places(simplified, [outer]):
                claims[name] = [Column(number, tuple(inner)) for number in found]
        taken = {claim.number for found in claims.values() for claim in found if not claim.inner_keys}
        for name, synonyms in self.synonyms.items():
            usual = _places(simplified, [name, *synonyms])
            rare = _places(simplified, self.rare_synonyms.get(name, ()))
            found = [number for number in usual or rare if number not in taken]
            if found and name not in self.mapped:
                claims[name] = [Column(number) for number in found]
        for number, header in enumerate(headers):
            if self._is_open(text := str(header).strip()):
                claims.setdefault(self.open_prefix + text[len(self.open_prefix) :], [Column(number)])
        return claims

    def _is_open(self, name: str) -> bool:
        return bool(self.open_prefix) and str(name).lower().startswith(self.open_prefix)

    def _with_derived_fields(self, row: Row) -> Row:
        if self.derive is None or row.problem:
            return row
        try:
            derived = self.derive(row)
        except RelrecallError as error:
            return replace(row, problem=str(error))
        # A mapped field stands, unless it only said where a nested entity or a marked text is.
        kept = {name: row.cells.get(name) for name in self.mapped if "subject_start" not in derived}
        return replace(row, cells={**row.cells, **derived, **kept})


def table_rows(name: str, header: Sequence[Any], lines: Iterable[Cells], schema: Schema) -> Iterator[Row]:
    columns = schema.columns(header, name)
    if not columns:
        raise schema.unknown_layout(name, header)
    width = max(column + 1 for column, title in enumerate(header) if not is_blank(title))
    for where, values in lines:
        repeats_header = all(
            isinstance(cell := column.read(values), str) and cell == header[column.number]
            for column in columns.values()
        )
        if all(map(is_blank, values)) or repeats_header:
            continue
        spills = not all(map(is_blank, values[width:]))
        problem = "it has more cells than the header. Quote the text." if spills else None
        yield from (Row(where, cells, problem, header) for cells in schema.cells(columns, values))


def rows_below_header(name: str, lines: Sequence[Cells], schema: Schema) -> Iterator[Row] | None:
    """A title may precede the header. None if there is no header."""
    for fields in schema.headers:
        for number, line in enumerate(lines[:MAX_TITLE_ROWS]):
            if schema.is_header(line.values, fields):
                return table_rows(name, line.values, lines[number + 1 :], schema)
    return None


def likeliest_header(lines: Iterable[Sequence[Any]]) -> Sequence[Any]:
    """For an error: the first of the lines with the most cells."""
    return max(lines, key=lambda cells: sum(not is_blank(cell) for cell in cells), default=())


def record_rows(records: Iterable[tuple[str, Any]], schema: Schema) -> Iterator[Row]:
    """Rows from (where, mapping) pairs, whose keys may differ from one to the next."""
    columns_by_keys: dict[tuple[Any, ...], dict[str, Column]] = {}
    for where, record in records:
        if isinstance(record, Row):
            yield record
        elif not isinstance(record, Mapping):
            yield Row(where, {}, f"expected a record with {', '.join(schema.required)}.")
        elif not all(map(is_blank, record.values())):
            keys, values = tuple(record), list(record.values())
            if keys not in columns_by_keys:
                columns_by_keys[keys] = schema.columns(keys, where)
            for cells in schema.cells(columns_by_keys[keys], values):
                yield Row(where, cells, record=record)


def _keys(record: Any) -> list[str]:
    """A header's cells; or a record's keys, with nested ones as dotted paths."""
    if not isinstance(record, Mapping):
        return [str(cell).strip()[:60] for cell in record if not is_blank(cell)]
    keys = []
    for key, value in record.items():
        is_list_of_records = isinstance(value, list) and value and isinstance(value[0], Mapping)
        inner = {"0": value[0]} if is_list_of_records else value
        nested = _keys(inner) if isinstance(inner, Mapping) else []
        keys += [f"{key}.{path}" for path in nested] or [str(key)]
    return keys


def _places(simplified_headers: Sequence[str], names: Sequence[str]) -> list[int]:
    wanted = set(map(_simplified, names))
    return [number for number, header in enumerate(simplified_headers) if header in wanted]


def _simplified(header: object) -> str:
    return re.sub(r"[\W_]+", "", str(header)).casefold()
