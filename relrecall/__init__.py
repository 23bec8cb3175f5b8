"""See how a language model recalls facts and relations. Only the names exported here are public."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from relrecall.datasets.examples import Example as Example
    from relrecall.datasets.examples import Examples as Examples
    from relrecall.datasets.examples import load_examples as load_examples
    from relrecall.datasets.facts import Fact as Fact
    from relrecall.datasets.facts import Facts as Facts
    from relrecall.datasets.facts import load_facts as load_facts
    from relrecall.errors import RelrecallError as RelrecallError
    from relrecall.models.loading import load_model as load_model
    from relrecall.models.model import Model as Model
    from relrecall.probing.ablation import Ablation as Ablation
    from relrecall.probing.ablation import ablate_heads as ablate_heads
    from relrecall.probing.correlates import Correlates as Correlates
    from relrecall.probing.correlates import correlates as correlates
    from relrecall.probing.explanation import Explanation as Explanation
    from relrecall.probing.explanation import Predictions as Predictions
    from relrecall.probing.extraction import extract as extract
    from relrecall.probing.faithfulness import Faithfulness as Faithfulness
    from relrecall.probing.faithfulness import faithfulness as faithfulness
    from relrecall.probing.few_shot import FewShot as FewShot
    from relrecall.probing.few_shot import few_shot as few_shot
    from relrecall.probing.grid import Grid as Grid
    from relrecall.probing.grid import few_shot_grid as few_shot_grid
    from relrecall.probing.lexical import LexicalCues as LexicalCues
    from relrecall.probing.lexical import lexical_cues as lexical_cues
    from relrecall.probing.probe import Probe as Probe
    from relrecall.probing.probe import fit_probe as fit_probe
    from relrecall.probing.recall import Recall as Recall
    from relrecall.probing.relations import RelationScores as RelationScores
    from relrecall.probing.relations import score_relations as score_relations
    from relrecall.runs.cache import cache_info as cache_info
    from relrecall.runs.cache import clear_cache as clear_cache
    from relrecall.runs.results import load as load
    from relrecall.self_check import Check as Check
    from relrecall.self_check import check as check
    from relrecall.tracing.comparison import Comparison as Comparison
    from relrecall.tracing.comparison import compare as compare
    from relrecall.tracing.consistency import Consistency as Consistency
    from relrecall.tracing.consistency import consistency as consistency
    from relrecall.tracing.known import KnownFacts as KnownFacts
    from relrecall.tracing.known import trace_facts as trace_facts
    from relrecall.tracing.metric_choice import MetricChoice as MetricChoice
    from relrecall.tracing.metric_choice import choose_metric as choose_metric
    from relrecall.tracing.repair import Repair as Repair
    from relrecall.tracing.repair import repair as repair
    from relrecall.tracing.similarity import similarity as similarity
    from relrecall.tracing.trace import Trace as Trace
    from relrecall.tracing.trace import trace as trace

# Imported on first use, so that `relrecall --help` does not wait for torch.
_EXPORTS = {
    "datasets.examples": "Example Examples load_examples",
    "datasets.facts": "Fact Facts load_facts",
    "errors": "RelrecallError",
    "models.loading": "load_model",
    "models.model": "Model",
    "probing.ablation": "Ablation ablate_heads",
    "probing.correlates": "Correlates correlates",
    "probing.explanation": "Explanation Predictions",
    "probing.extraction": "extract",
    "probing.faithfulness": "Faithfulness faithfulness",
    "probing.few_shot": "FewShot few_shot",
    "probing.grid": "Grid few_shot_grid",
    "probing.lexical": "LexicalCues lexical_cues",
    "probing.probe": "Probe fit_probe",
    "probing.recall": "Recall",
    "probing.relations": "RelationScores score_relations",
    "runs.cache": "cache_info clear_cache",
    "runs.results": "load",
    "self_check": "Check check",
    "tracing.comparison": "Comparison compare",
    "tracing.consistency": "Consistency consistency",
    "tracing.known": "KnownFacts trace_facts",
    "tracing.metric_choice": "MetricChoice choose_metric",
    "tracing.repair": "Repair repair",
    "tracing.similarity": "similarity",
    "tracing.trace": "Trace trace",
}
_MODULES = {name: module for module, names in _EXPORTS.items() for name in names.split()}
__all__ = sorted(_MODULES)


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version(__name__)
    if name not in _MODULES:
        raise AttributeError(f"module 'relrecall' has no attribute {name!r}")
    return getattr(importlib.import_module(f"relrecall.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
