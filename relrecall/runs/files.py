"""Writing files whole or not at all, and never over one that was read as input."""

import errno
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from relrecall.errors import RelrecallError

_inputs: set[Path] = set()


def remember_input(path: Path) -> None:
    """Protect `path`, from which a user's data was read, for the rest of this process."""
    _inputs.add(path.resolve())


def require_no_overwrite(outputs: Iterable[Path], inputs: Iterable[str | Path] = ()) -> None:
    """Refuse outputs that are, under any name, one of `inputs` or a file that data was read from."""
    protected = [Path(os.path.expanduser(path)) for path in (*inputs, *_inputs.copy())]
    for output in filter(os.path.isfile, outputs):
        for source in filter(os.path.isfile, protected):
            if output.samefile(source):
                raise RelrecallError(
                    f"Writing {output} would write over the input {source}. Choose another name or folder."
                )


def require_writable(folder: Path) -> None:
    """Fail before a long run, not after it."""
    trial = folder / f".{uuid.uuid4().hex}.trial"
    with replacing(trial) as scratch:
        scratch.touch()
    trial.unlink()


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path that becomes `path` once the block has ended well. It may be made a folder."""
    scratch = path.parent / f".{uuid.uuid4().hex}.partial"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield scratch
            scratch.replace(path)
        finally:
            if scratch.is_dir():
                shutil.rmtree(scratch)
            scratch.unlink(missing_ok=True)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            fix = "Free some space (see `relrecall cache`) and run again: finished work is kept"
        else:
            fix = "Choose a place you can write to (RELRECALL_CACHE_DIR moves the cache)"
        raise RelrecallError(f"Cannot write {path}: {error.strerror}. {fix}.") from error


def require_empty(folder: Path) -> None:
    if folder.exists() and not (folder.is_dir() and next(folder.iterdir(), None) is None):
        raise RelrecallError(
            f"{folder} exists, and is not an empty folder. Choose a new one: nothing is written over."
        )


def write_whole(path: Path, content: bytes) -> None:
    with replacing(path) as scratch:
        scratch.write_bytes(content)
