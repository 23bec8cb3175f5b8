"""What a user is told: the one exception for a mistake, checks that raise it, and warnings that results keep."""

import contextlib
import copy
import functools
import inspect
import os
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator
from contextvars import ContextVar
from numbers import Integral, Real
from typing import ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Value = TypeVar("Value")
_gatherings: ContextVar[tuple[list[str], ...]] = ContextVar("gatherings", default=())


class RelrecallError(ValueError):
    """Something the user can fix. The message names the cause and the fix."""


class Unsupported(RelrecallError):
    """An analysis would not be exact on a model as it stands. Others may be."""


def warn(message: str, *, aside: str = "") -> None:
    """Warn at the line that called into the package. Whatever is being made keeps the message.

    An `aside` is shown now and not kept. It is for what a report must not hold: a path, or a row that may go unused.
    Work that is cached must not warn, as it runs only once. It returns its finding, and its caller warns.
    """
    _gather([message])  # first, as Python's filters show a warning only once, or never
    ours = (os.path.dirname(__file__) + os.sep, contextlib.__file__)
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_code.co_filename.startswith(ours):
        frame, level = frame.f_back, level + 1
    warnings.warn(f"{message} {aside}" if aside else message, stacklevel=level)


@contextlib.contextmanager
def gathering_warnings() -> Iterator[list[str]]:
    """Yield a list that gains each of this thread's warnings, once. So do those of the enclosing blocks."""
    gathered: list[str] = []
    token = _gatherings.set((*_gatherings.get(), gathered))
    try:
        yield gathered
    finally:
        _gatherings.reset(token)


def warnings_so_far() -> tuple[str, ...]:
    """Those of the innermost `gathering_warnings`."""
    return tuple(gatherings[-1]) if (gatherings := _gatherings.get()) else ()


def warnings_of(*values: object) -> tuple[str, ...]:
    """The `warnings` of those values that carry any, and of the items of the lists, tuples and dicts among them."""
    found: list[str] = []
    for value in values:
        items = (
            value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
        )
        for each in (value, *items):
            found += carried if isinstance(carried := getattr(each, "warnings", None), tuple) else ()
    return tuple(dict.fromkeys(found))


def with_warnings(value: Value, messages: Iterable[str]) -> Value:
    """A value whose `warnings` has these too: a copy, as it may be the caller's own. Others are left as they are."""
    if not isinstance(own := getattr(value, "warnings", None), tuple):
        return value
    if set(merged := tuple(dict.fromkeys((*messages, *own)))) != set(own):
        value = copy.copy(value)
        object.__setattr__(value, "warnings", merged)
    return value


def keeps_warnings(function: Callable[Arguments, Value]) -> Callable[Arguments, Value]:
    """Decorate a function, so that its result keeps what relrecall warns of meanwhile, and its arguments' warnings.

    Args:
        function: It returns a `Result`, or anything else with a tuple named `warnings`.
    """

    @functools.wraps(function)
    def keeping(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Value:
        with gathering_warnings() as gathered:
            _gather(warnings_of(*arguments, *keywords.values()))
            return with_warnings(function(*arguments, **keywords), gathered)

    return keeping


def _gather(messages: Iterable[str]) -> None:
    for message in messages:
        for gathered in _gatherings.get():
            if message not in gathered:
                gathered.append(message)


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
