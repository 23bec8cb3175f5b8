"""The command line: parse, call the public API, print."""

from relrecall.cli.running import main

__all__ = ["main"]
