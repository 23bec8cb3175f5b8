"""Work on many items that is kept as it is finished, here or on a cluster."""

import functools
import itertools
import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import torch

from relrecall.network.runner import Runner
from relrecall.questions.engine.budget import CPU_BUDGET, DEVICE_BUDGET
from relrecall.questions.workers import run_on_model
from relrecall.runs.cache import cache_folder, content_key
from relrecall.runs.jobs import Client
from relrecall.runs.resources import announce
from relrecall.runs.resumable import Fields, TensorCache, cached_map

PASSES_PER_JOB = 4
JOBS_PER_WORKER = 2
AS_JSON = "json"  # the stored field that holds all those that are not tensors


class Item(Protocol):
    @property
    def cache_key(self) -> object:
        """All that shapes its value, but for the model and the task's options."""


Input = TypeVar("Input", bound=Item)
Value = TypeVar("Value", bound=tuple[Any, ...])


@dataclass(frozen=True)
class Task(Generic[Value]):
    """What an analysis computes for each item.

    Attributes:
        name: Its name in the cache.
        version: Raise it whenever the values would change, so that none that was kept is misread.
        label: What its progress bar says.
        work: Called as `work(runner, items, **options)`, it returns each item's value.
        value: The class of those values: a NamedTuple, whose fields are tensors or what JSON can hold.
        tokens: Called as `tokens(item, **options)`: about how many tokens an item adds to a pass.
        kind: The part of the cache that holds it.
        sharing: For an item that takes many passes by itself: what those that share their work have in common. On a
            CPU each run of such items is a job, so that an interrupt loses little.
    """

    name: str
    version: int
    label: str
    work: Callable[..., Sequence[Value]]
    value: type[Value]
    tokens: Callable[..., float]
    kind: str = "flow"
    sharing: Callable[[Any], object] | None = None


class Run(NamedTuple):
    """Where an analysis runs, and whether its work is kept."""

    runner: Runner
    cache: bool = False
    client: Client | None = None

    def map(
        self,
        task: Task[Value],
        items: Sequence[Input],
        *,
        unkeyed: dict[str, Any] | None = None,
        value_bytes: Callable[[Input], int] | None = None,
        **options: Any,
    ) -> list[Value]:
        """Each item's value, on the CPU.

        Args:
            task: What to compute.
            items: Those with equal keys are computed once.
            unkeyed: Options of the work that do not change its values.
            value_bytes: An item's size, by which a run that cannot fit is refused before it starts.
            options: Those that do. Their `repr` enters the key.
        """
        runner, folder = self.runner, None
        if self.cache and runner.is_cacheable:
            of_model = (runner.fingerprint, runner.tokenizer.fingerprint)
            folder = cache_folder(task.kind) / content_key(of_model, task.name, task.version, repr(options))
        keys = [content_key(item.cache_key) for item in items]
        item_of = dict(zip(keys, items, strict=True))
        work = functools.partial(_run_job, functools.partial(task.work, **options, **unkeyed or {}))

        def compute(missing: list[str]) -> Iterator[dict[str, Fields]]:
            if value_bytes is not None:
                size = sum(value_bytes(item_of[key]) for key in missing)
                disk = 0 if folder is None else size
                announce(
                    task.label,
                    memory=2 * size,
                    device=torch.device("cpu"),
                    disk=disk,
                    folder=cache_folder(task.kind),
                )
            groups = list(self._jobs(task, {key: item_of[key] for key in missing}, options))
            jobs = [[item_of[key] for key in group] for group in groups]
            for group, values in zip(
                groups, run_on_model(work, runner, jobs, task.label, self.client), strict=True
            ):
                yield {key: _stored(value) for key, value in zip(group, values, strict=True)}

        return [
            task.value(**_restored(fields))
            for fields in cached_map(keys, TensorCache(folder) if folder else None, compute)
        ]

    def _jobs(
        self, task: Task[Any], items: Mapping[str, Any], options: dict[str, Any]
    ) -> Iterator[list[str]]:
        """Runs of keys that fill a few passes. A cluster's workers may have devices, and each gets some work."""
        tokens = {key: task.tokens(item, **options) for key, item in items.items()}
        is_on_cpu = self.runner.device.type == "cpu" and self.client is None
        most = float(PASSES_PER_JOB * (CPU_BUDGET if is_on_cpu else DEVICE_BUDGET).tokens)
        if self.client is not None:
            n_workers = max(1, len(self.client.nthreads()))
            finite = sum(size for size in tokens.values() if size < math.inf)
            most = min(most, finite / (JOBS_PER_WORKER * n_workers))
        for _, keys in itertools.groupby(
            items, lambda key: is_on_cpu and task.sharing and task.sharing(items[key])
        ):
            job: list[str] = []
            used = 0.0
            for key in keys:
                if job and used + tokens[key] > most:
                    yield job
                    job, used = [], 0.0
                job.append(key)
                used += tokens[key]
            yield job


def _run_job(
    work: Callable[[Runner, Sequence[Input]], Sequence[Value]], runner: Runner, items: Sequence[Input]
) -> Any:
    return runner.without_waiting(lambda deferring: list(work(deferring, items)))


def _stored(value: Any) -> Fields:
    tensors = {name: field for name, field in value._asdict().items() if isinstance(field, torch.Tensor)}
    if others := {name: field for name, field in value._asdict().items() if name not in tensors}:
        tensors[AS_JSON] = torch.frombuffer(bytearray(json.dumps(others), "ascii"), dtype=torch.uint8)
    return tensors


def _restored(fields: Fields) -> dict[str, Any]:
    others = json.loads(fields[AS_JSON].numpy().tobytes()) if AS_JSON in fields else {}
    return {name: field for name, field in fields.items() if name != AS_JSON} | others
