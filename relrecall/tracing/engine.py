"""Choosing between the fast and the plain path, for any set of prompts."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from relrecall.errors import RelrecallError, require_count
from relrecall.models.model import Model
from relrecall.runs.resources import shrinking
from relrecall.tracing.corruption import Corruption, noise
from relrecall.tracing.fast import trace_fast
from relrecall.tracing.plain import Probabilities, Restoration, corrupting, trace_plainly
from relrecall.tracing.query import Query
from relrecall.tracing.tree import Tree

MEMORY_BUDGET = 2e9
MAX_TREE_TOKENS = 256


@dataclass(frozen=True)
class Noise:
    noise_std: float
    samples: int
    seed: int

    def __post_init__(self) -> None:
        require_count(samples=self.samples)
        require_count(0, seed=self.seed)
        if self.seed >= 2**32:
            raise RelrecallError(f"seed must be under 2**32, not {self.seed}.")

    def draw(self, model: Model, query: Query) -> Corruption:
        return noise(model, query.n_subject, self.noise_std, self.samples, self.seed)


def run_traces(
    model: Model,
    queries: Sequence[Query],
    corruption: Corruption,
    restoration: Restoration,
    budget: float,
    fast: bool = True,
) -> list[Probabilities]:
    """Trace prompts whose subjects have equally many tokens."""
    model._abilities.require("patches", "a patched state does not take effect")
    if (
        fast
        and can_pack(model, queries)
        and (restoration.kind != "mlp" or model._abilities.holds("additive"))
    ):
        return trace_fast(model, queries, corruption, restoration, budget)
    return [trace_plainly(model, query, corruption, restoration) for query in queries]


def next_token_probabilities(
    model: Model, queries: Sequence[Query], corruption: Corruption
) -> Float[Tensor, "run query vocab"]:
    """The clean run, then each corrupted one. One pass scores every single-token target."""
    model._abilities.require("patches", "a patched state does not take effect")

    def run(rows: Sequence[int]) -> Tensor:
        own = with_clean[list(rows)]
        if can_pack(model, queries):
            tree = Tree(queries)
            ends = [path[-1] for path in tree.paths]
            ids, hooks = tree.ids.expand(len(own), -1), tree.corrupting(own)
            return model._run(
                ids, hooks, logits_at=ends, positions=tree.positions, visible=tree.sees
            ).softmax(-1)
        each = (
            model._run([q.ids] * len(own), corrupting(range(*q.subject), own), logits_at=[-1])
            for q in queries
        )
        return torch.cat(list(each), dim=1).softmax(-1)

    with_clean = torch.cat([torch.zeros_like(corruption[:1]), corruption])
    return torch.cat(list(shrinking(run, range(len(with_clean))))).cpu()


def sharing_groups(queries: Sequence[Query]) -> Iterator[list[int]]:
    """Places of prompts that can run as one tree: one noise draw fits them, and it stays small."""
    groups: dict[int, list[list[int]]] = defaultdict(lambda: [[]])
    for place, query in enumerate(queries):
        own = groups[query.n_subject]
        if own[-1] and sum(len(queries[each].ids) for each in own[-1]) + len(query.ids) > MAX_TREE_TOKENS:
            own.append([])
        own[-1].append(place)
    return (group for own in groups.values() for group in own)


def can_pack(model: Model, queries: Sequence[Query]) -> bool:
    longest = max(len(query.ids + query.target[:-1]) for query in queries)
    return model._abilities.holds("packing") and longest <= model._abilities.window
