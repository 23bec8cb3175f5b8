"""Ordinary text, on which a model's usual states and its perplexity are measured."""

import json
import os
import random
from collections.abc import Iterable
from pathlib import Path

from relrecall.datasets.download import fetch
from relrecall.datasets.examples import FEWREL, Example, load_examples
from relrecall.datasets.readers.text import read_text, require_size
from relrecall.errors import RelrecallError, warn
from relrecall.runs.files import remember_input

ProseLike = Iterable[str | Example] | str | os.PathLike[str]
HELD_OUT = 50  # sentences


def as_prose(name: str, given: ProseLike) -> list[str]:
    """The texts of a list, of `Examples`, or of a file's lines."""
    texts: Iterable[object]
    if isinstance(given, str | os.PathLike):
        if not os.path.isfile(path := Path(given).expanduser()):
            raise RelrecallError(
                f"There is no file {str(given)!r:.80}. {name} takes a list of texts, or a file with one a line."
            )
        remember_input(path)
        require_size(path, path.stat().st_size)
        texts = read_text(path, None).split("\n")
    else:
        texts = given if isinstance(given, Iterable) and not hasattr(given, "keys") else [given]
    found = []
    for each in texts:
        if not isinstance(text := each.text if isinstance(each, Example) else each, str):
            raise RelrecallError(f"{name} takes a list of texts, and this is none: {each!r:.60}.")
        found += [text.strip()] if text.strip() else []
    if not found:
        raise RelrecallError(f"{name} has no text. Give some, or leave it out.")
    return found


def wikipedia_sentences() -> list[str]:
    """FewRel's distinct sentences, in one fixed random order."""
    by_relation = json.loads(fetch(FEWREL["fewrel"]).read_bytes())
    sentences = sorted({" ".join(row["tokens"]).strip() for rows in by_relation.values() for row in rows})
    random.Random(0).shuffle(sentences)
    return sentences


def held_out_prose(given: ProseLike | None) -> list[str]:
    """The texts on which perplexity is measured."""
    if given is not None:
        return list(dict.fromkeys(as_prose("held_out", given)))  # a repeat would narrow the interval
    try:
        return wikipedia_sentences()[:HELD_OUT]
    except RelrecallError as error:  # an edit can be scored offline, and is never scored without this check
        warn(
            "FewRel is not at hand, so perplexity is of the bundled model-written sentences. Give held_out= "
            "(--held-out) for real text.",
            aside=str(error),
        )
        return as_prose("held_out", load_examples("sample"))[:HELD_OUT]
