"""Bytes to text, within a stated size."""

import re
from pathlib import Path

import chardet

from relrecall.errors import RelrecallError, warn

MAX_FILE_BYTES = 512 * 2**20
# Unicode, and the code pages that Excel and editors save in. Among all others, a short file's is too often mistaken.
DETECTED_ENCODINGS = (
    *("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"),
    *("cp1250", "cp1251", "cp1252", "cp1253", "cp1254", "cp1255", "cp1256", "cp1257", "cp874"),
    *("cp932", "cp949", "gb18030", "big5hkscs", "euc_jis_2004", "koi8-r", "mac-roman"),
)
PRIORS = {"Windows-1252": 2}  # by far the commonest, and one accent fits its neighbours about as well
OTHER_ENCODING = "save it as UTF-8, or name its encoding with encoding= (--encoding)"


def require_size(name: object, size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise RelrecallError(
            f"{name} holds over {MAX_FILE_BYTES // 2**20} MiB. Split it, or keep fewer rows."
        )


def read_text(path: Path, encoding: str | None) -> str:
    """The file's text, with "\\n" for every line end. Without an `encoding`, it is detected."""
    data = path.read_bytes()
    used = encoding or _detect(data)
    try:
        text = re.sub(r"\r+\n?", "\n", data.decode(used))
    except LookupError:
        raise RelrecallError(f"encoding={used!r} is not known. Give a name such as 'cp1251'.") from None
    except UnicodeDecodeError as error:
        line = data[: error.start].count(b"\n") + 1
        raise RelrecallError(
            f"{path}, line {line}: this is not {used} text. To read it, {OTHER_ENCODING}."
        ) from error
    if "\0" in text:
        raise RelrecallError(f"{path} is not a text file. Save it as CSV, JSON, Parquet or xlsx.")
    if not (encoding or used.lower().startswith("utf")):
        _warn_of_code_page(path, text, used)
    return text.lstrip("\ufeff").rstrip("\x1a")


def _detect(data: bytes) -> str:
    whole = data + b"\n\n"  # or an accent in the last byte would pass for UTF-8 cut short
    found = chardet.detect_all(
        whole, ignore_threshold=True, include_encodings=DETECTED_ENCODINGS, max_bytes=len(whole)
    )
    best = max(found, key=lambda each: each["confidence"] * PRIORS.get(each["encoding"] or "", 1))
    return best["encoding"] or "utf-8"


def _warn_of_code_page(path: Path, text: str, name: str) -> None:
    """A file does not state its code page, and a few accents may fit several."""
    if word := re.search(r"\b\w*[^\x00-\x7f]\w*|[^\x00-\x7f]\w*", text):
        line = text.count("\n", 0, word.start()) + 1
        warn(
            f"{path.name} is not Unicode, and was read as {name}.",
            aside=f"If {word[0][:40]!r} on line {line} is wrong, {OTHER_ENCODING}.",
        )
