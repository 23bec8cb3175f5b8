"""Elazar et al.'s three metrics beside their baselines, and how many right answers may need no recall."""

from common import all_facts, folder, in_percent, keep, model_of, tracing_flags

import relrecall as rr

flags = tracing_flags(__doc__)
result = rr.knowledge(model_of(flags, bos=True), all_facts(flags))
result.report(folder(flags, "knowledge"))
print(result.facts)
means = result.intervals.query("relation == 'mean over relations'")
keep(flags, "knowledge", "Metrics: %, as means over relations", in_percent(means, ["metric"], "value"))
baselines = 100 * result.relations[["chance", "commonest"]].mean()
keep(flags, "knowledge", "Baselines: accuracy in %, as means over relations", baselines.to_frame("value"))
print(
    f"It says {len(result.known(flagged=True))} objects; {len(result.known())} of those answers are not flagged."
)
