"""A relation's circuit: the heads that extract its answers, chosen on some facts and tested on others."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
import xxhash
from jaxtyping import Bool, Float
from torch import Tensor

from relrecall.datasets.fact_sources import FactsLike
from relrecall.errors import RelrecallError, require_choice, require_count, warn
from relrecall.flow.circuit.mean_ablation import MeanAblation, Means
from relrecall.flow.circuit.result import CHOOSING, FEWEST_SUBJECTS, TESTING, UNUSED, Circuit, obstacles
from relrecall.knowledge_scores.asking import known_without_copying
from relrecall.models.analysis import analysis
from relrecall.models.load import ModelLike, load_model
from relrecall.models.model import runner_of
from relrecall.network.running.tokenizer import Bos
from relrecall.options import NotGiven
from relrecall.options.general import MentionOptions, PathOptions, RunningOptions
from relrecall.options.recall import CircuitOptions, ContextOptions
from relrecall.probing.explaining.probe import Probe
from relrecall.probing.explaining.read_heads import heads_read_by
from relrecall.questions.asking import ask_facts
from relrecall.questions.framing import Chat, Framing, Occurrence
from relrecall.questions.head_sets import (
    GivenHeads,
    Heads,
    all_heads,
    given_heads,
    head_counts,
    head_mask,
    ranked,
    with_random_sets,
)
from relrecall.questions.question import Question
from relrecall.questions.resuming import Run
from relrecall.runs.jobs import Client

USUAL_MOST_HEADS = 8
Rows = dict[str, list[int]]  # by relation, places among the questions


@analysis(ContextOptions, CircuitOptions, MentionOptions, RunningOptions, PathOptions)
def circuit(
    model: ModelLike,
    facts: FactsLike,
    *,
    heads: GivenHeads | Probe | None = CircuitOptions.heads,
    counts: Sequence[int] | None = CircuitOptions.counts,
    mean_over: str = CircuitOptions.mean_over,
    only_known: bool = CircuitOptions.only_known,
    random_sets: int = CircuitOptions.random_sets,
    seed: int = CircuitOptions.seed,
    context: bool = ContextOptions.context,
    bos: Bos | NotGiven = MentionOptions.bos,
    chat: Chat | NotGiven = MentionOptions.chat,
    occurrence: Occurrence = MentionOptions.occurrence,
    fast: bool = PathOptions.fast,
    cache: bool = RunningOptions.cache,
    client: Client | None = RunningOptions.client,
) -> Circuit:
    """Choose each relation's heads on half of its known facts, and test on the rest if they suffice and are needed.

    Args:
        model: A `Model`, or anything that `load_model` takes.
        facts: `Facts`, or anything that `load_facts` takes. Each is asked in its own prompt or its first template.
    """
    require_count(0, seed=seed)
    require_count(random_sets=random_sets)
    require_choice("mean_over", mean_over, ("relation", "all"))
    model = load_model(model)
    runner = runner_of(model)
    runner.require("patches", "A circuit")
    runner.warn_of_rounding("shares")
    run = Run(runner, cache, client)
    framing = Framing.of(runner, bos, chat, occurrence, context)
    asked = ask_facts(runner, framing, facts)
    table = asked.table(runner).assign(token=asked.tokens_read(runner))
    if only_known:
        table["known"] = known_without_copying(run, asked.questions, fast=fast)
    table["half"] = _halves(table, seed)
    choosing, testing = (_rows(table, half) for half in (CHOOSING, TESTING))

    given: dict[str, Heads] = {}
    if isinstance(heads, Probe):
        given = heads_read_by(
            heads, model, run, [asked.questions[row] for own in choosing.values() for row in own]
        )
    elif heads is not None:
        given = given_heads(runner, heads, list(choosing))
    available = min(map(len, given.values() or [all_heads(runner)]))
    are_listed = bool(given) and not isinstance(heads, Probe)
    if are_listed and counts is None and any(len(own) > available for own in given.values()):
        warn(f"The lists of heads differ in length, so only the first {available} of each are tested.")
    counts = head_counts(counts, available, USUAL_MOST_HEADS, are_given=are_listed)

    questions = {relation: [asked.questions[row] for row in rows] for relation, rows in choosing.items()}
    ablations = {relation: MeanAblation(run, own, fast=fast) for relation, own in questions.items()}
    if mean_over == "all":
        pooled = [question for own in questions.values() for question in own]
        means = dict.fromkeys(questions, MeanAblation(run, pooled, fast=fast).means())
    else:
        means = {relation: own.means() for relation, own in ablations.items()}
    drops = {
        relation: own.single_head_drops(means[relation]).mean(0).float()
        for relation, own in ablations.items()
    }
    found = {relation: ranked(runner, by_head) for relation, by_head in drops.items()}
    chosen = given or found

    scores = []
    for relation, rows in testing.items():
        others = {("borrowed", source): order for source, order in chosen.items() if source != relation}
        others |= {("search", relation): found[relation]} if given else {}
        generator = np.random.default_rng([seed, xxhash.xxh32_intdigest(relation.encode())])
        test = _Test(run, means[relation], chosen[relation], others, counts, random_sets, generator)
        scores.append(test.scores(relation, {row: asked.questions[row] for row in rows}, fast=fast))
    origin = "probe" if isinstance(heads, Probe) else "given" if given else "search"
    result = Circuit(
        settings=asked.settings
        | {"heads": origin, "counts": counts, "mean_over": mean_over, "only_known": only_known}
        | {"random_sets": random_sets, "seed": seed}
        | ({"probe": heads.settings} if isinstance(heads, Probe) else {}),
        facts=table,
        heads=_listed(chosen, drops, counts[-1]),
        found=_listed(found, drops, counts[-1]),
        drops=drops,
        scores=pd.concat(scores, ignore_index=True),
    )
    for obstacle in obstacles(result):
        warn(obstacle)
    return result


def _halves(table: pd.DataFrame, seed: int) -> pd.Series:
    """Each fact's half. It does not depend on the facts' order, nor on which other relations are there."""
    usable = table[table["known"]] if "known" in table else table
    halves = pd.Series(UNUSED, table.index)
    for _, own in usable.groupby("relation")["subject"]:
        subjects = sorted(set(own), key=lambda name: xxhash.xxh3_64_intdigest(f"{seed} {name}".encode()))
        if len(subjects) >= FEWEST_SUBJECTS:
            halves[own.index] = np.where(own.isin(subjects[: len(subjects) // 2]), CHOOSING, TESTING)
    if (halves == UNUSED).all():
        most = max(usable.groupby("relation")["subject"].nunique(), default=0)
        fix = "Add facts"
        if len(usable) < len(table):
            fix = (
                f"The model says the object, and cannot copy it, for {len(usable)} of these {len(table)} facts. Add "
                "facts, try another template, or pass only_known=False (--all-facts)"
            )
        raise RelrecallError(
            f"There are too few known facts: a circuit needs those of {FEWEST_SUBJECTS} subjects in one relation, "
            f"and none has more than {most}. {fix}."
        )
    return halves


def _rows(table: pd.DataFrame, half: str) -> Rows:
    by_relation = table.groupby("relation", sort=False)["half"]
    return {str(relation): list(own.index[own == half]) for relation, own in by_relation if half in set(own)}


class _Test(NamedTuple):
    """One relation's test of its own heads, of random ones, and of `others` by their kind and their source."""

    run: Run
    means: Means
    order: Heads
    others: dict[tuple[str, str], Heads]
    counts: list[int]
    random_sets: int
    generator: np.random.Generator

    def scores(self, relation: str, questions: dict[int, Question], *, fast: bool) -> pd.DataFrame:
        """Its rows of `Circuit.scores`."""
        replaced = torch.stack([self._replaced() for _ in questions])
        scores = (
            MeanAblation(self.run, list(questions.values()), fast=fast).scores(self.means, replaced).numpy()
        )
        (all_kept, none_kept), n_random = scores[:, :2].T, self.random_sets
        own, random, others = np.split(
            scores[:, 2:].reshape(len(questions), 2, len(self.counts), -1), [1, 1 + n_random], -1
        )
        by_set = np.concatenate([own, random.mean(-1, keepdims=True), others], axis=-1)
        kinds = [("chosen", relation), ("random", relation), *self.others]
        rows = [
            (fact, count, *kind, all_kept[row], none_kept[row], *by_set[row, :, step, place])
            for place, kind in enumerate(kinds)
            for step, count in enumerate(self.counts)
            for row, fact in enumerate(questions)
        ]
        return pd.DataFrame(
            rows, columns=["fact", "heads", "set", "source", "all_kept", "none_kept", "alone", "without"]
        )

    def _replaced(self) -> Bool[Tensor, "variant layer head"]:
        """No head; every head; for each count and set, all the others; and for each count and set, its own."""
        runner = self.run.runner
        own = with_random_sets(runner, self.order, self.counts, self.random_sets, self.generator)
        others = [head_mask(runner, order[:count]) for count in self.counts for order in self.others.values()]
        of_others = torch.from_numpy(np.array(others, dtype=bool)).view(
            len(own), len(self.others), *own.shape[2:]
        )
        sets = torch.cat([own, of_others], dim=1).flatten(0, 1)
        nothing = torch.zeros_like(sets[:1])
        return torch.cat([nothing, ~nothing, ~sets, sets])


def _listed(
    orders: dict[str, Heads], drops: dict[str, Float[Tensor, "layer head"]], count: int
) -> pd.DataFrame:
    rows = [
        (relation, rank, *head, float(drops[relation][head]))
        for relation, order in orders.items()
        for rank, head in enumerate(order[:count], 1)
    ]
    return pd.DataFrame(rows, columns=["relation", "rank", "layer", "head", "drop"])
