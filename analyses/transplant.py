"""Where can a relation be moved, where does a probe read it, and do the probe's heads move it?"""

import numpy as np
from common import COUNTRIES, folder, keep, model_of, tracing_flags

import relrecall as rr

flags = tracing_flags(__doc__, COUNTRIES, subjects=46, probe_subjects=20, search=6, episodes=20, seed=0)
model, facts = model_of(flags), rr.load_facts(flags.data, per_relation=flags.per_relation)
subjects = np.random.default_rng(flags.seed).permutation(sorted({fact.subject for fact in facts})).tolist()
moved, probed = (
    facts.take(row for row, fact in enumerate(facts) if fact.subject in own)
    for own in (subjects[: flags.subjects], subjects[flags.subjects :][: flags.probe_subjects])
)

# The probes see other subjects than the transplants do. An episode's queries have unseen subjects and templates.
recall = rr.extract(model, probed, layout="plain")
reading = rr.few_shot(
    recall, n_way=len(probed.objects), k_shot=5, n_query=5, episodes=flags.episodes, per_layer=True
)
keep(flags, "transplant", "Reading: a probe on each layer's heads", reading.layers)
keep(flags, "transplant", "Reading controls: the words alone, and shuffled labels", reading.controls)

result = rr.transplant(
    model,
    moved,
    donors=1,
    heads=rr.fit_probe(recall, probe="adam-scaled", scannable=False),
    search=flags.search,
    counts=[count for count in (4, 16, 32, 64) if count <= model.n_layers * model.n_heads],
    only_known=flags.threshold >= 0,
    seed=flags.seed,
)
result.report(folder(flags, "transplant/report"))
print(result)
known = result.facts.groupby("relation").agg({"prompt": "first", "known": "sum"}).reset_index()
keep(flags, "transplant", "Known: in each relation's best template", known)
keep(flags, "transplant", "Layers: shares of all pairs", result.layers)
keep(flags, "transplant", "Curves: for each two relations", result.curves)
keep(flags, "transplant", "Others: what else the model says", result.others)
keep(flags, "transplant", "Head curves: against random heads", result.head_curves)
keep(flags, "transplant", "Heads: the first 16", result.heads[result.heads["rank"] <= 16])
