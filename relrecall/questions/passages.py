"""Texts of any length as paths that fit a model."""

from relrecall.network.runner import Runner
from relrecall.network.running.passes import Path
from relrecall.questions.framing import Framing

PASSAGE_TOKENS = 256


def passages(runner: Runner, framing: Framing, text: str) -> list[Path]:
    """The text in pieces, as plain text. Each has any BOS as its prompt, and its own tokens as its target."""
    tokenizer, bos = runner.tokenizer, framing.opening(in_chat=False)
    ids = tokenizer.encode(text, [(0, len(text))], bos).ids
    start = tokenizer.bos_length(ids, bos)
    size = min(PASSAGE_TOKENS, tokenizer.max_tokens) - start
    return [Path(ids[:start], ids[first : first + size]) for first in range(start, len(ids), size)]
