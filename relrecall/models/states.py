"""Reading many prompts' states, in padded batches."""

from collections.abc import Collection, Iterator, Sequence
from typing import Literal

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from relrecall.models.runner import Runner
from relrecall.models.running.passes import BATCH_TOKENS, Ids, Pass
from relrecall.models.running.places import every_layer
from relrecall.runs.resources import shrinking

DEVICE_BATCH_TOKENS = 16384


def padded_batches(runner: Runner, lengths: Sequence[int], skipped: int = 0) -> Iterator[range]:
    """Runs of prompts that may be padded on the right, where causal attention never looks.

    Their first `skipped` tokens are not run. A CPU is fastest while activations stay in its cache.
    """
    most_tokens = BATCH_TOKENS if runner.device.type == "cpu" else DEVICE_BATCH_TOKENS
    start = 0
    for place in range(1, len(lengths)):
        longest = max(lengths[start : place + 1])
        # A Hook sees no padding. Nor may padding carry a prompt past a length at which attention changes.
        may_pad = not runner.has_hooks and longest <= runner.window
        if not may_pad or (place + 1 - start) * (longest - skipped) > most_tokens:
            yield range(start, place)
            start = place
    if lengths:
        yield range(start, len(lengths))


def states_of(
    runner: Runner, prompts: Sequence[Ids], sites: Collection[str], mode: Literal["fast", "plain"] = "fast"
) -> Iterator[dict[str, Tensor]]:
    """Each prompt's states by site, [token, layer, ...]. "pattern" is the last token's: [key, layer, head]."""
    places = {site: every_layer(site, runner.n_layers) for site in sites}

    def run(rows: Sequence[int]) -> list[dict[str, Tensor]]:
        ids = pad_sequence([torch.tensor(prompts[row]) for row in rows], batch_first=True)
        states = runner.run(
            Pass(ids, record=[place for site in sites for place in places[site]], mode=mode)
        ).states
        by_prompt: list[dict[str, Tensor]] = [{} for _ in rows]
        for site in sites:
            layers = [states.pop(place).to(runner.device, torch.float32) for place in places[site]]
            for number, length in enumerate(len(prompts[row]) for row in rows):
                own = [
                    state[number, :, length - 1].T if site == "pattern" else state[number] for state in layers
                ]
                by_prompt[number][site] = runner.require_finite(torch.stack(own, dim=1)[:length])
        return by_prompt

    singly = [range(row, row + 1) for row in range(len(prompts))]
    for rows in singly if mode == "plain" else padded_batches(runner, list(map(len, prompts))):
        for part in shrinking(run, rows):
            yield from part
