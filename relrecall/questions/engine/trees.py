"""Paths merged wherever they begin alike."""

from collections.abc import Hashable, Iterable, Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool

from relrecall.network.runner import Runner
from relrecall.network.running.passes import Path
from relrecall.questions.engine.budget import ROW_TOKENS

ROOT = -1
IN_PREFIX = 1 << 40  # stands in a route for a token that has no node. It is no index of anything
SHARING_BONUS = 4  # a row may grow by this many tokens for each that a new row would have to repeat


class Node(NamedTuple):
    parent: int
    token: int
    edited: int
    mark: Hashable


class Tree:
    """A trie of tokens. Run as one row, each node computes what it would in its own path alone.

    Attributes:
        nodes: Each distinct token, with its number. A parent comes before its children.
        paths: The paths, in the order added.
        routes: Each path's tokens from `start` on, as the numbers of nodes.
        start: How many tokens of each path have run before, as a prefix.
    """

    def __init__(self, runner: Runner, paths: Iterable[Path] = (), start: int = 0) -> None:
        self.start = start
        self.nodes: dict[Node, int] = {}
        self.paths: list[Path] = []
        self.routes: list[list[int]] = []
        self._runner = runner
        self._trunks: dict[Hashable, list[int]] = {}  # so that each variant of a long prompt is added quickly
        for path in paths:
            self.add(path)

    def __len__(self) -> int:
        return len(self.nodes)

    def add(self, path: Path, most_tokens: int | None = None) -> bool:
        """Add a path and return true. With `most_tokens`, return false instead if the tree would get too wide."""
        start = self.start
        ids, edited = path.ids[start:], self._runner.edited(path)[start:]
        n_trunk = min([len(path.prompt) - 1, *path.marks]) - start
        assert n_trunk >= 0, "a prefix holds no mark"
        trunk = (ids[:n_trunk], edited[:n_trunk])
        route = list(self._trunks.get(trunk, ()))

        def next_node() -> Node:
            position = len(route)
            return Node(
                route[-1] if route else ROOT,
                ids[position],
                edited[position],
                path.marks.get(start + position),
            )

        while len(route) < len(ids) and (known := self.nodes.get(next_node())) is not None:
            route.append(known)
        n_new = len(ids) - len(route)
        if most_tokens is not None and self.paths and n_new:
            if len(route) > ROW_TOKENS:  # a new row would be nearly as wide, so the limit would gain nothing
                most_tokens = max(most_tokens, len(route) + len(route) // SHARING_BONUS)
            widest = min(most_tokens, ROW_TOKENS + SHARING_BONUS * len(route))
            if len(self) + n_new > widest:
                return False
        for _ in range(n_new):
            route.append(self.nodes.setdefault(next_node(), len(self.nodes)))
        self._trunks[trunk] = route[:n_trunk]
        self.paths.append(path)
        self.routes.append(route)
        return True

    def ancestry(self, width: int) -> Bool[np.ndarray, "node node"]:
        """Whether the second node is the first or one of its ancestors. Padding up to `width` sees only itself."""
        sees = np.eye(width, dtype=bool)
        for node, number in self.nodes.items():
            if node.parent != ROOT:
                sees[number] |= sees[node.parent]
        return sees


def grow_trees(runner: Runner, paths: Iterable[Path], most_tokens: int, start: int = 0) -> Iterator[Tree]:
    """Trees that hold the paths in order, each about as wide as a row should be."""
    tree = Tree(runner, start=start)
    for path in paths:
        if not tree.add(path, most_tokens):
            yield tree
            tree = Tree(runner, [path], start)
    if tree.paths:
        yield tree
