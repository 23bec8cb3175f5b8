"""The one way to score a target: the product of its tokens' probabilities, each given those before it."""

from collections.abc import Callable, Sequence

import torch
from jaxtyping import Float, Int
from torch import Tensor

from relrecall.network.runner import Runner
from relrecall.network.running.passes import Patch, Path, Tokens
from relrecall.questions.engine.batches import LAST, Batch, run_paths
from relrecall.questions.engine.budget import ROW_TOKENS
from relrecall.runs.transfers import upload

NOWHERE = -1
RANKED_IN_CACHE = 16  # rows of logits that a CPU ranks at once


class Scorer:
    """Reads targets from one pass's logits. `logits_at` are the tokens to unembed, each once."""

    def __init__(
        self,
        predictors: Int[Tensor, "target place"],
        tokens: Int[Tensor, "target place"],
        width: int,
        device: torch.device,
    ) -> None:
        """`predictors` are token numbers in rows of `width`, or NOWHERE."""
        self._shape = predictors.shape
        places = (predictors != NOWHERE).flatten().nonzero()[:, 0]
        numbers, rows = predictors.flatten()[places].unique(return_inverse=True)
        self.logits_at = Tokens.numbered(numbers, width, device)
        self._places, self._rows, self._tokens = upload(
            torch.stack([places, rows, tokens.flatten()[places]]), device
        )

    @classmethod
    def of(cls, batch: Batch) -> "Scorer":
        """The scorer of each path's own target."""
        predictors = [
            route[len(path.prompt) - 1 :] for path, route in zip(batch.paths, batch.routes, strict=True)
        ]
        targets = [path.target for path in batch.paths]
        return cls(padded(predictors, NOWHERE), padded(targets, 0), batch.width, batch.runner.device)

    @property
    def rows(self) -> Int[Tensor, "target place"]:
        """The row of the logits that predicts each token; 0 where none is read."""
        return self._spread(self._rows, 0)

    def by_token(self, log_probabilities: Float[Tensor, "unembedded vocab"]) -> Float[Tensor, "target place"]:
        """Each token's log-probability; 0 where none is read."""
        return self._spread(log_probabilities[self._rows, self._tokens], 0)

    def ranks(self, logits: Float[Tensor, "unembedded vocab"]) -> Int[Tensor, "target place"]:
        """Each token's rank; 1 where none is read."""
        # Many tokens may be read from one row, and each takes a copy of it.
        at_once = RANKED_IN_CACHE if logits.is_cpu else max(len(logits), ROW_TOKENS)
        pieces = zip(self._rows.split(at_once), self._tokens.split(at_once), strict=True)
        return self._spread(torch.cat([rank_of(logits[rows], tokens) for rows, tokens in pieces]), 1)

    def tops(self, logits: Float[Tensor, "unembedded vocab"]) -> Int[Tensor, "target place"]:
        """The likeliest token in each one's place; 0 where none is read."""
        return self._spread(logits.max(-1).indices[self._rows], 0)  # on a CPU, argmax is several times slower

    def _spread(self, values: Tensor, filler: int) -> Tensor:
        table = values.new_full((self._shape.numel(),), filler)
        return table.index_copy_(0, self._places, values).view(self._shape)


def score_paths(
    runner: Runner, paths: Sequence[Path], patches: Callable[[Batch], Sequence[Patch]] = lambda batch: ()
) -> Float[Tensor, " path"]:
    """Each target's log-probability, on the model's device. `patches` makes the changes that the marks stand for."""

    def score(batch: Batch) -> Tensor:
        scorer = Scorer.of(batch)
        return scorer.by_token(
            batch.run(patches(batch), logits_at=scorer.logits_at).logits.log_softmax(-1)
        ).sum(1)

    return torch.cat(list(run_paths(runner, paths, score, read_from=LAST)))


def rank_of(logits: Float[Tensor, "*batch vocab"], tokens: Int[Tensor, "*batch"]) -> Int[Tensor, "*batch"]:
    """Each token's rank, from 1. A tie counts against it, as half precision makes many."""
    return (logits >= logits.gather(-1, tokens[..., None])).sum(-1, dtype=torch.int32).long()


def padded(rows: Sequence[Sequence[int]], filler: int) -> Int[Tensor, "row place"]:
    """The rows as one tensor on the CPU, each filled up to the longest."""
    longest = max(map(len, rows))
    return torch.tensor([[*row, *[filler] * (longest - len(row))] for row in rows], dtype=torch.long)
