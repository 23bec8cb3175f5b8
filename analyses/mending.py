"""Does the state of a good prompt about another subject mend a paraphrase that fails?

A pair is a fact that greedy decoding gives in its base template, and a paraphrase in which it does not. The layer is
chosen on half of the subjects and tested on the other half, and then the other way round.
"""

import numpy as np
import pandas as pd
from common import folder, keep, model_of, tracing_flags

import relrecall as rr

RELATIONS = [
    "P27",
    "P1376",
    "P103",
    "P178",
]  # two of the consistency paper's, and two that small models know better
ASKED = 200  # facts of each, unless --per-relation says otherwise
OTHER = "another subject"

flags = tracing_flags(__doc__, known=40, paraphrases=3, seed=0)
relations = RELATIONS if flags.data == "pararel" else None
facts = rr.load_facts(flags.data, relations=relations, per_relation=flags.per_relation or ASKED)
model, generator = model_of(flags), np.random.default_rng(flags.seed)


def ask(templates, subjects, answers):
    prompts = [template.replace("[X]", name) for template, name in zip(templates, subjects, strict=True)]
    return rr.ask(model, prompts, target=list(answers))


def donors(pairs, fits):
    """For each pair, a known fact with another answer."""
    pools = [known[fits(pair) & (known["object"] != pair.object)] for pair in pairs.itertuples()]
    return pd.DataFrame([pool.iloc[generator.integers(len(pool))] for pool in pools])


known = facts.to_frame()[["relation", "subject", "object"]]
known["base"] = [facts.templates[relation][0] for relation in known["relation"]]
known = known[[row.object.lower() not in row.subject.lower() for row in known.itertuples()]]
if flags.threshold >= 0:
    known = known[ask(known["base"], known["subject"], known["object"]).score().with_no_edit("rank") == 1]
known = known.sample(frac=1, random_state=flags.seed).groupby("relation").head(flags.known)
known = known[known.groupby("relation")["object"].transform("nunique") > 1]
paraphrases = [
    generator.permutation(facts.templates[name][1:])[: flags.paraphrases] for name in known["relation"]
]
pairs = known.assign(paraphrase=paraphrases).explode("paraphrase").dropna().reset_index(drop=True)
unedited = ask(pairs["paraphrase"], pairs["subject"], pairs["object"]).score()
pairs["says"] = [token.strip() for token in unedited.with_no_edit("top_token")]
pairs = pairs[unedited.with_no_edit("rank") > 1].reset_index(drop=True)

same = donors(pairs, lambda pair: known["relation"] == pair.relation)
unlike = donors(pairs, lambda pair: known["relation"] != pair.relation)
last_words = "What I remember about [X] is that I often think " + pairs["base"].str.split().str[-1]
sources = {
    OTHER: ask(pairs["base"], same["subject"], same["object"]),
    "the same subject": ask(pairs["base"], pairs["subject"], pairs["object"]),
    "another subject, in the failing paraphrase": ask(pairs["paraphrase"], same["subject"], same["object"]),
    "another subject and relation": ask(unlike["base"], unlike["subject"], unlike["object"]),
    "another subject, the last word alone": ask(last_words, same["subject"], same["object"]),
}
states = {name: questions.read("resid") for name, questions in sources.items()}
failing = ask(pairs["paraphrase"], pairs["subject"], pairs["object"])
sweep = failing.score(
    {layer: rr.Replace("resid", layer, states[OTHER][:, layer]) for layer in range(model.n_layers)},
    names="layer",
)
sweep.report(folder(flags, "mending/report"))
keep(
    flags, "mending", "Layers: with another subject's state", sweep.means.drop(columns=["variant", "answer"])
)

# If the answer also comes back in a paraphrase about the donor's subject, it is only a common guess.
guessing = ask(pairs["paraphrase"], same["subject"], pairs["object"])
is_first = pairs["subject"].isin(generator.permutation(pairs["subject"].unique())[::2]).to_numpy(copy=True)
mended = pd.DataFrame(False, pairs.index, [*states, "a guess"])
for half in (is_first, ~is_first):
    pairs.loc[half, "layer"] = layer = int(sweep.is_top()[~half].mean(0).argmax())
    edits = {name: rr.Replace("resid", layer, own[half, layer]) for name, own in states.items()}
    tops = [failing[half].score(edits).is_top(), guessing[half].score(edits[OTHER]).is_top()]
    mended[half] = np.hstack(tops) == 1

names_another = [  # it says the start of one of the relation's objects, and not a word such as "the"
    len(pair.says) > 2 and any(name.startswith(pair.says) for name in facts.objects[pair.relation])
    for pair in pairs.itertuples()
]
is_akin = np.array(
    [name in facts.objects[other] for name, other in zip(pairs["object"], unlike["relation"], strict=True)]
)
groups = {
    "all": pairs,
    "names another answer": pairs[names_another],
    "the other relation has such answers": pairs[is_akin],
    "the other relation has none": pairs[~is_akin],
    **dict(iter(pairs.groupby("relation"))),
}
rows = [
    (
        *(group, len(own), own["subject"].nunique(), source),
        *rr.interval(mended.loc[own.index, source], own["subject"])[:3],
        *rr.interval(mended.loc[own.index, OTHER] * 1.0 - mended.loc[own.index, source], own["subject"])[:3],
    )
    for group, own in groups.items()
    for source in mended
    if len(own)
]
columns = [
    "group",
    "pairs",
    "subjects",
    "state from",
    "mended",
    "low",
    "high",
    "lead",
    "lead_low",
    "lead_high",
]
print("Chosen layers:", sorted(pairs["layer"].astype(int).unique().tolist()))
table = pd.DataFrame(rows, columns=columns)
table.loc[table["lead_low"] == table["lead_high"], ["lead_low", "lead_high"]] = np.nan  # no pair differs
keep(flags, "mending", "Mended: and another subject's lead over each", table)
