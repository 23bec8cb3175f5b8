"""Compare every kind of result on a GPU with the CPU's, and time it beside batched loops. Nothing is downloaded."""

import argparse
import functools
import gc
import math
import os
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import random_models
import torch
from gpu_agreement import compare_trials_with_cpu, compare_with_cpu, load, relative_difference, report
from gpu_workloads import WORKLOADS, made_up_facts
from measuring import timed
from synthetic import synthetic_recall

import relrecall as rr
from relrecall.runs.resources import available_memory, readable_size

# By type, the share of each workload that is run. A GPU's float32 products are about ten times slower.
SHARES = {torch.bfloat16: 1, torch.float32: 1 / 16}
FEWEST_FACTS = 2


def check_loops(hf: Any, device: str) -> bool:
    """Whether the loops give our numbers. It takes float32, as half precision's rounding would hide a mistake."""
    print("The batched loops, against the analyses:")
    model, agreements = load(hf, device), []
    for make in WORKLOADS:
        analysis, numbers, loop = make(model, hf, made_up_facts(FEWEST_FACTS))
        if numbers and loop:
            result = analysis()
            agreements.append(report(make.__name__, loop(result), numbers(result)))
    return all(agreements)


def measured(work: Callable[[], Any], device: str) -> tuple[float, str, Any]:
    """The seconds, the peak memory and the result. That must be on the host, so the clock needs no synchronising."""
    backend = torch.get_device_module(device)
    if not hasattr(backend, "max_memory_allocated"):
        seconds, result = timed(work)
        return seconds, "not measured", result
    backend.reset_peak_memory_stats(device)
    before = backend.memory_allocated(device)
    seconds, result = timed(work)
    return seconds, readable_size(backend.max_memory_allocated(device) - before), result


def time_facts(model: rr.Model, hf: Any, device: str, share: float) -> None:
    print("| Analysis | Facts | Time | Peak memory | Batched loop | Speed-up | Relative difference |")
    print("|---|---|---|---|---|---|---|")
    rr.check(model)  # measures the invariants, which happens once for a model
    for make, most in WORKLOADS.items():
        facts = made_up_facts(max(FEWEST_FACTS, math.ceil(most * share)))
        analysis, numbers, loop = make(model, hf, facts)
        seconds, peak, result = measured(analysis, device)
        beside = "none | |"
        if numbers and loop:
            slow, _, expected = measured(lambda loop=loop, result=result: loop(result).cpu(), device)
            difference = relative_difference(numbers(result), expected)
            beside = f"{slow:.3g} s | {slow / seconds:.1f}x | {difference:.0e}"
        print(f"| {make.__name__} | {len(facts)} | {seconds:.3g} s | {peak} | {beside} |", flush=True)


def time_probing(model: rr.Model, device: str, episodes: int) -> None:
    def row(work: str, run: Callable[[], Any], count: int = 1) -> None:
        seconds, peak, _ = measured(run, device)
        print(f"| {work} | {seconds / count:.3g} s | {peak} |", flush=True)

    print("\n| Probing | Time | Peak memory |\n|---|---|---|")
    sample = rr.load_examples("sample")
    row(
        f"extraction, {len(sample)} examples",
        lambda: rr.extract(model, sample, features=["att_e1_h", "mlp_e1_h", "mlp_h"], cache=False),
    )
    with tempfile.TemporaryDirectory() as scratch:
        recall = synthetic_recall(model, sample, "mlp_h", Path(scratch))
        for feature, n_way in (("att_h", 5), ("att_h", 8), ("mlp_h", 5)):
            run = functools.partial(
                rr.few_shot,
                recall,
                feature=feature,
                n_way=n_way,
                episodes=episodes,
                probe="adam",
                controls=False,
            )
            row(f"{feature} episode, {n_way}-way", run, episodes)


def built_on(device: str, sizes: dict[str, Any], dtype: torch.dtype = torch.float32) -> Any:
    with torch.device(device):
        return random_models.random_model(sizes, dtype).requires_grad_(False)


def time_model(title: str, sizes: dict[str, Any], dtype: torch.dtype, device: str, *, is_tiny: bool) -> None:
    print(f"\n{title} in {str(dtype).removeprefix('torch.')}. Peak memory is beyond the weights.")
    needed = 1.5 * built_on("meta", sizes, dtype).get_memory_footprint()
    if needed > available_memory(torch.device(device)):
        print(f"It is left out, as it needs {readable_size(needed)} of free memory.")
        return
    hf = built_on(device, sizes, dtype)
    model = load(hf, device)
    time_facts(model, hf, device, 0 if is_tiny else SHARES[dtype])
    if dtype == torch.bfloat16:
        time_probing(model, device, episodes=1 if is_tiny else 40)


def run(device: str, *, is_tiny: bool) -> bool:
    compared = {"GPT-2": random_models.GPT2_SMALL, "Small LLaMA": random_models.SMALL_LLAMA}
    small, large, title = random_models.SMALL_LLAMA, random_models.LLAMA_8B, "LLaMA-3.1-8B"
    if is_tiny:
        small, large, title = random_models.TINY_LLAMA, random_models.TINY_LLAMA, "Tiny LLaMA"
        compared = {title: small}
    agreements = [
        *(
            compare_with_cpu(name, random_models.random_model(sizes), device)
            for name, sizes in compared.items()
        ),
        compare_trials_with_cpu(device),
        check_loops(built_on(device, small), device),
    ]
    for dtype in SHARES:
        time_model(title, large, dtype, device, is_tiny=is_tiny)
        gc.collect()  # a model holds cycles, and the next needs its memory
    return all(agreements)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="mps" if torch.mps.is_available() else "cuda")
    parser.add_argument("--tiny", action="store_true", help="small models, to show that this script works")
    flags = parser.parse_args()
    backend = torch.get_device_module(flags.device)
    if not backend.is_available():
        raise SystemExit(f"There is no {flags.device} device here. Run this on a machine with a GPU.")
    name = backend.get_device_name(flags.device) if hasattr(backend, "get_device_name") else flags.device
    print(f"{name}, torch {torch.__version__}")
    with (
        tempfile.TemporaryDirectory() as cache,
        mock.patch.dict(os.environ, RELRECALL_CACHE_DIR=cache),
        warnings.catch_warnings(action="ignore", category=UserWarning),  # of rounding, and of so few facts
    ):
        if not run(flags.device, is_tiny=flags.tiny):
            raise SystemExit("Some results differ: see FAIL above.")


if __name__ == "__main__":
    main()
