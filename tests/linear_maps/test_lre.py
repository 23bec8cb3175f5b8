"""Linear relational embeddings, against the authors' output and finite differences."""

import json

import pandas as pd
import pytest
import torch
from conftest import DATA, HOOKED, needs_data
from tiny import adopt, assert_near, hf_blocks, make_hf, make_tokenizer, tiny_model

import relrecall as rr
from relrecall.linear_maps.estimation import Training, apply_maps, inverse_changes
from relrecall.linear_maps.prompts import Demonstrated
from relrecall.models.model import runner_of
from relrecall.questions.framing import Framing

PAIRS = [("Oslo", "Norway"), ("Lima", "Peru")]


def facts_of(pairs, template="[X] is in"):
    return rr.load_facts(
        [dict(subject=subject, object=object_, relation="r") for subject, object_ in pairs],
        templates=template,
    )


def by_finite_differences(hf, text, subject_end, layer, step=1e-3):
    """The Jacobian, `s` and `z`, in float64."""
    tokenizer, seen = make_tokenizer(), []
    position = len(tokenizer(text[:subject_end]).input_ids) - 1

    def nudge(module, args, state):
        seen.append(state[0, position].clone())
        state[:, position] += step * torch.cat([torch.zeros(1, 32), torch.eye(32), -torch.eye(32)])

    blocks = hf_blocks(hf)
    with (
        torch.no_grad(),
        blocks[layer].register_forward_hook(nudge),
        blocks[-1].register_forward_hook(lambda module, args, state: seen.append(state[:, -1])),
    ):
        hf(torch.tensor([tokenizer(text).input_ids] * 65))
    s, (z, ups, downs) = seen[0], seen[1].split([1, 32, 32])
    return ((ups - downs) / (2 * step)).T, s, z[0]


@pytest.mark.parametrize("architecture", ["gpt2", "llama"])
def test_the_map_equals_finite_differences(architecture):
    hf = make_hf(architecture).double()
    texts = ["<s>Lima is in Peru\nOslo is in", "<s>Oslo is in Norway\nLima is in"]
    for layer in (0, 1):
        parts = [by_finite_differences(hf, text, -len(" is in"), layer, 1e-2) for text in texts]
        lre = rr.fit_lre(
            tiny_model(architecture), facts_of(PAIRS), layer=layer, memory_budget=3e5 if layer else 2e9
        )
        assert_near(lre.weight, sum(jacobian for jacobian, _, _ in parts) / 2, 2e-3)
        assert_near(lre.bias, sum(z - jacobian @ s for jacobian, s, z in parts) / 2, 2e-3)


@pytest.mark.parametrize("architecture", ["gpt2", "llama"])
def test_forward_products_equal_one_backward_sweep(architecture):
    training = Training(
        Demonstrated(runner_of(tiny_model(architecture)), Framing(True), "[X] is in"), facts_of(PAIRS), 2e9
    )
    subjects, maps = torch.randn(4, 3, 32, generator=torch.Generator().manual_seed(0)), training.maps([0, 1])
    assert_near(maps.weight[1], training.maps([1]).weight[0])
    if not HOOKED:
        training.maps = None
    products, bias = training.applied([0, 1], subjects)
    assert_near(products, apply_maps(maps, [0, 1], subjects))
    assert_near(bias, maps.bias)


def test_edits_hooks_and_half_precision_give_the_same_map(model):
    vector = torch.linspace(-1, 1, 32)
    declared, hooked = (
        model.with_edits(edit)
        for edit in (rr.Steer(1, vector), rr.Hook("blocks.1.hook_resid_post", lambda state: state + vector))
    )
    assert_near(*(rr.fit_lre(each, facts_of(PAIRS), layer=0).weight for each in (declared, hooked)))
    half, widened = (
        adopt(make_hf("llama").bfloat16(), compute_dtype="float32"),
        adopt(make_hf("llama").bfloat16().float()),
    )
    with torch.inference_mode():
        assert_near(*(rr.fit_lre(each, facts_of(PAIRS), layer=0).weight for each in (half, widened)), 1e-3)


@pytest.fixture(scope="module")
def capitals(gpt2):
    if HOOKED:
        pytest.skip("without a cached prefix this takes minutes, and the tiny models cover it")
    pairs = [
        ("France", "Paris"),
        ("Japan", "Tokyo"),
        ("Egypt", "Cairo"),
        ("Russia", "Moscow"),
        ("South Korea", "Seoul"),
    ]
    return rr.fit_lre(gpt2, facts_of(pairs, "The capital of {} is"), layer=5, beta=2.25)


def test_gpt2s_map_has_the_figures_of_the_authors_code(capitals):
    weight, (germany, italy) = capitals.weight, capitals.predict(["Germany", "Italy"]).itertuples()
    assert torch.stack([weight.norm(), weight.trace(), capitals.bias.norm()]).tolist() == pytest.approx(
        [25.789, 85.822, 417.15], rel=1e-3
    )
    assert (germany.prediction, italy.prediction) == (" Berlin", " Naples")
    assert (germany.probability, italy.probability) == pytest.approx((0.4547, 0.6662), abs=1e-3)


@needs_data
def test_gpt2s_map_equals_the_authors(capitals):
    lre, (case,) = capitals, json.loads((DATA.parent / "expected/lre_gpt2.json").read_text())["cases"]
    assert (float(lre.weight.norm()), float(lre.weight.trace()), float(lre.bias.norm())) == pytest.approx(
        (case["weight_norm"], case["weight_trace"], case["bias_norm"]), rel=1e-3
    )
    for found, key in (
        (lre.weight[0, :8], "weight_row_0"),
        (lre.bias[:8], "bias"),
        (lre.summary()["singular_values"], "singular_values"),
    ):
        assert_near(found, case[key], 1e-3)
    predicted = lre.predict(list(case["predictions"]), top=3)
    words, chances = zip(*(pair for three in case["predictions"].values() for pair in three), strict=True)
    assert tuple(predicted["prediction"]) == words and tuple(predicted["probability"]) == pytest.approx(
        chances, abs=1e-3
    )


def test_a_maps_edit_changes_one_subjects_object_in_other_analyses(capitals, gpt2):
    edited = gpt2.with_edits(capitals.steer("Spain", to="Tokyo"))
    opening = "The capital of Greece is Athens\nThe capital of"
    assert rr.logit_lens(edited, f"{opening} Spain is").facts["prediction"][0] == " Tokyo"
    assert rr.logit_lens(edited, f"{opening} Germany is").facts["prediction"][0] == " Berlin"


def test_the_lens_at_the_subject_is_the_prediction_and_a_saved_map_knows_its_model(model, tmp_path):
    lre = rr.fit_lre(model, facts_of(PAIRS), layer=1, beta=3)
    loaded = rr.load(lre.save(tmp_path), model=model)
    text = "Oslo is in Norway\nLima is in Peru\nRiga"
    cells = loaded.lens(text).cells.set_index(["layer", "position"])
    (predicted,) = lre.predict("Riga").itertuples()
    assert (cells.loc[1]["prediction"].iloc[-1], cells.loc[1]["probability"].iloc[-1]) == (
        predicted.prediction,
        pytest.approx(predicted.probability, rel=1e-3),
    )
    expected = (
        model.unembed(3 * model.activations(f"<s>{text}", "resid") @ lre.weight.T + lre.bias)
        .softmax(-1)
        .amax(-1)
    )
    assert_near(cells["probability"].unstack().to_numpy(copy=True), expected, 1e-3)
    with pytest.raises(rr.RelrecallError, match="not the ones it saw"):
        rr.load(tmp_path, model=adopt(make_hf("llama", seed=1)))


def test_the_low_rank_inverse_equals_torchs():
    weight, wanted = torch.randn(2, 8, 8, generator=torch.Generator().manual_seed(0))
    values = torch.linalg.svdvals(weight)
    expected = [wanted @ torch.linalg.pinv(weight, atol=cut).T for cut in (float(values[2:4].mean()), 0)]
    assert_near(inverse_changes(weight, [3, 8], wanted), torch.stack(expected), 1e-3)


def test_an_evaluation_equals_refitting_each_draw_and_lists_what_it_cannot_score(model, copying, monkeypatch):
    trained, maps = [], Training.__init__
    monkeypatch.setattr(
        Training,
        "__init__",
        lambda self, prompts, facts, budget: trained.append(facts) or maps(self, prompts, facts, budget),
    )
    copier, facts = copying
    scores = rr.evaluate_lre(copier, facts, n_train=3, draws=2, ranks=[2, 48], cache=False)
    assert list(scores.relations["status"]) == ["scored", "too few known facts"] and scores.relations[
        "faithfulness"
    ].isna().tolist() == [False, True]
    linear = scores.relations.iloc[0]
    assert linear["faithfulness"] > 0.9 > 0.4 > linear["most_common"] and linear["causality"] > 0.9
    assert list(scores.trials["rank"]) == [48, 48]
    for trial, training in zip(scores.trials.itertuples(), trained[:2], strict=True):
        tested = scores.facts[scores.facts["draw"] == trial.draw]
        lre = rr.fit_lre(
            copier, list(training), template=facts.templates["copy"][0], layer=trial.layer, beta=trial.beta
        )
        assert list(lre.predict(tested["subject"])["prediction"]) == list(tested["prediction"])
        assert (
            not {fact.subject for fact in training} & set(tested["subject"])
            and len(tested) <= (linear["known"] - 2) // 2
        )
    quick = rr.evaluate_lre(copier, facts, n_train=3, draws=2, causality=False, cache=False)
    pd.testing.assert_frame_equal(quick.facts, scores.facts.drop(columns="causality"))
    assert "Settings" in rr.evaluate_lre(model, facts_of(PAIRS))._repr_html_()


def test_a_relation_whose_known_facts_share_one_object_is_not_scored(copying):
    copier, facts = copying
    last = facts[0].subject
    rows = [rr.Fact(f"{fact.subject} {last}", last, "copy") for fact in facts[1:]]
    scores = rr.evaluate_lre(copier, rr.load_facts(rows, templates="a [X] is"), n_train=3, cache=False)
    (relation,) = scores.relations.itertuples()
    assert (relation.known, relation.status) == (31, "known facts share one object") and scores.facts.empty


@pytest.mark.parametrize(
    ("facts", "options", "message"),
    [
        (lambda: facts_of(PAIRS[:1]), {}, "two training facts"),
        (lambda: "sample", {}, "one relation"),
        (
            lambda: [rr.Fact(subject, object_, "", "Riga is in") for subject, object_ in PAIRS],
            {},
            "'Oslo' is not in",
        ),
        (lambda: facts_of(PAIRS), {"template": "It is in"}, "hold the subject"),
        (lambda: facts_of(PAIRS), {"layer": 2}, "from 0 to 1"),
        (lambda: facts_of(PAIRS), {"layer": -1}, "at least 0"),
        (lambda: facts_of(PAIRS), {"beta": 0}, "positive"),
        (lambda: facts_of(PAIRS), {"memory_budget": 10}, "Raise memory_budget"),
    ],
)
def test_bad_input_is_named(model, facts, options, message):
    with pytest.raises(rr.RelrecallError, match=message):
        rr.fit_lre(model, facts(), **{"layer": 0} | options)


def test_a_relation_that_a_constant_guess_gets_right_is_also_left_out_of_the_mean():
    shares = {"guessed": (1.0, 0.97), "first": (0.5, 0.2), "second": (0.25, 0.1)}
    facts = pd.DataFrame(
        {
            "relation": name,
            "draw": 0,
            "subject": n,
            "faithfulness": n < 100 * own,
            "most_common": n < 100 * guess,
        }
        for name, (own, guess) in shares.items()
        for n in range(100)
    )
    relations = facts.groupby("relation", as_index=False).mean().assign(status="scored")
    scores = rr.LREScores(relations=relations, facts=facts, trials=pd.DataFrame(), layers=pd.DataFrame())
    means = scores.intervals.query("metric == 'faithfulness'").set_index("relation")["value"]
    assert means["mean over relations"] == pytest.approx(1.75 / 3)
    assert means["mean over relations with varied objects"] == pytest.approx(0.375)


def test_steering_to_what_is_both_a_subject_and_an_object_needs_a_fact(model):
    lre = rr.fit_lre(model, facts_of([("Peru", "Chile"), ("Chile", "Bolivia")]), layer=1)
    with pytest.raises(rr.RelrecallError, match="both a subject and an object"):
        lre.steer("Mali", to="Chile")
    for fact, name in zip(lre.training, ("Peru", "Bolivia"), strict=True):
        assert_near(lre.steer("Mali", to=fact).vector, lre.steer("Mali", to=name).vector)
