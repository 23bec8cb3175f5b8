"""Adapted models. The right value always comes from the bare PEFT model."""

import copy

import peft
import pytest
import torch
from tiny import adopt, assert_far, assert_near, hf_blocks, hf_logits, make_hf, make_tokenizer, save_tiny
from transformers import AutoModelForCausalLM

import relrecall as rr

TEXT = "Lisbon is the capital of"
EXAMPLE = [dict(text="Oslo is in Norway", subject="Oslo", object="Norway")]
pytestmark = pytest.mark.filterwarnings(
    "ignore:fan_in_fan_out", "ignore:.*tie_word_embeddings", "ignore:Setting `save_"
)


def lora(modules, **options):
    return peft.LoraConfig(r=4, target_modules=modules, init_lora_weights=False, **options)


def adapted(hf, config):
    model = peft.get_peft_model(hf, config).eval()
    with torch.no_grad():
        for weight in model.parameters():
            if weight.requires_grad:
                weight.add_(0.1 * torch.randn_like(weight))
    return model


@pytest.mark.parametrize(
    ("architecture", "config"),
    [
        ("gpt2", lora(["c_attn"])),
        ("gpt2", lora(["c_attn", "c_proj", "c_fc"], use_rslora=True)),
        ("gpt_neox", lora(["query_key_value"])),
        ("phi3", lora(["qkv_proj", "gate_up_proj"])),
        ("llama", lora("all-linear", use_dora=True)),
        ("llama", lora(["embed_tokens", "q_proj"], modules_to_save=["lm_head"])),
        ("gpt2", lora(["wte", "lm_head"])),
        ("llama", peft.IA3Config(target_modules=["v_proj", "down_proj"], feedforward_modules=["down_proj"])),
    ],
)
def test_an_unmerged_adapter_is_analysed_and_left_as_it_was(architecture, config):
    given = adapted(make_hf(architecture), copy.deepcopy(config))
    expected = hf_logits(given, TEXT)
    assert_far(hf_logits(make_hf(architecture), TEXT), expected)
    for model in (adopt(given), adopt(given.get_base_model())):
        assert_near(model.logits(TEXT), expected)
    found = rr.trace(model, TEXT, subject="Lisbon", samples=1)
    assert found.p_clean == pytest.approx(float(expected[-1].softmax(0).max()), rel=1e-3)
    assert found.settings["adapters"] == ["default"] and torch.equal(hf_logits(given, TEXT), expected)


def test_an_adapter_folder_on_half_precision_weights_keeps_gemmas_embedding_scale(tmp_path):
    make_hf("gemma2", hidden_size=40).bfloat16().save_pretrained(tmp_path / "base")
    base = AutoModelForCausalLM.from_pretrained(tmp_path / "base", dtype=torch.float32)
    adapted(base, lora(["q_proj"])).save_pretrained(tmp_path / "adapter")
    half, full = (
        rr.load_model(tmp_path / "adapter", tokenizer=make_tokenizer(), dtype=dtype)
        for dtype in ("bfloat16", None)
    )
    assert_near(half.logits(TEXT), full.logits(TEXT), 1e-5)


def test_head_features_include_the_adapter():
    given, seen = adapted(make_hf("gpt2"), lora(["c_attn", "attn.c_proj"])), []
    model = adopt(given)
    recall = rr.extract(model, EXAMPLE)
    found = recall.features("att_h")[0, 1]
    assert rr.check(model).passed
    projection = hf_blocks(given.get_base_model())[1].attn.c_proj
    with projection.register_forward_pre_hook(lambda module, args: seen.append(args[0][0, -1])):
        given(torch.tensor([recall.prompts[0].token_ids]))
    one_head_each = torch.block_diag(*seen[0].view(4, 8))
    assert_near(found, projection(one_head_each) - projection(torch.zeros(32)))


def test_an_adapter_folder_loads_with_its_base(tmp_path):
    base = AutoModelForCausalLM.from_pretrained(save_tiny(tmp_path / "base", "gpt2"))
    given = adapted(base, lora(["c_attn"]))
    given.save_pretrained(tmp_path / "adapter")
    model = rr.load_model(tmp_path / "adapter")
    assert_near(model.logits(TEXT), hf_logits(given, TEXT))
    assert model.settings["base"] == "base" and str(tmp_path) not in repr(model.settings)
    probe = rr.fit_probe(rr.extract(model, rr.load_examples("sample", per_relation=2)))
    assert_near(
        rr.load(probe.save(tmp_path)).explain(**EXAMPLE[0]).head_scores,
        probe.explain(**EXAMPLE[0]).head_scores,
    )


def test_switching_scaling_training_and_merging_are_followed(cache):
    given = adapted(make_hf("gpt2"), lora(["c_attn"]))
    given.add_adapter("other", lora(["c_attn", "c_fc"]))
    model = adopt(given.eval())

    def follows():
        assert_near(model.logits(TEXT), hf_logits(given, TEXT))
        cached = rr.extract(model, EXAMPLE).features()
        assert_near(cached, rr.extract(adopt(given), EXAMPLE, cache=False).features())
        return cached

    first, held = follows(), rr.extract(model, EXAMPLE)
    with given.disable_adapter():
        assert_far(follows(), first)
        with pytest.raises(rr.RelrecallError, match="have changed since extract"):
            held.features()
    assert_near(follows(), first)
    layer = hf_blocks(given.get_base_model())[0].attn.c_attn
    layer.scaling["default"] *= 3
    scaled = follows()
    assert_far(scaled, first)
    layer.lora_B["default"].weight.data.neg_()
    assert_far(follows(), scaled)
    given.set_adapter("other")
    other = follows()
    given.merge_adapter()
    assert_near(follows(), other)
    given.unmerge_adapter()
    assert_near(follows(), other)


def test_an_adapter_added_after_loading_is_followed():
    hf = make_hf("gpt2")
    model = adopt(hf)
    assert_near(model.logits(TEXT), hf_logits(hf, TEXT))
    given = adapted(hf, lora(["c_attn"]))
    assert_near(model.logits(TEXT), hf_logits(given, TEXT))


@pytest.mark.parametrize(
    ("architecture", "modules"), [("llama", ["v_proj", "embed_tokens"]), ("gpt2", ["c_attn", "c_fc"])]
)
def test_a_small_adapter_is_not_rounded_into_half_precision_weights(architecture, modules):
    given = adapted(make_hf(architecture).bfloat16(), lora(modules))
    for weight in given.parameters():
        if weight.requires_grad:
            weight.data.mul_(0.03)
    model, exact = adopt(given), copy.deepcopy(given).float()
    found, expected = model.logits(TEXT), hf_logits(exact, TEXT)
    with exact.disable_adapter():
        assert_near(found - hf_logits(exact, TEXT), expected - hf_logits(exact, TEXT), 1e-2)
    assert (model.dtype, model.settings["compute_dtype"]) == ("bfloat16", "float32") and rr.check(
        model
    ).passed


def test_a_probe_does_not_fall_back_on_the_bare_base_model(tmp_path):
    given = adapted(AutoModelForCausalLM.from_pretrained(save_tiny(tmp_path / "base")), lora(["v_proj"]))
    path = rr.fit_probe(rr.extract(given, rr.load_examples("sample", per_relation=2))).save(tmp_path)
    with pytest.raises(rr.RelrecallError, match="with the adapter"):
        rr.load(path).explain(**EXAMPLE[0])
    assert rr.load(path, model=given).explain(**EXAMPLE[0]).settings["adapters"] == ["default"]


def test_an_interrupt_while_a_switch_is_taken_up_leaves_no_wrong_model(monkeypatch):
    def interrupt(*args):
        raise KeyboardInterrupt

    given = adapted(make_hf("gpt2"), lora(["c_attn"]))
    model = adopt(given)
    with monkeypatch.context() as patch, given.disable_adapter(), pytest.raises(KeyboardInterrupt):
        patch.setattr("relrecall.network.loading.tracking.Invariants", interrupt)
        model.logits(TEXT)
    assert_near(model.logits(TEXT), hf_logits(given, TEXT))


def test_virtual_tokens_are_refused():
    given = peft.get_peft_model(
        make_hf("gpt2"), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    )
    with pytest.raises(rr.RelrecallError, match="virtual tokens"):
        adopt(given)


def test_an_adapter_whose_copies_cannot_fit_is_refused_with_the_way_out(monkeypatch):
    monkeypatch.setattr("relrecall.network.loading.shadow_copies.available_memory", lambda device: 100)
    with pytest.raises(rr.RelrecallError, match="merge_and_unload"):
        adopt(adapted(make_hf("llama"), lora(["v_proj"])))
