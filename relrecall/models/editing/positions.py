"""Which tokens of a path an edit acts on."""

import bisect

from relrecall.datasets.mentions import whole_word_spans
from relrecall.models.editing.edits import Span
from relrecall.models.running.passes import Ids, Path
from relrecall.models.running.tokenizer import Tokenizer


def positions_of(token: int | str | Span, path: Path, tokenizer: Tokenizer) -> list[int]:
    """The positions that an edit's `token` names, among those that are run."""
    if isinstance(token, Span):
        spans = {"last": (len(path.prompt) - 1,), **path.spans}
        positions = list(spans.get(token.name, ())[-1:])
    elif isinstance(token, str):
        # The prompt's end is a word's end, so that its states never depend on the target that is scored.
        in_whole = _ends_of(token, path.prompt + path.target, tokenizer) if len(path.target) > 1 else []
        positions = _ends_of(token, path.prompt, tokenizer)
        positions += [position for position in in_whole if position >= len(path.prompt)]
    else:
        positions = [int(token)]
    return [position for position in positions if position < len(path.ids)]


def _ends_of(words: str, ids: Ids, tokenizer: Tokenizer) -> list[int]:
    """The last token of each place where `words` stand. They are found in the text, as their tokens vary."""
    text = tokenizer.decode(ids)

    def last_token(end: int) -> int:
        def holds_all(position: int) -> bool:
            return tokenizer.decode(ids[: position + 1]).startswith(text[:end])

        return bisect.bisect_left(range(len(ids)), True, key=holds_all)

    return [last_token(end) for _, end in whole_word_spans(text, words)]
