"""What turns a file of format 1 into today's as it is opened. No other code knows of old files.

A step changes the fields of one stored object, in place. Tables and tensors have been read by then, and the objects
within it have been built. A step spells out what format 1 meant, and does not call code that may change.
"""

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
        _drop_steered_token_ids(fields["settings"])
        if name.isidentifier() and name not in _COMPARISONS:  # a user's class has a prefix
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


def _drop_steered_token_ids(recorded: Any) -> None:
    """A Steer's `token` says the same. Settings may hold those of other models and results."""
    if isinstance(recorded, dict):
        if recorded.get("edit") == "Steer":
            recorded.pop("token_ids", None)
        for name, value in recorded.items():
            for each in value if name == "edits" and isinstance(value, list) else [value]:
                _drop_steered_token_ids(each)


def _name_the_bos(settings: Fields) -> None:
    """Where no token is named, it was the tokenizer's `bos_token`, even if that opens a chat's turns."""
    if settings.get("bos"):
        settings.setdefault("bos_token", "bos_token")
