"""The options of transplanting a relation, and of finding its neurons."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from relrecall.options import option
from relrecall.options.probing import layer_and_head


@dataclass(frozen=True)
class KnownOptions:
    """Choosing facts"""

    only_known: bool = option(
        True,
        "Use only the prompts for which greedy decoding gives the object, and cannot have copied it.",
        flag="all-facts",
    )
    seed: int = option(
        0, "The seed of all that is drawn: the halves of the subjects, and any pairs or controls."
    )


@dataclass(frozen=True)
class TransplantOptions:
    """The transplant"""

    donors: int = option(2, "How many donors of each other relation a recipient gets.")
    controls: Sequence[str] | None = option(
        None,
        "Texts that pose no relation, each with [X] for the donor's subject. A donor's control is the first that ends "
        "in its last token, or else its subject and that token alone. By default, some with common English endings.",
        metavar="TEXT",
    )
    heads: Any = option(
        None,
        "Also move only these heads, in order, beside searched and random ones. In Python they are (layer, head) "
        "pairs, a top_heads() table, a dict of either by relation, or a Probe, for the heads that it reads most.",
        nargs="+",
        type=layer_and_head,
        metavar="LAYER.HEAD",
    )
    search: int | None = option(
        None,
        "Try each head alone on this many recipients for each relation, and test the best on other subjects. By "
        "default 16 if heads are given, and otherwise none.",
    )
    counts: Sequence[int] | None = option(
        None,
        "How many of the first heads to move at each step. By default it doubles up to 32, or to all of your own.",
    )
    random_sets: int = option(
        2,
        "How many sets of as many heads from the same layers to compare with. They are drawn afresh for each "
        "recipient, and may include top ones.",
    )


@dataclass(frozen=True)
class NeuronOptions:
    """The neurons"""

    counts: Sequence[int] = option((16, 64, 256), "How many of the top neurons to set to zero at each step.")
    random_sets: int = option(
        2, "How many sets of as many neurons from the same layers to compare with. They may include top ones."
    )
