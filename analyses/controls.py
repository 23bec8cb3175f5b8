"""Beyond the paper: shuffled labels, a TF-IDF probe, each layer alone, and held-out relations."""

from common import folder, probing_flags, show, subject_first

import relrecall as rr

flags = probing_flags(__doc__, episodes=100, seeds=[42])
recall = subject_first(flags)
for probe in ("adam", "focus"):
    options = {"controls": True, "held_out": True, "per_layer": probe == "focus"}
    result = rr.few_shot(recall, probe=probe, episodes=flags.episodes, seed=flags.seed, **options)
    result.report(folder(flags, f"controls/{probe}"))
    columns = ["accuracy", "shuffled_accuracy", "tfidf_accuracy", "auroc"]
    show(flags, "controls", f"{probe} controls", result.episodes[columns].agg(["mean", "sem"]))
show(flags, "controls", "Layers: each alone, with focus", result.layers.set_index("layer"))
