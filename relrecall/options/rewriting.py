"""The options of rewriting facts, and of scoring an edit."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from relrecall.options import option


@dataclass(frozen=True)
class PerplexityOptions:
    """Ordinary text"""

    held_out: Any = option(
        None,
        "The texts on which perplexity is measured: a list, or a file with one on each line. By default 50 of "
        "FewRel's Wikipedia sentences.",
        metavar="FILE",
    )


@dataclass(frozen=True)
class RewritingOptions:
    """Rewriting"""

    texts: Any = option(
        None,
        "Ordinary texts, whose keys the edit should spare: a list, or a file with one on each line. They need twice "
        "as many tokens as the MLP has neurons. Held-out ones are not used. By default FewRel's Wikipedia sentences, "
        "to six times that width.",
        metavar="FILE",
        heading="Ordinary text",
    )
    prefixes: Sequence[str] = option(
        (
            "The weather turned cold",
            "I had not expected that",
            "In the second half of the year",
            "A new report came out today",
        ),
        "Unrelated sentences, without their full stops. A fact is learnt alone and after each of them.",
        metavar="TEXT",
    )
    ridge: float = option(
        1e-4, "What is added to the second moment's diagonal, as a share of that diagonal's mean."
    )


@dataclass(frozen=True)
class EditedLayerOptions:
    """Rewriting"""

    layer: int | None = option(
        None,
        "The layer whose MLP is changed, from 0. By default the best of four, in a trial on other facts.",
    )


@dataclass(frozen=True)
class TriedLayersOptions:
    """Rewriting"""

    layers: Sequence[int] | None = option(
        None, "The layers to try. By default all but the last, or 12 evenly spaced ones of a deeper model."
    )
