"""Long texts, cut for messages and pages alike."""


def excerpt(text: str, characters: int = 70) -> str:
    """A prompt's last words tell most about it. The cut is marked, so that it never passes for the whole."""
    return text if len(text) <= characters else f"...{text[-characters:]}"
