"""Where the entities stand in a row of tokens.

FewRel lists each mention's token indices. Other sets give a start and an end, and do not say whether the end
is the last token (as in TACRED) or one past it.
"""

import contextlib
import re
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Literal, NamedTuple

import numpy as np

from relrecall.datasets.readers.example_layouts import ROLES
from relrecall.datasets.readers.rows import Row, whole_number
from relrecall.errors import RelrecallError, warn
from relrecall.extents import Extent
from relrecall.plurals import counted

TokenEnds = Literal["inclusive", "exclusive"]
TOKEN_ENDS: tuple[TokenEnds, ...] = ("inclusive", "exclusive")
_BRACKETS = {"-LRB-": "(", "-RRB-": ")", "-LSB-": "[", "-RSB-": "]", "-LCB-": "{", "-RCB-": "}"}


class _Range(NamedTuple):
    """An entity's start and end as the file gives them. `name` is empty if the file has none."""

    tokens: list[str]
    start: int
    end: int
    name: str

    def span(self, ends: TokenEnds) -> Extent:
        return self.start, self.end + 1 if ends == "inclusive" else self.end

    def is_possible(self, ends: TokenEnds) -> bool:
        start, stop = self.span(ends)
        return start < stop <= len(self.tokens)

    def words(self, ends: TokenEnds) -> str:
        return " ".join(self.tokens[slice(*self.span(ends))])

    def spells_name(self, ends: TokenEnds) -> bool:
        return self.is_possible(ends) and _squeezed(self.words(ends)) == _squeezed(self.name)


def is_tokenised(row: Row) -> bool:
    has_tokens = isinstance(row.cells.get("tokens"), list | np.ndarray)
    has_named_text = row.cells.get("text") is not None and isinstance(row.cells.get("subject"), str)
    return has_tokens and not has_named_text


def settle_token_ends(rows: Sequence[Row], asked: TokenEnds | None) -> TokenEnds | None:
    """What the ends in these rows mean; None if no row has any. It is never guessed."""
    ranges = []
    for row in rows:
        if is_tokenised(row) and "subject_start" in row.cells:
            with contextlib.suppress(RelrecallError):  # a bad row is reported when it is read
                ranges += [_range(row, role) for role in ROLES]
    if not ranges:
        return None
    declared = next((row.cells["token_ends"] for row in rows if "token_ends" in row.cells), None)
    ends = asked or declared or _ends_by_names(ranges) or _ends_by_indices(ranges)
    _check_names(ranges, ends)
    return ends


def spans_in_tokens(row: Row, ends: TokenEnds | None) -> tuple[str, list[Extent], list[Extent]]:
    """The tokens joined by spaces, and the characters of the subject's mentions and the object's."""
    tokens = _tokens(row)
    if "subject_start" in row.cells:
        mentions = [[_ranged_mention(_range(row, role), ends or "inclusive")] for role in ROLES]
    else:
        mentions = [_listed_mentions(row, role) for role in ROLES]
    if not all(spans and all(start < stop <= len(tokens) for start, stop in spans) for spans in mentions):
        raise RelrecallError(f"an entity's indices lie outside the {len(tokens)} tokens. Count from 0.")
    offsets = [0, *accumulate(len(token) + 1 for token in tokens)]
    subjects, objects = ([(offsets[start], offsets[stop] - 1) for start, stop in spans] for spans in mentions)
    return " ".join(tokens), subjects, objects


def _ends_by_names(ranges: list[_Range]) -> TokenEnds | None:
    votes = Counter(ends for entity in ranges for ends in TOKEN_ENDS if entity.spells_name(ends))
    return max(TOKEN_ENDS, key=votes.__getitem__) if votes else None


def _ends_by_indices(ranges: list[_Range]) -> TokenEnds:
    if any(entity.start == entity.end for entity in ranges):
        return "inclusive"  # read the other way, that entity would be empty
    if any(entity.end == len(entity.tokens) for entity in ranges):
        return "exclusive"
    inclusive, exclusive = map(ranges[0].words, TOKEN_ENDS)
    raise RelrecallError(
        "Nothing in the data says whether an entity's end is its last token. Pass token_ends='inclusive' "
        f"(--token-ends) if the first subject is {inclusive!r}, or 'exclusive' if it is {exclusive!r}."
    )


def _check_names(ranges: list[_Range], ends: TokenEnds) -> None:
    """A name may be a fuller one than the sentence's. If the sentence has it elsewhere, indices may be off."""
    elsewhere = [
        entity
        for entity in ranges
        if entity.name
        and not any(map(entity.spells_name, TOKEN_ENDS))
        and _squeezed(entity.name) in _squeezed("".join(entity.tokens))
    ]
    if not elsewhere:
        return
    finding = f"The indices of {counted(len(elsewhere), 'entity', 'entities')} do not mark the name."
    example = f"They give {elsewhere[0].words(ends)!r} for {elsewhere[0].name!r}."
    if len(elsewhere) > len(ranges) / 2:
        raise RelrecallError(
            f"{finding} {example} Count tokens from 0, or leave the names out if that is meant."
        )
    warn(finding, aside=f"{example} Check that tokens are counted from 0.")


def _ranged_mention(entity: _Range, ends: TokenEnds) -> Extent:
    if not entity.spells_name(ends) and any(map(entity.spells_name, TOKEN_ENDS)):
        raise RelrecallError(
            f"with {ends} ends, tokens {entity.start} to {entity.end} are {entity.words(ends)!r}, not "
            f"{entity.name!r}. Count ends one way in all rows, and check token_ends= (--token-ends)."
        )
    return entity.span(ends)


def _range(row: Row, role: str) -> _Range:
    start, end = (
        whole_number(row.cells.get(f"{role}_{edge}"), f"the token index {role}_{edge}")
        for edge in ("start", "end")
    )
    name = row.cells.get(role)
    return _Range(_tokens(row), start, end, name if isinstance(name, str) else "")


def _listed_mentions(row: Row, role: str) -> list[Extent]:
    try:
        entity = row.cells[role]
        mentions = entity["indices"] if isinstance(entity, Mapping) else entity[2]
        return [
            (whole_number(indices[0], "a token index"), whole_number(indices[-1], "a token index") + 1)
            for indices in mentions
        ]
    except (LookupError, TypeError) as error:
        raise RelrecallError(
            "a row of tokens needs FewRel's h and t, or TACRED's start and end indices."
        ) from error


def _tokens(row: Row) -> list[str]:
    tokens = [unicodedata.normalize("NFC", str(token)) for token in row.cells["tokens"]]
    is_tacred = "subject_start" in row.cells
    return [_BRACKETS.get(token, token) for token in tokens] if is_tacred else tokens


def _squeezed(words: str) -> str:
    """Without what tokenising changes: spaces, letter case and TACRED's spelling of brackets."""
    words = re.sub("|".join(_BRACKETS), lambda match: _BRACKETS[match[0]], words)
    return "".join(unicodedata.normalize("NFC", words).casefold().split())
