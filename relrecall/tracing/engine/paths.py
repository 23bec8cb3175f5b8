"""Choosing between the fast and the plain path, for any set of prompts."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from relrecall.errors import RelrecallError
from relrecall.models.runner import Runner
from relrecall.models.running.passes import Pass, Shortcuts
from relrecall.questions.corruption import Corruption, corrupting, with_clean_run
from relrecall.questions.query import Query
from relrecall.runs.resources import shrinking
from relrecall.tracing.engine.fast import trace_fast
from relrecall.tracing.engine.packs import widest_pack
from relrecall.tracing.engine.plain import trace_plainly
from relrecall.tracing.engine.restoration import Restoration, Runs
from relrecall.tracing.engine.tree import Tree

MEMORY_BUDGET = 2e9
MAX_TREE_TOKENS = 256


def run_traces(
    runner: Runner,
    queries: Sequence[Query],
    corruption: Corruption,
    restoration: Restoration,
    budget: float,
    *,
    fast: bool = True,
    again: Corruption | None = None,
) -> list[Runs]:
    """The targets' log-probabilities, for prompts whose subjects have equally many tokens.

    A severed trace takes the states that it holds from `corruption`, and restores under `again`, if that is given.
    """
    again = corruption if again is None or not restoration.sever else again
    runner.require("patches", "Tracing")
    if restoration.kind == "head" and not runner.invariants.takes_effect(("z", 0)):
        raise RelrecallError(f"{runner.name} ignores changes to its heads' outputs. Use kind='attn'.")
    can_skip_first_block = restoration.kind != "mlp" or runner.holds("additive")
    if fast and can_skip_first_block and can_pack(runner, queries):
        return trace_fast(runner, queries, corruption, again, restoration, budget)
    return [trace_plainly(runner, query, corruption, again, restoration) for query in queries]


def next_token_logits(
    runner: Runner, queries: Sequence[Query], corruption: Corruption
) -> Float[Tensor, "run query vocab"]:
    """The clean run, then each corrupted one. They score every target of one token."""
    runner.require("patches", "Tracing")
    runs = with_clean_run(corruption)

    def run_as_tree(rows: Sequence[int]) -> Tensor:
        tree = Tree(queries)
        patches, ends = [tree.corrupting(runs[list(rows)])], [path[-1] for path in tree.paths]
        step = Pass(
            tree.ids.expand(len(rows), -1), patches, logits_at=ends, shortcuts=Shortcuts(packing=tree.packing)
        )
        return runner.run(step).logits

    def run_one_by_one(rows: Sequence[int]) -> Tensor:
        logits = []
        for query in queries:
            patches = [corrupting(query.subject_tokens, runs[list(rows)])]
            logits.append(runner.run(Pass([query.ids] * len(rows), patches, logits_at=[-1])).logits)
        return torch.cat(logits, dim=1)

    run = run_as_tree if can_pack(runner, queries) else run_one_by_one
    return torch.cat(list(shrinking(run, range(len(runs)))))


def sharing_groups(queries: Sequence[Query]) -> list[list[int]]:
    """Places of prompts that can run as one tree: one noise draw fits them, and it stays small."""
    by_subject_length: dict[int, list[list[int]]] = defaultdict(lambda: [[]])
    for place, query in enumerate(queries):
        groups = by_subject_length[query.n_subject]
        tokens = sum(len(queries[member].ids) for member in groups[-1])
        if tokens and tokens + len(query.ids) > MAX_TREE_TOKENS:
            groups.append([])
        groups[-1].append(place)
    return [group for groups in by_subject_length.values() for group in groups]


def can_pack(runner: Runner, queries: Sequence[Query]) -> bool:
    lengths = [len(query.ids + query.target[:-1]) for query in queries]
    most_keys = sum(lengths) + max(sum(lengths), widest_pack(runner))
    return runner.can_pack(max(lengths), most_keys)
