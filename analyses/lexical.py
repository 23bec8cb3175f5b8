"""Probing paper, Table 3: how far TokenScore follows lexical cues."""

import pandas as pd
from common import folder, probing_flags, published, recall_of, show

import relrecall as rr

flags = probing_flags(__doc__, episodes=100, seeds=[42])
cues = rr.lexical_cues(recall_of(flags), episodes=flags.episodes, seed=flags.seed)
cues.report(folder(flags, "lexical"))
errors = cues.errors().assign(strong_align=lambda rows: 100 * rows.index.isin(cues.shortcuts().index))
by_episode = cues.queries.groupby(["seed", "episode"])[["rho", "mass"]].mean()
by_episode["strong_align"] = errors.groupby(["seed", "episode"])["strong_align"].mean()
ours = pd.DataFrame(
    [[cues.rho, cues.mass, 100 * cues.strong_align], list(by_episode.sem())],
    [flags.model, "standard error"],
    by_episode.columns,
)
show(
    flags,
    "lexical",
    "Lexical cues: StrongAlign in %",
    pd.concat([ours, published("probing_lexical").set_index("model")]),
)
