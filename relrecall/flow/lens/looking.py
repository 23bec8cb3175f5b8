"""Reading residuals through the model's final norm and unembedding."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

from relrecall.flow.lens.logit_lens_result import SUBLAYERS
from relrecall.models.verbs import unembedded
from relrecall.network.runner import Runner
from relrecall.network.running.places import every_layer
from relrecall.network.running.weights import Unembedding
from relrecall.questions.engine.batches import Batch, run_paths, to_read_at
from relrecall.questions.engine.budget import budget_of, token_bytes
from relrecall.questions.engine.scoring import Scorer, padded, rank_of
from relrecall.questions.question import Question
from relrecall.questions.resuming import Run, Task
from relrecall.runs.transfers import upload


class Looking(NamedTuple):
    """Some positions of a question, and as many tokens to look for at each."""

    question: Question
    positions: Sequence[int]
    tokens: Sequence[Sequence[int]]

    @property
    def cache_key(self) -> object:
        return self.question.cache_key, list(self.positions), self.tokens


class Sightings(NamedTuple):
    """What one `Looking` finds.

    Attributes:
        log_probabilities: Of the tokens that are looked for.
        ranks: Of those.
        top_tokens: The likeliest first.
        sublayer_tops: The top token of each sublayer's output at the question's last token, with no norm.
        whole_log_probability: The model's own, of the whole target.
    """

    log_probabilities: Float[Tensor, "position layer token"]
    ranks: Int[Tensor, "position layer token"]
    top_tokens: Int[Tensor, "position layer top"]
    sublayer_tops: Int[Tensor, "sublayer layer"]
    whole_log_probability: Float[Tensor, ""]


def look(
    run: Run, lookings: Sequence[Looking], top: int, *, sublayers: bool = False, fast: bool = True
) -> list[Sightings]:
    """Unless `sublayers`, their tops have no rows."""
    run.runner.require("unembedding", "The logit lens")
    return run.map(_LENS, lookings, top=min(top, run.runner.vocabulary), sublayers=sublayers, fast=fast)


def _look(
    runner: Runner, lookings: Sequence[Looking], top: int, sublayers: bool, fast: bool
) -> list[Sightings]:
    sites = ["resid", *(SUBLAYERS if sublayers else ())]

    def read(batch: Batch) -> list[Sightings]:
        own, scorer = batch.own(lookings), Scorer.of(batch)
        wanted = {"resid": [each.positions for each in own]}
        wanted |= {site: [[each.question.last] for each in own] for site in sites[1:]}
        states, logits = batch.read_at(wanted, scorer.logits_at)
        by_position = padded([tokens for each in own for tokens in each.tokens], 0)
        sought = upload(by_position.repeat_interleave(runner.n_layers, dim=0), runner.device)

        def measure(logits: Tensor, rows: slice) -> tuple[Tensor, Tensor, Tensor]:
            ranks = torch.stack([rank_of(logits, tokens) for tokens in sought[rows].T], dim=1)
            return (
                logits.gather(1, sought[rows]) - logits.logsumexp(1, keepdim=True),
                ranks,
                logits.topk(top).indices,
            )

        measured = zip(*unembedded(runner, states.pop("resid").flatten(0, 1), measure), strict=True)
        sizes = [len(each.positions) for each in own]
        found = (torch.cat(parts).unflatten(0, (-1, runner.n_layers)).split(sizes) for parts in measured)
        tops = (
            _sublayer_tops(runner, list(states.values())) if sublayers else sought.new_zeros(len(own), 0, 0)
        )
        wholes = scorer.by_token(logits.log_softmax(-1)).sum(1)
        return [
            Sightings(log_probabilities[..., : len(each.tokens[0])], ranks[..., : len(each.tokens[0])], *rest)
            for each, log_probabilities, ranks, *rest in zip(own, *found, tops, wholes, strict=True)
        ]

    paths = [each.question.path() for each in lookings]
    places = [place for site in sites for place in every_layer(site, runner.n_layers)]
    firsts, recorded = to_read_at(paths, [[*each.positions, each.question.last] for each in lookings], places)
    by_batch = run_paths(
        runner,
        paths,
        read,
        read_from=firsts,
        record_prefix=recorded,
        fast=fast,
        bytes_per_token=token_bytes(runner, states=1),
    )
    return [sightings for part in by_batch for sightings in part]


def _sublayer_tops(runner: Runner, outputs: Sequence[Tensor]) -> Int[Tensor, "question sublayer layer"]:
    stacked, unembedding = torch.stack(list(outputs), dim=1), Unembedding(runner.network)
    at_once = max(1, budget_of(runner, token_bytes(runner)).tokens)
    tops = [unembedding.project(rows).argmax(1) for rows in stacked.flatten(0, 2).split(at_once)]
    return torch.cat(tops).view(stacked.shape[:3])


_LENS = Task(
    "lens",
    1,
    "Reading the lens",
    _look,
    Sightings,
    lambda each, **_: len(each.question.ids) + len(each.positions),
)
