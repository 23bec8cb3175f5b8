"""Does the model use what the probe reads? Mean-ablate the probe's favourite heads and watch the object."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from einops import einsum
from jaxtyping import Bool, Float
from torch import Tensor

from relrecall.errors import RelrecallError, require_count
from relrecall.models.editing.edits import head_pairs
from relrecall.models.runner import Runner
from relrecall.models.running.places import Place
from relrecall.models.verbs import require_heads
from relrecall.models.workers import run_on_model
from relrecall.probing.activations.prompts import Prompt
from relrecall.probing.activations.recall import FeatureSource, Recall, open_feature, settings_of, wording_of
from relrecall.probing.activations.store import Store
from relrecall.probing.explaining.probe import (
    EXAMPLES_AT_ONCE,
    Probe,
    require_probe,
    true_head_scores,
)
from relrecall.questions.variants import Replacement, score_variants
from relrecall.results.intervals import if_defined, mean_intervals
from relrecall.results.phrases import counted, describe_model
from relrecall.results.result import Page, Result
from relrecall.runs.resources import batches
from relrecall.views.blocks import Curves, Lead, Table

COUNTS = (1, 2, 4, 8, 16, 32)
Heads = Sequence[tuple[int, int]]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Ablation(Result):
    """How far the object's log-probability falls, the `drop` in nats, when heads are mean-ablated.

    Attributes:
        curves: The mean `drop`, with a 95% interval over examples from `low` to `high`, for each number of `heads`
            and each set `ablated`: "top" (the first of the ranked or given heads); "random"; "matched" (the
            random heads, each changed by as much as a top head was); "top - random" and "top - matched".
        by_relation: The same for each relation.
        examples: The same for each example, with the object's `log_probability` before any ablation.
        heads: Each relation's heads in order, with their mean `head_score`, which is NaN without a probe.
    """

    curves: pd.DataFrame
    by_relation: pd.DataFrame
    examples: pd.DataFrame
    heads: pd.DataFrame

    def summary(self) -> dict[str, Any]:
        return {"curves": self.curves}

    def page(self) -> Page:
        which = (
            "the heads that were given" if self.settings.get("heads") else "the heads that a probe reads most"
        )
        most = self.curves[self.curves["heads"] == self.curves["heads"].max()].set_index("ablated")
        controls = "".join(
            f", {most.loc[name, 'drop']:.2f} for {name} ones"
            for name in ("random", "matched")
            if name in most.index
        )
        yield Lead(
            f"In {counted(self.settings['examples'], 'sentence')} given to {describe_model(self.settings)}, "
            f"{which} were "
            f"replaced by their means at the recall position. With {most['heads'].iloc[0]} of them, the object's "
            f"log-probability falls by {most.loc['top', 'drop']:.2f}{controls}."
        )
        yield Curves(
            self.curves,
            x="heads",
            y="drop",
            by="ablated",
            title="Does the model use these heads?",
            x_title="heads ablated",
            y_title="fall in log p(object), 95% interval",
            x_ticks=self.settings["counts"],
            log_x=True,
            caption=(
                "Random heads come from the same layers; matched ones are those, changed by as much as the top heads "
                "were. The model uses the top heads more where a difference lies above zero."
            ),
        )
        yield Table(self.curves, rows=64)

    def __repr__(self) -> str:
        most = self.curves[self.curves["heads"] == self.curves["heads"].max()].set_index("ablated")
        top, random, gap = most.loc["top"], most.loc["random"], most.loc["top - random"]
        return (
            f"Ablation({top['heads']:.0f} heads: log-probability falls {top['drop']:.3f} for the top ones, "
            f"{random['drop']:.3f} for random ones; difference {if_defined(gap['low'], '.3f')} to "
            f"{if_defined(gap['high'], '.3f')})"
        )


class _Job(NamedTuple):
    prompt: Prompt
    head_sets: Bool[Tensor, "count set layer head"]
    mean_z: Float[Tensor, "layer head d_head"]
    stored_z: Store  # of this example alone


def ablate_heads(
    probe: Probe | None,
    recall: Recall,
    *,
    heads: Heads | Mapping[str, Heads] | None = None,
    counts: Sequence[int] | None = None,
    random_sets: int = 4,
    seed: int = 0,
    client: Any = None,
) -> Ablation:
    """Replace some heads' `z` at the recall position with its mean over `recall`, and watch the object.

    Args:
        probe: It ranks each relation's heads by their mean HeadScore. With `heads`, it may be None.
        recall: The examples to test on, which the probe should not have seen.
        heads: Your own (layer, head) pairs instead, in order; or a dict with a list for each relation.
        counts: How many of the first heads to ablate at each step. By default 1, 2, 4 and so on up to 32, or up
            to all of `heads`.
        random_sets: How many sets of as many heads from the same layers to compare with. They are drawn afresh
            for each example, and may include top ones.
        seed: The seed of those draws.
        client: A Dask client to spread the examples over.
    """
    require_count(0, seed=seed)
    require_count(random_sets=random_sets)
    z_source = open_feature(recall, "att_h")
    if wording_of(recall).position != "before-object":
        raise RelrecallError(
            "Ablation watches the object that comes next. Extract with position='before-object'."
        )
    runner = z_source.projection.runner
    relations = sorted({example.relation for example in recall.examples})
    scores = {} if probe is None and heads is not None else _mean_head_scores(require_probe(probe), recall)
    orders = _ranked_heads(scores) if heads is None else _given_heads(runner, heads, relations)
    counts = _counts(counts, min(map(len, orders.values())), are_given=heads is not None)

    generator, mean_z, jobs = np.random.default_rng(seed), _mean_z(z_source), []
    for row, (example, prompt) in enumerate(zip(recall.examples, recall.prompts, strict=True)):
        runner.tokenizer.require_fit(len(prompt.token_ids + prompt.object_ids) - 1, example.text)
        head_sets = _head_sets(runner, orders[example.relation], counts, random_sets, generator)
        jobs.append(_Job(prompt, head_sets, mean_z, z_source.store.subset([row])))
    log_probabilities = np.stack(list(run_on_model(_score, runner, jobs, "Ablating heads", client)))

    table = _drops(recall, log_probabilities, counts)
    listed = [
        (relation, rank, *head, float(scores[relation][head]) if scores else np.nan)
        for relation, order in orders.items()
        for rank, head in enumerate(order[: counts[-1]], 1)
    ]
    settings = settings_of(recall) | {"counts": counts, "random_sets": random_sets, "seed": seed}
    if heads is not None:
        settings["heads"] = orders if isinstance(heads, Mapping) else orders[relations[0]]
    return Ablation(
        settings={"fitted_on": probe and probe.settings} | settings,
        curves=mean_intervals(table, ["ablated", "heads"], "drop"),
        by_relation=mean_intervals(table, ["relation", "ablated", "heads"], "drop"),
        examples=table,
        heads=pd.DataFrame(listed, columns=["relation", "rank", "layer", "head", "head_score"]),
    )


def _mean_head_scores(probe: Probe, recall: Recall) -> dict[str, Float[Tensor, "layer head"]]:
    """For each true relation, against the others."""
    scores, labels = true_head_scores(probe, recall), recall.labels
    return {
        relation: scores[labels == relation].mean(0) for relation in probe.relations if relation in labels
    }


def _mean_z(source: FeatureSource) -> Float[Tensor, "layer head d_head"]:
    parts = batches(range(len(source.store)), EXAMPLES_AT_ONCE)
    totals = [source.rows(np.array(numbers)).whole("z").sum(0) for numbers in parts]
    return torch.stack(totals).sum(0).cpu() / len(source.store)


def _ranked_heads(scores: Mapping[str, Float[Tensor, "layer head"]]) -> dict[str, Heads]:
    return {
        relation: [
            divmod(place, by_head.shape[1]) for place in by_head.flatten().argsort(descending=True).tolist()
        ]
        for relation, by_head in scores.items()
    }


def _given_heads(
    runner: Runner, heads: Heads | Mapping[str, Heads], relations: Sequence[str]
) -> dict[str, Heads]:
    by_relation = heads if isinstance(heads, Mapping) else dict.fromkeys(relations, heads)
    orders: dict[str, Heads] = {relation: head_pairs(by_relation.get(relation, ())) for relation in relations}
    for relation, order in orders.items():
        if not order:
            raise RelrecallError(f"heads names none for the relation {relation!r}. Give (layer, head) pairs.")
        require_heads(runner, order)
    return orders


def _counts(counts: Sequence[int] | None, available: int, *, are_given: bool) -> list[int]:
    if counts is None:
        most = available if are_given else min(available, COUNTS[-1])
        return [*(count for count in COUNTS if count < most), most]
    ascending = np.unique(counts).tolist()
    require_count(counts=min(ascending, default=0))
    if ascending[-1] > available:
        raise RelrecallError(
            f"{'The list' if are_given else 'The model'} has {available} heads. Lower counts."
        )
    return ascending


def _head_sets(
    runner: Runner, order: Heads, counts: list[int], random_sets: int, generator: np.random.Generator
) -> Bool[Tensor, "count set layer head"]:
    """For each count, the top heads followed by the random sets."""
    sets = []
    for count in counts:
        top = np.zeros((runner.n_layers, runner.n_heads), dtype=bool)
        layers, heads = zip(*order[:count], strict=True)
        top[layers, heads] = True
        sets.append([top, *(generator.permuted(top, axis=1) for _ in range(random_sets))])
    return torch.from_numpy(np.array(sets))


def _score(runner: Runner, job: _Job) -> np.ndarray:
    """The object's log-probability untouched; then for each count, under the top, random and matched sets."""
    z = job.stored_z.read(["z"], torch.device("cpu"))["z"][0]
    to_mean = job.mean_z - z
    sizes = [
        einsum(
            to_mean[layer].to(weights.W_O), weights.W_O, "head d_head, head d_head d_model -> head d_model"
        )
        .norm(dim=-1)
        .to(runner.device)
        for layer, weights in enumerate(runner.weights)
    ]
    top, random = job.head_sets[:, :1], job.head_sets[:, 1:]
    # How far each head goes towards its mean: all the way, or as far as matches a top head.
    steps = torch.cat([job.head_sets.float(), _matching_steps(torch.stack(sizes).cpu(), top, random)], dim=1)
    steps = torch.cat([torch.zeros_like(steps[0, :1]), steps.flatten(0, 1)])
    replacements: dict[Place, Replacement] = {
        ("z", layer): Replacement(steps[:, layer] > 0, z[layer] + steps[:, layer, :, None] * to_mean[layer])
        for layer in range(runner.n_layers)
    }
    return score_variants(
        runner, job.prompt.token_ids, job.prompt.object_ids, replacements
    ).log_probability.numpy()


def _matching_steps(
    sizes: Float[Tensor, "layer head"],
    top: Bool[Tensor, "count 1 layer head"],
    random: Bool[Tensor, "count set layer head"],
) -> Float[Tensor, "count set layer head"]:
    """In each layer, the random head with the k-th largest change is scaled to the top heads' k-th largest."""
    wanted = (sizes * top).sort(descending=True).values
    own, heads = (sizes * random).sort(descending=True)
    return torch.zeros_like(own).scatter(-1, heads, torch.where(own > 0, wanted / own, 0))


def _drops(recall: Recall, log_probabilities: np.ndarray, counts: list[int]) -> pd.DataFrame:
    """`log_probabilities` is [example, variant], in the order of `_score`."""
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
