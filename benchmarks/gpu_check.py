"""Compare every analysis on a GPU with the CPU's result, and time the GPU. Nothing is downloaded."""

import argparse
import functools
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import random_models
import torch
from measuring import timed
from synthetic import synthetic_recall

import relrecall as rr

EXACT = 1e-3
AFTER_SELECTION = 5e-2  # rounding may swap a few of the selected features
PROMPT = {"prompt": "In May Lisbon is the capital of", "subject": "Lisbon"}
HALF = {"dtype": "bfloat16", "compute_dtype": "float32"}


def load(hf: Any, device: str, **options: Any) -> rr.Model:
    return rr.load_model(hf, tokenizer=random_models.make_tokenizer(), device=device, **options)


def few_examples() -> rr.Examples:
    return rr.load_examples(
        "sample", order="subject-first", per_relation=4, relations=["sport", "author", "mother"]
    )


def every_analysis(model: rr.Model, probe: rr.Probe) -> dict[str, tuple[Any, float]]:
    """By analysis: some of its numbers, and how far they may differ. `probe` is the same for both devices."""
    recall, facts = (
        rr.extract(model, few_examples(), cache=False),
        rr.load_facts("sample", per_relation=1)[:2],
    )
    episodes = {"k_shot": 2, "n_query": 2, "episodes": 2, "probe": "ridge"}
    why = probe.with_model(model).explain(recall.examples[0])
    edited = model.with_edits(
        rr.Ablate(heads=[(1, 1)]), rr.Steer(0, torch.linspace(-0.1, 0.1, model.d_model))
    )
    study = rr.consistency(model, facts, threshold=-1, samples=2, cache=False)
    pair = (PROMPT["prompt"], "Lisbon is in", [5])
    exact = {
        "logits, edited": edited.logits(PROMPT["prompt"]),
        "extract": recall[:2].features("mlp_e1_h"),
        "HeadScore": why.head_scores,
        "TokenScore": why.token_scores,
        "GxA": why.gxa,
        "predict": probe.predict(recall).probabilities.to_numpy(),
        "ablate_heads": rr.ablate_heads(probe, recall[::4], counts=[2]).examples["log_probability"],
        "faithfulness": rr.faithfulness(probe, recall[:1], counts=[1]).examples["margin"],
        **{
            f"{kind} trace": rr.trace(model, **PROMPT, kind=kind, samples=2).p_restored
            for kind in ("resid", "mlp", "attn")
        },
        "consistency": torch.cat([trace.p_restored for trace in study.traces]),
        "trace_facts": rr.trace_facts(model, facts, kinds=[], samples=2, cache=False).facts["p_clean"],
        "repair": rr.repair(model, [pair]).layers["gain"],
    }
    after_selection = {
        "fit_probe": rr.fit_probe(recall, feature="mlp_h", probe="focus")
        .predict(recall)
        .probabilities.to_numpy(),
        "few_shot": rr.few_shot(recall, n_way=3, **episodes | {"probe": "adam"}).queries["probability"],
        "few_shot_grid": rr.few_shot_grid(recall, n_way=[2, 3], **episodes).cells["accuracy"],
        "score_relations": rr.score_relations(recall, **episodes).queries["k95"],
        "lexical_cues": rr.lexical_cues(recall, **episodes).queries["mass"],
    }
    return {name: (values, EXACT) for name, values in exact.items()} | {
        name: (values, AFTER_SELECTION) for name, values in after_selection.items()
    }


def compare_with_cpu(title: str, hf: Any, device: str) -> bool:
    on_cpu, on_device = load(hf, "cpu"), load(hf, device)
    probe = rr.fit_probe(rr.extract(on_cpu, few_examples(), cache=False), probe="ridge")
    expected, found = every_analysis(on_cpu, probe), every_analysis(on_device, probe)
    agrees = rr.check(on_device).passed
    print(f"{title}: check {'passed' if agrees else 'FAILED'}")
    for name, (values, tolerance) in expected.items():
        on_host = [torch.tensor(numbers.tolist()).double() for numbers in (found[name][0], values)]
        error = float((on_host[0] - on_host[1]).norm() / on_host[1].norm())
        agrees &= error <= tolerance
        print(
            f"  {'ok  ' if error <= tolerance else 'FAIL'} {name}: relative difference {error:.0e}",
            flush=True,
        )
    return agrees


def measure(work: str, run: Callable[[], Any], device: str, count: int = 1) -> None:
    """Each analysis hands its result to the host, so the clock needs no synchronising."""
    backend = torch.get_device_module(device)
    has_gauge = hasattr(backend, "max_memory_allocated")
    if has_gauge:
        backend.reset_peak_memory_stats(device)
        before = backend.memory_allocated(device)
    seconds, _ = timed(run)
    peak = f"{(backend.max_memory_allocated(device) - before) / 1e9:.2f} GB" if has_gauge else "not measured"
    print(f"| {work} | {seconds / count:.3g} s | {peak} |", flush=True)


def time_model(title: str, model: rr.Model, device: str, episodes: int) -> None:
    sample = rr.load_examples("sample")
    rr.extract(model, sample[:8], cache=False)  # measures the identities, and warms up
    measure(
        f"{title}: extraction, {len(sample)} examples", lambda: rr.extract(model, sample, cache=False), device
    )
    with tempfile.TemporaryDirectory() as scratch:
        recall = synthetic_recall(model, sample, "mlp_h", Path(scratch))
        for feature, n_way in (("att_h", 5), ("att_h", 8), ("mlp_h", 5)):
            run = functools.partial(rr.few_shot, recall, feature=feature, n_way=n_way, episodes=episodes)
            measure(f"{title}: {feature} episode, {n_way}-way", run, device, episodes)
    for kind in ("resid", "mlp"):
        measure(
            f"{title}: {kind} trace",
            functools.partial(rr.trace, model, **PROMPT, kind=kind, noise_std=0.1),
            device,
        )
    facts = rr.load_facts("sample", per_relation=1)
    study = functools.partial(rr.consistency, model, facts, threshold=-1, noise_std=0.1, cache=False)
    measure(f"{title}: consistency study, {len(facts)} subjects", study, device)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="mps" if torch.mps.is_available() else "cuda")
    parser.add_argument("--tiny", action="store_true", help="small models, to show that this script works")
    flags = parser.parse_args()
    if not torch.get_device_module(flags.device).is_available():
        raise SystemExit(f"There is no {flags.device} device here. Run this on a machine with a GPU.")

    compared = {"GPT-2": random_models.GPT2_SMALL, "LLaMA-3.2-1B": random_models.LLAMA_1B}
    large = random_models.LLAMA_8B
    if flags.tiny:
        compared, large = {"Tiny LLaMA": random_models.TINY_LLAMA}, random_models.TINY_LLAMA
    models = {title: random_models.random_model(sizes) for title, sizes in compared.items()}
    agreements = [compare_with_cpu(title, hf, flags.device) for title, hf in models.items()]

    print("| Work | Time | Peak memory beyond the weights |\n|---|---|---|")
    episodes = 1 if flags.tiny else 40
    for title, hf in models.items():
        time_model(title, load(hf, flags.device), flags.device, episodes)
    half = load(random_models.llama_of_one_block(large, torch.bfloat16), flags.device, **HALF)
    time_model(
        "Tiny LLaMA in bfloat16" if flags.tiny else "LLaMA-3.1-8B in bfloat16", half, flags.device, episodes
    )
    if not all(agreements):
        raise SystemExit("The device's results differ from the CPU's.")


if __name__ == "__main__":
    main()
