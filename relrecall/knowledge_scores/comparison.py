"""Several models, or one model's checkpoints, on the same facts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from relrecall.datasets.facts import Facts
from relrecall.errors import RelrecallError
from relrecall.knowledge_scores.result import (
    ACCURACY_CAPTION,
    ALL_RELATIONS,
    METRICS,
    SHOWN_RELATIONS,
    Criterion,
    Knowledge,
    Templates,
    is_known,
    knowledge_measures,
    over_relations,
    selection,
    share_bars,
    shown_metrics,
)
from relrecall.plurals import counted
from relrecall.results.pairing import differences, lined_up
from relrecall.results.phrases import describe_framing, describe_model, listed
from relrecall.results.result import Page, Result, by_label, shared_settings, two_or_more
from relrecall.views.blocks import Curves, Heading, Lead, Table


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class KnowledgeComparison(Result):
    """What `compare_knowledge` returns.

    Attributes:
        results: Each model's `Knowledge`, by its label.
    """

    results: dict[str, Knowledge]

    @property
    def intervals(self) -> pd.DataFrame:
        """Each `model`'s `Knowledge.intervals`."""
        tables = {label: result.intervals for label, result in self.results.items()}
        return pd.concat(tables, names=["model"]).reset_index(level=0).reset_index(drop=True)

    @property
    def differences(self) -> pd.DataFrame:
        """Each model against the first, as in `Paired`. These are means over facts, not over relations."""
        return differences(
            lined_up({label: knowledge_measures(each) for label, each in self.results.items()}, "order")
        )

    def known(self, *, by: Criterion = "top", templates: Templates = "first", flagged: bool = True) -> Facts:
        """The facts that all the models know.

        Args:
            by: As in `Knowledge.known`.
            templates: As in `Knowledge.known`.
            flagged: As in `Knowledge.known`.
        """
        results = list(self.results.values())
        by_all = np.all([is_known(result, by, templates, flagged) for result in results], axis=0)
        return selection(
            results[0].facts, by_all, f"known by {by}, on {templates}, in {', '.join(self.results)}"
        )

    def summary(self) -> dict[str, Any]:
        return {"models": self._overall, "known_to_all": len(self.known()), "differences": self.differences}

    def tables(self) -> dict[str, pd.DataFrame]:
        first = next(iter(self.results.values()))
        says = {
            f"says {label}": is_known(result, "top", "first", True) for label, result in self.results.items()
        }
        return {
            "intervals": self.intervals,
            "facts": first.facts.to_frame().assign(**says),
            "differences": self.differences,
        }

    def page(self) -> Page:
        first, intervals = next(iter(self.results.values())), self.intervals
        says = [f"{len(result.known()):,}" for result in self.results.values()]
        yield Lead(
            f"{listed(list(self.results))} were asked the same {counted(len(first.facts), 'fact')}. On the first "
            f"template, they say the object unaided for {listed(says)}; all of them do for {len(self.known()):,}."
        )
        yield Curves(
            self._shown,
            x="model",
            y="value",
            by="metric",
            title=f"What each model knows{over_relations(first)}",
            y_title="share",
            caption="The models stand in the order given. Top accuracy is the share that a model says unaided. "
            + ACCURACY_CAPTION,
        )
        accuracies = intervals[intervals["metric"] == METRICS[0]]
        by_model = {label: accuracies[accuracies["model"] == label] for label in self.results}
        yield share_bars(
            by_model, list(first.relations["relation"]), "Accuracy on each relation", ACCURACY_CAPTION
        )
        yield Table(
            self.differences,
            rows=SHOWN_RELATIONS,
            caption=f"Each model against {next(iter(self.results))}{', as means over facts' * (len(first.facts) > 1)}. "
            "The intervals are paired, at 95%.",
        )
        yield Heading("How each was asked")
        rows = [
            (label, describe_model(result.settings), describe_framing(result.settings))
            for label, result in self.results.items()
        ]
        yield Table(pd.DataFrame(rows, columns=["label", "model", "prompts"]), rows=len(rows))

    def __repr__(self) -> str:
        table = self._shown.pivot_table("value", "model", "metric", sort=False).to_string(
            max_rows=12, float_format="%.3f"
        )
        return (
            f"KnowledgeComparison({counted(len(self.known()), 'fact is', 'facts are')} known to all)\n{table}"
        )

    @property
    def _shown(self) -> pd.DataFrame:
        overall = self._overall.dropna(subset="value")
        return overall[overall["metric"].isin(shown_metrics(next(iter(self.results.values()))))]

    @property
    def _overall(self) -> pd.DataFrame:
        intervals = self.intervals
        return intervals[intervals["relation"] == ALL_RELATIONS].drop(columns="relation")


def compare_knowledge(results: Sequence[Knowledge] | Mapping[str, Knowledge]) -> KnowledgeComparison:
    """Line up what several models, checkpoints or edited forms know of the same facts.

    Args:
        results: What `knowledge` returned for each, in the order to show; or a dict of them, by your own labels.
    """
    given = two_or_more(
        results, Knowledge, "compare_knowledge takes a list or a dict of two or more results of knowledge()."
    )
    first = given[0]
    if any(
        (each.facts.items, each.facts.templates, each.facts.objects)
        != (first.facts.items, first.facts.templates, first.facts.objects)
        for each in given
    ):
        raise RelrecallError(
            "These results are of different facts or templates. Give every model the same Facts."
        )
    return KnowledgeComparison(settings=shared_settings(given), results=by_label(results))
