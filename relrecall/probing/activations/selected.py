"""A few thousand selected features, computed without the millions of others.

Their flat `index` ascends, and stays on the CPU, so that no shape has to be waited for from a device.
"""

from collections.abc import Iterator
from typing import NamedTuple, Protocol

import torch
from einops import einsum, rearrange
from jaxtyping import Float, Int
from torch import Tensor

from relrecall.probing.activations.capture import Factors
from relrecall.probing.activations.features import CHUNK_VALUES, Projection
from relrecall.probing.activations.store import ExampleFactors
from relrecall.runs.transfers import upload

TILE = 32  # features of one head that share a product


class SelectedFeatures(Protocol):
    projection: Projection
    index: Int[Tensor, " selected"]

    def values(self, rows: ExampleFactors) -> Float[Tensor, "example selected"]: ...

    def pull_back(
        self, weights: Float[Tensor, "readout selected"], rows: ExampleFactors | None = None
    ) -> Float[Tensor, "readout layer head d_head"]:
        """Return the `u` for which `weights . values` is the sum over heads of `z . u`. In the MLP, per row."""

    def mean_by_head(
        self, weights: Float[Tensor, "class selected"], rows: ExampleFactors
    ) -> Float[Tensor, "class layer head"]:
        """Return each head's share of `weights . values`, averaged over the rows."""


def selected_features(projection: Projection, index: Int[Tensor, " selected"]) -> SelectedFeatures:
    if not projection.per_head:
        return _SummedFeatures(projection, index)
    if len(index) == projection.size or not projection.through_W_O:
        return _WholeLayerFeatures(projection, index)
    return _HeadFeatures(projection, index)


class _Tiles(NamedTuple):
    """One layer's features, head by head, with each head's padded to whole tiles."""

    layer: int
    features: slice  # among the selected
    counts_by_head: list[int]
    slots: Int[Tensor, " feature"]  # where each stands among the padded
    heads: Int[Tensor, " tile"]
    units: Int[Tensor, " padded"]

    def padded(self, weights: Float[Tensor, "readout selected"]) -> Float[Tensor, "readout padded"]:
        zeros = weights.new_zeros(len(weights), len(self.units))
        return zeros.index_copy_(1, self.slots, weights[:, self.features])


def _tiles_by_layer(projection: Projection, index: Int[Tensor, " selected"]) -> Iterator[_Tiles]:
    """Yield each layer's tiles. All are laid out together, so that the device is sent only three tensors."""
    n_layers, n_heads, width = projection.shape
    heads, units = index // width, index % width  # heads are numbered through all layers
    counts = heads.bincount(minlength=n_layers * n_heads)
    padding = -counts % TILE
    n_tiles = (counts + padding) // TILE
    padding_before = padding.cumsum(0) - padding
    slots = torch.arange(len(index)) + padding_before[heads]
    padded_units = torch.zeros(TILE * int(n_tiles.sum()), dtype=torch.long).index_copy_(0, slots, units)
    tile_heads = torch.arange(n_heads).repeat(n_layers).repeat_interleave(n_tiles)
    slots, tile_heads, padded_units = (
        upload(part, projection.device) for part in (slots, tile_heads, padded_units)
    )

    features = tiles = slice(0, 0)
    for layer, counts_by_head in enumerate(counts.view(n_layers, n_heads).tolist()):
        features = slice(features.stop, features.stop + sum(counts_by_head))
        tiles = slice(tiles.stop, tiles.stop + int(n_tiles.view(n_layers, n_heads)[layer].sum()))
        if any(counts_by_head):
            first_slot = TILE * tiles.start
            units = padded_units[first_slot : TILE * tiles.stop]
            yield _Tiles(
                layer, features, counts_by_head, slots[features] - first_slot, tile_heads[tiles], units
            )


class _HeadFeatures:
    """Each feature is its head's `z` times one short vector, its reader. In the MLP, each pre-activation has one."""

    def __init__(self, projection: Projection, index: Int[Tensor, " selected"]) -> None:
        self.projection = projection
        self.index = index
        self._layers = list(_tiles_by_layer(projection, index))
        self._readers = {tiles.layer: self._make_readers(tiles) for tiles in self._layers}

    def values(self, rows: ExampleFactors) -> Float[Tensor, "example selected"]:
        values = torch.empty(len(rows), len(self.index), device=self.projection.device)
        for tiles in self._layers:
            for examples, factors in _in_pieces(rows.layer(tiles.layer), len(tiles.units)):
                padded = self._padded_values(tiles, factors)
                values[examples, tiles.features] = padded.index_select(1, tiles.slots)
        return values

    def pull_back(
        self, weights: Float[Tensor, "readout selected"], rows: ExampleFactors | None = None
    ) -> Float[Tensor, "readout layer head d_head"]:
        runner = self.projection.runner
        pulled = weights.new_zeros(runner.n_layers, runner.n_heads, len(weights), runner.d_head)
        for tiles in self._layers:
            slopes = {}
            if rows is not None and self.projection.in_mlp:
                slopes = self.projection.slopes(rows.layer(tiles.layer), tiles.layer, tiles.units)
            for name, reader in self._readers[tiles.layer].items():
                weighted = tiles.padded(weights) * slopes[name] if slopes else tiles.padded(weights)
                by_tile = rearrange(weighted, "readout (tile slot) -> tile readout slot", slot=TILE)
                pulled[tiles.layer].index_add_(0, tiles.heads, by_tile @ reader)
        return rearrange(pulled, "layer head readout d_head -> readout layer head d_head")

    def mean_by_head(
        self, weights: Float[Tensor, "class selected"], rows: ExampleFactors
    ) -> Float[Tensor, "class layer head"]:
        n_layers, n_heads, _ = self.projection.shape
        terms = weights * self.values(rows).mean(0)
        shares = weights.new_zeros(n_layers, len(weights), n_heads)
        for tiles in self._layers:
            by_tile = tiles.padded(terms).unflatten(1, (-1, TILE)).sum(-1)
            shares[tiles.layer].index_add_(1, tiles.heads, by_tile)
        return shares.transpose(0, 1)

    def _padded_values(self, tiles: _Tiles, factors: Factors) -> Float[Tensor, "example padded"]:
        z = factors[self.projection.source].transpose(0, 1).index_select(0, tiles.heads)
        changes = {
            name: rearrange(z @ reader.mT, "tile example slot -> example (tile slot)")
            for name, reader in self._readers[tiles.layer].items()
        }
        if not self.projection.in_mlp:
            return changes["contribution"]
        slopes = self.projection.slopes(factors, tiles.layer, tiles.units)
        terms = [slope * changes[name] for name, slope in slopes.items()]
        return sum(terms[1:], terms[0])

    def _make_readers(self, tiles: _Tiles) -> dict[str, Float[Tensor, "tile slot d_head"]]:
        weights, device = self.projection.runner.weights[tiles.layer], self.projection.device
        W_O = weights.stored_W_O
        if not self.projection.in_mlp:
            units, heads = tiles.units.view(-1, TILE).to(W_O.device), tiles.heads[:, None].to(W_O.device)
            by_unit = rearrange(W_O, "head d_head d_model -> d_model head d_head")
            return {"contribution": by_unit[units, heads].to(device, torch.float32)}
        units = tiles.units[tiles.slots].to(W_O.device)
        readers = {}
        for name, W_in in weights.mlp_inputs.items():
            before_norm = weights.joint_norm.transposed(W_in.T.index_select(0, units).float())
            by_head = enumerate(before_norm.split(tiles.counts_by_head))
            folded = torch.cat(
                [directions @ W_O[head].T.float() for head, directions in by_head if len(directions)]
            )
            padded = torch.zeros(len(tiles.units), folded.shape[1], device=device)
            readers[name] = padded.index_copy_(0, tiles.slots, folded.to(device)).unflatten(0, (-1, TILE))
        return readers


class _WholeLayerFeatures:
    """Per-head features for which readers save nothing: all of a feature, or any part of `z`."""

    def __init__(self, projection: Projection, index: Int[Tensor, " selected"]) -> None:
        self.projection = projection
        self.index = index
        n_layers, n_heads, width = projection.shape
        self._counts = (index // (n_heads * width)).bincount(minlength=n_layers).tolist()
        self._places = upload(index % (n_heads * width), projection.device).split(self._counts)

    def values(self, rows: ExampleFactors) -> Float[Tensor, "example selected"]:
        layers = [
            self._layer_values(rows.layer(layer), layer) for layer, count in enumerate(self._counts) if count
        ]
        return torch.cat(layers, dim=1)

    def pull_back(
        self, weights: Float[Tensor, "readout selected"], rows: ExampleFactors | None = None
    ) -> Float[Tensor, "readout layer head d_head"]:
        projection = self.projection
        layers = []
        for layer, of_layer in enumerate(self._by_layer(weights)):
            factors = rows.layer(layer) if rows is not None and projection.in_mlp else {}
            layers.append(projection.pull_back(factors, layer, of_layer))
        return torch.stack(layers, dim=1)

    def mean_by_head(
        self, weights: Float[Tensor, "class selected"], rows: ExampleFactors
    ) -> Float[Tensor, "class layer head"]:
        terms = weights * self.values(rows).mean(0)
        return torch.stack([of_layer.sum(-1) for of_layer in self._by_layer(terms)], dim=1)

    def _layer_values(self, factors: Factors, layer: int) -> Float[Tensor, "example selected"]:
        return self.projection.layer(factors, layer).flatten(1).index_select(1, self._places[layer])

    def _by_layer(
        self, weights: Float[Tensor, "readout selected"]
    ) -> Iterator[Float[Tensor, "readout head unit"]]:
        """Yield each layer's weights, with zeros for the features that were not selected."""
        _, n_heads, width = self.projection.shape
        for places, of_layer in zip(self._places, weights.split(self._counts, dim=1), strict=True):
            zeros = weights.new_zeros(len(weights), n_heads * width)
            yield zeros.index_copy_(1, places, of_layer).unflatten(1, (n_heads, width))


class _SummedFeatures(_WholeLayerFeatures):
    """Features that are summed over heads, or are the MLP's own. A layer has few enough to be handled densely."""

    def _layer_values(self, factors: Factors, layer: int) -> Float[Tensor, "example selected"]:
        return self.projection.layer(factors, layer, self._places[layer])[:, 0]

    def mean_by_head(
        self, weights: Float[Tensor, "class selected"], rows: ExampleFactors
    ) -> Float[Tensor, "class layer head"]:
        runner = self.projection.runner
        if not self.projection.in_mlp:
            mean_z = rows.whole(self.projection.source).mean(0)
            return (self.pull_back(weights) * mean_z).sum(-1)
        shares = weights.new_zeros(len(weights), runner.n_layers, runner.n_heads)
        for layer, (units, of_layer) in enumerate(
            zip(self._places, weights.split(self._counts, dim=1), strict=True)
        ):
            if not len(units):
                continue
            pieces = _in_pieces(rows.layer(layer), runner.n_heads * max(len(units), runner.d_model))
            for _, factors in pieces:
                by_head = self.projection.layer(factors, layer, units, by_head=True)
                shares[:, layer] += einsum(
                    of_layer, by_head.sum(0), "label unit, head unit -> label head"
                ) / len(rows)
        return shares


def _in_pieces(factors: Factors, values_per_example: int) -> Iterator[tuple[slice, Factors]]:
    at_once = max(1, CHUNK_VALUES // (4 * values_per_example))
    for start in range(0, len(next(iter(factors.values()))), at_once):
        examples = slice(start, start + at_once)
        yield examples, {name: factor[examples] for name, factor in factors.items()}
