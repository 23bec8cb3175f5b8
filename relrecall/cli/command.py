"""What a command is: a dataclass whose fields are its own flags. Importing one must not import torch."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import relrecall as rr
from relrecall.cli.flags import flag_of
from relrecall.cli.printing import as_json, as_text, tell
from relrecall.errors import RelrecallError, gathering_warnings, warn, warnings_of, with_warnings
from relrecall.options import REQUIRED, option
from relrecall.options.general import (
    ChoosingOptions,
    FactOptions,
    LoadingOptions,
    ReadingOptions,
    RunningOptions,
)
from relrecall.runs.files import require_no_overwrite, require_writable

PROBING_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TRACING_MODEL = "openai-community/gpt2"
INPUT_FLAGS = ("data", "templates", "input", "load", "swap-from", "judgements")  # no output may replace these
ON_THE_SAMPLE = (
    "This ran on the bundled sample, a few model-written rows that only show how relrecall works. "
    "Give --data for numbers that you can report."
)
COMMANDS: dict[str, type[Command]] = {}
Results = dict[str, Any]  # by title; the first is the main one


@dataclass(kw_only=True)
class Command:
    """A subclass that gives a `name` becomes a command, and its docstring the help.

    Attributes:
        takes: The library's groups of options for which it has flags, besides those of its base classes.
        several: Those of their flags that take a list here.
        flags: Those that were given, by name.
    """

    takes: ClassVar[tuple[type, ...]] = ()
    several: ClassVar[tuple[str, ...]] = ()

    name: ClassVar[str] = ""

    flags: dict[str, Any]
    json: bool = option(False, "Print one JSON object.", heading="Output")

    def __init_subclass__(cls, name: str = "") -> None:
        if name:
            COMMANDS[name], cls.name = cls, name

    def execute(self) -> tuple[str, int]:
        """What to print, and the exit code."""
        raise NotImplementedError

    def given(self, *groups: type) -> dict[str, Any]:
        """As keywords, the options of these groups whose flags were given. The rest keep the library's defaults."""
        fields = [field for group in groups for field in dataclasses.fields(group)]
        return {field.name: self.flags[flag] for field in fields if (flag := flag_of(field)) in self.flags}


@dataclass(kw_only=True)
class Reporting(Command):
    """A command that gives results, and can write their report."""

    title: ClassVar[str] = ""  # of the report; by default it names the results
    prints: ClassVar[str] = ""  # the main result's table that is printed below it

    out: str | None = option(
        None, "Write report.html, result.zip and the tables as CSV here.", metavar="DIR", heading="Output"
    )
    overwrite: bool = option(
        False, "Replace files that are not an earlier report's of this kind, but no input.", heading="Output"
    )

    def run(self) -> Results:
        raise NotImplementedError

    def printed_table(self, result: Any) -> Any:
        """A table of the main result, to print below it."""
        return getattr(result, self.prints, None)

    def opening(self, results: Results) -> list[Any]:
        """The blocks that stand before the results in their report."""
        return []

    def execute(self) -> tuple[str, int]:
        from relrecall.results.reports import write_report

        if self.out:
            self._require_safe(Path(self.out).expanduser())
        with self.resources(), gathering_warnings() as gathered:
            results = self.run()
            takes_data = hasattr(self, "data")  # the demo does not, and says itself what it runs on
            if takes_data and any(result.settings.get("data") == "sample" for result in results.values()):
                warn(ON_THE_SAMPLE)
        (title, main), *others = results.items()
        shown_below = warnings_of([result for _, result in others])
        results[title] = main = with_warnings(main, (each for each in gathered if each not in shown_below))
        if self.out:
            opening = self.opening(results)
            page = write_report(
                Path(self.out),
                results,
                self.inputs(),
                title=self.title,
                opening=opening,
                overwrite=self.overwrite,
                command=self.name,
            )
            tell(f"Wrote {page}")
        text = as_json(results) if self.json else as_text(results, self.printed_table(main))
        return text, 0 if getattr(main, "passed", True) else 1

    @contextlib.contextmanager
    def resources(self) -> Iterator[None]:
        """What must be open while the command runs."""
        yield

    def inputs(self) -> list[Path]:
        """The files that are read, including the result in a report's folder."""
        named = [self.flags[name] for name in INPUT_FLAGS if self.flags.get(name)]
        paths = [Path(name).expanduser() for name in (*named, *self.flags.get("files", ()))]
        return [path / "result.zip" if path.is_dir() else path for path in paths]

    def _require_safe(self, folder: Path) -> None:
        """Fail now, not after the run, when the tables' names are not yet known."""
        from relrecall.results.overwriting import EarlierReport

        for path in self.inputs():
            if path.resolve().parent == folder.resolve() and path.name.lower().endswith(
                (".csv", "result.zip")
            ):
                raise RelrecallError(f"--out could write over {path}. Choose another folder.")
        require_no_overwrite([folder / "result.zip", folder / "report.html"], self.inputs())
        if not self.overwrite:
            EarlierReport.of(folder).require_room_for(self.name)
        require_writable(folder)


@dataclass(kw_only=True)
class Analysis(Reporting):
    """A command that runs a model."""

    takes: ClassVar[tuple[type, ...]] = (LoadingOptions,)
    default_model: ClassVar[str] = PROBING_MODEL

    model: str | None = option(
        None,
        f"A hub name or a folder. By default {PROBING_MODEL} for probing, and otherwise {TRACING_MODEL}.",
        heading="Loading the model",
    )

    def load_model(self, **defaults: Any) -> rr.Model:
        options: dict[str, Any] = {"model": self.default_model} | defaults | self.given(LoadingOptions)
        options |= {"model": self.model} if self.model else {}
        return rr.load_model(**options)

    def model_of(self, saved: rr.Result) -> rr.Model:
        """The model that a saved result names, with its edits; or that of --model."""
        from relrecall.models.model import runner_of
        from relrecall.network.loading.folders import location_of
        from relrecall.network.opening import precision_of, require_saved_weights

        recorded = {} if "dtype" in self.flags else precision_of(saved.settings)
        if not self.model:
            recorded |= {"model": location_of(saved.settings), "revision": saved.settings.get("revision")}
        model = self.load_model(**recorded).with_edits(*saved.edits)
        if not self.model:
            require_saved_weights(runner_of(model), saved.settings)
        return model

    def inputs(self) -> list[Path]:
        """The files that are read, including a model's own."""
        model_files = Path(self.model).expanduser().glob("*.*") if self.model else []
        return [
            *super().inputs(),
            *(path for path in model_files if path.suffix in (".json", ".safetensors", ".bin", ".jinja")),
        ]


@dataclass(kw_only=True)
class DataAnalysis(Analysis):
    """An analysis of a set of examples or facts."""

    takes: ClassVar[tuple[type, ...]] = (ChoosingOptions, ReadingOptions, FactOptions, RunningOptions)

    data: str | None = option(
        None,
        "A file or a folder; or sample (the default), fewrel, fewrel-nyt, pararel, relations or conflict.",
        heading="Choosing rows",
    )
    scheduler: str | None = option(
        None, "Run on the Dask cluster at this address.", metavar="ADDRESS", heading="Running"
    )

    def __post_init__(self) -> None:
        self.client: Any = None

    @contextlib.contextmanager
    def resources(self) -> Iterator[None]:
        with _connect(self.scheduler) if self.scheduler else contextlib.nullcontext() as self.client:
            yield

    def reading_options(self) -> dict[str, Any]:
        options = self.given(ReadingOptions)
        return options | ({"columns": dict(options["columns"])} if "columns" in options else {})

    def load_facts(self, source: str | None = None) -> rr.Facts:
        options = self.reading_options() | self.given(ChoosingOptions, FactOptions)
        facts = rr.load_facts(source or self.data or "sample", **options)
        if facts.left_out:
            tell(facts)
        return facts

    def running_options(self) -> dict[str, Any]:
        return self.given(RunningOptions) | {"client": self.client}


@dataclass(kw_only=True)
class EditAnalysis(DataAnalysis):
    """An analysis of facts with new objects, which the bundled sample lacks."""

    default_model = TRACING_MODEL

    data: str = option(
        REQUIRED, "A file, a folder or a data set in which each fact has a rival.", heading="Choosing rows"
    )


def load_probe(path: str) -> rr.Probe:
    return rr.load(path, rr.Probe)


def _connect(address: str) -> Any:
    try:
        from distributed import Client
    except ImportError as error:
        raise RelrecallError(
            '--scheduler needs Dask. In the project\'s folder, run: pip install ".[dask]"'
        ) from error
    try:
        return Client(address, timeout=15, set_as_default=False)
    except (OSError, ValueError) as error:
        raise RelrecallError(
            f"No Dask scheduler answers at {address}. Start one, or leave --scheduler out."
        ) from error
