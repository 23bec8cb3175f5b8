"""How well a scan finds and names the relation of sentences that it was neither fitted nor calibrated on."""

import numpy as np
import pandas as pd
from common import folder, keep, mean_of, model_of, probing_flags, resampled
from sklearn.metrics import roc_auc_score

import relrecall as rr

REQUESTS = {
    "threshold 0.5": {"threshold": 0.5},
    "recall 0.8": {"recall": 0.8},
    "recall 0.9": {"recall": 0.9},
    "false readings 0.01": {"false_readings": 0.01},
    "false readings 0.05": {"false_readings": 0.05},
}

flags = probing_flags(__doc__, episodes=1, seeds=[42], per_relation=60)
examples = rr.load_examples(flags.data, order="subject-first", per_relation=flags.per_relation)
recall = rr.extract(model_of(flags, bos=None), examples, features=["z"], layout="plain")
shuffled = recall.to_frame().sample(frac=1, random_state=flags.seed[0]).drop_duplicates("text")
third = shuffled.groupby("relation").cumcount().sort_index() % 3
fitted, held_out, unseen = (recall[third.index[third == part].tolist()] for part in range(3))
probe = rr.fit_probe(fitted, feature="z", probe="dense-focus", calibrate_on=held_out)
print(
    f"Sentences: {len(fitted)} fitted, {probe.calibration.sentences} to calibrate, {len(unseen)} to evaluate\n"
)
positions = [len(prompt.token_ids) - 1 for prompt in unseen.prompts]

for look_ahead in (False, True):
    title = f"{'With' if look_ahead else 'Without'} look-ahead"
    readings = [scan.readings for scan in probe.scan(unseen.examples, look_ahead=look_ahead)]
    true = pd.DataFrame([table.loc[place] for table, place in zip(readings, positions, strict=True)])
    others = [table["p_here"].drop(place) for table, place in zip(readings, positions, strict=True)]
    is_named = true["relation"].to_numpy() == [example.relation for example in unseen.examples]
    is_top = true["p_here"].to_numpy() > [scores.max() for scores in others]
    pooled = np.concatenate([true["p_here"], *others])
    rows = {
        "relation named at the true position": mean_of(is_named),
        "top position is right": mean_of(is_top),
        "both": mean_of(is_named & is_top),
        "AUROC over all tokens": {"value": roc_auc_score(np.arange(len(pooled)) < len(true), pooled)},
    }
    keep(flags, "scan", f"{title}: over sentences", pd.DataFrame(rows).T)

    reached = {}
    for name, request in REQUESTS.items():
        scan = probe.scan(unseen.examples[0], look_ahead=look_ahead, **request)
        threshold = scan.settings["threshold"]
        counts = pd.DataFrame(
            [(number, (scores >= threshold).sum(), len(scores)) for number, scores in enumerate(others)],
            columns=["sentence", "false", "tokens"],
        )
        reached |= {
            (name, "threshold"): {"value": threshold},
            (name, "recall"): mean_of(true["p_here"].to_numpy() >= threshold),
            (name, "false readings per other token"): resampled(
                counts, "sentence", lambda drawn: drawn["false"].sum() / drawn["tokens"].sum()
            ),
            (name, "false readings per sentence"): mean_of(counts["false"]),
        }
    keep(flags, "scan", f"{title} by threshold: reached", pd.DataFrame(reached).T[["value", "low", "high"]])
scan.report(folder(flags, "scan"))
