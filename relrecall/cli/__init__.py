"""The command line: parse, call the public API, print."""

import contextlib
import io
import json
import logging
import math
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from relrecall.cli.parser import build_parser
from relrecall.errors import RelrecallError
from relrecall.runs.files import replacing


def main(argv: Sequence[str] | None = None) -> int:
    """Exit 0 on success, 1 if `check` fails, 2 for a user's mistake and 130 when interrupted."""
    options = vars(build_parser().parse_args(argv))
    if isinstance(sys.stdout, io.TextIOWrapper):  # a letter outside its encoding must not cost the results
        sys.stdout.reconfigure(errors="backslashreplace")
    log, handler = logging.getLogger("relrecall"), logging.StreamHandler(sys.stderr)
    log.setLevel(logging.INFO)
    log.addHandler(handler)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print(f"warning: {message}", file=sys.stderr)
            return _run(options)
    except RelrecallError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("Interrupted. Finished work is cached: run the same command to go on.", file=sys.stderr)
        return 130
    finally:
        log.removeHandler(handler)


def _run(options: dict[str, Any]) -> int:
    from relrecall.cli import commands

    if options["command"] == "cache":
        table = commands.cache(options)
        print(json.dumps({"cache": _plain(table)}) if options.get("json") else table.to_string(index=False))
        return 0
    if out := options.get("out"):
        _check_out(Path(out).expanduser(), options)
    with contextlib.ExitStack() as stack:
        stack.enter_context(contextlib.redirect_stdout(sys.stderr))  # stdout is for the results alone
        if "scheduler" in options:
            options["client"] = stack.enter_context(_connect(options["scheduler"]))
        results = getattr(commands, options["command"].replace("-", "_"))(options)
    first, *others = results.values()
    if options.get("json"):
        nested = {
            name.lower().replace(" ", "_"): each.summary()
            for name, each in zip(list(results)[1:], others, strict=True)
        }
        print(json.dumps(_plain(first.summary() | {"settings": first.settings} | nested), allow_nan=False))
    else:
        print(*map(commands.describe, results.values()), sep="\n")
    if out:
        from relrecall.views.report import write_report

        print(f"Wrote {write_report(Path(out), results)}", file=sys.stderr)
    return int(not getattr(first, "passed", True))


def _check_out(folder: Path, options: dict[str, Any]) -> None:
    """Fail now, not after the run, and never write over an input."""
    for flag in ("data", "input", "templates", "judgements", "swap_from", "load"):
        path = Path(options.get(flag, "")).expanduser().resolve()
        if path.parent == folder.resolve() and path.name.lower().endswith((".csv", "result.zip")):
            raise RelrecallError(f"--out could write over {options[flag]}. Choose another folder.")
    with replacing(folder / ".writable") as scratch:
        scratch.touch()
    (folder / ".writable").unlink(missing_ok=True)


def _connect(address: str) -> Any:
    try:
        from distributed import Client
    except ImportError as error:
        raise RelrecallError(
            '--scheduler needs Dask. In the project\'s folder, run: pip install ".[dask]"'
        ) from error
    try:
        return Client(address, timeout=15, set_as_default=False)
    except (OSError, ValueError) as error:
        raise RelrecallError(
            f"No Dask scheduler answers at {address}. Start one, or leave --scheduler out."
        ) from error


def _plain(value: Any) -> Any:
    """JSON's own types, with null for what is not a number."""
    if hasattr(value, "columns"):
        value = value.astype(object).where(value.notna(), None).to_dict("records")
    elif hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
