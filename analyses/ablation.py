"""Beyond the paper: does the model use the heads that the probe reads?"""

from common import folder, keep, probe_of, probing_flags, support_and_unseen

import relrecall as rr

flags = probing_flags(__doc__, episodes=1, seeds=[42])
support, unseen = support_and_unseen(flags, 20, 6)
counts = [count for count in (2, 8, 32) if count <= unseen.model.n_layers * unseen.model.n_heads]
ablation = rr.ablate_heads(rr.fit_probe(support, **probe_of(flags)), unseen, counts=counts, random_sets=3)
ablation.report(folder(flags, "ablation"))
keep(flags, "ablation", "Ablation: fall in the object's log-probability", ablation.curves)
