"""Several prompts, and their targets' tokens, merged wherever they begin alike."""

from collections.abc import Sequence

import torch
from torch import Tensor

from relrecall.models.model import Hook, Place
from relrecall.tracing.corruption import Corruption
from relrecall.tracing.plain import corrupting
from relrecall.tracing.query import Query


class Tree:
    """Nodes are tokens. Run as one sequence with `positions` and `sees`, each computes what it would alone.

    `scored` numbers each (node, next token) whose probability a target needs; `factors[query]`
    lists the numbers to multiply.
    """

    def __init__(self, queries: Sequence[Query]) -> None:
        self._nodes: dict[tuple[int, int, int], int] = {}  # (parent, token, place in the subject) -> node
        self.scored: dict[tuple[int, int], int] = {}
        self.paths = [self._walk(-1, query.ids, range(*query.subject)) for query in queries]
        self.factors = [
            self._score(path[-1], query.target) for query, path in zip(queries, self.paths, strict=True)
        ]
        self.size = len(self._nodes)
        self.ids = torch.tensor([token for _, token, _ in self._nodes])
        self.sees = torch.eye(self.size, dtype=torch.bool)  # [node, itself or an ancestor]
        for node, (parent, _, _) in enumerate(self._nodes):
            if parent >= 0:
                self.sees[node] |= self.sees[parent]
        self.positions = self.sees.sum(1) - 1

    def corrupting(self, corruption: Corruption, nodes: Sequence[int] | None = None) -> dict[Place, Hook]:
        """The hook that corrupts a sequence of `nodes`, by default the whole tree."""
        places = [place for _, _, place in self._nodes]
        noisy = {at: places[node] for at, node in enumerate(nodes or range(self.size)) if places[node] >= 0}
        return corrupting(list(noisy), corruption[:, list(noisy.values())])

    def descendants(self, node: int) -> Tensor:
        """`node` first."""
        return self.sees[:, node].nonzero()[:, 0]

    def _walk(self, parent: int, ids: Sequence[int], subject: range = range(0)) -> list[int]:
        path = []
        for place, token in enumerate(ids):
            key = (parent, token, place - subject.start if place in subject else -1)
            parent = self._nodes.setdefault(key, len(self._nodes))
            path.append(parent)
        return path

    def _score(self, last: int, target: Sequence[int]) -> list[int]:
        nodes = [last, *self._walk(last, target[:-1])][: len(target)]
        return [self.scored.setdefault(pair, len(self.scored)) for pair in zip(nodes, target, strict=True)]
