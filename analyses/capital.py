"""The circuit of one relation, under a template that small models complete with the object."""

from common import folder, keep, model_of, tracing_flags

import relrecall as rr

TEMPLATE = "The capital of [X] is the city of"

flags = tracing_flags(__doc__)
options = {"relations": ["P36"], "templates": [TEMPLATE]} if flags.data == "pararel" else {}
facts = rr.load_facts(flags.data, per_relation=flags.per_relation, **options)
result = rr.circuit(model_of(flags, bos=True), facts, only_known=flags.threshold >= 0)
result.report(folder(flags, "capital"))
print(result)
keep(flags, "capital", "Curves: the share of all heads' effect", result.curves)
keep(flags, "capital", "Heads: the first eight", result.heads[result.heads["rank"] <= 8])
