"""Beyond the paper: every probe on the same episodes, against the paper's on rescaled features."""

import pandas as pd
from common import PROBES, folder, in_percent, keep, probing_flags, recall_of, subject_first

import relrecall as rr

flags = probing_flags(__doc__, episodes=100, seeds=[42])
first, both = subject_first(flags), recall_of(flags)
tasks = {
    "5-way 1-shot": (first, 5, 1),
    "5-way 5-shot": (first, 5, 5),
    "all-way 5-shot": (both, len(set(both.labels)), 5),
}
rows = []
for task, (recall, n_way, k_shot) in tasks.items():
    options = {
        "n_way": n_way,
        "k_shot": k_shot,
        "ties": flags.ties,
        "episodes": flags.episodes,
        "seed": flags.seed,
    }
    # As in the paper, only the all-way task keeps a feature once for each relation that selects it.
    options["keep_duplicates"] = recall is both
    results = {
        probe: rr.few_shot(recall, probe=probe, feature=feature, **options)
        for probe, feature in PROBES.items()
    }
    results["dense-focus"].report(folder(flags, f"better_probe/{task}"))
    for probe, result in results.items():
        rows.append(("accuracy", probe, task, result.accuracy, *result.interval))
        rows.append(("lead", probe, task, *result.difference(results["adam-scaled"])))
table = pd.DataFrame(rows, columns=["measure", "probe", "task", "value", "low", "high"])
shares = in_percent(table, ["measure", "task", "probe"], "value")
keep(flags, "better_probe", "Accuracy: %", shares.xs("accuracy"))
keep(flags, "better_probe", "Lead: over adam-scaled, in points, paired", shares.xs("lead"))
