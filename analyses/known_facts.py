"""ROME's averaged maps, and their agreement with subject swaps."""

from common import folder, keep, model_of, tracing_flags

import relrecall as rr

flags, name = tracing_flags(__doc__), "known_facts"
facts = rr.load_facts(flags.data, per_relation=flags.per_relation)
result = rr.trace_facts(
    model_of(flags, bos=None),
    facts,
    kinds=["resid", "mlp"],
    threshold=flags.threshold,
    swap=True,
    shared_noise=True,
)
result.report(folder(flags, name))
print(result)
summary = result.facts.filter(regex="total_effect|agreement").describe()
keep(flags, name, "Facts: total effects, and the cosine of swap and noise maps", summary)
peaks = result.maps.loc[
    result.maps.groupby(["corruption", "kind", "role"], sort=False)["indirect_effect"].idxmax()
]
keep(flags, name, "Peaks: each role's largest mean indirect effect", peaks)
