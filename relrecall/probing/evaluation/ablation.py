"""Does the model use what the probe reads? Mean-ablate the probe's favourite heads and watch the object."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pandas as pd
import torch
from einops import einsum
from jaxtyping import Bool, Float
from torch import Tensor

from relrecall.errors import require_count, warn
from relrecall.experiments.questions import Questions
from relrecall.experiments.scores import TARGET
from relrecall.models.analysis import analysis
from relrecall.models.recognition import fitted_on
from relrecall.network.editing.edits import Replace
from relrecall.network.runner import Runner
from relrecall.options.general import RunningOptions
from relrecall.options.probing import AblationOptions
from relrecall.probing.activations.holding_out import fact_numbers
from relrecall.probing.activations.recall import (
    FeatureSource,
    Recall,
    example_clusters,
    open_feature,
    questions_of,
    settings_of,
)
from relrecall.probing.evaluation.ablation_result import Ablation
from relrecall.probing.explaining.probe import (
    EXAMPLES_AT_ONCE,
    Probe,
    require_probe,
    true_head_scores,
)
from relrecall.questions.asking import Asked
from relrecall.questions.head_sets import Heads, given_heads, head_counts, ranked, with_random_sets
from relrecall.questions.resuming import Run
from relrecall.results.intervals import mean_intervals
from relrecall.runs.jobs import Client
from relrecall.runs.resources import batches
from relrecall.runs.transfers import upload

USUAL_MOST_HEADS = 32
EXAMPLES_IN_MEMORY = 512


@analysis(AblationOptions, RunningOptions)
def ablate_heads(
    probe: Probe | None,
    recall: Recall,
    *,
    heads: Heads | Mapping[str, Heads] | None = AblationOptions.heads,
    counts: Sequence[int] | None = AblationOptions.counts,
    random_sets: int = AblationOptions.random_sets,
    seed: int = AblationOptions.seed,
    client: Client | None = RunningOptions.client,
) -> Ablation:
    """Replace some heads' `z` at the recall position with its mean over `recall`, and watch the object.

    Args:
        probe: It ranks heads by their mean HeadScore on the other facts of an example's relation. With
            `heads`, it may be None.
        recall: The examples to test on, which the probe should not have seen.
    """
    require_count(0, seed=seed)
    require_count(random_sets=random_sets)
    z_source = open_feature(recall, "att_h")
    questions, runner = questions_of(recall), z_source.projection.runner
    runner.warn_of_rounding("drops")
    labels = recall.labels.tolist()
    relations, scores = sorted(set(labels)), {}
    if len(relations) == 1:
        warn(
            "These examples have one relation, so a head's mean keeps all that it says of the relation, and ablating "
            "it may seem harmless. Give examples of several, and read by_relation."
        )
    if probe is not None or heads is None:
        by_example = true_head_scores(require_probe(probe), recall)
        scores = {relation: by_example[recall.labels == relation].mean(0) for relation in relations}
    if heads is None:
        orders = {relation: ranked(runner, by_head) for relation, by_head in scores.items()}
        own_orders = [ranked(runner, by_head) for by_head in _of_other_facts(by_example, recall)]
    else:
        orders = given_heads(runner, heads, relations)
        own_orders = [orders[relation] for relation in labels]
    counts = head_counts(
        counts, min(map(len, orders.values())), USUAL_MOST_HEADS, are_given=heads is not None
    )

    generator = np.random.default_rng(seed)
    asked, mean_z = Questions(Run(runner, client=client), Asked(questions, {})), _mean_z(z_source)
    log_probabilities = []
    for rows in batches(range(len(asked)), EXAMPLES_IN_MEMORY):
        head_sets = [
            with_random_sets(runner, own_orders[row], counts, random_sets, generator) for row in rows
        ]
        z = z_source.rows(np.array(rows)).whole("z")
        steps = _steps(runner, z, upload(mean_z, z.device), torch.stack(head_sets))
        log_probabilities.append(_ablated(asked[rows], z.cpu(), mean_z, steps))
    table = _drops(recall, np.concatenate(log_probabilities), counts)
    clusters = example_clusters(recall.examples, table["example"])
    listed = [
        (relation, rank, *head, float(scores[relation][head]) if scores else np.nan)
        for relation, order in orders.items()
        for rank, head in enumerate(order[: counts[-1]], 1)
    ]
    settings = settings_of(recall) | {"counts": counts, "random_sets": random_sets, "seed": seed}
    if heads is not None:
        settings["heads"] = (
            orders if isinstance(heads, Mapping) or len(set(orders.values())) > 1 else orders[relations[0]]
        )
    return Ablation(
        settings={"fitted_on": probe and fitted_on(probe.settings)} | settings,
        curves=mean_intervals(table, ["ablated", "heads"], "drop", clusters),
        by_relation=mean_intervals(table, ["relation", "ablated", "heads"], "drop", clusters),
        examples=table,
        heads=pd.DataFrame(listed, columns=["relation", "rank", "layer", "head", "head_score"]),
    )


def _of_other_facts(
    scores: Float[Tensor, "example layer head"], recall: Recall
) -> Iterator[Float[Tensor, "layer head"]]:
    """For each example, the mean over its relation's other facts, so that no head is tested on what chose it."""
    facts, labels, alone = fact_numbers(recall.examples), recall.labels, set()
    for number, relation in zip(facts, labels.tolist(), strict=True):
        others = (labels == relation) & (facts != number)
        if not others.any():
            alone.add(relation)
        yield scores[others if others.any() else labels == relation].mean(0)
    if alone:
        warn(
            f"{sorted(alone)[:10]} have one fact each, so their heads are chosen on the fact that tests them. That "
            "favours the top heads. Add facts."
        )


def _mean_z(source: FeatureSource) -> Float[Tensor, "layer head d_head"]:
    parts = batches(range(len(source.store)), EXAMPLES_AT_ONCE)
    totals = [source.rows(np.array(numbers)).whole("z").sum(0) for numbers in parts]
    return torch.stack(totals).sum(0).cpu() / len(source.store)


def _ablated(
    questions: Questions,
    z: Float[Tensor, "example layer head d_head"],
    mean_z: Float[Tensor, "layer head d_head"],
    steps: Float[Tensor, "example variant layer head"],
) -> Float[np.ndarray, "example 1+variant"]:
    """The object's log-probability untouched, and with some heads moved from their untouched `z` towards the mean."""
    scores = questions.score(
        {
            variant: [Replace("z", None, z, share=step > 0), Replace("z", None, mean_z, share=step)]
            for variant, step in enumerate(steps.unbind(1))
        }
    )
    return np.column_stack([scores.with_no_edit("log_probability"), scores.log_probabilities[TARGET]])


def _steps(
    runner: Runner,
    z: Float[Tensor, "example layer head d_head"],
    mean_z: Float[Tensor, "layer head d_head"],
    head_sets: Bool[Tensor, "example count set layer head"],
) -> Float[Tensor, "example variant layer head"]:
    """How far each head goes towards its mean: in the top and the random sets all the way, and then as matched."""
    sizes = [
        einsum(to_mean.to(weights.W_O), weights.W_O, "example head d, head d d_model -> example head d_model")
        .norm(dim=-1)
        .to(runner.device)
        for to_mean, weights in zip((mean_z - z).unbind(1), runner.weights, strict=True)
    ]
    matching = _matching_steps(
        torch.stack(sizes, dim=1).cpu()[:, None, None], head_sets[:, :, :1], head_sets[:, :, 1:]
    )
    return torch.cat([head_sets.float(), matching], dim=2).flatten(1, 2)


def _matching_steps(
    sizes: Float[Tensor, "example 1 1 layer head"],
    top: Bool[Tensor, "example count 1 layer head"],
    random: Bool[Tensor, "example count set layer head"],
) -> Float[Tensor, "example count set layer head"]:
    """In each layer, the random head with the k-th largest change is scaled to the top heads' k-th largest."""
    wanted = (sizes * top).sort(descending=True).values
    own, heads = (sizes * random).sort(descending=True)
    return torch.zeros_like(own).scatter(-1, heads, torch.where(own > 0, wanted / own, 0))


def _drops(recall: Recall, log_probabilities: np.ndarray, counts: list[int]) -> pd.DataFrame:
    """`log_probabilities` is [example, variant], in the order of `_ablated`."""
    untouched = log_probabilities[:, 0]
    drops = (untouched[:, None] - log_probabilities[:, 1:]).reshape(len(recall), len(counts), -1)
    top = drops[..., 0]
    random, matched = (sets.mean(-1) for sets in np.split(drops[..., 1:], 2, axis=-1))
    by_set = {
        "top": top,
        "random": random,
        "top - random": top - random,
        "matched": matched,
        "top - matched": top - matched,
    }
    rows = [
        (row, example.relation, untouched[row], ablated, count, values[row, place])
        for ablated, values in by_set.items()
        for row, example in enumerate(recall.examples)
        for place, count in enumerate(counts)
    ]
    return pd.DataFrame(rows, columns=["example", "relation", "log_probability", "ablated", "heads", "drop"])
