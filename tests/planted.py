"""Activations with a known answer."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from tiny import adopt, make_hf, make_tokenizer

import relrecall as rr
from relrecall.probing.activations.store import Store
from relrecall.runs.shards import write_shard

LAYER, HEAD = 1, 2
CIRCUITS = {"near": {(1, 0), (1, 2)}, "also near": {(1, 0), (1, 2)}, "far": {(2, 1), (2, 3)}}


def stored_z(recall):
    return recall._extraction.store.read(["z"], torch.device("cpu"))["z"]


def plant(recall, z, stem):
    locations = write_shard(Path(f"{stem}.safetensors"), [str(row) for row in range(len(z))], z)
    store = Store({"z": tuple(locations)}, {"z": tuple(z.shape[1:])})
    return replace(recall, _extraction=replace(recall._extraction, store=store))


def copying_weights():
    """A model whose answer is the token before the last, so that "[X] is" has a linear map."""
    hf = make_hf("gpt2", n_embd=64, n_layer=2, n_head=1, tie_word_embeddings=False, layer_norm_epsilon=1e6)
    body = hf.transformer
    with torch.no_grad():
        for weight in hf.parameters():
            weight.zero_()
        for norm in (body.h[1].ln_1, body.ln_f):
            norm.weight.fill_(1e3)  # with that epsilon, a norm only centres
        words = torch.nn.functional.normalize(torch.randn(1200, 48), dim=1)
        body.wte.weight[:, :48] = hf.lm_head.weight[:, :48] = words - words.mean(1, keepdim=True)
        angles = torch.arange(257)[:, None] * torch.tensor([2.0, 0.9, 0.23, 0.02])
        waves = torch.cat([angles.cos(), angles.sin()], dim=1)
        body.wpe.weight[:, 48:] = torch.cat([waves[1:], -waves[1:]], dim=1)
        query, key, value = body.h[1].attn.c_attn.weight.split(64, dim=1)
        query[48:56, :8] = 300 * torch.linalg.lstsq(waves[1:], waves[:-1]).solution  # one position back
        key[48:56, :8] = torch.eye(8)
        value[:48, :48] = body.h[1].attn.c_proj.weight[:48, :48] = 3 * torch.eye(48)
    return hf


def copying_model():
    """With facts that it knows, and facts that it does not."""
    tokenizer = make_tokenizer()
    words = [
        word for token in range(300, 900) if re.fullmatch(" [a-zA-Z]{3,}", word := tokenizer.decode(token))
    ]
    rows = [dict(subject=word.strip(), object=word.strip(), relation="copy") for word in words[:16]]
    rows += [dict(subject=word.strip(), object="Peru", relation="other") for word in words[16:32]]
    return adopt(copying_weights()), rr.load_facts(
        rows, templates=dict.fromkeys(("copy", "other"), "a [X] is")
    )


def one_token_words():
    """By token."""
    texts = make_tokenizer().batch_decode([[token] for token in range(900)])
    return {token: text.strip() for token, text in enumerate(texts) if re.fullmatch(" [a-zA-Z]{4,}", text)}


def circuit_model():
    """Two heads each move half of the word before the last, and two others of the word before that. With its facts.

    A word that is moved is unembedded as another, so no object stands in its subject.
    """
    hf = make_hf("gpt2", n_embd=128, n_layer=3, n_head=4, tie_word_embeddings=False)
    body, words = hf.transformer, dict(list(one_token_words().items())[:36])
    with torch.no_grad():
        for weight in hf.parameters():
            weight.mul_(0.01 * (weight.ndim == 2))  # so that all other heads do a little
        for norm in (*(block.ln_1 for block in body.h), body.ln_f):
            norm.weight[:126] = 100
        body.wpe.weight[:, 126:] = torch.tensor([800, -800])  # these fix the scale, so a norm only centres
        codes = torch.nn.functional.normalize(torch.randn(len(words), 48), dim=1)
        codes -= codes.mean(1, keepdim=True)
        body.wte.weight[list(words), :48] = codes
        hf.lm_head.weight[list(words), 64:112] = codes.roll(-3, 0)
        body.wpe.weight[:16, 48:64] = torch.eye(16)
        for back, heads in ((1, CIRCUITS["near"]), (2, CIRCUITS["far"])):
            for half, (layer, head) in zip((0, 24), sorted(heads), strict=True):
                attention, unit = body.h[layer].attn, 32 * head
                query, key, value = attention.c_attn.weight.split(128, dim=1)
                query[48:64, unit : unit + 16] = 100 * torch.eye(16).roll(-back, 1)
                key[48:64, unit : unit + 16] = torch.eye(16)
                value[half : half + 24, unit : unit + 24] = 3 * torch.eye(24)
                attention.c_proj.weight[unit : unit + 24, 64 + half : 88 + half] = 3 * torch.eye(24)
    names = list(words.values())
    rows = [
        dict(subject=name, object=names[names.index(name) - 3], relation=relation)
        for relation, own in zip(CIRCUITS, (names[:16], names[8:24], names[24:]), strict=True)
        for name in own
    ]
    templates = {"near": "a [X] is", "also near": "in a [X] of", "far": "a [X] is in"}
    return adopt(hf), rr.load_facts(rows, templates=templates)


def favoured_facts(model, relations, count=10):
    """Facts whose object is the word that their subject favours most, so that a random model's heads matter."""
    words = one_token_words()
    names, facts = list(words.values()), []
    for relation, ending in zip(relations, ("is in", "was"), strict=False):
        prompts = {subject: f"{subject} {ending}" for subject in names[:count]}
        logits = torch.stack(
            [model.logits(text, last=True, bos=True)[list(words)] for text in prompts.values()]
        )
        for subject, best in zip(prompts, (logits - logits.mean(0)).argmax(1).tolist(), strict=True):
            facts.append(rr.Fact(subject, names[best], relation, prompts[subject]))
    return rr.load_facts(facts)


def signal_in_one_head(recall, strength):
    """Noise everywhere, and each relation's own direction in one head."""
    _, labels = np.unique([example.relation for example in recall.examples], return_inverse=True)
    z = torch.randn(stored_z(recall).shape, generator=torch.Generator().manual_seed(0))
    z[:, LAYER, HEAD] = 0.25 * z[:, LAYER, HEAD] + strength * torch.eye(8)[labels]
    return z
