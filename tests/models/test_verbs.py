"""A model's public verbs, against the bare Hugging Face model."""

import pytest
import torch
from tiny import ARCHITECTURES, assert_near, hf_blocks, hf_logits, make_hf, make_tokenizer, tiny_model

import relrecall as rr

TEXTS = ["Lisbon is the capital of", "Oslo", "In May the", "Lisbon is the capital in"]


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_each_verb_equals_hugging_face(architecture):
    model, hf, tokenizer = tiny_model(architecture), make_hf(architecture), make_tokenizer()
    answers = zip(
        TEXTS,
        model.logits(TEXTS),
        model.activations(TEXTS, "resid"),
        model.activations(TEXTS, "pattern"),
        model.generate(TEXTS, max_new_tokens=6),
        strict=True,
    )
    for text, logits, residuals, patterns, continuation in answers:
        ids = torch.tensor([tokenizer(f"<s>{text}").input_ids])
        expected = hf(ids, output_hidden_states=True, output_attentions=True)
        assert_near(logits, expected.logits[0])
        assert_near(residuals[:-1], torch.cat(expected.hidden_states[1:-1]))
        assert_near(patterns, torch.cat(expected.attentions))
        assert_near(model.unembed(residuals)[-1], expected.logits[0])
        generated = hf.generate(ids, max_new_tokens=6, do_sample=False)[0, ids.shape[1] :]
        assert continuation == tokenizer.decode(generated, skip_special_tokens=True)


def test_one_text_one_layer_and_one_token(model):
    hf, seen = make_hf("llama"), []
    hf_blocks(hf)[1].self_attn.o_proj.register_forward_pre_hook(lambda module, args: seen.append(args[0][0]))
    logits = hf_logits(hf, TEXTS[0])
    z = seen[0].view(-1, 4, 8)
    assert_near(model.activations(TEXTS[0], "z")[1], z)
    assert_near(model.activations(TEXTS[0], "z", layer=-2), z)
    assert_near(model.activations(TEXTS[0], "blocks.1.attn.hook_z"), z)
    assert_near(model.logits(TEXTS[0], last=True), logits[-1])
    assert_near(model.unembed(model.activations(TEXTS[0], "resid")[-1, -1]), logits[-1])


def test_edits_are_in_force_at_every_step_of_generation(model):
    hf, tokenizer, vector = make_hf("llama"), make_tokenizer(), torch.linspace(-3, 3, 32)
    hf_blocks(hf)[0].register_forward_hook(lambda module, args, state: state + vector)
    ids = torch.tensor([tokenizer(f"<s>{TEXTS[0]}").input_ids])
    expected = tokenizer.decode(hf.generate(ids, max_new_tokens=8, do_sample=False)[0, ids.shape[1] :])
    assert model.generate(TEXTS[0], 8) != expected
    for edit in (rr.Steer(0, vector), rr.Hook("blocks.0.hook_resid_post", lambda state: state + vector)):
        assert model.with_edits(edit).generate(TEXTS[0], 8) == expected


def test_facts_and_examples_are_texts(model):
    facts, examples = rr.load_facts("sample")[:2], rr.load_examples("sample")[:2]
    assert_near(model.logits(facts)[1], model.logits(facts.prompts()[1]))
    assert_near(model.logits(examples)[1], model.logits(examples[1].text))
    assert model.logits([]) == []


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda model: model.logits(""), "empty"),
        (lambda model: model.logits([1, 2]), "not a int"),
        (lambda model: model.activations("Oslo", "zz"), "from: resid_pre"),
        (lambda model: model.activations("Oslo", "z", layer=3), "no layer 3"),
        (lambda model: model.unembed(torch.ones(3)), "d_model = 32"),
        (lambda model: model.generate("Oslo", 300), "limit on this model is 256"),
    ],
)
def test_a_mistake_is_named(model, use, message):
    with pytest.raises(rr.RelrecallError, match=message):
        use(model)
