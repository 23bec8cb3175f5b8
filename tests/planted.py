"""Activations with a known answer."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from relrecall.probing.store import Store, shard_path
from relrecall.runs.shards import write_shard

LAYER, HEAD = 1, 2


def plant(recall, z, stem):
    write_shard(Path(shard_path(str(stem), "z")), z)
    return replace(
        recall, _store=Store(tuple((str(stem), row) for row in range(len(z))), {"z": tuple(z.shape[1:])})
    )


def signal_in_one_head(recall, strength):
    """Noise everywhere, and each relation's own direction in one head."""
    _, labels = np.unique([example.relation for example in recall.examples], return_inverse=True)
    z = torch.randn(len(recall), *recall._store.shapes["z"], generator=torch.Generator().manual_seed(0))
    z[:, LAYER, HEAD] = 0.25 * z[:, LAYER, HEAD] + strength * torch.eye(8)[labels]
    return z
