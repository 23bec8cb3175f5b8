"""From a prompt, a subject and a target in words to token ids."""

import operator
import unicodedata
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import regex

from relrecall.datasets.mentions import find_mentions
from relrecall.errors import RelrecallError, require_count, require_text
from relrecall.models.runner import Runner
from relrecall.spans import Span

Ids = tuple[int, ...]
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}"
# "$5" and ".NET" are words too, but not "'s" or "-based".
_OPENS_A_WORD = regex.compile(rf"(?!['\u2019]s(\s|$)|-\p{{L}})[^\w\s]*(?![{_UNSPACED}])\w")
_ENDS_A_WORD = regex.compile(rf"""(?<![\s\p{{Ps}}\p{{Pi}}$/>\-{_UNSPACED}]|\s["'])\Z""")


@dataclass(frozen=True)
class Query:
    text: str
    span: Span  # the subject's characters
    ids: Ids
    subject: Span  # the subject's tokens
    target: Ids = ()

    @property
    def subject_text(self) -> str:
        return self.text[slice(*self.span)]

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
    trimmed = regex.sub(r"(?r)[\p{Zs}\t]+\Z", "", text)
    if trimmed != text:
        warnings.warn(
            "The prompt's trailing space was removed: it belongs to the next word's token.", stacklevel=4
        )
    return trimmed


def locate(prompt: str, subject: str, occurrence: int | None) -> tuple[str, Span]:
    """The cleaned prompt, and the characters of the subject's mention. `occurrence` counts from 1."""
    text = clean_prompt(prompt)
    require_text(subject=subject)
    try:
        mentions = find_mentions(text, unicodedata.normalize("NFC", subject), "subject")
    except RelrecallError as error:
        raise RelrecallError(f"Cannot trace: {error}") from None
    if occurrence is None and len(mentions) == 1:
        return text, mentions[0]
    if occurrence is not None:
        require_count(occurrence=occurrence)
        if occurrence <= len(mentions):
            return text, mentions[occurrence - 1]
    raise RelrecallError(
        f"{subject!r} occurs {len(mentions)} time(s) in the prompt. Pass occurrence= from 1 (the first) "
        f"to {len(mentions)}."
    )


def make_query(runner: Runner, text: str, span: Span) -> Query:
    encoding = runner.tokenizer.encode(text, [span])
    runner.tokenizer.require_fit(len(encoding.ids), text)
    return Query(text, span, encoding.ids, encoding.covering(span))


def target_ids(runner: Runner, prompt: str, target: str | Sequence[int]) -> Ids:
    """The target's tokens after `prompt`. A word gets the space that would stand before it."""
    ids = _ids_of_text(runner, prompt, target) if isinstance(target, str) else _given_ids(runner, target)
    runner.tokenizer.require_fit(len(runner.tokenizer.encode(prompt).ids) + len(ids) - 1, prompt)
    return ids


def _ids_of_text(runner: Runner, prompt: str, target: str) -> Ids:
    if not target.strip():
        raise RelrecallError("The target is empty. Give its text, or leave it out for the top prediction.")
    target = unicodedata.normalize("NFC", target.rstrip())
    if _OPENS_A_WORD.match(target) and _ENDS_A_WORD.search(prompt):
        target = f" {target}"
    return runner.tokenizer.continuation(prompt, target)


def _given_ids(runner: Runner, target: Iterable[int]) -> Ids:
    try:
        ids = tuple(map(operator.index, target))
    except TypeError:
        raise RelrecallError(f"The target must be text or a list of token ids, not {target!r:.60}.") from None
    if not ids or not all(0 <= token < runner.vocabulary for token in ids):
        raise RelrecallError(f"Target ids must lie from 0 to {runner.vocabulary - 1}, not {list(ids)}.")
    return ids
