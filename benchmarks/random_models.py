"""Random models of any size, with a tokenizer. Nothing is downloaded."""

import functools
import json
from typing import Any

import torch
from tokenizers import ByteLevelBPETokenizer, Tokenizer
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

import relrecall as rr

_TINY = {"vocab_size": 1500, "initializer_range": 0.2}
_LLAMA_3 = {"model_type": "llama", "vocab_size": 128256, "num_attention_heads": 32, "num_key_value_heads": 8}
TINY_GPT2 = {"model_type": "gpt2", "n_embd": 32, "n_layer": 3, "n_head": 4} | _TINY
TINY_LLAMA = {
    "model_type": "llama",
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
} | _TINY
GPT2_SMALL = {"model_type": "gpt2"}
SMALL_LLAMA = _LLAMA_3 | {"hidden_size": 1024, "intermediate_size": 3584, "num_hidden_layers": 4}
LLAMA_8B = _LLAMA_3 | {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}


@functools.cache
def make_tokenizer(size: int = 0) -> Any:
    """Up to `size`, it is filled with words that no text is split into, so that any prediction can be read."""
    core = ByteLevelBPETokenizer()
    instruction = "System: You are a helpful assistant. User: Fill in the blanks in the following text: [_] "
    instruction += "Provide only the completed text as your answer."
    texts = [example.text for example in rr.load_examples("sample")] + [instruction] * 9
    core.train_from_iterator(texts, 1500, special_tokens=["<s>", "</s>"], show_progress=False)
    spec = json.loads(core.to_str())
    vocabulary = spec["model"]["vocab"]
    vocabulary |= {f"Ġword{token}": token for token in range(len(vocabulary), size)}
    filled = Tokenizer.from_str(json.dumps(spec))
    return PreTrainedTokenizerFast(tokenizer_object=filled, bos_token="<s>", eos_token="</s>")


def random_model(sizes: dict[str, Any], dtype: torch.dtype = torch.float32) -> Any:
    torch.manual_seed(0)
    config = AutoConfig.for_model(**sizes, bos_token_id=0, eos_token_id=1)
    return AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def llama_of_one_block(sizes: dict[str, Any], dtype: torch.dtype) -> Any:
    """Every layer has the same weights: the arithmetic of the whole model, in a fraction of its memory."""
    small = random_model(sizes | {"num_hidden_layers": 1, "tie_word_embeddings": True}, dtype)
    with torch.device("meta"):
        whole = random_model(sizes, dtype)
    for name in ("embed_tokens", "norm", "rotary_emb"):
        setattr(whole.model, name, getattr(small.model, name))
    whole.lm_head = small.lm_head
    for block in whole.model.layers:
        for name, weight in small.model.layers[0].named_parameters():
            block.get_submodule(name.removesuffix(".weight")).weight = weight
    return whole
