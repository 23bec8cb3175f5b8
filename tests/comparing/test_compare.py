"""Paired comparisons, against scipy's paired test and by simulation."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import ROOT
from scipy import stats
from tiny import adopt, make_hf

import relrecall as rr
from relrecall.cli import main
from relrecall.results.intervals import paired_mean
from relrecall.results.matching import matching_rows
from relrecall.results.pairing import Measures, pair
from relrecall.results.pooling import Pooled, pooled_difference

FACTS = rr.load_facts("sample", per_relation=2)


@pytest.fixture(scope="module")
def edited(model):
    return model.with_edits(rr.Ablate(mlps=[0]))


def mean_curve(knockout, group):
    clean = knockout.facts["p_clean"].to_numpy()[:, None]
    return (clean * (1 + knockout.changes[group].double().numpy())).mean(0) / clean.mean() - 1


def test_facts_are_paired_in_any_order_and_the_rest_is_counted(model, edited):
    before = rr.direct_effects(model, FACTS[:-1])
    result = rr.compare({"before": before, "after": rr.direct_effects(edited, FACTS[:1:-1])})
    old, new = (rr.direct_effects(each, FACTS[2:-1]).facts["logit"] for each in (model, edited))
    row = result.differences.set_index("measure").loc["logit"]
    assert (row["low"], row["high"]) == pytest.approx(
        stats.ttest_rel(new, old).confidence_interval(), rel=1e-4
    )
    assert (row["difference"], row["count"]) == (pytest.approx((new - old).mean(), rel=1e-4), len(FACTS) - 3)
    assert result.unpaired == {"before": 2, "after": 1} and set(result.own_settings["after"]) == {
        "edits",
        "relations",
    }
    assert result.most_changed(1)["subject"].item() == FACTS[2 + (new - old).abs().idxmax()].subject


@pytest.mark.parametrize(
    ("analysis", "measure", "of_facts"),
    [
        (rr.knowledge, "probability", lambda result: result.prompts.query("paraphrase == 0")["probability"]),
        (
            rr.knockout,
            "blocking last, mean change over layers",
            lambda result: mean_curve(result, "last").mean(),
        ),
        (rr.logit_lens, "probability of what is read", lambda result: result.facts["probability"]),
        (rr.conflict, "logit difference", lambda result: result.facts["logit_diff"]),
        (
            lambda model, facts: rr.trace_facts(model, facts[:3], kinds=["mlp"], threshold=-1, samples=1),
            "mlp: effect in probability at the subject, mean over layers",
            lambda result: result.effects["noise", "mlp"][:, 2].mean(1),
        ),
        (
            lambda model, facts: rr.dissect(model, facts[:2], threshold=-1, samples=1),
            "logit by heads",
            lambda result: result.direct_effects.facts["heads"],
        ),
    ],
)
def test_each_kind_is_compared_across_depths(model, analysis, measure, of_facts):
    first, second = (analysis(each, FACTS) for each in (model, adopt(make_hf("llama", num_hidden_layers=2))))
    result = rr.compare([first, second])
    expected = np.asarray(of_facts(second), dtype=float) - np.asarray(of_facts(first), dtype=float)
    assert result.differences.set_index("measure").loc[measure, "difference"] == pytest.approx(
        expected.mean(), rel=1e-4, abs=0
    )
    figure = result.figure()
    assert len(figure.data) >= 2
    if result.curves is not None:
        assert {tuple(line.x) for line in figure.data} == {(0, 0.5, 1), (0, 1)}


def test_translations_pair_by_order_and_other_mismatches_are_named(model, results):
    translated = [replace(fact, subject=fact.subject.upper()) for fact in FACTS]
    own, other = (rr.logit_lens(model, facts) for facts in (FACTS, replace(FACTS, items=tuple(translated))))
    assert rr.compare([own, other], by="order").count == len(FACTS)
    for given, by, message in (
        ([own, other], "fact", "no fact in common.*by='order'"),
        ([own, results["LogitLens"]], "order", "as many facts"),
        ([own, results["Knockout"]], "fact", "of several: LogitLens, Knockout"),
        ([results["Check"]] * 2, "fact", "A Check cannot be paired"),
    ):
        with pytest.raises(rr.RelrecallError, match=message):
            rr.compare(given, by=by)


def test_rows_that_may_have_shifted_are_not_paired_by_order(model):
    one, other = (rr.direct_effects(model, facts) for facts in (FACTS[1:], FACTS[:-1]))
    with pytest.raises(rr.RelrecallError, match="may not correspond"):
        rr.compare([one, replace(other, settings=other.settings | {"left_out_for_rival": 1})], by="order")


def test_a_fact_with_another_rival_is_left_out(model):
    facts = [replace(fact, rival="Zaire") for fact in FACTS]
    one, other, last = (
        rr.direct_effects(model, replace(FACTS, items=tuple(own)), rival=True)
        for own in (facts, [replace(facts[0], rival="Tchad"), *facts[1:]], [replace(facts[0], rival="Tchad")])
    )
    with pytest.warns(UserWarning, match="1 fact is left out.*their rival"):
        table = rr.compare([one, other]).differences
    assert set(table["count"]) == {len(FACTS) - 1} and table["difference"].abs().max() < 1e-4
    with pytest.raises(rr.RelrecallError, match=r"no measure in common.*their rival"):
        rr.compare([one, last])


def test_accuracy_among_other_candidates_is_left_out(model, tmp_path):
    more = replace(FACTS, objects={name: (*own, "a", "e") for name, own in FACTS.objects.items()})
    with pytest.warns(UserWarning, match="left out of 'accuracy'.*their candidates"):
        result = rr.compare([rr.knowledge(model, facts) for facts in (FACTS, more)])
    loaded = rr.load(result.save(tmp_path))
    assert list(loaded.differences["measure"]) == ["top accuracy", "probability"] and loaded.warnings
    assert loaded.differences["difference"].abs().max() < 1e-6 and len(loaded.figures()) == 1


def test_the_facts_that_all_know_are_found_in_any_order(model):
    def knowing(facts, rows):
        result = rr.knowledge(model, facts)
        prompts = result.prompts.assign(is_top=result.prompts["fact"].isin(rows), guessable=False)
        return replace(result, prompts=prompts)

    result = rr.compare([knowing(FACTS[1:], [0, 1, 3]), knowing(FACTS[::-1], [1, 2, 3, 5])])
    assert list(result.known()) == [FACTS[2], FACTS[4]]


def test_knockouts_with_other_windows_share_only_their_probability(model):
    with pytest.warns(UserWarning, match="their window"):
        result = rr.compare([rr.knockout(model, FACTS, window=window) for window in (1, 3)])
    assert list(result.differences["measure"]) == ["probability"]


def test_a_knockouts_peak_is_that_of_the_change_in_the_mean_probability(model):
    def planted(layer, size):
        result, changes = rr.knockout(model, FACTS), torch.zeros(len(FACTS), 12)
        changes[:, layer], changes[0] = size, 20.0  # the first fact is unknown
        facts = result.facts.assign(p_clean=[1e-9] + [0.5] * (len(FACTS) - 1))
        return replace(result, facts=facts, changes={"subject": changes})

    result = rr.compare([planted(9, -0.91), planted(6, -0.77)])
    expected = [[-0.91, -0.77], [9 / 11, 6 / 11], [-0.91 / 12, -0.77 / 12], [5 / 12, 5 / 12]]
    np.testing.assert_allclose(result.differences[["baseline", "value"]], expected, rtol=1e-5)
    assert result.curves["value"].min() == pytest.approx(-0.91)
    assert result.most_changed(len(FACTS))["difference"].mean() == pytest.approx(0.14)


def test_a_compared_curves_interval_holds_only_values_that_it_can_take(model):
    def compared(result, **planted):
        return rr.compare([replace(result, **planted), result]).curves

    knockout, lens = (analysis(model, FACTS[:2]) for analysis in (rr.knockout, rr.logit_lens))
    changes = {"subject": torch.tensor([[-1.0], [-0.5]]).repeat(1, model.n_layers)}
    assert compared(knockout, changes=changes)["low"].min() == -1
    assert compared(lens, cells=lens.cells.assign(rank=1 + 99 * lens.cells["fact"]))["low"].min() == 0
    traces = rr.trace_facts(model, FACTS[:2], kinds=["mlp"], threshold=-1, samples=1)
    effects = torch.zeros_like(traces.effects["noise", "mlp"]).index_fill(0, torch.tensor(0), 0.9)
    curves = compared(traces, effects={("noise", "mlp"): effects})
    assert (curves["low"].min(), curves["high"].max()) == (-1, 1)


@pytest.mark.parametrize(("of", "truth"), [("size", 0.2), ("depth", -0.2), ("mean", 0.2 / 6 * 1.9)])
def test_the_interval_of_a_difference_of_peaks_covers(of, truth):
    generator, subjects, covered = np.random.default_rng(0), np.repeat(range(12), 2), []
    shapes = -np.array([[0, 0, 0, 0.9, 1, 0], [0, 0, 0.72, 0.8, 0, 0]])
    for _ in range(400):
        curves = shapes[:, None] + 0.3 * generator.normal(size=(2, 12, 6))[:, subjects]
        weights = generator.random(len(subjects))
        _, low, high = pooled_difference(*(Pooled(own, of, -1, weights) for own in curves), subjects)
        covered.append(low - 1e-9 <= truth <= high + 1e-9)
    assert np.mean(covered) > 0.91  # 95% less three and a half standard errors


def test_the_last_layers_but_one_of_two_models_are_not_clearly_at_other_depths():
    deep, shallow = (Pooled(np.eye(size)[[-2] * 9], "depth") for size in (12, 8))
    difference, low, high = pooled_difference(deep, shallow, range(9))
    assert difference == pytest.approx(6 / 7 - 10 / 11) and low < 0 < high


@pytest.mark.parametrize("differs_in", ["context", "rival"])
def test_a_facts_contexts_and_rivals_stay_paired_under_another_framing(differs_in):
    def table(frame, order):
        rows = [
            dict(relation="r", subject=subject, object="Peru", rival=name * (differs_in == "rival"))
            | {"prompt": frame.format(f"{name} has it." * (differs_in == "context"), subject)}
            for subject in ("Oslo", "Lima")
            for name in ("Chad", "Mali", "Iran")
        ]
        return pd.DataFrame(rows).iloc[order]

    order = [4, 2, 0, 5, 1, 3]
    plain, chat = table("{} {} is in", range(6)), table("<user>{}</user>{} is in", order)
    assert matching_rows(plain, chat) == {row: order.index(row) for row in range(6)}
    assert set(matching_rows(plain, chat[1:]).items()) <= {(row, order.index(row) - 1) for row in range(6)}


def test_scores_are_paired_under_the_keys_and_answers_that_both_have(model, edited):
    def scored(model, facts, n_layers, other):
        variants = {layer: rr.Ablate(mlps=[layer]) for layer in range(n_layers)}
        return rr.ask(model, facts).score(variants, answers={"other": other}, names="layer")

    one, another = scored(model, FACTS, 3, "Peru"), scored(edited, FACTS[::-1], 2, "Chad")
    with pytest.warns(UserWarning, match="only one has|their answer 'other'"):
        result = rr.compare([one, another])
    expected = another.changes["target"].mean(0) - one.changes["target"].mean(0)[:2]
    assert list(result.differences["difference"][1:]) == pytest.approx(expected.tolist(), abs=1e-5)
    assert result.figure().data and len(result.warnings) == 2


def test_names_that_print_alike_are_kept_apart(model):
    lens, trace = rr.logit_lens(model, FACTS), rr.trace(model, "Oslo is", subject="Oslo", samples=1)
    assert list(rr.compare({1: lens, "1": lens, 2: lens}).unpaired) == ["1", "'1'", "2"]
    assert list(rr.compare({1: trace, "1": trace}).similarities) == ["1", "'1'"]


def test_one_facts_prompts_are_told_apart_and_do_not_narrow_the_interval(model, edited):
    facts = [
        rr.Fact(name, "a", "", f"{name} {verb}")
        for name in ("Oslo", "Lima", "Bern")
        for verb in ("is", "was")
    ]
    before, after = rr.direct_effects(model, facts), rr.direct_effects(edited, facts[::-1])
    (row,) = rr.compare([before, after]).differences.query("measure == 'logit'").itertuples()
    by_subject = (
        (after.facts["logit"].to_numpy()[::-1] - before.facts["logit"]).to_numpy().reshape(3, 2).mean(1)
    )
    assert (row.low, row.high) == pytest.approx(
        stats.ttest_1samp(by_subject, 0).confidence_interval(), rel=1e-4
    )


def test_episodes_keep_their_own_interval_and_traces_their_comparison(recall, results):
    one, other = (rr.few_shot(recall, probe="ridge", episodes=4, n_features=count) for count in (2, 50))
    (row,) = rr.compare({"few": one, "many": other}).differences.itertuples()
    assert (row.difference, row.low, row.high) == other.difference(one) and row.difference == pytest.approx(
        other.accuracy - one.accuracy
    )
    assert isinstance(rr.compare(dict.fromkeys("ab", results["Trace"])), rr.Comparison)


@pytest.mark.parametrize(
    "kind", ["Knowledge", "Knockout", "LogitLens", "DirectEffects", "KnownFacts", "Dissection", "FewShot"]
)
def test_results_of_format_1_can_be_paired(kind):
    result = rr.load(ROOT / f"tests/formats/1/{kind}.zip")
    paired = rr.compare([result, result])
    assert len(paired.differences) and not paired.differences["difference"].any() and paired.figure().data


@pytest.mark.parametrize("size", [1, 5])
@pytest.mark.parametrize(
    ("count", "gains", "losses"), [(20, 0.05, 0.0), (40, 0.3, 0.1), (10, 0.5, 0.0), (10, 0.1, 0)]
)
def test_the_interval_of_a_difference_of_shares_covers_though_clusters_flip_whole(count, gains, losses, size):
    draws = np.random.default_rng(0).choice([1, -1, 0], (100, count), p=[gains, losses, 1 - gains - losses])
    clusters = np.repeat(range(count), size)
    means = [paired_mean(draw[clusters], clusters, is_share=True) for draw in draws]
    assert np.mean([mean.low <= gains - losses <= mean.high for mean in means]) >= 0.92


def test_a_difference_is_covered_though_subjects_recur_across_relations():
    generator, subjects, trials = np.random.default_rng(0), np.repeat(range(20), 5), 200
    facts = pd.DataFrame(
        {"relation": [*"abcde"] * 20, "subject": subjects.astype(str), "object": "", "prompt": ""}
    )
    changes = pd.DataFrame(
        generator.normal(size=(20, trials))[subjects] + 0.7 * generator.normal(size=(100, trials))
    )
    table = pair({"a": Measures(facts, 0 * changes), "b": Measures(facts, changes)}, "fact").differences
    assert 0.99 > ((table["low"] <= 0) & (table["high"] >= 0)).mean() > 0.91


def test_the_command_compares_saved_results(model, edited, tmp_path, capsys):
    saved = {name: rr.logit_lens(each, FACTS) for name, each in (("plain", model), ("edited", edited))}
    files = [str(result.save(tmp_path / f"{name}.zip")) for name, result in saved.items()]
    assert main(["compare", *files, "--json"]) == 0
    row, expected = json.loads(capsys.readouterr().out)["differences"][0], rr.compare(saved).differences
    assert (row["result"], row["difference"]) == ("edited", expected["difference"][0])


def test_a_typed_prompt_that_recurs_pairs_with_its_own_repeat(model, edited):
    asked = dict(prompt=["Oslo is in", "Oslo is in", "Lima is in"], target="Peru")
    assert rr.compare([rr.logit_lens(each, **asked) for each in (model, edited)]).count == 3
