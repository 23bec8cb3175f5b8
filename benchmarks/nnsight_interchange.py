"""The interchange in nnsight, one batch for each layer. Runs in nnsight's own environment; prints JSON."""

import json
import sys
import time

import torch
from nnsight import TransformersModel

ids, ends, rows, predictors, answers = map(torch.tensor, json.loads(sys.argv[1]))
model = TransformersModel("openai-community/gpt2", task="text-generation", dispatch=True)
every, states, finals = torch.arange(len(ids)), [], []
torch.set_grad_enabled(False)
with model.trace(ids[:1]):  # warms up
    model.output.save()

start = time.perf_counter()
with model.trace(ids) as tracer:
    for block in model.transformer.h:
        states.append(block.output[every, ends])
    finals.append(model.transformer.ln_f.output[rows, predictors])
    tracer.stop()
for block, state in zip(model.transformer.h, states, strict=True):
    with model.trace(ids) as tracer:
        block.output[every, ends] = state.roll(1, 0)
        finals.append(model.transformer.ln_f.output[rows, predictors])
        tracer.stop()
by_token = [(final @ model.lm_head.weight.T).log_softmax(-1)[range(len(rows)), answers] for final in finals]
scores = torch.zeros(len(ids), len(finals)).index_add_(0, rows, torch.stack(by_token, dim=1))
print(json.dumps([time.perf_counter() - start, (scores[:, 1:] - scores[:, :1]).tolist()]))
