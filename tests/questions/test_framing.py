"""BOS, chats and mentions."""

import numpy as np
import pytest
import torch
from tiny import assert_near, make_hf, make_tokenizer, tiny_model

import relrecall as rr

CHAT = "<s><|user|>user\nWhere is Oslo?<|end|>\n"


def chance(text, target):
    ids = make_tokenizer()(text).input_ids
    return float(make_hf("llama")(torch.tensor([ids])).logits[0, -1].detach().softmax(0)[target])


@pytest.mark.parametrize(
    ("adds_one", "bos", "opening"),
    [(False, None, ""), (False, True, "<s>"), (True, None, "<s>"), (True, False, ""), (True, True, "<s>")],
)
def test_bos(adds_one, bos, opening):
    model = tiny_model(bos=adds_one)
    result = rr.trace(model, "Oslo is in", subject="Oslo", target=[7], bos=bos, swap=["Aslo"])
    assert "".join(result.tokens) == f"{opening}Oslo is in" and result.settings["bos"] == bool(opening)
    assert result.p_clean == pytest.approx(chance(f"{opening}Oslo is in", 7), rel=1e-4)
    assert result.p_corrupted == pytest.approx(chance(f"{opening}Aslo is in", 7), rel=1e-4)
    assert ("with BOS" if opening else "without BOS") in result._repr_html_()
    facts = [rr.Fact("Oslo", "in", "", "Oslo is in")]
    studied = rr.trace_facts(model, facts, kinds=[], bos=bos).facts["p_clean"][0]
    assert studied == pytest.approx(
        chance(f"{opening}Oslo is in", make_tokenizer()(" in").input_ids[0]), rel=1e-4
    )


def test_a_chat_goes_through_the_template_and_all_mentions_are_corrupted(model):
    asked = rr.trace(model, "Where is Oslo?", subject="Oslo", chat=True, target=[7])
    opened = f"{CHAT}<|user|>assistant\n"
    assert asked.prompt == opened and asked.p_clean == pytest.approx(chance(opened, 7), rel=1e-4)
    options = dict(subject="Oslo", occurrence="all", target=[7], kind="mlp", subject_only=True)
    messages = [{"role": "user", "content": "Where is Oslo?"}, {"role": "assistant", "content": "Oslo is in"}]
    fast, plain = (
        rr.trace(model, messages, **options),
        rr.trace(model, "Oslo is in", chat="Where is Oslo?", fast=False, **options),
    )
    text = f"{CHAT}<|user|>assistant\nOslo is in"
    assert (
        fast.prompt == plain.prompt == text and "".join(fast.tokens[row] for row in fast.rows) == " OsloOslo"
    )
    assert_near(fast.restored_samples, plain.restored_samples)
    assert (
        rr.similarity(fast, plain) == pytest.approx(1)
        and fast.settings["chat"]
        and "all mentions" in fast._repr_html_()
    )
    swapped = rr.trace(model, messages, swap=["Aslo"], **options)
    assert swapped.p_corrupted == pytest.approx(chance(text.replace("Oslo", "Aslo"), 7), rel=1e-4)


def test_a_chats_own_words_are_no_mention_and_a_users_control_text_stays_text(model):
    result = rr.trace(model, "The user said <|end|> so", subject="user", chat=True, samples=1)
    assert (
        "".join(result.tokens[: result.subject_range[0]]).rstrip().endswith("The")
        and result.tokens.count("<|end|>") == 1
    )
    with pytest.raises(rr.RelrecallError, match="no chat template"):
        rr.trace(
            rr.load_model(make_hf("llama"), tokenizer=make_tokenizer(chat=None)),
            "Oslo is",
            subject="Oslo",
            chat=True,
        )


def test_a_framed_study_is_cached_apart_and_repaired_as_it_ran(model):
    facts = rr.load_facts("sample", per_relation=1)
    plain, framed = (
        rr.consistency(model, facts, threshold=-1, samples=1, **options)
        for options in ({}, {"bos": True, "chat": "Go on."})
    )
    assert not np.allclose(plain.pairs["base_p_clean"][0], framed.pairs["base_p_clean"][0])
    assert rr.repair(model, framed, limit=1).settings["chat"] == "Go on."


@pytest.mark.parametrize("adds_one", [False, True])
def test_a_chat_template_decides_its_own_opening(adds_one):
    tokenizer = make_tokenizer(
        bos=adds_one, chat="{% for m in messages %}{{ m.role }}:\n{{ m.content }}\n{% endfor %}"
    )
    model = rr.load_model(make_hf("llama"), tokenizer=tokenizer)
    for options, opening in (({}, ""), ({"bos": True}, "<s>")):
        result = rr.direct_effects(model, "Hello", chat=True, **options)
        assert "".join(result.tokens).startswith(f"{opening}user:") and result.settings["bos"] == bool(
            opening
        )


@pytest.mark.parametrize("framing", [{}, {"bos": False}, {"bos": "</s>"}])
def test_the_models_tokenizer_gives_what_the_verbs_run_and_is_called_as_a_hugging_face_one(model, framing):
    model, texts = model.with_framing(**framing), ["Oslo is in", "Lima"]
    batch = model.tokenizer(texts, return_tensors="pt", padding=True)
    assert batch["input_ids"][0].tolist() == list(model.tokenizer.encode(texts[0]).ids)
    assert_near(make_hf("llama")(batch["input_ids"]).logits[0].detach(), model.logits(texts[0]))
    assert model.tokenizer.batch_decode(batch["input_ids"], skip_special_tokens=True) == texts
    assert model.tokenizer.decode(batch["input_ids"][0], skip_special_tokens=True) == texts[0]
    assert model.tokenizer(" in", add_special_tokens=False).input_ids == make_tokenizer()(" in").input_ids


def test_what_is_set_on_the_tokenizer_holds():
    model = rr.load_model(make_hf("llama"), tokenizer=make_tokenizer())
    model.tokenizer.padding_side = "left"
    assert model.tokenizer(["Oslo is in", "a"], padding=True).attention_mask[1][0] == 0
