"""Causal tracing without the repeated work.

A restored state changes only later layers, and only its own token and those after it. So for each layer,
every cell's changed tokens are packed into one sequence, which starts at that layer from the corrupted
run's residuals and reads the rest from the corrupted run's keys and values. Prompts that begin alike
share all of it, and only the scored positions are unembedded.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from relrecall.errors import RelrecallError
from relrecall.models.identities import record
from relrecall.models.model import Hooks, Model, Past, Place
from relrecall.runs.resources import readable_size, shrinking
from relrecall.tracing.corruption import Corruption
from relrecall.tracing.plain import Probabilities, Restoration, restoring
from relrecall.tracing.query import Query
from relrecall.tracing.tree import Tree

PACKED_TOKENS = {"cpu": 128, "other": 512}  # beyond this, attention over a pack costs more than it saves


def trace_fast(
    model: Model, queries: Sequence[Query], corruption: Corruption, restoration: Restoration, budget: float
) -> list[Probabilities]:
    """Trace prompts whose subjects have equally many tokens, within `budget` bytes of activations."""
    tree = Tree(queries)
    # A token before the subject is the same in both runs, so restoring it changes nothing.
    traced = [
        [path[token] if token >= query.subject[0] else None for token in query.rows(restoration.subject_only)]
        for query, path in zip(queries, tree.paths, strict=True)
    ]
    roots = sorted({node for nodes in traced for node in nodes if node is not None})
    group, width = _plan(model, tree, len(corruption), budget)
    packs = list(_packed(tree, roots, width))

    clean: dict[Place, Tensor] = {}
    whole = _Pack(tree, None)
    clean_scores = whole.scores(model, 1, record(clean, _every_layer(model, restoration.kind)))[0, :, 0]
    run = functools.partial(_trace_samples, model, tree, whole, packs, clean, restoration, corruption)
    groups = (range(len(corruption))[start : start + group] for start in range(0, len(corruption), group))
    parts = [part for samples in groups for part in shrinking(run, samples)]
    scores = torch.cat(parts)  # [sample, scored, cell, layer]; cell 0 restores nothing

    cells = {None: 0} | {root: number for number, root in enumerate(roots, 1)}
    results = []
    for nodes, own in zip(traced, tree.factors, strict=True):
        joint, p_clean = scores[:, own].sum(1).exp(), clean_scores[own].sum().exp()
        results.append(Probabilities(p_clean, joint[:, 0, 0], joint[:, [cells[node] for node in nodes]]))
    return results


class _Pack:
    """The subtrees under `roots`, laid end to end; or with None, the whole tree on its own."""

    def __init__(self, tree: Tree, roots: list[int] | None) -> None:
        subtrees = [torch.arange(tree.size)] if roots is None else [tree.descendants(root) for root in roots]
        self.roots, self.nodes = roots or [], torch.cat(subtrees)
        sizes = torch.tensor([len(subtree) for subtree in subtrees])
        self.starts: list[int] = (sizes.cumsum(0) - sizes).tolist()
        cell = torch.arange(len(subtrees)).repeat_interleave(sizes)
        self._ids, self._positions = tree.ids[self.nodes], tree.positions[self.nodes]
        self._visible = tree.sees[self.nodes][:, self.nodes] & (cell[:, None] == cell)
        if roots is not None:
            unchanged = tree.sees[roots] & (torch.arange(tree.size) != torch.tensor(roots)[:, None])
            self._visible = torch.cat([unchanged[cell], self._visible], dim=1)

        scored_nodes, scored_tokens = torch.tensor(list(tree.scored)).T
        places, self._scored = (self.nodes[:, None] == scored_nodes).nonzero().T
        self._kept, self._which = places.unique(return_inverse=True)
        self._tokens, self._cells = scored_tokens[self._scored], cell[places]
        self._shape = (len(tree.scored), len(subtrees))

    def scores(
        self, model: Model, batch: int, hooks: Hooks, **options: Any
    ) -> Float[Tensor, "batch scored cell"]:
        """Log-probabilities. Those outside a cell's subtree belong to other prompts, and stay NaN."""
        logits = model._run(
            self._ids.expand(batch, -1),
            hooks,
            logits_at=self._kept.tolist(),
            positions=self._positions,
            visible=self._visible,
            **options,
        )
        scores = torch.full((batch, *self._shape), torch.nan)
        scores[:, self._scored, self._cells] = logits.log_softmax(-1)[:, self._which, self._tokens].cpu()
        return scores


def _trace_samples(
    model: Model,
    tree: Tree,
    whole: _Pack,
    packs: list[list[int]],
    clean: dict[Place, Tensor],
    restoration: Restoration,
    corruption: Corruption,
    samples: Sequence[int],
) -> Float[Tensor, "sample scored cell layer"]:
    kind, past, noisy = restoration.kind, Past(), dict[Place, Tensor]()
    places = _every_layer(model, "resid") + (_every_layer(model, "mlp") if kind == "mlp" else [])
    corrupt = tree.corrupting(corruption[list(samples)])
    base = whole.scores(model, len(samples), corrupt | record(noisy, places), past=past)

    def restore(pack: _Pack, layers: range) -> Tensor:
        first, hooks = layers[0], {}
        if kind == "attn":
            if first == 0:
                hooks = tree.corrupting(corruption[list(samples)], pack.nodes.tolist())
            resume = (first, noisy["resid", first - 1][:, pack.nodes]) if first else None
        else:
            # Nothing in a block follows these states, so the first of them needs no pass through it.
            residual, state = noisy["resid", first][:, pack.nodes], clean[kind, first][:, pack.roots]
            if kind == "mlp":
                state = residual[:, pack.starts] + (state - noisy["mlp", first][:, pack.roots])
            residual[:, pack.starts] = state
            resume, layers = (first + 1, residual), layers[1:]
        hooks |= {
            (kind, layer): restoring(pack.starts, clean[kind, layer][:, pack.roots]) for layer in layers
        }
        return pack.scores(model, len(samples), hooks, past=past, resume=resume)

    windows = [restoration.layers(layer, model.n_layers) for layer in range(model.n_layers)]
    cells = [base[..., None].expand(-1, -1, -1, model.n_layers)]
    for roots in packs:
        pack = _Pack(tree, roots)
        by_window = {window: restore(pack, window) for window in dict.fromkeys(windows)}  # wide ones repeat
        cells.append(torch.stack([by_window[window] for window in windows], dim=-1))
    return torch.cat(cells, dim=2)


def _every_layer(model: Model, site: str) -> list[Place]:
    return [(site, layer) for layer in range(model.n_layers)]


def _packed(tree: Tree, roots: list[int], width: int) -> Iterator[list[int]]:
    sizes, pack, used = tree.sees.sum(0).tolist(), list[int](), 0
    for root in roots:
        if pack and used + sizes[root] > width:
            yield pack
            pack, used = [], 0
        pack.append(root)
        used += sizes[root]
    yield pack


def _plan(model: Model, tree: Tree, samples: int, budget: float) -> tuple[int, int]:
    """How many noise samples to run at once, and how many tokens to pack, to stay within the budget."""
    d_model, vocabulary = max(model.d_model, model.n_heads * model.d_head), len(model.lens.W_E)
    d_mlp = model.lens.cfg.d_mlp or 4 * d_model
    scored_per_cell = len({node for node, _ in tree.scored})

    sizes = tree.sees.sum(0).sort().values.cumsum(0).numpy()

    def needed(group: int, width: int) -> int:
        states = tree.size * model.n_layers * d_model  # one kind of state, at every node and layer
        keys = tree.size + width
        attention = 5 * model.n_heads * width * keys + 4 * keys * d_model
        cells = int(sizes.searchsorted(width, side="right"))  # the most that one pack can hold
        logits = 3 * vocabulary * min(width, max(1, cells) * scored_per_cell)
        passing = attention + width * (12 * d_model + 4 * d_mlp) + logits
        return 4 * (states + 2 * width * keys + group * (4 * states + passing))

    if not needed(1, tree.size) <= budget:
        raise RelrecallError(
            f"Tracing these {tree.size} tokens takes {readable_size(needed(1, tree.size))} even one sample at "
            "a time. Raise memory_budget, or shorten the prompt."
        )
    group = max(size for size in range(1, samples + 1) if needed(size, tree.size) <= budget)
    widest = max(tree.size, PACKED_TOKENS.get(model.device.type, PACKED_TOKENS["other"]))
    return group, max(width for width in range(tree.size, widest + 1) if needed(group, width) <= budget)
