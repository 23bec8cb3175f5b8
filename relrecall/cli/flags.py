"""From declared options to argparse's flags."""

import argparse
import dataclasses
import re
from collections.abc import Collection
from typing import Any

from relrecall.options import NOT_GIVEN, REQUIRED

FIRST_HEADING = "What to run on"


def flag_of(field: dataclasses.Field[Any]) -> str | None:
    """An option's flag, without its dashes; None if it has none. What is on by default gets one that turns it off."""
    if field.metadata.get("flag") != "":
        return field.metadata.get("flag")
    return ("no-" if _only_turns_off(field) else "") + field.name.replace("_", "-")


class FlagParser(argparse.ArgumentParser):
    """It shows flags under headings, and returns only those that were given."""

    def __init__(self, program: str, description: str | None) -> None:
        super().__init__(
            program, "%(prog)s [flags]", description, allow_abbrev=False, argument_default=argparse.SUPPRESS
        )
        self._sections = {FIRST_HEADING: self.add_argument_group(FIRST_HEADING)}
        self._flags: set[str] = set()

    def add_options(self, group: type, heading: str, several: Collection[str]) -> None:
        """Add a dataclass's options. Those of several groups that have one flag all get its value."""
        for field in dataclasses.fields(group):
            if (flag := flag_of(field)) is None or flag in self._flags:
                continue
            self._flags.add(flag)
            title = field.metadata["heading"] or heading
            if title not in self._sections:
                self._sections[title] = self.add_argument_group(title)
            parsing: dict[str, Any] = _parsing(field, flag) | ({"nargs": "+"} if flag in several else {})
            if parsing.pop("positional", False):
                del parsing["required"]
                self.usage = f"%(prog)s {parsing['metavar']} ... [flags]"
                self._sections[title].add_argument(flag, help=_help(field), **parsing)
            else:
                self._sections[title].add_argument(f"--{flag}", dest=flag, help=_help(field), **parsing)


def _only_turns_off(field: dataclasses.Field[Any]) -> bool:
    """An option with an action of its own has a flag for each way."""
    return field.default is True and "action" not in field.metadata["parsing"]


def _parsing(field: dataclasses.Field[Any], flag: str) -> dict[str, Any]:
    own: dict[str, Any] = field.metadata["parsing"]
    if "action" in own:
        return own
    if isinstance(field.default, bool):
        return {"action": "store_const", "const": not field.default}
    words = re.findall(r"\w+", str(field.type))
    kind = int if "int" in words else float if "float" in words else str
    return {
        "type": kind,
        "nargs": "+" if "Sequence" in words else None,
        "metavar": "N" if kind is int else flag.upper().replace("-", "_"),
        "required": field.default is REQUIRED,
    } | own


def _help(field: dataclasses.Field[Any]) -> str:
    text, default = field.metadata["help"], field.default
    if _only_turns_off(field):
        return f"Turn this off: {text}"
    if default is REQUIRED:
        return f"Required. {text}"
    if default is None or isinstance(default, bool) or default in (NOT_GIVEN, ()):
        return text
    return f"{text} (default: {' '.join(map(str, default)) if isinstance(default, tuple) else default})"
