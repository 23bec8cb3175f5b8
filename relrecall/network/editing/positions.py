"""The ways to name tokens of a prompt, and which positions of a path they mean."""

import bisect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

from relrecall.datasets.facts import SPANS
from relrecall.datasets.mentions import whole_word_spans
from relrecall.errors import RelrecallError, require_text
from relrecall.network.running.passes import Ids, Path
from relrecall.network.running.tokenizer import Tokenizer

SINK = 0  # the position on which attention rests. Its states are often a hundred times the others'.


@dataclass(frozen=True)
class Span:
    """Names a part of each prompt, wherever a `token` is asked for. It means that part's last token.

    Attributes:
        name: "prefix" (a BOS and a chat template's own tokens), "context" (a fact's passage), "subject", "relation"
            (all others before the last) or "last" (the position whose prediction is read). Or "rival", for its
            mentions in the context, or one of a fact's own `spans`.
        whole: Whether every token of the part is meant.
    """

    name: str
    whole: bool = False

    def __post_init__(self) -> None:
        require_text(name=self.name)

    def __repr__(self) -> str:
        return f"Span({self.name!r}{', whole=True' if self.whole else ''})"


LAST = Span("last")
Token = int | str | Span | Sequence[int] | None  # None is every token


@dataclass(frozen=True)
class Whole:
    """Every token of a text or a span, where a `Token` is only its last."""

    token: int | str | Span | Sequence[int]

    def __repr__(self) -> str:
        return repr(self.token)


Named = int | str | Span | Sequence[int] | Whole


def as_token(given: Any) -> Token:
    """What a user gave as `token`, in a form that can be hashed and saved. A span's bare name is that span."""
    if given is None or isinstance(given, Span):
        return given
    if isinstance(given, str) and given.strip():
        return Span(given) if given in SPANS else given
    positions = given.tolist() if hasattr(given, "tolist") else given
    if _is_position(positions):
        return int(positions)
    if isinstance(positions, list | tuple | range) and positions and all(map(_is_position, positions)):
        return tuple(map(int, positions))
    raise RelrecallError(
        f"A token is named by a Span, a text, a position or a list of positions; not by {given!r:.60}."
    )


def saved_token(token: Token) -> Any:
    if isinstance(token, Span):
        return {"span": token.name} | ({"whole": True} if token.whole else {})
    return list(token) if isinstance(token, tuple) else token


def loaded_token(saved: Mapping[str, Any]) -> Span:
    return Span(saved["span"], saved.get("whole", False))


def token_in(named: Named) -> int | str | Span | Sequence[int]:
    """What is named, whether all of it is meant or its last token."""
    return named.token if isinstance(named, Whole) else named


def names_several(token: Token) -> bool:
    """Whether the token's states have an axis of tokens."""
    return token is None or isinstance(token, tuple) or (isinstance(token, Span) and token.whole)


def last_of(path: Path) -> int:
    """The position whose prediction is read first."""
    return path.spans["last"][0] if "last" in path.spans else len(path.prompt) - 1


def positions_of(named: Named, path: Path, tokenizer: Tokenizer) -> list[int]:
    """The positions that are named, among those that are run. Negative ones count back from the last token."""
    token = token_in(named)
    places: list[Sequence[int]]
    if isinstance(token, Span):
        places = [(last_of(path),) if token.name == LAST.name else path.spans.get(token.name, ())]
    elif isinstance(token, str):
        # The prompt's end is a word's end, so that its states never depend on the target that is scored.
        in_whole = _places_of(token, path.prompt + path.target, tokenizer) if len(path.target) > 1 else []
        places = [*_places_of(token, path.prompt, tokenizer)]
        places += [range(max(own.start, len(path.prompt)), own.stop) for own in in_whole]
    else:
        given = [token] if isinstance(token, int) else token
        places = [[position + (last_of(path) + 1 if position < 0 else 0)] for position in given]
    is_whole = isinstance(named, Whole) or (isinstance(token, Span) and token.whole)
    positions = dict.fromkeys(position for own in places for position in (own if is_whole else own[-1:]))
    length = len(path.ids)
    return [position for position in positions if 0 <= position < length]


def _is_position(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def _places_of(words: str, ids: Ids, tokenizer: Tokenizer) -> list[range]:
    """The tokens of each place where `words` stand. They are found in the text, as their tokens vary."""
    text = tokenizer.decode(ids)

    def token_ending(end: int) -> int:
        def holds_all(position: int) -> bool:
            return tokenizer.decode(ids[: position + 1]).startswith(text[:end])

        return bisect.bisect_left(range(len(ids)), True, key=holds_all)

    return [
        range(token_ending(start + 1), token_ending(end) + 1) for start, end in whole_word_spans(text, words)
    ]
