"""A row's context, rival, spans, paraphrases and neighbours.

Other tools use these headers for offsets and records. Such a cell is passed over, so that the file still loads.
"""

import contextlib
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from relrecall.datasets.facts import Fact
from relrecall.datasets.readers.fact_layouts import SPAN_COLUMN
from relrecall.datasets.readers.rows import LABEL_KEYS, Row, is_blank
from relrecall.errors import RelrecallError

_COUNT_OR_OFFSET = re.compile(rf"candidates|{re.escape(SPAN_COLUMN)}(.*[._])?(start|end)")


def with_extras(fact: Fact, row: Row) -> Fact:
    """The fact, with those of the row's cells. None of them may be foreign."""
    spans = Row(row.where, _span_cells(row))
    return replace(
        fact,
        context="\n".join(row.texts("context")) or None,
        rival=row.text("rival", required=False) or _new_object(row, fact),
        spans={name: words for name in spans.cells if (words := spans.text(name, required=False))},
        paraphrases=_prompts(row, "paraphrases"),
        neighbours=_prompts(row, "neighbours"),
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


def _new_object(row: Row, fact: Fact) -> str | None:
    """An editing set's, unless it is what the fact already says."""
    with contextlib.suppress(RelrecallError):
        return next(
            (name for name in row.texts("target_new") if name not in (*fact.objects, *fact.aliases)), None
        )
    return None


def _prompts(row: Row, field: str) -> tuple[str, ...]:
    """The row's list of them, or its text split at bars."""
    texts = row.texts(field)
    if row.holds_list(field):
        return tuple(texts)
    return tuple(part.strip() for text in texts for part in text.split("|") if part.strip())
