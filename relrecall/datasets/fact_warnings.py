"""Warnings about facts that load, but perhaps not as their author meant them."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence

from relrecall.datasets.fact_extras import foreign_fields
from relrecall.datasets.facts import Fact
from relrecall.datasets.readers.fact_layouts import unread_edit_fields
from relrecall.datasets.readers.rows import Row
from relrecall.datasets.readers.schema import Schema
from relrecall.datasets.templates import warn_of_unfilled_slots
from relrecall.errors import warn
from relrecall.plurals import counted

# A last word of one or two letters is taken for an abbreviation too.
_FULL_STOP = re.compile(r"(?<![\w.])(?!(inc|corp|ltd|bros|etc|dept)\.)(\w{3,}|\d+)\.\Z", re.IGNORECASE)


def warn_of_doubts(facts: Sequence[Fact], rows: Sequence[Row], schema: Schema) -> None:
    """Warn of each sign that `rows` hold more, or something else, than the `facts` that were read."""
    _warn_of_full_stops(facts)
    _warn_of_unread_fields(rows, schema)
    _warn_of_several_objects(facts, rows, schema)
    warn_of_unfilled_slots(
        fact.prompt.replace(fact.subject, "[X]") for fact in facts if isinstance(fact.prompt, str)
    )


def _warn_of_full_stops(facts: Sequence[Fact]) -> None:
    names = dict.fromkeys(name for fact in facts for name in fact.objects)
    if stopped := list(filter(_FULL_STOP.search, names)):
        warn(
            f"{counted(len(stopped), 'object ends', 'objects end')} in a full stop, as in {stopped[0]!r}. It is "
            "scored as a part of the answer: remove it, unless it belongs to the name."
        )


def _warn_of_unread_fields(rows: Sequence[Row], schema: Schema) -> None:
    if unread := unread_edit_fields(rows, schema):
        warn(f"Not read: {', '.join(unread)}. A fact's neighbours must have its own object as their answer.")
    for name, count in Counter(name for row in rows for name in foreign_fields(row)).items():
        form = (
            "words by name, as in 'bridge=France | year=1889'"
            if name.startswith("spans")
            else "names or texts"
        )
        warn(f"The column {name} is not read in {counted(count, 'row')}, as it does not hold {form}.")


def _warn_of_several_objects(facts: Sequence[Fact], rows: Sequence[Row], schema: Schema) -> None:
    objects: dict[tuple[str, str, object], dict[str, None]] = defaultdict(dict)
    for fact in facts:
        objects[fact.subject, fact.relation, fact.prompt] |= dict.fromkeys(fact.objects)
    several = [(subject, names) for (subject, _, _), names in objects.items() if len(names) > 1]
    if several and (unread := schema.unread_headers(rows)):
        subject, names = several[0]
        warn(
            f"{counted(len(several), 'subject has', 'subjects have')} several objects: {subject!r} has "
            f"{', '.join(names)}. These columns were not read: {', '.join(unread)}. If one holds the relation, name "
            "it with columns={'relation': ...} (--columns)."
        )
