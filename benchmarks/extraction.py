"""Extraction against one whole prompt at a time, with per-head outputs at every position."""

from typing import Any

import torch
from einops import einsum
from measuring import agree, compare, products, timed
from workloads import examples, probing_model, sized

import relrecall as rr
from relrecall.probing.activations.features import FEATURES

model, sentences = probing_model(), examples(sized(6, 1))


@torch.no_grad()
def plain(example: rr.Example, token_ids: tuple[int, ...]) -> torch.Tensor:
    rest_of_sentence = model.tokenizer.encode(" " + example.text[example.object_spans[0][0] :]).ids
    _, cache = model.lens.run_with_cache(torch.tensor([token_ids + rest_of_sentence]))
    formula = "batch token head d_head, head d_head d_model -> batch token head d_model"
    heads = [
        einsum(cache[f"blocks.{n}.attn.hook_z"], block.attn.W_O, formula)
        for n, block in enumerate(model.lens.blocks)
    ]
    return torch.stack([of_layer[0, len(token_ids) - 1] for of_layer in heads])


def fast(features: Any = tuple(FEATURES)) -> torch.Tensor:
    return rr.extract(model, sentences, features=features, cache=False).features("att_h")


prompts = [prompt.token_ids for prompt in rr.extract(model, sentences, cache=False).prompts]  # and warms up
plain(sentences[0], prompts[0])
slow, expected = timed(lambda: torch.stack(list(map(plain, sentences, prompts))))
for title, features in (("all features", list(FEATURES)), ("att_h alone", ["att_h"])):
    with products(repeats=3) as totals:
        quick, found = timed(lambda features=features: fast(features), repeats=3)
    agreement = agree(found / expected.abs().max(), expected / expected.abs().max(), 1e-5)
    compare(f"Extraction, {len(sentences)} examples, {title}", slow, quick, totals, agreement)
with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
    print(f"Extraction on torch's default product: {slow / timed(fast)[0]:.1f}x")
