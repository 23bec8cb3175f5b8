"""Beyond the paper: the probes on tuning data, which chose the default. Give fewrel-nyt as --data."""

import pandas as pd
from common import PROBES, folder, keep, probing_flags, recall_of

import relrecall as rr

flags, name = probing_flags(__doc__, episodes=40, seeds=[42], per_relation=15), "default_probe"
recall, rows = recall_of(flags), []
for k_shot in (1, 5):
    options = {
        "k_shot": k_shot,
        "n_query": 10,
        "controls": False,
        "episodes": flags.episodes,
        "seed": flags.seed,
    }
    for probe, feature in PROBES.items():
        result = rr.few_shot(recall, probe=probe, feature=feature, **options)
        result.report(folder(flags, f"{name}/{probe}_{k_shot}"))
        answers = result.queries
        when_wrong = answers.loc[answers["prediction"] != answers["relation"], "probability"].mean()
        rows.append(
            (k_shot, probe, result.accuracy, *result.interval, answers["probability"].mean(), when_wrong)
        )
columns = ["k_shot", "probe", "accuracy", "low", "high", "mean_probability", "mean_probability_when_wrong"]
keep(flags, name, "Accuracy: %, at 5-way", 100 * pd.DataFrame(rows, columns=columns).set_index(columns[:2]))
