"""Memory and growth. Each case runs in a process of its own, and reports resident memory above its start."""

import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import torch
from measuring import GPT2, SMOL, peak_growth, resident, settled
from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel, LlamaConfig, LlamaForCausalLM

import relrecall as rr
from relrecall.probing.activations.capture import factor_shapes
from relrecall.probing.activations.features import needed_factors
from relrecall.probing.activations.prompts import Prompt
from relrecall.probing.activations.store import Store, shard_path
from relrecall.runs.shards import write_shard


def random_gpt2(layers: int, width: int) -> rr.Model:
    hf = GPT2LMHeadModel(GPT2Config(n_layer=layers, n_embd=width, n_head=4))
    return rr.load_model(hf, tokenizer=AutoTokenizer.from_pretrained(GPT2), device="cpu")


def synthetic(model: rr.Model, examples: rr.Examples, feature: str, folder: str) -> rr.Recall:
    """Random factors of the model's sizes. No forward pass is run."""
    shapes = factor_shapes(model, needed_factors(model, feature))
    for start in range(0, len(examples), 20):
        for name, shape in shapes.items():
            write_shard(Path(shard_path(f"{folder}/{start}", name)), 0.5 + torch.rand(20, *shape))
    store = Store(tuple((f"{folder}/{row - row % 20}", row % 20) for row in range(len(examples))), shapes)
    prompts = tuple(Prompt((row,), (), 0) for row in range(len(examples)))
    return rr.Recall(model, examples, prompts, store, model._fingerprint())


def episodes(folder: str) -> None:
    recall = synthetic(rr.load_model(SMOL), rr.load_examples("fewrel"), "att_h", folder)
    print(f"att_h of all {len(recall)} examples would take {len(recall) * 30 * 9 * 576 * 4 / 1e6:.0f} MB")
    rr.few_shot(recall[::30], probe="ridge", episodes=1)
    start = settled()
    for count in (10, 100):
        above = (settled() - start) / 1e6
        _, peak, _ = peak_growth(
            lambda count=count: rr.score_relations(recall, n_way=5, probe="ridge", episodes=count)
        )
        print(f"{count} episodes with HeadScores: {above + peak:.0f} MB")


def rows(folder: str) -> None:
    model = random_gpt2(2, 64)
    frame = rr.load_examples("fewrel").to_frame().sample(frac=1, random_state=0)
    rr.few_shot(rr.extract(model, "sample", cache=False), probe="ridge", episodes=1)
    start = settled()
    for count in (1000, 10_000):
        frame.head(count).to_csv(path := f"{folder}/{count}.csv")
        above = (settled() - start) / 1e6

        def work(path: str = path) -> rr.FewShot:
            return rr.few_shot(
                rr.extract(model, rr.load_examples(path, skip_bad_rows=True), cache=False), probe="ridge"
            )

        seconds, peak, _ = peak_growth(work)
        print(f"Read, extract and probe {count} rows (2-layer model): {seconds:.1f} s, {above + peak:.0f} MB")


def calls(folder: str) -> None:
    model = random_gpt2(2, 64)
    recall = rr.extract(model, "sample", cache=False)
    probe, start = rr.fit_probe(recall, probe="ridge"), settled()
    for number in range(1, 601):
        example = recall.examples[number % 200]
        probe.explain(example)
        rr.trace(model, f"{example.subject} is", subject=example.subject, occurrence=1, samples=2)
        if number % 200 == 0:
            print(f"After {number} explanations and traces: {(resident() - start) / 1e6:.0f} MB")


def llama_8b(folder: str) -> None:
    sizes = {
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
    }
    one_block = LlamaForCausalLM._from_config(
        LlamaConfig(**sizes, num_hidden_layers=1, vocab_size=50257, tie_word_embeddings=True),
        dtype=torch.bfloat16,
    )
    model = rr.load_model(one_block, tokenizer=AutoTokenizer.from_pretrained(GPT2))
    # One random block's weights stand for all 32, as only the memory beyond the weights is measured.
    weights, model.n_layers = model._weights(0), 32
    model._weights = lambda layer: weights
    examples = rr.load_examples("fewrel", per_relation=20)
    recall, start = synthetic(model, replace(examples, items=examples[:100]), "mlp_h", folder), settled()
    for feature in ("att_h", "mlp_h"):
        above = (settled() - start) / 1e6
        seconds, peak, _ = peak_growth(
            lambda feature=feature: rr.few_shot(recall, feature=feature, episodes=1)
        )
        print(
            f"5-way 5-shot {feature} episode at LLaMA-3.1-8B's sizes: {seconds:.0f} s, {above + peak:.0f} MB"
        )


def deep_trace(folder: str) -> None:
    model = random_gpt2(48, 128)
    prompt, budget = "Oslo" + " is" * 118, 5e7
    rr.trace(model, "Oslo is", subject="Oslo", samples=1, subject_only=True, noise_std=0.1)
    options = {"kind": "mlp", "subject_only": True, "samples": 4, "noise_std": 0.1, "memory_budget": budget}
    seconds, peak, _ = peak_growth(lambda: rr.trace(model, prompt, subject="Oslo", **options))
    print(
        f"120-token trace, random 48-layer GPT-2 of width 128: "
        f"{seconds:.0f} s, {peak:.0f} MB of a {budget / 1e6:.0f} MB budget"
    )


CASES = {case.__name__: case for case in (episodes, rows, calls, llama_8b, deep_trace)}
if len(sys.argv) == 1:
    for case in CASES:
        subprocess.run([sys.executable, __file__, case], check=True)
else:
    with tempfile.TemporaryDirectory() as scratch:
        CASES[sys.argv[1]](scratch)
