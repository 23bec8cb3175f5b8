"""What every public analysis gets."""

from collections.abc import Callable

from relrecall.models.running.precision import in_full_precision
from relrecall.options import Function, documented


def analysis(*groups: type) -> Callable[[Function], Function]:
    """Add the help of the options in `groups` to a function, and keep its float32 arithmetic from being lowered."""
    return lambda function: in_full_precision()(documented(*groups)(function))
