"""Where the entities stand in a row of running text: by name, or by character offsets."""

import unicodedata
from collections.abc import Sequence

from relrecall.datasets.mentions import find_mentions, is_inside_word
from relrecall.datasets.readers.rows import Row, whole_number
from relrecall.errors import RelrecallError
from relrecall.extents import Extent


def spans_in_text(row: Row) -> tuple[str, list[Extent], list[Extent]]:
    """The text, the subject's mentions and the object's."""
    text = row.text("text")
    subjects, objects = _mentions(row, "subject"), _mentions(row, "object")
    return text, _outside(subjects, objects), _outside(objects, subjects)


def require_whole_words(marked: Sequence[tuple[str, Extent]]) -> None:
    """Offsets whose ends are inclusive cut off the last letter of nearly every (text, span)."""
    cut = [
        text[start:end]
        for text, (start, end) in marked
        if is_inside_word(text, end) and not is_inside_word(text, end + 1)
    ]
    if len(cut) > len(marked) / 2:
        raise RelrecallError(
            f"{len(cut)} of {len(marked)} entities stop one letter short of a word's end, as {cut[0]!r} does. "
            "A character offset's end is one past the last letter: add 1 to the ends. If they are right, name the "
            "entities in subject and object columns."
        )


def _mentions(row: Row, role: str) -> list[Extent]:
    marked = _marked_span(row, role)
    return [marked] if marked else list(find_mentions(row.text("text"), row.text(role), role))


def _outside(spans: list[Extent], others: list[Extent]) -> list[Extent]:
    """In "New York", "York" is a part of that mention, not one of its own."""
    return [(start, end) for start, end in spans if not any(a <= start and end <= b for a, b in others)]


def _marked_span(row: Row, role: str) -> Extent | None:
    """The span given for an entity, moved to where it stands in the trimmed, composed text."""
    given = [row.text(f"{role}_{edge}", required=False) for edge in ("start", "end")]
    if not any(given):
        return None
    text, name = row.text("text"), row.text(role, required=False)
    raw = str(row.cells["text"])
    first, last = (whole_number(edge, f"each of {role}_start and {role}_end") for edge in given)
    candidates = [(_tidied_length(raw[:first]), _tidied_length(raw[:last]))]
    if name:  # the offsets may have been counted before an editor decomposed the accents or padded the cell
        candidates.append((first, last))
    for start, end in candidates:
        is_within = start < end <= len(text) and last <= len(raw)
        if is_within and text[start:end] == (name or text[start:end].strip()):
            return start, end
    raise RelrecallError(
        f"characters {first} to {last} are {raw[first:last][:80]!r}, not the {role} {name!r}. "
        "Count characters from 0, with the end one past the last."
    )


def _tidied_length(opening: str) -> int:
    return len(unicodedata.normalize("NFC", opening).lstrip())
