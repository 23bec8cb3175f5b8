"""Layouts, positions and openings."""

import pytest
import torch
from tiny import assert_near, hf_blocks, make_hf, make_tokenizer

import relrecall as rr

SENTENCE = dict(text="The Tay Bridge spans the Tay at Dundee.", subject="Tay Bridge", object="Dundee")


@pytest.mark.parametrize(
    ("layout", "position", "run"),
    [
        ("plain", "before-object", "The Tay Bridge spans the Tay at"),
        ("plain", "subject", "The Tay Bridge"),
        ("plain", "last", SENTENCE["text"]),
        ("Q: {masked}\nA: {text} So", "last", f"Q: The [_] spans the Tay at [_].\nA: {SENTENCE['text']} So"),
        ("{subject} lies at", "before-object", "Tay Bridge lies at"),
        ("{subject} lies at", "last", "Tay Bridge lies at"),
    ],
)
def test_each_layout_is_read_at_its_position_and_explained_exactly(model, layout, position, run, tmp_path):
    hf, seen = make_hf("llama"), []
    hf_blocks(hf)[2].self_attn.o_proj.register_forward_pre_hook(
        lambda module, args: seen.append(args[0][0, -1])
    )
    tokenizer = make_tokenizer()
    hf(torch.tensor([[tokenizer.bos_token_id, *tokenizer(run, add_special_tokens=False).input_ids]]))
    recall = rr.extract(model, [SENTENCE], layout=layout, position=position)
    assert_near(recall.features("z")[0, 2].flatten(), seen[0].detach())
    support = rr.extract(
        model,
        rr.load_examples("sample", order="subject-first", per_relation=3),
        layout=layout,
        position=position,
    )
    probe = rr.load(
        rr.fit_probe(support, probe="ridge", n_features=20, scannable=False).save(tmp_path), model=model
    )
    why = probe.explain(**SENTENCE)
    assert "".join(why.tokens) == tokenizer.bos_token + run and (why.gxa is None) == (
        position != "before-object"
    )
    assert (
        float(why.token_scores.sum()) == pytest.approx(why.contrast, rel=1e-3) == float(why.head_scores.sum())
    )
    assert list(why.probabilities.values()) == pytest.approx(
        list(probe.predict([SENTENCE]).probabilities.iloc[0]), abs=1e-4
    )


def test_mistakes_in_wording_are_named(model, recall):
    for options, message in (
        ({"layout": "{sentence}"}, "write your own"),
        ({"position": "first"}, "position"),
        ({"bos": 1}, "bos"),
    ):
        with pytest.raises(rr.RelrecallError, match=message):
            rr.extract(model, [SENTENCE], **options)
    with pytest.raises(rr.RelrecallError, match="order='subject-first'"):
        rr.extract(model, [SENTENCE | {"subject": "Dundee", "object": "Tay Bridge"}], layout="plain")
    plain = rr.extract(model, [SENTENCE], layout="plain")
    with pytest.warns(UserWarning, match="fitted on the fill-in-the-blanks layout.*applied to the plain"):
        rr.fit_probe(recall[::8], probe="ridge", n_features=5).predict(plain)
    with pytest.raises(rr.RelrecallError, match="no template"):
        rr.few_shot(recall, split_by="template")


@pytest.mark.parametrize("adds_bos", [False, True])
def test_plain_text_gets_a_bos_and_a_chat_template_decides_its_own_opening(adds_bos, tmp_path):
    tokenizer = make_tokenizer(bos=adds_bos)
    tokenizer.chat_template = "{% for turn in messages %}{{ turn.role }}: {{ turn.content }}\n{% endfor %}"
    model = rr.load_model(make_hf("llama"), tokenizer=tokenizer)
    examples = rr.load_examples("sample", order="subject-first", per_relation=2)
    for layout, has_bos in (("plain", True), ("fill-in-the-blanks", False)):
        recall = rr.extract(model, examples, features=["z"], layout=layout)
        assert (recall.prompts[0].token_ids[0] == tokenizer.bos_token_id) == has_bos
        probe = rr.load(rr.fit_probe(recall, scannable=False).save(tmp_path), model=model)
        assert len(probe.explain(examples[0]).tokens) == len(recall.prompts[0].token_ids)
