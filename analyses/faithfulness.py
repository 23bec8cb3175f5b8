"""Beyond the paper: which token attribution is faithful to the probe?"""

from common import folder, keep, probe_of, probing_flags, support_and_unseen

import relrecall as rr

flags = probing_flags(__doc__, episodes=1, seeds=[42])
support, unseen = support_and_unseen(flags, 20, 6)
faithful = rr.faithfulness(rr.fit_probe(support, **probe_of(flags)), unseen, counts=[1, 4, 8])
faithful.report(folder(flags, "faithfulness"))
keep(flags, "faithfulness", "Margin: with the top tokens blocked", faithful.curves)
keep(flags, "faithfulness", "Lead: of TokenScore over each method", faithful.lead)
