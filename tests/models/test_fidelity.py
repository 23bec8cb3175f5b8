"""The model analysed is the model given: it is right, or it is refused with the true cause."""

import subprocess

import pytest
import torch
from conftest import HOOKED
from tiny import (
    GROUPED,
    SIZES,
    adopt,
    assert_far,
    assert_near,
    hf_blocks,
    hf_logits,
    hf_part,
    make_hf,
    make_tokenizer,
    tiny_model,
)
from transformers import AutoModelForCausalLM, Gemma3Config, Gemma3ForConditionalGeneration

import relrecall as rr
from relrecall.network.loading import hub

TEXT = "Lisbon is the capital of"
LONG = "Lisbon is the capital of a country that lies in the west, by the sea, and its river is called the"
OWN_FORWARD = "it equals the model's own forward pass"
FUSED = [
    ("gpt2", "attn.c_attn"),
    ("gpt_neox", "attention.query_key_value"),
    ("phi3", "self_attn.qkv_proj"),
    ("phi3", "mlp.gate_up_proj"),
]
needs_lens_4 = pytest.mark.skipif(HOOKED, reason="it depends on what TransformerLens 4 supports")


def holding(model):
    checks = rr.check(model).checks
    return dict(zip(checks["check"], checks["holds"], strict=True))


@pytest.mark.parametrize(("architecture", "name"), FUSED)
def test_edits_to_fused_weights_after_loading_are_followed(architecture, name):
    hf = make_hf(architecture)
    model, fused = adopt(hf), hf_part(hf_blocks(hf)[1], name)
    for edit in (
        lambda: fused.weight.data.mul_(-1.5),
        lambda: setattr(fused.weight, "data", fused.weight.data.flip(0)),
        lambda: setattr(fused, "weight", torch.nn.Parameter(fused.weight.flip(1))),
    ):
        before = model.logits(TEXT)
        edit()
        assert_far(hf_logits(hf, TEXT), before)
        assert_near(model.logits(TEXT), hf_logits(hf, TEXT))


def test_a_fused_weight_edited_through_the_lens_is_followed(tmp_path):
    hf = make_hf("gpt2")
    model = adopt(make_hf("gpt2"))
    for owner in (hf, model.lens.original_model):
        owner.transformer.h[1].attn.c_attn.weight.data.mul_(-1.5)
    assert_near(model.logits(TEXT), hf_logits(hf, TEXT))


def test_a_model_that_was_cast_on_loading_follows_its_source():
    hf = make_hf("llama").bfloat16()
    model = adopt(hf, dtype="float32")
    hf.model.layers[0].mlp.down_proj.weight.data.neg_()
    found = model.logits(TEXT)
    assert_near(found, hf_logits(hf.float(), TEXT))


@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
        ("gpt2", {"scale_attn_weights": False}),
        ("gpt2", {"reorder_and_upcast_attn": True}),
        ("gpt_neox", {"use_parallel_residual": False}),
        ("gemma2", {"attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 3}),
        ("llama", {"attention_bias": True, "mlp_bias": True}),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1}),
        ("phi3", {"sliding_window": 20}),
        ("olmo", dict(GROUPED, clip_qkv=0.3)),
        ("granite", dict(GROUPED, attention_multiplier=0.7, residual_multiplier=0.5, logits_scaling=3.0)),
    ],
)
def test_a_configuration_option_is_respected_or_named(architecture, options):
    hf = make_hf(architecture, **options)
    try:
        found = adopt(hf).logits(LONG)
    except rr.RelrecallError as error:
        assert "own forward pass" in str(error) and any(f"{name}=" in str(error) for name in options)
    else:
        assert_near(found, hf_logits(hf, LONG))


@needs_lens_4
def test_code_that_the_bridge_bypasses_is_refused_and_located():
    hf = make_hf("gpt2")
    attention = hf_blocks(hf)[1].attn

    class Doubled(type(attention)):
        def forward(self, *args, **kwargs):
            output, *rest = super().forward(*args, **kwargs)
            return 2 * output, *rest

    attention.__class__ = Doubled
    with pytest.raises(
        rr.RelrecallError, match=r"h\.1\.attn is off by.*bypasses, in transformer\.h\.1\.attn"
    ):
        adopt(hf)


def test_check_notices_a_pass_that_differs_from_the_models_own(monkeypatch):
    assert holding(adopt(make_hf("gpt2")))[OWN_FORWARD]
    model = adopt(make_hf("gpt2"))
    monkeypatch.setattr("relrecall.network.running.kernels.linear", lambda x, weight, bias: x @ weight.T)
    assert not holding(model)[OWN_FORWARD]


def multimodal_gemma():
    torch.manual_seed(0)
    text = dict(GROUPED, head_dim=16, vocab_size=1200, sliding_window=20, max_position_embeddings=256)
    vision = dict(SIZES, num_hidden_layers=1, image_size=16, patch_size=8)
    config = Gemma3Config(
        text_config=text, vision_config=vision, mm_tokens_per_image=4, image_token_index=1199
    )
    hf = Gemma3ForConditionalGeneration._from_config(config, attn_implementation="eager").eval()
    with torch.no_grad():
        for weight in hf.parameters():
            weight.normal_(std=0.2)
    return hf


@needs_lens_4
def test_multimodal_gemma_keeps_its_window_and_nothing_is_installed(tmp_path, monkeypatch):
    def refuse(command, *args, **kwargs):
        pytest.fail(f"Loading ran {command}")

    hf = multimodal_gemma()
    hf.save_pretrained(tmp_path)
    make_tokenizer().save_pretrained(tmp_path)  # and no processor
    with monkeypatch.context() as patch:
        patch.setattr(subprocess.Popen, "__init__", lambda self, command, **kwargs: refuse(command))
        model = rr.load_model(tmp_path)
    assert len(model.tokenizer.encode(LONG).ids) > 25
    assert_near(model.logits(LONG), hf_logits(hf, LONG))
    fast, plain = (
        rr.trace(model, LONG, subject="Lisbon", subject_only=True, samples=2, fast=f) for f in (True, False)
    )
    assert_near(fast.p_restored, plain.p_restored)
    assert fast.p_clean == pytest.approx(float(hf_logits(hf, LONG)[-1].softmax(0).max()), rel=1e-3)

    recall, seen = rr.extract(model, rr.load_examples("sample", per_relation=1)), []
    found = recall.features("attention")[3, 2]
    hf.model.language_model.layers[2].self_attn.o_proj.register_forward_hook(
        lambda module, args, out: seen.append(out)
    )
    hf(torch.tensor([recall.prompts[3].token_ids]))
    assert_near(found, seen[0][0, -1])


@needs_lens_4
def test_a_coarse_dtype_admits_no_shortcut_that_float32_rejects():
    sizes = dict(d_model=32, n_heads=4, n_layers=3, max_seq_len=256)
    full, half = (
        holding(adopt(make_hf("mpt", **sizes), compute_dtype=dtype)) for dtype in ("float32", "bfloat16")
    )
    assert full == half and not half["sequences can be packed and resumed"]


@needs_lens_4
def test_a_model_that_ignores_edits_to_its_scores_is_known_to():
    holds = holding(tiny_model("gptj"))
    assert (
        not holds["edits to attention scores take effect"] and holds["a token can be hidden from attention"]
    )


def test_quantised_weights_are_refused(tmp_path):
    hf = make_hf("llama")
    hf.config.quantization_config = {"quant_method": "bitsandbytes", "load_in_4bit": True}
    hf.config.save_pretrained(tmp_path)
    packed = make_hf("llama")
    packed.model.layers[0].mlp.up_proj.weight = torch.nn.Parameter(
        torch.ones(768, 1, dtype=torch.uint8), False
    )
    for load in (lambda: rr.load_model(tmp_path), lambda: adopt(packed)):
        with pytest.raises(rr.RelrecallError, match="quantised weights"):
            load()


def test_an_added_token_is_refused_until_it_has_an_embedding():
    tokenizer = make_tokenizer()
    hf = make_hf("llama", vocab_size=len(tokenizer))
    model = rr.load_model(hf, tokenizer=tokenizer)
    tokenizer.add_tokens(["Zembla"])
    assert rr.trace(rr.load_model(hf, tokenizer=tokenizer), TEXT, subject="Lisbon").p_clean > 0
    with pytest.raises(rr.RelrecallError, match=r"'Zembla' has no embedding.*resize_token_embeddings"):
        rr.trace(model, "Zembla is", subject="Zembla")
    hf.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    assert_near(
        model.logits("Zembla is", bos=False), hf(torch.tensor([tokenizer("Zembla is").input_ids])).logits[0]
    )


def test_results_record_the_commit_and_a_revision_is_resolved_to_one(gpt2, tmp_path):
    commit = gpt2.settings["revision"]
    assert len(commit) == 40 and hub.Checkpoint(gpt2.name, "main", False).resolved().revision == commit
    found = rr.trace(gpt2, "Oslo is", subject="Oslo", samples=1, subject_only=True, noise_std=0.1)
    assert rr.load(found.save(tmp_path)).settings["revision"] == commit
    loaded = make_hf("gpt2")
    loaded.name_or_path = gpt2.name
    assert [adopt(loaded, revision=stated).settings["revision"] for stated in ("main", None)] == [
        commit,
        None,
    ]
    with pytest.raises(rr.RelrecallError, match="revision 'step7'"):
        rr.load_model(gpt2.name, revision="step7")


def test_every_result_names_its_models_revision(results):
    assert all("revision" in result.settings for result in results.values())


@pytest.mark.parametrize(
    "error", [torch.OutOfMemoryError("CUDA"), MemoryError(), RuntimeError("can't allocate memory")]
)
def test_running_out_of_memory_on_loading_gets_advice(folder, monkeypatch, error):
    def fail(*args, **kwargs):
        raise error

    monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", fail)
    with pytest.raises(rr.RelrecallError, match=r"^Out of memory.*dtype='bfloat16'.*device="):
        rr.load_model(folder)


def test_a_bridge_that_fails_where_the_model_runs_is_refused(monkeypatch):
    def fail(*args, **kwargs):
        raise RuntimeError("Original component not set.")

    monkeypatch.setattr("transformer_lens.model_bridge.TransformerBridge.forward", fail)
    with pytest.raises(
        rr.RelrecallError, match=r"TransformerLens fails on .* runs by itself: Original component"
    ):
        adopt(make_hf("llama"))
