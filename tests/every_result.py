"""One small result of every kind, full of text that a page or a spreadsheet must not act on."""

from planted import copying_model, favoured_facts
from planted_relations import relation_facts

import relrecall as rr

HOSTILE = "</script><b>x</b> <img src=x onerror=alert(1)> &amp; $a$"
SUBJECT = "<b>Ł東&amp;"
SENTENCE = f"{SUBJECT} wrote {HOSTILE} to Bo."
LABEL = "=<b>&amp;</script>"


def every_result(model):
    frame = rr.load_examples("sample", per_relation=4, relations=["sport", "author", "mother"]).to_frame()
    recall = rr.extract(model, frame.replace({"relation": {"sport": LABEL}}))
    few = dict(k_shot=2, n_query=2, episodes=2, n_features=4)
    probe, scores = rr.fit_probe(recall, probe="ridge", n_features=4), rr.score_relations(recall, **few)
    facts = rr.load_facts("sample", per_relation=2)
    study = rr.consistency(model, facts, threshold=-1, samples=1)
    traces = [
        rr.trace(model, f"{SUBJECT} {rest}", subject=SUBJECT, target=LABEL, samples=2)
        for rest in ("is", "was", "</script>")
    ]
    known = rr.knowledge(model, facts)
    plain = rr.extract(
        model, [example for example in recall.examples if example.order == "subject-first"], layout="plain"
    )
    plain_probe = rr.fit_probe(plain, probe="ridge", n_features=4)
    asked = dict(prompt=f"{SUBJECT} </script> is", subject=SUBJECT, target=LABEL)
    dissection = rr.dissect(model, **asked, samples=1, threshold=-1)
    lre, linear = rr.fit_lre(model, facts[:2], layer=1), copying_model()
    rivalled = [rr.Fact(SUBJECT, LABEL, "", asked["prompt"], rival="Bo", neighbours=[f"{HOSTILE} is"])]
    shared = rr.load_facts(
        relation_facts().to_frame()[:16].replace({"relation": {"capital": LABEL}}),
        templates={LABEL: ["a [X] is"], "language": ["<b> [X] was"]},
    )
    held_out = ["It rained all day.", "Prices rose again in May."]
    prose = dict(texts=rr.load_examples("sample")[:40], held_out=held_out, prefixes=["It rained"])
    rewritten = [*rivalled, rr.Fact("Oslo", "Norway", "", "Oslo is in", rival="Peru")]
    results = [
        probe,
        probe.explain(SENTENCE, subject=SUBJECT, object="Bo"),
        probe.predict(recall[:2], explain=True, abstain=0.5),
        rr.few_shot(recall, n_way=2, controls=True, per_layer=True, held_out=True, **few),
        rr.few_shot_grid(recall, n_way=[2, 3], probe=["ridge", "focus"], **few),
        scores,
        rr.correlates(scores, properties={"mother": "P25"}, endpoint=None),
        rr.lexical_cues(recall, **few),
        rr.ablate_heads(probe, recall, counts=[1, 2]),
        rr.faithfulness(probe, recall[:2], counts=[1]),
        traces[0],
        rr.compare(traces),
        study,
        rr.choose_metric(study),
        rr.trace_facts(model, facts, threshold=-1, samples=1, swap=True),
        rr.repair(model, study, limit=2),
        rr.check(model),
        known,
        rr.trace(model, **asked, kind="head", samples=1, measure="logit_diff"),
        *(getattr(dissection, part) for part in ("knockout", "lens", "direct_effects")),
        dissection,
        rr.probe_against_model(plain_probe, plain[:2], samples=1),
        rr.diagnose(model, facts[:3]),
        lre,
        lre.lens(f"{SUBJECT} is $a$", target="Bo"),
        rr.evaluate_lre(*linear, n_train=2, draws=1, betas=[1], ranks=[48]),
        rr.compare({LABEL: known, "edited": rr.knowledge(model.with_edits(rr.Ablate(mlps=[0])), facts)}),
        rr.circuit(
            model, favoured_facts(model, [LABEL, "other"]), counts=[2, 8], only_known=False, random_sets=1
        ),
        rr.head(model, head=(1, 1), **asked),
        plain_probe.scan(SENTENCE, threshold=0),
        rr.conflict(linear[0], linear[1][:4], passage=f"{HOSTILE} {{answer}}."),
        rr.lens_map(model, asked["prompt"], targets=[LABEL, "Bo"]),
        rr.compare(
            {
                LABEL: dissection.knockout,
                "edited": rr.knockout(model.with_edits(rr.Ablate(mlps=[0])), **asked),
            }
        ),
        rr.ask(model, **asked).score(
            {(LABEL, n): rr.Ablate(mlps=[n]) for n in (0, 1)}, answers={LABEL: "Bo"}
        ),
        rr.score_edit(model, model.with_edits(rr.Ablate(mlps=[0])), rivalled, held_out=held_out),
        rr.rewrite(model, rewritten, layer=0, **prose),
        rr.rewrite_layers(model, rewritten, layers=[0, 1], **prose),
        rr.transplant(model, shared, donors=1, heads=[(1, 1), (0, 2)], search=1, only_known=False),
        rr.neurons(model, shared, counts=[2, 4], only_known=False),
    ]
    return {type(result).__name__: result for result in results}
