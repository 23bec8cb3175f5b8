"""The dense probe without its weights: it needs only the inner products of examples, which episodes share."""

from collections.abc import Sequence

import numpy as np
import torch
from einops import rearrange
from jaxtyping import Float
from torch import Tensor

from relrecall.models.running.kernels import linear
from relrecall.probing.activations.recall import FeatureSource
from relrecall.probing.activations.sweep import is_worth_composing, layer_chunks
from relrecall.probing.fitting.ridge import solve_dual
from relrecall.probing.fitting.selection import CPU_CHUNK_VALUES, Request
from relrecall.runs.resources import with_smaller_pieces

MOST_SHARED_PRODUCTS = 2**23
SHARING_ADVANTAGE = 8  # one large product runs this much faster than many small ones, and reads less


class InnerProducts:
    """Of the rows in `supports` with those in `others`, which include them. Computed when first needed."""

    def __init__(self, source: FeatureSource, supports: np.ndarray, others: np.ndarray) -> None:
        self._source = source
        self._supports, self._others = np.unique(supports), np.unique(others)
        self._by_layer: dict[int | None, Float[Tensor, "support other"]] = {}

    def dense_logits(self, request: Request, queries: np.ndarray) -> Float[Tensor, "query class"]:
        """What `fit_dense` on the request's support set would give, on the CPU."""
        layer, n_support = request.contest.layer, len(request.rows)
        if layer not in self._by_layer:
            self._by_layer[layer] = with_smaller_pieces(
                lambda size: self._compute(layer, size), CPU_CHUNK_VALUES
            )
        columns = self._others.searchsorted([*request.rows, *queries])
        products = self._by_layer[layer][self._supports.searchsorted(request.rows)][:, columns]
        # Centring both sides on the support set's mean.
        products = products - products.mean(0)
        products = products - products[:, :n_support].mean(1, keepdim=True)
        dual, bias = solve_dual(products[:, :n_support], request.labels)
        return ((dual @ products[:, n_support:]).T + bias).float()

    def _compute(self, only_layer: int | None, size: int) -> Float[Tensor, "support other"]:
        projection, rows = self._source.projection, self._source.rows(self._others)
        places = torch.from_numpy(self._others.searchsorted(self._supports)).to(projection.device)
        composed = is_worth_composing(projection, len(rows))
        products = torch.zeros(len(self._supports), len(self._others), device=projection.device)
        for layer in range(projection.shape[0]) if only_layer is None else [only_layer]:
            for chunk in layer_chunks(projection, rows.layer(layer), layer, size, composed=composed):
                values = rearrange(chunk.values, "head example unit -> example (head unit)")
                # Centring undoes any shift. Without this one, a large mean would round the differences away.
                values = values - values.index_select(0, places).mean(0)
                products += linear(values.index_select(0, places), values)
        return products.cpu().double()


def inner_products(
    source: FeatureSource, supports: Sequence[np.ndarray], others: Sequence[np.ndarray]
) -> list[InnerProducts]:
    """For each episode's rows. They all get the same one if they have enough examples in common."""
    all_supports, all_others = (np.unique(np.concatenate(rows)) for rows in (supports, others))
    apart = sum(len(first) * len(second) for first, second in zip(supports, others, strict=True))
    if len(all_supports) * len(all_others) <= min(SHARING_ADVANTAGE * apart, MOST_SHARED_PRODUCTS):
        return [InnerProducts(source, all_supports, all_others)] * len(supports)
    return [InnerProducts(source, *rows) for rows in zip(supports, others, strict=True)]
