"""Every analysis of a fact after a long passage, on a small random model: tokens run, CPU time and peak memory.

python benchmarks/long_prompts.py [--lengths 300 3000] [--longest 16000] [--only knockout trace]
"""

import argparse
import dataclasses
import functools
import os
import threading
import time
import warnings
from collections.abc import Callable
from typing import Any

import psutil
import torch
from random_models import TINY_LLAMA, make_tokenizer, random_model

import relrecall as rr
from relrecall.network.runner import Runner
from relrecall.network.running.passes import Output, Pass

SIZES = TINY_LLAMA | {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 4}
CAPITALS = {"France": "Paris", "Italy": "Rome", "Spain": "Madrid", "Japan": "Tokyo"}
CAPITALS |= {"Egypt": "Cairo", "Peru": "Lima", "Norway": "Oslo", "Kenya": "Nairobi"}
ANALYSES: dict[str, Callable[[Any, Any], Any]] = {
    "knowledge": lambda model, facts: rr.knowledge(model, facts, cache=False),
    "logit_lens": lambda model, facts: rr.logit_lens(model, facts, cache=False),
    "knockout": lambda model, facts: rr.knockout(model, facts, cache=False),
    "direct_effects": lambda model, facts: rr.direct_effects(model, facts, cache=False),
    "head": lambda model, facts: rr.head(model, facts, head=(2, 1), cache=False),
    "circuit": lambda model, facts: rr.circuit(model, facts, only_known=False, cache=False),
    "trace_facts": lambda model, facts: rr.trace_facts(model, facts[:2], threshold=-1, cache=False),
    "conflict": lambda model, facts: rr.conflict(
        model, without_context(facts), passage=f"{facts[0].context} {{prompt}} {{answer}}.", cache=False
    ),
    "diagnose": lambda model, facts: rr.diagnose(model, facts, cache=False),
    "dissect": lambda model, facts: rr.dissect(model, facts[:2], threshold=-1, cache=False),
    "consistency": lambda model, facts: rr.consistency(model, facts[:2], threshold=-1, cache=False),
    "lens_map": lambda model, facts: rr.lens_map(model, facts[:1], cache=False),
    "fit_lre": lambda model, facts: rr.fit_lre(model, facts[:2], layer=1),
    "score": lambda model, facts: rr.ask(model, facts, cache=False).score(
        {layer: rr.Ablate(mlps=[layer], token=rr.Span("subject")) for layer in range(model.n_layers)}
    ),
    "read": lambda model, facts: rr.ask(model, facts, cache=False).read("resid", token=rr.Span("subject")),
    "gradient": lambda model, facts: rr.ask(model, facts, cache=False).gradient("mlp", token=rr.Span("last")),
    "generate": lambda model, facts: rr.ask(model, facts, cache=False).generate(4),
}


def facts_after(n_tokens: int) -> Any:
    """Eight facts, which follow one passage of about this length."""
    tokenizer, texts = make_tokenizer(), [example.text for example in rr.load_examples("sample")]
    ids = tokenizer(" ".join(texts)).input_ids
    ids *= 2 + n_tokens // len(ids)
    rows = [
        {
            "subject": subject,
            "object": capital,
            "relation": "capital",
            "templates": ["The capital of {} is", "{} has its capital in"],
            "context": tokenizer.decode(ids[:n_tokens]).strip(),
        }
        for subject, capital in CAPITALS.items()
    ]
    return rr.load_facts(rows)


def without_context(facts: Any) -> Any:
    return rr.load_facts([dataclasses.replace(fact, context=None) for fact in facts])


def measured(work: Callable[[], Any]) -> str:
    """The tokens that `work` runs, its CPU time, and how far the process's memory rises."""
    tokens, run, process, done = 0, Runner.run, psutil.Process(), threading.Event()
    before = peak = process.memory_info().rss

    def counted(runner: Runner, step: Pass) -> Output:
        nonlocal tokens
        tokens += torch.as_tensor(step.tokens).numel()
        return run(runner, step)

    def watch() -> None:
        nonlocal peak
        while not done.wait(0.002):
            peak = max(peak, process.memory_info().rss)

    watcher = threading.Thread(target=watch)
    Runner.run = counted  # type: ignore[method-assign]
    watcher.start()
    start = time.thread_time()
    try:
        work()
    finally:
        seconds = time.thread_time() - start
        done.set()
        watcher.join()
        Runner.run = run  # type: ignore[method-assign]
    return f"{tokens:,} | {seconds:.2f} | {(peak - before) / 1e6:.0f}"


def in_own_process(work: Callable[[], Any]) -> str:
    """So that no analysis finds memory that an earlier one has freed."""
    reading, writing = os.pipe()
    if not (child := os.fork()):
        try:
            os.write(writing, measured(work).encode())
        except BaseException as error:
            os.write(writing, f"failed: {error!r}".encode())
        os._exit(0)
    os.close(writing)
    with os.fdopen(reading) as pipe:
        found = pipe.read()
    os.waitpid(child, 0)
    if not found or found.startswith("failed"):
        raise SystemExit(found or "killed")
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lengths", type=int, nargs="+", default=[300, 3000])
    parser.add_argument("--longest", type=int, default=16000, help="for one knockout; 0 leaves it out")
    parser.add_argument("--only", nargs="+", choices=ANALYSES, default=list(ANALYSES))
    parser.add_argument("--tiny", action="store_true", help="only check that it runs")
    arguments = parser.parse_args()
    if arguments.tiny:
        arguments.lengths, arguments.longest, arguments.only = [20], 600, ["knockout", "trace_facts"]
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    hf = random_model(SIZES | {"max_position_embeddings": 32768})
    model = rr.load_model(hf, tokenizer=make_tokenizer(SIZES["vocab_size"]), device="cpu")
    by_length = {length: facts_after(length) for length in arguments.lengths}
    print("| Analysis |", *(f"{length:,}: tokens | s | MB |" for length in by_length))
    print("|---|" + "---|" * 3 * len(by_length))
    for name in arguments.only:
        analysis = functools.partial(ANALYSES[name], model)
        analysis(facts_after(10))  # the invariants and imports that it needs
        cells = [in_own_process(functools.partial(analysis, facts)) for facts in by_length.values()]
        print(f"| `{name}` |", *(f"{cell} |" for cell in cells), flush=True)
    if arguments.longest:
        knockout = functools.partial(ANALYSES["knockout"], model, facts_after(arguments.longest)[:1])
        print(f"One knockout after {arguments.longest:,} tokens (tokens | s | MB):", in_own_process(knockout))


if __name__ == "__main__":
    main()
