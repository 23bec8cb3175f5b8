"""The options of probing."""

import argparse
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from relrecall.options import option

PROBES = ("adam", "adam-scaled", "ridge", "focus", "dense", "dense-focus")
TIES = ("effect", "index")
PROTOCOLS = ("default", "paper")
SELECTED_FEATURES = 3000
SCAN_RECALL = 0.8


def layer_and_head(text: str) -> tuple[int, int]:
    layer, head = text.split(".")
    return int(layer), int(head)


def split_or_none(text: str) -> str | None:
    return None if text == "none" else text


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

    protocol: Any = option(
        "default",
        'With "paper", the options that you leave out are those of the probing paper: "adam" on "att_h", ties by '
        "index, no split_by, and duplicates kept in the scores by relation and the lexical cues.",
        choices=PROTOCOLS,
    )
    probe: Any = option(
        None,
        'The linear probe. "dense" is ridge regression on the whole feature, and "dense-focus" also weights each head '
        'by its usefulness. "ridge" and "focus" are those two on selected features. "adam" is the paper\'s, and '
        '"adam-scaled" the same on rescaled features, which large activations need. By default "dense-focus"; or '
        '"focus", if you give an option of selection or a feature other than "z".',
        choices=PROBES,
    )
    n_features: int | None = option(
        None,
        f"How many features each relation selects, by average precision; by default {SELECTED_FEATURES}. The dense "
        "probes select none.",
    )
    ties: Any = option(
        None,
        'How equal average precisions are ordered: by "effect" size, which is the default, or by "index".',
        choices=TIES,
    )
    keep_duplicates: bool | None = option(
        None,
        "Let a feature that several relations select enter once for each of them.",
        action=argparse.BooleanOptionalAction,
    )


@dataclass(frozen=True)
class ProbeOptions(MethodOptions):
    """The probe"""

    feature: Any = option(
        None,
        'What the probe reads: "att_h", "z", "att_e1_h", "mlp_h" or "mlp_e1_h", which are per head; or "attention", '
        '"att_e1", "mlp_e1" or "mlp". By default "z" for the dense probes, and "att_h" for the others.',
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
        "auto",
        'What the queries of an episode share none of with its support set: "template", "subject", "both", or None. '
        'With "auto", examples that have templates are split by both, or with a warning by as much as they allow.',
        type=split_or_none,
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

    controls: bool = option(
        True,
        "Add the accuracy with shuffled labels, and that of TF-IDF.",
        flag="controls",
        action=argparse.BooleanOptionalAction,
    )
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
        None,
        'Below this probability, the answer is "none of these". That counts as right only for a relation that the '
        "probe was not fitted on.",
        metavar="P",
    )


@dataclass(frozen=True)
class ScanOptions:
    """Scanning"""

    generate: int = option(0, "Let the model first add up to this many tokens, greedily.")
    recall: float | None = option(
        None,
        f"The share of objects to find, as calibrated on held-out sentences. By default {SCAN_RECALL}.",
        metavar="SHARE",
    )
    false_readings: float | None = option(
        None, "Or the share of all other tokens that may get a reading, such as 0.01.", metavar="SHARE"
    )
    threshold: float | None = option(
        None, "Or the least probability that an object comes next at which a token gets one.", metavar="P"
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
