"""Causal tracing where runs cannot be packed, as in a recurrent layer: each cell is a row of a batch."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from relrecall.network.runner import Runner
from relrecall.network.running.passes import Patch
from relrecall.questions.corruption import Noise
from relrecall.questions.engine.batches import Batch, run_after
from relrecall.questions.engine.budget import budget_after, token_bytes
from relrecall.questions.engine.prefixes import Prefix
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
    # Before the subject, a severed run holds what it has anyway, so one row for each sample stands for all.
    first = case.question.subject_tokens[0]
    cells = [cell if cell.token >= first else _Row(cell.sample, 0, None, ()) for cell in cells]
    rows = [cell for cell in dict.fromkeys(cells) if cell.layers or restoration.sever]
    numbers = {row: n_samples + number for number, row in enumerate(rows)}
    places = upload([numbers.get(cell, cell.sample) for cell in cells], runner.device)
    by_sample = [case.paths(case.restored_draw(sample, noise, restoration)) for sample in range(n_samples)]

    opening = case.opening(runner)
    prefix = Prefix(runner, opening, memory_budget=memory_budget)
    budget = budget_after(runner, prefix.length, token_bytes(runner), memory_budget)

    def of_answer(answer: int) -> Runs:
        log_p_clean, clean, log_p_corrupted, held = reference_runs(
            runner, case, answer, noise, restoration, prefix
        )

        def score(batch: Batch) -> Tensor:
            own, scorer = list(enumerate(batch.own(rows))), Scorer.of(batch)
            patches = noise.patches(batch)
            # What stands in the prefix is the same in every run, and needs no holding.
            holding = [
                (number, row.sample, row.token - batch.start)
                for number, row in own
                if row.token >= batch.start
            ]
            patches += [Patch(place, _putting(states, holding)) for place, states in held.items() if holding]
            for layer in sorted({layer for _, row in own for layer in row.layers}):
                restoring = [
                    (number, 0, row.token - batch.start, *([] if row.head is None else [row.head]))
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
        scores = run_after(runner, prefix, paths, score, budget, packed=False)
        table = torch.cat([log_p_corrupted, *scores])[places].view(n_samples, -1, 1 + n_layers)
        return Runs(log_p_clean, log_p_corrupted, restored=table[..., 1:], unrestored=table[..., 0])

    return Runs(*map(torch.stack, zip(*map(of_answer, range(len(by_sample[0]))), strict=True)))


def _putting(states: Tensor, moves: Sequence[tuple[int, ...]]) -> Callable[[Tensor], Tensor]:
    """Each move is a row of the batch, the row of `states` that it takes from, a token and perhaps a head."""
    to_rows, from_rows, *where = upload(moves, states.device).T
    return lambda state: state.index_put((to_rows, *where), states[from_rows, *where])
