"""Results as a folder: one page, with each result's saved form and tables."""

import html
import json
import re
import textwrap
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd
import xxhash

from relrecall.datasets.relation_names import name_of
from relrecall.errors import RelrecallError
from relrecall.results.archive import FILE_NAME, write_archive
from relrecall.results.hybrids import hybrid_notes
from relrecall.runs.files import replacing, require_no_overwrite
from relrecall.views.blocks import Lead, Note, Table
from relrecall.views.markup import Downloads, document
from relrecall.views.names import Section
from relrecall.views.spreadsheets import write_csv

PAGE_NAME = "report.html"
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
) -> Path:
    """Write the results' page, saved forms and tables, and return the page's path.

    Each key heads its result's section, and for all but the first, begins its files' names. The blocks of `opening`
    come first. By default the title names the results.
    """
    folder = folder.expanduser()
    archives: dict[Path, Any] = {}
    tables: dict[Path, pd.DataFrame] = {}
    blocks = list(opening)
    for number, (heading, result) in enumerate(results.items()):
        prefix = f"{identifier(heading)}_" if number else ""
        archives[folder / f"{prefix}{FILE_NAME}"] = result
        own_tables = {f"{prefix}{name}.csv": frame for name, frame in result.tables().items()}
        tables |= {folder / name: frame for name, frame in own_tables.items()}
        *page, settings = whole_page(result)
        blocks += [Section(heading)] if len(results) > 1 else []
        blocks += [*page, *([Downloads(own_tables)] if own_tables else []), settings]
        inputs = [*inputs, *inputs_of(result.settings)]
    require_no_overwrite([*archives, *tables, folder / PAGE_NAME], inputs)
    earlier = _files_of_report(folder)

    for path, result in archives.items():
        write_archive(path, result)
    for path, frame in tables.items():
        write_csv(path, frame)
    files = {path.name: _checksum(path) for path in (*archives, *tables)}
    with replacing(folder / PAGE_NAME) as scratch:
        scratch.write_text(document(_title(results, title), blocks, files), encoding="utf-8")
    for path in folder.iterdir():
        if (
            path.name not in files
            and path.is_file()
            and path.name in earlier
            and earlier[path.name] == _checksum(path)
        ):
            _remove_unless_read(path, inputs)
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


def inputs_of(settings: Mapping[str, Any]) -> list[str]:
    """The files that the settings name, which another process may have been the one to read."""
    paths = [settings[name] for name in ("data", "judgements") if isinstance(settings.get(name), str)]
    paths += [name for listed in paths if ", " in listed for name in listed.split(", ")]  # several sources
    for nested in settings.values():
        if isinstance(nested, Mapping):
            paths += inputs_of(nested)
    return paths


def _title(results: Mapping[str, Any], given: str) -> str:
    main = next(iter(results.values()))
    kind = type(main).__name__
    in_words = TITLES.get(kind) or re.sub(r"(?<=[a-z])(?=[A-Z])", " ", kind).capitalize()
    names = [given] if given else [heading or in_words for heading in results]
    model = str(main.settings.get("model", "")).rpartition("/")[2]
    return ", ".join(names[:2]) + (" and more" if len(names) > 2 else "") + (f": {model}" if model else "")


def _files_of_report(folder: Path) -> dict[str, str]:
    """The checksums that an earlier page lists in its head."""
    try:
        head = (folder / PAGE_NAME).read_text("utf-8").partition("</head>")[0]
        listed = re.search('<meta name="relrecall-files" content="([^"]*)"', head)
        return dict(json.loads(html.unescape(listed[1]))) if listed else {}
    except (OSError, ValueError, TypeError):
        return {}


def _checksum(path: Path) -> str:
    return xxhash.xxh3_64_hexdigest(path.read_bytes())


def _remove_unless_read(path: Path, inputs: Iterable[str | Path]) -> None:
    try:
        require_no_overwrite([path], inputs)
    except RelrecallError:
        return
    path.unlink()
