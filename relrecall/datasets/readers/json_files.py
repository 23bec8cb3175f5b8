"""JSON and JSON Lines. Numbers stay text, and every record knows its line."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from relrecall.datasets.readers.rows import Row, Schema, record_rows
from relrecall.errors import RelrecallError

MAX_NESTING = 32
_STRING_OR_STRUCTURE = re.compile(r'"[^"\\]*+(?:\\.[^"\\]*+)*+"?|[\[\]{}\n]')


class _JsonObject(dict[str, Any]):
    line = 1


def is_json(text: str, path: Path) -> bool:
    return path.suffix.lower() in (".json", ".jsonl", ".ndjson") or bool(re.match(r'\s*(\[\s*)?\{\s*"', text))


def json_rows(text: str, path: Path, schema: Schema) -> Iterator[Row]:
    document = _document(text, path)
    records = _records_within(document, path) if isinstance(document, dict) else document
    if not isinstance(records, list):
        raise RelrecallError(f"{path} holds no records. Write a list of objects, or one object per line.")
    located = []
    for number, record in enumerate(records, 1):
        place = f"line {record.line}" if isinstance(record, _JsonObject) else f"item {number}"
        located.append((f"{path}, {place}", record))
    return record_rows(located, schema)


def _document(text: str, path: Path) -> Any:
    try:
        return _parse(text, path)
    except json.JSONDecodeError as error:
        if error.msg != "Extra data" and path.suffix.lower() == ".json":
            raise RelrecallError(
                f"{path}, line {error.lineno}: not valid JSON ({error.msg}). Fix it."
            ) from error
    lines = enumerate(text.split("\n"), 1)
    return [_parse_line(line, path, number) for number, line in lines if line.strip()]


def _records_within(document: dict[str, Any], path: Path) -> list[Any]:
    """FewRel's lists by relation, the one list under any other key, or the object itself."""
    groups = {
        key: value
        for key, value in document.items()
        if isinstance(value, list) and value and isinstance(value[0], dict)
    }
    if groups and all("h" in group[0] and "tokens" in group[0] for group in groups.values()):
        return [_labelled(record, relation) for relation, group in groups.items() for record in group]
    if len(groups) > 1:
        raise RelrecallError(f"{path} holds several lists of records ({', '.join(groups)}). Keep one.")
    return next(iter(groups.values()), [document])


def _labelled(record: Any, relation: str) -> Any:
    if isinstance(record, dict):
        record.setdefault("relation", relation)
    return record


def _parse_line(line: str, path: Path, number: int) -> Any:
    try:
        return _parse(line, path, number)
    except json.JSONDecodeError as error:
        return Row(f"{path}, line {number}", {}, f"not valid JSON ({error.msg}).")


def _parse(text: str, path: Path, first_line: int = 1) -> Any:
    lines = iter(_object_lines(text, path, first_line))

    def build(pairs: list[tuple[str, Any]]) -> _JsonObject:
        built = _JsonObject(pairs)
        built.line = next(lines, first_line)
        if len(built) < len(pairs):
            keys = [key for key, _ in pairs]
            repeated = next(key for key in built if keys.count(key) > 1)
            raise RelrecallError(f"{path}, line {built.line}: the key {repeated!r} appears twice. Keep one.")
        return built

    return json.loads(text, object_pairs_hook=build, parse_int=str, parse_float=str)


def _object_lines(text: str, path: Path, line: int) -> list[int]:
    """Each object's first line, in the order that objects close."""
    open_since, first_lines = [], []
    for match in _STRING_OR_STRUCTURE.finditer(text):
        mark = match[0]
        if mark == "\n":
            line += 1
        elif mark in ("[", "{"):
            open_since.append(line)
            if len(open_since) > MAX_NESTING:
                raise RelrecallError(
                    f"{path}, line {line}: nested over {MAX_NESTING} levels deep. Flatten it."
                )
        elif mark in ("]", "}") and open_since:
            start = open_since.pop()
            if mark == "}":
                first_lines.append(start)
    return first_lines
