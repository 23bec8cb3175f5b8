"""The commands that write facts into a model's weights."""

from dataclasses import dataclass
from pathlib import Path

import relrecall as rr
from relrecall.cli.command import EditAnalysis, Results
from relrecall.cli.printing import tell
from relrecall.options import option
from relrecall.options.general import MentionOptions, PathOptions
from relrecall.options.recall import ContextOptions
from relrecall.options.rewriting import (
    EditedLayerOptions,
    PerplexityOptions,
    RewritingOptions,
    TriedLayersOptions,
)
from relrecall.runs.files import require_empty

SHARED = (RewritingOptions, PerplexityOptions, ContextOptions, MentionOptions, PathOptions)


@dataclass(kw_only=True)
class Rewrite(EditAnalysis, name="rewrite"):
    """Write each fact's rival into the weights, and score the edit."""

    takes = (EditedLayerOptions, *SHARED)
    prints = "intervals"

    save_model: str | None = option(
        None, "Write the edited model to this new folder, for transformers.", metavar="DIR", heading="Output"
    )

    def run(self) -> Results:
        if self.save_model:
            require_empty(Path(self.save_model).expanduser())
        facts, model = self.load_facts(), self.load_model()
        rewriting = rr.rewrite(model, facts, **self.given(*self.takes) | self.running_options())
        if self.save_model:
            tell(f"Wrote {rewriting.apply(model).save_pretrained(self.save_model)}")
        return {"Rewriting": rewriting}


@dataclass(kw_only=True)
class RewriteLayers(EditAnalysis, name="rewrite-layers"):
    """Rewrite each fact in each layer, and show the scores beside the facts' trace."""

    takes = (TriedLayersOptions, *SHARED)
    prints = "scores"

    def run(self) -> Results:
        facts, options = self.load_facts(), self.given(*self.takes) | self.running_options()
        return {"Rewriting by layer": rr.rewrite_layers(self.load_model(), facts, **options)}
