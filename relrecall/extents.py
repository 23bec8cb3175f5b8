"""Stretches of characters or of tokens."""

Extent = tuple[int, int]  # the first, and one past the last


def overlap(first: Extent, second: Extent) -> bool:
    (start, end), (other_start, other_end) = first, second
    return other_start < end and start < other_end and start < end and other_start < other_end
