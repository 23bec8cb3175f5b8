"""Linear relational embeddings of the factual relations; and are the linear ones those that probes read well?"""

import pandas as pd
from common import folder, keep, mean_of, model_of, resampled, tracing_flags

import relrecall as rr

flags = tracing_flags(
    __doc__, data="relations", draws=3, most_facts=100, layer_step=1, n_query=10, causality=1
)
model, name = model_of(flags, bos=True), "linear_relations"
facts = rr.load_facts(flags.data, relations="factual" if flags.data == "relations" else None)
layers = range(flags.layer_step - 1, model.n_layers - 1, flags.layer_step)
scores = rr.evaluate_lre(
    model,
    facts,
    layers=list(layers),
    draws=flags.draws,
    most_facts=flags.most_facts,
    causality=bool(flags.causality),
)
scores.report(folder(flags, name))
keep(
    flags,
    name,
    "Metrics: on GPT-2 XL, the authors have 0.55 for prefix_faithfulness and 0.65 for causality",
    scores.intervals,
)
if len(scores.facts):
    varied = scores.relations[~scores.relations["relation"].isin(scores.guessed)]
    lead = mean_of(varied["faithfulness"] - varied["translation"])
    keep(
        flags,
        name,
        "Lead: of the map over a translation, on relations with varied objects",
        pd.DataFrame([lead]),
    )
keep(flags, name, "Known: facts of each relation", scores.relations[["relation", "asked", "known", "status"]])

# On templates that it has seen, a probe would only have to recognise the wording.
reworded = [relation for relation, forms in facts.templates.items() if len(forms) > 1]
recall = rr.extract(
    model, rr.load_facts(facts, relations=reworded, per_relation=20), features=["z"], layout="plain"
)
probed = rr.score_relations(
    recall, feature="z", probe="dense-focus", n_query=flags.n_query, episodes=30, split_by="template"
)
print(probed)
both = scores.relations.merge(probed.relations[["relation", "f1"]]).dropna(subset="faithfulness")
keep(
    flags,
    name,
    "Both: on the relations that have both",
    both.filter(["relation", "faithfulness", "causality", "f1"]),
)
correlations = {
    metric: resampled(
        both.dropna(subset=metric),
        "relation",
        lambda rows, metric=metric: rows[metric].corr(rows["f1"], method="spearman"),
    )
    for metric in ("faithfulness", "causality")
    if metric in both
}
keep(flags, name, "Correlation: Spearman with the probe's F1, over relations", pd.DataFrame(correlations).T)
