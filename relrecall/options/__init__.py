"""Every option of the public functions and of the commands, each declared once with its default and its help.

A group of options is a small frozen dataclass, whose docstring is the heading of its flags. A function takes an
option as `samples: int = NoiseOptions.samples`, and `documented` adds the help to its docstring. A command lists
the groups that it takes. Nothing here may import torch, so that `--help` is quick.
"""

import dataclasses
import enum
import inspect
import textwrap
from collections.abc import Callable
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])


class NotGiven(enum.Enum):
    """The default of `bos` and `chat`. None cannot be, as it means "follow the tokenizer"."""

    NOT_GIVEN = enum.auto()

    def __repr__(self) -> str:
        return "<the model's>"


NOT_GIVEN = NotGiven.NOT_GIVEN
REQUIRED: Any = dataclasses.MISSING


def option(default: Any, help: str, *, flag: str | None = "", heading: str = "", **parsing: Any) -> Any:
    """A field with its help.

    Args:
        default: Its value unless one is given.
        help: What it does, for `help()` and for `--help`.
        flag: Its flag's name, if that is not its own. With None, it has no flag.
        heading: What its flag stands under, if not its group's docstring.
        parsing: For argparse's `add_argument`, where the field's type does not say enough.
    """
    return dataclasses.field(
        default=default, metadata={"help": help, "flag": flag, "heading": heading, "parsing": parsing}
    )


def documented(*groups: type) -> Callable[[Function], Function]:
    """Add to a function's `Args` the help of each option in `groups` that it takes."""

    def document(function: Function) -> Function:
        helps = {
            field.name: field.metadata["help"] for group in groups for field in dataclasses.fields(group)
        }
        lines = [inspect.getdoc(function) or ""]
        for name in inspect.signature(function).parameters:
            if name in helps:
                lines += textwrap.wrap(
                    f"{name}: {helps[name]}", 110, initial_indent=" " * 4, subsequent_indent=" " * 8
                )
        function.__doc__ = "\n".join(lines)
        return function

    return document


def number_or(word: str, number: Callable[[str], float] = int) -> Callable[[str], float | str]:
    """The type of a flag that takes a number or one word."""

    def parse(text: str) -> float | str:
        return text if text == word else number(text)

    parse.__name__ = f"number or {word!r}"  # as argparse's message calls it
    return parse
