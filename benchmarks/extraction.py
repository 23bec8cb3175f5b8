"""Extraction against one whole prompt at a time, with per-head outputs at every position."""

import torch
from einops import einsum
from measuring import SMOL, agree, compare, products, timed

import relrecall as rr
from relrecall.probing.activations.prompts import Prompter

model, examples = rr.load_model(SMOL, device="cpu"), rr.load_examples("fewrel", per_relation=6)
prompter = Prompter(model.tokenizer)


@torch.no_grad()
def plain(example: rr.Example) -> torch.Tensor:
    whole, _ = prompter._encode(example)
    _, cache = model.lens.run_with_cache(torch.tensor([whole.ids]))
    position, formula = len(prompter.prompt(example).token_ids) - 1, "b t h d, h d m -> b t h m"
    heads = [
        einsum(cache[f"blocks.{n}.attn.hook_z"], block.attn.W_O, formula)
        for n, block in enumerate(model.lens.blocks)
    ]
    return torch.stack([each[0, position] for each in heads])


def fast() -> torch.Tensor:
    return rr.extract(model, examples, cache=False).features("att_h")


plain(examples[0])
rr.extract(model, examples[:16], cache=False)
slow, expected = timed(lambda: torch.stack([plain(example) for example in examples]))
with products() as totals:
    quick, found = timed(fast)
compare(
    f"Extraction, {len(examples)} examples",
    slow,
    quick,
    totals,
    agree(found / expected.abs().max(), expected / expected.abs().max(), 1e-5),
)
torch.backends.mkldnn.enabled = False
print(f"Extraction on torch's default product: {slow / timed(fast)[0]:.1f}x")
