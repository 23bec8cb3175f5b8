"""Results as a folder: one page, with each result's saved form and tables."""

import re
import textwrap
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from relrecall.datasets.relation_names import name_of
from relrecall.errors import RelrecallError
from relrecall.results.archive import FILE_NAME, archive_bytes
from relrecall.results.hybrids import hybrid_notes
from relrecall.results.overwriting import PAGE_NAME, EarlierReport, checksum, sealed
from relrecall.runs.files import require_no_overwrite, write_whole
from relrecall.views.blocks import Lead, Note, Table
from relrecall.views.markup import Downloads, document
from relrecall.views.names import Section
from relrecall.views.spreadsheets import csv_bytes

SHOWN_SETTING_CHARACTERS = 400
TITLES = {  # where a class's name in words would not do
    "Ablation": "Head ablation",
    "Comparison": "Causal traces compared",
    "Consistency": "Consistency study",
    "Correlates": "Correlates of precision",
    "Explanation": "A probe's answer, explained",
    "FewShot": "Few-shot probe",
    "Grid": "Few-shot grid",
    "HeadComparison": "Probe against model",
    "KnownFacts": "Causal traces of many facts",
    "LRE": "Linear relational embedding",
    "LREScores": "Linear relations",
    "Trace": "Causal trace",
}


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
    """With relations by name, the warnings before any number but the lead's, and the settings last."""
    facts = [
        (name, textwrap.shorten(str(value), SHOWN_SETTING_CHARACTERS) if name == "edits" else str(value))
        for name, value in (result.settings | result.versions).items()
        if value is not None
    ]
    provenance = pd.DataFrame(facts, columns=["setting", "value"])
    page = [
        replace(block, frame=with_relation_names(block.frame, result)) if isinstance(block, Table) else block
        for block in result.page()
    ]
    n_leads = int(bool(page) and isinstance(page[0], Lead))
    return [
        *page[:n_leads],
        *(Note(message, warning=True) for message in result.warnings),
        *page[n_leads:],
        *hybrid_notes(result.settings),
        Table(provenance, rows=len(facts), folded_under="Settings and versions"),
    ]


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
    kind = type(main).__name__
    in_words = TITLES.get(kind) or re.sub(r"(?<=[a-z])(?=[A-Z])", " ", kind).capitalize()
    names = [given] if given else [heading or in_words for heading in results]
    model = str(main.settings.get("model", "")).rpartition("/")[2]
    return ", ".join(names[:2]) + (" and more" if len(names) > 2 else "") + (f": {model}" if model else "")


def _remove_unless_read(path: Path, inputs: Iterable[str | Path]) -> None:
    try:
        require_no_overwrite([path], inputs)
    except RelrecallError:
        return
    path.unlink()
