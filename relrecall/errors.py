"""The one exception for a user's mistake, and checks of arguments that raise it."""

import contextlib
import inspect
import os
import warnings
from collections.abc import Collection
from numbers import Integral, Real


class RelrecallError(ValueError):
    """Something the user can fix. The message names the cause and the fix."""


class Unsupported(RelrecallError):
    """An analysis would not be exact on a model as it stands. Others may be."""


def warn(message: str) -> None:
    """Warn at the line that called into the package."""
    ours = (os.path.dirname(__file__) + os.sep, contextlib.__file__)
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_code.co_filename.startswith(ours):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)


def require_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise RelrecallError(f"{name}={value!r} is not known. Choose from: {', '.join(choices)}.")


def require_count(minimum: int = 1, /, **values: object) -> None:
    for name, value in values.items():
        if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
            raise RelrecallError(f"{name} must be a whole number of at least {minimum}, not {value!r}.")


def require_probability(**values: object) -> None:
    for name, value in values.items():
        if not isinstance(value, Real) or not 0 <= float(value) <= 1:
            raise RelrecallError(f"{name} is a probability, from 0 to 1, not {value!r}.")


def require_bos(bos: object) -> None:
    if bos is not None and not isinstance(bos, bool | str):
        raise RelrecallError(
            f"bos must be True, False, a token's text, or None to follow the tokenizer, not {bos!r:.60}."
        )


def require_text(**values: object) -> None:
    for name, value in values.items():
        if not isinstance(value, str):
            raise RelrecallError(f"{name} must be one string, not {value!r:.60}.")
