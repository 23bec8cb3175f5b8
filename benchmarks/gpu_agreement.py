"""Every kind of result on a device, against the CPU's."""

from typing import Any

import random_models
import torch
from gpu_workloads import made_up_facts, one_token_words

import relrecall as rr

EXACT = 1e-3
AFTER_CHOOSING = 5e-2  # rounding may swap a few ranks, singular directions or selected features
PROMPT = {"prompt": "In May Lisbon is the capital of", "subject": "Lisbon"}
Numbers = dict[str, Any]


def load(hf: Any, device: str) -> rr.Model:
    tokenizer = random_models.make_tokenizer(hf.config.vocab_size)
    return rr.load_model(hf, tokenizer=tokenizer, device=device, compute_dtype=hf.dtype).with_framing(
        bos=True
    )


def relative_difference(found: Any, expected: Any) -> float:
    found, expected = (torch.tensor(values.tolist(), dtype=torch.float64) for values in (found, expected))
    return float((found - expected).norm() / expected.norm()) if found.shape == expected.shape else torch.inf


def report(name: str, found: Any, expected: Any, tolerance: float = EXACT) -> bool:
    error = relative_difference(found, expected)
    print(f"  {'ok  ' if error <= tolerance else 'FAIL'} {name}: relative difference {error:.0e}", flush=True)
    return error <= tolerance


def compare_with_cpu(title: str, hf: Any, device: str) -> bool:
    on_cpu, on_device = load(hf, "cpu"), load(hf, device)
    agreements = [rr.check(on_device).passed]
    print(f"{title}: check {'passed' if agreements[0] else 'FAILED'}")
    probe = rr.fit_probe(_recall(on_cpu), probe="ridge")
    for numbers_of, tolerance in (
        (lambda model: _using(probe.with_model(model), _recall(model)), EXACT),
        (_fitting, AFTER_CHOOSING),
        (_tracing, EXACT),
        (_flow, EXACT),
        (_knowledge, EXACT),
        (_linear_maps, EXACT),
        (_ranking, AFTER_CHOOSING),
    ):
        found, expected = numbers_of(on_device), numbers_of(on_cpu)
        agreements += [report(name, found[name], expected[name], tolerance) for name in expected]
    return all(agreements)


def compare_trials_with_cpu(device: str) -> bool:
    """`evaluate_lre` needs known facts. A model with large tied embeddings knows that a word follows itself."""
    hf = random_models.random_model(random_models.TINY_GPT2 | {"n_embd": 64, "initializer_range": 0.02})
    hf.get_input_embeddings().weight.data *= 50
    words = one_token_words("[a-z]")[:12]
    rows = [{"subject": word, "object": word, "relation": "itself"} for word in words]
    facts = rr.load_facts(rows, templates={"itself": "a [X] [Y]"})
    found, expected = (
        rr.evaluate_lre(load(hf, each), facts, n_train=2, draws=1, ranks=[2, 63], cache=False)
        .facts[["faithfulness", "causality"]]
        .to_numpy(float)
        for each in (device, "cpu")
    )
    print("A model that repeats words:")
    return report("evaluate_lre", found, expected)


def _recall(model: rr.Model, **options: Any) -> rr.Recall:
    relations = ["sport", "author", "mother"]
    examples = rr.load_examples("sample", order="subject-first", per_relation=4, relations=relations)
    return rr.extract(model, examples, cache=False, **options)


def _using(probe: rr.Probe, recall: rr.Recall) -> Numbers:
    why = probe.explain(recall.examples[0])
    return {
        "extract": recall[:2].features("mlp_e1_h"),
        "HeadScore": why.head_scores,
        "TokenScore": why.token_scores,
        "GxA": why.gxa,
        "predict": probe.predict(recall).probabilities.to_numpy(),
        "ablate_heads": rr.ablate_heads(probe, recall[::4], counts=[2]).examples["drop"],
        "faithfulness": rr.faithfulness(probe, recall[:1], counts=[1]).examples["margin"],
    }


def _fitting(model: rr.Model) -> Numbers:
    recall, plain = _recall(model), _recall(model, layout="plain")
    episodes = {"k_shot": 2, "n_query": 2, "episodes": 2, "probe": "ridge"}
    focused, on_plain = (
        rr.fit_probe(recall, feature="mlp_h", probe="focus"),
        rr.fit_probe(plain, probe="ridge"),
    )
    measures = rr.probe_against_model(on_plain, plain[:2], samples=1, cache=False).scores
    return {
        "fit_probe": focused.predict(recall).probabilities.to_numpy(),
        "few_shot": rr.few_shot(recall, n_way=3, **episodes | {"probe": "adam"}).queries["probability"],
        "few_shot_grid": rr.few_shot_grid(recall, n_way=[2, 3], **episodes).cells["accuracy"],
        "score_relations": rr.score_relations(recall, **episodes).queries["k95"],
        "lexical_cues": rr.lexical_cues(recall, **episodes).queries["mass"],
        "scan": on_plain.scan(PROMPT["prompt"], threshold=0).probabilities.to_numpy(),
        **{f"probe_against_model, {name}": scores for name, scores in measures.items()},
    }


def _tracing(model: rr.Model) -> Numbers:
    facts, options = made_up_facts(2), {"threshold": -1, "samples": 2, "cache": False}
    edited = model.with_edits(
        rr.Ablate(heads=[(1, 1)]), rr.Steer(0, torch.linspace(-0.1, 0.1, model.d_model), token="Lisbon")
    )
    known = rr.trace_facts(model, facts, kinds=["mlp"], **options)
    return {
        "logits, edited": edited.logits(PROMPT["prompt"]),
        **{
            f"{kind} trace": rr.trace(model, **PROMPT, kind=kind, **options).p_restored
            for kind in ("resid", "mlp", "attn", "head")
        },
        "severed trace": rr.trace(model, **PROMPT, sever="mlp", **options).p_restored,
        "consistency": torch.cat(
            [each.p_restored for each in rr.consistency(model, facts, **options).traces]
        ),
        "total effects": known.facts[["p_clean", "p_corrupted"]].to_numpy(),
        "trace_facts": known.maps["indirect_effect"],
        "repair": rr.repair(model, [(PROMPT["prompt"], "Lisbon is in", [5])]).layers["gain"],
    }


def _flow(model: rr.Model) -> Numbers:
    facts = made_up_facts(3)
    effects = rr.direct_effects(model, facts, cache=False)
    story = rr.dissect(model, **PROMPT, samples=1, threshold=-1, cache=False)
    return {
        "knockout": torch.stack(list(rr.knockout(model, facts, cache=False).changes.values())),
        "logit_lens": rr.logit_lens(model, facts, cache=False).cells["probability"],
        "direct_effects, heads": effects.head_effects,
        "direct_effects, MLPs": effects.mlp_effects,
        "direct_effects, sources": effects.source_effects,
        "dissect": torch.cat([trace.p_restored.flatten() for trace in story.traces.values()]),
    }


def _knowledge(model: rr.Model) -> Numbers:
    prompts = rr.knowledge(model, made_up_facts(3), cache=False).prompts
    return {f"knowledge, {name}": prompts[name] for name in ("log_probability", "candidate_probability")}


def _linear_maps(model: rr.Model) -> Numbers:
    lre = rr.fit_lre(model, made_up_facts(2), layer=model.n_layers - 2)
    return {
        "fit_lre, weight": lre.weight,
        "fit_lre, bias": lre.bias,
        "LRE.predict": lre.predict(["Lisbon", "Hanoi"])["probability"],
        "LRE.lens": lre.lens(PROMPT["prompt"]).cells["probability"],
    }


def _ranking(model: rr.Model) -> Numbers:
    facts = made_up_facts(2)
    return {
        "diagnose": rr.diagnose(model, facts, cache=False).facts[["rank", "lens_rank"]].to_numpy(),
        "LRE.steer": rr.fit_lre(model, facts, layer=model.n_layers - 2).steer("Lisbon", "Hanoi").vector,
    }
