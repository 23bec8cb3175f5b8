"""Causal tracing as it is defined: one patched forward pass per cell. The oracle, and the fallback."""

from collections.abc import Sequence

import torch
from torch import Tensor

from relrecall.models.runner import Runner
from relrecall.models.running.passes import Patch
from relrecall.models.running.places import Place, every_layer
from relrecall.questions.corruption import Corruption, corrupting
from relrecall.questions.query import Query
from relrecall.questions.scoring import Score, score_target
from relrecall.tracing.engine.restoration import Restoration, Runs


def restoring(
    place: Place, tokens: Sequence[int], states: Tensor, heads: Sequence[int] | None = None
) -> Patch:
    """`states` is [1 or sample, token, width]. With `heads`, one head of each token is replaced."""

    def put_back(state: Tensor) -> Tensor:
        state = state.clone()
        if heads is None:
            state[:, tokens] = states
        else:
            state[:, tokens, heads] = states
        return state

    return Patch(place, put_back)


def trace_plainly(
    runner: Runner, query: Query, corruption: Corruption, again: Corruption, restoration: Restoration
) -> Runs:
    """The target's log-probabilities."""
    site, n_layers, samples = restoration.site, runner.n_layers, len(corruption)
    clean = score_target(runner, query.ids, query.target, record=every_layer(site, n_layers), mode="plain")

    def corrupted_with(change: Corruption, patches: Sequence[Patch], record: Sequence[Place] = ()) -> Score:
        return score_target(
            runner,
            query.ids,
            query.target,
            patches=[corrupting(query.subject_tokens, change), *patches],
            record=record,
            copies=samples,
            mode="plain",
        )

    corrupted = corrupted_with(
        corruption, [], every_layer(restoration.sever, n_layers) if restoration.sever else ()
    )

    def restored(token: int, heads: list[int] | None, centre: int) -> Tensor:
        patches = [restoring(place, [token], state[:, [token]]) for place, state in corrupted.states.items()]
        for layer in restoration.layers(centre, n_layers):
            state = clean.states[site, layer][:, token]
            patches.append(
                restoring((site, layer), [token], state[:, None] if heads is None else state[:, heads], heads)
            )
        return corrupted_with(again, patches).log_probability

    heads: Sequence[list[int] | None] = (
        [[head] for head in range(runner.n_heads)] if restoration.kind == "head" else [None]
    )
    rows = [
        torch.stack([restored(token, head, centre) for centre in range(n_layers)], dim=1)
        for token in restoration.tokens(query)
        for head in heads
    ]
    return Runs(clean.log_probability[0], corrupted.log_probability, torch.stack(rows, dim=1))
