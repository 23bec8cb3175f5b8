"""Results as a folder: one page, with each result's saved form and tables."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from relrecall.datasets.relation_names import name_of
from relrecall.errors import RelrecallError
from relrecall.results.archive import FILE_NAME, archive_bytes
from relrecall.results.edit_words import describe_edits
from relrecall.results.hybrids import hybrid_notes
from relrecall.results.overwriting import PAGE_NAME, EarlierReport, checksum, sealed
from relrecall.results.phrases import kind_in_words
from relrecall.runs.files import require_no_overwrite, write_whole
from relrecall.views.blocks import Lead, Note, Table
from relrecall.views.markup import Downloads, document
from relrecall.views.names import Section
from relrecall.views.spreadsheets import csv_bytes


def write_report(
    folder: Path,
    results: Mapping[str, Any],
    inputs: Iterable[str | Path] = (),
    *,
    title: str = "",
    opening: Iterable[Any] = (),
    overwrite: bool = False,
    command: str = "",
) -> Path:
    """Write the results' page, saved forms and tables, and return the page's path.

    Each key heads its result's section, and for all but the first, begins its files' names. The blocks of `opening`
    come first. By default the title names the results. Nothing is written unless all can be.
    """
    folder = folder.expanduser()
    archives: dict[str, Any] = {}
    contents: dict[str, bytes] = {}
    blocks, inputs = list(opening), list(inputs)
    for number, (heading, result) in enumerate(results.items()):
        prefix = f"{identifier(heading)}_" if number else ""
        archives[f"{prefix}{FILE_NAME}"] = result
        tables = {f"{prefix}{name}.csv": frame for name, frame in result.tables().items()}
        contents[f"{prefix}{FILE_NAME}"] = archive_bytes(result)
        contents |= {name: csv_bytes(frame) for name, frame in tables.items()}
        *page, settings = whole_page(result)
        blocks += [Section(heading)] if len(results) > 1 else []
        blocks += [*page, *([Downloads(tables)] if tables else []), settings]

    earlier = EarlierReport.of(folder)
    # A saved result is never removed. It stays listed, so that a later report of its kind may replace it.
    kept = {name: found for name, found in earlier.files.items() if name.endswith(FILE_NAME)}
    listed = kept | {name: checksum(content) for name, content in contents.items()}
    contents[PAGE_NAME] = sealed(document(_title(results, title), blocks, listed).encode(), command)
    require_no_overwrite([folder / name for name in contents], inputs)
    if not overwrite:
        earlier.require_room(contents, archives)
    for name, content in contents.items():
        write_whole(folder / name, content)
    for name in earlier.files.keys() - kept.keys() - contents.keys():
        _remove_unless_read(folder / name, inputs)
    return folder / PAGE_NAME


def identifier(title: str) -> str:
    return title.lower().replace(" ", "_")


def whole_page(result: Any) -> list[Any]:
    """With relations by name, the edits and warnings before any number but the lead's, and the settings last."""
    facts = [
        (name, setting_in_words(name, value))
        for name, value in (result.settings | result.versions).items()
        if value is not None
    ]
    provenance = pd.DataFrame(facts, columns=["setting", "value"])
    page = [
        replace(block, frame=with_relation_names(block.frame, result)) if isinstance(block, Table) else block
        for block in result.page()
    ]
    edits = result.settings.get("edits")
    n_leads = int(bool(page) and isinstance(page[0], Lead))
    return [
        *page[:n_leads],
        *([Note(f"The model is edited: {describe_edits(edits)}.")] if edits else []),
        *(Note(message, warning=True) for message in result.warnings),
        *page[n_leads:],
        *hybrid_notes(result.settings),
        Table(provenance, rows=len(facts), folded_under="Settings and versions"),
    ]


def setting_in_words(name: str, value: Any) -> str:
    """A setting may hold another model's settings."""
    if name == "edits" and not isinstance(value, str):
        return describe_edits(value) if value else "none"
    if isinstance(value, Mapping) and "model" in value:
        return ", ".join(f"{key}: {setting_in_words(key, own)}" for key, own in value.items())
    return str(value)


def with_relation_names(frame: pd.DataFrame, result: Any) -> pd.DataFrame:
    names = getattr(result, "relation_names", None)
    columns = ["relation", "prediction"] if names else ["relation"]  # elsewhere a prediction is a token
    return frame.assign(
        **{
            column: frame[column]
            .astype(object)
            .map(lambda relation: name_of(relation, names), na_action="ignore")
            for column in columns
            if list(frame.columns).count(column) == 1 and not pd.api.types.is_numeric_dtype(frame[column])
        }
    )


def _title(results: Mapping[str, Any], given: str) -> str:
    main = next(iter(results.values()))
    in_words = kind_in_words(type(main).__name__)
    if type(main).__name__ == "Paired":
        in_words = f"{kind_in_words(main.settings['kind'])}, compared"
    names = [given] if given else [heading or in_words for heading in results]
    model = str(main.settings.get("model", "")).rpartition("/")[2]
    return ", ".join(names[:2]) + (" and more" if len(names) > 2 else "") + (f": {model}" if model else "")


def _remove_unless_read(path: Path, inputs: Iterable[str | Path]) -> None:
    try:
        require_no_overwrite([path], inputs)
    except RelrecallError:
        return
    path.unlink()
