"""The options of loading a model, of reading data, and of putting prompts to the model."""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from relrecall.options import NOT_GIVEN, number_or, option


def field_and_key(text: str) -> tuple[str, str]:
    field, key = text.split("=", 1)
    return field, key


@dataclass(frozen=True)
class LoadingOptions:
    """Loading the model"""

    device: Any = option(
        "auto",
        '"auto" (CUDA, else the CPU), a torch device such as "mps", or "split" to spread the layers over all GPUs. '
        'With "auto", a loaded model stays where it is.',
    )
    dtype: Any = option(
        None,
        'The type in which the weights are stored: "float32", "bfloat16" or "float16". By default that of a loaded '
        "model; or float32, unless only the checkpoint's own half precision fits. It does not set the arithmetic.",
    )
    compute_dtype: Any = option(
        None,
        'The type of the arithmetic, by default float32 whatever the weights are stored in. "bfloat16" or "float16" '
        "stores them so too. That is much faster on a GPU, but its rounding can hide small effects.",
    )
    revision: str | None = option(
        None,
        "A branch, tag or commit on the hub, such as Pythia's step1000. Results record the commit. With a loaded "
        "model, it only says which one that was, as transformers does not keep it.",
    )
    trust_remote_code: bool = option(False, "Let the model's repository run its own code.")


@dataclass(frozen=True)
class ReadingOptions:
    """Reading files"""

    encoding: str | None = option(
        None, "The encoding of text files. By default it is detected, among Unicode and the usual code pages."
    )
    skip_bad_rows: bool = option(False, "Leave bad rows out and list them, instead of stopping.")
    columns: Any = option(
        None,
        'Your own header or key for some fields, such as "head.name" for "subject", or "answers.0" for "object".',
        nargs="+",
        type=field_and_key,
        metavar="FIELD=KEY",
    )


@dataclass(frozen=True)
class ChoosingOptions:
    """Choosing rows"""

    per_relation: int | None = option(
        None, "Draw at most this many rows of each relation, after any other filter."
    )
    relations: Sequence[str] | None = option(
        None,
        'Keep only these relations, or "all". For "pararel" the default is the seven of the consistency paper. '
        '"relations" also takes its groups: "factual", "commonsense", "linguistic" and "bias".',
    )
    seed: int = option(0, "The seed with which rows are drawn.", flag="data-seed")


@dataclass(frozen=True)
class FactOptions:
    """Reading facts"""

    templates: Any = option(
        None,
        'Templates that replace those of the source, written as "[X] was born in [Y].": a file or a folder of them, '
        "or one for every relation. In Python, also a list, a table, or a dict of lists by relation.",
    )
    wide: bool = option(
        False,
        'For "pararel": keep every template that ends in the object, and subjects with several objects.',
    )
    keep_slots: bool = option(
        False,
        "Let the model read text that looks like an unfilled slot, such as [ENTITY] or {year}, as it stands.",
    )


@dataclass(frozen=True)
class ExampleOptions:
    """Reading examples"""

    order: Any = option("both", 'Keep "subject-first" sentences, "object-first" ones, or "both".')
    token_ends: Any = option(
        None,
        'In rows of tokens, whether a span ends at its last token ("inclusive", as in TACRED) or one past it '
        '("exclusive"). By default the data decides; where it cannot, this is required.',
    )


@dataclass(frozen=True)
class BosOptions:
    """Framing the prompt"""

    bos: Any = option(
        NOT_GIVEN,
        "Whether the token that starts a text comes first. In Python, None follows the tokenizer, and a token's "
        "text puts that token first. By default it is as the model was loaded; failing that, plain text gets one, "
        "and a chat template decides its own opening.",
        action=argparse.BooleanOptionalAction,
    )


@dataclass(frozen=True)
class FramingOptions(BosOptions):
    """Framing the prompt"""

    chat: Any = option(
        NOT_GIVEN,
        "Put the prompt in the model's chat template, as the user's turn. If this is a text, that is the user's "
        "turn, and the prompt opens the assistant's. In Python it may be a list of messages, such as a system turn; "
        "the prompt is then the next turn. Slots such as {context}, {subject} and {prompt} are filled from each fact. "
        "By default it is as the model was loaded.",
        nargs="?",
        const=True,
        metavar="TEXT",
    )


@dataclass(frozen=True)
class MentionOptions(FramingOptions):
    """Framing the prompt"""

    occurrence: Any = option(
        None,
        'Which mention of a repeated subject is meant, from 1; or "all". Without it, such a prompt is refused.',
        type=number_or("all"),
        metavar="N",
    )


@dataclass(frozen=True)
class RunningOptions:
    """Running"""

    cache: bool = option(True, "Keep finished work, and reuse what was kept.")
    client: Any = option(None, "A Dask client, to spread the work over its workers.", flag=None)


@dataclass(frozen=True)
class MemoryOptions:
    """Running"""

    memory_budget: float | None = option(
        None,
        "The most bytes of activations to hold, such as 8e9. By default 2e9 on a CPU, and half of what a GPU has "
        "free.",
        metavar="BYTES",
    )


@dataclass(frozen=True)
class PathOptions:
    """Running"""

    fast: bool = option(
        True,
        "Share work among prompts and cells. The plain path, with one pass for each, gives the same numbers.",
        flag="plain",
    )
