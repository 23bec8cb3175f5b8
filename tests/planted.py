"""Activations with a known answer."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from relrecall.probing.activations.store import Store
from relrecall.runs.shards import write_shard

LAYER, HEAD = 1, 2


def stored_z(recall):
    return recall._extraction.store.read(["z"], "cpu")["z"]


def plant(recall, z, stem):
    locations = write_shard(Path(f"{stem}.safetensors"), [str(row) for row in range(len(z))], z)
    store = Store({"z": tuple(locations)}, {"z": tuple(z.shape[1:])})
    return replace(recall, _extraction=replace(recall._extraction, store=store))


def signal_in_one_head(recall, strength):
    """Noise everywhere, and each relation's own direction in one head."""
    _, labels = np.unique([example.relation for example in recall.examples], return_inverse=True)
    z = torch.randn(stored_z(recall).shape, generator=torch.Generator().manual_seed(0))
    z[:, LAYER, HEAD] = 0.25 * z[:, LAYER, HEAD] + strength * torch.eye(8)[labels]
    return z
