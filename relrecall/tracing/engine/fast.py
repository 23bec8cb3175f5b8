"""Causal tracing without the repeated work.

A restored state changes only later layers, and only its own token and those after it. So for each layer,
every cell's changed tokens are packed into one sequence, which starts at that layer from the corrupted
run's residuals and reads the rest from the corrupted run's keys and values. Prompts that begin alike
share all of it, and only the scored positions are unembedded.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from relrecall.models.runner import Runner
from relrecall.models.running.passes import Past, Patch, Resume
from relrecall.models.running.places import Place, every_layer
from relrecall.questions.corruption import Corruption
from relrecall.questions.query import Query
from relrecall.runs.resources import batches, shrinking
from relrecall.tracing.engine.packs import Pack, group_roots, plan
from relrecall.tracing.engine.plain import restoring
from relrecall.tracing.engine.restoration import Restoration, Runs
from relrecall.tracing.engine.tree import Tree

CORRUPTED, UNRESTORED = 0, 1  # the cells that restore nothing: under `corruption`, and under `again`


class _Cell(NamedTuple):
    root: int  # the node whose state is restored
    head: int  # in a head trace


def trace_fast(
    runner: Runner,
    queries: Sequence[Query],
    corruption: Corruption,
    again: Corruption,
    restoration: Restoration,
    budget: float,
) -> list[Runs]:
    """Log-probabilities for prompts whose subjects have equally many tokens, within `budget` bytes of activations."""
    tree = Tree(queries)
    heads = range(runner.n_heads if restoration.kind == "head" else 1)
    # A token before the subject is the same in both runs, so restoring it changes nothing.
    cells_by_query = [
        [
            _Cell(path[token], head) if token >= query.subject_tokens[0] else None
            for token in restoration.tokens(query)
            for head in heads
        ]
        for query, path in zip(queries, tree.paths, strict=True)
    ]
    cells = sorted({cell for of_query in cells_by_query for cell in of_query if cell is not None})
    at_once, width = plan(runner, tree, len(corruption), budget, len(heads))
    clean_scores, clean = Pack(tree).run(runner, 1, record=every_layer(restoration.site, runner.n_layers))

    def run(samples: Sequence[int]) -> Float[Tensor, "sample scored cell layer"]:
        corrupted = _CorruptedRun(runner, tree, again[list(samples)], restoration, clean)
        first_scores = corrupted.hold(corruption[list(samples)]) if restoration.sever else corrupted.scores
        unrestored = torch.cat([first_scores, corrupted.scores], dim=2)[..., None].expand(
            -1, -1, -1, runner.n_layers
        )
        groups = group_roots(tree, [cell.root for cell in cells], width)
        return torch.cat(
            [unrestored, *(corrupted.restore_each_layer(cells[group]) for group in groups)], dim=2
        )

    groups = batches(range(len(corruption)), at_once)
    scores = torch.cat([part for samples in groups for part in shrinking(run, samples)])

    place_of = {None: UNRESTORED} | {cell: place for place, cell in enumerate(cells, UNRESTORED + 1)}
    results = []
    for of_query, factors in zip(cells_by_query, tree.factors, strict=True):
        joint = scores[:, factors].sum(1)
        results.append(
            Runs(
                clean=clean_scores[0, factors, 0].sum(),
                corrupted=joint[:, CORRUPTED, 0],
                restored=joint[:, [place_of[cell] for cell in of_query]],
            )
        )
    return results


class _CorruptedRun:
    """Some samples' run of the whole tree, from which every restored run starts."""

    def __init__(
        self,
        runner: Runner,
        tree: Tree,
        corruption: Corruption,
        restoration: Restoration,
        clean: dict[Place, Tensor],
    ) -> None:
        self._runner, self._tree, self._corruption = runner, tree, corruption
        self._restoration, self._clean = restoration, clean
        places = every_layer("resid", runner.n_layers)
        if restoration.kind == "mlp":
            places += every_layer("mlp", runner.n_layers)
        self._held: dict[Place, Tensor] = {}
        self._past = Past()
        patches = [tree.corrupting(corruption)]
        self.scores, self._states = Pack(tree).run(runner, len(corruption), patches, places, self._past)
        self._past.freeze()

    def hold(self, corruption: Corruption) -> Float[Tensor, "sample scored 1"]:
        """Take the severed sublayer's outputs from a run under `corruption`, and give that run's scores."""
        places = every_layer(str(self._restoration.sever), self._runner.n_layers)
        patches = [self._tree.corrupting(corruption)]
        scores, self._held = Pack(self._tree).run(self._runner, len(corruption), patches, places)
        return scores

    def restore_each_layer(self, cells: Sequence[_Cell]) -> Float[Tensor, "sample scored cell layer"]:
        n_layers, pack = self._runner.n_layers, Pack(self._tree, [cell.root for cell in cells])
        heads = [cell.head for cell in cells] if self._restoration.kind == "head" else None
        holds = [restoring(place, pack.starts, states[:, pack.roots]) for place, states in self._held.items()]
        residuals = self._residuals(pack, holds)
        windows = [self._restoration.layers(centre, n_layers) for centre in range(n_layers)]
        by_window = {  # wide ones repeat
            window: self._restore(pack, residuals, heads, holds[window[0] + 1 :], window)
            for window in dict.fromkeys(windows)
        }
        return torch.stack([by_window[window] for window in windows], dim=-1)

    def _residuals(
        self, pack: Pack, holds: Sequence[Patch]
    ) -> Callable[[int], Float[Tensor, "sample token d_model"]]:
        """By layer, a copy of the pack's residuals with nothing restored. Holding a sublayer changes them."""
        if not holds:
            return lambda layer: self._states["resid", layer][:, pack.nodes]
        patches = [self._tree.corrupting(self._corruption, pack.nodes.tolist()), *holds]
        places = every_layer("resid", self._runner.n_layers)
        _, states = pack.run(self._runner, len(self._corruption), patches, places, self._past)
        return lambda layer: states["resid", layer].clone()

    def _restore(
        self,
        pack: Pack,
        residuals: Callable[[int], Tensor],
        heads: list[int] | None,
        holds: Sequence[Patch],
        layers: range,
    ) -> Float[Tensor, "sample scored cell"]:
        site, first = self._restoration.site, layers[0]
        patches, resume = list(holds), None
        if site in ("resid", "mlp"):
            resume, layers = (
                Resume(first + 1, self._restored_output(pack, residuals(first), first)),
                layers[1:],
            )
        elif first > 0:
            resume = Resume(first, residuals(first - 1))
        else:
            patches.append(self._tree.corrupting(self._corruption, pack.nodes.tolist()))
        for layer in layers:
            clean = self._clean[site, layer]
            states = clean[:, pack.roots] if heads is None else clean[:, pack.roots, heads]
            patches.append(restoring((site, layer), pack.starts, states, heads))
        scores, _ = pack.run(self._runner, len(self._corruption), patches, past=self._past, resume=resume)
        return scores

    def _restored_output(
        self, pack: Pack, residual: Tensor, layer: int
    ) -> Float[Tensor, "sample token d_model"]:
        """Nothing in a block follows its MLP, so restoring that or the residual needs no pass through it."""
        if self._restoration.kind == "resid":
            residual[:, pack.starts] = self._clean["resid", layer][:, pack.roots]
        else:
            change = self._clean["mlp", layer][:, pack.roots] - self._states["mlp", layer][:, pack.roots]
            residual[:, pack.starts] += change
        return residual
