"""Counts in words, for messages and pages alike."""


def counted(count: int, singular: str, plural: str = "") -> str:
    """Such as "1 fact" or "2,000 facts". Give `plural` where a verb must agree too: "fact has", "facts have"."""
    return f"{count:,} {singular if count == 1 else plural or singular + 's'}"
