"""Calls that this checkout and the release both have. Each line of input names one, and is answered as JSON."""

import inspect
import json
import sys
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from workloads import MANY_WAY, THRESHOLD, examples, probing_model, sized, study_facts, tracing_model

import relrecall as rr

warnings.simplefilter("ignore")
smol, gpt2 = probing_model(bos=None), tracing_model()
recall = rr.extract(smol, examples(sized(12, None), "subject-first"), features=["att_h"])
probe = rr.fit_probe(recall[::2], probe="ridge")
facts = rr.load_facts(sized("pararel", "sample"), per_relation=sized(10, 1))
ALL_FACTORS = ["att_e1_h", "mlp_e1_h", "mlp_h"]
PROMPT: dict[str, Any] = {"prompt": "The Space Needle is in the city of", "subject": "The Space Needle"}


def episodes(count: int, **options: Any) -> Any:
    options = {"probe": "adam", "controls": False} | options
    return rr.few_shot(recall, episodes=sized(count, 2), n_query=5, **options).episodes["accuracy"]


def as_released(tracing: Callable[..., Any], *asked: Any, **options: Any) -> Any:
    """A tracing analysis of GPT-2, under the release's defaults and with nothing cached."""
    stated = {"bos": False, "shared_noise": True, "cache": False}
    taken = inspect.signature(tracing).parameters
    return tracing(gpt2, *asked, **options, **{name: stated[name] for name in stated if name in taken})


CASES: dict[str, Callable[[], Any]] = {
    "Extraction": lambda: (
        rr.extract(smol, examples(sized(3, 1)), features=ALL_FACTORS, cache=False)
        .features("attention")
        .norm(dim=-1)
    ),
    "adam episodes, 5-way": lambda: episodes(30),
    f"adam episodes, {MANY_WAY}-way": lambda: episodes(4, n_way=MANY_WAY),
    "ridge episodes, 5-way": lambda: episodes(30, probe="ridge"),
    "An explanation": lambda: probe.explain(recall.examples[1]).token_scores,
    "Head ablation": lambda: rr.ablate_heads(None, recall[:4], heads=[(1, 0), (2, 1)]).examples["drop"],
    "resid trace": lambda: as_released(rr.trace, **PROMPT).p_restored,
    "mlp trace": lambda: as_released(rr.trace, **PROMPT, kind="mlp").p_restored,
    "Head trace": lambda: as_released(rr.trace, **PROMPT, kind="head").p_restored,
    "Consistency study": lambda: as_released(rr.consistency, study_facts()[::2], threshold=THRESHOLD).pairs[
        "total_effect"
    ],
    "Total effects": lambda: as_released(rr.trace_facts, facts[::2], kinds=[]).facts["total_effect"],
    "Knowledge": lambda: rr.knowledge(gpt2, facts, cache=False).prompts["log_probability"],
    "Knockout": lambda: rr.knockout(gpt2, facts[::2], cache=False).changes["subject"],
    "Logit lens": lambda: rr.logit_lens(gpt2, facts, cache=False).cells["probability"],
    "Direct effects": lambda: rr.direct_effects(gpt2, facts, cache=False).head_effects,
    "dissect": lambda: rr.dissect(gpt2, **PROMPT, cache=False).traces["mlp severed"].p_restored,
    "A linear map": lambda: rr.fit_lre(gpt2, rr.load_facts("sample")[:2], layer=sized(7, 0)).weight[0],
}

print(json.dumps(list(CASES)), flush=True)
for line in sys.stdin:
    print(json.dumps(np.nan_to_num(np.asarray(CASES[line.strip()]())).ravel().tolist()), flush=True)
