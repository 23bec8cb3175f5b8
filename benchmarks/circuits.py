"""Ablating each head alone at the last token, against one batched pass per head on the bare model.

Both sides run on one thread, take turns, and are timed in the process's CPU time.
"""

import time
from collections.abc import Callable
from statistics import median

import torch
from loops import hf
from measuring import agree, compare
from torch import Tensor
from workloads import gpt2_tokenizer, sized, tracing_model

import relrecall as rr
from relrecall.flow.mean_ablation import mean_outputs, single_head_drops
from relrecall.models.framing import Framing
from relrecall.models.model import runner_of
from relrecall.models.resuming import Run
from relrecall.questions.asking import ask_facts

TEMPLATE, ROUNDS = "The capital of [X] is the city of", sized(3, 1)
model, tokenizer = tracing_model(), gpt2_tokenizer()
relation = sized("P36", "capital of")
facts = rr.load_facts(
    sized("pararel", "sample"), relations=[relation], per_relation=sized(12, 2), templates=TEMPLATE
)


def loop() -> Tensor:
    """[fact, layer, head]. Only each row's last token is unembedded."""
    rows = [[tokenizer.bos_token_id, *tokenizer.encode(prompt)] for prompt in facts.prompts()]
    ids = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, rows)), batch_first=True)
    each, last = torch.arange(len(rows)), torch.tensor([len(row) - 1 for row in rows])
    answers = [question.target[0] for question in asked()]
    projections = [block.attn.c_proj for block in hf.transformer.h]
    width, means = hf.config.n_embd // hf.config.n_head, {}

    def scores(hooks: dict[torch.nn.Module, Callable[..., None]]) -> Tensor:
        handles = [module.register_forward_pre_hook(hook) for module, hook in hooks.items()]
        states = hf.transformer(ids, use_cache=False).last_hidden_state[each, last]
        for handle in handles:
            handle.remove()
        return hf.lm_head(states).log_softmax(-1)[each, answers]

    def keep_mean(module: torch.nn.Module, args: tuple) -> None:
        means[module] = args[0][each, last].mean(0)

    def replacing(head: int) -> Callable[..., None]:
        def replace(module: torch.nn.Module, args: tuple) -> None:
            units = slice(head * width, (head + 1) * width)
            args[0][each, last, units] = means[module][units]

        return replace

    clean = scores(dict.fromkeys(projections, keep_mean))
    ablated = [scores({module: replacing(head)}) for module in projections for head in range(model.n_heads)]
    return (clean - torch.stack(ablated)).T.unflatten(1, (model.n_layers, -1))


def asked() -> list:
    return ask_facts(runner_of(model), Framing(bos=True), facts).questions


def packed() -> Tensor:
    run, questions = Run(runner_of(model)), asked()
    return single_head_drops(run, questions, mean_outputs(run, questions, fast=True), fast=True)


threads = torch.get_num_threads()
torch.set_num_threads(1)
packed()  # the model's invariants are measured once
seconds, drops = {loop: [], packed: []}, {}
for work in [loop, packed] * ROUNDS:
    start = time.process_time()
    drops[work] = work()
    seconds[work].append(time.process_time() - start)
torch.set_num_threads(threads)
lengths = [len(question.ids) for question in asked()]
compare(
    f"{model.n_layers * model.n_heads} single-head ablations, {len(facts)} prompts of {min(lengths)} to "
    f"{max(lengths)} tokens",
    median(seconds[loop]),
    median(seconds[packed]),
    None,
    agree(drops[packed], drops[loop], 1e-3),
)
