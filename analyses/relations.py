"""Probing paper, Tables 2 and 4 to 7 and Figure 3: each relation's scores, and what predicts precision."""

import pandas as pd
from common import episodes_of, folder, in_percent, keep, probing_flags, published, recall_of, under_protocol

import relrecall as rr

flags = probing_flags(__doc__, episodes=100, seeds=[42])
name = under_protocol(flags, "relations")
scores = rr.score_relations(recall_of(flags), keep_duplicates=True, **episodes_of(flags))
# Lexical similarity is a property of the data set, however few of its sentences were run.
found = rr.correlates(scores, examples=flags.data)
scores.report(folder(flags, name))
found.report(folder(flags, f"{name}/correlates"))
print(scores)

paper, measures = published("probing_relations"), ["precision", "recall", "f1"]
ours = in_percent(scores.intervals, ["relation", "measure"], "value")
macro = ours.loc["macro average"].join(paper.groupby("model")[measures].mean().T)
keep(flags, name, "Macro averages: %", macro)
ours = pd.concat({measure: ours.xs(measure, level="measure") for measure in measures}, axis=1)
ours.columns = [f"{measure} {end}".removesuffix(" value") for measure, end in ours.columns]
ranked = scores.relations.sort_values("f1", ascending=False).set_index("relation")[["name", "k95"]]
paper_f1 = paper.pivot_table("f1", "relation", "model").add_prefix("f1 ")
keep(flags, name, "Relations: %", ranked.join(ours).join(paper_f1))

# The paper prints no coefficients in its text, so these are computed from its tables.
joined = paper.join(
    found.relations.set_index("relation")[["output_range", "mean_connections"]], on="relation"
)
columns = ["precision", "output_range", "mean_connections", "tfidf_similarity"]
spearman = {
    f"spearman {model}": own[columns].corr("spearman")["precision"] for model, own in joined.groupby("model")
}
keep(
    flags, name, "Correlations: with precision", found.correlations.set_index("correlate").assign(**spearman)
)
