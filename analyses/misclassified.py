"""Probing paper, Figures 10 and 11: what a probe read where it was wrong, beside a query that it got right."""

import pandas as pd
from common import episodes_of, folder, keep, probing_flags, recall_of

import relrecall as rr

# The paper shows errors on a sentence about a father, and on one of "crosses".
RELATIONS = ("P40", "child", "P177", "crosses")
SHOWN = 2

flags, name = probing_flags(__doc__, episodes=5, seeds=[42]), "misclassified"
recall = recall_of(flags)
result = rr.few_shot(recall, n_way=len(set(recall.labels)), keep_duplicates=True, **episodes_of(flags))
errors, queries = result.errors(), result.queries
# Of each relation, the most confident error. The paper's relations come first.
errors = errors.drop_duplicates("relation").sort_values(
    "relation", key=lambda relations: ~relations.isin(RELATIONS), kind="stable"
)
rows = []
for wrong, error in errors.head(SHOWN).iterrows():
    is_same_probe = (queries["seed"] == error["seed"]) & (queries["episode"] == error["episode"])
    is_right = (queries["relation"] == error["relation"]) & (queries["prediction"] == error["relation"])
    for query in (wrong, *queries.index[is_same_probe & is_right][:1]):
        why = result.explain(query)
        why.report(folder(flags, f"{name}/query_{query}"))
        rows.append(
            {
                "relation": why.relation_names.get(error["relation"], error["relation"]),
                "prediction": why.relation_names.get(why.prediction, why.prediction),
                "contrast": why.contrast,
                "top tokens": list(why.top_tokens_overall(3)["token"]),
                "text": why.example.text,
            }
        )
keep(flags, name, "Queries: each error, and then a right answer of the same probe", pd.DataFrame(rows))
