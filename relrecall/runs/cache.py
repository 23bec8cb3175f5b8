"""Checksummed files under content keys.

A file appears whole or not at all, and a damaged one reads as missing. Two processes may write the
same key at once, as they write the same content; so there are no locks to go stale.
"""

import errno
import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import platformdirs

from relrecall.errors import RelrecallError, require_choice

if TYPE_CHECKING:
    import pandas as pd

FORMAT = 1
KINDS = ("activations", "traces", "wikidata", "downloads")


def cache_folder(kind: str) -> Path:
    root = os.environ.get("RELRECALL_CACHE_DIR") or platformdirs.user_cache_dir("relrecall")
    return Path(root).expanduser().absolute() / f"v{FORMAT}" / kind


def content_key(*parts: object) -> str:
    return hashlib.sha256(json.dumps([FORMAT, *parts], default=int).encode()).hexdigest()[:32]


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path that becomes `path` once the block has ended well."""
    scratch = path.parent / f".{uuid.uuid4().hex}.partial"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield scratch
            scratch.replace(path)
        finally:
            scratch.unlink(missing_ok=True)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            fix = "Free some space (see `relrecall cache`) and run again: finished work is kept"
        else:
            fix = "Choose a place you can write to (RELRECALL_CACHE_DIR moves the cache)"
        raise RelrecallError(f"Cannot write {path}: {error.strerror}. {fix}.") from error


def write_json(path: Path, value: Any) -> None:
    with replacing(path) as scratch:
        scratch.write_text(json.dumps({"checksum": content_key(value), "value": value}))


def read_json(path: Path) -> Any:
    """The stored value, or None if it is missing or damaged."""
    try:
        stored = json.loads(path.read_bytes())
        return stored["value"] if stored["checksum"] == content_key(stored["value"]) else None
    except (OSError, ValueError, KeyError, TypeError):
        return None


def cache_info() -> "pd.DataFrame":
    """What the cache holds: one row per kind, with its files, bytes and folder."""
    import pandas as pd

    rows = []
    for kind in KINDS:
        sizes = [path.stat().st_size for path in cache_folder(kind).rglob("*") if path.is_file()]
        rows.append((kind, len(sizes), sum(sizes), str(cache_folder(kind))))
    return pd.DataFrame(rows, columns=["kind", "files", "bytes", "folder"])


def clear_cache(kind: str = "all") -> None:
    """Delete one kind of cached file, or all. Saved results and RELRECALL_DATA_DIR are not touched."""
    require_choice("kind", kind, ("all", *KINDS))
    for folder in map(cache_folder, KINDS if kind == "all" else [kind]):
        if folder.exists():
            shutil.rmtree(folder)
