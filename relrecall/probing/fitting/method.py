"""The choice of a probe, and its training on selected features."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from relrecall.errors import require_choice, require_count, warn
from relrecall.options.probing import PROBES, TIES
from relrecall.probing.activations.sweep import padded
from relrecall.probing.fitting.adam import Features, Labels, fit_adam, fit_scaled_adam, overshoots
from relrecall.probing.fitting.ranking import Ties
from relrecall.probing.fitting.ridge import Weights, fit_dense, fit_dense_focus, fit_ridge
from relrecall.probing.fitting.selection import SupportSet

ProbeName = Literal["adam", "adam-scaled", "ridge", "focus", "dense", "dense-focus"]


def is_dense(probe: str) -> bool:
    """Whether it reads every feature, whatever count the other probes select."""
    return probe.startswith("dense")


@dataclass(frozen=True)
class Method:
    probe: ProbeName
    n_features: int
    ties: Ties
    keep_duplicates: bool = False

    def __post_init__(self) -> None:
        require_choice("probe", self.probe, PROBES)
        require_choice("ties", self.ties, TIES)
        require_count(n_features=self.n_features)

    @property
    def n_ranked(self) -> int:
        """How many features each class ranks. A probe that takes them all ranks none."""
        return 0 if is_dense(self.probe) else self.n_features

    def trial(
        self,
        rows: np.ndarray,
        labels: np.ndarray,
        seed: int,
        queries: tuple[int, ...] = (),
        layer: int | None = None,
    ) -> "Trial":
        return Trial(SupportSet.of(rows, labels, self.n_ranked, self.ties, layer), self, seed, queries)

    def most_selected(self, n_classes: int, feature_size: int) -> int:
        return min(feature_size, n_classes * self.n_ranked or feature_size)

    def working_memory(self, n_examples: int, n_classes: int, feature_size: int) -> int:
        """Return the bytes of three copies of the features, and for ridge of a Gram matrix and its float64 inverse."""
        gram = 0 if self.probe.startswith("adam") else 28 * n_examples**2
        return 12 * n_examples * self.most_selected(n_classes, feature_size) + gram

    def train(
        self, x: Features, labels: Labels, heads: Sequence[np.ndarray], seeds: Sequence[int]
    ) -> tuple[Weights, Sequence[Tensor | None]]:
        """Return the probes' weights, and for `adam` whether each overshot.

        `heads` has each probe's features' heads, in ascending order. Beyond those features, its `x` is zero.
        """
        if self.probe.startswith("adam"):
            fit = fit_adam if self.probe == "adam" else fit_scaled_adam
            weight, bias = fit(x, labels, [len(own) for own in heads], seeds)
            weights = Weights(weight, bias, centre=torch.zeros_like(x[:, 0]))
        elif self.probe == "dense":
            weights = fit_dense(x, labels)
        elif self.probe == "dense-focus":
            weights = fit_dense_focus(x, labels, n_heads=int(heads[0][-1] - heads[0][0]) + 1)
        else:
            weights = fit_ridge(x, labels, padded(heads, -1) if self.probe == "focus" else None)
        return weights, overshoots(x, labels).unbind() if self.probe == "adam" else [None] * len(x)


class Trial(NamedTuple):
    """One probe to fit, and the rows that it is to classify."""

    support: SupportSet
    method: Method
    seed: int
    queries: tuple[int, ...]

    @property
    def rows(self) -> tuple[int, ...]:
        return self.support.rows + self.queries

    @property
    def shape(self) -> tuple[tuple[int, ...], int]:
        """The class sizes and the number of queries, which trials in a batch have in common."""
        return self.support.spec.class_sizes, len(self.queries)

    def memory_in_a_batch(self, feature_size: int) -> int:
        """Return the bytes of its training, of its queries' features, and of weights with Adam's state."""
        n_classes = len(self.support.spec.class_sizes)
        training = self.method.working_memory(len(self.support.rows), n_classes, feature_size)
        return training + 4 * (len(self.queries) + 5 * n_classes) * self.method.most_selected(
            n_classes, feature_size
        )


def warn_of_overshoots(overshot: list[bool], feature: str) -> None:
    """`overshot` has an entry for each fit of `adam`."""
    if any(overshot):
        share = "" if len(overshot) == 1 else f" in {sum(overshot)} of {len(overshot)} fits"
        warn(
            f"Adam overshot on {feature}{share}: these activations are too large for the paper's learning rate, so "
            "the accuracy may be lower than the feature allows, and the probabilities are too sure. Use "
            "probe='adam-scaled' (--probe adam-scaled), the same recipe on rescaled features."
        )
