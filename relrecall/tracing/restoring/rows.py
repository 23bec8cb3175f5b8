"""Causal tracing where runs cannot be packed, as in a recurrent layer: each cell is a row of a batch."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from relrecall.network.runner import Runner
from relrecall.network.running.passes import Patch
from relrecall.questions.corruption import Noise
from relrecall.questions.engine.batches import Batch, run_paths
from relrecall.questions.engine.scoring import Scorer
from relrecall.runs.transfers import upload
from relrecall.tracing.restoring.plain import reference_runs
from relrecall.tracing.restoring.restoration import Case, Restoration, Runs


class _Row(NamedTuple):
    sample: int
    token: int
    head: int | None
    layers: Sequence[int]  # those that are restored


def trace_in_rows(
    runner: Runner, case: Case, noise: Noise, restoration: Restoration, memory_budget: float | None
) -> Runs:
    """Return the case's runs, on the model's device."""
    n_layers, n_samples = runner.n_layers, case.n_samples(noise)
    existing = runner.attention_layers if restoration.kind == "head" else range(n_layers)
    windows = [
        tuple(filter(existing.__contains__, restoration.layers(centre, n_layers)))
        for centre in range(n_layers)
    ]
    # A token before the subject is the same in both runs, so restoring it changes nothing.
    cells = [
        _Row(sample, token, head, layers if token >= case.question.subject_tokens[0] else ())
        for sample in range(n_samples)
        for token, head in restoration.rows(case.question, runner.n_heads)
        for layers in [(), *windows]
    ]
    rows = [cell for cell in dict.fromkeys(cells) if cell.layers or restoration.sever]
    numbers = {row: n_samples + number for number, row in enumerate(rows)}
    places = upload([numbers.get(cell, cell.sample) for cell in cells], runner.device)
    by_sample = [case.paths(case.restored_draw(sample, noise, restoration)) for sample in range(n_samples)]

    def of_answer(answer: int) -> Runs:
        log_p_clean, clean, log_p_corrupted, held = reference_runs(runner, case, answer, noise, restoration)

        def score(batch: Batch) -> Tensor:
            own, scorer = list(enumerate(batch.own(rows))), Scorer.of(batch)
            patches = noise.patches(batch)
            holding = [(number, row.sample, row.token) for number, row in own]
            patches += [Patch(place, _putting(states, holding)) for place, states in held.items()]
            for layer in sorted({layer for _, row in own for layer in row.layers}):
                restoring = [
                    (number, 0, row.token, *([] if row.head is None else [row.head]))
                    for number, row in own
                    if layer in row.layers
                ]
                patches.append(
                    Patch((restoration.site, layer), _putting(clean[restoration.site, layer], restoring))
                )
            return scorer.by_token(batch.run(patches, logits_at=scorer.logits_at).logits.log_softmax(-1)).sum(
                1
            )

        paths = [by_sample[row.sample][answer] for row in rows]
        scores = run_paths(runner, paths, score, pack=False, memory_budget=memory_budget)
        table = torch.cat([log_p_corrupted, *scores])[places].view(n_samples, -1, 1 + n_layers)
        return Runs(log_p_clean, log_p_corrupted, restored=table[..., 1:], unrestored=table[..., 0])

    return Runs(*map(torch.stack, zip(*map(of_answer, range(len(by_sample[0]))), strict=True)))


def _putting(states: Tensor, moves: Sequence[tuple[int, ...]]) -> Callable[[Tensor], Tensor]:
    """Each move is a row of the batch, the row of `states` that it takes from, a token and perhaps a head."""
    to_rows, from_rows, *where = upload(moves, states.device).T
    return lambda state: state.index_put((to_rows, *where), states[from_rows, *where])
