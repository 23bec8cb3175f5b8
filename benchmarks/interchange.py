"""Giving 40 facts another subject's state, in each layer: `ask` against a batched loop on the bare GPT-2, and nnsight.

Every side reads the donors' states too, and unembeds only what it scores.
"""

import functools

import torch
from loops import hf
from measuring import agree, compare, in_nnsight, peak_growth, timed
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from workloads import TINY, gpt2_tokenizer, sized, tracing_model

import relrecall as rr

SUBJECT = rr.Span("subject")
model, tokenizer = tracing_model(), gpt2_tokenizer()
facts = rr.load_facts(
    sized("pararel", "sample"),
    relations=[sized("P36", "capital of")],
    templates="The capital of [X] is the city of",
    per_relation=sized(40, 4),
)


def ids_of(text: str) -> list[int]:
    return [tokenizer.bos_token_id, *tokenizer.encode(text, add_special_tokens=False)]


sentences = [ids_of(f"{prompt} {fact.object}") for prompt, fact in zip(facts.prompts(), facts, strict=True)]
ids = pad_sequence([torch.tensor(sentence[:-1]) for sentence in sentences], batch_first=True)
ends = [len(ids_of(f"The capital of {fact.subject}")) - 1 for fact in facts]
# Each token of each object: its row, the position that predicts it, and its id.
rows, predictors, answers = zip(
    *(
        (row, position - 1, sentence[position])
        for row, (prompt, sentence) in enumerate(zip(facts.prompts(), sentences, strict=True))
        for position in range(len(ids_of(prompt)), len(sentence))
    ),
    strict=True,
)


def loop() -> Tensor:
    """[fact, layer]: the change in the object's log-probability."""
    blocks, every, states = list(hf.transformer.h), range(len(ids)), {}

    def scores(hook: object, hooked: list[torch.nn.Module]) -> Tensor:
        handles = [block.register_forward_hook(hook) for block in hooked]
        final = hf.transformer(ids, use_cache=False).last_hidden_state[rows, predictors]
        for handle in handles:
            handle.remove()
        by_token = hf.lm_head(final).log_softmax(-1)[range(len(rows)), answers]
        return torch.zeros(len(ids)).index_add_(0, torch.tensor(rows), by_token)

    def keep(block: torch.nn.Module, args: tuple, state: Tensor) -> None:
        states[block] = state[every, ends]

    def replace(block: torch.nn.Module, args: tuple, state: Tensor) -> None:
        state[every, ends] = states[block].roll(1, 0)

    clean = scores(keep, blocks)
    return torch.stack([scores(replace, [block]) - clean for block in blocks], dim=1)


def interchange(n_donors: int = 1) -> Tensor:
    questions = rr.ask(model, facts, cache=False)
    states = questions.read("resid", token=SUBJECT)
    donors = [states.roll(shift + 1, 0) for shift in range(n_donors)]
    variants = {
        (shift, layer): rr.Replace("resid", layer, own[:, layer], token=SUBJECT)
        for shift, own in enumerate(donors)
        for layer in range(model.n_layers)
    }
    return questions.score(variants).changes["target"]


interchange()  # the model's invariants are measured once
quick, found = timed(interchange, sized(3, 1))
baselines = {"batched loop": timed(loop, sized(3, 1))}
if not TINY:
    baselines["nnsight"] = in_nnsight(
        "nnsight_interchange.py", [ids.tolist(), ends, rows, predictors, answers]
    )
for name, (slow, expected) in baselines.items():
    compare(f"interchange, {len(facts)} facts, {name}", slow, quick, None, agree(found, expected, 2e-3))
with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
    print(
        f"interchange on torch's default product: {baselines['batched loop'][0] / timed(interchange)[0]:.1f}x"
    )
for n_donors in (1, 10):
    seconds, megabytes, _ = peak_growth(functools.partial(interchange, n_donors))
    print(f"interchange, {n_donors * model.n_layers} variants: {megabytes:.0f} MB, {seconds:.3g} s")
