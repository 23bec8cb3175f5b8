"""The one way to score a target: the product of its tokens' probabilities, each given those before it."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from relrecall.models.runner import Runner
from relrecall.models.running.passes import Pass, Past, Patch, Shortcuts
from relrecall.models.running.places import Place


class Score(NamedTuple):
    log_probability: Float[Tensor, " batch"]
    is_greedy: Bool[Tensor, " batch"]  # whether greedy decoding would give the target
    states: dict[Place, Tensor]


def token_log_probabilities(
    logits: Float[Tensor, "batch kept vocab"], places: Sequence[int] | Tensor, tokens: Sequence[int] | Tensor
) -> Float[Tensor, "batch scored"]:
    """The log-probability of each of `tokens`, at its place among the kept positions."""
    return logits.log_softmax(-1)[:, places, tokens]


def score_target(
    runner: Runner,
    prompt: Sequence[int],
    target: Sequence[int],
    *,
    patches: Sequence[Patch] = (),
    record: Sequence[Place] = (),
    copies: int = 1,
    past: Past | None = None,
    mode: Literal["fast", "plain"] = "fast",
) -> Score:
    """Run `copies` of the prompt and its target. With a `past`, `prompt` is what follows that."""
    ids = [*prompt, *target[:-1]]
    step = Pass([ids] * copies, patches, record, range(-len(target), 0), Shortcuts(past), mode)
    logits, states = runner.run(step)
    by_token = token_log_probabilities(logits, range(len(target)), list(target))
    is_greedy = (logits.argmax(-1).cpu() == torch.tensor(target)).all(1)
    return Score(by_token.sum(1).cpu(), is_greedy, states)


def top_prediction(runner: Runner, prompt: Sequence[int]) -> int:
    return int(runner.run(Pass([prompt], logits_at=[-1])).logits.argmax())
