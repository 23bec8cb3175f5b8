"""Beyond the paper: does the model use the probe's heads, and which token attribution is faithful?"""

from common import folder, probing_flags, recall_of, show

import relrecall as rr

SUPPORT, TESTED = 20, 6  # per relation

flags = probing_flags(__doc__, episodes=1, seeds=[42])
recall = recall_of(flags)
rank = (
    recall.to_frame().sample(frac=1, random_state=flags.seed[0]).groupby("relation").cumcount().sort_index()
)
probe = rr.fit_probe(recall[rank < SUPPORT], probe="adam")
unseen = recall[rank.between(SUPPORT, SUPPORT + TESTED - 1)]

ablation = rr.ablate_heads(probe, unseen)
ablation.report(folder(flags, "ablation"))
show(flags, "ablation", "Ablation: fall in the object's log-probability", ablation.curves)
faithful = rr.faithfulness(probe, unseen, counts=[1, 4, 8])
faithful.report(folder(flags, "faithfulness"))
show(flags, "faithfulness", "Margin: with the top tokens blocked", faithful.curves)
show(flags, "faithfulness", "Lead: of TokenScore over each method", faithful.lead)
