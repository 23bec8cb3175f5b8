"""What `lens_map` returns, and its page."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from relrecall.plurals import counted
from relrecall.results.peaks import Peak, in_cells, name_tokens
from relrecall.results.phrases import describe_framing, describe_model
from relrecall.results.result import Page, Result
from relrecall.views.blocks import Heading, HeatMaps, Lead, Map, Note, Table

SHOWN_PROMPTS = 3
NAMED_TARGETS = 4
PALEST_RANK = 10_000


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class LensMap(Result):
    """What the residual of each token would predict, at each layer.

    Attributes:
        facts: One row per prompt.
        cells: By `fact`, `target`, `position` and `layer`: the `probability` and the `rank`, from 1, of the
            `target_token`, which is that target's first. `token` is the prompt's own there, and `top_token` the
            likeliest.
    """

    facts: pd.DataFrame
    cells: pd.DataFrame

    @property
    def peaks(self) -> pd.DataFrame:
        """For each fact and target, the row of `cells` in which it ranks best; of several, the earliest layer's."""
        return self.cells.sort_values(["rank", "layer"]).drop_duplicates(["fact", "target"]).sort_index()

    def summary(self) -> dict[str, Any]:
        return {"peaks": self.peaks}

    def tables(self) -> dict[str, pd.DataFrame]:
        return {"cells": self.cells, "peaks": self.peaks, "facts": self.facts}

    def page(self) -> Page:
        framing = describe_framing(self.settings)
        yield Lead(
            f"{describe_model(self.settings)} was given {counted(len(self.facts), 'prompt')} ({framing}), and each "
            f"token's residual was read at each layer. {self._finding}"
        )
        for fact, prompt in enumerate(self.facts["prompt"][:SHOWN_PROMPTS]):
            cells = self.cells[self.cells["fact"] == fact]
            maps = []
            for (target, token), rows in cells.groupby(["target", "target_token"], sort=False):
                grid = rows.pivot(index="position", columns="layer")
                title = (
                    target if token.strip() == target.strip() else f"{target}, by its first token {token!r}"
                )
                maps.append(
                    Map(np.log10(PALEST_RANK / grid["rank"]).clip(lower=0), title, list(grid["token"][0]))
                )
            yield HeatMaps(
                maps,
                title=f"Logit lens of {prompt[-60:]!r}, {framing}",
                x_title="layer",
                y_title="token",
                unit=f"log10({PALEST_RANK:,} / rank)",
                signed=False,
                limit=math.log10(PALEST_RANK),
                caption="A cell is darkest where the target is that state's top token, and half as dark at rank 100. "
                "A state predicts the next token, so a target may also show because it would follow there.",
            )
        if len(self.facts) > SHOWN_PROMPTS:
            yield Note(f"Only the first {SHOWN_PROMPTS} prompts are drawn. The table `cells` has them all.")
        yield Heading("Where each target ranks best")
        yield Table(self.peaks, caption="Of cells with the same rank, only the earliest layer's is listed.")

    def __repr__(self) -> str:
        return f"LensMap({counted(len(self.facts), 'prompt')}. {self._finding})"

    @property
    def _finding(self) -> str:
        sentences = [f"In {self.facts['prompt'][0][-70:]!r}:"]
        by_target = list(self.cells.query("fact == 0").groupby(["target", "target_token"], sort=False))
        for (_, token), rows in by_target[:NAMED_TARGETS]:
            grid = rows.pivot(index="position", columns="layer")
            peak = Peak.of(1 / grid["rank"].astype(float))
            where = in_cells(peak, name_tokens(list(grid["token"][0])), f"rank {round(1 / peak.value):,}")
            sentences.append(f"{token!r} ranks best {where}.")
        return " ".join(sentences)
