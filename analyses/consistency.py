"""Consistency paper, Tables 1 to 4, Figures 1 to 4, 6, 8 and 9, Section 4.3 and Appendix F."""

from typing import Any

import pandas as pd
from common import folder, keep, model_of, published, resampled, tracing_flags

import relrecall as rr

flags, name = tracing_flags(__doc__), "consistency"
facts = rr.load_facts(flags.data, per_relation=flags.per_relation)
study = rr.consistency(model_of(flags, bos=None), facts, threshold=flags.threshold, shared_noise=True)
study.report(folder(flags, name))
tables, pairs = study.tables(), study.pairs

counts = study.counts.pivot_table(["pairs", "traced"], "relation", "target_type", sort=False)
counts.columns = [f"{kind}_{count}" for count, kind in counts.columns]
paper = published("consistency_counts").set_index("relation").add_prefix("paper_")
keep(flags, name, "Tables 1 and 2: pairs before and after the filters", counts.join(paper))
keep(flags, name, "Filters: pairs left by each", study.counts)
examples = pairs.loc[pairs["traced"], ["base_prompt", "prompt", "target", "total_effect", "similarity"]]
keep(flags, name, "Tables 3 and 4: examples", examples.sample(min(8, len(examples)), random_state=0))

by_fact = study.fact_similarity.pivot_table(
    "similarity", "subject_tokens", "same_fact", ["mean", "count"], margins=True
)
keep(
    flags,
    name,
    "Figure 1: the paper has 0.99 for the same fact, and at most 0.90 for different ones",
    by_fact,
)
keep(flags, name, "Figures 2 3 and 9: total effect and similarity by consistency", study.overview)
factual = pairs[pairs["factual"]].assign(
    paraphrase_passes=lambda rows: rows["total_effect"] >= flags.threshold
)
shares = factual.groupby(["target_type", "paraphrase_passes"])["consistent"].agg(["mean", "size"])
keep(flags, name, "Figure 2: share of consistent pairs, by the paraphrase's total effect", shares)
base = (
    tables["base_prompts"]
    .query("factual")
    .dropna(subset="correct")
    .assign(passes=lambda rows: rows["base_total_effect"] >= flags.threshold)
)
by_accuracy = base.groupby(["target_type", "correct"]).agg(
    prompts=("passes", "size"), passes=("passes", "sum"), mean=("base_total_effect", "mean")
)
keep(flags, name, "Figure 6: total effect by correctness", by_accuracy)
peaks = tables["peak_tokens"].pivot_table("traces", "subject_tokens", "peak_token")
keep(flags, name, "Figure 8: the subject token with the largest summed effect", peaks)
keep(flags, name, "Two objects: the paper has 33, with examples at 0.75 and 0.99", study.two_objects)
keep(flags, name, "Surviving targets: the commonest", tables["surviving_targets"].head(25))
if len(examples):
    study.compare(examples.index[0]).report(folder(flags, f"{name}/figure_4"))
    keep(flags, name, "Metrics: the paper chose cosine", rr.choose_metric(study).metrics)


def lead(column: str, by: str) -> Any:
    return lambda rows: rows.loc[rows[by], column].mean() - rows.loc[~rows[by], column].mean()


def mean(column: str) -> Any:
    return lambda rows: rows[column].mean()


subjects = [trace.subject for trace in study.traces]
compared = study.fact_similarity.assign(
    subject=lambda rows: [subjects[place] for place in rows["first"]],
    second_subject=lambda rows: [subjects[place] for place in rows["second"]],
)
# A pair has a row for each type of target, so these claims take top predictions alone, as the paper's figures do.
factual = factual[factual["target_type"] == "top"]
traced = factual[factual["traced"]].assign(inconsistent=lambda rows: ~rows["consistent"])
base = base.assign(subject=base["base_prompt"])
long_subjects = pd.DataFrame(
    [
        (trace.subject, int(trace.indirect_effect.sum(1).argmax()) < len(trace.rows) - 1)
        for trace in study.traces
        if len(trace.rows) > 1
    ],
    columns=["subject", "peaks_earlier"],
)
claims = {
    "total effect, consistent less inconsistent": (factual, lead("total_effect", "consistent")),
    "cosine of traced pairs": (traced, mean("similarity")),
    "cosine, consistent less inconsistent": (traced, lead("similarity", "consistent")),
    "inconsistent among traced pairs": (traced, mean("inconsistent")),
    "cosine, same fact less different facts": (compared, lead("similarity", "same_fact")),
    "different facts: correlation of cosine and length": (
        compared[~compared["same_fact"]],
        lambda rows: rows["similarity"].corr(rows["subject_tokens"], method="spearman"),
    ),
    "incorrect top predictions that pass": (
        base.query("target_type == 'top' and not correct"),
        mean("passes"),
    ),
    "candidates, not top, that pass": (base.query("target_type == 'candidate'"), mean("passes")),
    "peak before the last subject token": (long_subjects, mean("peaks_earlier")),
}
findings = pd.DataFrame(
    {
        claim: resampled(rows, "subject", of, "second_subject" if "second_subject" in rows else None)
        for claim, (rows, of) in claims.items()
    }
).T
keep(flags, name, "Findings: with 95% intervals over subjects, under one set of draws", findings)
