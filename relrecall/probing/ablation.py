"""Does the model use what the probe reads? Mean-ablate the probe's favourite heads and watch the object."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from relrecall.datasets.examples import require_labels
from relrecall.errors import RelrecallError, require_count
from relrecall.models.interventions import score_patches
from relrecall.models.model import Model
from relrecall.probing import attribution
from relrecall.probing.episodes import Bench
from relrecall.probing.probe import Probe
from relrecall.probing.prompts import Prompt
from relrecall.probing.recall import Recall, require_recall
from relrecall.runs.jobs import run_jobs
from relrecall.runs.results import Result
from relrecall.runs.statistics import mean_intervals


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Ablation(Result):
    """`drop` is the fall in the object's log-probability, in nats. Intervals are 95%, over examples."""

    curves: pd.DataFrame
    by_relation: pd.DataFrame
    examples: pd.DataFrame
    heads: pd.DataFrame

    def summary(self) -> dict[str, Any]:
        return {"curves": self.curves}

    def __repr__(self) -> str:
        top, random, gap = (
            self.curves[self.curves["ablated"] == n].iloc[-1] for n in ("top", "random", "top - random")
        )
        return (
            f"Ablation({top['heads']} heads: log-probability falls {top['drop']:.3f} for the top ones, "
            f"{random['drop']:.3f} for random ones; difference {gap['low']:.3f} to {gap['high']:.3f})"
        )


def ablate_heads(
    probe: Probe,
    recall: Recall,
    *,
    counts: Sequence[int] = (1, 2, 4, 8, 16, 32),
    random_sets: int = 4,
    seed: int = 0,
    client: Any = None,
) -> Ablation:
    """Replace `z` at the recall position with its mean over `recall`, for each relation's top heads.

    Heads are ranked by mean HeadScore for the true relation. Each random set takes as many heads from the
    same layers, drawn afresh for each example; it may include top ones.
    """
    model = require_recall(recall).model
    counts = np.unique(counts).tolist()
    require_count(0, seed=seed)
    require_count(random_sets=random_sets, counts=min(counts, default=0))
    if counts[-1] > model.n_layers * model.n_heads:
        raise RelrecallError(f"The model has {model.n_layers * model.n_heads} heads. Lower counts.")
    if unknown := sorted(set(require_labels(recall.examples)) - set(probe.relations)):
        raise RelrecallError(f"The probe was not fitted on: {', '.join(unknown)}. Leave those examples out.")
    scores, mean = _relation_head_scores(probe, recall)
    order = {
        name: own.flatten().argsort(descending=True)[: counts[-1]].numpy() for name, own in scores.items()
    }
    generator, jobs = np.random.default_rng(seed), []
    for example, prompt in zip(recall.examples, recall.prompts, strict=True):
        model.tokenizer.require_fit(len(prompt.token_ids + prompt.object_ids) - 1, example.text)
        jobs.append(
            (prompt, _head_sets(model, order[example.relation], counts, random_sets, generator), mean)
        )
    logs = np.stack(list(run_jobs(_score, model, jobs, "Ablating heads", client)))
    drops = (logs[:, :1] - logs[:, 1:]).reshape(len(recall), len(counts), 1 + random_sets)
    top, random = drops[..., 0], drops[..., 1:].mean(-1)
    table = pd.DataFrame(
        [
            (row, example.relation, logs[row, 0], name, count, values[row, place])
            for name, values in (("top", top), ("random", random), ("top - random", top - random))
            for row, example in enumerate(recall.examples)
            for place, count in enumerate(counts)
        ],
        columns=["example", "relation", "log_probability", "ablated", "heads", "drop"],
    )
    heads = [
        (name, rank, *divmod(int(head), model.n_heads), float(scores[name].flatten()[head]))
        for name, own in order.items()
        for rank, head in enumerate(own, 1)
    ]
    return Ablation(
        settings={"fitted_on": probe.settings}
        | recall._settings
        | {"counts": counts, "random_sets": random_sets, "seed": seed},
        curves=mean_intervals(table, ["ablated", "heads"], "drop"),
        by_relation=mean_intervals(table, ["relation", "ablated", "heads"], "drop"),
        examples=table,
        heads=pd.DataFrame(heads, columns=["relation", "rank", "layer", "head", "head_score"]),
    )


def _relation_head_scores(
    probe: Probe, recall: Recall
) -> tuple[dict[str, Tensor], Float[Tensor, "layer head d_head"]]:
    """Mean HeadScore for each true relation against the others, and the mean of `z`."""
    classifier = probe._attached(recall.model)._classifier()
    projection = recall._projection(classifier.projection.name)
    attribution.require_attributable(projection, tokens=False)
    bench, heads = Bench(projection, recall._store), Bench(recall._projection("att_h"), recall._store)
    gold = torch.tensor([probe.relations.index(example.relation) for example in recall.examples])
    scores, total = [], torch.zeros(())
    for part in torch.arange(len(recall)).split(256):
        rows = bench.rows(part.numpy())
        mix = attribution.contrast_mix(classifier.logits(rows), gold[part].to(recall.model.device))
        read = attribution.reading(classifier, probe.head_offsets.to(mix), rows, mix)
        scores.append(attribution.head_scores(read, rows.whole(str(projection.source))).cpu())
        total = total + heads.rows(part.numpy()).whole("z").sum(0).cpu()
    each = torch.cat(scores)
    return {probe.relations[label]: each[gold == label].mean(0) for label in gold.unique()}, total / len(
        recall
    )


def _head_sets(
    model: Model, order: np.ndarray, counts: list[int], random_sets: int, generator: np.random.Generator
) -> Bool[Tensor, "variant layer head"]:
    """No heads; then for each count, the top heads followed by the random sets."""
    sets = [np.zeros((model.n_layers, model.n_heads), dtype=bool)]
    for count in counts:
        top = np.isin(np.arange(sets[0].size), order[:count]).reshape(sets[0].shape)
        sets += [top, *(generator.permuted(top, axis=1) for _ in range(random_sets))]
    return torch.from_numpy(np.stack(sets))


def _score(model: Model, job: tuple[Prompt, Tensor, Tensor]) -> np.ndarray:
    prompt, sets, mean = job
    patches = {("z", layer): (sets[:, layer], mean[layer]) for layer in range(model.n_layers)}
    return score_patches(model, prompt.token_ids, prompt.object_ids, patches)[0].numpy()
