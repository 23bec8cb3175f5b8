"""The findings of Geva et al. and of ROME's severed traces, with and without a BOS. Give known_1000.json as --data."""

import numpy as np
import pandas as pd
from common import drawn, folder, keep, mean_of, model_of, resampled, tracing_flags

import relrecall as rr

LAST_SUBJECT_TOKEN = 2  # among the roles

flags = tracing_flags(__doc__, followed=200, traced=40, samples=10)
model, facts = model_of(flags), rr.load_facts(flags.data, per_relation=flags.per_relation)
knows = rr.compare({f"bos={bos}": rr.knowledge(model, facts, bos=bos) for bos in (True, False)})
print(
    {label: len(result.known(flagged=True)) for label, result in knows.results.items()},
    "both:",
    len(knows.known(flagged=True)),
)
known = knows.known(flagged=True) if flags.threshold >= 0 else facts
followed = drawn(known, flags.followed)
early, middle, late = np.array_split(np.arange(model.n_layers), 3)

for bos in (True, False):
    name = f"following/bos_{bos}".lower()
    knockout = rr.knockout(model, followed, bos=bos, average="ratios")  # as Geva et al. take the mean
    lens, direct = (analysis(model, followed, bos=bos) for analysis in (rr.logit_lens, rr.direct_effects))
    options = {
        "token": "subject",
        "samples": flags.samples,
        "threshold": flags.threshold,
        "noise_std": "subjects",
        "bos": bos,
        "shared_noise": True,
    }
    traces = {
        sever: rr.trace_facts(model, drawn(known, flags.traced), kinds=["resid"], sever=sever, **options)
        for sever in (None, "mlp", "attn")
    }
    for result in (knockout, lens, direct, traces[None]):
        result.report(folder(flags, f"{name}/{type(result).__name__}"))
    keep(flags, name, "Knockout: each group's most costly window", knockout.strongest)
    keep(flags, name, "Heads: the largest direct effects", direct.top_heads(5))
    keep(flags, name, "Parts: of the logit", direct.parts)

    subject, relation = (knockout.changes[group].numpy() for group in ("subject", "relation"))
    has_both = ~np.isnan(subject + relation).any(1)
    ranks = np.log10(
        lens.cells.query("position == 'last subject token'")
        .pivot(index="fact", columns="layer")["rank"]
        .to_numpy()
    )
    attention = lens.events.query("sublayer == 'attn' and event")
    whole, without_mlps, without_attention = (
        result.effects["noise", "resid"][:, LAST_SUBJECT_TOKEN].numpy() for result in traces.values()
    )
    findings = {
        "knockout of the subject, last third": subject[:, late].mean(1),
        "knockout of the subject, last third less first": subject[:, late].mean(1)
        - subject[:, early].mean(1),
        "knockout of the relation, middle third": relation[:, middle].mean(1),
        "layers by which the relation's worst window comes first": subject[has_both].argmin(1)
        - relation[has_both].argmin(1),
        "log10 rank at the subject, first third less last": ranks[:, early].mean(1) - ranks[:, late].mean(1),
        "attention event": lens.facts["attn_event"],
        "MLP event": lens.facts["mlp_event"],
        "attention event less MLP event": lens.facts["attn_event"].astype(float) - lens.facts["mlp_event"],
    }
    for third, layers in (("first", early), ("last", late)):
        findings |= {
            f"restoring the subject, {third} third": whole[:, layers].mean(1),
            f"lost by severing MLPs, {third} third": (whole - without_mlps)[:, layers].mean(1),
            f"lost by severing attention, {third} third": (whole - without_attention)[:, layers].mean(1),
            f"MLPs' loss less attention's, {third} third": (without_attention - without_mlps)[:, layers].mean(
                1
            ),
        }
    means = {finding: mean_of(values) for finding, values in findings.items()}
    is_upper = attention["layer"] >= model.n_layers / 2
    means["attention events in the upper half"] = mean_of(is_upper, attention["fact"])
    keep(flags, name, f"Findings: bos={bos}, with 95% intervals over facts", pd.DataFrame(means).T)

    # An interval that holds zero shows no absence. As a share of the effect, it shows how large a loss it allows.
    shares = {}
    for third, layers in (("first", early), ("last", late)):
        for severed, rest in (("MLPs", without_mlps), ("attention", without_attention)):
            effects = pd.DataFrame({"whole": whole[:, layers].mean(1), "rest": rest[:, layers].mean(1)})
            shares[f"severing {severed}, {third} third"] = resampled(
                effects.reset_index(), "index", lambda rows: 1 - rows["rest"].sum() / rows["whole"].sum()
            )
    keep(flags, name, "Severed: the share of the effect that is lost", pd.DataFrame(shares).T)
