"""From a prompt, a subject and a target in words to token ids."""

import operator
import unicodedata
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import regex

from relrecall.datasets.mentions import Span, find_mentions
from relrecall.errors import RelrecallError, require_count
from relrecall.models.model import Model

Target = tuple[int, ...]
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}"


@dataclass(frozen=True)
class Query:
    text: str
    span: Span  # the subject's characters
    ids: tuple[int, ...]
    subject: Span  # the subject's tokens
    target: Target = ()

    @property
    def n_subject(self) -> int:
        return self.subject[1] - self.subject[0]

    def rows(self, subject_only: bool) -> range:
        """The tokens whose states are restored."""
        return range(*self.subject) if subject_only else range(len(self.ids))


def clean_prompt(prompt: str) -> str:
    if not isinstance(prompt, str):
        raise RelrecallError(
            f"A prompt is one string, not a {type(prompt).__name__}. Trace several one by one."
        )
    text = unicodedata.normalize("NFC", prompt)
    if (trimmed := regex.sub(r"(?r)[\p{Zs}\t]+\Z", "", text)) != text:
        warnings.warn(
            "The prompt's trailing space was removed: it belongs to the next word's token.", stacklevel=4
        )
    return trimmed


def locate(prompt: str, subject: str, occurrence: int | None) -> tuple[str, Span]:
    text = clean_prompt(prompt)
    try:
        spans = find_mentions(text, unicodedata.normalize("NFC", subject), "subject")
    except RelrecallError as error:
        raise RelrecallError(f"Cannot trace: {error}") from None
    if occurrence is not None:
        require_count(occurrence=occurrence)
    if (occurrence is None and len(spans) > 1) or (occurrence or 1) > len(spans):
        raise RelrecallError(
            f"{subject!r} occurs {len(spans)} time(s) in the prompt. Pass occurrence= from 1 (the first) "
            f"to {len(spans)}."
        )
    return text, spans[(occurrence or 1) - 1]


def make_query(model: Model, text: str, span: Span) -> Query:
    encoding = model.tokenizer.encode(text, [span])
    model.tokenizer.require_fit(len(encoding.ids), text)
    return Query(text, span, encoding.ids, encoding.covering(span))


def target_ids(model: Model, prompt: str, target: str | Sequence[int]) -> Target:
    """The target's tokens after `prompt`. A word gets the space that would stand before it."""
    if isinstance(target, str):
        if not target.strip():
            raise RelrecallError(
                "The target is empty. Give its text, or leave it out for the top prediction."
            )
        target = target.rstrip()
        # "$5" and ".NET" are words too, but not "'s" or "-based".
        opens_word = regex.match(rf"(?!['\u2019]s(\s|$)|-\p{{L}})[^\w\s]*(?![{_UNSPACED}])\w", target)
        wants_space = regex.search(rf"""(?<![\s\p{{Ps}}\p{{Pi}}$/>\-{_UNSPACED}]|\s["'])\Z""", prompt)
        ids = model.tokenizer.continuation(
            prompt, " " * bool(opens_word and wants_space) + unicodedata.normalize("NFC", target)
        )
    else:
        if not isinstance(target, Iterable):
            raise RelrecallError(f"The target must be text or a list of token ids, not {target!r}.")
        ids = tuple(map(operator.index, target))
        if not ids or not all(0 <= token < len(model.lens.W_E) for token in ids):
            raise RelrecallError(f"Target ids must lie from 0 to {len(model.lens.W_E) - 1}, not {list(ids)}.")
    model.tokenizer.require_fit(len(model.tokenizer.encode(prompt).ids) + len(ids) - 1, prompt)
    return ids
