"""Running again only what follows some tokens of a batch that has been run."""

import itertools
from collections.abc import Sequence

import numpy as np

from relrecall.network.running.passes import Past, Tokens
from relrecall.questions.engine.batches import Batch, Inputs
from relrecall.runs.transfers import upload


class Branches:
    """Subtrees of a batch, laid end to end. Each reads what comes before its root from the batch's keys and values.

    Attributes:
        inputs: The inputs of their pass.
        width: The length of a row.
        sources: For each of its tokens, the batch's token that it repeats.
        numbers: For each branch, row by row: each of its tokens' number here, by its number in the batch.
        roots: Each branch's first token.
    """

    def __init__(self, batch: Batch, rows: Sequence[Sequence[Sequence[int]]]) -> None:
        """Each of `rows` holds branches from one row of the batch: each is its tokens' numbers, the root's first."""
        device = batch.runner.device
        self.width = max(sum(map(len, of_row)) for of_row in rows)
        # Padding repeats a row's first root, each token as a branch of its own.
        roots = np.array([[of_row[0][0]] * self.width for of_row in rows])
        sources = roots.copy()
        branch = np.tile(np.arange(self.width), (len(rows), 1))  # named by the column where it starts
        self.numbers: list[dict[int, int]] = []
        for row, of_row in enumerate(rows):
            for start, tokens in zip(itertools.accumulate(map(len, of_row), initial=0), of_row, strict=False):
                columns = slice(start, start + len(tokens))
                sources[row, columns], roots[row, columns], branch[row, columns] = tokens, tokens[0], start
                self.numbers.append(dict(zip(tokens, itertools.count(row * self.width + start))))

        parents, nodes = np.divmod(sources, batch.width)
        root_nodes = roots % batch.width
        sees_before = batch.ancestry[parents, root_nodes] & (np.arange(batch.width) != root_nodes[..., None])
        sees_within = batch.ancestry[parents[..., None], nodes[..., None], nodes[:, None]]
        sees_within &= branch[..., None] == branch[:, None]
        visible = np.concatenate([sees_before, sees_within], axis=2)
        ids, edited = upload(batch.contents[parents, nodes], device).unbind(2)
        self.inputs = Inputs(ids, edited, batch.packing(visible))
        self.sources = Tokens(*upload(np.stack([parents, nodes]), device))
        self.roots = Tokens.numbered(
            [next(iter(numbers.values())) for numbers in self.numbers], self.width, device
        )

    def past(self, of_batch: Past, times: int = 1) -> Past:
        """The batch's frozen keys and values, for a pass over `inputs.repeated(times)`."""
        return of_batch.of_rows(self.sources.rows[:, 0].repeat(times))


def subtree(batch: Batch, root: int) -> list[int]:
    """The numbers of a token and of all that follow it, in order."""
    row, node = divmod(root, batch.width)
    return (row * batch.width + np.flatnonzero(batch.ancestry[row, :, node])).tolist()
