"""Each relation's circuit, and beside it the heads that a probe reads, on the same prompts of known facts."""

import pandas as pd
from common import folder, keep, model_of, tracing_flags

import relrecall as rr

RELATIONS = ["P36", "P1376", "P37", "P103", "P178"]  # of ParaRel's, some that small models know
ASKED = 250  # facts of each, unless --per-relation says otherwise

flags = tracing_flags(__doc__, known=48, seed=0)
model = model_of(flags).with_framing(bos=True)
relations = RELATIONS if flags.data == "pararel" else None
facts = rr.load_facts(flags.data, relations=relations, per_relation=flags.per_relation or ASKED)
if only_known := flags.threshold >= 0:
    first_templates = {relation: templates[:1] for relation, templates in facts.templates.items()}
    answers = rr.knowledge(model, rr.load_facts(facts, templates=first_templates)).prompts
    facts = facts.take(answers["fact"][answers["is_top"] & ~answers["in_subject"]])  # copying is not recall
facts = rr.load_facts(facts, per_relation=flags.known)
counts = [count for count in (1, 2, 4, 8, 16) if count <= model.n_layers * model.n_heads]
options = {"counts": counts, "seed": flags.seed, "only_known": only_known, "random_sets": 2}

own = rr.circuit(model, facts, **options)
own.report(folder(flags, "circuits/search"))
keep(flags, "circuits", "Relations: the effect of all heads", own.relations)
keep(flags, "circuits", "Heads: the search's", own.heads[own.heads["rank"] <= 8])
keep(flags, "circuits", "Curves: by relation", own.curves[own.curves["heads"] == 8].set_index("relation").T)
keep(flags, "circuits", "Transfer: with the overlap", own.transfer.merge(own.overlap).query("heads == 8"))

# The probe sees only the facts that choose the heads, in all their templates.
halves = own.facts.set_index(["relation", "subject"])["half"].to_dict()
recall = rr.extract(model, facts, features=["att_h"], layout="plain")
support, unseen = (
    recall[[halves.get((example.relation, example.subject)) == half for example in recall.examples]]
    for half in ("choosing", "testing")
)
probe = rr.fit_probe(support, probe="adam-scaled", scannable=False)
predictions = probe.predict(unseen).predictions
print(f"The probe names the relation of {(predictions['prediction'] == predictions['relation']).mean():.1%}.")
for mean_over in ("relation", "all"):
    result, name = (
        rr.circuit(model, facts, heads=probe, mean_over=mean_over, **options),
        f"circuits/{mean_over}",
    )
    result.report(folder(flags, name))
    listed = [heads[heads["rank"] <= 8].drop(columns="rank") for heads in (result.heads, result.found)]
    keep(flags, name, f"Effects: mean_over={mean_over}", result.relations)
    keep(flags, name, "Heads: the probe's", listed[0])
    keep(flags, name, "Shared: by the probe's 8 and the search's", pd.merge(*listed))
    keep(flags, name, "Overall: the probe's heads", result.overall.set_index("heads").T)
    keep(
        flags, name, "Curves: by relation", result.curves[result.curves["heads"] == 8].set_index("relation").T
    )
