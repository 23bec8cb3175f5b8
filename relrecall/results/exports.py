"""One figure or table of a result, as a file for a paper."""

from collections.abc import Sequence
from dataclasses import replace
from numbers import Integral
from pathlib import Path
from typing import Any, TypeAlias

import pandas as pd

from relrecall.errors import RelrecallError, require_choice, require_count, require_text, warn
from relrecall.results.overwriting import require_same_table
from relrecall.results.reports import with_relation_names
from relrecall.runs.files import require_no_overwrite, write_whole
from relrecall.views.latex import latex_table
from relrecall.views.markup import has_picture
from relrecall.views.names import is_drawn, slug, title_of
from relrecall.views.spreadsheets import csv_bytes, with_named_index

Rows: TypeAlias = int | slice | Sequence[int] | None
PICTURES, TABLES = (".svg", ".pdf", ".png"), (".tex", ".csv")
_OTHER_PICTURES = (".jpg", ".jpeg", ".eps", ".tif", ".tiff", ".gif", ".webp")
_OTHER_TABLES = (".tsv", ".xlsx", ".xls", ".ods", ".parquet", ".json", ".jsonl")
_OTHER_DOCUMENTS = (*_OTHER_TABLES, ".html", ".htm", ".md", ".txt")
PAPER_SUFFIXES = (*PICTURES, *TABLES, *_OTHER_PICTURES, *_OTHER_DOCUMENTS)  # never a saved result's


def export(
    result: Any,
    path: Path,
    figure: int | str,
    width: str | float | None,
    title: str | None,
    overwrite: bool,
    **part: Any,
) -> Path:
    """`part` has the `table`, `rows` and `columns`."""
    suffix = path.suffix.lower()
    if suffix not in (*PICTURES, *TABLES):
        raise RelrecallError(
            f"{path.name} has no ending that can be written. Use {', '.join(PICTURES)} for a figure, "
            f"{' or '.join(TABLES)} for a table, report() for the page, or save() with .zip for the result itself."
        )
    asks_for_a_table = any(value is not None for value in part.values())
    if (suffix in PICTURES and asks_for_a_table) or (suffix in TABLES and (figure or width)):
        raise RelrecallError(
            f"{path.name} cannot hold that. A table needs {' or '.join(TABLES)}, and a figure a picture's ending."
        )
    if title is not None:
        require_text(title=title)
        if suffix == ".csv":
            raise RelrecallError("A CSV file has no title. Leave it out, or write .tex.")
    require_no_overwrite([path])
    if suffix == ".tex":
        content = as_latex(result, title, **part).encode()
    elif suffix == ".csv":
        content = csv_bytes(_part_of(result, **part))
    else:
        content = _picture(_figure(result, figure), title, suffix[1:], width)
    if not overwrite:
        require_same_table(path, content)
    write_whole(path, content)
    return path


def as_latex(result: Any, title: str | None, **part: Any) -> str:
    return latex_table(with_relation_names(_part_of(result, **part), result), title)


def _part_of(result: Any, table: str | None, rows: Rows, columns: Sequence[str] | None) -> pd.DataFrame:
    if table is not None:
        require_choice("table", table, result.tables())
    frame = with_named_index(result.to_frame() if table is None else result.tables()[table])
    if columns is not None:
        names = list(map(str, frame.columns))
        wanted = [columns] if isinstance(columns, str) else list(map(str, columns))
        for name in wanted or [""]:
            require_choice("columns", name, names)
        frame = frame.iloc[:, [names.index(name) for name in wanted]]
    if isinstance(rows, Integral):
        require_count(rows=rows)
        rows = slice(rows)
    try:
        return frame if rows is None else frame.iloc[rows if isinstance(rows, slice) else _places(rows)]
    except (IndexError, TypeError):
        raise RelrecallError(
            f"rows={rows!r:.60} does not fit this table. Give a count, a slice, or places from 0 to {len(frame) - 1}."
        ) from None


def _places(rows: Any) -> list[int]:
    if not all(isinstance(row, Integral) for row in rows):  # pandas would round them
        raise TypeError
    return list(rows)


def _figure(result: Any, figure: int | str) -> Any:
    """A name is a whole title, or else any words of just one."""
    blocks = list(filter(is_drawn, result.page()))
    titles = list(map(title_of, blocks))
    if isinstance(figure, str):
        places = [place for place, title in enumerate(titles) if slug(figure) == slug(title)]
        places = places or [place for place, title in enumerate(titles) if slug(figure) in slug(title)]
    else:
        require_count(0, figure=figure)
        places = [figure] if figure < len(blocks) else []
    if len(places) != 1:
        listed = "; ".join(f"{place}: {titles[place]}" for place in places or range(len(titles)))
        raise RelrecallError(
            f"Several figures match {figure!r}. Give the number of one: {listed}."
            if places
            else f"There is no figure {figure!r}. A {type(result).__name__} has {listed or 'none: export a table'}."
        )
    return blocks[places[0]]


def _picture(block: Any, title: str | None, format_name: str, width: str | float | None) -> bytes:
    from relrecall.views.pictures.files import picture  # slow to import

    if not has_picture(block):
        raise RelrecallError(
            "This figure is plotly's own. Use its write_image, or build the page from relrecall.blocks."
        )
    content, missing = picture(block if title is None else replace(block, title=title), format_name, width)
    if missing and format_name != "svg":
        warn(
            f"No installed font has {missing[:10]!r}, which will show as boxes. Export SVG, which leaves text to the "
            "viewer, or install Noto Sans CJK."
        )
    return content
