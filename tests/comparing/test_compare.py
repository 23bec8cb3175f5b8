"""Paired comparisons, against scipy's paired test and by simulation."""

import json
from dataclasses import replace

import numpy as np
import pytest
from conftest import ROOT
from scipy import stats
from tiny import adopt, make_hf

import relrecall as rr
from relrecall.cli import main
from relrecall.results.intervals import paired_mean

FACTS = rr.load_facts("sample", per_relation=2)


@pytest.fixture(scope="module")
def edited(model):
    return model.with_edits(rr.Ablate(mlps=[0]))


def test_facts_are_paired_in_any_order_and_the_rest_is_counted(model, edited):
    before = rr.direct_effects(model, FACTS[:-1])
    result = rr.compare({"before": before, "after": rr.direct_effects(edited, FACTS[:1:-1])})
    old, new = (rr.direct_effects(each, FACTS[2:-1]).facts["logit"] for each in (model, edited))
    row = result.differences.set_index("measure").loc["logit"]
    assert (row["low"], row["high"]) == pytest.approx(
        stats.ttest_rel(new, old).confidence_interval(), rel=1e-4
    )
    assert (row["difference"], row["count"]) == (pytest.approx((new - old).mean(), rel=1e-4), len(FACTS) - 3)
    assert result.unpaired == {"before": 2, "after": 1} and list(result.own_settings["after"]) == ["edits"]
    assert result.most_changed(1)["subject"].item() == FACTS[2 + (new - old).abs().idxmax()].subject


@pytest.mark.parametrize(
    ("analysis", "measure", "of_facts"),
    [
        (rr.knowledge, "probability", lambda result: result.prompts.query("paraphrase == 0")["probability"]),
        (
            rr.knockout,
            "blocking last, mean change over layers",
            lambda result: result.changes["last"].mean(1),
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


def test_other_rivals_and_shifted_rows_are_pointed_out(model):
    one, other = (rr.direct_effects(model, FACTS, rival=name) for name in ("Zaire", "Tchad"))
    with pytest.warns(UserWarning, match="(fact has|facts have) another rival"):
        rr.compare([one, other])
    with pytest.warns(UserWarning, match="may shift their rows"):
        rr.compare([one, rr.direct_effects(model, FACTS + FACTS[:1], rival="Zaire")], by="order")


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


def test_compare_knowledge_has_the_same_paired_statistic(results):
    lined_up = results["KnowledgeComparison"]
    assert lined_up.differences.equals(rr.compare(lined_up.results).differences)


@pytest.mark.parametrize(("count", "gains", "losses"), [(20, 0.05, 0.0), (40, 0.3, 0.1), (10, 0.5, 0.0)])
def test_the_interval_of_a_difference_of_shares_covers(count, gains, losses):
    draws = np.random.default_rng(0).choice([1, -1, 0], (200, count), p=[gains, losses, 1 - gains - losses])
    means = [paired_mean(draw, range(count), is_share=True) for draw in draws]
    assert np.mean([mean.low <= gains - losses <= mean.high for mean in means]) >= 0.92


def test_the_command_compares_saved_results(model, edited, tmp_path, capsys):
    saved = {name: rr.logit_lens(each, FACTS) for name, each in (("plain", model), ("edited", edited))}
    files = [str(result.save(tmp_path / f"{name}.zip")) for name, result in saved.items()]
    assert main(["compare", *files, "--json"]) == 0
    row, expected = json.loads(capsys.readouterr().out)["differences"][0], rr.compare(saved).differences
    assert (row["result"], row["difference"]) == ("edited", expected["difference"][0])


def test_a_typed_prompt_that_recurs_pairs_with_its_own_repeat(model, edited):
    asked = dict(prompt=["Oslo is in", "Oslo is in", "Lima is in"], target="Peru")
    assert rr.compare([rr.logit_lens(each, **asked) for each in (model, edited)]).count == 3
