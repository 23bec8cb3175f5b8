"""The options of the analyses that ask what a model knows, and follow a fact through it."""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from relrecall.options import REQUIRED, option
from relrecall.options.probing import layer_and_head


def name_and_tokens(text: str) -> tuple[str, str | list[int]]:
    name, tokens = text.split("=", 1)
    places = tokens.split(",")
    return name, list(map(int, places)) if all(place.lstrip("-").isdigit() for place in places) else tokens


@dataclass(frozen=True)
class ContextOptions:
    """The question"""

    context: bool = option(
        True,
        "Whether a fact's own context is given to the model: before its prompt, or in the user's turn of a chat.",
        action=argparse.BooleanOptionalAction,
    )


@dataclass(frozen=True)
class RivalOptions(ContextOptions):
    """The question"""

    rival: Any = option(
        None,
        "An answer to compare the target with, at the first token where the two differ. True, or the flag alone, "
        "takes each fact's own. In Python, a list of prompts may have a list.",
        nargs="?",
        const=True,
    )


@dataclass(frozen=True)
class KnowledgeOptions(ContextOptions):
    """Asking"""

    rival: bool = option(False, "Score each fact's own rival too.", action=argparse.BooleanOptionalAction)
    pronoun: str = option(
        "it", "What stands for the subject, to see whether the answer can be guessed without it."
    )


@dataclass(frozen=True)
class DiagnosisOptions(ContextOptions):
    """Diagnosing"""

    subjects: str | Sequence[str] | None = option(None, "Diagnose only these subjects' facts.")
    seed: int = option(0, "The seed of the choice of known facts.")


@dataclass(frozen=True)
class AnswerOptions:
    """The question"""

    subject: Any = option(None, "A prompt's subject, as it stands there. A list of prompts may have a list.")
    target: Any = option(
        None,
        "A prompt's answer. In Python it may be token ids, and a list of prompts may have a list. By default it is "
        "the model's top prediction.",
    )


@dataclass(frozen=True)
class WholeOptions:
    """The question"""

    whole: bool = option(
        False,
        "Read every token of the target, each after those before it. By default only a number is read whole.",
    )


@dataclass(frozen=True)
class WindowOptions:
    """Knocking out"""

    window: int | None = option(None, "How many layers to block at once. By default 10 of 48, in proportion.")


@dataclass(frozen=True)
class KnockoutOptions(WindowOptions):
    """Knocking out"""

    groups: Any = option(
        ("subject", "relation", "last"),
        'Any of "subject", "relation" (all others but a BOS and the last) and "last" (itself); with a context, '
        'also "context", which is then added by default, and "rival"; and any of the facts\' own spans. Or your own, '
        "by name: each is words of the prompt, or positions, which count any BOS. As flags: verb=capital first=0,1.",
        nargs="+",
        type=name_and_tokens,
        metavar="NAME=TOKENS",
    )
    average: str = option(
        "probabilities",
        'How facts are averaged. "probabilities" gives the change in their mean probability. "ratios" gives the mean '
        "of each one's relative change, as Geva et al. do; one unlikely answer can then outweigh all the others.",
        choices=("probabilities", "ratios"),
    )


@dataclass(frozen=True)
class LensOptions(WholeOptions):
    """The lens"""

    top: int = option(5, "How many of each reading's top tokens to keep.")


@dataclass(frozen=True)
class DependenceOptions:
    """Corrupting the subject"""

    swap: Any = option(
        None,
        "Other subjects to ask about, to see whether they get the same answer. In Python, also facts to draw them "
        "from. By default, those of the other facts or prompts.",
        nargs="+",
        metavar="SUBJECT",
    )


@dataclass(frozen=True)
class LensMapOptions(ContextOptions):
    """The question"""

    targets: Any = option(
        (),
        "The answers to look for, such as a bridge and a final answer. In Python, a list of prompts may have a list "
        "for each. A fact adds its object and any rival. By default, a prompt's top prediction.",
        nargs="+",
        metavar="TEXT",
    )


@dataclass(frozen=True)
class DirectOptions(WholeOptions):
    """Splitting the logit"""

    by_source: bool = option(
        True,
        "Also split each head by the tokens that it reads. A mean-ablated head cannot be.",
        flag="no-sources",
    )


@dataclass(frozen=True)
class CircuitOptions:
    """The circuit"""

    heads: Any = option(
        None,
        "Test your own heads, in order, beside those that the search finds. In Python they are (layer, head) pairs, "
        "a top_heads() table, a dict of either by relation, or a Probe, for the heads that it reads most.",
        nargs="+",
        type=layer_and_head,
        metavar="LAYER.HEAD",
    )
    counts: Sequence[int] | None = option(
        None,
        "How many of the first heads to test at each step. By default 1, 2, 4 and 8, or up to all of your own.",
    )
    mean_over: str = option(
        "relation",
        'Whose mean replaces a head: that of the fact\'s own "relation", which keeps what its prompts share; or '
        'that of "all" the relations, which also removes what tells them apart.',
    )
    only_known: bool = option(
        True, "Use only the facts for which greedy decoding gives the object.", flag="all-facts"
    )
    random_sets: int = option(
        4,
        "How many sets of as many heads from the same layers to compare with. They are drawn afresh for each "
        "fact, and may include top ones.",
    )
    seed: int = option(0, "The seed of the split into halves, and of the random heads.")


@dataclass(frozen=True)
class HeadOptions:
    """The head"""

    head: Any = option(
        REQUIRED,
        "Its layer and its number there, both from 0. In Python they are a pair.",
        type=layer_and_head,
        metavar="LAYER.HEAD",
    )
    top: int = option(5, "How many of the tokens that it writes to list for each prompt.")


@dataclass(frozen=True)
class ConflictOptions:
    """The conflict"""

    passage: str = option(
        "Redefine: {prompt} {answer}.",
        "The passage that gives an answer, where a fact's own context does not. It holds {answer}, and may hold "
        "{prompt} and {subject}.",
    )
    explain: bool = option(
        True,
        "Follow the facts that the model knows through its layers and heads, which takes about as long again.",
    )
    seed: int = option(0, "The seed with which missing rivals are drawn.")


@dataclass(frozen=True)
class PairingOptions:
    """Pairing"""

    by: Any = option(
        "fact",
        'Pair rows by "fact", which is their relation, subject and object; or by their "order", as for translations.',
    )


@dataclass(frozen=True)
class MapOptions(ContextOptions):
    """The map"""

    beta: float = option(2.25, "The factor on the map. The default is its authors' choice for GPT-2 XL.")


@dataclass(frozen=True)
class MapTrialOptions(ContextOptions):
    """Choosing and testing maps"""

    layers: Sequence[int] | None = option(
        None, "The layers to choose from. By default all but the last; of a deep model, 12 spread evenly."
    )
    betas: Sequence[float] = option(
        (0.5, 1.0, 1.5, 2.25, 3.0, 4.0, 5.0), "The values of beta to choose from."
    )
    ranks: Sequence[int] | None = option(
        None, "The ranks of an edit to choose from. By default six, from d_model / 96 to d_model / 3."
    )
    causality: bool = option(
        True, "Measure causality besides faithfulness, which takes several times as long."
    )
    n_train: int = option(5, "The training facts of each draw.")
    draws: int = option(3, "How many times to draw them.")
    most_facts: int = option(100, "Ask at most this many facts of a relation.")
    seed: int = option(0, "The seed of the draws.")
