"""Causal tracing as it is defined: one patched forward pass per cell. It is the other paths' oracle."""

from collections.abc import Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from relrecall.network.runner import Runner
from relrecall.network.running.passes import Patch, Path
from relrecall.network.running.places import Place, every_layer
from relrecall.questions.corruption import Noise
from relrecall.questions.engine.batches import Batch
from relrecall.questions.engine.prefixes import Prefix
from relrecall.questions.engine.scoring import Scorer
from relrecall.questions.engine.trees import Tree
from relrecall.tracing.restoring.restoration import Case, Restoration, Runs

States = dict[Place, Tensor]


def trace_plainly(runner: Runner, case: Case, noise: Noise, restoration: Restoration) -> Runs:
    """The case's runs, on the model's device."""
    by_answer = [
        _trace_answer(runner, case, answer, noise, restoration) for answer in range(len(case.paths(None)))
    ]
    return Runs(*map(torch.stack, zip(*by_answer, strict=True)))


def reference_runs(
    runner: Runner,
    case: Case,
    answer: int,
    noise: Noise,
    restoration: Restoration,
    prefix: Prefix | None = None,
) -> tuple[Float[Tensor, ""], States, Float[Tensor, " sample"], States]:
    """Return the clean log-probability and the states to restore; then the corrupted ones and the states to hold.

    The states are those of the tokens after the `prefix`.
    """
    clean = _Samples(runner, [case.paths(None)[answer]], noise, prefix)
    corrupted = _Samples(
        runner, [case.paths(draw)[answer] for draw in range(case.n_samples(noise))], noise, prefix
    )
    log_p_clean, states = clean.run(record=every_layer(restoration.site, runner.n_layers))
    held = every_layer(restoration.sever, runner.n_layers) if restoration.sever else ()
    return log_p_clean[0], states, *corrupted.run(record=held)


def _trace_answer(runner: Runner, case: Case, answer: int, noise: Noise, restoration: Restoration) -> Runs:
    site, n_layers = restoration.site, runner.n_layers
    log_p_clean, clean, log_p_corrupted, held = reference_runs(runner, case, answer, noise, restoration)
    draws = [case.restored_draw(sample, noise, restoration) for sample in range(case.n_samples(noise))]
    corrupted = _Samples(runner, [case.paths(draw)[answer] for draw in draws], noise)

    restored, unrestored = [], []
    for token, head in restoration.rows(case.question, runner.n_heads):
        holds = [_putting(place, states, token) for place, states in held.items()]
        unrestored.append(corrupted.run(holds)[0] if holds else log_p_corrupted)
        for centre in range(n_layers):
            layers = restoration.layers(centre, n_layers)
            patches = [_putting((site, layer), clean[site, layer], token, head) for layer in layers]
            restored.append(corrupted.run([*holds, *patches])[0])
    by_cell = torch.stack(restored, dim=1).unflatten(1, (-1, n_layers))
    return Runs(log_p_clean, log_p_corrupted, by_cell, torch.stack(unrestored, dim=1))


class _Samples:
    """Whole paths of one length, each a row."""

    def __init__(
        self, runner: Runner, paths: Sequence[Path], noise: Noise, prefix: Prefix | None = None
    ) -> None:
        trees = [Tree(runner, [path], prefix.length if prefix else 0) for path in paths]
        self._batch = Batch(runner, trees, prefix, packed=False, fast=False)
        self._scorer = Scorer.of(self._batch)
        self._noise = noise.patches(self._batch)

    def run(
        self, patches: Sequence[Patch] = (), record: Sequence[Place] = ()
    ) -> tuple[Float[Tensor, " sample"], States]:
        """The targets' log-probabilities, and the recorded states."""
        logits, states = self._batch.run([*self._noise, *patches], record, self._scorer.logits_at)
        return self._scorer.by_token(logits.log_softmax(-1)).sum(1), states


def _putting(place: Place, states: Tensor, token: int, head: int | None = None) -> Patch:
    """The patch that puts another run's `states` at one token, or at one head of it."""
    where = (slice(None), token) if head is None else (slice(None), token, head)

    def put(state: Tensor) -> Tensor:
        state = state.clone()
        state[where] = states[where]
        return state

    return Patch(place, put)
