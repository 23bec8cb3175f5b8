"""Whatever a module computes from is followed and hashed, though it is neither a weight nor in the config."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from conftest import HOOKED
from tiny import GROUPED, adopt, assert_far, assert_near, hf_logits, make_hf, make_tokenizer

import relrecall as rr
from relrecall.models.model import runner_of

TEXT = "Lisbon is the capital of"
YARN = dict(rope_type="yarn", factor=2.0, original_max_position_embeddings=128, rope_theta=1e4)
DYNAMIC = dict(rope_type="dynamic", factor=2.0, rope_theta=1e4)
LONGROPE = dict(rope_type="longrope", short_factor=[1.0] * 4, long_factor=[3.0] * 4, rope_theta=1e4)
needs_cohere = pytest.mark.skipif(HOOKED, reason="TransformerLens 3.9 does not reproduce Cohere")


def fingerprint(model):
    return runner_of(model).fingerprint


@needs_cohere
def test_coheres_logit_scale_reaches_the_cache(cache):
    def probability(model):
        return rr.logit_lens(model, facts).layers["probability"].to_numpy(copy=True)

    def cohere(scale):
        hf = make_hf("cohere", **GROUPED)
        hf.logit_scale = scale
        return hf

    facts, hf = rr.load_facts("sample", per_relation=1), cohere(0.0625)
    model = adopt(hf)
    before = torch.tensor(probability(model))
    hf.logit_scale = 1
    assert_near(model.logits(TEXT), hf_logits(hf, TEXT))
    expected = probability(adopt(make_hf("cohere", logit_scale=1.0, **GROUPED)))
    assert_far(torch.tensor(expected), before)
    assert_near(probability(model), expected)
    assert_near(probability(adopt(cohere(1))), expected)


@pytest.mark.parametrize(
    ("architecture", "options", "module", "name", "values"),
    [
        ("llama", {}, "model.norm", "variance_epsilon", [torch.tensor(0.5), torch.tensor(20.0)]),
        ("llama", {}, "model.norm", "variance_epsilon", [np.float32(0.5), np.float32(20.0)]),
        ("gemma2", {}, "model.layers.0.mlp.act_fn", "act", [torch.tanh, torch.relu]),
        ("llama", {"rope_parameters": YARN}, "model.rotary_emb", "attention_scaling", [1.0, 2.0]),
        (
            "llama",
            {"rope_parameters": DYNAMIC},
            "model.rotary_emb",
            "inv_freq",
            [torch.ones(4), -torch.ones(4)],
        ),
    ],
)
def test_an_attribute_is_followed_and_hashed(architecture, options, module, name, values):
    hf = make_hf(architecture, **options)
    setattr(hf.get_submodule(module), name, values[0])
    model = adopt(hf)
    before, old_logits = fingerprint(model), model.logits(TEXT)
    setattr(hf.get_submodule(module), name, values[1])
    assert_far(hf_logits(hf, TEXT), old_logits)
    assert_near(model.logits(TEXT), hf_logits(hf, TEXT))
    assert fingerprint(adopt(hf)) == fingerprint(model) != before


@needs_cohere
def test_an_attribute_changed_through_the_bridge_is_hashed_and_never_lost():
    hf = make_hf("cohere", **GROUPED)
    model = adopt(hf)
    before = fingerprint(model)
    model.lens.original_model.logit_scale = 1
    assert fingerprint(model) != before
    hf.model.norm.variance_epsilon = 1.0
    with pytest.raises(rr.RelrecallError, match="one change would be lost"):
        model.logits(TEXT)


@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        ("gpt2", {}),
        ("llama", {"rope_parameters": DYNAMIC}),
        ("phi3", {"rope_parameters": LONGROPE, "original_max_position_embeddings": 20}),
    ],
)
def test_passes_change_no_fingerprint(architecture, options, tmp_path):
    hf = make_hf(architecture, **options)
    model = adopt(hf)
    before, bridge = fingerprint(model), model.lens
    rr.check(model)
    model.activations(TEXT, "blocks.0.attn.hook_result")
    model.logits(TEXT * 6)
    assert fingerprint(model) == before
    hf(torch.tensor([make_tokenizer()(TEXT * 6).input_ids]), output_attentions=True)
    hf.train().save_pretrained(tmp_path)
    assert fingerprint(model) == before and model.lens is bridge


def test_a_users_module_is_hashed_by_what_it_reads_and_not_by_what_a_pass_writes():
    class Steered(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.options, self.calls, self.inputs = SimpleNamespace(vector=torch.zeros(48)), 0, []

        def forward(self, x):
            self.calls += 1
            self.inputs.append(x)
            self.last_input = x
            return torch.nn.functional.silu(x) + self.options.vector

    hf = make_hf("llama")
    steered = hf.model.layers[0].mlp.act_fn = Steered()
    model = adopt(hf)
    before = model.settings
    model.logits(TEXT)
    assert model.settings == before
    steered.options.vector.add_(1)
    assert_near(model.logits(TEXT), hf_logits(hf, TEXT))
    assert model.settings != before
