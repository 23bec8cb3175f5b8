"""What `lens_map` returns, and its page."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from relrecall.excerpts import excerpt
from relrecall.flow.phrases import over_facts
from relrecall.plurals import counted
from relrecall.results.intervals import OF_A_LOG_RANK, fact_clusters, mean_intervals, with_interval
from relrecall.results.peaks import Peak, in_cells, name_tokens
from relrecall.results.phrases import describe_framing, describe_model
from relrecall.results.result import Page, Result
from relrecall.views.blocks import Curves, Heading, HeatMaps, Lead, Map, Note, Table

SHOWN_PROMPTS = 3
NAMED_TARGETS = 4
BEFORE, SUBJECT, AFTER, OPENING, PROMPT, LAST_TOKEN = ROLES = (
    "before the subject's end",
    "last subject token",
    "after the subject",
    "shared opening",
    "prompt",
    "last token",
)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class LensMap(Result):
    """What the residual of each token would predict, at each layer.

    Attributes:
        facts: One row per prompt.
        cells: By `fact`, `target`, `position` and `layer`: the `probability` and the `rank`, from 1, of the
            `target_token`, which is that target's first. `token` is the prompt's own there, `top_token` the
            likeliest, and `role` its place beside the subject. `sought` says what the target is to every prompt: the
            "object", the "rival", or "target 1" and so on.
    """

    facts: pd.DataFrame
    cells: pd.DataFrame

    @property
    def peaks(self) -> pd.DataFrame:
        """For each fact and target, the row of `cells` in which it ranks best; of several, the earliest layer's.

        No state counts that has not read the whole subject; or without one, that is the same in all the prompts.
        """
        return self._informed.sort_values(["rank", "layer"]).drop_duplicates(["fact", "target"]).sort_index()

    @property
    def roles(self) -> pd.DataFrame:
        """By `sought`, `role` and `layer`: the geometric mean `rank` over prompts, with its 95% interval."""
        by = ["sought", "role", "layer"]
        logs = (
            self.cells.assign(rank=np.log(self.cells["rank"]))
            .groupby(["fact", *by], sort=False)["rank"]
            .mean()
        )
        logs = logs.reset_index().sort_values("role", key=lambda roles: roles.map(ROLES.index), kind="stable")
        (subjects,) = fact_clusters(self.facts)
        means = mean_intervals(
            logs, by, "rank", [[subjects[fact] for fact in logs["fact"]]], bounds=OF_A_LOG_RANK
        )
        return means.assign(**{name: np.exp(means[name]) for name in ("rank", "low", "high")})

    def summary(self) -> dict[str, Any]:
        return {"peaks": self.peaks}

    def tables(self) -> dict[str, pd.DataFrame]:
        return {"cells": self.cells, "peaks": self.peaks, "roles": self.roles, "facts": self.facts}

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
                maps.append(Map(grid["rank"], title, name_tokens(list(grid["token"][0]), str)))
            yield HeatMaps(
                maps,
                title=f"Logit lens of {excerpt(prompt)!r}, {framing}",
                x_title="layer",
                y_title="token",
                unit="rank of the target",
                ranks=True,
                caption="A cell is darkest at rank 1, where the target is that state's top token. "
                "A state predicts the next token, so a target may also show because it would follow there.",
            )
        if len(self.facts) > SHOWN_PROMPTS:
            yield Note(f"Only the first {SHOWN_PROMPTS} prompts have a map. The table `cells` has them all.")
        for sought, means in self.roles.groupby("sought", sort=False) if len(self.facts) > 1 else ():
            yield Curves(
                means,
                x="layer",
                y="rank",
                by="role",
                log_y=True,
                title=f"Rank of {self._name(str(sought))} by the token's role, {framing}",
                caption=f"Lower is better.{over_facts(len(self.facts), 'geometric means')}",
            )
        yield Heading("Where each target ranks best")
        yield Table(
            self.peaks,
            caption="States before the subject's end are passed over. With no subject, so are those of an opening "
            "that all prompts share. Of cells with the same rank, the earliest layer's is listed.",
        )

    def __repr__(self) -> str:
        return f"LensMap({counted(len(self.facts), 'prompt')}. {self._finding})"

    @property
    def _informed(self) -> pd.DataFrame:
        return self.cells[~self.cells["role"].isin([BEFORE, OPENING])]

    def _name(self, sought: str) -> str:
        names = self.cells.loc[self.cells["sought"] == sought, "target"].unique()
        return (
            repr(names[0]) if len(names) == 1 else sought if sought.startswith("target") else f"the {sought}"
        )

    @property
    def _finding(self) -> str:
        if len(self.facts) > 1:
            means = self.roles[~self.roles["role"].isin([BEFORE, OPENING])]
            best = means.loc[means.groupby("sought", sort=False)["rank"].idxmin()][:NAMED_TARGETS]
            return " ".join(
                f"On average, {self._name(row.sought)} ranks best in layer {row.layer} ({row.role}): "
                f"{with_interval(row.rank, (row.low, row.high), ',.0f')}."
                for row in best.itertuples()
            )
        sentences = [f"In {excerpt(self.facts['prompt'][0])!r}:"]
        by_target = list(self.cells.groupby(["target", "target_token"], sort=False))
        for (_, token), rows in by_target[:NAMED_TARGETS]:
            grid = rows.pivot(index="position", columns="layer")
            peak = Peak.of((1 / grid["rank"].astype(float)).mask(grid["role"].isin([BEFORE, OPENING])))
            where = in_cells(peak, name_tokens(list(grid["token"][0])), f"rank {round(1 / peak.value):,}")
            sentences.append(f"{token!r} ranks best {where}.")
        return " ".join(sentences)
