"""Twenty edits to GPT-2 in one batch, against a plain loop that does what ROME's code does, with the same prefixes.

Both sides find each fact's key and new value. The second moment and the scores are left out of both. Times are CPU's.
"""

import time

import torch
from measuring import agree, compare
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from workloads import bare_gpt2, gpt2_tokenizer, sized, tracing_model

import relrecall as rr
from relrecall.models.load import load_runner
from relrecall.options.rewriting import RewritingOptions
from relrecall.questions.framing import Framing
from relrecall.questions.resuming import Run
from relrecall.rewriting.requests import facts_to_rewrite, requests_of
from relrecall.rewriting.trial_facts import TRIAL_FACTS
from relrecall.rewriting.values import find_values

LAYER, N_FACTS = sized(5, 0), sized(20, 2)
hf, tokenizer, runner = bare_gpt2(), gpt2_tokenizer(), load_runner(tracing_model())
framing = Framing.of(runner, context=False)
facts = facts_to_rewrite(framing, rr.load_facts(sized("conflict", list(TRIAL_FACTS)))[:N_FACTS])


def ids_of(text: str) -> list[int]:
    return [tokenizer.bos_token_id, *tokenizer.encode(text, add_special_tokens=False)]


def loop(fact: rr.Fact) -> Tensor:
    """The last loss. Every step runs the whole prompts through the whole model, and unembeds every token."""
    prompts = [
        opening + fact.prompt for opening in ("", *(f"{each}. " for each in RewritingOptions.prefixes))
    ]
    new = ids_of(f" {fact.rival}")[1:]
    rows = [*(ids_of(prompt) + new[:-1] for prompt in prompts), ids_of(f"{fact.subject} is a")]
    ends = [
        len(ids_of(text[: text.rindex(fact.subject)] + fact.subject)) - 1 for text in (*prompts, fact.subject)
    ]
    ids, every = pad_sequence(list(map(torch.tensor, rows)), batch_first=True), range(len(rows))
    predictors = torch.tensor([range(len(row) - len(new), len(row)) for row in rows[:-1]])
    change, first = torch.zeros(hf.config.n_embd, requires_grad=True), {}
    optimiser = torch.optim.Adam([change], lr=0.5)

    def add(module: torch.nn.Module, args: tuple, output: Tensor) -> None:
        first.setdefault("keys", args[0][every, ends])
        first.setdefault("size", output[0, ends[0]].detach().norm())
        output[every, ends] += change

    with hf.transformer.h[LAYER].mlp.c_proj.register_forward_hook(add):
        for step in range(20):
            optimiser.zero_grad()
            chances = hf(ids, use_cache=False).logits.log_softmax(-1)
            edited = chances[-1, ends[-1]]
            original = first.setdefault("distribution", edited.detach())
            loss = (
                -chances[torch.arange(len(prompts))[:, None], predictors, torch.tensor(new)].mean()
                + 0.0625 * (edited.exp() * (edited - original)).sum()
                + 0.5 * change.norm() / first["size"] ** 2
            )
            if loss < 0.05 or step == 19:
                break
            loss.backward()
            optimiser.step()
            with torch.no_grad():
                change *= min(1, 3 * first["size"] / change.norm())
    return loss.detach()


def in_a_batch(some: rr.Facts) -> Tensor:
    requests = requests_of(runner, framing, some, RewritingOptions.prefixes)
    values = find_values(Run(runner), requests, LAYER, fast=True)
    return torch.stack([each.losses[~each.losses.isnan()][-1] for each in values])


def for_each_fact(work: object, some: rr.Facts) -> tuple[float, Tensor]:
    start = time.process_time()
    losses = work(some)
    return (time.process_time() - start) / len(some), losses


assert runner.holds("packing")  # the model's invariants are measured once
slow, expected = for_each_fact(lambda some: torch.stack(list(map(loop, some))), facts)
quick, found = for_each_fact(in_a_batch, facts)
compare(
    f"an edit in a batch of {len(facts)}, ROME-style loop",
    slow,
    quick,
    None,
    agree(found, expected, 0.01),
)
