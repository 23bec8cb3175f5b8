"""Beyond the paper: adam, ridge and focus on the same episodes."""

from common import folder, probing_flags, recall_of, show, subject_first

import relrecall as rr

flags = probing_flags(__doc__, episodes=100, seeds=[42])
first, both = subject_first(flags), recall_of(flags)
counts = first.to_frame()["relation"].value_counts()
print("Too few subject-first examples for the 5-way task:", list(counts.index[counts < 20]) or "none")
enough = first[[counts[example.relation] >= 20 for example in first.examples]]
for name, rows, n_way in (("5-way", enough, 5), ("all-way", both, both.to_frame()["relation"].nunique())):
    grid = rr.few_shot_grid(
        rows, n_way=n_way, probe=["adam", "ridge", "focus"], episodes=flags.episodes, seed=flags.seed
    )
    grid.report(folder(flags, f"better_probe/{name}"))
    each = 100 * grid.episodes.pivot_table("accuracy", ["seed", "episode"], "probe", sort=False)
    each["focus - adam"], each["focus - ridge"] = each["focus"] - each["adam"], each["focus"] - each["ridge"]
    show(flags, "better_probe", f"{name} accuracy: %", each.agg(["mean", "sem"]))
