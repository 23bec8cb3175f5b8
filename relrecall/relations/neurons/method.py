"""Rank neurons on some prompts of each relation, set the top ones to zero in others, and see which answers fall."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int
from torch import Tensor

from relrecall.datasets.fact_sources import FactsLike
from relrecall.datasets.facts import with_one_object
from relrecall.errors import RelrecallError, require_count, warn
from relrecall.experiments.scores import TARGET
from relrecall.models.analysis import analysis
from relrecall.models.load import ModelLike, load_runner
from relrecall.network.editing.edits import Ablate
from relrecall.network.editing.positions import SINK
from relrecall.network.runner import Runner
from relrecall.network.running.tokenizer import Bos
from relrecall.options import NotGiven
from relrecall.options.general import MentionOptions, PathOptions, RunningOptions
from relrecall.options.recall import ContextOptions
from relrecall.options.relations import KnownOptions, NeuronOptions
from relrecall.probing.fitting.ranking import average_precision, effect_size, sort_key
from relrecall.questions.framing import Chat, Framing, Occurrence
from relrecall.questions.resuming import Run
from relrecall.relations.known import CHOOSING, FEWEST_SUBJECTS, MORE_KNOWN, TESTING, UNUSED, Prompts, halves
from relrecall.relations.neurons.result import ATTRIBUTION, RANDOM, SELECTIVITY, TOP, Neurons
from relrecall.relations.neurons.writing import tokens_written
from relrecall.results.phrases import listed
from relrecall.runs.jobs import Client
from relrecall.runs.resources import batches

TOKENS_AT_ONCE = 512  # whose activations in every layer are held together
NAMED_COUNTS = 8
ByNeuron = Float[Tensor, "row layer neuron"]


@analysis(NeuronOptions, KnownOptions, ContextOptions, MentionOptions, RunningOptions, PathOptions)
def neurons(
    model: ModelLike,
    facts: FactsLike,
    *,
    counts: Sequence[int] = NeuronOptions.counts,
    random_sets: int = NeuronOptions.random_sets,
    only_known: bool = KnownOptions.only_known,
    seed: int = KnownOptions.seed,
    context: bool = ContextOptions.context,
    bos: Bos | NotGiven = MentionOptions.bos,
    chat: Chat | NotGiven = MentionOptions.chat,
    occurrence: Occurrence = MentionOptions.occurrence,
    fast: bool = PathOptions.fast,
    cache: bool = RunningOptions.cache,
    client: Client | None = RunningOptions.client,
) -> Neurons:
    """Find each relation's neurons on half of its known facts, and test them on the rest, beside random ones.

    Args:
        model: A `Model`, or anything that `load_model` takes.
        facts: `Facts` of two or more relations, or anything that `load_facts` takes. Where a relation has several
            templates, its neurons are chosen in some and tested in the others.
    """
    require_count(0, seed=seed)
    require_count(random_sets=random_sets)
    runner = load_runner(model)
    runner.require("patches", "Finding neurons")
    runner.warn_of_rounding("falls")
    steps = _steps(counts, runner.n_layers * (width := _width(runner)))
    framing = Framing.of(runner, bos, chat, occurrence, context)
    asked = with_one_object(framing.facts(facts))
    prompts = Prompts.of(Run(runner, cache, client), framing, asked, only_known=only_known, fast=fast)
    table = prompts.table.assign(half=_split(prompts.table, seed))
    top = _ranked(prompts, table[table["half"] == CHOOSING], steps[-1])
    return Neurons(
        settings=prompts.settings | {"counts": steps, "random_sets": random_sets, "seed": seed},
        facts=table,
        neurons=top.assign(writes=tokens_written(runner, top)),
        trials=_tested(prompts, table[table["half"] == TESTING], top, steps, random_sets, width, seed),
    )


def _ranked(prompts: Prompts, choosing: pd.DataFrame, count: int) -> pd.DataFrame:
    """`Neurons.neurons`, but for what they write."""
    rows = {relation: own.index for relation, own in choosing.groupby("relation", sort=False)}
    sizes = list(map(len, rows.values()))
    means = torch.cat([_mean_activations(prompts, own) for own in rows.values()])
    precision, effect = (
        torch.stack([measure(of_layer, sizes) for of_layer in means.unbind(1)], dim=1)
        for measure in (average_precision, effect_size)
    )
    tables = []
    for label, (relation, own) in enumerate(rows.items()):
        questions = prompts.ask(own)
        at_last = questions.read("activation")
        attribution = (at_last * questions.gradient("activation")).mean(0)
        for ranking, order, score, activation in (
            (ATTRIBUTION, attribution, attribution, at_last.mean(0)),
            (
                SELECTIVITY,
                sort_key(precision[label], effect[label]),
                precision[label],
                means.split(sizes)[label].mean(0),
            ),
        ):
            top = torch.unravel_index(
                order.flatten().argsort(descending=True, stable=True)[:count], order.shape
            )
            columns = {"layer": top[0], "neuron": top[1], "score": score[top], "activation": activation[top]}
            names = {"relation": relation, "ranking": ranking, "rank": range(1, count + 1)}
            tables.append(pd.DataFrame(names | {name: part.tolist() for name, part in columns.items()}))
    return pd.concat(tables, ignore_index=True)


def _mean_activations(prompts: Prompts, rows: Sequence[int]) -> ByNeuron:
    """Over each prompt's tokens, but for the attention sink and any chat template."""
    unkept, means = (
        prompts._replace(run=prompts.run._replace(cache=False)),
        [],
    )  # they are large, and quick to read
    longest = max(len(prompts.questions[row].ids) for row in rows)
    for some in batches(list(rows), max(1, TOKENS_AT_ONCE // longest)):
        for row, states in zip(some, unkept.ask(some).read("activation", token=None), strict=True):
            question = prompts.questions[row]
            own = {*range(question.last)} - {SINK, *question.prefix} | {question.last}
            means.append(states[:, sorted(own)].mean(1))
    return torch.stack(means)


def _tested(
    prompts: Prompts,
    testing: pd.DataFrame,
    top: pd.DataFrame,
    counts: list[int],
    random_sets: int,
    width: int,
    seed: int,
) -> pd.DataFrame:
    """`Neurons.trials`. A relation's prompts get every relation's top neurons, and random sets like its own."""
    generator, tables = np.random.default_rng(seed), []
    sets = {
        (ranking, count, source): own[["layer", "neuron"]].to_numpy()[:count]
        for (ranking, source), own in top.groupby(["ranking", "relation"], sort=False)
        for count in counts
    }
    for relation, own in testing.groupby("relation", sort=False):
        variants = {(*key, TOP, 0): Ablate(neurons=pairs) for key, pairs in sets.items()} | {
            (*key, RANDOM, draw): Ablate(neurons=_random_like(pairs, width, generator))
            for key, pairs in sets.items()
            if key[-1] == relation
            for draw in range(random_sets)
        }
        scores = prompts.ask(own.index).score(variants)
        keys = pd.DataFrame(list(variants), columns=["ranking", "neurons", "source", "set", "draw"])
        tables.append(
            own[["relation", "subject"]]
            .reset_index(names="fact")
            .merge(keys, how="cross")
            .assign(
                fall=-scores.changes[TARGET].flatten().double().numpy(), on_top=scores.is_top().ravel() == 1
            )
        )
    return pd.concat(tables, ignore_index=True)


def _random_like(
    pairs: Int[np.ndarray, "neuron 2"], width: int, generator: np.random.Generator
) -> list[tuple[int, int]]:
    """As many neurons in each layer."""
    return [
        (layer, neuron)
        for layer, count in zip(*np.unique(pairs[:, 0], return_counts=True), strict=True)
        for neuron in generator.choice(width, count, replace=False)
    ]


def _split(table: pd.DataFrame, seed: int) -> pd.Series:
    """Each prompt's half. They share no subject, and no template unless a relation would be left with too few."""
    known = table[table["known"]]
    known = known.assign(half=halves(known, seed))
    split = pd.Series(UNUSED, table.index)
    for _, own in known.groupby("relation"):
        best_first = (
            own["paraphrase"]
            .sort_values()
            .value_counts(sort=False)
            .sort_values(ascending=False, kind="stable")
        )
        of_template = {
            number: (TESTING, CHOOSING)[place % 2] for place, number in enumerate(best_first.index)
        }
        for kept in (own[own["half"] == own["paraphrase"].map(of_template)], own):
            n_subjects = kept.groupby("half")["subject"].nunique()
            if len(n_subjects) == 2 and n_subjects.min() >= FEWEST_SUBJECTS // 2:
                split[kept.index] = kept["half"]
                break
    used = set(table["relation"][split != UNUSED])
    n_known = known.groupby("relation")["subject"].nunique()
    n_asked = table.groupby("relation", sort=False)["subject"].nunique()
    counts = {name: f"{n_known.get(name, 0)} of {count} in {name!r}" for name, count in n_asked.items()}
    if len(used) < 2:
        fix = "Add another relation." if len(counts) == 1 else MORE_KNOWN
        raise RelrecallError(
            f"Neurons are found by comparing relations, which takes two with {FEWEST_SUBJECTS} known subjects each. "
            f"The model knows {listed(list(counts.values())[:NAMED_COUNTS])}. {fix}"
        )
    if unused := [words for name, words in counts.items() if name not in used]:
        warn(f"A relation with too few known subjects for two halves is left out: {listed(unused)}.")
    return split


def _width(runner: Runner) -> int:
    """How many neurons each layer has."""
    if runner.network.layers.experts:
        raise RelrecallError(
            f"{runner.name} is a mixture of experts, so its layers have no one set of neurons to rank."
        )
    widths = {runner.invariants.shape(("activation", layer))[0] for layer in range(runner.n_layers)}
    if len(widths) > 1:
        raise RelrecallError(
            f"The MLPs of {runner.name} differ in width. Rank one layer's neurons at a time, with rr.ask."
        )
    return widths.pop()


def _steps(counts: Sequence[int], available: int) -> list[int]:
    steps = np.unique(counts).tolist()
    require_count(counts=min(steps, default=0))
    if counts is NeuronOptions.counts:
        return [count for count in steps if count <= available] or [available]
    if steps[-1] > available:
        raise RelrecallError(f"The model has {available:,} neurons. Lower counts.")
    return steps
