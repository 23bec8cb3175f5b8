"""Running jobs in this process or on a Dask cluster, through the same function."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol, TypeVar

from relrecall.errors import gathering_warnings, warn
from relrecall.runs.progress import progress

Job = TypeVar("Job")
Output = TypeVar("Output")


class Client(Protocol):
    """A Dask client, which is not imported unless one is used."""

    def submit(self, *args: Any, **options: Any) -> Any: ...

    def cancel(self, *args: Any, **options: Any) -> Any: ...

    def nthreads(self) -> Any: ...


def run_jobs(
    work: Callable[[Job], Output], jobs: Sequence[Job], label: str, client: Client | None
) -> Iterator[Output]:
    """Yield `work(job)` for each job, in order."""
    outputs = map(work, jobs) if client is None else _on_cluster(work, jobs, client)
    return iter(progress(outputs, label, len(jobs)))


def _on_cluster(work: Callable[[Job], Output], jobs: Sequence[Job], client: Client) -> Iterator[Output]:
    # Earlier jobs first, so that results are stored, and freed, as they come.
    pending = [
        client.submit(_with_its_warnings, work, job, pure=False, priority=-place)
        for place, job in enumerate(jobs)
    ]
    pending.reverse()
    try:
        while pending:
            output, messages = pending.pop().result()
            for message in messages:
                warn(message)
            yield output
    finally:
        client.cancel(pending)


def _with_its_warnings(work: Callable[[Job], Output], job: Job) -> tuple[Output, list[str]]:
    """Nobody reads a worker's log."""
    with gathering_warnings() as gathered:
        return work(job), gathered
