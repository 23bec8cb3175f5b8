"""Running jobs that need the model: here, or on Dask workers that each load the same one."""

import functools
import json
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from relrecall.errors import RelrecallError
from relrecall.network.editing.edits import edits_from_settings
from relrecall.network.loading.fingerprint import buffer_samples
from relrecall.network.loading.tracking import Tracker
from relrecall.network.opening import current_runner, reopen_weights
from relrecall.network.runner import Runner
from relrecall.network.running.precision import in_full_precision
from relrecall.runs.jobs import run_jobs

Job = TypeVar("Job")
Output = TypeVar("Output")

_loaded: dict["Recipe", Tracker] = {}  # at most one, on a worker
_loading = threading.Lock()


@dataclass(frozen=True)
class Recipe:
    """What a worker needs to load the same base model."""

    settings: str  # as JSON
    weights_hash: str
    buffers: tuple[float, ...]
    trust_remote_code: bool

    @classmethod
    def of(cls, runner: Runner) -> "Recipe":
        if not runner.is_cacheable:
            raise RelrecallError(
                "A model with a Hook, or with modules of your own, cannot be sent to a cluster. Leave client out, "
                "or use a declared edit, such as rr.Ablate or rr.Steer."
            )
        return cls(
            settings=json.dumps(runner.unedited.settings | {"model": runner.tracker.provenance.location}),
            weights_hash=runner.hash_weights(with_buffers=False),
            buffers=buffer_samples(runner.network.module),
            trust_remote_code=runner.tracker.provenance.trust_remote_code,
        )

    def load(self) -> Tracker:
        tracker = reopen_weights(json.loads(self.settings), trust_remote_code=self.trust_remote_code)
        loaded = Recipe.of(current_runner(tracker))
        has_same_buffers = len(loaded.buffers) == len(self.buffers) and np.allclose(
            loaded.buffers, self.buffers, rtol=1e-3, atol=1e-7, equal_nan=True
        )
        if loaded.weights_hash != self.weights_hash or not has_same_buffers:
            raise RelrecallError(
                f"A worker's {tracker.provenance.name} differs from yours. Save your model to a folder that the "
                "workers share, load it from there, and install the same versions everywhere."
            )
        return tracker


def run_on_model(
    work: Callable[[Runner, Job], Output], runner: Runner, jobs: Sequence[Job], label: str, client: Any
) -> Iterator[Output]:
    """Yield `work(runner, job)` for each job, in order."""
    if client is None or not jobs:
        return run_jobs(functools.partial(work, runner), jobs, label, None)
    return run_jobs(
        functools.partial(_on_worker, work, Recipe.of(runner), runner.settings), jobs, label, client
    )


@in_full_precision()
def _on_worker(
    work: Callable[[Runner, Job], Output], recipe: Recipe, settings: dict[str, Any], job: Job
) -> Output:
    with _loading:  # held throughout, as a job plans its memory as if it were alone
        if recipe not in _loaded:
            _loaded.clear()
            _loaded[recipe] = recipe.load()
        return work(current_runner(_loaded[recipe], edits_from_settings(settings)), job)
