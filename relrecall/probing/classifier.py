"""From a support set to a linear classifier on selected features. Queries never enter here."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import torch
from einops import einsum
from jaxtyping import Float, Int
from torch import Tensor

from relrecall.errors import require_choice, require_count
from relrecall.models.kernels import linear
from relrecall.probing.adam import fit_adam
from relrecall.probing.features import CHUNK_VALUES, Projection
from relrecall.probing.ridge import fit_ridge
from relrecall.probing.selection import TIES, Ties, rank_features
from relrecall.probing.store import Rows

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


@dataclass(frozen=True)
class Classifier:
    """`logits = weight @ (features[index] - centre) + bias`."""

    projection: Projection
    index: Int[Tensor, " selected"]
    weight: Float[Tensor, "class selected"]
    bias: Float[Tensor, " class"]
    centre: Float[Tensor, " selected"]

    def logits(self, rows: Rows) -> Float[Tensor, "example class"]:
        if self.projection.in_mlp:
            return linear(self.projection.columns(rows, self.index) - self.centre, self.weight, self.bias)
        # Folding the weights through W_O once is cheaper than projecting every query.
        z = rows.whole(str(self.projection.source))
        return linear(z.flatten(1), self.directions.flatten(1), self.bias - self.weight @ self.centre)

    @functools.cached_property
    def directions(self) -> Float[Tensor, "class layer head d_head"]:
        """What each class's logit reads from `z`. Only for features outside the MLP."""
        if self.projection.per_head:
            return self.projection.fold(self.index, self.weight)
        return torch.stack([self.projection.pull_back({}, *each) for each in enumerate(self.layers())], dim=1)

    def layers(self) -> Iterator[Float[Tensor, "class head unit"]]:
        """The weights layer by layer, with zeros for the features not selected."""
        n_layers, n_heads, width = self.projection.shape
        starts = torch.arange(n_layers + 1, device=self.index.device) * n_heads * width
        bounds = torch.searchsorted(self.index, starts).tolist()
        for layer in range(n_layers):
            own = slice(bounds[layer], bounds[layer + 1])
            dense = self.weight.new_zeros(len(self.weight), n_heads * width)
            dense.index_copy_(1, self.index[own] - layer * n_heads * width, self.weight[:, own])
            yield dense.view(-1, n_heads, width)

    def head_offsets(self, support: Rows) -> Float[Tensor, "class layer head"]:
        """Each head's share of `weight @ centre`, which a centring probe's attributions leave out."""
        model = self.projection.model
        if self.projection.source is None or not self.centre.any():
            return self.weight.new_zeros(len(self.weight), model.n_layers, model.n_heads)
        if not self.projection.in_mlp:
            mean = support.whole(self.projection.source).mean(0)
            return einsum(self.directions, mean, "c layer head d_head, layer head d_head -> c layer head")
        offsets = []
        for layer, weight in enumerate(self.layers()):
            factors, total = support[layer], weight.new_zeros(())
            for part in torch.arange(support.count).split(
                max(1, CHUNK_VALUES // (model.n_heads * weight.shape[2]))
            ):
                own = {name: factor[part] for name, factor in factors.items()}
                total = total + self.projection.layer(own, layer, by_head=True).sum(0)
            offsets.append((weight * total).sum(-1) / support.count)
        return torch.stack(offsets, dim=1)


class Support:
    """Labelled examples' features: held whole if small, else recomputed in chunks. `labels` ascend."""

    def __init__(
        self,
        projection: Projection,
        rows: Rows,
        labels: Int[Tensor, " example"],
        values: Tensor | None = None,
    ) -> None:
        self.projection, self.rows = projection, rows
        self.labels = labels.to(projection.model.device)
        if values is None and rows.count * projection.size <= CHUNK_VALUES:
            values = projection.everything(rows).flatten(1)
        self._values = values
        self._rankings: dict[tuple[Ties, int | None], Tensor] = {}

    def subset(self, places: list[int]) -> "Support":
        values = None if self._values is None else self._values[places]
        return Support(self.projection, self.rows.subset(places), self.labels[places], values)

    def fit(self, method: Method, seed: int, *, layer: int | None = None) -> Classifier:
        """Select features, from one `layer` if given, and train on them."""
        index = self._ranking(method, layer)[:, : method.n_features].unique()
        x = self.projection.columns(self.rows, index) if self._values is None else self._values[:, index]
        if method.probe == "adam":
            return Classifier(self.projection, index, *fit_adam(x, self.labels, seed), torch.zeros_like(x[0]))
        heads = index // self.projection.shape[2] if method.probe == "focus" else None
        return Classifier(self.projection, index, *fit_ridge(x, self.labels, heads))

    def _ranking(self, method: Method, layer: int | None) -> Tensor:
        """Kept, as it also serves other probes and any smaller number of features."""
        known = self._rankings.get((method.ties, layer))
        if known is None or known.shape[1] < min(method.n_features, self.projection.size):
            known = rank_features(self._chunks(layer), self.labels, method.n_features, method.ties)
            self._rankings[method.ties, layer] = known
        return known

    def _chunks(self, layer: int | None) -> Iterator[tuple[Tensor, Tensor]]:
        if self._values is None:
            yield from self.projection.chunks(self.rows, layer)
        else:
            step = self.projection.size // self.projection.shape[0]
            own = slice(None) if layer is None else slice(layer * step, (layer + 1) * step)
            yield self._values[:, own], torch.arange(self.projection.size, device=self._values.device)[own]
