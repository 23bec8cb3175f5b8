"""The spellings of a template's slots."""

import re

SUBJECT_SLOT = re.compile(r"\[X\]|\{\}")
PRINTF_SLOT = r"(?<![0-9%])%s(?![A-Za-z])"


def respelt(text: str) -> str:
    """The text with its slots as [X], [Y] and {}."""
    return re.sub(PRINTF_SLOT, "{}", text).replace("{subject}", "[X]").replace("{object}", "[Y]")
