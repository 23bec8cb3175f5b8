"""What a result leaves out on a hybrid model, in which only some layers have attention."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from relrecall.views.blocks import Map, Note


def existing_heads(table: pd.DataFrame, settings: Mapping[str, Any]) -> pd.DataFrame:
    """Return the rows of a table of heads whose `layer` has any."""
    layers = settings.get("attention_layers")
    return table if layers is None else table[table["layer"].isin(layers)].reset_index(drop=True)


def head_map(table: pd.DataFrame, values: str, title: str = "") -> Map:
    """Return a map of a table of heads, with its layers' true numbers."""
    grid = table.pivot_table(values, "head", "layer")
    return Map(grid, title, columns=list(map(str, grid.columns)))


def hybrid_notes(settings: Mapping[str, Any]) -> list[Note]:
    if "attention_layers" not in settings:
        return []
    layers = ", ".join(map(str, settings["attention_layers"]))
    return [
        Note(
            f"This model is a hybrid. Whatever concerns heads, or blocks attention, covers only its attention layers "
            f"({layers}). Information can also pass between tokens through its recurrent or convolutional layers, "
            "whose whole output stands for the attention's in a trace or a lens."
        )
    ]
