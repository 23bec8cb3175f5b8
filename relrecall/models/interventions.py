"""Many different patches at one prompt's last token, as one batch."""

import functools
from collections.abc import Mapping, Sequence

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from relrecall.models.model import Model, Past, Place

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

    scores, wins = [], []
    n_variants = len(next(iter(patches.values()))[0])
    for rows in torch.arange(n_variants).split(max(1, min(256, BATCH_TOKENS // len(ids)))):
        hooks = {place: functools.partial(patch, where[rows], new) for place, (where, new) in patches.items()}
        logits = model._run([ids] * len(rows), hooks, past=past, logits_at=range(-len(target), 0))
        scores.append(logits.log_softmax(-1)[:, range(len(target)), target].sum(1).cpu())
        wins.append((logits.argmax(-1).cpu() == torch.tensor(target)).all(1))
    return torch.cat(scores), torch.cat(wins)
