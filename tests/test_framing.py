"""BOS, chats and repeated subjects in traces; layouts, positions and splits in probes."""

import numpy as np
import pytest
import torch
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import check_estimator
from tiny import assert_near, hf_blocks, make_hf, make_tokenizer, tiny_model

import relrecall as rr
from relrecall.probing.evaluation.episodes import EpisodeSampler

SENTENCE = dict(text="The Tay Bridge spans the Tay at Dundee.", subject="Tay Bridge", object="Dundee")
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
    assert asked.prompt == CHAT and asked.p_clean == pytest.approx(chance(CHAT, 7), rel=1e-4)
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


@pytest.mark.parametrize("feature", ["att_h", "mlp_h"])
def test_a_scan_equals_predicting_at_each_token(model, plain, feature, passes, tmp_path):
    probe = rr.load(
        rr.fit_probe(plain, feature=feature, probe="ridge", n_features=20).save(tmp_path), model=model
    )
    passes.clear()
    scan = probe.scan("Oslo is in the north", look_ahead=False)
    assert sum(len(ids[0]) == len(scan.readings) for ids in passes) == 1
    for prefix, object_ in (("Oslo is", "in"), ("Oslo is in the", "north")):
        expected = probe.predict(
            [dict(text=f"{prefix} {object_}", subject="Oslo", object=object_)]
        ).probabilities
        last = len(model.tokenizer.encode(prefix).ids) - 1
        assert list(scan.probabilities.iloc[last]) == pytest.approx(list(expected.iloc[0]), abs=1e-4)
        assert scan.readings["p_here"][last] == pytest.approx(
            probe.scan(prefix).readings["p_here"][last], abs=1e-4
        )


def test_a_scan_finds_a_planted_cue_and_says_none_elsewhere(model):
    generator, fillers = np.random.default_rng(0), ["the", "a", "was", "is", "and"]

    def sentence(cue):
        return " ".join(
            [
                "Ann",
                *generator.choice(fillers, generator.integers(1, 5)),
                cue,
                "Bo",
                *generator.choice(fillers, 2),
            ]
        )

    rows = [
        dict(text=sentence(cue), subject="Ann", object="Bo", relation=cue)
        for cue in ("in", "of")
        for _ in range(40)
    ]
    probe = rr.fit_probe(rr.extract(model, rows, layout="plain"), feature="z", probe="dense")
    scans = probe.scan([sentence(cue) for cue in ("in", "of") * 10])
    found = [[(row.token, row.reading) for row in scan.readings.dropna().itertuples()] for scan in scans]
    assert (
        np.mean(
            [readings == [(f" {cue}", cue)] for readings, cue in zip(found, ("in", "of") * 10, strict=True)]
        )
        >= 0.8
    )
    written = probe.scan("Ann was", generate=3)
    assert written.text == "Ann was" + model.generate("Ann was", 3) and written.readings["generated"].any()


def test_a_scan_needs_a_plain_probe(recall):
    with pytest.raises(rr.RelrecallError, match="layout='plain'"):
        rr.fit_probe(recall[::8], probe="ridge", n_features=5).scan("Oslo is")


@pytest.mark.parametrize("probe", ["adam-scaled", "ridge", "focus", "dense", "dense-focus"])
def test_the_estimators_equal_fit_probe(recall, probe):
    support, x = recall[::4], recall.features()
    expected = rr.fit_probe(support, probe=probe, n_features=20).predict(recall).probabilities
    estimators = [rr.ProbeClassifier(probe, n_features=20)]
    if probe in ("adam-scaled", "ridge"):
        estimators.append(make_pipeline(rr.FeatureSelector(20), rr.ProbeClassifier(probe)))
    for estimator in estimators:
        np.testing.assert_allclose(
            estimator.fit(x[::4], support.labels).predict_proba(x), expected, atol=1e-3
        )


def test_cross_validation_finds_a_planted_signal(signal):
    pipeline = make_pipeline(rr.FeatureSelector(10), rr.ProbeClassifier())
    assert cross_val_score(pipeline, signal.features(), signal.labels, cv=3).min() > 0.95


@pytest.mark.filterwarnings("ignore")
def test_scikit_learns_own_checks_pass():
    for estimator in (rr.FeatureSelector(1), rr.ProbeClassifier()):
        assert check_estimator(estimator)
