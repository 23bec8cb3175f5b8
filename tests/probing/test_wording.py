"""Layouts, positions and held-out templates."""

import pytest
import torch
from tiny import assert_near, hf_blocks, make_hf, make_tokenizer

import relrecall as rr
from relrecall.probing.evaluation.episodes import EpisodeSampler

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
    hf(torch.tensor([make_tokenizer()(run).input_ids]))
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
    assert "".join(why.tokens) == run and (why.gxa is None) == (position != "before-object")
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
    with pytest.warns(UserWarning, match="never sees it"):
        plain = rr.extract(model, [SENTENCE | {"subject": "Dundee", "object": "Tay Bridge"}], layout="plain")
    with pytest.warns(UserWarning, match="fitted on the fill-in-the-blanks layout.*applied to the plain"):
        rr.fit_probe(recall[::8], probe="ridge", n_features=5).predict(plain)
    with pytest.raises(rr.RelrecallError, match="no template"):
        rr.few_shot(recall, split_by="template")


@pytest.fixture(scope="module")
def of_facts(model):
    """Only a template's last word says anything, and no two relations share one."""
    words = {"a": ["in", "of", "the"], "b": ["was", "is", "by"], "c": ["and", "at", "on"]}
    rows = [
        {"subject": f"S{n}", "object": "O", "relation": relation} for relation in words for n in range(12)
    ]
    facts = rr.load_facts(
        rows, templates={relation: [f"[X] {word}" for word in own] for relation, own in words.items()}
    )
    return rr.extract(model, facts, layout="plain")


@pytest.mark.parametrize("split_by", ["template", "subject"])
def test_a_split_keeps_support_and_queries_apart_and_uses_all_of_them(of_facts, split_by):
    assert of_facts.examples[1].text == "S0 of O" and len(of_facts) == 108
    groups, asked = of_facts.to_frame()[split_by].to_numpy(), set()
    for episode in EpisodeSampler(of_facts, 3, 4, 6, 30, 0, split_by=split_by):
        assert not set(groups[episode.support.ravel()]) & set(groups[episode.query.ravel()])
        asked |= set(groups[episode.query.ravel()])
    assert asked == set(groups)
    with pytest.raises(rr.RelrecallError, match="do not split"):
        rr.few_shot(of_facts, n_way=2, n_query=34, k_shot=2, split_by=split_by)


def test_a_probe_that_wins_on_wording_fails_on_held_out_templates(of_facts):
    options = dict(n_way=3, k_shot=10, n_query=6, episodes=30, feature="z", probe="dense")
    assert (
        rr.few_shot(of_facts, **options).accuracy
        > rr.few_shot(of_facts, split_by="template", **options).accuracy + 0.3
    )


@pytest.fixture(scope="module")
def plain(model):
    return rr.extract(
        model, rr.load_examples("sample", order="subject-first", per_relation=4), layout="plain"
    )
