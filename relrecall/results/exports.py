"""One figure or table of a result, as a file for a paper."""

from pathlib import Path
from typing import Any

from relrecall.errors import RelrecallError, require_choice, require_count, warn
from relrecall.results.reports import inputs_of
from relrecall.runs.files import replacing, require_no_overwrite
from relrecall.views.charts import is_figure
from relrecall.views.markup import has_picture
from relrecall.views.spreadsheets import csv_bytes

PICTURES, TABLES = (".svg", ".pdf", ".png"), (".tex", ".csv")
_OTHER_PICTURES = (".jpg", ".jpeg", ".eps", ".tif", ".tiff", ".gif", ".webp")
_OTHER_DOCUMENTS = (".tsv", ".xlsx", ".xls", ".ods", ".parquet", ".jsonl", ".html", ".htm", ".md", ".txt")
PAPER_SUFFIXES = (*PICTURES, *TABLES, *_OTHER_PICTURES, *_OTHER_DOCUMENTS)  # never a saved result's


def export(result: Any, path: Path, figure: int, table: str | None, width: str | float | None) -> Path:
    suffix = path.suffix.lower()
    if suffix not in (*PICTURES, *TABLES):
        raise RelrecallError(
            f"{path.name} has no ending that can be written. Use {', '.join(PICTURES)} for a figure, "
            f"{' or '.join(TABLES)} for a table, report() for the page, or save() with .zip for the result itself."
        )
    if (suffix in PICTURES and table is not None) or (suffix in TABLES and (figure or width)):
        raise RelrecallError(
            f"{path.name} cannot hold that. A table needs {' or '.join(TABLES)}, and a figure a picture's ending."
        )
    require_no_overwrite([path], inputs_of(result.settings))
    if suffix == ".tex":
        content = result.to_latex(table).encode()
    elif suffix == ".csv":
        if table is not None:
            require_choice("table", table, result.tables())
        content = csv_bytes(result.to_frame() if table is None else result.tables()[table])
    else:
        content = _picture(result, figure, suffix[1:], width)
    with replacing(path) as scratch:
        scratch.write_bytes(content)
    return path


def _picture(result: Any, figure: int, format_name: str, width: str | float | None) -> bytes:
    from relrecall.views.pictures.files import pictures  # slow to import

    blocks = [block for block in result.page() if is_figure(block) or has_picture(block)]
    require_count(0, figure=figure)
    if figure >= len(blocks):
        titles = "; ".join(
            f"{number}: {getattr(block, 'title', 'the token view')}" for number, block in enumerate(blocks)
        )
        raise RelrecallError(
            f"There is no figure {figure}. A {type(result).__name__} has {titles or 'none: export a table'}."
        )
    if not has_picture(blocks[figure]):
        raise RelrecallError(
            "This figure is plotly's own. Use its write_image, or build the page from relrecall.blocks."
        )
    (content,), missing = pictures(blocks[figure], [format_name], width)
    if missing and format_name != "svg":
        warn(
            f"No installed font has {missing[:10]!r}, which will show as boxes. Export SVG, which leaves text to the "
            "viewer, or install Noto Sans CJK."
        )
    return content
