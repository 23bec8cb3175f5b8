"""What the benchmarks run on. With `--tiny`, small random models stand in, to show that the scripts work."""

import functools
import sys
from typing import Any

from random_models import TINY_GPT2, TINY_LLAMA, make_tokenizer, random_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import relrecall as rr

TINY = "--tiny" in sys.argv
SMOL, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"
THRESHOLD = 0.001 if TINY else 0.1
MANY_WAY = 8 if TINY else 16


def sized(full: Any, tiny: Any) -> Any:
    return tiny if TINY else full


def probing_model(**options: Any) -> rr.Model:
    if TINY:
        return rr.load_model(random_model(TINY_LLAMA), tokenizer=make_tokenizer(), device="cpu", **options)
    return rr.load_model(SMOL, device="cpu", **options)


@functools.cache
def bare_gpt2() -> Any:
    return (
        (random_model(TINY_GPT2) if TINY else AutoModelForCausalLM.from_pretrained(GPT2))
        .eval()
        .requires_grad_(False)
    )


def gpt2_tokenizer() -> Any:
    return make_tokenizer() if TINY else AutoTokenizer.from_pretrained(GPT2)


def tracing_model(**options: Any) -> rr.Model:
    return rr.load_model(bare_gpt2(), tokenizer=gpt2_tokenizer(), device="cpu", **options)


def examples(per_relation: int | None, order: Any = "both") -> rr.Examples:
    if TINY:
        return rr.load_examples("sample", per_relation=per_relation)
    return rr.load_examples("fewrel", order=order, per_relation=per_relation)


def study_facts() -> rr.Facts:
    return rr.load_facts(sized("pararel", "sample"), per_relation=sized(4, 1))
