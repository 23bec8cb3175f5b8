"""Beyond the paper: do intervals over facts also cover the draws of noise?"""

import pandas as pd
from common import drawn, folder, in_percent, keep, mean_of, model_of, tracing_flags

import relrecall as rr

flags = tracing_flags(__doc__, seeds=100, facts=20, samples=2)
relations = ["P36"] if flags.data == "pararel" else None
model, facts = model_of(flags, bos=True), rr.load_facts(flags.data, relations=relations)
# No gate: it would choose the facts by their draws, and so move the mean that the intervals are to hold.
options = {
    "kind": "resid",
    "token": "subject",
    "measure": "log_prob",
    "threshold": -1,
    "samples": flags.samples,
}

means = []
for seed in range(flags.seeds):
    own = drawn(facts, flags.facts, seed)
    for draws, shared_noise in (("each subject's own", False), ("shared", True)):
        result = rr.trace_facts(model, own, seed=seed, shared_noise=shared_noise, cache=False, **options)
        means.append(result.maps.query("role == 'last subject token'").assign(draws=draws))
result.report(folder(flags, "draws"))

means = pd.concat(means, ignore_index=True)
truth = means.groupby(["draws", "layer"])["indirect_effect"].transform("mean")
holds = truth.between(means["low"], means["high"]).groupby([means["draws"], means["layer"]])
coverage = pd.DataFrame([{"draws": draws, "layer": layer} | mean_of(own) for (draws, layer), own in holds])
keep(
    flags,
    "draws",
    "Coverage: % of intervals that hold the mean of all runs",
    in_percent(coverage, ["draws", "layer"], "value"),
)
