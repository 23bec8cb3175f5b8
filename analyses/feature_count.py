"""Probing paper, Table 8: accuracy by the number of selected features, under both tie rules."""

from common import episodes_of, folder, in_percent, keep, probing_flags, published, subject_first

import relrecall as rr

flags = probing_flags(__doc__, episodes=500, seeds=[42, 43, 44, 45, 46])
grid = rr.few_shot_grid(
    subject_first(flags),
    n_way=flags.n_way,
    k_shot=[1, 5],
    n_features=[200, 1000, 3000, 5000],
    **episodes_of(flags) | {"ties": ["effect", "index"]},
)
name, keys = f"feature_count/{flags.probe}", ["n_way", "k_shot", "n_features"]
grid.report(folder(flags, name))
ours = in_percent(grid.cells, [*keys, "ties"], "accuracy").sort_index()
paper = published("probing_accuracy").query("feature == 'att_h'").pivot_table("accuracy", keys, "model")
keep(flags, name, "Accuracy: % by number of features and tie rule", ours.join(paper, on=keys))
gains = in_percent(grid.differences, [*keys, "ties", "against"], "difference")
keep(flags, name, "Differences: points, paired", gains.sort_index())
