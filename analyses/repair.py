"""Beyond the paper: patch the base prompt's states into the study's inconsistent paraphrases."""

from common import folder, model_of, show, study_of, tracing_flags

import relrecall as rr

flags = tracing_flags(__doc__)
model = model_of(flags)
result = rr.repair(model, study_of(flags, model))
result.report(folder(flags, "repair"))
print(result)
show(flags, "repair", "Pairs", result.pairs.describe())
show(flags, "repair", "Layers: gain in the target's probability", result.layers)
show(flags, "repair", "Heads: the best five", result.heads.nlargest(5, "gain"))
