"""Severed traces, head traces, other measures and a second prompt, against one pass per cell on the bare GPT-2."""

import functools
from collections.abc import Callable
from contextlib import ExitStack

import numpy as np
import torch
from loops import NOISE_STD, SAMPLES, hf
from measuring import agree, compare, timed
from torch import Tensor
from workloads import sized, tracing_model

import relrecall as rr

PROMPT, SUBJECT = "The Space Needle is in the city of", "The Space Needle"
SECOND = PROMPT.replace("Space", sized("Golden", "Spice"))
model, blocks = tracing_model(), list(hf.transformer.h)
fast = functools.partial(
    rr.trace, model, PROMPT, subject=SUBJECT, noise_std=NOISE_STD, bos=False, cache=False
)
first, ids = fast(), list(model.tokenizer.encode(PROMPT, bos=False).ids)
(target,), n_subject = first.target_ids, first.subject_range[1]
Hooks = dict[torch.nn.Module, Callable]


def log_probabilities(rows: list[list[int]], outputs: Hooks, inputs: Hooks | None = None) -> Tensor:
    """The target's, in each row but the first, which is the clean one."""
    with ExitStack() as hooks:
        for module, change in outputs.items():
            hooks.enter_context(module.register_forward_hook(lambda _, __, state, f=change: f(state)))
        for module, change in (inputs or {}).items():
            hooks.enter_context(module.register_forward_pre_hook(lambda _, args, f=change: f(args[0])))
        return hf(torch.tensor(rows), use_cache=False).logits[1:, -1].log_softmax(-1)[:, target]


def noised(outputs: Hooks, inputs: Hooks | None = None, draw: int = 0) -> Tensor:
    draws = NOISE_STD * np.random.RandomState(1).randn(draw + 1, SAMPLES, n_subject, hf.config.n_embd)

    def corrupt(embeddings: Tensor) -> None:
        embeddings[1:, :n_subject] += torch.from_numpy(draws[draw]).float()

    return log_probabilities([ids] * (1 + SAMPLES), {hf.transformer.wte: corrupt} | outputs, inputs)


def restore(token: int, units: slice, state: Tensor) -> None:
    state[1:, token, units] = state[0, token, units]


def each_cell(cell: Callable[[int, Hooks], Tensor]) -> Tensor:
    restoring = [functools.partial(restore, token, slice(None)) for token in range(len(ids))]
    return torch.tensor([[cell(token, {b: put}) for b in blocks] for token, put in enumerate(restoring)])


def severed() -> Tensor:
    """The corrupted MLP outputs are recorded once; ROME's code does so for every cell."""
    held: dict[torch.nn.Module, Tensor] = {}
    noised({block.mlp: functools.partial(held.__setitem__, block.mlp) for block in blocks})

    def hold(token: int, recorded: Tensor, state: Tensor) -> None:
        state[1:, token] = recorded[1:, token]

    def cell(token: int, restored: Hooks) -> Tensor:
        holding = {mlp: functools.partial(hold, token, recorded) for mlp, recorded in held.items()}
        return noised(holding | restored, draw=1).exp().mean()

    return each_cell(cell)


def heads() -> Tensor:
    starts = range(0, hf.config.n_embd, model.d_head)
    restoring = [functools.partial(restore, -1, slice(start, start + model.d_head)) for start in starts]
    return torch.tensor(
        [[noised({}, {b.attn.c_proj: put}).exp().mean() for put in restoring] for b in blocks]
    )


def in_log_probability() -> Tensor:
    return each_cell(lambda _, restored: noised(restored).mean()) - noised({}).mean()


def with_a_second_prompt() -> Tensor:
    rows = [ids, list(model.tokenizer.encode(SECOND, bos=False).ids)]
    return each_cell(lambda _, restored: log_probabilities(rows, restored).exp().mean())


noised({})
for work, plain, quick, limit in (
    ("severed trace", severed, lambda: fast(sever="mlp").p_restored, 1e-5),
    ("head trace", heads, lambda: fast(kind="head").p_restored, 1e-5),
    ("log_prob trace", in_log_probability, lambda: fast(measure="log_prob").indirect_effect, 1e-3),
    (
        "second prompt",
        with_a_second_prompt,
        lambda: rr.trace(model, PROMPT, corrupted_prompt=SECOND, bos=False, cache=False).p_restored,
        1e-4,
    ),
):
    (slow, expected), (seconds, found) = timed(plain), timed(quick)
    compare(work, slow, seconds, None, agree(found, expected, limit))
