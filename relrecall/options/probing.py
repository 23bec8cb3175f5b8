"""The options of probing."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from relrecall.options import option

PROBES = ("adam", "adam-scaled", "ridge", "focus", "dense", "dense-focus")
TIES = ("effect", "index")


def layer_and_head(text: str) -> tuple[int, int]:
    layer, head = text.split(".")
    return int(layer), int(head)


@dataclass(frozen=True)
class WordingOptions:
    """Framing the prompt"""

    layout: str = option(
        "fill-in-the-blanks",
        'What surrounds a sentence: "fill-in-the-blanks" (the chat prompt of the paper), "plain" (nothing, for base '
        "models), or your own text with the slots {text}, {masked} (the sentence with blanks) and {subject}. "
        "Without {text}, the object is taken to follow the layout.",
    )
    position: Any = option(
        "before-object",
        'Where to read: "before-object", "subject" (its last token), or "last" (the last token of the text, at '
        "which the model has seen the object).",
    )


@dataclass(frozen=True)
class MethodOptions:
    """The probe"""

    probe: Any = option(
        "adam",
        'The linear probe: "adam" (as in the paper), "adam-scaled" (the same on rescaled features, which large '
        'activations need), "ridge", "focus" (ridge with each head weighted by its usefulness), "dense" (ridge on '
        'the whole feature, with no selection), or "dense-focus" (both of those).',
        choices=PROBES,
    )
    n_features: int = option(3000, "How many features each relation selects, by average precision.")
    ties: Any = option(
        "effect", 'How equal average precisions are ordered: by "effect" size, or by "index".', choices=TIES
    )
    keep_duplicates: bool = option(
        False, "Let a feature that several relations select enter once for each of them."
    )


@dataclass(frozen=True)
class ProbeOptions(MethodOptions):
    """The probe"""

    feature: Any = option(
        "att_h",
        'What the probe reads: "att_h", "z", "att_e1_h", "mlp_h" or "mlp_e1_h", which are per head; or "attention", '
        '"att_e1", "mlp_e1" or "mlp".',
    )


@dataclass(frozen=True)
class FittingOptions:
    """The probe"""

    seed: int = option(42, "The seed of Adam's initial weights.")


@dataclass(frozen=True)
class EpisodeOptions:
    """Episodes"""

    k_shot: int = option(
        5, "The support examples of each relation, on which features are selected and the probe is fitted."
    )
    n_query: int = option(15, "The examples of each relation that it is tested on.")
    episodes: int = option(100, "How many to run for each seed.")
    seed: int | Sequence[int] = option(
        42, "One seed or several. A seed gives the same episodes whatever the feature or probe."
    )
    split_by: Any = option(
        None, 'With "template" or "subject", the queries of an episode share none with its support set.'
    )


@dataclass(frozen=True)
class FewWayOptions(EpisodeOptions):
    """Episodes"""

    n_way: int = option(5, "The relations in an episode.")


@dataclass(frozen=True)
class AllWayOptions(EpisodeOptions):
    """Episodes"""

    n_way: int | None = option(None, "The relations in an episode. By default all of them.")


@dataclass(frozen=True)
class ControlOptions:
    """Further measures"""

    controls: bool = option(False, "Add the accuracy with shuffled labels, and that of TF-IDF.")
    per_layer: bool = option(False, "Add a probe on each layer alone.")
    held_out: bool = option(False, "Add the AUROC for rejecting queries of relations outside the episode.")


@dataclass(frozen=True)
class WikidataOptions:
    """Wikidata"""

    endpoint: str | None = option(
        "https://query.wikidata.org/sparql",
        "A SPARQL service that holds Wikidata. With None, the network is never used.",
        metavar="URL",
    )
    contact: str | None = option(
        None,
        "Your e-mail or web address, which Wikidata asks for in the User-Agent. By default the variable "
        "RELRECALL_CONTACT. It is not saved.",
    )


@dataclass(frozen=True)
class PredictionOptions:
    """Predicting"""

    abstain: float | None = option(
        None, 'Below this probability, the answer is "none of these".', metavar="P"
    )


@dataclass(frozen=True)
class ScanOptions:
    """Scanning"""

    generate: int = option(0, "Let the model first add up to this many tokens, greedily.")
    threshold: float = option(
        0.5, 'Below this probability that an object comes next, the reading is "none here".', metavar="P"
    )
    recall: float | None = option(
        None,
        "Instead of a threshold: the share of objects to find, such as 0.8, as calibrated on held-out sentences.",
        metavar="SHARE",
    )
    false_readings: float | None = option(
        None, "Or the share of all other tokens that may get a reading, such as 0.01.", metavar="SHARE"
    )
    look_ahead: bool = option(
        True,
        "Let the next token's state help to judge that. The relation is always read from the token's own state.",
    )


@dataclass(frozen=True)
class AblationOptions:
    """Ablating"""

    heads: Any = option(
        None,
        "Ablate your own heads, in order. In Python they are (layer, head) pairs, or a dict with a list for each "
        "relation.",
        nargs="+",
        type=layer_and_head,
        metavar="LAYER.HEAD",
    )
    counts: Sequence[int] | None = option(
        None,
        "How many of the first heads to ablate at each step. By default 1, 2, 4 and so on up to 32, or up to all of "
        "your own.",
    )
    random_sets: int = option(
        4,
        "How many sets of as many heads from the same layers to compare with. They are drawn afresh for each "
        "example, and may include top ones.",
    )
    seed: int = option(0, "The seed of those draws.")


@dataclass(frozen=True)
class BlockingOptions:
    """Blocking tokens"""

    counts: Sequence[int] = option(
        (1, 2, 4, 8), "How many tokens to block at each step. A sentence with fewer loses them all."
    )
    seed: int = option(0, "The seed of the random order.")


@dataclass(frozen=True)
class HeadComparisonOptions:
    """Restoring heads"""

    samples: int = option(3, "How many draws of noise each restoration averages over.")
    seed: int = option(1, "The seed of the noise and of the shuffles.")
