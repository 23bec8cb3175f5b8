"""Models in local folders. Results are sent on, so they name such a model without its path."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from relrecall.errors import RelrecallError

_HUB_NAME = re.compile(r"(\w[\w.\-]*/)?\w[\w.\-]*")
_seen: dict[tuple[str, str], str] = {}  # this process's folders, by the name and the hash that results record


def is_local(location: str) -> bool:
    """A model in memory may name a folder that is gone."""
    return os.path.isdir(location) or not _HUB_NAME.fullmatch(location)


def public_name(location: str) -> str:
    """A hub name as it is, or a folder's own name. A snapshot in the hub's cache is named for its model."""
    if not is_local(location):
        return location
    folder = Path(os.path.abspath(location))
    if folder.parent.name == "snapshots" and (home := folder.parent.parent.name).startswith("models--"):
        return home.rpartition("--")[2]
    return folder.name


def remember(location: str, weights: str) -> None:
    _seen[public_name(location), weights] = location


def location_of(settings: Mapping[str, Any]) -> str:
    """Where to load the model that a result names. The hub is never asked for a local one."""
    name = settings["model"]
    if not (settings.get("is_local") or os.path.isabs(name)):
        return str(name)
    folder = _seen.get((name, settings.get("weights", "")), name)
    if not os.path.isdir(folder):
        raise RelrecallError(
            f"This was made with the model in a local folder, {name}, which is not here. Give that model or its "
            "path, as in rr.load(path, model=...) (--model)."
        )
    return str(folder)
