"""Words that several pages share."""

from collections.abc import Mapping
from typing import Any


def describe_model(settings: Mapping[str, Any]) -> str:
    name = str(settings.get("model", "The model"))
    n_edits = len(settings.get("edits", ()))
    return f"{name} (with {counted(n_edits, 'edit')})" if n_edits else name


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def share_of(part: int, whole: int) -> str:
    """A share with its denominator."""
    return f"{part / whole:.1%} ({part:,} of {whole:,})" if whole else "none of 0"


def describe_framing(settings: Mapping[str, Any]) -> str:
    """Such as "with BOS, as a chat". Older results do not say."""
    words = []
    if settings.get("bos") is not None:
        words.append("with BOS" if settings["bos"] else "without BOS")
    if settings.get("chat"):
        words.append("as a chat")
    if settings.get("occurrence") == "all":
        words.append("all mentions")
    return ", ".join(words)
