"""A relation's map, read at every layer and token of a text."""

from dataclasses import dataclass
from typing import Any

import pandas as pd

from relrecall.results.peaks import name_tokens
from relrecall.results.phrases import describe_model
from relrecall.results.result import Page, Result
from relrecall.views.blocks import HeatMaps, Lead, Map, Table


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class AttributeLens(Result):
    """What a relation's map makes of each state of a text.

    Attributes:
        text: The text.
        cells: By `position`, with its `token`, and `layer`: the top `prediction` and its `probability`; and with a
            target, that one's `target_probability`.
    """

    text: str
    cells: pd.DataFrame

    def summary(self) -> dict[str, Any]:
        return {"text": self.text, "cells": self.cells}

    def page(self) -> Page:
        yield Lead(
            f"The map for {self.settings['template']!r} on {describe_model(self.settings)} was applied to every "
            f"state of {self.text!r}. {self._finding}"
        )
        grid = self.cells.pivot(index="position", columns="layer")
        tokens = name_tokens(list(grid["token"][0]), str)
        yield HeatMaps(
            [
                Map(
                    grid["probability"],
                    rows=tokens,
                    texts=grid["prediction"].map(str.strip).to_numpy().tolist(),
                )
            ],
            title="Attribute lens: the object that each state would give",
            x_title="layer",
            y_title="token",
            unit="probability",
            signed=False,
            limit=1,
            caption=(
                "Each cell holds the map's top token, darker as it is surer. The map gives an answer for any state, so "
                f"only a subject's tokens near layer {self.settings['layer']}, where it was fitted, mean much."
            ),
        )
        if "target_probability" in self.cells:
            yield HeatMaps(
                [Map(grid["target_probability"], rows=tokens)],
                title=f"Attribute lens: the probability of {self.settings['target']!r}",
                x_title="layer",
                y_title="token",
                unit="probability",
                signed=False,
                caption="Dark cells hold this object in a form that the map can read.",
            )
        yield Table(
            self.cells[self.cells["layer"] == self.settings["layer"]],
            caption="The readings at the map's own layer.",
        )

    def __repr__(self) -> str:
        return f"AttributeLens({self.text[:60]!r}. {self._finding})"

    @property
    def _finding(self) -> str:
        (best,) = (
            self.cells[self.cells["layer"] == self.settings["layer"]].nlargest(1, "probability").itertuples()
        )
        answer = f"{best.prediction!r} (p = {best.probability:.2f})"
        return f"At layer {best.layer} it is surest at {best.token!r}, which gives {answer}."
