"""Computing the factors that a folder lacks, in shards that survive an interruption."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch

from relrecall.network.runner import Runner
from relrecall.probing.activations.capture import Factors, capture, factor_shapes
from relrecall.probing.activations.prompts import ProbePrompt
from relrecall.probing.activations.store import Store
from relrecall.questions.workers import run_on_model
from relrecall.runs.cache import content_key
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

    def path(self, factor: str) -> Path:
        return self.folder / f"{content_key([prompt.key for prompt in self.prompts])}.{factor}.safetensors"


def stored_factors(
    runner: Runner,
    prompts: Sequence[ProbePrompt],
    names: Collection[str],
    folder: Path,
    client: Client | None,
) -> Store:
    """Return where these factors of each prompt lie, after computing those that the folder lacks."""
    shapes, prompt_keys = factor_shapes(runner, names), [prompt.key for prompt in prompts]

    def compute(missing: list[_Key]) -> Iterator[dict[_Key, Location]]:
        jobs = _jobs(folder, dict(zip(prompt_keys, prompts, strict=True)), missing)
        sizes = [4 * len(job.prompts) * sum(math.prod(shapes[name]) for name in job.factors) for job in jobs]
        work = f"Extracting {sum(len(job.prompts) for job in jobs)} prompts"
        announce(work, memory=4 * max(sizes), device=runner.device, disk=sum(sizes), folder=folder)
        if client is not None:
            return run_on_model(_run_and_write, runner, jobs, "Extracting shards", client)
        return _written_meanwhile(jobs, run_on_model(_run, runner, jobs, "Extracting shards", None))

    keys = [_Key(prompt, factor) for factor in shapes for prompt in prompt_keys]
    locations = cached_map(keys, _Shards(folder, shapes), compute)
    return Store(dict(zip(shapes, map(tuple, batches(locations, len(prompts))), strict=True)), shapes)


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


def _run(runner: Runner, job: _Job) -> Factors:
    """Return the job's factors, on the CPU; or none, if another process has stored them first."""
    shapes = factor_shapes(runner, job.factors)
    stored = {factor: list_shard(job.path(factor)) for factor in job.factors}
    if all(rows and all(is_intact(row, shapes[factor]) for row in rows) for factor, rows in stored.items()):
        return {}
    captured = list(capture(runner, job.prompts, job.factors))
    return {factor: torch.cat([batch[factor] for batch in captured]).cpu() for factor in job.factors}


def _write(job: _Job, factors: Factors) -> dict[_Key, Location]:
    names = [prompt.key for prompt in job.prompts]
    for factor, values in factors.items():
        write_shard(job.path(factor), names, values)
    paths = {factor: str(job.path(factor)) for factor in job.factors}
    return {
        _Key(name, factor): Location(path, row, name)
        for factor, path in paths.items()
        for row, name in enumerate(names)
    }


def _run_and_write(runner: Runner, job: _Job) -> dict[_Key, Location]:
    return _write(job, _run(runner, job))


def _written_meanwhile(jobs: Sequence[_Job], outputs: Iterator[Factors]) -> Iterator[dict[_Key, Location]]:
    """Hash and write each job's factors while the next job runs. An interrupt waits for the write in hand."""
    with ThreadPoolExecutor(1) as writer:
        writing: list[Future[dict[_Key, Location]]] = []
        for job, factors in zip(jobs, outputs, strict=True):
            yield from (earlier.result() for earlier in writing)
            writing = [writer.submit(_write, job, factors)]
        yield from (last.result() for last in writing)
