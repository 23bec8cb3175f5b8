"""What a page can hold, as plain data. All text in them is shown as typed, never as markup."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, TypeAlias

import pandas as pd


@dataclass(frozen=True)
class Heading:
    """A title within a page.

    Attributes:
        text: Its words.
    """

    text: str


@dataclass(frozen=True)
class Lead:
    """A page's opening: which model was asked what, and what came out.

    Attributes:
        text: Its words.
    """

    text: str


@dataclass(frozen=True)
class Note:
    """A paragraph.

    Attributes:
        text: Its words.
        warning: Whether it stands out.
    """

    text: str
    warning: bool = False


@dataclass(frozen=True)
class Headline:
    """A row of tiles.

    Attributes:
        figures: Each tile's caption and value.
    """

    figures: Mapping[str, object]


@dataclass(frozen=True)
class Table:
    """The first rows of a table.

    Attributes:
        frame: The table.
        rows: How many rows to show.
        index: Whether the index is shown as a column.
        folded_under: If given, the table is hidden until this title is clicked.
        caption: How to read it.
    """

    frame: pd.DataFrame
    rows: int = 20
    _: KW_ONLY
    index: bool = False
    folded_under: str = ""
    caption: str = ""


@dataclass(frozen=True)
class Map:
    """One panel of `HeatMaps`.

    Attributes:
        values: A [row, column] tensor, array or table.
        title: The panel's title.
        rows: The rows' labels; by default their numbers.
        columns: The same for the columns.
        texts: [row][column]: a few letters to write in each cell.
        marked: The row and column of one cell to outline, each counted from 0.
    """

    values: Any
    title: str = ""
    rows: Sequence[str] | None = None
    columns: Sequence[str] | None = None
    texts: Sequence[Sequence[str]] | None = None
    marked: tuple[int, int] | None = None


@dataclass(frozen=True)
class HeatMaps:
    """Maps on one colour scale.

    Attributes:
        maps: The panels.
        title: The figure's title.
        x_title: What the columns are.
        y_title: What the rows are.
        unit: What the colour shows.
        signed: Whether the scale runs from red through zero to blue.
        per_row: The most panels side by side.
        digits: A format, such as ".2f", that writes each cell's value in it.
        limit: The size at which colour is full. By default the largest value's.
        ranks: Whether the values are ranks. Colour is then full at rank 1, and fades with each tenfold rank.
        caption: How to read it.
    """

    maps: Sequence[Map]
    _: KW_ONLY
    title: str
    x_title: str
    y_title: str
    unit: str
    signed: bool = True
    per_row: int = 3
    digits: str = ""
    limit: float | None = None
    ranks: bool = False
    caption: str = ""


@dataclass(frozen=True)
class Curves:
    """Lines through a table's rows, with error bars where it has a column `high`, and perhaps `low`.

    Attributes:
        frame: The table.
        x: The column along the horizontal axis.
        y: The column along the vertical axis.
        title: The figure's title.
        by: A column whose values each get a line, of its own colour.
        dash_by: A column whose values each get a line too, of its own dash.
        x_title: The horizontal axis's title; by default its column's name.
        y_title: The same for the vertical axis.
        x_ticks: Where the horizontal axis is marked.
        log_x: Whether that axis is logarithmic.
        log_y: The same for the vertical axis.
        caption: How to read it.
    """

    frame: pd.DataFrame
    _: KW_ONLY
    x: str
    y: str
    title: str
    by: str | None = None
    dash_by: str | None = None
    x_title: str = ""
    y_title: str = ""
    x_ticks: Sequence[float] | None = None
    log_x: bool = False
    log_y: bool = False
    caption: str = ""


@dataclass(frozen=True)
class Histograms:
    """Panels of histograms on shared bins, with each bin's groups side by side.

    Attributes:
        panels: By panel title, then by group name, the values to count. Either name may be empty.
        title: The figure's title.
        x_title: What the values are.
        y_title: What is counted.
        log: Whether counts get a logarithmic axis once a bar reaches 100.
        x_range: The lowest and highest value possible, which the bins then span.
        caption: How to read it.
    """

    panels: Mapping[str, Mapping[str, Any]]
    _: KW_ONLY
    title: str
    x_title: str
    y_title: str
    log: bool = False
    x_range: tuple[float, float] | None = None
    caption: str = ""


@dataclass(frozen=True)
class Bars:
    """Grouped bars.

    Attributes:
        names: The label of each place on the horizontal axis.
        groups: By group name, a height for each place.
        title: The figure's title.
        y_title: What the heights are.
        x_title: What the places are.
        errors: By group name, each error bar's half-length; or a tuple of the bars' low and high ends.
        caption: How to read it.
    """

    names: Sequence[object]
    groups: Mapping[str, Any]
    _: KW_ONLY
    title: str
    y_title: str
    x_title: str = ""
    errors: Mapping[str, Any] | None = None
    caption: str = ""


@dataclass(frozen=True)
class Cloud:
    """One panel of `Scatters`.

    Attributes:
        x: Each point's horizontal place.
        x_title: What that is.
        title: The panel's title.
        log_x: Whether the axis is logarithmic.
    """

    x: Any
    x_title: str
    title: str = ""
    log_x: bool = False


@dataclass(frozen=True)
class Scatters:
    """The same points' heights against several quantities.

    Attributes:
        clouds: The panels.
        y: Each point's height.
        names: Each point's name, shown on hovering.
        title: The figure's title.
        y_title: What the heights are.
        caption: How to read it.
    """

    clouds: Sequence[Cloud]
    _: KW_ONLY
    y: Any
    names: Sequence[str]
    title: str
    y_title: str
    caption: str = ""


@dataclass(frozen=True)
class Contrasts:
    """What lets a reader choose the class and the rival of a token view's first panel.

    Attributes:
        names: The classes.
        logits: Their logits, which weight the others where no rival is chosen.
        scores: [class, layer, token].
        chosen: The class to show first.
        rival: Its rival, if one is chosen.
        head_scores: [class, layer, head].
        heads: For each head, its layer, its number, and the cells that follow its score in a table.
        head_map: The page's map of the heads' scores.
        followers: How many blocks after the view stands each that follows the choice, by its role in following.js.
    """

    names: Sequence[str]
    logits: Sequence[float]
    scores: Any
    chosen: int
    rival: int | None
    head_scores: Any
    heads: pd.DataFrame
    head_map: HeatMaps
    followers: Mapping[str, int]


@dataclass(frozen=True)
class TokenView:
    """A prompt's tokens, coloured by several scores side by side, summed or by layer.

    Attributes:
        tokens: Each token's text.
        roles: Each token's role: "scaffold", "text", "subject", "object" or "generated".
        scores: By title, a [layer, token] tensor.
        next_text: The object, which follows the last token.
        title: What a picture of it is called.
        labels: A word to show after each token, or none. Without labels, the last is marked as the one read.
        limit: The score that gets full colour. By default each panel's largest.
        notes: By title, how to read one panel.
        contrasts: For a choice of classes.
        caption: How to read it.
    """

    tokens: Sequence[str]
    roles: Sequence[str]
    scores: Mapping[str, Any]
    next_text: str = ""
    _: KW_ONLY
    title: str = ""
    labels: Sequence[str] = ()
    limit: float | None = None
    notes: Mapping[str, str] = field(default_factory=dict)
    contrasts: Contrasts | None = None
    caption: str = ""


@dataclass(frozen=True)
class AttentionView:
    """One head's attention on some prompts, of which a reader chooses one. `export` draws the first.

    Attributes:
        patterns: Each prompt's [query, key] values, with its text as the title and its tokens as rows and columns.
        title: The figure's title.
        caption: How to read it.
    """

    patterns: Sequence[Map]
    _: KW_ONLY
    title: str
    caption: str = ""


Chart: TypeAlias = HeatMaps | Curves | Histograms | Bars | Scatters
Block: TypeAlias = Heading | Lead | Note | Headline | Table | TokenView | AttentionView | Chart
