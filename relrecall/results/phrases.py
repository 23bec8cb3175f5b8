"""Words that several pages share."""

import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from relrecall.plurals import counted

SHOWN_COMMIT_CHARACTERS = 10
TITLES = {  # where a class's name in words would not do
    "Ablation": "Head ablation",
    "Check": "Check of the model",
    "Comparison": "Causal traces, compared",
    "Conflict": "Context against memory",
    "Consistency": "Consistency study",
    "Correlates": "Correlates of precision",
    "Explanation": "A probe's answer, explained",
    "FewShot": "Few-shot probe",
    "Grid": "Few-shot grid",
    "Head": "One attention head",
    "HeadComparison": "Probe against model",
    "Knockout": "Attention knockout",
    "KnowledgeComparison": "Knowledge, compared",
    "KnownFacts": "Causal traces of many facts",
    "LRE": "Linear relational embedding",
    "LREScores": "Linear relations",
    "Neurons": "Each relation's neurons",
    "Scores": "Answers under edits",
    "Trace": "Causal trace",
    "Transplant": "Transplanting a relation",
}


def kind_in_words(kind: str) -> str:
    """From the name of a result's class."""
    return TITLES.get(kind) or re.sub(r"(?<=[a-z])(?=[A-Z])", " ", kind).capitalize()


def describe_model(settings: Mapping[str, Any]) -> str:
    name = str(settings.get("model", "The model"))
    changes = [f"weights {settings['weights']}"] if "weights" in settings else []
    if settings.get("edits"):
        changes.append(counted(len(settings["edits"]), "edit"))
    return f"{name} (with {' and '.join(changes)})" if changes else name


def label_models(settings: Sequence[Mapping[str, Any]]) -> list[str]:
    """Return each model's short name, followed by whatever differs among the models of that name."""
    models = list(map(_traits, settings))
    labels = []
    for model in models:
        namesakes = [other for other in models if other["name"] == model["name"]]
        shown = {"name"} | {trait for trait in model for other in namesakes if other[trait] != model[trait]}
        labels.append("".join(text for trait, text in model.items() if trait in shown))
    return labels


def distinct_labels(settings: Sequence[Mapping[str, Any]]) -> list[str]:
    """Return the models' labels, numbered if two are alike."""
    labels = label_models(settings)
    if len(set(labels)) == len(labels):
        return labels
    return [f"{number}. {label}" for number, label in enumerate(labels, 1)]


def _traits(settings: Mapping[str, Any]) -> dict[str, str]:
    owner, slash, name = str(settings.get("model")).rpartition("/")
    return {
        "owner": owner + slash,
        "name": name,
        "revision": f"@{settings['revision'][:SHOWN_COMMIT_CHARACTERS]}" if settings.get("revision") else "",
        "dtype": f", {settings.get('dtype')}"
        + (f" computed in {settings['compute_dtype']}" if settings.get("compute_dtype") else ""),
        "weights": f", weights {settings['weights']}" if "weights" in settings else "",
        "edits": ", edited" if settings.get("edits") else "",
    }


def describe_layers(layers: Iterable[int]) -> str:
    """Such as "layers 0 to 3 and 7", "layer 5" or "no layer"."""
    numbers = sorted(layers)
    runs = [
        [layer for _, layer in run]
        for _, run in itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])
    ]
    ranges = listed(
        [part for run in runs for part in ([f"{run[0]} to {run[-1]}"] if run[2:] else map(str, run))]
    )
    return f"layer{'s' if len(numbers) > 1 else ''} {ranges}" if numbers else "no layer"


def listed(parts: Sequence[str]) -> str:
    """Such as "a, b and c"."""
    return " and ".join(filter(None, [", ".join(parts[:-1]), *parts[-1:]]))


def decimals(value: float) -> str:
    """A format of three decimals, unless those would hide a small probability."""
    return ".3f" if abs(value) >= 0.01 or value == 0 else ".2g"


def share_of(part: int, whole: int) -> str:
    """Return a share with its denominator."""
    return f"{part / whole:.1%} ({part:,} of {whole:,})" if whole else "none of 0"


def describe_framing(settings: Mapping[str, Any]) -> str:
    """Such as "with BOS, as a chat"."""
    words = []
    if settings.get("bos") is not None:
        words.append("with BOS" if settings["bos"] else "without BOS")
    if settings.get("chat"):
        words.append("as a chat")
    if settings.get("occurrence") == "all":
        words.append("all mentions")
    if settings.get("context"):
        words.append("after its context")
    words += [f"{name} not used" for name in settings.get("unused", ())]
    return ", ".join(words)


def framing_in_brackets(settings: Mapping[str, Any]) -> str:
    """Such as " (with BOS)"; empty if the settings do not say."""
    return f" ({words})" if (words := describe_framing(settings)) else ""
