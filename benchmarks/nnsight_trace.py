"""The resid trace in nnsight, one invoke per cell. Runs in nnsight's own environment; prints JSON."""

import json
import sys
import time

import numpy as np
import torch
from nnsight import TransformersModel

prompt, n_subject, n_tokens, target = json.loads(sys.argv[1])
model = TransformersModel("openai-community/gpt2", task="text-generation", dispatch=True)
noise = torch.from_numpy(0.4 * np.random.RandomState(1).randn(10, n_subject, 768)).float()
torch.set_grad_enabled(False)
with model.trace(prompt):  # warms up
    model.output.save()

start = time.perf_counter()
clean, restored = [], torch.empty(n_tokens, 12)
with model.trace(prompt):
    for block in model.transformer.h:
        clean.append(block.output[0])
for token in range(n_tokens):
    with model.trace() as tracer:
        for layer in range(12):
            with tracer.invoke([prompt] * 10):
                model.transformer.wte.output[:, :n_subject] += noise
                model.transformer.h[layer].output[:, token] = clean[layer][token]
                restored[token, layer] = model.lm_head.output[:, -1].softmax(-1)[:, target].mean()
print(json.dumps([time.perf_counter() - start, restored.tolist()]))
