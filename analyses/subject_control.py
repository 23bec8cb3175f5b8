"""Consistency paper, Figure 1's missing control: does a map belong to the fact, or only to its subject?"""

import numpy as np
from common import folder, keep, model_of, tracing_flags

import relrecall as rr

# ParaRel's relations that share subjects. As in the paper, each template opens with the subject. They are ParaRel's,
# but for P37's, which are model-written, as it has none of that form.
TEMPLATES = {
    "P36": ["[X], which has the capital", "[X]'s capital is"],
    "P37": ["[X]'s official language is", "[X], where the official language is"],
    "P30": ["[X] belongs to the continent of", "[X] is a part of the continent of"],
    "P47": ["[X] shares a common border with", "[X] shares its border with"],
}

flags, name = tracing_flags(__doc__, subjects=45), "subject_control"
options = {"relations": list(TEMPLATES), "templates": TEMPLATES} if flags.data == "pararel" else {}
model, facts = (
    model_of(flags, bos=None),
    rr.load_facts(flags.data, per_relation=flags.per_relation, **options),
)


def with_two_objects(table):
    return table[table.groupby("subject")["object"].transform("nunique") > 1].drop_duplicates(
        ["subject", "object"]
    )


# Tracing is dear, so the gate first finds the subjects that pass in two facts, and only two facts of each go on.
facts = facts.take(with_two_objects(facts.to_frame()).index)
gated = rr.trace_facts(model, facts, kinds=[], threshold=flags.threshold, shared_noise=True).facts
passing = with_two_objects(gated[gated["total_effect"] >= flags.threshold])
subjects = np.random.default_rng(0).permutation(passing["subject"].unique())
print(
    f"{len(subjects)} of {gated['subject'].nunique()} subjects with two objects pass the gate in two facts.",
    flush=True,
)
chosen = passing[passing["subject"].isin(subjects[: flags.subjects])].sample(frac=1, random_state=0)
wanted = set(chosen.groupby("subject").head(2)[["relation", "subject"]].itertuples(index=False, name=None))
facts = facts.take(row for row, fact in enumerate(facts) if (fact.relation, fact.subject) in wanted)
study = rr.consistency(model, facts, threshold=flags.threshold, shared_noise=True)
study.report(folder(flags, name))

keep(flags, name, "Comparisons: cosine, with 95% intervals over subjects", study.tables()["control_overview"])
by_length = study.controls.pivot_table(
    "similarity", "subject_tokens", "comparison", ["mean", "count"], sort=False
)
keep(flags, name, "Lengths: cosine by the subject's tokens", by_length.sort_index())
keep(
    flags,
    name,
    "Metrics: AUROC against another subject, and against the same one",
    rr.choose_metric(study).metrics,
)
