"""Stretches of characters or of tokens."""

Span = tuple[int, int]  # the first, and one past the last


def overlap(first: Span, second: Span) -> bool:
    return max(first[0], second[0]) < min(first[1], second[1])
