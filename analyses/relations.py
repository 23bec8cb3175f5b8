"""Probing paper, Tables 2 and 4 to 7 and Figure 3: each relation's scores, and what predicts precision."""

import pandas as pd
from common import folder, probing_flags, published, recall_of, show

import relrecall as rr

flags = probing_flags(__doc__, episodes=100, seeds=[42])
scores = rr.score_relations(recall_of(flags), episodes=flags.episodes, seed=flags.seed)
found = rr.correlates(scores)
scores.report(folder(flags, "relations"))
found.report(folder(flags, "correlates"))
print(scores)

paper, measures = published("probing_relations"), ["precision", "recall", "f1"]
macro = pd.concat(
    [100 * pd.DataFrame(scores.macro, index=[flags.model]), paper.groupby("model")[measures].mean()]
)
show(flags, "relations", "Macro averages: %", macro)
ours = scores.relations.set_index("relation")
ours[measures] *= 100
paper_f1 = paper.pivot_table("f1", "relation", "model").add_prefix("f1 ")
show(flags, "relations", "Relations: %", ours.join(paper_f1).sort_values("f1", ascending=False))

# The paper prints no coefficients in its text, so these are computed from its tables.
joined = paper.join(
    found.relations.set_index("relation")[["output_range", "mean_connections"]], on="relation"
)
columns = ["precision", "output_range", "mean_connections", "tfidf_similarity"]
spearman = {
    f"spearman {model}": own[columns].corr("spearman")["precision"] for model, own in joined.groupby("model")
}
show(
    flags,
    "correlates",
    "Correlations: with precision",
    found.correlations.set_index("correlate").assign(**spearman),
)
