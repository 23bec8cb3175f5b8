"""What float32 arithmetic on bfloat16 weights costs, and which gate decisions bfloat16's own arithmetic changes."""

import copy
import functools
import sys
import warnings

import numpy as np
import torch
from measuring import timed
from workloads import THRESHOLD, TINY, bare_gpt2, examples, probing_model, sized, tracing_model

import relrecall as rr
from relrecall.models.model import runner_of
from relrecall.tracing.gate import is_uncertain

ARITHMETIC = {
    "float32": {},
    "bfloat16 weights, float32 arithmetic": {"dtype": "bfloat16"},
    "bfloat16": {"compute_dtype": "bfloat16"},
}
warnings.filterwarnings("ignore", ".*rounding can decide")

for title, options in ARITHMETIC.items():
    if title == "bfloat16" and torch.backends.cpu.get_cpu_capability() == "AVX2" and not TINY:
        print("Skipped bfloat16 arithmetic and the gates: with AVX2 alone, they would take hours.")
        sys.exit()
    extract = functools.partial(
        rr.extract,
        probing_model(**options),
        examples(sized(3, 1)),
        features=["att_e1_h", "mlp_e1_h", "mlp_h"],
        cache=False,
    )
    trace = functools.partial(
        rr.trace,
        tracing_model(**options),
        "The Space Needle is in the city of",
        subject="The Space Needle",
        cache=False,
        bos=False,
    )
    print(
        f"{title}: extraction {timed(extract, 3)[0]:.3g} s, resid trace {timed(trace, 3)[0]:.3g} s",
        flush=True,
    )

models = {title: tracing_model(**options) for title, options in ARITHMETIC.items()}
rounded_weights = copy.deepcopy(bare_gpt2()).to(torch.bfloat16).float()
models["the bfloat16 weights in float32"] = rr.load_model(
    rounded_weights, tokenizer=models["float32"].tokenizer.source
)
facts = rr.load_facts(sized("pararel", "sample"), per_relation=sized(40, 2))
tables = {
    title: rr.trace_facts(
        model, facts, kinds=[], noise_std=0.4, threshold=THRESHOLD, cache=False, bos=False, shared_noise=True
    ).facts
    for title, model in models.items()
}
passes = {title: np.array(table["total_effect"] >= THRESHOLD) for title, table in tables.items()}
differing = passes["bfloat16 weights, float32 arithmetic"] != passes["the bfloat16 weights in float32"]
if differing.any():
    raise SystemExit(f"Float32 arithmetic changed {differing.sum()} gate decisions.")
half, flipped = tables["bfloat16"], passes["bfloat16"] != passes["float32"]
flagged = is_uncertain(
    runner_of(models["bfloat16"]), half["p_clean"], half["p_clean"] - half["total_effect"], THRESHOLD
)
print(
    f"Of {len(facts)} gates, {passes['float32'].sum()} pass in float32. bfloat16 changes {flipped.sum()}, "
    f"and its warning counts {flagged.sum()}, which include {(flagged & flipped).sum()} of those. "
    "With float32 arithmetic, all equal those of the same weights in float32."
)
