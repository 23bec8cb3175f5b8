"""A support set, from which features are selected and a classifier is trained."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from relrecall.errors import require_choice, require_count
from relrecall.probing.activations.features import CHUNK_VALUES, Chunk, Projection
from relrecall.probing.activations.recall import FeatureSource
from relrecall.probing.activations.store import Rows
from relrecall.probing.fitting.adam import fit_adam
from relrecall.probing.fitting.classifier import Classifier
from relrecall.probing.fitting.ridge import fit_ridge
from relrecall.probing.fitting.selection import TIES, Ties, rank_features

ProbeName = Literal["adam", "ridge", "focus"]
PROBES = ("adam", "ridge", "focus")


@dataclass(frozen=True)
class Method:
    probe: ProbeName
    n_features: int
    ties: Ties

    def __post_init__(self) -> None:
        require_choice("probe", self.probe, PROBES)
        require_choice("ties", self.ties, TIES)
        require_count(n_features=self.n_features)

    def working_memory(self, n_examples: int, n_selected: int) -> int:
        """In bytes: three copies of the features, and for ridge a Gram matrix with its float64 inverse."""
        gram = 0 if self.probe == "adam" else 28 * n_examples**2
        return 12 * n_examples * n_selected + gram


class Support:
    """Labelled examples' features: held whole if small, else recomputed in chunks. `labels` ascend."""

    def __init__(
        self,
        projection: Projection,
        rows: Rows,
        labels: Int[Tensor, " example"],
        values: Float[Tensor, "example feature"] | None = None,
    ) -> None:
        self.projection, self.rows = projection, rows
        self.labels = labels.to(projection.device)
        if values is None and len(rows) * projection.size <= CHUNK_VALUES:
            values = projection.everything(rows).flatten(1)
        self._values = values
        self._rankings: dict[tuple[Ties, int | None], Tensor] = {}

    @classmethod
    def of(cls, source: FeatureSource, numbers: np.ndarray, labels: np.ndarray) -> "Support":
        """From row numbers and their labels, in any order."""
        order = labels.argsort(kind="stable")
        return cls(source.projection, source.rows(numbers.ravel()[order]), torch.from_numpy(labels[order]))

    def subset(self, rows: list[int]) -> "Support":
        values = None if self._values is None else self._values[rows]
        return Support(self.projection, self.rows.subset(rows), self.labels[rows], values)

    def fit(self, method: Method, seed: int, *, layer: int | None = None) -> Classifier:
        """Select features, from one `layer` if given, and train on them."""
        index = self._ranking(method, layer)[:, : method.n_features].unique()
        x = self.projection.columns(self.rows, index) if self._values is None else self._values[:, index]
        if method.probe == "adam":
            weight, bias = fit_adam(x, self.labels, seed)
            return Classifier(self.projection, index, weight, bias, centre=torch.zeros_like(x[0]))
        heads = index // self.projection.shape[2] if method.probe == "focus" else None
        return Classifier(self.projection, index, *fit_ridge(x, self.labels, heads))

    def _ranking(self, method: Method, layer: int | None) -> Int[Tensor, "class count"]:
        """Kept, as it also serves other probes and any smaller number of features."""
        ranking = self._rankings.get((method.ties, layer))
        if ranking is None or ranking.shape[1] < min(method.n_features, self.projection.size):
            ranking = rank_features(self._chunks(layer), self.labels, method.n_features, method.ties)
            self._rankings[method.ties, layer] = ranking
        return ranking

    def _chunks(self, layer: int | None) -> Iterator[Chunk]:
        if self._values is None:
            yield from self.projection.chunks(self.rows, layer)
            return
        layer_size = self.projection.size // self.projection.shape[0]
        features = slice(None) if layer is None else slice(layer * layer_size, (layer + 1) * layer_size)
        yield Chunk(
            self._values[:, features],
            torch.arange(self.projection.size, device=self._values.device)[features],
        )
