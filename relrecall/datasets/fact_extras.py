"""A row's context, rival, spans, paraphrases and neighbours.

Other tools use these headers for offsets and records. Such a cell is passed over, so that the file still loads.
"""

import contextlib
import itertools
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from relrecall.datasets.facts import OBJECT_SEPARATOR, Fact
from relrecall.datasets.readers.fact_layouts import SPAN_COLUMN
from relrecall.datasets.readers.rows import LABEL_KEYS, Row, is_blank, is_list, tidy
from relrecall.datasets.readers.slots import SUBJECT_SLOT
from relrecall.errors import RelrecallError

_COUNT_OR_OFFSET = re.compile(rf"candidates|{re.escape(SPAN_COLUMN)}(.*[._])?(start|end)")


def with_extras(fact: Fact, row: Row) -> Fact:
    """The fact, with those of the row's cells. None of them may be foreign."""
    spans = Row(row.where, _span_cells(row))
    return replace(
        fact,
        context="\n".join(row.texts("context")) or None,
        rival=row.text("rival", required=False) or _new_object(row),
        spans={name: words for name in spans.cells if (words := spans.text(name, required=False))},
        paraphrases=_prompts(row, "paraphrases", fact.subject),
        neighbours=_neighbours(row, fact),
    )


def without_foreign_fields(row: Row) -> Row:
    foreign = foreign_fields(row)
    return replace(row, cells={name: cell for name, cell in row.cells.items() if name not in foreign})


def foreign_fields(row: Row) -> list[str]:
    """The fields whose cells hold something else than a fact's would."""
    is_own = {
        "aliases": _is_name,
        "candidates": _is_name,
        "spans": _names_words,
        **dict.fromkeys(("context", "paraphrases", "neighbours"), lambda value: isinstance(value, str)),
    }
    fields = [
        name for name, check in is_own.items() if name in row.cells and not all(map(check, row.values(name)))
    ]
    numbers = [
        name for name, cell in row.cells.items() if _COUNT_OR_OFFSET.fullmatch(name) and _is_whole(cell)
    ]
    return fields + numbers


def _is_whole(cell: Any) -> bool:
    return str(cell).removesuffix(".0").isdecimal()


def _is_name(value: Any) -> bool:
    return not isinstance(value, Mapping) or any(not is_blank(value.get(key)) for key in LABEL_KEYS)


def _names_words(value: Any) -> bool:
    if isinstance(value, Mapping):
        return all(isinstance(words, str) or is_blank(words) for words in value.values())
    return isinstance(value, str) and all("=" in part for part in value.split("|"))


def _span_cells(row: Row) -> dict[str, Any]:
    """From a record, a text such as "bridge=France | year=1889", and columns such as `spans.bridge`."""
    cells = {
        name.removeprefix(SPAN_COLUMN): cell
        for name, cell in row.cells.items()
        if name.startswith(SPAN_COLUMN)
    }
    for value in row.values("spans"):
        pairs = (
            value.items() if isinstance(value, Mapping) else (part.split("=", 1) for part in value.split("|"))
        )
        cells |= {name.strip(): words for name, words in pairs}
    return cells


def locality_questions(row: Row) -> list[tuple[str, list[str]]]:
    """An editing set's prompts that an edit should leave alone, each with its answers."""
    prompts, answers = row.values("locality_prompt"), row.values("locality_ground_truth")
    pairs: list[tuple[Any, Any]] = (
        list(itertools.zip_longest(prompts, answers))
        if prompts[1:]
        else [(each, answers) for each in prompts]
    )
    records = [value for value in row.values("locality") if isinstance(value, Mapping)]
    while records:  # they may be listed by kind
        record = Row(row.where, records.pop(0))
        if "prompt" in record.cells:
            pairs.append((record.cells["prompt"], record.cells.get("ground_truth")))
        records += [
            value for key in record.cells for value in record.values(key) if isinstance(value, Mapping)
        ]
    return [(tidy(prompt).strip(), _names_in(names)) for prompt, names in pairs if isinstance(prompt, str)]


def _names_in(value: Any) -> list[str]:
    if is_list(value):
        return [name for each in value for name in _names_in(each)]
    return [] if is_blank(value) else [tidy(str(value)).strip()]


def _neighbours(row: Row, fact: Fact) -> tuple[str, ...]:
    """Those that the row lists, and its locality prompts whose answer is the fact's own."""
    right = {*fact.objects, *fact.aliases}
    local = [prompt for prompt, answers in locality_questions(row) if right.intersection(answers)]
    return tuple(dict.fromkeys([*_prompts(row, "neighbours"), *local]))


def _new_object(row: Row) -> str | None:
    """An editing set's."""
    with contextlib.suppress(RelrecallError):
        return next(iter(row.texts("target_new")), None)
    return None


def _prompts(row: Row, field: str, subject: str = "") -> tuple[str, ...]:
    """The row's list of them, or its text split at bars. Without spaces, a bar must leave the subject on each side."""
    texts = row.texts(field)
    if not texts or row.holds_list(field):
        return tuple(texts)
    parts = [part.strip() for part in texts[0].split("|") if part.strip()]
    if not all(subject in part or SUBJECT_SLOT.search(part) for part in parts):
        parts = [part.strip() for part in texts[0].split(OBJECT_SEPARATOR) if part.strip()]
    return tuple(parts)
