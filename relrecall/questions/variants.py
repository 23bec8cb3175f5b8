"""Many different patches at one prompt's last token, as one batch."""

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from relrecall.models.runner import Runner
from relrecall.models.running.passes import BATCH_TOKENS, Pass, Past, Patch, Shortcuts
from relrecall.models.running.places import Place
from relrecall.questions.scoring import Score, score_target
from relrecall.runs.resources import batches, shrinking

MAX_BATCH = 256


class Replacement(NamedTuple):
    """A new state for the last token, and which variants (and heads, for `z`) get it."""

    where: Bool[Tensor, "variant *head"]
    state: Float[Tensor, "..."]  # [*head, width], or [variant, *head, width] if each has its own

    def of_variants(self, variants: list[int]) -> "Replacement":
        has_own_states = self.state.ndim > self.where.ndim
        return Replacement(self.where[variants], self.state[variants] if has_own_states else self.state)


def score_variants(
    runner: Runner, prompt: Sequence[int], target: Sequence[int], replacements: Mapping[Place, Replacement]
) -> Score:
    """The target's score under each variant. Only the last token differs, so the rest runs once."""
    runner.require("patches")
    unread, past = prompt, None
    if len(prompt) > 1 and runner.can_reuse_prefix(len(prompt) + len(target)):
        unread, past = prompt[-1:], Past()
        runner.run(Pass([prompt[:-1]], shortcuts=Shortcuts(past)))
        past.freeze()

    def run(variants: Sequence[int]) -> Score:
        patches = [
            Patch(
                place, functools.partial(_replace, len(unread) - 1, *replacement.of_variants(list(variants)))
            )
            for place, replacement in replacements.items()
        ]
        return score_target(runner, unread, target, patches=patches, copies=len(variants), past=past)

    n_variants = len(next(iter(replacements.values())).where)
    batch_size = min(MAX_BATCH, max(1, BATCH_TOKENS // (len(unread) + len(target) - 1)))
    parts = [part for variants in batches(range(n_variants), batch_size) for part in shrinking(run, variants)]
    return Score(
        log_probability=torch.cat([part.log_probability for part in parts]),
        is_greedy=torch.cat([part.is_greedy for part in parts]),
        states={},
    )


def _replace(token: int, where: Tensor, new: Tensor, state: Tensor) -> Tensor:
    state = state.clone()
    state[:, token] = torch.where(where.to(state.device)[..., None], new.to(state), state[:, token])
    return state
