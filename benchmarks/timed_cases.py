"""The same calls under this checkout or, with `--release FOLDER`, under the release. Prints JSON for `release.py`."""

import json
import sys
from pathlib import Path
from typing import Any

import torch
from measuring import timed
from workloads import (
    MANY_WAY,
    SMOL_LARGE,
    THRESHOLD,
    examples,
    probing_model,
    sized,
    study_facts,
    tracing_model,
)

import relrecall as rr

IS_RELEASE = "--release" in sys.argv
cases: dict[str, tuple[float, list[float]]] = {}


def time_episodes(work: str, recall: rr.Recall, count: int, **options: Any) -> None:
    seconds, result = timed(lambda: rr.few_shot(recall, episodes=sized(count, 2), **options))
    cases[work] = seconds / len(result.episodes), result.episodes["accuracy"].tolist()


def large_recall() -> rr.Recall:
    model, sentences = probing_model(SMOL_LARGE), examples(20)
    if not IS_RELEASE:
        return rr.extract(model, sentences, features=["mlp_h"])
    from relrecall.probing.prompts import Prompter
    from relrecall.probing.store import Store, shard_path

    from relrecall.runs.shards import write_shard

    folder = Path(sys.argv[-1])
    factors, stem = torch.load(folder / "factors.pt"), str(folder / "shard")
    for name, values in factors.items():
        write_shard(Path(shard_path(stem, name)), values)
    shapes = {name: tuple(values.shape[1:]) for name, values in factors.items()}
    store = Store(tuple((stem, row) for row in range(len(sentences))), shapes)
    prompts = tuple(map(Prompter(model.tokenizer).prompt, sentences))
    return rr.Recall(model, sentences, prompts, store, model._fingerprint())  # noqa: SLF001


model = probing_model()
seconds, recall = timed(lambda: rr.extract(model, examples(sized(6, 1)), cache=False), repeats=3)
cases["Extraction"] = seconds, recall.features("attention").norm(dim=-1).flatten().tolist()
recall = rr.extract(model, examples(40, "subject-first"), features=["att_h"])
rr.few_shot(recall, episodes=1)  # compiles on first use
for probe in ("adam", "ridge"):
    time_episodes(f"{probe} episode, 5-way", recall, 60, probe=probe)
time_episodes("adam episode, 5-way 1-shot", recall, 60, k_shot=1)

model = tracing_model()
for kind in ("resid", "mlp"):
    prompt = {"prompt": "The Space Needle is in the city of", "subject": "The Space Needle"}
    seconds, trace = timed(lambda kind=kind, prompt=prompt: rr.trace(model, **prompt, kind=kind), repeats=3)
    cases[f"{kind} trace"] = seconds, trace.p_restored.flatten().tolist()
seconds, study = timed(lambda: rr.consistency(model, study_facts(), threshold=THRESHOLD, cache=False))
cases["Consistency study"] = seconds, study.pairs["total_effect"].tolist()

# The release's episodes share nothing, so a few give its time for any number.
recall = large_recall()
time_episodes(f"att_h episode, {MANY_WAY}-way, large model", recall, 6 if IS_RELEASE else 40, n_way=MANY_WAY)
time_episodes("mlp_h episode, 5-way, large model", recall, 3 if IS_RELEASE else 40, feature="mlp_h")
print(json.dumps(cases))
