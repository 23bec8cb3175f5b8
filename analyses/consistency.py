"""Consistency paper, Tables 1 to 4, Figures 1 to 4, 6, 8 and 9, Section 4.3 and Appendix F."""

from common import folder, model_of, published, show, study_of, tracing_flags

import relrecall as rr

flags, name = tracing_flags(__doc__), "consistency"
study = study_of(flags, model_of(flags))
study.report(folder(flags, name))
tables, pairs = study.tables(), study.pairs

counts = study.counts.pivot_table(["pairs", "traced"], "relation", "target_type", sort=False)
counts.columns = [f"{kind}_{count}" for count, kind in counts.columns]
paper = published("consistency_counts").set_index("relation").add_prefix("paper_")
show(flags, name, "Tables 1 and 2: pairs before and after the filters", counts.join(paper))
show(flags, name, "Filters: pairs left by each", study.counts)
examples = pairs.loc[pairs["traced"], ["base_prompt", "prompt", "target", "total_effect", "similarity"]]
show(flags, name, "Tables 3 and 4: examples", examples.sample(min(8, len(examples)), random_state=0))

by_fact = study.fact_similarity.pivot_table(
    "similarity", "subject_tokens", "same_fact", ["mean", "count"], margins=True
)
show(
    flags,
    name,
    "Figure 1: the paper has 0.99 for the same fact, and at most 0.90 for different ones",
    by_fact,
)
show(flags, name, "Figures 2 3 and 9: total effect and similarity by consistency", study.overview)
factual = pairs[pairs["factual"]].assign(
    paraphrase_passes=lambda rows: rows["total_effect"] >= flags.threshold
)
shares = factual.groupby(["target_type", "paraphrase_passes"])["consistent"].agg(["mean", "size"])
show(flags, name, "Figure 2: share of consistent pairs, by the paraphrase's total effect", shares)
base = (
    tables["base_prompts"]
    .query("factual")
    .assign(passes=lambda rows: rows["base_total_effect"] >= flags.threshold)
)
by_accuracy = base.groupby(["target_type", "correct"]).agg(
    prompts=("passes", "size"), passes=("passes", "sum"), mean=("base_total_effect", "mean")
)
show(flags, name, "Figure 6: total effect by correctness", by_accuracy)
peaks = tables["peak_tokens"].pivot_table("traces", "subject_tokens", "peak_token")
show(flags, name, "Figure 8: the subject token with the largest summed effect", peaks)
show(flags, name, "Two objects: the paper has 33, with examples at 0.75 and 0.99", study.two_objects)
show(flags, name, "Surviving targets: the commonest", tables["surviving_targets"].head(25))
if len(examples):
    study.compare(examples.index[0]).report(folder(flags, f"{name}/figure_4"))
    show(flags, name, "Metrics: the paper chose cosine", rr.choose_metric(study).metrics)
