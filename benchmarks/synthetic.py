"""A `Recall` of random factors at a model's sizes, for which no forward pass is run."""

from pathlib import Path

import torch

import relrecall as rr
from relrecall.models.model import runner_of
from relrecall.probing.activations.capture import factor_shapes
from relrecall.probing.activations.features import needed_factors
from relrecall.probing.activations.prompts import ProbePrompt
from relrecall.probing.activations.recall import Extraction
from relrecall.probing.activations.store import Store
from relrecall.runs.resources import batches
from relrecall.runs.shards import write_shard


def synthetic_recall(model: rr.Model, examples: rr.Examples, feature: str, folder: Path) -> rr.Recall:
    runner = runner_of(model)
    shapes, locations = factor_shapes(runner, needed_factors(runner, feature)), {}
    for name, shape in shapes.items():
        shards = [
            write_shard(
                folder / f"{rows[0]}.{name}", list(map(str, rows)), 0.5 + torch.rand(len(rows), *shape)
            )
            for rows in batches(range(len(examples)), 20)
        ]
        locations[name] = tuple(location for shard in shards for location in shard)
    prompts = tuple(ProbePrompt((row,), (), 0) for row in range(len(examples)))
    return rr.Recall(model, examples, prompts, Extraction.of(runner, Store(locations, shapes)))
