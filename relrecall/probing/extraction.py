"""One cached pass over the examples, in shards that survive an interruption."""

import contextlib
import math
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from relrecall.datasets.examples import as_examples
from relrecall.errors import RelrecallError
from relrecall.models.loading import load_model
from relrecall.models.model import Model
from relrecall.probing.capture import capture, factor_shapes
from relrecall.probing.features import FEATURES, FeatureName, needed_factors
from relrecall.probing.prompts import Prompt, Prompter
from relrecall.probing.recall import Recall
from relrecall.probing.store import Store, shard_path
from relrecall.runs.cache import cache_folder, content_key
from relrecall.runs.jobs import run_jobs
from relrecall.runs.resources import announce
from relrecall.runs.shards import is_intact, write_shard

SHARD_EXAMPLES = 128
Shard = tuple[str, list[Prompt], list[str]]  # path without the ending, prompts, factors


def extract(
    model: Any,
    examples: Any,
    *,
    features: Sequence[FeatureName] | None = None,
    cache: bool = True,
    client: Any = None,
) -> Recall:
    """Run the model up to each example's recall position, and keep what the features are made from.

    By default that serves every feature the model supports; `features` keeps less. With `cache=False`
    the factors go to a temporary folder that lasts as long as the result. `client` is a Dask client.
    """
    model, examples = load_model(model), as_examples(examples)
    shapes = factor_shapes(model, _factors(model, features))
    prompter = Prompter(model.tokenizer)
    prompts = tuple(map(prompter.prompt, examples))
    fingerprint = model._fingerprint()
    scratch = None if cache else tempfile.TemporaryDirectory(prefix="relrecall-")
    folder = Path(scratch.name) if scratch else cache_folder("activations")

    distinct = sorted(dict.fromkeys(prompts), key=lambda prompt: (len(prompt.token_ids), prompt.token_ids))
    places: dict[Prompt, tuple[str, int]] = {}
    pending: list[Shard] = []
    for start in range(0, len(distinct), SHARD_EXAMPLES):
        own = distinct[start : start + SHARD_EXAMPLES]
        stem = str(folder / content_key(fingerprint, [(p.token_ids, p.subject_position) for p in own]))
        places |= {prompt: (stem, row) for row, prompt in enumerate(own)}
        if missing := _missing(stem, list(shapes)):
            pending.append((stem, own, missing))

    if pending:
        sizes = [4 * len(own) * sum(math.prod(shapes[name]) for name in names) for _, own, names in pending]
        work = f"Extracting {sum(len(own) for _, own, _ in pending)} prompts"
        announce(work, memory=3 * max(sizes), device=model.device, disk=sum(sizes), folder=folder)
        for _ in run_jobs(_extract_shard, model, pending, "Extracting shards", client):
            pass
    store = Store(tuple(places[prompt] for prompt in prompts), shapes)
    return Recall(model, examples, prompts, store, fingerprint, scratch)


def _factors(model: Model, features: Sequence[str] | None) -> list[str]:
    if features is not None:
        asked = [features] if isinstance(features, str) else features
        if not asked:
            raise RelrecallError("features is empty. Name at least one, or leave it out.")
        return sorted({name for feature in asked for name in needed_factors(model, feature)})
    names = set(needed_factors(model, "att_h"))
    for feature in FEATURES:
        with contextlib.suppress(RelrecallError):  # asking for it later gives the reason
            names.update(needed_factors(model, feature))
    return sorted(names)


def _missing(stem: str, names: list[str]) -> list[str]:
    return [name for name in names if not is_intact(Path(shard_path(stem, name)))]


def _extract_shard(model: Model, shard: Shard) -> None:
    stem, prompts, names = shard
    if names := _missing(stem, names):  # another process may have got here first
        batches = list(capture(model, prompts, names))
        for name in names:
            write_shard(Path(shard_path(stem, name)), torch.cat([batch[name] for batch in batches]))
