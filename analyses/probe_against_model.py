"""Are the heads that a probe reads the heads that write the answer?"""

from common import folder, keep, model_of, probe_of, probing_flags

import relrecall as rr

SUPPORT, TESTED = 20, 3  # per relation

flags = probing_flags(__doc__, episodes=1, seeds=[42])
examples = rr.load_examples(flags.data, order="subject-first", per_relation=SUPPORT + TESTED)
recall = rr.extract(model_of(flags), examples, features=["att_h"], layout="plain", bos=True)
rank = (
    recall.to_frame().sample(frac=1, random_state=flags.seed[0]).groupby("relation").cumcount().sort_index()
)
probe = rr.fit_probe(recall[rank < SUPPORT], scannable=False, **probe_of(flags))
result = rr.probe_against_model(probe, recall[rank >= SUPPORT])
result.report(folder(flags, "probe_against_model"))
keep(flags, "probe_against_model", "Correlations: over heads, as means over prompts", result.correlations)
