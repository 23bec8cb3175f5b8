"""A GPT-2 trace against a ROME-style loop, a run_with_hooks loop and nnsight."""

import functools
import json
import subprocess
import sys
from pathlib import Path

import loops
import torch
from measuring import agree, compare, products, timed
from workloads import TINY, tracing_model

import relrecall as rr

PROMPT, SUBJECT = "The Space Needle is in the city of", "The Space Needle"
HERE = Path(__file__).parent
model = tracing_model()
ids = list(model.tokenizer.encode(PROMPT, bos=False).ids)
fast = functools.partial(
    rr.trace, model, PROMPT, subject=SUBJECT, noise_std=loops.NOISE_STD, bos=False, cache=False
)
first = fast()
(target,), n_subject = first.target_ids, first.subject_range[1]
loops.run(ids, n_subject)


@torch.no_grad()
def with_hooks() -> torch.Tensor:
    _, clean = model.lens.run_with_cache(torch.tensor([ids]))
    noise = torch.nn.functional.pad(loops.noise(n_subject), (0, 0, 0, len(ids) - n_subject))

    def cell(token: int, name: str) -> float:
        def restore(state: torch.Tensor, hook: object) -> torch.Tensor:
            state[:, token] = clean[name][0, token]
            return state

        hooks = [("hook_embed", lambda embeddings, hook: embeddings + noise), (name, restore)]
        logits = model.lens.run_with_hooks(torch.tensor([ids] * loops.SAMPLES), fwd_hooks=hooks)
        return float(logits[:, -1].softmax(-1)[:, target].mean())

    return torch.tensor(
        [
            [cell(token, f"blocks.{n}.hook_resid_post") for n in range(model.n_layers)]
            for token in range(len(ids))
        ]
    )


def in_nnsight() -> tuple[float, torch.Tensor]:
    python = HERE.parent / ".venv-nnsight/bin/python"
    if not python.exists():
        subprocess.run([sys.executable, "-m", "venv", python.parent.parent], check=True)
    subprocess.run([python, "-m", "pip", "install", "--quiet", "torch==2.13.0", "nnsight==0.8.1"], check=True)
    case = json.dumps([PROMPT, n_subject, len(ids), target])
    seconds, cells = json.loads(
        subprocess.check_output([python, HERE / "nnsight_trace.py", case]).splitlines()[-1]
    )
    return seconds, torch.tensor(cells)


for kind in ("resid", "mlp"):
    run = functools.partial(fast, kind=kind, window=loops.WINDOW if kind == "mlp" else None)
    with products(repeats=3) as totals:
        quick, found = timed(run, repeats=3)
    baselines = {
        "ROME-style loop": timed(
            lambda kind=kind: loops.trace(ids, n_subject, kind, len(ids), [target])[..., 0]
        )
    }
    if kind == "resid":
        baselines["run_with_hooks loop"] = timed(with_hooks)
    if kind == "resid" and not TINY:  # it installs an environment of its own
        baselines["nnsight"] = in_nnsight()
    for name, (slow, expected) in baselines.items():
        compare(f"{kind} trace, {name}", slow, quick, totals, agree(found.p_restored, expected, 1e-5))
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        quick, _ = timed(run)
    print(f"{kind} trace on torch's default product: {baselines['ROME-style loop'][0] / quick:.1f}x")
