"""One cached pass over the examples, in shards that survive an interruption."""

import contextlib
import math
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from relrecall.datasets.examples import Example, Examples, ExamplesLike, as_examples
from relrecall.errors import RelrecallError
from relrecall.models.analysis import analysis
from relrecall.models.framing import Framing
from relrecall.models.load import ModelLike, load_model
from relrecall.models.model import Model, runner_of
from relrecall.models.runner import Runner
from relrecall.models.running.tokenizer import Bos
from relrecall.models.workers import run_on_model
from relrecall.options import NotGiven
from relrecall.options.general import BosOptions, RunningOptions
from relrecall.options.probing import WordingOptions
from relrecall.plurals import counted
from relrecall.probing.activations.capture import capture, factor_shapes
from relrecall.probing.activations.features import FEATURES, FeatureName, needed_factors
from relrecall.probing.activations.prompts import FILL_IN, Position, ProbePrompt, Prompter, Wording
from relrecall.probing.activations.recall import Extraction, Recall
from relrecall.probing.activations.store import Store
from relrecall.runs.cache import cache_folder, content_key
from relrecall.runs.jobs import Client
from relrecall.runs.resources import announce, batches
from relrecall.runs.resumable import cached_map
from relrecall.runs.shards import Location, is_intact, list_shard, write_shard

SHARD_EXAMPLES = 128
Shapes = Mapping[str, tuple[int, ...]]


class _Key(NamedTuple):
    prompt: str
    factor: str


class _Job(NamedTuple):
    folder: Path
    prompts: Sequence[ProbePrompt]
    factors: Sequence[str]


@analysis(WordingOptions, BosOptions, RunningOptions)
def extract(
    model: ModelLike,
    examples: ExamplesLike,
    *,
    features: Sequence[FeatureName] | None = None,
    cache: bool = RunningOptions.cache,
    client: Client | None = RunningOptions.client,
    layout: str = WordingOptions.layout,
    position: Position = WordingOptions.position,
    bos: Bos | NotGiven = BosOptions.bos,
) -> Recall:
    """Run the model up to the position that is read in each example, and keep what the features are made from.

    A prompt that is already in the cache is not run again, whichever set of examples it came in. Without the cache,
    or under a `Hook`, a temporary folder is used, which lasts as long as the result. A cluster's workers must share
    the cache's folder.

    Args:
        model: A `Model`, or anything that `load_model` takes.
        examples: `Examples`, `Facts` (one example for each fact and template), or anything that `load_examples`
            takes.
        features: The features that will be asked for. By default all that are exact on the model; fewer take
            less disk.
    """
    model, examples = load_model(model), as_examples(examples)
    wording = _wording(runner_of(model), layout, position, bos)
    require_subject_first(wording, examples)
    return extract_in(wording, model, examples, features, cache, client)


def extract_in(
    wording: Wording,
    model: Model,
    examples: Examples,
    features: Sequence[str] | None,
    cache: bool = True,
    client: Client | None = None,
) -> Recall:
    runner = runner_of(model)
    prompts = tuple(map(Prompter(runner.tokenizer, wording).prompt, examples))
    runner.warn_of_idle_edits([prompt.path for prompt in prompts])
    runner = runner.measured_on([prompt.token_ids for prompt in prompts])
    shapes = factor_shapes(runner, _factors(runner, features))
    scratch = None if cache and runner.is_cacheable else tempfile.TemporaryDirectory(prefix="relrecall-")
    folder = Path(scratch.name) if scratch else cache_folder("activations") / runner.fingerprint

    prompt_keys = [prompt.key for prompt in prompts]
    prompts_by_key = dict(zip(prompt_keys, prompts, strict=True))

    def compute(missing: list[_Key]) -> Iterator[dict[_Key, Location]]:
        jobs = _jobs(folder, prompts_by_key, missing)
        sizes = [4 * len(job.prompts) * sum(math.prod(shapes[name]) for name in job.factors) for job in jobs]
        work = f"Extracting {sum(len(job.prompts) for job in jobs)} prompts"
        announce(work, memory=3 * max(sizes), device=runner.device, disk=sum(sizes), folder=folder)
        return run_on_model(_extract_shard, runner, jobs, "Extracting shards", client)

    keys = [_Key(prompt, factor) for factor in shapes for prompt in prompt_keys]
    locations = cached_map(keys, _Shards(folder, shapes), compute)
    store = Store(dict(zip(shapes, map(tuple, batches(locations, len(prompts))), strict=True)), shapes)
    return Recall(model, examples, prompts, Extraction.of(runner, store, scratch, wording))


def _wording(runner: Runner, layout: str, position: Position, bos: Bos | NotGiven) -> Wording:
    """Plain text gets the token that starts a text, and a chat template decides its own opening."""
    is_chat = layout == FILL_IN and bool(runner.tokenizer.source.chat_template)
    opening = Framing.of(runner, bos).opening(in_chat=is_chat)
    return Wording(layout, position, opening).pinned(runner.tokenizer)


def require_subject_first(wording: Wording, examples: Sequence[Example]) -> None:
    """Before such an object, a plain prompt may hold nothing but the BOS."""
    if (wording.layout, wording.position) != ("plain", "before-object"):
        return
    if late := [example for example in examples if example.order == "object-first"]:
        raise RelrecallError(
            f"In {len(late):,} of {counted(len(examples), 'sentence')}, such as {late[0].text[:60]!r}, the subject "
            "comes after the object, so a plain prompt would never show it. Load the examples with "
            "order='subject-first' (--order subject-first), or extract with layout='{text}' if that is meant."
        )


def _factors(runner: Runner, features: Sequence[str] | None) -> list[str]:
    if features is not None:
        asked = [features] if isinstance(features, str) else features
        if not asked:
            raise RelrecallError("features is empty. Name at least one, or leave it out.")
        return sorted({name for feature in asked for name in needed_factors(runner, feature)})
    names: set[str] = set()
    for feature in FEATURES:
        with contextlib.suppress(RelrecallError):  # asking for it later gives the reason
            names.update(needed_factors(runner, feature))
    return sorted(names or needed_factors(runner, "att_h"))


class _Shards:
    """One model's stored factors. A file holds one factor of many prompts, and names them in its header."""

    def __init__(self, folder: Path, shapes: Shapes) -> None:
        self._folder, self._shapes = folder, shapes

    def find(self, keys: Sequence[_Key]) -> dict[_Key, Location]:
        wanted, found = set(keys), {}
        for factor, shape in self._shapes.items():
            for path in sorted(self._folder.glob(f"*.{factor}.safetensors")):
                for location in list_shard(path):
                    key = _Key(location.name, factor)
                    if key in wanted and key not in found and is_intact(location, shape):
                        found[key] = location
        return found

    def keep(self, values: Mapping[_Key, Location]) -> None:
        """Nothing is left to do: a shard is written where it is computed, so that it never crosses the network."""


def _jobs(folder: Path, prompts: Mapping[str, ProbePrompt], missing: Sequence[_Key]) -> list[_Job]:
    """Prompts that lack the same factors go together, by length, so that little is padded."""
    lacking = defaultdict(list)
    for key in missing:
        lacking[key.prompt].append(key.factor)
    groups = defaultdict(list)
    for prompt_key, factors in lacking.items():
        groups[tuple(factors)].append(prompts[prompt_key])
    return [
        _Job(folder, part, factors)
        for factors, group in groups.items()
        for part in batches(
            sorted(group, key=lambda prompt: (len(prompt.token_ids), prompt.token_ids)), SHARD_EXAMPLES
        )
    ]


def _extract_shard(runner: Runner, job: _Job) -> dict[_Key, Location]:
    names = [prompt.key for prompt in job.prompts]
    paths = {factor: job.folder / f"{content_key(names)}.{factor}.safetensors" for factor in job.factors}
    shapes = factor_shapes(runner, job.factors)
    # Another process may have got here first.
    stored = {factor: list_shard(path) for factor, path in paths.items()}
    if not all(
        stored[factor] and all(is_intact(row, shapes[factor]) for row in stored[factor]) for factor in paths
    ):
        captured = list(capture(runner, job.prompts, job.factors))
        for factor, path in paths.items():
            stored[factor] = write_shard(path, names, torch.cat([batch[factor] for batch in captured]))
    return {
        _Key(location.name, factor): location
        for factor, locations in stored.items()
        for location in locations
    }
