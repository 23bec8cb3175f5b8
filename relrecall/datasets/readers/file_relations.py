"""The relation that a file's place gives to facts that name none."""

import os
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path

SPLITS = frozenset(("train", "dev", "val", "valid", "validation", "test"))


def relations_of_files(files: Collection[Path]) -> dict[Path, str]:
    """Each file's name, or its folders where files share a name. A split, such as "dev", tells none apart."""
    folders = {file: _without_splits(Path(os.path.abspath(file)).parent) for file in files}
    folders_by_name, names_by_folder = defaultdict(set), defaultdict(set)
    for file, folder in folders.items():
        folders_by_name[file.stem].add(folder)
        names_by_folder[folder].add(file.stem)
    if len(files) > 1 and len(names_by_folder) == 1 and folders_by_name.keys() <= SPLITS:
        return {file: folder.name for file, folder in folders.items()}
    shared_names = {name for name, found in folders_by_name.items() if len(found) > 1}
    relations = {file: file.stem for file in files}
    if not shared_names:
        return relations
    root = os.path.commonpath(list(folders.values()))
    for file, folder in folders.items():
        is_split, parts = file.stem in SPLITS, folder.relative_to(root).parts
        if parts and (is_split or file.stem in shared_names):
            needs_name = not is_split and len(names_by_folder[folder] - SPLITS) > 1
            relations[file] = "/".join([*parts, file.stem] if needs_name else parts)
    return relations


def _without_splits(folder: Path) -> Path:
    return Path(*(part for part in folder.parts if part not in SPLITS))
