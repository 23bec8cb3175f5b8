"""What every result can do: show itself, become tables, and be saved."""

import dataclasses
import functools
import os
from collections.abc import Iterable, Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any, Self

import pandas as pd
from plotly.graph_objects import Figure

from relrecall.datasets.examples import Example
from relrecall.datasets.facts import Fact, Facts, LeftOut
from relrecall.errors import RelrecallError, warnings_of, warnings_so_far
from relrecall.models.load import ModelLike
from relrecall.network.editing.edits import Edit, edits_from_settings
from relrecall.results.archive import archive_bytes, archive_path, register
from relrecall.results.exports import PAPER_SUFFIXES, Rows, as_latex, export
from relrecall.results.overwriting import require_same_kind
from relrecall.results.phrases import distinct_labels
from relrecall.results.reports import whole_page, write_report
from relrecall.runs.files import require_no_overwrite, write_whole
from relrecall.runs.progress import in_notebook
from relrecall.views.blocks import Block, Heading, Headline, Table
from relrecall.views.charts import is_figure
from relrecall.views.markup import fragment
from relrecall.views.notebooks import NotebookFigure, show_in_notebook

Page = Iterable[Block | Figure]

for record in (Example, Fact, Facts, LeftOut):
    register(record)


def by_label(results: Sequence[Any] | Mapping[Any, Any]) -> dict[str, Any]:
    """The results by the user's own names; for a list, by their models' labels."""
    if isinstance(results, Mapping):
        for label in (str, repr):  # 1 and "1" are two names
            if len(labelled := {label(name): each for name, each in results.items()}) == len(results):
                return labelled
        raise RelrecallError(f"Some of the names {list(results)} read alike. Give each result its own.")
    return dict(zip(distinct_labels([result.settings for result in results]), results, strict=True))


def shared_settings(results: Iterable["Result"]) -> dict[str, Any]:
    """The settings that all the results have alike."""
    first, *others = (result.settings for result in results)
    return {name: value for name, value in first.items() if all(other.get(name) == value for other in others)}


@functools.cache
def _versions() -> dict[str, str]:
    return {name: version(name) for name in ("relrecall", "transformer-lens", "transformers", "torch")}


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Result:
    """The base of all results, yours included.

    Declare a subclass with `@dataclass(frozen=True, kw_only=True)`, and it saves, loads, displays and
    reports. Its fields are its saved form. Override `page` to give it figures.

    Attributes:
        settings: The model, as `model.settings` gives it, and every argument that shaped the numbers.
        versions: The versions of the packages that computed them.
        warnings: What was warned of while it was made, or while the data, model and results that it uses were. They
            are saved, and stand on its page. A result also has those of the results in its fields.
    """

    settings: dict[str, Any] = dataclasses.field(default_factory=dict, repr=False)
    versions: dict[str, str] = dataclasses.field(default_factory=lambda: dict(_versions()), repr=False)
    warnings: tuple[str, ...] = dataclasses.field(default_factory=warnings_so_far, repr=False)

    def __post_init__(self) -> None:
        own = [self.warnings] if isinstance(self.warnings, str) else self.warnings
        held = warnings_of(*vars(self).values())
        object.__setattr__(self, "warnings", tuple(dict.fromkeys((*held, *own))))

    def __init_subclass__(cls) -> None:
        register(cls)

    def __repr__(self) -> str:
        figures = ", ".join(f"{name}={value!r:.60}" for name, value in self._scalars().items())
        return f"{type(self).__name__}({figures})"

    @property
    def edits(self) -> tuple[Edit, ...]:
        """The edits that were in force, for `model.with_edits(*result.edits)`. A `Hook` is not saved."""
        return edits_from_settings(self.settings)

    def summary(self) -> dict[str, Any]:
        """The headline attributes by name, as `--json` prints them. By default, the numbers and texts."""
        return self._scalars()

    def tables(self) -> dict[str, pd.DataFrame]:
        """Every table by name, as `--out` writes them. By default, the fields that are tables."""
        return {name: value for name, value in self._fields().items() if isinstance(value, pd.DataFrame)}

    def page(self) -> Page:
        """The page, as blocks from `relrecall.blocks` and plotly figures. By default, numbers and tables."""
        if scalars := self._scalars():
            yield Headline(scalars)
        for name, frame in self.tables().items():
            yield Heading(name.replace("_", " ").capitalize())
            yield Table(frame)

    def to_frame(self) -> pd.DataFrame:
        """A copy of the main table: the first of `tables()`."""
        if not (tables := self.tables()):
            raise RelrecallError(f"A {type(self).__name__} has no table. Use its attributes.")
        return next(iter(tables.values())).copy()

    def figure(self) -> Figure:
        """The main plotly figure: the first of `figures()`."""
        for block in filter(is_figure, self.page()):
            return NotebookFigure.of(block)
        raise RelrecallError(f"A {type(self).__name__} has no figure. Use to_frame().")

    def figures(self) -> list[Figure]:
        """Every plotly figure of the page, in order."""
        return [NotebookFigure.of(block) for block in self.page() if is_figure(block)]

    def to_latex(
        self, table: str | None = None, *, rows: Rows = None, columns: Sequence[str] | None = None
    ) -> str:
        """A table as a LaTeX `tabular`, for the booktabs package. A space at a cell's start or end is made visible.

        Args:
            table: One of the names in `tables()`. By default the first.
            rows: How many of its first rows; or a slice, or a list of places from 0. By default all.
            columns: Which of its columns, in order. By default all.
        """
        return as_latex(self, None, table=table, rows=rows, columns=columns)

    def export(
        self,
        path: str | os.PathLike[str],
        *,
        figure: int | str = 0,
        table: str | None = None,
        width: str | float | None = None,
        title: str | None = None,
        rows: Rows = None,
        columns: Sequence[str] | None = None,
        overwrite: bool = False,
    ) -> Path:
        """Write one figure or table for a paper, and return its path. No browser is needed.

        A LaTeX table needs only `booktabs`. A space at a cell's start or end is made visible, so that " Paris"
        differs from "Paris". A letter that the font lacks is shown as a code, with a warning; for the letter itself,
        use XeLaTeX or LuaLaTeX with `fontspec` and a font that has it.

        Args:
            path: Its ending chooses: .svg, .pdf or .png for a figure; .tex or .csv for a table.
            figure: Which of the page's figures and token views: its number from 0, or some words of its title.
            table: One of the names in `tables()`. By default the first.
            width: "column" (3.3 inches), "page" (6.9), or a number of inches. By default a column.
            title: A title in place of the figure's own, or "" for none. A LaTeX table gets it as its caption.
            rows: How many of the table's first rows; or a slice, or a list of places from 0. By default all.
            columns: Which of its columns, in order. By default all.
            overwrite: Whether a table may replace any file but an input. By default it replaces only a CSV file
                with its own header, or a LaTeX file that holds nothing but an exported table.
        """
        place = Path(path).expanduser()
        return export(self, place, figure, width, title, overwrite, table=table, rows=rows, columns=columns)

    def report(self, folder: str | os.PathLike[str], *, overwrite: bool = False) -> Path:
        """Write `report.html`, the tables as CSV and `result.zip`, and return the page's path.

        Args:
            folder: Where to write them. It is made if need be. An earlier report of the same kind is replaced.
            overwrite: Whether any file but an input may be replaced. By default only those may that an earlier
                report lists and that are unchanged, and no saved result of another kind.
        """
        return write_report(Path(folder), {"": self}, overwrite=overwrite)

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> Path:
        """Write one file that `relrecall.load` reads, and return its path.

        Args:
            path: The file, or a folder to write `result.zip` in. A name that ends as a picture's does, or in .csv
                or .tex, gets the main figure or table instead, as from `export`. The ending of another kind of
                table or page, such as .xlsx, .json or .html, is refused.
            overwrite: Whether any file but an input may be replaced. By default only a result of this kind may.
        """
        target = archive_path(path)
        if target.suffix.lower() in PAPER_SUFFIXES:
            return self.export(target, overwrite=overwrite)
        require_no_overwrite([target])
        if not overwrite:
            require_same_kind(target, type(self))
        write_whole(target, archive_bytes(self))
        return target

    def with_model(self, model: ModelLike) -> Self:
        """This result, set to run another form of its model. Only probes and episodes run one again.

        Args:
            model: The same base weights, with any edits or none.
        """
        return self

    def _fields(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    def _scalars(self) -> dict[str, Any]:
        public = {name: value for name, value in self._fields().items() if not name.startswith("_")}
        return {
            name: value
            for name, value in public.items()
            if value is not None and pd.api.types.is_scalar(value)
        }

    def _repr_html_(self) -> str:
        return fragment(whole_page(self))

    def _ipython_display_(self) -> None:
        if in_notebook():
            show_in_notebook(whole_page(self), repr(self))
        else:
            print(repr(self))
