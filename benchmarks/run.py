"""Run every benchmark, or the named ones, each in a fresh process. Keep the machine otherwise idle."""

import os
import subprocess
import sys
from pathlib import Path

import torch
from measuring import matmul_throughput

BENCHMARKS = (
    "extraction",
    "episodes",
    "tracing",
    "trace_options",
    "study",
    "questions",
    "circuits",
    "interchange",
    "long_prompts",
    "rewriting",
    "linear_maps",
    "release",
    "precision",
    "memory",
)

names = [argument for argument in sys.argv[1:] if argument != "--tiny"]
flags = ["--tiny"] if "--tiny" in sys.argv else []
default, best = (rate / 1e9 for rate in matmul_throughput())
print(
    f"{torch.get_num_threads()} threads; matmul at {default:.0f} GFLOP/s by default, {best:.0f} at best",
    flush=True,
)
for name in names or BENCHMARKS:
    script = Path(__file__).with_name(f"{name}.py")
    subprocess.run([sys.executable, script, *flags], check=True, env=os.environ | {"TQDM_DISABLE": "1"})
