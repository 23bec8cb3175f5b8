"""Signs that facts would not be asked as their author meant them."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence

from relrecall.datasets.fact_extras import foreign_fields, locality_questions
from relrecall.datasets.facts import Fact, Facts
from relrecall.datasets.messages import plain_text
from relrecall.datasets.readers.rows import Row
from relrecall.datasets.readers.schema import Schema
from relrecall.datasets.templates import slots_in
from relrecall.errors import RelrecallError, warn
from relrecall.plurals import counted

# A last word of one or two letters is taken for an abbreviation too.
_FULL_STOP = re.compile(r"(?<![\w.])(?!(inc|corp|ltd|bros|etc|dept)\.)(\w{3,}|\d+)\.\Z", re.IGNORECASE)


def warn_of_doubts(facts: Sequence[Fact], rows: Sequence[Row], schema: Schema) -> None:
    """Warn of each sign that `rows` hold more, or something else, than the `facts` that were read."""
    _warn_of_full_stops(facts)
    _warn_of_other_answers(facts, rows)
    _warn_of_unread_fields(rows)
    _warn_of_several_objects(facts, rows, schema)


def require_filled_slots(facts: Facts) -> None:
    places: dict[str, tuple[str, str]] = {}
    for kind, slots, place in _slots(facts):
        if slots:
            places.setdefault(kind, (slots[0], place))
    if places:
        listed = ", or ".join(f"{slot} in the {kind} {place}" for kind, (slot, place) in places.items())
        raise RelrecallError(
            f"Nothing fills {listed}. Write the text in, or pass keep_slots=True (--keep-slots) to load_facts if "
            "the model is to read that as it stands."
        )


def _slots(facts: Facts) -> Iterator[tuple[str, list[str], str]]:
    """For each text that a model would read: its kind, its slots, and words by which to find it."""
    for template in (template for forms in facts.templates.values() for template in forms):
        yield "template", slots_in(template.removesuffix("[Y]"), ["[X]"]), repr(template)
    for fact in facts:
        names, place = (fact.subject, *fact.objects, fact.rival or ""), f"about {fact.subject!r}"
        filled_later = ["{context}"] if fact.messages else []
        yield "prompt", slots_in(plain_text(fact.prompt or ""), [*names, *filled_later]), place
        yield "context", slots_in(fact.context or "", names), place


def _warn_of_full_stops(facts: Sequence[Fact]) -> None:
    names = dict.fromkeys(name for fact in facts for name in fact.objects)
    if stopped := list(filter(_FULL_STOP.search, names)):
        warn(
            f"{counted(len(stopped), 'object ends', 'objects end')} in a full stop, which is scored as a part of "
            "the answer.",
            aside=f"Remove it from {stopped[0]!r} and the like, unless it belongs to the name.",
        )


def _warn_of_other_answers(facts: Sequence[Fact], rows: Sequence[Row]) -> None:
    prompts = {prompt for row in rows for prompt, _ in locality_questions(row)}
    if unused := prompts.difference(*(fact.neighbours for fact in facts)):
        warn(
            f"{counted(len(unused), 'locality prompt is', 'locality prompts are')} not used, as a neighbour's answer "
            "must be its fact's own object."
        )


def _warn_of_unread_fields(rows: Sequence[Row]) -> None:
    for name, count in Counter(name for row in rows for name in foreign_fields(row)).items():
        form = (
            "words by name, as in 'bridge=France | year=1889'"
            if name.startswith("spans")
            else "names or texts"
        )
        warn(f"The column {name} is not read in {counted(count, 'row')}, as it does not hold {form}.")


def _warn_of_several_objects(facts: Sequence[Fact], rows: Sequence[Row], schema: Schema) -> None:
    several = {fact.subject: fact.objects for fact in facts if fact.prompt is None and fact.other_objects}
    if several and (unread := schema.unread_headers(rows)):
        subject, names = next(iter(several.items()))
        warn(
            f"{counted(len(several), 'subject has', 'subjects have')} several objects, and a column that was "
            "not read may hold the relation.",
            aside=f"{subject!r} has {', '.join(names)}. These columns were not read: {', '.join(unread)}. Name the "
            "relation's with columns={'relation': ...} (--columns).",
        )
