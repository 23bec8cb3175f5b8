"""Public data sets: from RELRECALL_DATA_DIR, or else their pinned upstream commit."""

import os
from importlib.resources import files
from pathlib import Path

import pooch
import requests

from relrecall.errors import RelrecallError
from relrecall.runs.cache import cache_folder

UPSTREAM = {
    "conflict": "https://raw.githubusercontent.com/francescortu/comp-mech/b66a3564381f944fd0718184189673a92589ce58/data/",
    "fewrel": "https://raw.githubusercontent.com/thunlp/FewRel/278a2315d2138810a379cd8d5718914dc56e2582/data/",
    "pararel": "https://raw.githubusercontent.com/yanaiela/pararel/cb5554678457beb5ac163d888f1ce8cf174b3f0b/data/",
    "relations": "https://raw.githubusercontent.com/evandez/relations/1b9ec3cf2b8368e42bde7e80fcef384312a6ec07/data/",
}


def checksums() -> dict[str, str]:
    lines = (files(__package__) / "checksums.txt").read_text().splitlines()
    return {name: checksum for checksum, name in map(str.split, lines)}


def fetch(name: str) -> Path:
    """The verified file `name`, such as "fewrel/val_wiki.json"."""
    data_set, _, inner = name.partition("/")
    url, checksum = UPSTREAM[data_set] + inner, checksums()[name]
    folder = os.environ.get("RELRECALL_DATA_DIR")
    local = Path(folder or "$RELRECALL_DATA_DIR").expanduser() / name
    if folder and local.exists():
        if pooch.file_hash(str(local)) != checksum:
            raise RelrecallError(
                f"{local} differs from the published file. Replace it with {url}, or load your own "
                "version by its path."
            )
        return local
    target = cache_folder("downloads") / name
    try:
        downloader = pooch.HTTPDownloader(timeout=60)
        return Path(pooch.retrieve(url, checksum, target.name, target.parent, downloader=downloader))
    except (requests.RequestException, OSError, ValueError) as error:
        cause = "its checksum is wrong" if "hash of downloaded file" in str(error) else type(error).__name__
        raise RelrecallError(
            f"Cannot download {url} ({cause}). Fetch it another way and put it at {local}"
            + ("." if folder else ", with RELRECALL_DATA_DIR set to a folder of your choice.")
        ) from error
