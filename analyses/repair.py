"""Beyond the paper: patch the base prompt's states into the study's inconsistent paraphrases."""

from dataclasses import replace

from common import folder, keep, model_of, tracing_flags

import relrecall as rr

flags = tracing_flags(__doc__)
model, facts = model_of(flags, bos=None), rr.load_facts(flags.data, per_relation=flags.per_relation)

# Repair needs total effects but no maps, and under a threshold of 1 nothing is traced. One paraphrase suffices to
# find the base prompts that pass.
short = rr.load_facts(facts, templates={relation: forms[:2] for relation, forms in facts.templates.items()})
pairs = rr.consistency(model, short, threshold=1, shared_noise=True).pairs
passing = pairs.query("target_type == 'top' and factual and base_total_effect >= @flags.threshold")
wanted = set(zip(passing["relation"], passing["subject"], strict=True))
facts = facts.take(row for row, fact in enumerate(facts) if (fact.relation, fact.subject) in wanted)
study = rr.consistency(model, facts, threshold=1, shared_noise=True)

result = rr.repair(model, replace(study, threshold=flags.threshold))
result.report(folder(flags, "repair"))
print(result)
keep(flags, "repair", "Pairs", result.pairs.describe())
keep(flags, "repair", "Layers: gain in the target's probability", result.layers)
keep(flags, "repair", "Heads: the best five", result.heads.nlargest(5, "gain"))
if result.other_subject is not None:
    keep(flags, "repair", "Control: the residual of another subject's base prompt", result.other_subject)
