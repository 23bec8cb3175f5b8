"""Running jobs in this process or on a Dask cluster, through the same function."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from tqdm.auto import tqdm

if TYPE_CHECKING:
    from relrecall.models.loading import Recipe
    from relrecall.models.model import Model

Job = TypeVar("Job")
Output = TypeVar("Output")

_worker_models: dict["Recipe", "Model"] = {}
_worker_lock = threading.Lock()


def progress(items: Iterable[Job], label: str, total: int | None = None) -> Iterable[Job]:
    """A bar on stderr, for work that lasts. TQDM_DISABLE=1 turns it off."""
    return tqdm(items, desc=label, total=total, delay=2, mininterval=1, leave=False)


def run_jobs(
    work: Callable[["Model", Job], Output], model: "Model", jobs: Sequence[Job], label: str, client: Any
) -> Iterator[Output]:
    """Yield `work(model, job)` for each job, in order."""
    if client is None or not jobs:
        outputs = (work(model, job) for job in jobs)
    else:
        outputs = _on_cluster(work, model, jobs, client)
    return iter(progress(outputs, label, len(jobs)))


def _on_cluster(work: Callable[..., Output], model: "Model", jobs: Sequence[Any], client: Any) -> Any:
    from relrecall.models.loading import Recipe

    recipe = Recipe.of(model)
    # Earlier jobs first, so that results are stored, and freed, as they come.
    pending = [
        client.submit(_on_worker, work, recipe, job, pure=False, priority=-place)
        for place, job in enumerate(jobs)
    ][::-1]
    try:
        while pending:
            yield pending.pop().result()
    finally:
        client.cancel(pending)


def _on_worker(work: Callable[..., Output], recipe: "Recipe", job: Any) -> Output:
    # Hooks live on the model, so a worker's threads take turns.
    with _worker_lock:
        if recipe not in _worker_models:
            _worker_models.clear()
            _worker_models[recipe] = recipe.load()
        return work(_worker_models[recipe], job)
