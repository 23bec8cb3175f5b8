"""Probing paper, Figures 5, 6 and 9: TokenScore beside GxA and attention, summed and per layer."""

from common import episodes_of, folder, keep, probing_flags, recall_of

import relrecall as rr

flags = probing_flags(__doc__, episodes=1, seeds=[42])
recall = recall_of(flags)
relations = sorted({example.relation for example in recall.examples})
episode = rr.few_shot(recall, n_way=len(relations), keep_duplicates=True, **episodes_of(flags))
# The paper's figures show "crosses". This takes the first query of it that was answered correctly.
correct = episode.queries[episode.queries["relation"] == episode.queries["prediction"]]
crosses = correct[correct["relation"].isin(["P177", "crosses"])]
why = episode.explain((crosses if len(crosses) else correct).index[0])
why.report(folder(flags, "token_attribution"))
print(why)
keep(flags, "token_attribution", "Top tokens: per layer", why.top_tokens().set_index("layer"))
