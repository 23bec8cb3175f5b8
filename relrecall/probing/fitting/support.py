"""A support set with its features ranked, on which a classifier is trained."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from relrecall.errors import require_choice, require_count
from relrecall.probing.activations.columns import Columns, select_columns
from relrecall.probing.activations.recall import FeatureSource
from relrecall.probing.activations.store import Rows
from relrecall.probing.fitting.adam import fit_adam
from relrecall.probing.fitting.classifier import Classifier
from relrecall.probing.fitting.ranking import TIES, Ties
from relrecall.probing.fitting.ridge import fit_ridge
from relrecall.probing.fitting.selection import Ranking, Request
from relrecall.runs.resources import is_out_of_memory, shrinking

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

    def request(self, rows: np.ndarray, labels: np.ndarray, layer: int | None = None) -> Request:
        return Request.of(rows, labels, self.n_features, self.ties, layer)

    def working_memory(self, n_examples: int, n_selected: int) -> int:
        """In bytes: three copies of the features, and for ridge a Gram matrix with its float64 inverse."""
        gram = 0 if self.probe == "adam" else 28 * n_examples**2
        return 12 * n_examples * n_selected + gram


class Support:
    """Its ranking serves every probe, and any smaller number of features."""

    def __init__(self, source: FeatureSource, request: Request, ranking: Ranking) -> None:
        self._source, self._request, self._ranking = source, request, ranking
        sizes = torch.tensor(request.contest.class_sizes)
        self._labels = torch.arange(len(sizes)).repeat_interleave(sizes)

    def read_rows(self) -> Rows:
        return self._source.rows(np.array(self._request.rows))

    def fit(self, method: Method, seed: int) -> Classifier:
        columns = select_columns(self._source.projection, self._ranking[:, : method.n_features].unique())
        rows = self.read_rows()
        try:
            return self._train(columns, columns.values(rows), method, seed)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
        # The device then computes the features a few examples at a time, and the CPU trains on them.
        pieces = shrinking(lambda some: columns.values(rows.subset(some)).cpu(), range(len(rows)))
        return self._train(columns, torch.cat(list(pieces)), method, seed)

    def _train(
        self, columns: Columns, x: Float[Tensor, "example selected"], method: Method, seed: int
    ) -> Classifier:
        projection = columns.projection
        if method.probe == "adam":
            trained = (*fit_adam(x, self._labels, seed), torch.zeros_like(x[0]))
        else:
            heads = columns.index // projection.shape[2] if method.probe == "focus" else None
            trained = fit_ridge(x, self._labels, heads)
        return Classifier(columns, *(part.to(projection.device) for part in trained))
