"""Tiny random models of each supported architecture, and tokenizers to go with them."""

import functools
import json
from importlib.resources import files

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

import relrecall as rr

CONTROLS = ["<s>", "</s>", "<|user|>", "<|end|>"]
CHAT = (
    "{{ bos_token }}{% for m in messages %}<|user|>{{ m.role }}\n{{ m.content | trim }}<|end|>\n{% endfor %}"
)
SIZES = dict(hidden_size=32, num_hidden_layers=3, num_attention_heads=4, intermediate_size=48)
GROUPED = dict(SIZES, num_key_value_heads=2)
ARCHITECTURES = {
    "gpt2": dict(n_embd=32, n_layer=3, n_head=4),
    "llama": GROUPED,
    "qwen2": GROUPED,
    "qwen3": dict(GROUPED, head_dim=16),
    "mistral": GROUPED,
    "gemma2": dict(GROUPED, head_dim=16, final_logit_softcapping=2.0, query_pre_attn_scalar=16),
    "phi3": GROUPED,
    "olmo2": GROUPED,
    "gpt_neox": SIZES,
}
EXPERTS = dict(GROUPED, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=16)
DELTA_NET = dict(
    layer_types=["linear_attention", "full_attention", "linear_attention"],
    head_dim=8,
    linear_key_head_dim=8,
    linear_value_head_dim=8,
    linear_num_key_heads=2,
    linear_num_value_heads=4,
)
GEMMA_4 = dict(
    GROUPED,
    num_hidden_layers=4,
    layer_types=["sliding_attention", "full_attention"] * 2,
    head_dim=8,
    global_head_dim=16,
    final_logit_softcapping=8.0,
    vocab_size_per_layer_input=1200,
    hidden_size_per_layer_input=0,
)
VISION = dict(SIZES, num_hidden_layers=1)
OPT = dict(SIZES, ffn_dim=48, word_embed_proj_dim=32)
# Only the support table's tests run on all of these. A name is a `model_type`, unless its options give one.
MORE_ARCHITECTURES = {
    "gemma3_text": dict(GROUPED, head_dim=8, sliding_window=6, sliding_window_pattern=2),
    "gemma4": dict(
        text_config=dict(
            GEMMA_4,
            hidden_size_per_layer_input=8,
            num_kv_shared_layers=2,
            use_double_wide_mlp=True,
            sliding_window=6,
        ),
        vision_config=dict(VISION, num_key_value_heads=4, head_dim=8, position_embedding_size=16),
    ),
    "gemma4_text": dict(GEMMA_4, attention_k_eq_v=True, num_global_key_value_heads=1),
    "gemma4_moe": dict(
        GEMMA_4,
        model_type="gemma4_text",
        enable_moe_block=True,
        num_experts=4,
        top_k_experts=2,
        moe_intermediate_size=16,
    ),
    "qwen3_5_text": GROUPED | DELTA_NET,
    "qwen3_next": dict(EXPERTS, **DELTA_NET, shared_expert_intermediate_size=16),
    "olmo_hybrid": dict(GROUPED, layer_types=DELTA_NET["layer_types"]),
    "lfm2": dict(GROUPED, layer_types=["conv", "full_attention", "conv"], block_auto_adjust_ff_dim=False),
    "deepseek_v3": dict(
        SIZES,
        num_key_value_heads=4,
        n_routed_experts=4,
        num_experts_per_tok=2,
        n_group=1,
        topk_group=1,
        moe_intermediate_size=16,
        first_k_dense_replace=1,
        kv_lora_rank=8,
        q_lora_rank=16,
        qk_rope_head_dim=4,
        qk_nope_head_dim=8,
        v_head_dim=6,
    ),
    "llama4_text": dict(
        GROUPED, head_dim=8, intermediate_size_mlp=48, num_local_experts=4, no_rope_layers=[1, 0, 1]
    ),
    "mixtral": dict(GROUPED, num_local_experts=4),
    "qwen3_moe": EXPERTS,
    "olmoe": EXPERTS,
    "gpt_oss": dict(GROUPED, head_dim=8, num_local_experts=4, num_experts_per_tok=2),
    "granite": dict(GROUPED, residual_multiplier=0.3, logits_scaling=4.0, embedding_multiplier=3.0),
    "cohere": GROUPED,
    "phi": SIZES,
    "falcon": SIZES,
    "gptj": dict(n_embd=32, n_layer=3, n_head=4, rotary_dim=4),
    "bloom": dict(hidden_size=32, n_layer=3, n_head=4),
    "mpt": dict(d_model=32, n_layers=3, n_heads=4),
    "opt": OPT,
    "opt_350m": dict(OPT, model_type="opt", word_embed_proj_dim=16, do_layer_norm_before=False),
}


def corpus():
    lines = (files("relrecall.datasets") / "sample/examples.tsv").read_text("utf-8").splitlines()
    prompt = "You are a helpful assistant. Fill in the blanks in the following text: [_] "
    return [*lines, *[prompt + "Provide only the completed text as your answer."] * 20]


@functools.cache
def trained(style):
    if style == "bytes":
        core = Tokenizer(models.BPE())
        core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        core.decoder = decoders.ByteLevel()
        extra = dict(initial_alphabet=pre_tokenizers.ByteLevel.alphabet())
    else:
        core = Tokenizer(models.BPE(byte_fallback=True))
        core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        core.decoder = decoders.Sequence(
            [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
        )
        extra = {}
    trainer = trainers.BpeTrainer(vocab_size=900, special_tokens=CONTROLS, show_progress=False, **extra)
    core.train_from_iterator(corpus(), trainer)
    spec = json.loads(core.to_str())
    if style == "pieces":
        vocab = spec["model"]["vocab"]
        vocab.update({f"<0x{byte:02X}>": len(vocab) + byte for byte in range(256)})
    return json.dumps(spec)


def make_tokenizer(style="bytes", bos=False, chat=CHAT, **options):
    """`style` is "bytes" (as GPT-2) or "pieces" (SentencePiece's scheme, as LLaMA 2)."""
    core = Tokenizer.from_str(trained(style))
    if bos:
        core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>", **options)
    tokenizer.chat_template = chat
    return tokenizer


def make_hf(architecture, seed=0, **changes):
    """Every parameter is random, so that a forgotten bias or norm weight shows."""
    torch.manual_seed(seed)
    common = dict(
        vocab_size=1200, max_position_embeddings=256, bos_token_id=0, eos_token_id=1, pad_token_id=1
    )
    options = {"model_type": architecture} | (ARCHITECTURES | MORE_ARCHITECTURES).get(architecture, {})
    if "text_config" in options:
        config = AutoConfig.for_model(**options | {"text_config": common | options["text_config"] | changes})
    else:
        config = AutoConfig.for_model(**common | options | changes)
    hf = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    with torch.no_grad():
        for parameter in hf.parameters():
            if parameter.ndim == 1:
                parameter.add_(0.2 * torch.randn_like(parameter))
            else:
                parameter.normal_(std=0.2)
        for name, buffer in hf.named_buffers():
            if name.endswith("layer_scalar"):  # Gemma 4's checkpoints hold it
                buffer.uniform_(0.5, 1.5)
    return hf


@functools.cache
def tiny_model(architecture="llama", style="bytes", bos=False):
    return rr.load_model(make_hf(architecture), tokenizer=make_tokenizer(style, bos))


def save_tiny(folder, architecture="llama", seed=0):
    make_hf(architecture, seed).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return str(folder)


def adopt(hf, **options):
    return rr.load_model(hf, tokenizer=make_tokenizer(), **options)


def hf_logits(hf, text):
    """[token, vocab], from the bare model, after a BOS."""
    with torch.no_grad():
        return (
            hf(torch.tensor([make_tokenizer()(f"<s>{text.removeprefix('<s>')}").input_ids])).logits[0].float()
        )


def assert_near(found, expected, tolerance=1e-4):
    """Relative to the whole, so that it can fail however small the values are."""
    found, expected = (torch.as_tensor(values).cpu().double() for values in (found, expected))
    assert found.shape == expected.shape and expected.norm() > 0
    assert (found - expected).norm() / expected.norm() < tolerance


def assert_far(found, other, distance=1e-2):
    assert (found - other).norm() / other.norm() > distance


def hf_blocks(hf):
    return hf_part(
        hf.base_model, "h", "layers", "blocks", "model.layers", "decoder.layers", "language_model.layers"
    )


def hf_part(block, *names):
    """The first of these dotted submodules that the block has."""
    modules = dict(block.named_modules())
    return next(modules[name] for name in names if name in modules)


def next_log_probabilities(hf, ids):
    """[token, vocab], from the bare model."""
    with torch.no_grad():
        return hf(torch.tensor([ids])).logits[0].float().log_softmax(-1)
