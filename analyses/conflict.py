"""Context against memory (Ortu et al. 2024), and how far two heads' effect on it holds."""

import pandas as pd
from common import drawn, folder, keep, model_of, tracing_flags

import relrecall as rr

AUTHORS_HEADS = {"openai-community/gpt2": [(10, 7), (11, 10)]}
AUTHORS_FACTOR = 5
NATURAL = "The latest edition of the encyclopedia has a correction: {prompt} {answer}. As we now know,"

flags = tracing_flags(__doc__, "conflict", choosing=200, natural=600)
model = model_of(flags, bos=False)  # as the authors ran it
facts = rr.load_facts(flags.data, per_relation=flags.per_relation)

choosing = drawn(facts, min(flags.choosing, len(facts) // 2))
explained = rr.conflict(model, choosing)
explained.report(folder(flags, "conflict"))
heads = [(0, 0)]  # for a model that knows none of the facts
if explained.direct_effects is not None:
    heads = explained.direct_effects.heads.nlargest(2, "from_rival")
    keep(flags, "conflict", "Heads: those that write most against the rival, from its tokens", heads)
if flags.model in AUTHORS_HEADS:
    heads = AUTHORS_HEADS[flags.model]
else:  # heads are tested on other subjects than those that chose them
    subjects = {fact.subject for fact in choosing}
    facts = facts.take(row for row, fact in enumerate(facts) if fact.subject not in subjects)
scaled = model.with_edits(rr.ScaleAttention(heads, rr.Span("rival"), AUTHORS_FACTOR, before_softmax=True))

for title, asked, options in (
    ("Natural passage", drawn(facts, flags.natural), {"passage": NATURAL}),
    ("Authors passage", facts, {}),
):
    results = {
        name: rr.conflict(own, asked, explain=False, **options)
        for name, own in (("plain", model), ("scaled", scaled))
    }
    shares = pd.concat({name: result.shares for name, result in results.items()}, names=["model", None])
    keep(flags, "conflict", f"{title}: what is followed", shares.droplevel(1))
    keep(flags, "conflict", f"{title} paired: the change", rr.compare(results).differences)
