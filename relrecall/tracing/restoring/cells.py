"""Restoring some cells at every layer, as branches of the corrupted runs."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from relrecall.network.running.passes import Past, Patch, Resume
from relrecall.network.running.places import Place, every_layer
from relrecall.questions.engine.batches import Batch
from relrecall.questions.engine.branches import Branches, subtree
from relrecall.questions.engine.budget import Budget
from relrecall.questions.engine.scoring import NOWHERE, Scorer, padded
from relrecall.runs.resources import batches
from relrecall.runs.transfers import upload
from relrecall.tracing.restoring.restoration import Restoration


class FirstPass(NamedTuple):
    """What is kept of the clean and the corrupted runs."""

    batch: Batch
    states: dict[Place, Tensor]
    past: Past
    by_token: Float[Tensor, "path place"]  # each target token's log-probability


class RestoredToken(NamedTuple):
    """The token of a map's cell, by its numbers in the first pass."""

    root: int  # in the corrupted run that is changed
    clean: int
    held: int  # in the run whose sublayer a severed trace holds
    head: int | None


class RestoredBranches:
    """Rows of cells that fit one pass. Where there is room, it holds a copy of them for each of several layers."""

    def __init__(
        self,
        first: FirstPass,
        rows: Sequence[Sequence[RestoredToken]],
        paths: Sequence[Sequence[int]],
        restoration: Restoration,
    ) -> None:
        """`paths` has, for each cell, those of the first pass's paths whose scores are wanted."""
        batch, cells = first.batch, [cell for row in rows for cell in row]
        self._first, self._restoration, self._runner = first, restoration, batch.runner
        self._branches = Branches(batch, [[subtree(batch, cell.root) for cell in row] for row in rows])
        self._roots, self._clean, self._held = (
            batch.numbered([getattr(cell, run) for cell in cells]) for run in ("root", "clean", "held")
        )
        self._heads = (
            [upload([cell.head for cell in cells], batch.runner.device)] if restoration.kind == "head" else []
        )
        self._baseline: dict[Place, Tensor] = {}

        read = [
            (path, numbers)
            for numbers, own in zip(self._branches.numbers, paths, strict=True)
            for path in own
        ]
        predictors = [
            [numbers.get(token, NOWHERE) for token in batch.routes[path][len(batch.paths[path].prompt) - 1 :]]
            for path, numbers in read
        ]
        self._predictors = padded(predictors, NOWHERE)
        self._targets = padded([batch.paths[path].target for path, _ in read], 0)
        # A target's token that is predicted before the cell's keeps its corrupted probability.
        corrupted = first.by_token[
            upload([path for path, _ in read], batch.runner.device), : self._targets.shape[1]
        ]
        self._unchanged = (corrupted * upload(self._predictors == NOWHERE, batch.runner.device)).sum(1)
        self._corrupted = corrupted.sum(1)
        self._scorers: dict[int, Scorer] = {}

    def scores(self, budget: Budget) -> Float[Tensor, "path 1+layer"]:
        """Each wanted path's log-probability with nothing restored, and then with each layer's window restored."""
        n_layers, unrestored = self._runner.n_layers, self._corrupted[None]
        if self._restoration.sever:  # holding a sublayer changes the run that the cells start from
            unrestored, self._baseline = self._run(
                1, 0, self._entering(0), record=every_layer("resid", n_layers)
            )
        windows = [self._restoration.layers(centre, n_layers) for centre in range(n_layers)]
        distinct = list(dict.fromkeys(windows))  # wide ones repeat
        restored = torch.cat(
            [self._restore(some) for some in batches(distinct, self._copies_at_once(budget))]
        )
        by_layer = restored[upload([distinct.index(window) for window in windows], restored.device)]
        return torch.cat([unrestored, by_layer]).T

    def _copies_at_once(self, budget: Budget) -> int:
        """All copies start at the lowest of their layers. The work so wasted is at most another pass's cost."""
        tokens = self._branches.inputs.ids.numel()
        worthwhile = math.isqrt(budget.overhead * self._runner.n_layers // tokens)
        size = tokens + budget.per_row * len(self._branches.inputs.ids)
        return max(1, min(budget.tokens // size, worthwhile))

    def _restore(self, windows: Sequence[range]) -> Float[Tensor, "window path"]:
        site, states = self._restoration.site, self._first.states
        # Nothing in a block follows its MLP, so restoring that or the residual needs no pass through the block.
        start = windows[0][0] + (site in ("resid", "mlp"))
        residual, patches = self._entering(start).repeat(len(windows), 1, 1), []
        for layer in range(windows[0][0], windows[-1].stop):
            having = [copy for copy, window in enumerate(windows) if layer in window]
            copies = slice(having[0], having[-1] + 1)
            clean = states[site, layer][self._at(self._clean, states[site, layer])]
            if layer >= start:
                patches.append(Patch((site, layer), functools.partial(self._put, clean, copies)))
                continue
            if site == "mlp":
                clean = self._roots.of(states["resid", layer]) + (
                    clean - self._roots.of(states["mlp", layer])
                )
            residual = self._put(clean, copies, residual)
        return self._run(len(windows), start, residual, patches)[0]

    def _entering(self, layer: int) -> Float[Tensor, "row token d_model"]:
        """The branches' residuals before a layer, with nothing restored."""
        place: Place = ("resid", layer - 1) if layer else ("resid_pre", 0)
        return (
            self._baseline[place]
            if place in self._baseline
            else self._branches.sources.of(self._first.states[place])
        )

    def _run(
        self,
        copies: int,
        start: int,
        residual: Tensor,
        patches: Sequence[Patch] = (),
        record: Sequence[Place] = (),
    ) -> tuple[Float[Tensor, "copy path"], dict[Place, Tensor]]:
        """Run copies of the branches from the layer `start`, and return their scores and the recorded states."""
        holds = [
            Patch(place, functools.partial(self._put, self._held.of(self._first.states[place]), slice(None)))
            for place in (
                every_layer(self._restoration.sever, self._runner.n_layers)[start:]
                if self._restoration.sever
                else ()
            )
        ]
        resume = Resume(start, residual) if start else None
        if not start:
            holds.append(Patch(("resid_pre", 0), lambda _: residual))
        scorer, past = self._scorer(copies), self._branches.past(self._first.past, copies)
        step = self._branches.inputs.repeated(copies).to_pass(
            [*holds, *patches], record, scorer.logits_at, past, resume
        )
        logits, states = self._runner.run(step)
        return scorer.by_token(logits.log_softmax(-1)).sum(1).view(copies, -1) + self._unchanged, states

    def _scorer(self, copies: int) -> Scorer:
        if copies not in self._scorers:
            offsets = self._branches.inputs.ids.numel() * torch.arange(copies)[:, None, None]
            predictors = torch.where(
                self._predictors == NOWHERE, NOWHERE, self._predictors + offsets
            ).flatten(0, 1)
            targets = self._targets.repeat(copies, 1)
            self._scorers[copies] = Scorer(predictors, targets, self._branches.width, self._runner.device)
        return self._scorers[copies]

    def _put(self, values: Float[Tensor, "cell width"], copies: slice, state: Tensor) -> Tensor:
        """The state, with `values` at each cell's token, or its head, in some of the copies."""
        by_copy = state.clone().unflatten(0, (-1, len(self._branches.inputs.ids)))
        by_copy[copies, *self._at(self._branches.roots, state)] = values
        return by_copy.flatten(0, 1)

    def _at(self, tokens: Sequence[Tensor], state: Tensor) -> tuple[Tensor, ...]:
        return tuple(index.to(state.device) for index in (*tokens, *self._heads))
