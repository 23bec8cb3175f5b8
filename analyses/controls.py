"""Beyond the paper: shuffled labels, a TF-IDF probe, each layer alone, and held-out relations."""

from common import episodes_of, folder, in_percent, keep, probing_flags, subject_first

import relrecall as rr

flags = probing_flags(__doc__, episodes=100, seeds=[42])
recall = subject_first(flags)
for feature, probe in (("att_h", flags.probe), ("z", "dense")):
    options = episodes_of(flags) | {"feature": feature, "probe": probe, "per_layer": probe == "dense"}
    result = rr.few_shot(recall, controls=True, held_out=True, **options)
    result.report(folder(flags, f"controls/{probe}"))
    print(result)
    keep(flags, "controls", f"{probe} controls: %", in_percent(result.controls, ["control"], "accuracy"))
keep(
    flags, "controls", "Layers: each alone, with dense on z", in_percent(result.layers, ["layer"], "accuracy")
)
