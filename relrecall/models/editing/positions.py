"""Which tokens of a path an edit acts on."""

import bisect
from collections.abc import Sequence

from relrecall.datasets.mentions import whole_word_spans
from relrecall.models.editing.edits import Named, Span, Whole, token_in
from relrecall.models.running.passes import Ids, Path
from relrecall.models.running.tokenizer import Tokenizer


def positions_of(named: Named, path: Path, tokenizer: Tokenizer) -> list[int]:
    """The positions that an edit names, among those that are run."""
    token = token_in(named)
    places: list[Sequence[int]]
    if isinstance(token, Span):
        places = [{"last": (len(path.prompt) - 1,), **path.spans}.get(token.name, ())]
    elif isinstance(token, str):
        # The prompt's end is a word's end, so that its states never depend on the target that is scored.
        in_whole = _places_of(token, path.prompt + path.target, tokenizer) if len(path.target) > 1 else []
        places = [*_places_of(token, path.prompt, tokenizer)]
        places += [range(max(own.start, len(path.prompt)), own.stop) for own in in_whole]
    else:
        places = [[int(token)]]
    positions = [position for own in places for position in (own if isinstance(named, Whole) else own[-1:])]
    return [position for position in positions if position < len(path.ids)]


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
