"""Memory and growth. Each case runs in a process of its own, and reports resident memory above its start."""

import functools
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from measuring import peak_growth, resident, settled
from random_models import LLAMA_8B, TINY_LLAMA, llama_of_one_block, make_tokenizer, random_model
from synthetic import synthetic_recall
from workloads import TINY, examples, gpt2_tokenizer, probing_model, sized

import relrecall as rr

ALL_FACTORS = ["att_e1_h", "mlp_e1_h", "mlp_h"]


def random_gpt2(layers: int, width: int) -> rr.Model:
    sizes = {
        "model_type": "gpt2",
        "n_layer": layers,
        "n_embd": width,
        "n_head": 4,
        "vocab_size": sized(50257, 1500),
    }
    return rr.load_model(random_model(sizes), tokenizer=gpt2_tokenizer(), device="cpu")


def episodes(folder: Path) -> None:
    model = probing_model()
    recall = synthetic_recall(model, examples(None), "att_h", folder)
    whole = 4 * len(recall) * model.n_layers * model.n_heads * model.d_model
    print(f"att_h of all {len(recall)} examples would take {whole / 1e6:.0f} MB")
    rr.few_shot(recall, probe="ridge", controls=False, episodes=1)
    start = settled()
    for count in sized((20, 400), (1, 2)):
        above = (settled() - start) / 1e6
        _, peak, _ = peak_growth(
            functools.partial(rr.score_relations, recall, n_way=5, probe="ridge", episodes=count)
        )
        print(f"{count} episodes with HeadScores: {above + peak:.0f} MB")


def rows(folder: Path) -> None:
    model, frame = random_gpt2(2, 64), examples(None).to_frame().sample(frac=1, random_state=0)
    rr.few_shot(
        rr.extract(model, "sample", features=ALL_FACTORS, cache=False),
        probe="ridge",
        controls=False,
        episodes=1,
    )
    start = settled()

    def work(path: Path) -> rr.FewShot:
        recall = rr.extract(
            model, rr.load_examples(path, skip_bad_rows=True), features=ALL_FACTORS, cache=False
        )
        return rr.few_shot(recall, probe="ridge", controls=False, episodes=sized(100, 1))

    for count in sized((1000, 10_000), (200,)):
        frame.head(count).to_csv(path := folder / f"{count}.csv")
        above = (settled() - start) / 1e6
        seconds, peak, _ = peak_growth(functools.partial(work, path))
        print(f"Read, extract and probe {count} rows (2-layer model): {seconds:.1f} s, {above + peak:.0f} MB")


def calls(folder: Path) -> None:
    model, every = random_gpt2(2, 64), sized(200, 1)
    recall = rr.extract(model, "sample", features=ALL_FACTORS, cache=False)
    probe, start = rr.fit_probe(recall, probe="ridge"), settled()
    for number in range(1, 3 * every + 1):
        example = recall.examples[number % 200]
        probe.explain(example)
        rr.trace(
            model, f"{example.subject} is", subject=example.subject, occurrence=1, samples=2, cache=False
        )
        if number % every == 0:
            print(f"After {number} explanations and traces: {(resident() - start) / 1e6:.0f} MB")


def llama_8b(folder: Path) -> None:
    hf = llama_of_one_block(sized(LLAMA_8B, TINY_LLAMA), torch.bfloat16)
    model = rr.load_model(hf, tokenizer=make_tokenizer(), device="cpu", compute_dtype="float32")
    recall, start, count = synthetic_recall(model, examples(20), "mlp_h", folder), settled(), sized(20, 2)
    for feature in ("att_h", "mlp_h"):
        above = (settled() - start) / 1e6
        seconds, peak, _ = peak_growth(
            functools.partial(
                rr.few_shot, recall, feature=feature, probe="adam", controls=False, episodes=count
            )
        )
        work = f"{count} 5-way 5-shot {feature} episodes at LLaMA-3.1-8B's sizes"
        print(f"{work}: {seconds / count:.2g} s each, {above + peak:.0f} MB", flush=True)


def linear_map(folder: Path) -> None:
    sizes = sized(LLAMA_8B | {"num_hidden_layers": 2, "vocab_size": 1500}, TINY_LLAMA)
    model, budget = rr.load_model(random_model(sizes), tokenizer=make_tokenizer(), device="cpu"), 2e8
    facts = [rr.Fact("Oslo", "Norway", "in"), rr.Fact("Lima", "Peru", "in")]
    seconds, peak, _ = peak_growth(
        lambda: rr.fit_lre(model, facts, layer=0, template="[X] is", memory_budget=budget)
    )
    work = f"A linear map of width {model.d_model}, through blocks 1 to {model.n_layers - 1}"
    print(f"{work}: {seconds:.0f} s, {peak:.0f} MB with a {budget / 1e6:.0f} MB budget")


def deep_trace(folder: Path) -> None:
    model, budget = random_gpt2(sized(48, 2), 128), 5e7
    trace = functools.partial(
        rr.trace, model, subject="Oslo", subject_only=True, noise_std=0.1, bos=False, cache=False
    )
    trace("Oslo is", samples=1)
    seconds, peak, _ = peak_growth(
        lambda: trace("Oslo" + " is" * 118, kind="mlp", samples=4, memory_budget=budget)
    )
    work = f"120-token trace, random {model.n_layers}-layer GPT-2 of width 128"
    print(f"{work}: {seconds:.0f} s, {peak:.0f} MB of a {budget / 1e6:.0f} MB budget")


CASES = {case.__name__: case for case in (episodes, rows, calls, llama_8b, linear_map, deep_trace)}
for name in list(CASES) if TINY else sys.argv[1:]:
    with tempfile.TemporaryDirectory() as scratch:
        CASES[name](Path(scratch))
if len(sys.argv) == 1:
    for name in CASES:
        subprocess.run([sys.executable, __file__, name], check=True)
