"""Blocks as self-contained HTML. The templates escape all text."""

import base64
import gzip
import re
import uuid
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from importlib.metadata import distribution
from pathlib import Path
from typing import Any, NamedTuple, get_args

import jinja2
import pandas as pd
import plotly.graph_objects as go
from plotly.offline import get_plotlyjs

from relrecall.errors import RelrecallError
from relrecall.views.blocks import AttentionView, Block, Heading, Note, Table, TokenView
from relrecall.views.charts import draw, is_figure
from relrecall.views.layout import caption_of
from relrecall.views.names import Section, contents, file_names, is_drawn
from relrecall.views.spreadsheets import cell_text, csv_bytes
from relrecall.views.style import NARROW, WIDE, config_for
from relrecall.views.terms import new_terms
from relrecall.views.tokens import attention_view_data, token_view_data

CIRCUITSVIS_BUNDLE = "circuitsvis/dist/cdn/iife.js"  # no public name: a test guards it
MOST_CELLS_IN_A_NOTEBOOK = 20_000  # to download from an output; a report holds any number


@dataclass(frozen=True)
class Downloads:
    """Whole tables, by their files' names in a report. A download's name also says which page it is from."""

    tables: Mapping[str, pd.DataFrame]


@dataclass(frozen=True)
class Caption:
    """Of a chart that a notebook draws by itself."""

    chart: Any


class _Item(NamedTuple):
    macro: str
    block: Any
    caption: str
    terms: dict[str, str]
    pictures: dict[str, str]  # data addresses, by the attribute of the link that holds each
    prefix: str
    name: str  # of its file, after the prefix


def fragment(blocks: Sequence[Any], explained: set[str] | None = None) -> str:
    """Terms in `explained` are not explained again."""
    return _render("fragment.html", blocks, set() if explained is None else explained, is_report=False)


def document(title: str, blocks: Sequence[Any], files: Mapping[str, str]) -> str:
    """`files` are the checksums of those that were written with it."""
    more: dict[str, Any] = {"files": files, "contents": contents(blocks)}
    more["contents_place"] = next(
        (place for place, block in enumerate(blocks) if isinstance(block, Section)), 1
    )
    if any(isinstance(block, TokenView | AttentionView) for block in blocks):
        from relrecall.views.pictures.files import LOOK  # slow to import

        more["look"] = LOOK
    return _render("report.html", blocks, set(), is_report=True, title=title, **more)


def preview(title: str, frame: pd.DataFrame) -> str:
    return fragment([Note(title), Table(frame, rows=5)])


def has_picture(block: Any) -> bool:
    return is_drawn(block) and not isinstance(block, go.Figure)


def _render(
    template: str,
    blocks: Sequence[Any],
    explained: set[str],
    *,
    is_report: bool,
    title: str = "",
    **more: Any,
) -> str:
    bundles = {}
    if any(isinstance(block, TokenView | AttentionView) for block in blocks):
        bundles["CircuitsVis"] = _circuitsvis_bundle()
    if any(map(is_figure, blocks)):
        bundles["Plotly"] = get_plotlyjs()
    return _TEMPLATES.get_template(template).render(
        bundles={name: code.replace("</script", "<\\/script") for name, code in bundles.items()},
        items=list(_items(title, blocks, explained, is_report)),
        title=title,
        most_cells=None if is_report else MOST_CELLS_IN_A_NOTEBOOK,
        **more,
    )


def _items(title: str, blocks: Sequence[Any], explained: set[str], with_pictures: bool) -> Iterable[_Item]:
    for given, (prefix, name) in zip(blocks, file_names(title, blocks), strict=True):
        block = given.chart if isinstance(given, Caption) else given
        if not is_figure(block) and type(block) not in (*get_args(Block), Section, Downloads):
            raise RelrecallError(
                f"A page cannot hold a {type(block).__name__}. Use the classes of relrecall.blocks, or a plotly figure."
            )
        is_chart = is_figure(block) and has_picture(block)
        yield _Item(
            macro="Figure" if is_figure(given) else type(given).__name__,
            block=block,
            caption=caption_of(block) if is_chart else "",
            terms={} if isinstance(block, Section | Heading | go.Figure) else new_terms(block, explained),
            pictures=_pictures(block) if with_pictures and has_picture(block) else {},
            prefix=prefix,
            name=name,
        )


def _pictures(block: Any) -> dict[str, str]:
    """A token view has a second, for a reader who shows its scaffolding."""
    from relrecall.views.pictures.files import picture  # slow to import

    forms = {"href": block}
    if isinstance(block, TokenView) and "scaffold" in block.roles and not block.labels:
        forms["data-unfolded"] = replace(
            block, roles=[role.replace("scaffold", "text") for role in block.roles]
        )
    return {
        name: f"data:image/svg+xml;base64,{base64.b64encode(picture(form, 'svg')[0]).decode()}"
        for name, form in forms.items()
    }


def _layouts(block: Any) -> list[tuple[int, str]]:
    """The figure as JSON, for each least width."""
    widths = {0: WIDE} if isinstance(block, go.Figure) else {WIDE: WIDE, 0: NARROW}
    return [(least, draw(block, width).to_json().replace("<", "\\u003c")) for least, width in widths.items()]


def _circuitsvis_bundle() -> str:
    # Found by path: importing circuitsvis is slow, and its own renderer uses the network.
    path = Path(str(distribution("circuitsvis").locate_file(CIRCUITSVIS_BUNDLE)))
    return f"{path.read_text(encoding='utf-8')}\nwindow.CircuitsVis = CircuitsVis;"


def _packed(frame: pd.DataFrame) -> str:
    return base64.b64encode(gzip.compress(csv_bytes(frame), 5, mtime=0)).decode()


_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__, "assets"), autoescape=True, trim_blocks=True, lstrip_blocks=True
)
_TEMPLATES.filters.update(cell=cell_text, packed=_packed, layouts=_layouts)
_TEMPLATES.tests["numeric"] = pd.api.types.is_numeric_dtype
_TEMPLATES.tests["token"] = lambda value: re.fullmatch(r" \S{1,20}", str(value))  # no line ends at its space
_TEMPLATES.globals.update(
    token_view_data=token_view_data,
    attention_view_data=attention_view_data,
    new_id=lambda: f"rr-{uuid.uuid4().hex}",
    config=config_for,
)
