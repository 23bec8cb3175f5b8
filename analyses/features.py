"""Probing paper, Tables 1 and 9 to 12: few-shot accuracy of the eight features."""

from common import (
    episodes_of,
    folder,
    in_percent,
    keep,
    probing_flags,
    published,
    subject_first,
    under_protocol,
)

import relrecall as rr

flags = probing_flags(__doc__, episodes=500, seeds=[42, 43, 44, 45, 46])
name, keys = under_protocol(flags, "features"), ["n_way", "k_shot", "feature"]
paper = published("probing_accuracy").query("n_features == 3000").pivot_table("accuracy", keys, "model")
features = list(paper.index.unique("feature"))
grid = rr.few_shot_grid(
    subject_first(flags, features), feature=features, n_way=flags.n_way, k_shot=[1, 5], **episodes_of(flags)
)
grid.report(folder(flags, name))
keep(flags, name, "Accuracy: % by feature", in_percent(grid.cells, keys, "accuracy").sort_index().join(paper))
gains = in_percent(grid.differences, [*keys, "against"], "difference")
keep(flags, name, "Differences: points, paired", gains.sort_index())
