"""Which files an output may replace: those that relrecall wrote for a result of the same kind, if unchanged since."""

import html
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import xxhash

from relrecall.errors import RelrecallError
from relrecall.results.archive import FILE_NAME, stored_kind, stored_name

PAGE_NAME = "report.html"
_LISTED = re.compile(b'<meta name="relrecall-files" content="([^"]*)"')
_SEAL = re.compile(rb"<!-- relrecall (?P<command>\S*) (?P<checksum>\w+) -->")
_LATEX_TABLE = re.compile(
    rb"(% Where the font.*\n.*\n)?(\\begin\{table\}\n\\centering\n)?\\begin\{tabular\}\{[lr]*\}\n\\toprule\n(.*\\\\\n)"
    rb"\\midrule\n(.*\\\\\n)*\\bottomrule\n\\end\{tabular\}\n(\\caption.*\n\\end\{table\}\n)?"
)


class EarlierReport(NamedTuple):
    """What a folder's page says of itself.

    Attributes:
        folder: Where it is.
        files: The checksum of each file that it lists and that is unchanged, its own included, by name.
        command: The command that wrote it, if one did.
    """

    folder: Path
    files: dict[str, str]
    command: str = ""

    @classmethod
    def of(cls, folder: Path) -> "EarlierReport":
        try:
            page = (folder / PAGE_NAME).read_bytes()
            listed = _LISTED.search(page.partition(b"</head>")[0])
            checksums = dict(json.loads(html.unescape(listed[1].decode()))) if listed else {}
        except (OSError, ValueError, TypeError):
            checksums = {}
        if not checksums:
            return cls(folder, {})
        present = (path for path in folder.iterdir() if path.name in checksums and path.is_file())
        files = {path.name: checksum(path.read_bytes()) for path in present}
        files = {name: found for name, found in files.items() if found == checksums[name]}
        seal = _SEAL.search(page, max(0, page.rfind(b"</html>")))
        if not seal or seal["checksum"].decode() == checksum(page[: seal.start()] + page[seal.end() :]):
            files[PAGE_NAME] = checksum(page)
        return cls(folder, files, seal["command"].decode() if seal else "")

    def require_room(self, contents: Mapping[str, bytes], results: Mapping[str, Any]) -> None:
        """Refuse a report with these files and saved results, each by name, if it would cost the user anything."""
        for name, result in results.items():
            require_same_kind(self.folder / name, type(result))
        for name, content in contents.items():
            if name not in self.files and would_be_lost(self.folder / name, content):
                refuse(self.folder / name, "is not an earlier report's, or has been changed since")

    def require_room_for(self, command: str) -> None:
        """The same before a command runs, when its tables' names are not yet known."""
        if self.command not in ("", command) and FILE_NAME in self.files:
            refuse(self.folder / FILE_NAME, f"holds the result of `relrecall {self.command}`")
        for path in sorted(self.folder.glob("*")):
            if path.name.lower().endswith((".csv", FILE_NAME, PAGE_NAME)) and path.name not in self.files:
                refuse(path, "is not an earlier report's, or has been changed since")


def sealed(page: bytes, command: str) -> bytes:
    """A page cannot list its own checksum, so that follows it."""
    return page + f"<!-- relrecall {command} {checksum(page)} -->".encode()


def require_same_kind(path: Path, kind: type) -> None:
    """Refuse to save a result over anything but one of its own kind."""
    if would_be_lost(path, b"") and (found := stored_kind(path)) != stored_name(kind):
        refuse(path, f"holds a result of another kind, {found}" if found else "is not a saved result")


def require_same_table(path: Path, content: bytes) -> None:
    """Refuse to export over anything but an exported table: a bare LaTeX one, or a CSV file with the same header."""
    if not would_be_lost(path, content):
        return
    if path.suffix.lower() == ".tex" and not _LATEX_TABLE.fullmatch(path.read_bytes()):
        refuse(path, "holds more than an exported table")
    if path.suffix.lower() == ".csv" and path.read_bytes().splitlines()[0] != content.splitlines()[0]:
        refuse(path, "is not an earlier export of this table")


def would_be_lost(path: Path, content: bytes) -> bool:
    return path.is_file() and path.stat().st_size > 0 and (not content or path.read_bytes() != content)


def refuse(path: Path, why: str) -> NoReturn:
    raise RelrecallError(
        f"This could write over {path}, which {why}. Choose another place, or pass overwrite=True (--overwrite)."
    )


def checksum(content: bytes) -> str:
    return xxhash.xxh3_64_hexdigest(content)
