"""What turns a file of format 1 into today's as it is opened. No other code knows of old files.

A step changes the fields of one stored object, in place. Tables and tensors have been read by then, and the objects
within it have been built. A step spells out what format 1 meant, and does not call code that may change.
"""

import re
from collections.abc import Callable
from typing import Any

Fields = dict[str, Any]
Step = Callable[[Fields], None]
_COMPARISONS = ("Comparison", "KnowledgeComparison", "Paired")  # their settings are only those that all share

_steps: dict[str, list[Step]] = {}


def from_format_1(name: str, fields: Fields) -> tuple[str, Fields]:
    """The name and the fields that a stored object has today."""
    if "versions" in fields:  # a result
        fields.setdefault("warnings", ())
        _update_edits(fields["settings"])
        _update_edits(fields.get("own_settings", {}) if name == "Paired" else {})
        if name.isidentifier():  # a user's class has a prefix, and settings of its own
            _keep_braces(fields["settings"])
            if name not in _COMPARISONS:
                _name_the_bos(fields["settings"])
    for step in _steps.get(name, ()):
        step(fields)
    return name, fields


def _step(*names: str) -> Callable[[Step], Step]:
    def add(step: Step) -> Step:
        for name in names:
            _steps.setdefault(name, []).append(step)
        return step

    return add


def _update_edits(settings: Fields) -> None:
    """Settings may hold those of other models and results."""
    if isinstance(edits := settings.get("edits"), list) and all(isinstance(edit, dict) for edit in edits):
        settings["edits"] = [today for edit in edits for today in _edits_for(edit)]
    for nested in settings.values():
        if isinstance(nested, dict):
            _update_edits(nested)


def _edits_for(edit: Fields) -> list[Fields]:
    edit = {
        name: value for name, value in edit.items() if name != "token_ids"
    }  # a Steer's `token` says the same
    for name in ("token", "to"):
        if edit.get(name) in ("prefix", "context", "subject", "relation", "last"):
            edit[name] = f" {edit[name]}"  # it meant that word, and not the span
    if edit.get("edit") == "Ablate" and edit.get("means") is not None and edit.get("token") is None:
        return [edit, edit | {"token": 0}]  # a mean replaced the first token too
    return [edit]


def _keep_braces(settings: Fields) -> None:
    """A chat had no slots, and was sent as it stood."""
    if isinstance(settings.get("chat"), str):
        settings["chat"] = re.sub(r"\{\w+\}", r"{\g<0>}", settings["chat"])


def _name_the_bos(settings: Fields) -> None:
    """Where no token is named, it was the tokenizer's `bos_token`, even if that opens a chat's turns."""
    if settings.get("bos"):
        settings.setdefault("bos_token", "bos_token")


@_step("KnowledgeComparison")
def _pair_knowledge_by_order(fields: Fields) -> None:
    """Its results had the same facts."""
    fields["by"] = "order"
    fields["settings"] |= {"kind": "Knowledge", "by": "order"}


@_step("Knockout")
def _average_ratios(fields: Fields) -> None:
    """Its curve was the plain mean of the facts' relative changes."""
    if "average" in __import__("relrecall").Knockout.__dataclass_fields__:
        fields["average"] = "ratios"


@_step("Knowledge")
def _flag_answers_in_the_context(fields: Fields) -> None:
    """It did not look for an answer outside the subject."""
    prompts = fields["prompts"]
    prompts["in_context"] = [
        bool(
            re.search(
                rf"(?<!\w){re.escape(name)}(?!\w)",
                prompt.replace(subject, " ") if subject else prompt,
                re.IGNORECASE,
            )
        )
        for name, subject, prompt in zip(
            prompts["object"], prompts["subject"], prompts["prompt"], strict=True
        )
    ]


@_step("Trace", "HeadTrace")
def _give_a_trace_its_restoration(fields: Fields) -> None:
    """Its settings alone said what was restored."""
    settings, length = fields["settings"], len(fields["tokens"])
    subject, token = (
        [*fields.get("earlier_mentions", ()), *range(*fields["subject_range"])],
        settings.get("token"),
    )
    if token is None:
        rows = subject if settings["subject_only"] else list(range(length))
    else:
        rows = subject[-1:] if token == "subject" else [token % length]
    fields |= {"kind": settings["kind"], "window": settings["window"], "rows": rows}


@_step("Trace", "HeadTrace", "KnownFacts")
def _give_traces_their_measure(fields: Fields) -> None:
    settings = fields["settings"]
    fields["measure"] = settings.get("measure", "probability")
    fields |= {"threshold": settings["threshold"], "sever": settings.get("sever")}


@_step("Trace", "HeadTrace", "KnownFacts", "Consistency", "MetricChoice", "HeadComparison")
def _record_shared_noise(fields: Fields) -> None:
    """All subjects got the same draws."""
    fields["settings"]["shared_noise"] = True


@_step("Comparison")
def _give_a_comparison_its_metric(fields: Fields) -> None:
    fields["metric"] = fields["settings"]["metric"]


@_step("Consistency")
def _complete_a_consistency_study(fields: Fields) -> None:
    fields |= {name: fields["settings"][name] for name in ("threshold", "metric", "values")}
    pairs = fields["pairs"]
    if "paraphrase_correct" not in pairs:
        is_object = pairs["prediction"].astype("string").str.strip() == pairs["object"]
        pairs["paraphrase_correct"] = is_object.fillna(False).astype(bool)
