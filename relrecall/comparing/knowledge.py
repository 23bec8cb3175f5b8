"""What several models, or one model's checkpoints, know of the same facts."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from relrecall.comparing.measures import measures_of
from relrecall.comparing.paired import Paired, paired_fields
from relrecall.datasets.facts import Facts
from relrecall.knowledge_scores.result import (
    ACCURACY_CAPTION,
    ALL_RELATIONS,
    METRICS,
    Criterion,
    Knowledge,
    Templates,
    is_known,
    over_relations,
    selection,
    share_bars,
    shown_metrics,
)
from relrecall.plurals import counted
from relrecall.results.pairing import By, pair, shared_rows
from relrecall.results.result import Page
from relrecall.views.blocks import Curves, Heading, Note


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class KnowledgeComparison(Paired):
    """What `compare` returns for results of `knowledge`: a `Paired` that holds them, and is derived from them.

    Attributes:
        results: Each model's `Knowledge`, by its label.
        by: Whether their rows are paired by "fact" or by "order".
    """

    results: dict[str, Knowledge]
    by: By
    differences: pd.DataFrame = field(init=False)
    facts: pd.DataFrame = field(init=False)
    curves: pd.DataFrame | None = field(init=False)
    count: int = field(init=False)
    unpaired: dict[str, int] = field(init=False)
    own_settings: dict[str, dict[str, Any]] = field(init=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        pairing = pair({label: measures_of(result) for label, result in self.results.items()}, self.by)
        vars(self).update(paired_fields(self.results, pairing))

    @property
    def intervals(self) -> pd.DataFrame:
        """Each `model`'s `Knowledge.intervals`, over all its own facts and candidates."""
        tables = {label: result.intervals for label, result in self.results.items()}
        return pd.concat(tables, names=["model"]).reset_index(level=0).reset_index(drop=True)

    def known(self, *, by: Criterion = "top", templates: Templates = "first", flagged: bool = False) -> Facts:
        """The facts that all the models know, as the first result has them.

        Args:
            by: As in `Knowledge.known`.
            templates: As in `Knowledge.known`.
            flagged: As in `Knowledge.known`.
        """
        first = next(iter(self.results))
        facts = self.results[first].whole_facts
        rows = shared_rows({label: measures_of(result) for label, result in self.results.items()}, self.by)
        each = [
            is_known(result, by, templates, flagged)[rows[label]] for label, result in self.results.items()
        ]
        is_chosen = np.isin(range(len(facts)), rows[first][np.all(each, axis=0)])
        return selection(facts, is_chosen, f"known by {by}, on {templates}, in {', '.join(self.results)}")

    def summary(self) -> dict[str, Any]:
        return super().summary() | {"models": self._overall, "known_to_all": len(self.known())}

    def tables(self) -> dict[str, pd.DataFrame]:
        return super().tables() | {"intervals": self.intervals}

    def page(self) -> Page:
        yield from super().page()
        yield Heading("What the models know")
        yield Note(
            f"All of them know {counted(len(self.known()), 'fact')}: on the first template they say its object "
            "unaided, and nothing gives that answer away."
        )
        first, *others = self.results.values()
        if any(_asked(each) != _asked(first) for each in others):  # their own means cannot stand side by side
            return
        overall, intervals = self._overall.dropna(subset="value"), self.intervals
        yield Curves(
            overall[overall["metric"].isin(shown_metrics(first))].replace({"metric": {"_": " "}}, regex=True),
            x="model",
            y="value",
            by="metric",
            title=f"What each model knows{over_relations(first)}",
            y_title="share",
            caption=f"The models stand in the order given. {ACCURACY_CAPTION}",
        )
        accuracies = intervals[intervals["metric"] == METRICS[0]]
        by_model = {label: accuracies[accuracies["model"] == label] for label in self.results}
        yield share_bars(
            by_model, list(first.relations["relation"]), "Accuracy on each relation", ACCURACY_CAPTION
        )

    @property
    def _overall(self) -> pd.DataFrame:
        intervals = self.intervals
        return intervals[intervals["relation"] == ALL_RELATIONS].drop(columns="relation")


def _asked(result: Knowledge) -> tuple[object, ...]:
    return result.facts.items, result.facts.templates, result.facts.objects
