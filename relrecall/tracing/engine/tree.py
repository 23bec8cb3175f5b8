"""Several prompts, and their targets' tokens, merged wherever they begin alike."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from jaxtyping import Int
from torch import Tensor

from relrecall.models.running.passes import Packing, Patch
from relrecall.questions.corruption import Corruption, corrupting
from relrecall.questions.query import Query


class _Node(NamedTuple):
    parent: int | None
    token: int
    place_in_subject: int | None


class Tree:
    """Nodes are tokens. Run as one sequence with `packing`, each computes what it would alone.

    Attributes:
        paths: Each query's prompt, as nodes.
        scored: A number for each (node, next token) whose probability some target needs.
        factors: For each query, the numbers of the probabilities whose product is its target's.
        sees: [node, node]: whether the second is the first or one of its ancestors.
    """

    def __init__(self, queries: Sequence[Query]) -> None:
        self._nodes: dict[_Node, int] = {}
        self.scored: dict[tuple[int, int], int] = {}
        self.paths = [self._add_path(None, query.ids, query.subject_tokens) for query in queries]
        self.factors = [
            self._add_target(path[-1], query.target) for query, path in zip(queries, self.paths, strict=True)
        ]
        self.size = len(self._nodes)
        self.ids = torch.tensor([node.token for node in self._nodes])
        self.sees = torch.eye(self.size, dtype=torch.bool)
        for number, node in enumerate(self._nodes):
            if node.parent is not None:
                self.sees[number] |= self.sees[node.parent]
        self.positions = self.sees.sum(1) - 1

    @property
    def packing(self) -> Packing:
        return Packing(self.positions, self.sees)

    def corrupting(self, corruption: Corruption, nodes: Sequence[int] | None = None) -> Patch:
        """The patch that corrupts a sequence of `nodes`, by default the whole tree."""
        places = [node.place_in_subject for node in self._nodes]
        if nodes is not None:
            places = [places[node] for node in nodes]
        noisy = {token: place for token, place in enumerate(places) if place is not None}
        return corrupting(list(noisy), corruption[:, list(noisy.values())])

    def subtree(self, root: int) -> Int[Tensor, " node"]:
        """`root` first."""
        return self.sees[:, root].nonzero()[:, 0]

    def _add_path(self, parent: int | None, ids: Sequence[int], subject: Sequence[int] = ()) -> list[int]:
        path = []
        for place, token in enumerate(ids):
            node = _Node(parent, token, subject.index(place) if place in subject else None)
            parent = self._nodes.setdefault(node, len(self._nodes))
            path.append(parent)
        return path

    def _add_target(self, last: int, target: Sequence[int]) -> list[int]:
        predictors = [last, *self._add_path(last, target[:-1])]
        return [
            self.scored.setdefault(pair, len(self.scored)) for pair in zip(predictors, target, strict=False)
        ]
