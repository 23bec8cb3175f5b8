"""What a command is: a dataclass whose fields are its flags. Importing a command must not import torch."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import simple_parsing

import relrecall as rr
from relrecall.cli.printing import as_json, as_text, tell
from relrecall.errors import RelrecallError
from relrecall.runs.files import require_no_overwrite, require_writable

PROBING_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TRACING_MODEL = "openai-community/gpt2"
COMMANDS: dict[str, type[Command]] = {}
Results = dict[str, Any]  # by title; the first is the main one


def flag(help: str, default: Any = None, **options: Any) -> Any:
    """A field with its help. `options` are those of argparse's `add_argument`."""
    # Left to itself, simple_parsing lets an optional flag stand without a value, and names values by their type.
    options = {"nargs": None, "metavar": None, "required": False, "help": help} | options
    if isinstance(default, list):
        return simple_parsing.field(default_factory=default.copy, **options)
    return simple_parsing.field(default=default, **options)


def switch(help: str) -> Any:
    return simple_parsing.field(default=False, help=help, action="store_true")


def required(help: str, **options: Any) -> Any:
    return flag(help, dataclasses.MISSING, required=True, **options)


def input_file(help: str, metavar: str = "FILE") -> Any:
    """A flag that names something to read, which no output may then replace."""
    return flag(help, metavar=metavar, metadata={"is_input": True})


def field_and_key(text: str) -> tuple[str, str]:
    field, key = text.split("=", 1)
    return field, key


def given(**arguments: Any) -> dict[str, Any]:
    """Without the flags that were left out, so that the library's defaults apply."""
    return {name: value for name, value in arguments.items() if value is not None}


@dataclass(kw_only=True)
class Command:
    """A subclass that gives a `name` becomes a command, and its docstring the help."""

    json: bool = switch("print one JSON object")

    def __init_subclass__(cls, name: str = "") -> None:
        if name:
            COMMANDS[name] = cls

    def execute(self) -> tuple[str, int]:
        """What to print, and the exit code."""
        raise NotImplementedError


@dataclass(kw_only=True)
class Analysis(Command):
    """A command that runs a model, and gives results."""

    default_model: ClassVar[str] = PROBING_MODEL

    model: str | None = flag(f"hub name or folder (default: {PROBING_MODEL}; for tracing, {TRACING_MODEL})")
    revision: str | None = flag("the model's branch, tag or commit, such as step1000")
    device: str = flag("auto, cpu, cuda, mps, or split for all GPUs", "auto")
    dtype: str | None = flag("the weights' type: float32 (default), bfloat16 or float16")
    compute_dtype: str | None = flag("float32 computes in full precision on half-precision weights")
    trust_remote_code: bool = switch("let the model's repository run its own code")
    out: str | None = flag("write report.html, result.zip and the tables as CSV here", metavar="DIR")

    def run(self) -> Results:
        raise NotImplementedError

    def printed_table(self, result: Any) -> Any:
        """A table of the main result, to print below it."""
        return None

    def execute(self) -> tuple[str, int]:
        from relrecall.results.reports import write_report

        if self.out:
            self._require_safe(Path(self.out).expanduser())
        with self.resources():
            results = self.run()
        main = next(iter(results.values()))
        if self.out:
            tell(f"Wrote {write_report(Path(self.out), results, self.inputs())}")
        text = as_json(results) if self.json else as_text(results, self.printed_table(main))
        return text, 0 if getattr(main, "passed", True) else 1

    @contextlib.contextmanager
    def resources(self) -> Iterator[None]:
        """What must be open while the command runs."""
        yield

    def load_model(self, **defaults: Any) -> rr.Model:
        flags = given(
            model=self.model, dtype=self.dtype, revision=self.revision, compute_dtype=self.compute_dtype
        )
        options = {"model": self.default_model} | defaults | flags
        return rr.load_model(**options, device=self.device, trust_remote_code=self.trust_remote_code)

    def model_of(self, saved: rr.Result) -> rr.Model:
        """The model that a saved result names, with its edits; or that of --model."""
        from relrecall.models.load import require_saved_adapters

        names = ["model", "dtype", "compute_dtype", *([] if self.model else ["revision"])]
        model = self.load_model(**{name: saved.settings.get(name) for name in names}).with_edits(*saved.edits)
        if not self.model:
            require_saved_adapters(model, saved.settings)
        return model

    def inputs(self) -> list[Path]:
        """The files that are read, including a model's own and the result in a report's folder."""
        names = [
            getattr(self, field.name) for field in dataclasses.fields(self) if field.metadata.get("is_input")
        ]
        paths = [Path(name).expanduser() for name in names if name]
        model_files = Path(self.model).expanduser().glob("*.*") if self.model else []
        return [
            *(path / "result.zip" if path.is_dir() else path for path in paths),
            *(path for path in model_files if path.suffix in (".json", ".safetensors", ".bin", ".jinja")),
        ]

    def _require_safe(self, folder: Path) -> None:
        """Fail now, not after the run, when the tables' names are not yet known."""
        for path in self.inputs():
            if path.resolve().parent == folder.resolve() and path.name.lower().endswith(
                (".csv", "result.zip")
            ):
                raise RelrecallError(f"--out could write over {path}. Choose another folder.")
        require_no_overwrite([folder / "result.zip", folder / "report.html"], self.inputs())
        require_writable(folder)


@dataclass(kw_only=True)
class WithBos:
    bos: bool = switch(
        "put a BOS first (by default: the tokenizer decides for probes and traces, else there is one)"
    )
    no_bos: bool = switch("leave the BOS out")

    def bos_option(self) -> dict[str, Any]:
        if self.bos and self.no_bos:
            raise RelrecallError("Give --bos or --no-bos, not both.")
        return {"bos": self.bos} if self.bos or self.no_bos else {}


@dataclass(kw_only=True)
class WithFraming(WithBos):
    chat: Any = flag(
        "put the prompt in the chat template: as the user's turn, or as the answer's opening after this TEXT",
        nargs="?",
        const=True,
        type=str,
        metavar="TEXT",
    )

    def framing_options(self) -> dict[str, Any]:
        return self.bos_option() | given(chat=self.chat)


@dataclass(kw_only=True)
class DataAnalysis(Analysis):
    """An analysis of a set of examples or facts."""

    data: str | None = input_file(
        "a file or a folder, sample (default), or fewrel, fewrel-nyt, pararel or relations", metavar="DATA"
    )
    encoding: str | None = flag("the text files' encoding (default: Unicode or Windows-1252, told apart)")
    per_relation: int | None = flag("draw at most N rows of each relation", metavar="N")
    data_seed: int = flag("the seed of that draw", 0, metavar="N")
    relations: list[str] | None = flag("keep only these relations, or all", nargs="+", metavar="RELATION")
    skip_bad_rows: bool = switch("skip and count bad rows instead of stopping")
    columns: list[Any] | None = flag(
        "your own keys for some fields, such as subject=head.name",
        nargs="+",
        type=field_and_key,
        metavar="FIELD=KEY",
    )
    templates: str | None = input_file("for facts: a table or a folder of templates, or one template")
    wide: bool = switch(
        "for pararel: all templates that end in the object, and subjects with several objects"
    )
    no_cache: bool = switch("neither read nor keep cached work")
    scheduler: str | None = flag("run on the Dask cluster at this address", metavar="ADDRESS")

    def __post_init__(self) -> None:
        self.client: Any = None

    @contextlib.contextmanager
    def resources(self) -> Iterator[None]:
        with _connect(self.scheduler) if self.scheduler else contextlib.nullcontext() as self.client:
            yield

    def reading_options(self) -> dict[str, Any]:
        return {
            "encoding": self.encoding,
            "skip_bad_rows": self.skip_bad_rows,
            "columns": self.columns and dict(self.columns),
        }

    def choosing_options(self) -> dict[str, Any]:
        return {"per_relation": self.per_relation, "relations": self.relations, "seed": self.data_seed}

    def load_facts(self, source: str | None = None) -> rr.Facts:
        options: dict[str, Any] = DataAnalysis.reading_options(self) | self.choosing_options()
        facts = rr.load_facts(
            source or self.data or "sample", templates=self.templates, wide=self.wide, **options
        )
        if facts.left_out:
            tell(facts)
        return facts

    def running_options(self) -> dict[str, Any]:
        return {"cache": not self.no_cache, "client": self.client}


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
