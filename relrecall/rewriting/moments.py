"""The second moment of an MLP's keys on ordinary text, and the change to its weights that spares those keys."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from relrecall.datasets.prose import ProseLike, as_prose, wikipedia_sentences
from relrecall.errors import RelrecallError
from relrecall.network.editing.edits import AddLowRank
from relrecall.network.runner import Runner
from relrecall.network.running.kernels import linear
from relrecall.network.running.passes import Path
from relrecall.questions.engine.batches import Batch, run_paths
from relrecall.questions.engine.budget import token_bytes
from relrecall.questions.framing import Framing
from relrecall.questions.passages import passages
from relrecall.questions.resuming import Run, Task
from relrecall.runs.cache import content_key
from relrecall.runs.progress import progress

FEWEST_TOKENS, USUAL_TOKENS = 2, 6  # for each of the MLP's neurons
MOST_BYTES = 2**30  # of the moments that are gathered in one run


class Sample(NamedTuple):
    """Ordinary texts, and their passages."""

    texts: list[str]
    paths: list[Path]

    @classmethod
    def of(
        cls, runner: Runner, framing: Framing, given: ProseLike | None, held_out: Sequence[str], width: int
    ) -> "Sample":
        sample, n_tokens, excluded = cls([], []), 0, set(held_out)
        for text in wikipedia_sentences() if given is None else as_prose("texts", given):
            if given is None and n_tokens >= USUAL_TOKENS * width:
                break
            if text not in excluded:
                sample.texts.append(text)
                sample.paths.extend(own := passages(runner, framing, text))
                n_tokens += sum(len(path.target) for path in own)
        n_distinct = sum(map(len, {path.target for path in sample.paths}))
        if n_distinct < FEWEST_TOKENS * width:
            raise RelrecallError(
                f"The texts have {n_distinct:,} tokens, without repeats and held-out ones. The second moment of an "
                f"MLP with {width:,} neurons needs at least {FEWEST_TOKENS * width:,}. Give more as texts= (--texts)."
            )
        return sample

    @property
    def n_tokens(self) -> int:
        return sum(len(path.target) for path in self.paths)


class _Layer(NamedTuple):
    cache_key: int


class _Moment(NamedTuple):
    matrix: Float[Tensor, "d_mlp d_mlp"]


def second_moments(run: Run, sample: Sample, layers: Sequence[int]) -> Iterator[Float[Tensor, "d_mlp d_mlp"]]:
    """Each layer's mean of `key key^T`, over all tokens but a BOS."""
    runner = run.runner
    # A change in these layers or above leaves their keys as they were, so an earlier edit's moments serve again.
    below = [
        edit for edit in runner.edits if not (isinstance(edit, AddLowRank) and edit.layer >= max(layers))
    ]
    run = run if len(below) == len(runner.edits) else run._replace(runner=runner.with_only(below))
    at_once = max(1, MOST_BYTES // (8 * widest(runner, layers) ** 2))
    for start in range(0, len(layers), at_once):
        found = run.map(
            _GATHERING,
            list(map(_Layer, layers[start : start + at_once])),
            unkeyed={"paths": sample.paths},
            sample=content_key([path[:2] for path in sample.paths]),
        )
        yield from (each.matrix for each in found)


def widest(runner: Runner, layers: Sequence[int]) -> int:
    return max(runner.invariants.shape(("activation", layer))[0] for layer in layers)


def directions_of(
    moment: Float[Tensor, "d_mlp d_mlp"], keys: Float[Tensor, "fact d_mlp"], ridge: float
) -> Float[Tensor, "fact d_mlp"]:
    """`C^-1 k` for each key: what tells it from ordinary keys."""
    moment = moment.to(torch.float64, copy=True)
    moment.diagonal().add_(ridge * moment.diagonal().mean())
    factor, failure = torch.linalg.cholesky_ex(moment)
    if failure:
        raise RelrecallError(
            "The second moment of these texts cannot be inverted. Give more varied texts=, or a larger ridge=."
        )
    return torch.cholesky_solve(keys.double().T, factor).T.float()


def reads_of(
    directions: Float[Tensor, "fact d_mlp"], keys: Float[Tensor, "fact d_mlp"]
) -> Float[Tensor, "fact d_mlp"]:
    """`(U^T K0)^-1 U^T`: for each fact, the mix of directions that gives 1 on its own key, and 0 on the others'."""
    directions = directions.double()
    return torch.linalg.solve_ex(directions @ keys.double().T, directions).result.float()


def _gather(runner: Runner, layers: Sequence[_Layer], paths: Sequence[Path], sample: str) -> list[_Moment]:
    paths = sorted(paths, key=lambda path: path.target)  # so that those that begin alike share their tokens
    places = [("activation", layer) for (layer,) in layers]
    totals = [
        torch.zeros(2 * runner.invariants.shape(place), dtype=torch.float64, device=runner.device)
        for place in places
    ]

    def products(batch: Batch) -> list[Tensor]:
        tokens = batch.tokens(
            range(len(own.prompt), len(own.prompt + own.target)) for own in batch.own(paths)
        )
        states = batch.run(record=places).states
        keys = (tokens.of(states[place]).to(runner.device, torch.float32).T for place in places)
        return [linear(each, each) for each in keys]

    whole = [Path(path.prompt + path.target) for path in paths]
    by_batch = run_paths(runner, whole, products, bytes_per_token=token_bytes(runner, unembedded=0, states=4))
    for parts in progress(by_batch, "Reading ordinary text"):
        for total, part in zip(totals, parts, strict=True):
            total += part
    n_tokens = sum(len(path.target) for path in paths)
    return [_Moment(runner.require_finite((total / n_tokens).float())) for total in totals]


_GATHERING = Task("second moments", 1, "Taking second moments", _gather, _Moment, lambda layer, **_: 0)
