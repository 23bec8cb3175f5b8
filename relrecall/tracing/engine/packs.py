"""Subtrees laid end to end as one sequence, and how many of them fit a memory budget."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from relrecall.errors import RelrecallError
from relrecall.models.runner import Runner
from relrecall.models.running.passes import Packing, Pass, Past, Patch, Resume, Shortcuts
from relrecall.models.running.places import Place
from relrecall.questions.scoring import token_log_probabilities
from relrecall.runs.resources import readable_size
from relrecall.tracing.engine.tree import Tree

# Beyond this, attention over a pack costs more than it saves.
PACKED_TOKENS_ON_CPU, PACKED_TOKENS_ELSEWHERE = 128, 512


class Pack:
    """One cell for each of `roots`: the tokens that restoring it changes. Without roots, the whole tree.

    A cell reads the tokens before its root from the keys and values of a run of the whole tree.
    """

    def __init__(self, tree: Tree, roots: Sequence[int] = ()) -> None:
        subtrees = [tree.subtree(root) for root in roots] or [torch.arange(tree.size)]
        sizes = torch.tensor([len(subtree) for subtree in subtrees])
        cell_of_token = torch.arange(len(subtrees)).repeat_interleave(sizes)
        self.roots, self.nodes = list(roots), torch.cat(subtrees)
        self.starts: list[int] = (sizes.cumsum(0) - sizes).tolist()
        self._ids = tree.ids[self.nodes]

        visible = tree.sees[self.nodes][:, self.nodes] & (cell_of_token[:, None] == cell_of_token)
        if roots:
            before_root = tree.sees[self.roots] & (torch.arange(tree.size) != torch.tensor(roots)[:, None])
            visible = torch.cat([before_root[cell_of_token], visible], dim=1)
        self._packing = Packing(tree.positions[self.nodes], visible)

        scored_nodes, scored_tokens = torch.tensor(list(tree.scored)).T
        places, self._scored = (self.nodes[:, None] == scored_nodes).nonzero().T
        self._unembedded, self._place_in_unembedded = places.unique(return_inverse=True)
        self._next_tokens, self._cells = scored_tokens[self._scored], cell_of_token[places]
        self._shape = (len(tree.scored), len(subtrees))

    def run(
        self,
        runner: Runner,
        copies: int,
        patches: Sequence[Patch] = (),
        record: Sequence[Place] = (),
        past: Past | None = None,
        resume: Resume | None = None,
    ) -> tuple[Float[Tensor, "copy scored cell"], dict[Place, Tensor]]:
        """Log-probabilities, and the recorded states. Those of other prompts than a cell's stay NaN."""
        shortcuts = Shortcuts(past, self._packing, resume)
        step = Pass(self._ids.expand(copies, -1), patches, record, self._unembedded.tolist(), shortcuts)
        logits, states = runner.run(step)
        scores = torch.full((copies, *self._shape), torch.nan)
        found = token_log_probabilities(logits, self._place_in_unembedded, self._next_tokens)
        scores[:, self._scored, self._cells] = found.cpu()
        return scores, states


class Plan(NamedTuple):
    samples: int  # run at once
    width: int  # tokens in a pack


def widest_pack(runner: Runner) -> int:
    return PACKED_TOKENS_ON_CPU if runner.device.type == "cpu" else PACKED_TOKENS_ELSEWHERE


def group_roots(tree: Tree, roots: Sequence[int], width: int) -> Iterator[slice]:
    """Runs of roots whose subtrees have at most `width` tokens together."""
    subtree_sizes = tree.sees.sum(0).tolist()
    start = used = 0
    for place, root in enumerate(roots):
        if place > start and used + subtree_sizes[root] > width:
            yield slice(start, place)
            start, used = place, 0
        used += subtree_sizes[root]
    if roots:
        yield slice(start, len(roots))


def plan(runner: Runner, tree: Tree, samples: int, budget: float, cells_per_node: int = 1) -> Plan:
    """As many samples at once as `budget` bytes allow, and then the widest packs."""
    d_model = max(runner.d_model, runner.n_heads * runner.d_head)
    d_mlp = runner.network.bridge.cfg.d_mlp or 4 * d_model
    scored_per_cell = len({node for node, _ in tree.scored})
    smallest_packs = tree.sees.sum(0).repeat(cells_per_node).sort().values.cumsum(0).numpy()

    def needed_bytes(at_once: int, width: int) -> int:
        states = tree.size * runner.n_layers * d_model  # one kind of state, at every node and layer
        keys = tree.size + width
        mask = 2 * width * keys
        attention = 5 * runner.n_heads * width * keys + 4 * keys * d_model
        block = width * (12 * d_model + 4 * d_mlp)
        most_cells = max(1, int(smallest_packs.searchsorted(width, side="right")))
        logits = 3 * runner.vocabulary * min(width, most_cells * scored_per_cell)
        return 4 * (states + mask + at_once * (4 * states + attention + block + logits))

    if not needed_bytes(1, tree.size) <= budget:
        raise RelrecallError(
            f"Tracing these {tree.size} tokens takes {readable_size(needed_bytes(1, tree.size))} even one sample at "
            "a time. Raise memory_budget, or shorten the prompt."
        )
    at_once = max(count for count in range(1, samples + 1) if needed_bytes(count, tree.size) <= budget)
    widths = range(tree.size, max(tree.size, widest_pack(runner)) + 1)
    return Plan(at_once, max(width for width in widths if needed_bytes(at_once, width) <= budget))
