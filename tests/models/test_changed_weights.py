"""Nothing that was computed for one state of a model is served for another."""

import pytest
import torch
from pandas.testing import assert_frame_equal
from tiny import CHAT, adopt, assert_far, assert_near, hf_logits, make_hf, make_tokenizer
from torch.nn.utils import prune

import relrecall as rr

SENTENCE = dict(text="Oslo is in Norway", subject="Oslo", object="Norway")


def few():
    return rr.load_examples("sample", per_relation=2)


def swap_two_rows(hf):
    weight = hf.model.layers[0].self_attn.v_proj.weight
    weight.data[[0, 9]] = weight.data[[9, 0]]


def widen_an_epsilon(hf):
    hf.model.layers[0].input_layernorm.variance_epsilon = 1.0


def change_a_buffer(hf):
    hf.model.rotary_emb.inv_freq.mul_(0.3)


def replace_a_module(hf):
    hf.model.layers[0].mlp.act_fn = torch.nn.Tanh()


def transpose_a_square_weight(hf):
    weight = hf.model.layers[0].self_attn.q_proj.weight
    weight.data = weight.data.T


def prune_a_weight(hf):
    prune.l1_unstructured(hf.model.layers[0].self_attn.o_proj, "weight", 0.3)


@pytest.mark.parametrize(
    "change",
    [
        transpose_a_square_weight,
        prune_a_weight,
        swap_two_rows,
        widen_an_epsilon,
        change_a_buffer,
        replace_a_module,
    ],
)
def test_any_change_to_the_model_gives_fresh_numbers(change, cache):
    def numbers(model, **options):
        facts = rr.trace_facts(model, rr.load_facts("sample", per_relation=1), kinds=[], **options).facts
        return rr.extract(model, few(), features=["att_h"], **options).features(), facts

    hf, fresh = make_hf("llama"), make_hf("llama")
    model = adopt(hf)
    before, held = numbers(model), rr.extract(model, few())
    change(hf)
    change(fresh)
    found, expected = numbers(model), numbers(adopt(fresh), cache=False)
    assert_near(model.logits("Oslo is in"), hf_logits(fresh, "Oslo is in"))
    assert_far(found[0], before[0])
    assert_near(found[0], expected[0])
    assert_frame_equal(found[1], expected[1], atol=0, rtol=1e-3)
    with pytest.raises(rr.RelrecallError, match="have changed since extract"):
        rr.fit_probe(held)


@pytest.mark.parametrize("architecture", ["gpt2", "llama"])
def test_an_edit_before_the_first_analysis_costs_no_ability(architecture):
    hf = make_hf(architecture)
    model = adopt(hf)
    for weight in hf.parameters():
        weight.data.mul_(-1.2)
    assert list(rr.check(model).checks["holds"]) == list(rr.check(adopt(hf)).checks["holds"])
    expected = hf_logits(hf, "Oslo is in")[-1].softmax(0).max()
    assert rr.trace(model, "Oslo is in", subject="Oslo").p_clean == pytest.approx(float(expected), rel=1e-4)


def test_the_attributes_of_a_users_module_are_followed():
    class Steered(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.vector, self._scale = torch.zeros(48), 1

        def forward(self, x):
            self.last_input = x
            return torch.nn.functional.silu(x) + self._scale * self.vector

    hf = make_hf("llama")
    steered = hf.model.layers[0].mlp.act_fn = Steered()
    hf(torch.tensor([[5]]))  # which leaves it holding a part of a graph
    model = adopt(hf)
    for change in (lambda: steered.vector.add_(1), lambda: setattr(steered, "_scale", -2)):
        before = model.logits("Oslo is in")
        change()
        found = model.logits("Oslo is in")
        assert_far(found, before)
        assert_near(found, hf_logits(hf, "Oslo is in"))


def test_a_module_of_the_users_own_is_never_cached(cache):
    factors = [1.0]

    class Scaled(torch.nn.Module):
        def forward(self, x):
            return torch.nn.functional.silu(x) * factors[0]

    hf = make_hf("llama")
    hf.model.layers[0].mlp.act_fn = Scaled()
    model = adopt(hf)
    before = rr.extract(model, few()).features()
    factors[0] = -1.0
    assert_far(rr.extract(model, few()).features(), before)
    assert not cache.exists()


def test_a_chat_template_changed_on_a_live_model_is_noticed():
    tokenizer = make_tokenizer()
    model = rr.load_model(make_hf("llama"), tokenizer=tokenizer)
    recall = rr.extract(model, few())
    probe = rr.fit_probe(recall)
    expected = probe.explain(**SENTENCE).head_scores
    tokenizer.chat_template = "Well. " + CHAT
    for use in (
        lambda: probe.explain(**SENTENCE),
        lambda: probe.predict([SENTENCE]),
        lambda: rr.fit_probe(recall),
    ):
        with pytest.raises(rr.RelrecallError, match="chat template"):
            use()
    tokenizer.chat_template = CHAT
    assert_near(probe.explain(**SENTENCE).head_scores, expected)


@pytest.mark.parametrize("held_bytes", [0, 2**29])
def test_a_shard_damaged_after_extraction_is_not_read(model, cache, monkeypatch, held_bytes):
    monkeypatch.setattr("relrecall.probing.activations.store.HELD_BYTES", held_bytes)
    recall = rr.extract(model, few(), features=["att_h"])
    expected, (shard,) = recall.features(), cache.rglob("*.safetensors")
    content = bytearray(shard.read_bytes())
    content[-2] ^= 1
    shard.write_bytes(content)
    with pytest.raises(rr.RelrecallError, match=r"damaged\. Call extract"):
        recall.features()
    assert_near(rr.extract(model, few(), features=["att_h"]).features(), expected)
