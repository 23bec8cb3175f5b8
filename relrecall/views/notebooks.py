"""A page as a notebook's output.

Figures go to plotly's own renderer, so that no output carries its 5 MB bundle. Each has a still picture beside
it, for nbconvert and other viewers that lack that renderer.
"""

from collections.abc import Sequence
from typing import Any

import plotly.graph_objects as go

from relrecall.runs.progress import in_notebook
from relrecall.views.charts import draw, is_figure
from relrecall.views.markup import Caption, fragment, has_picture
from relrecall.views.names import slug, title_of
from relrecall.views.style import config_for


class NotebookFigure(go.Figure):
    """A plotly figure that survives a notebook's export."""

    _block: Any = None
    _as_drawn: str = ""

    @classmethod
    def of(cls, block: Any) -> "NotebookFigure":
        figure = cls(draw(block))
        figure._block, figure._as_drawn = block, figure.to_json()
        return figure

    def _repr_mimebundle_(self, *args: Any, **options: Any) -> dict[str, Any]:
        bundle = dict(super()._repr_mimebundle_(config=config_for(slug(title_of(self._block or self)))))
        if "text/html" in bundle:
            return bundle
        if has_picture(self._block) and self.to_json() == self._as_drawn:
            from relrecall.views.pictures.files import picture  # slow to import

            svg, _ = picture(self._block, "svg", "page")
            return bundle | {"image/svg+xml": svg[svg.index(b"<svg") :].decode()}
        return bundle | {"text/html": fragment([self])}  # only plotly can draw what a user has changed

    def _ipython_display_(self) -> None:
        from IPython.display import display

        if in_notebook():
            display(self._repr_mimebundle_(), raw=True)
        else:
            super()._ipython_display_()


def show_in_notebook(blocks: Sequence[Any], plain_text: str) -> None:
    from IPython.display import display

    explained: set[str] = set()
    run: list[Any] = []
    for block in [*blocks, None]:
        if block is not None and not is_figure(block):
            run.append(block)
            continue
        if run:
            display({"text/html": fragment(run, explained), "text/plain": plain_text}, raw=True)
            plain_text = ""
        if block is not None:
            display(NotebookFigure.of(block))
        run = [Caption(block)]
