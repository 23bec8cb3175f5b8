"""What every public analysis gets."""

from collections.abc import Callable
from typing import cast

from relrecall.errors import keeps_warnings
from relrecall.network.running.precision import in_full_precision
from relrecall.options import Function, documented


def analysis(*groups: type) -> Callable[[Function], Function]:
    """Decorate a function or a method that makes a result.

    It gets the help of the options in `groups`, its float32 arithmetic cannot be lowered, and its result keeps its
    warnings and those of its arguments.
    """

    def decorate(function: Function) -> Function:
        return cast(Function, keeps_warnings(in_full_precision()(documented(*groups)(function))))

    return decorate
