"""Running episodes in jobs, here or on a cluster. A job's episodes are fitted together, and its size follows memory."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float
from torch import Tensor

from relrecall.network.runner import Runner
from relrecall.probing.activations.features import Projection
from relrecall.probing.activations.recall import FeatureSource
from relrecall.probing.activations.store import Store
from relrecall.probing.activations.sweep import is_worth_composing
from relrecall.probing.evaluation.episodes import Episode, EpisodeSampler
from relrecall.probing.evaluation.few_shot_result import SHUFFLED
from relrecall.probing.fitting.classifier import Classifier
from relrecall.probing.fitting.devices import spare_bytes, to_host
from relrecall.probing.fitting.method import Method, Trial, warn_of_overshoots
from relrecall.probing.fitting.products import products_memory
from relrecall.probing.fitting.selection import selection_memory
from relrecall.probing.fitting.training import fit_episodes
from relrecall.questions.workers import run_on_model
from relrecall.runs.resources import announce, batches, shrinking

Logits = Float[Tensor, "query class"]
Plan = Callable[[Episode], Mapping[Any, Trial]]  # an episode's trials, by any names
Attribute = Callable[[FeatureSource, Episode, Classifier, Logits], Sequence[Tensor]]
MAIN = "main"
EPISODES_PER_JOB = 20
EPISODES_PER_LONG_JOB = 200  # where each job composes every layer's weights anew, or takes inner products
EPISODES_PER_DEVICE_JOB = 500
HELD_SHARE = 0.8  # of a device's spare memory, for factors
JOB_SHARE = 0.5  # of what is left, for a job's episodes; the rest is for chunks


class Outcome(NamedTuple):
    """What an episode gave on one feature, on the CPU."""

    feature: str
    episode: Episode
    logits: dict[Any, Logits]  # by the plan's names
    attributions: list[Tensor]
    overshot: list[bool]  # for each fit of adam on the true labels


def main_trial(method: Method, episode: Episode) -> dict[Any, Trial]:
    """Return the plan of one probe, fitted on the episode's support set and asked about all its queries."""
    queries = (*episode.query.ravel().tolist(), *episode.unseen.tolist())
    return {MAIN: method.trial(episode.support, episode.labels, episode.probe_seed, queries)}


def run_episodes(
    sources: Sequence[FeatureSource],
    sampler: EpisodeSampler,
    plan: Plan,
    client: Any,
    attribute: Attribute | None = None,
) -> Iterator[Outcome]:
    """Yield every episode's outcome, feature by feature. `attribute` is called with each classifier, on its device."""
    episodes = list(sampler)
    trials = list(plan(episodes[0]).values())  # every episode's are as large
    store = sources[0].store if client is not None else _held(sources, episodes, trials)
    for source in sources:
        projection = source.projection
        composed = is_worth_composing(projection, len(episodes) * episodes[0].support.size)
        per_job = _job_size(source, trials, len(episodes), composed, client)
        work = functools.partial(_run_job, plan, attribute, projection.name, store, composed)
        label = f"Episodes on {projection.name}, {per_job} at a time"
        overshot = []
        for outcomes in run_on_model(work, projection.runner, batches(episodes, per_job), label, client):
            overshot += [flag for outcome in outcomes for flag in outcome.overshot]
            yield from outcomes
        warn_of_overshoots(overshot, projection.name)


def _held(sources: Sequence[FeatureSource], episodes: Sequence[Episode], trials: list[Trial]) -> Store:
    """Return the features' store, with the drawn examples' factors kept on a GPU for all jobs and features."""
    store, device = sources[0].store, sources[0].projection.device
    if device.type == "cpu":
        return store
    names = sorted({name for source in sources for name in source.projection.factors})
    drawn = np.unique(np.concatenate([episode.rows for episode in episodes]))
    largest_fit = max(
        trial.memory_in_a_batch(source.projection.size) for source in sources for trial in trials
    )
    return store.held_on(device, names, drawn, int(HELD_SHARE * max(0, spare_bytes(device) - largest_fit)))


def _job_size(
    source: FeatureSource, trials: list[Trial], n_episodes: int, composed: bool, client: Any
) -> int:
    """Return how many episodes like the one of these `trials` make a job. Refuses one that cannot fit here."""
    projection = source.projection
    selecting = [trial for trial in trials if trial.method.n_ranked]
    products = max((products_memory(trial) for trial in trials if not trial.method.n_ranked), default=0)
    least_bytes = episode_bytes = selection_memory(source, {trial.support for trial in trials}) + products
    most = EPISODES_PER_LONG_JOB if composed or not selecting else EPISODES_PER_JOB
    if selecting and projection.device.type != "cpu":
        episode_bytes += sum(trial.memory_in_a_batch(projection.size) for trial in selecting)
        most = EPISODES_PER_DEVICE_JOB
    most = min(most, max(1, int(JOB_SHARE * spare_bytes(projection.device)) // episode_bytes))
    n_workers = 1 if client is None else len(client.nthreads())
    per_job = math.ceil(n_episodes / max(n_workers, math.ceil(n_episodes / most)))
    if client is None:
        memory = per_job * episode_bytes if per_job > 1 else least_bytes
        announce(f"Episodes on {projection.name}", memory=memory, device=projection.device)
    return per_job


def _run_job(
    plan: Plan,
    attribute: Attribute | None,
    feature: str,
    store: Store,
    composed: bool,
    runner: Runner,
    episodes: Sequence[Episode],
) -> list[Outcome]:
    source = FeatureSource(Projection(runner, feature), store)
    run = functools.partial(_run_together, source, plan, attribute, composed)
    return [outcome for outcomes in shrinking(run, episodes) for outcome in outcomes]


def _run_together(
    source: FeatureSource,
    plan: Plan,
    attribute: Attribute | None,
    composed: bool,
    episodes: Sequence[Episode],
) -> list[Outcome]:
    plans = [plan(episode) for episode in episodes]
    trials = [list(named.values()) for named in plans]
    fitted = fit_episodes(source, trials, composed=composed, with_classifiers=attribute is not None)
    on_device = []  # for each episode: its logits, its attributions, and its flags
    for episode, named, fits in zip(episodes, plans, fitted, strict=True):
        attributions = [
            part
            for fit in fits
            if attribute and fit.classifier
            for part in attribute(source, episode, fit.classifier(), fit.logits)
        ]
        flags = [
            fit.overshot
            for name, fit in zip(named, fits, strict=True)
            if fit.overshot is not None and name != SHUFFLED
        ]
        on_device.append(([fit.logits for fit in fits], attributions, flags))

    on_host = iter(to_host([tensor for parts in on_device for part in parts for tensor in part]))
    outcomes = []
    for episode, named, parts in zip(episodes, plans, on_device, strict=True):
        logits, attributions, flags = ([next(on_host) for _ in part] for part in parts)
        by_name = dict(zip(named, logits, strict=True))
        outcomes.append(
            Outcome(source.projection.name, episode, by_name, attributions, list(map(bool, flags)))
        )
    return outcomes
