"""Probing paper, Tables 1 and 9 to 12: few-shot accuracy of the eight features."""

from common import folder, probing_flags, published, show, subject_first

import relrecall as rr

flags = probing_flags(__doc__, episodes=500, seeds=[42, 43, 44, 45, 46])
keys = ["n_way", "k_shot", "feature"]
paper = published("probing_accuracy").query("n_features == 3000").pivot_table("accuracy", keys, "model")
features = list(paper.index.unique("feature"))
recall = subject_first(flags, features)
grid = rr.few_shot_grid(
    recall, feature=features, n_way=[5, 10], k_shot=[1, 5], episodes=flags.episodes, seed=flags.seed
)
grid.report(folder(flags, "features"))
ours = 100 * grid.cells.set_index(keys)[["accuracy", "standard_error"]].sort_index()
show(flags, "features", "Accuracy: % by feature", ours.join(paper))
