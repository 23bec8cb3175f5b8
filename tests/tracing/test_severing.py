"""A severed trace is measured against a run in which nothing is restored."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from tiny import assert_near, hf_blocks, make_hf, make_tokenizer

import relrecall as rr

PROMPT = dict(prompt="The city of Oslo is in", subject="Oslo")


@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.parametrize("sever", ["mlp", "attn"])
def test_a_severed_effect_is_zero_at_the_last_layer_for_all_tokens_but_the_last(model, sever, fast):
    effects = rr.trace(model, **PROMPT, sever=sever, samples=2, measure="log_prob", fast=fast).indirect_effect
    assert effects[:-1, -1].abs().max() < 1e-5 < 1e-2 < effects[:-1, 0].abs().max()


def test_the_baseline_is_the_next_draw_with_the_tokens_mlps_held(model):
    found = rr.trace(model, **PROMPT, target=[7], sever="mlp", token="subject", samples=2, noise_std=0.5)
    hf, (start, end) = make_hf("llama"), found.subject_range
    inputs = hf.get_input_embeddings()(
        torch.tensor([make_tokenizer()(f"<s>{PROMPT['prompt']}").input_ids] * 4)
    ).detach()
    inputs[:, start:end] += 0.5 * torch.from_numpy(np.random.RandomState(1).randn(4, end - start, 32))

    def hold(module, args, output):
        output[2:, end - 1] = output[:2, end - 1]

    for block in hf_blocks(hf):
        block.mlp.register_forward_hook(hold)
    with torch.no_grad():
        baseline = hf(inputs_embeds=inputs).logits[2:, -1].softmax(-1)[:, 7]
    assert_near(found.indirect_effect[0], found.p_restored[0] - baseline.mean(), 1e-3)


def test_a_severed_trace_that_was_saved_without_that_run_keeps_its_numbers(model, tmp_path):
    found = rr.trace(model, **PROMPT, sever="mlp", token="subject", samples=2)
    older = rr.load(replace(found, unrestored_samples=None).save(tmp_path / "older.zip"))
    assert_near(older.indirect_effect, found.p_restored - found.p_corrupted)
    assert_near(rr.load(found.save(tmp_path)).indirect_effect, found.indirect_effect)
