"""What `few_shot` returns, and its page."""

from dataclasses import dataclass
from typing import Any

import pandas as pd

from relrecall.probing.evaluation.episodic import Episodic
from relrecall.results.intervals import titled_with_interval, with_interval
from relrecall.results.result import Page
from relrecall.views.blocks import Curves, Histograms

SHUFFLED, TFIDF = "shuffled_accuracy", "tfidf_accuracy"
CONTROL_TITLES = {SHUFFLED: "shuffled labels", TFIDF: "TF-IDF probe"}
MEASURES = (*CONTROL_TITLES, "auroc")


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class FewShot(Episodic):
    """Few-shot `accuracy` and its spread. The fields below are None where they were not measured.

    Attributes:
        layers: One row per `layer`: the `accuracy` of a probe on it alone, its `standard_error`, and its 95%
            interval from `low` to `high`.
        shuffled_accuracy: The accuracy after the support set's labels are permuted.
        tfidf_accuracy: The accuracy of ridge on the sentences' words, without any model.
        auroc: How well the top probability tells an episode's queries from those of other relations.
        controls: One row per `control`, with the columns of `layers`.
    """

    layers: pd.DataFrame | None
    shuffled_accuracy: float | None
    tfidf_accuracy: float | None
    auroc: float | None
    controls: pd.DataFrame | None

    def summary(self) -> dict[str, Any]:
        optional = {name: getattr(self, name) for name in (*MEASURES, "layers", "controls")}
        return super().summary() | {name: value for name, value in optional.items() if value is not None}

    def page(self) -> Page:
        controls = {
            title: self.episodes[name] for name, title in CONTROL_TITLES.items() if name in self.episodes
        }
        figures = {
            row.control: with_interval(row.accuracy, (row.low, row.high), ".1%")
            for row in (() if self.controls is None else self.controls.itertuples())
        }
        if self.auroc is not None:
            figures["AUROC, held-out relations"] = f"{self.auroc:.3f}"
        yield from self._opening("", figures)
        groups = {"probe": self.episodes["accuracy"]} | controls
        yield Histograms(
            {"": groups},
            title=f"Accuracy of each episode: {self._task}",
            x_title="accuracy",
            y_title="episodes",
            x_range=(0, 1),
            caption="Each episode draws its relations and examples anew."
            + (
                " Shuffled labels should lie near chance. TF-IDF shows how far the words alone go. It reads the whole "
                "sentence without its object, even where the model had read less or more of it."
                if controls
                else ""
            ),
        )
        if self.layers is not None:
            yield Curves(
                self.layers,
                x="layer",
                y="accuracy",
                title="A probe on each layer alone",
                y_title=titled_with_interval("accuracy", self.layers),
                caption="The higher a point, the more that layer alone says about the relation.",
            )
        yield from self._error_blocks("The most confident errors", self.errors())

    def __repr__(self) -> str:
        measures = "".join(
            f", {name} {value:.3f}" for name, value in self.summary().items() if name in MEASURES
        )
        return f"FewShot({self._accuracy_in_words}{measures})"
