"""Running an analysis over episodes, here or on a cluster. Those of one job select their features together."""

import functools
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from relrecall.models.runner import Runner
from relrecall.models.workers import run_on_model
from relrecall.probing.activations.features import Projection
from relrecall.probing.activations.recall import FeatureSource
from relrecall.probing.activations.store import Store
from relrecall.probing.activations.sweep import is_worth_composing
from relrecall.probing.evaluation.episodes import Episode, Sampler
from relrecall.probing.fitting.selection import Request, select_features, selection_memory
from relrecall.probing.fitting.support import Method, Support
from relrecall.runs.progress import progress
from relrecall.runs.resources import announce, batches

Output = TypeVar("Output")
Plan = Callable[[Episode], Mapping[Hashable, Request]]  # the support sets that an episode needs, by any names
Work = Callable[[FeatureSource, Episode, Mapping[Any, Support]], Output]
MAIN = "main"
EPISODES_PER_JOB = 20
EPISODES_PER_COMPOSING_JOB = 200  # as each job composes every layer's weights anew
JOB_BYTES = 2**30


def main_support(method: Method, episode: Episode) -> dict[Hashable, Request]:
    return {MAIN: method.request(episode.support, episode.labels)}


def run_episodes(
    source: FeatureSource, sampler: Sampler, plan: Plan, work: Work[Output], client: Any
) -> Iterator[tuple[Episode, Output]]:
    episodes, projection = list(sampler), source.projection
    composed = is_worth_composing(projection, len(episodes) * episodes[0].support.size)
    episode_bytes = selection_memory(source, list(plan(episodes[0]).values()))
    most = min(
        EPISODES_PER_COMPOSING_JOB if composed else EPISODES_PER_JOB, max(1, JOB_BYTES // episode_bytes)
    )
    n_workers = 1 if client is None else len(client.nthreads())
    per_job = math.ceil(len(episodes) / max(n_workers, math.ceil(len(episodes) / most)))
    if client is None:
        announce(f"Episodes on {projection.name}", memory=per_job * episode_bytes, device=projection.device)

    task = functools.partial(_run_job, plan, work, projection.name, source.store, composed)
    label = f"Episodes on {projection.name}, {per_job} at a time"
    outputs = run_on_model(task, projection.runner, batches(episodes, per_job), label, client)
    return zip(episodes, (output for job in outputs for output in job), strict=True)


def _run_job(
    plan: Plan,
    work: Work[Output],
    feature: str,
    store: Store,
    composed: bool,
    runner: Runner,
    episodes: Sequence[Episode],
) -> list[Output]:
    source, plans = FeatureSource(Projection(runner, feature), store), list(map(plan, episodes))
    requests = [request for named in plans for request in named.values()]
    rankings = dict(zip(requests, select_features(source, requests, composed=composed), strict=True))
    outputs = []
    for episode, named in progress(zip(episodes, plans, strict=True), "Fitting probes", len(episodes)):
        supports = {name: Support(source, request, rankings[request]) for name, request in named.items()}
        outputs.append(work(source, episode, supports))
    return outputs
