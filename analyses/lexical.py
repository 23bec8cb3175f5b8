"""Probing paper, Table 3: how far TokenScore follows lexical cues."""

import pandas as pd
from common import episodes_of, folder, keep, probing_flags, published, recall_of, under_protocol

import relrecall as rr

flags = probing_flags(__doc__, episodes=100, seeds=[42])
name = under_protocol(flags, "lexical")
cues = rr.lexical_cues(recall_of(flags), keep_duplicates=True, **episodes_of(flags))
cues.report(folder(flags, name))
ours = pd.DataFrame(
    {measure: [getattr(cues, measure), *interval] for measure, interval in cues.intervals.items()},
    index=[flags.model, "low", "high"],
)
ours["strong_align"] *= 100
paper = published("probing_lexical").set_index("model")
keep(flags, name, "Lexical cues: StrongAlign in %", pd.concat([ours, paper]))
