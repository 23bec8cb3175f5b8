"""Consistency paper, Figure 5: the total effects of ROME's known facts. Give known_1000.json as --data."""

import pandas as pd
from common import folder, keep, model_of, resampled, tracing_flags

import relrecall as rr

flags, name = tracing_flags(__doc__), "total_effects"
facts = rr.load_facts(flags.data, per_relation=flags.per_relation)
result = rr.trace_facts(
    model_of(flags, bos=None),
    facts,
    kinds=[],
    threshold=flags.threshold,
    noise_std="subjects",
    shared_noise=True,
    occurrence=1,
)
result.report(folder(flags, name))
statistics = {
    "mean": lambda rows: rows["total_effect"].mean(),
    "median": lambda rows: rows["total_effect"].median(),
    "share that passes": lambda rows: (rows["total_effect"] >= flags.threshold).mean(),
    "share below zero": lambda rows: (rows["total_effect"] < 0).mean(),
}
table = pd.DataFrame({title: resampled(result.facts, "subject", of) for title, of in statistics.items()}).T
keep(flags, name, "Figure 5: the paper has a mean of 0.23", table)
keep(flags, name, "Range: the paper has -0.17 to 0.99", result.facts[["total_effect"]].agg(["min", "max"]))
