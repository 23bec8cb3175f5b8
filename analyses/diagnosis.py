"""Does diagnose find failures whose cause is known? Facts that the model knows are broken in each of three ways."""

import numpy as np
import pandas as pd
import torch
from common import all_facts, drawn, folder, keep, model_of, tracing_flags

import relrecall as rr

VAGUE_TEMPLATES = ("[X] is associated with", "[X]:", "[X] goes with")

flags, name = tracing_flags(__doc__, planted=50, natural=150, seed=0), "diagnosis"
model, everything = model_of(flags, bos=True), all_facts(flags)
generator = np.random.default_rng(flags.seed)
base = rr.load_facts(everything, templates={key: forms[:1] for key, forms in everything.templates.items()})
knows = rr.knowledge(model, base)
said, known = set(knows.known(flagged=True)), set(knows.known() if flags.threshold >= 0 else everything)
# A subject of several facts would be broken in all of them.
counts = everything.to_frame()["subject"].value_counts()
single = everything.take(row for row, fact in enumerate(everything) if counts[fact.subject] == 1)
facts = single.take(row for row, fact in enumerate(single) if fact in known)
victims = drawn(facts, min(flags.planted, len(facts) // 2))
subjects = [fact.subject for fact in victims]


def without_subjects() -> rr.Model:
    """Wherever a victim's name stands, all its tokens get the embeddings of random ones. That removes all its facts."""
    embeddings, swaps = model.lens.W_E.detach(), []
    for text in (space + subject for subject in subjects for space in ("", " ")):
        ids = model.tokenizer(text, add_special_tokens=False).input_ids
        swaps.append((embeddings[ids, :4], embeddings[generator.integers(len(embeddings), size=len(ids))]))

    def forget(state: torch.Tensor) -> None:
        for own, other in swaps:  # a few coordinates identify a token
            if len(own) <= state.shape[1]:
                is_start = (state[..., :4].unfold(1, len(own), 1) == own.T).flatten(2).all(2)
                for row, start in is_start.nonzero().tolist():
                    state[row, start : start + len(own)] = other

    return model.with_edits(rr.Hook("hook_embed", forget))


def in_vague_templates() -> rr.Facts:
    """No edit: each relation has one template, which does not say what is asked. diagnose never sees the good ones."""
    return rr.load_facts(
        facts, templates={key: [str(generator.choice(VAGUE_TEMPLATES))] for key in facts.templates}
    )


def with_late_rivals() -> rr.Model:
    """One of the last two blocks writes another object."""
    edits = []
    for fact, prompt in zip(victims, victims.prompts(), strict=True):
        layer = model.n_layers - 1 - int(generator.integers(2))
        rival = generator.choice(
            [other for other in facts.objects[fact.relation] if other not in fact.objects]
        )
        direction = model.lens.W_U[:, model.tokenizer.continuation("in", f" {rival}")[0]]
        size = float(model.activations(prompt, "resid", layer=layer)[-1].norm())
        edits.append(rr.Steer(layer, direction / direction.norm(), scale=0.5 * size, token=prompt))
    return model.with_edits(*edits)


planted = {
    "subject lacks the attribute": (without_subjects(), facts),
    "prompt fails to pose the relation": (model, in_vague_templates()),
    "extracted, then outvoted": (with_late_rivals(), facts),
}
found = {}
for cause, broken in planted.items():
    result = rr.diagnose(*broken, subjects=subjects)
    result.report(folder(flags, f"{name}/{cause}"))
    found[cause] = [*result.counts["facts"], len(subjects) - len(result.facts)]
print(f"{len(subjects)} of {len(facts)} known facts were broken in each way.")
matrix = pd.DataFrame(found, index=[*result.counts["cause"], "still right"]).T
keep(flags, name, "Confusion: planted causes against found ones", matrix)
keep(flags, name, "Shares: of each planted cause", (matrix / len(subjects)).map("{:.2f}".format))

misses = drawn(single.take(row for row, fact in enumerate(single) if fact not in said), flags.natural)
wanted = known | set(misses)
asked = single.take(row for row, fact in enumerate(single) if fact in wanted)
natural = rr.diagnose(model, asked, subjects=[fact.subject for fact in misses])
natural.report(folder(flags, f"{name}/natural"))
keep(flags, name, "Natural misses: their causes", natural.counts)
leading = natural.facts.query("lens_rank == 1 and rank > 1")
print(
    f"In {len(leading)} the object leads earlier, and in {leading['lens_guessable'].sum()} for a made-up subject too."
)
