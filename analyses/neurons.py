"""Each relation's neurons, tested on other subjects in other templates."""

import numpy as np
from common import COUNTRIES, folder, keep, model_of, tracing_flags

import relrecall as rr

flags = tracing_flags(__doc__, COUNTRIES, subjects=46, neurons=64, seed=0)
model, facts = model_of(flags), rr.load_facts(flags.data, per_relation=flags.per_relation)
subjects = np.random.default_rng(flags.seed).permutation(sorted({fact.subject for fact in facts})).tolist()
facts = facts.take(row for row, fact in enumerate(facts) if fact.subject in subjects[: flags.subjects])

result = rr.neurons(model, facts, counts=[flags.neurons], only_known=flags.threshold >= 0, seed=flags.seed)
result.report(folder(flags, "neurons/report"))
print(result)
keep(flags, "neurons", "Overall: falls in log-probability", result.overall)
keep(flags, "neurons", "Curves: by relation", result.curves)
keep(flags, "neurons", "Matrix: each relation's neurons on each relation", result.matrix)
keep(flags, "neurons", "Writing: the first neurons", result.neurons[result.neurons["writes"] != ""])
