"""The commands that set a passage against memory, and one result or model against another."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import relrecall as rr
from relrecall.cli.command import TRACING_MODEL, DataAnalysis, EditAnalysis, Reporting, Results
from relrecall.errors import RelrecallError
from relrecall.options import REQUIRED, option
from relrecall.options.general import LoadingOptions, MentionOptions
from relrecall.options.recall import ConflictOptions, ContextOptions, PairingOptions
from relrecall.options.rewriting import PerplexityOptions
from relrecall.options.tracing import SimilarityOptions


@dataclass(kw_only=True)
class Conflict(DataAnalysis, name="conflict"):
    """Whether the model follows a contradicting passage or its memory."""

    takes = (ConflictOptions, MentionOptions)
    prints = "shares"
    default_model = TRACING_MODEL

    def run(self) -> Results:
        facts, options = self.load_facts(), self.given(*self.takes) | self.running_options()
        return {"Conflict": rr.conflict(self.load_model(), facts, **options)}


@dataclass(kw_only=True)
class ScoreEdit(EditAnalysis, name="score-edit"):
    """Efficacy, paraphrase and neighbourhood scores of an edit to --model."""

    takes = (PerplexityOptions, ContextOptions, MentionOptions)
    prints = "intervals"

    after: str = option(REQUIRED, "The edited model: a hub name or a folder.", metavar="MODEL")

    def run(self) -> Results:
        facts, options = self.load_facts(), self.given(*self.takes) | self.running_options()
        loading: dict[str, Any] = self.given(LoadingOptions) | {"revision": None}
        return {
            "Edit scores": rr.score_edit(
                self.load_model(), rr.load_model(self.after, **loading), facts, **options
            )
        }


@dataclass(kw_only=True)
class Compare(Reporting, name="compare"):
    """Pair saved results of one kind, each against the first."""

    takes = (PairingOptions, SimilarityOptions)
    prints = "differences"

    files: Sequence[str] = option(
        REQUIRED, "Saved results, or reports' folders.", positional=True, metavar="FILE"
    )
    names: Sequence[str] = option((), "What to call them. By default, their files' names.", metavar="NAME")

    def run(self) -> Results:
        paths = [Path(file).expanduser().resolve() for file in self.files]
        stems, shared = [path.stem for path in paths], os.path.commonpath(paths)
        within = [str(path.relative_to(shared)) for path in paths]  # a report holds no absolute path
        names = self.names or (stems if len(set(stems)) == len(stems) else within)
        if len(set(names)) != len(self.files) or len(names) != len(self.files):
            raise RelrecallError("Give each file once, and with --names, a name of its own for each.")
        results = dict(zip(names, map(rr.load, self.files), strict=True))
        return {"Comparison": rr.compare(results, **self.given(*self.takes))}
