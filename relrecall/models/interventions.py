"""Many different patches at one prompt's last token, as one batch."""

import functools
from collections.abc import Mapping, Sequence

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from relrecall.models.model import Model, Past, Place
from relrecall.runs.resources import shrinking

BATCH_TOKENS = 1024
Patches = Mapping[Place, tuple[Tensor, Tensor]]  # where, [variant] or [variant, head]; and the new state


def score_patches(
    model: Model, prompt: Sequence[int], target: Sequence[int], patches: Patches
) -> tuple[Float[Tensor, " variant"], Bool[Tensor, " variant"]]:
    """Each variant's log-probability of `target`, and whether greedy decoding would give it."""
    model._abilities.require("patches", "a patched state does not take effect")
    ids, past = [*prompt, *target[:-1]], None
    if len(prompt) > 1 and model._abilities.holds("prefix"):
        past, ids = Past(), ids[len(prompt) - 1 :]
        model._run([prompt[:-1]], past=past)

    def patch(where: Tensor, new: Tensor, state: Tensor) -> Tensor:
        state = state.clone()
        state[:, -len(target)] = torch.where(
            where.to(state.device)[..., None], new.to(state), state[:, -len(target)]
        )
        return state

    def run(rows: Sequence[int]) -> tuple[Tensor, Tensor]:
        hooks = {at: functools.partial(patch, where[list(rows)], new) for at, (where, new) in patches.items()}
        logits = model._run([ids] * len(rows), hooks, past=past, logits_at=range(-len(target), 0))
        wins = (logits.argmax(-1).cpu() == torch.tensor(target)).all(1)
        return logits.log_softmax(-1)[:, range(len(target)), target].sum(1).cpu(), wins

    variants, step = range(len(next(iter(patches.values()))[0])), max(1, min(256, BATCH_TOKENS // len(ids)))
    parts = [part for start in variants[::step] for part in shrinking(run, variants[start : start + step])]
    return torch.cat([scores for scores, _ in parts]), torch.cat([wins for _, wins in parts])
