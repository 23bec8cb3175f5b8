"""ROME's procedure on the bare Hugging Face GPT-2: one batch per cell, its first row left clean."""

import numpy as np
import torch
from workloads import bare_gpt2

hf = bare_gpt2()
NOISE_STD, SAMPLES, WINDOW = 0.4, 10, 3


def noise(n_subject: int) -> torch.Tensor:
    return torch.from_numpy(
        NOISE_STD * np.random.RandomState(1).randn(SAMPLES, n_subject, hf.config.n_embd)
    ).float()


def run(
    ids: list[int], n_subject: int, token: int = 0, modules: tuple[torch.nn.Module, ...] = ()
) -> tuple[torch.Tensor, torch.Tensor]:
    """The clean and the mean corrupted next-token probabilities, with `modules` restored at `token`."""

    def corrupt(module: torch.nn.Module, args: tuple, embeddings: torch.Tensor) -> None:
        embeddings[1:, :n_subject] += noise(n_subject)

    def restore(module: torch.nn.Module, args: tuple, state: torch.Tensor) -> None:
        state[1:, token] = state[0, token]

    handles = [
        hf.transformer.wte.register_forward_hook(corrupt),
        *(m.register_forward_hook(restore) for m in modules),
    ]
    chances = hf(torch.tensor([ids] * (1 + SAMPLES)), use_cache=False).logits[:, -1].softmax(-1)
    for handle in handles:
        handle.remove()
    return chances[0], chances[1:].mean(0)


def trace(ids: list[int], n_subject: int, kind: str, n_tokens: int, targets: list[int]) -> torch.Tensor:
    """[token, layer, target]; the mlp window is GPT-2's default, 3."""
    blocks = list(hf.transformer.h)
    cells = [
        (block,) if kind == "resid" else tuple(b.mlp for b in blocks[max(0, n - 1) : n + 2])
        for n, block in enumerate(blocks)
    ]
    return torch.stack(
        [
            torch.stack([run(ids, n_subject, token, cell)[1][targets] for cell in cells])
            for token in range(n_tokens)
        ]
    )
