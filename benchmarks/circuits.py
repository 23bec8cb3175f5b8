"""Ablating each head alone at the last token, against one batched pass per head on the bare model.

Both sides run on one thread, take turns, and are timed in the process's CPU time.
"""

import time
from collections.abc import Callable
from statistics import median, mode

import torch
from loops import hf
from measuring import agree, compare
from torch import Tensor
from workloads import sized, tracing_model

import relrecall as rr
from relrecall.flow.circuit.mean_ablation import MeanAblation
from relrecall.models.model import runner_of
from relrecall.questions.asking import ask_facts
from relrecall.questions.framing import Framing
from relrecall.questions.resuming import Run

TEMPLATE, ROUNDS = "The capital of [X] is the city of", sized(3, 1)
model = tracing_model()
facts = rr.load_facts(sized("pararel", "sample"), relations=[sized("P36", "capital of")], templates=TEMPLATE)
asked = ask_facts(runner_of(model), Framing(bos=True), facts).questions
length = mode(len(question.ids) for question in asked)  # so that the loop runs no padding
questions = [each for each in asked if len(each.ids) == length and each.read == range(1)][:12]


def loop() -> Tensor:
    """[fact, layer, head]. Only the last token is unembedded."""
    ids = torch.tensor([question.ids for question in questions])
    answers = [question.target[0] for question in questions]
    projections = [block.attn.c_proj for block in hf.transformer.h]
    width, means = hf.config.n_embd // hf.config.n_head, {}

    def scores(hooks: dict[torch.nn.Module, Callable[..., None]]) -> Tensor:
        handles = [module.register_forward_pre_hook(hook) for module, hook in hooks.items()]
        states = hf.transformer(ids, use_cache=False).last_hidden_state[:, -1]
        for handle in handles:
            handle.remove()
        return hf.lm_head(states).log_softmax(-1)[range(len(ids)), answers]

    def keep_mean(module: torch.nn.Module, args: tuple) -> None:
        means[module] = args[0][:, -1].mean(0)

    def replacing(head: int) -> Callable[..., None]:
        def replace(module: torch.nn.Module, args: tuple) -> None:
            units = slice(head * width, (head + 1) * width)
            args[0][:, -1, units] = means[module][units]

        return replace

    clean = scores(dict.fromkeys(projections, keep_mean))
    ablated = [scores({module: replacing(head)}) for module in projections for head in range(model.n_heads)]
    return (clean - torch.stack(ablated)).T.unflatten(1, (model.n_layers, -1))


def packed() -> Tensor:
    ablation = MeanAblation(Run(runner_of(model)), questions)
    return ablation.single_head_drops(ablation.means())


threads = torch.get_num_threads()
torch.set_num_threads(1)
packed()  # the model's invariants are measured once
seconds, drops = {loop: [], packed: []}, {}
for work in [loop, packed] * ROUNDS:
    start = time.process_time()
    drops[work] = work()
    seconds[work].append(time.process_time() - start)
torch.set_num_threads(threads)
compare(
    f"{model.n_layers * model.n_heads} single-head ablations, {len(questions)} prompts of {length} tokens",
    median(seconds[loop]),
    median(seconds[packed]),
    None,
    agree(drops[packed], drops[loop], 1e-3),
)
