"""JSON and JSON Lines. Numbers stay text, and every record knows its line."""

import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from relrecall.datasets.readers.rows import Row
from relrecall.datasets.readers.schema import Schema, UnknownLayout, record_rows
from relrecall.datasets.readers.slots import SUBJECT_SLOT, respelt
from relrecall.errors import RelrecallError

MAX_NESTING = 32
_STRING_OR_STRUCTURE = re.compile(r'"[^"\\]*+(?:\\.[^"\\]*+)*+"?|[\[\]{}\n]')


class _JsonObject(dict[str, Any]):
    line = 1


def is_json(text: str, path: Path) -> bool:
    return path.suffix.lower() in (".json", ".jsonl", ".ndjson") or bool(re.match(r'\s*(\[\s*)?\{\s*"', text))


def json_rows(text: str, path: Path, schema: Schema) -> Iterator[Row]:
    document = _document(text, path)
    records = _records_within(document, path, schema) if isinstance(document, dict) else document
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


def _records_within(document: dict[str, Any], path: Path, schema: Schema) -> list[Any]:
    """A relation's samples, templates by relation, FewRel's lists, the one list under a key, or the object itself."""
    if isinstance(document.get("samples"), list) and "prompt_templates" in document:  # Hernandez et al.'s
        templates = [*(document["prompt_templates"] or ()), *(document.get("prompt_templates_zs") or ())]
        relation = document.get("name") or path.stem
        return [_with(sample, relation=relation, template=templates) for sample in document["samples"]]
    is_one_template = len(document) == 1 and schema.is_header(list(document), ("template",))
    if not is_one_template and (templates := templates_by_relation(document)):
        return templates
    is_one_line = path.suffix.lower() == ".jsonl" and any(
        isinstance(value, str) for value in document.values()
    )
    if is_one_line or schema.is_header(
        list(document), schema.required
    ):  # any list in it is one of its fields
        return [document]
    groups = {
        key: value
        for key, value in document.items()
        if isinstance(value, list) and value and isinstance(value[0], dict)
    }
    if groups and all("h" in group[0] and "tokens" in group[0] for group in groups.values()):
        return [_with(record, relation=relation) for relation, group in groups.items() for record in group]
    if len(groups) > 1:
        raise UnknownLayout(f"{path} holds several lists of records ({', '.join(groups)}). Keep one.")
    return next(iter(groups.values()), [document])


def templates_by_relation(document: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Records of a dict that holds each relation's templates: as they are, or under "templates" as in BEAR."""
    lists = {
        relation: value.get("templates") if isinstance(value, Mapping) else value
        for relation, value in document.items()
    }
    firsts = [forms[0] if isinstance(forms, list) and forms else forms for forms in lists.values()]
    if all(isinstance(first, str) and SUBJECT_SLOT.search(respelt(first)) for first in firsts):
        return [{"relation": relation, "template": forms} for relation, forms in lists.items()]
    return []


def _with(record: Any, **defaults: Any) -> Any:
    if isinstance(record, dict):
        record.update(defaults | record)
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
