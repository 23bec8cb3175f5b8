"""Intervals whose observations come in clusters: by identities, and by how often they cover a known mean."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats
from sklearn.metrics import roc_auc_score

import relrecall as rr
from relrecall.probing.evaluation import ablation
from relrecall.probing.evaluation.episodes import sampling_units
from relrecall.results.intervals import UNBOUNDED, clustered_mean, interval, mean_intervals, paired_auroc
from relrecall.tracing.studies.findings import similarity_by_length

TRIALS = 400
ENOUGH = 0.92  # 95% less three standard errors of that many trials


def coverage(intervals, mean):
    low, high = np.array(list(intervals), dtype=float).T
    return np.mean((low <= mean) & (mean <= high))


def test_equal_clusters_give_the_t_interval_of_their_means():
    values = np.random.default_rng(0).normal(size=(7, 3))
    found = clustered_mean(values.ravel(), [np.repeat(range(7), 3)])
    assert (found.low, found.high) == pytest.approx(
        stats.ttest_1samp(values.mean(1), 0).confidence_interval()
    )


@pytest.mark.parametrize("sizes", [[6] * 8, [1, 1, 2, 2, 3, 5, 8, 20], [1] * 3])
def test_a_mean_over_clusters_of_any_sizes_is_covered(sizes):
    generator, labels = np.random.default_rng(0), np.repeat(range(len(sizes)), sizes)
    values = generator.normal(size=(len(sizes), TRIALS))[labels] + 0.5 * generator.normal(
        size=(len(labels), TRIALS)
    )
    weights = generator.integers(1, 4, len(labels))
    for mean in (clustered_mean(values, [labels]), clustered_mean(values, [labels], weights)):
        assert 0.995 > coverage(zip(mean.low, mean.high, strict=True), 0) > ENOUGH


@pytest.mark.parametrize("share", [0.02, 0.3])
def test_extraction_events_are_covered_even_where_none_occurs(share):
    generator, subjects = np.random.default_rng(0), np.repeat(range(15), 2)
    facts = pd.DataFrame({"relation": "r", "subject": subjects.astype(str), "prompt": ""})
    events = pd.DataFrame(generator.random((15, TRIALS))[subjects] < share).rename_axis("fact")
    events = (
        events.melt(var_name="layer", value_name="event", ignore_index=False)
        .reset_index()
        .assign(sublayer="mlp")
    )
    table = rr.LogitLens(facts=facts, cells=pd.DataFrame(), events=events).extraction
    assert (
        coverage(table[["low", "high"]].to_numpy(), share) > ENOUGH and (table["high"] > table["low"]).all()
    )


@pytest.mark.parametrize("draws", [2, 3])
def test_a_linear_maps_faithfulness_is_covered_when_draws_differ(draws):
    generator, rows = np.random.default_rng(0), []
    for relation in range(TRIALS):
        ease = generator.normal(size=40)
        for draw, quality in enumerate(generator.normal(size=draws)):
            tested = generator.permutation(40)[:20]
            rows += [
                (relation, draw, subject, float(ease[subject] + quality + generator.normal() > 0))
                for subject in tested
            ]
    facts = pd.DataFrame(rows, columns=["relation", "draw", "subject", "faithfulness"])
    table = rr.LREScores(relations=None, trials=None, facts=facts, layers=None).intervals[:TRIALS]
    assert coverage(table[["low", "high"]].to_numpy(), 0.5) > ENOUGH


def test_a_mean_over_relations_has_width_though_they_agree():
    facts = pd.DataFrame({"relation": [*"aabb"], "draw": 0, "subject": range(4), "faithfulness": 1.0})
    for rows in (facts, facts[:2]):
        mean = rr.LREScores(relations=None, trials=None, facts=rows, layers=None).intervals.iloc[-1]
        assert mean["low"] < 0.5 and mean["high"] == 1


def test_a_similarity_between_subjects_is_covered_though_each_stands_on_either_side():
    generator, n_subjects = np.random.default_rng(0), 12
    first, second = np.triu_indices(n_subjects, 1)
    oddness = generator.normal(size=(TRIALS, n_subjects))
    values = oddness[:, first] + oddness[:, second] + 0.5 * generator.normal(size=(TRIALS, len(first)))
    compared = pd.concat(
        pd.DataFrame(dict(first=first, second=second, same_fact=False, subject_tokens=trial, similarity=own))
        for trial, own in enumerate(values)
    )
    means = similarity_by_length(compared, range(n_subjects), UNBOUNDED)
    assert 0.995 > coverage(means[["low", "high"]].to_numpy(), 0) > ENOUGH
    assert similarity_by_length(compared[:1], range(n_subjects), UNBOUNDED)["low"].isna().all()


def test_sentences_of_one_fact_count_as_one_even_without_a_template():
    rows = [
        dict(text=f"Ann {n} Bo, Cy", subject="Ann", object=name, relation="r")
        for n in "12"
        for name in ("Bo", "Cy")
    ]
    assert list(sampling_units(rr.load_examples(rows))) == [0, 1, 0, 1]
    assert (
        len(set(sampling_units(rr.load_examples(rows[::2])))) == 2
    )  # one fact alone has no spread to measure


def test_trivial_variants_of_a_fact_narrow_no_interval(model):
    facts = rr.load_facts("sample", per_relation=2)
    once = rr.load_facts(facts, templates={name: forms[:1] for name, forms in facts.templates.items()})
    copies = [
        replace(fact, prompt=prompt, candidates=(str(number),))
        for fact, prompt in zip(once, once.prompts(), strict=True)
        for number in range(4)
    ]
    for table in (
        lambda facts: rr.knockout(model, facts).layers,
        lambda facts: rr.logit_lens(model, facts).layers,
        lambda facts: rr.direct_effects(model, facts).heads,
        lambda facts: rr.trace_facts(model, facts, kinds=["mlp"], threshold=-1, samples=1).maps,
    ):
        pd.testing.assert_frame_equal(
            *(table(each)[["low", "high"]] for each in (copies, once)), atol=1e-6, rtol=1e-3
        )

    examples = rr.load_examples(once)
    variants = [
        replace(example, text=example.text + " ." * number) for example in examples for number in range(4)
    ]
    recalls = [rr.extract(model, each, layout="plain") for each in (examples, variants)]
    probe = rr.fit_probe(recalls[0], probe="ridge", scannable=False)
    tops = [rr.ablate_heads(probe, recall, counts=[2]).curves.query("ablated == 'top'") for recall in recalls]
    pd.testing.assert_frame_equal(*(top[["drop", "low", "high"]] for top in tops), rtol=1e-3)


def test_heads_are_not_ranked_on_the_fact_that_tests_them(model, monkeypatch):
    recall = rr.extract(model, rr.load_examples("sample", per_relation=2, relations=["sport"]))
    scores = torch.zeros(2, 3, 4)
    scores[0, 1, 2], scores[1, 2, 0] = 9, 1
    monkeypatch.setattr(ablation, "require_probe", lambda probe: probe)
    monkeypatch.setattr(ablation, "true_head_scores", lambda probe, recall: scores[: len(recall)])

    def drops(**options):
        return (
            rr.ablate_heads(None, recall, counts=[1], **options)
            .examples.query("ablated == 'top'")["drop"]
            .tolist()
        )

    assert drops() == pytest.approx([drops(heads=[(2, 0)])[0], drops(heads=[(1, 2)])[1]], abs=1e-5)
    with pytest.warns(UserWarning, match="one fact each"):
        rr.ablate_heads(None, recall[:1], counts=[1])


def test_intervals():
    (row,) = mean_intervals(pd.DataFrame({"g": "a", "x": [1.0, 2, 3]}), ["g"], "x").itertuples()
    assert (row.low, row.x, row.high) == pytest.approx(
        (2 - 4.30265 / 3**0.5, 2, 2 + 4.30265 / 3**0.5), abs=1e-4
    )


@pytest.mark.parametrize(("gap", "shared"), [(0, 0), (1, 1), (3, 0.5)])
def test_a_paired_auroc_is_covered(gap, shared):
    generator = np.random.default_rng(0)
    subjects = shared * generator.normal(size=(TRIALS // 2, 1, 30))
    values = subjects + generator.normal(size=(TRIALS // 2, 2, 30)) + [[gap], [0]]
    truth = stats.norm.cdf(gap / np.sqrt(2 + 2 * shared**2))
    assert coverage((paired_auroc(*both)[1:] for both in values), truth) > ENOUGH


def test_a_paired_auroc_counts_ties_as_halves_and_leaves_out_broken_pairs():
    higher, lower = [3, 1, 2, 2, np.nan], [2, 0, 2, 3, 9]
    assert paired_auroc(higher, lower)[0] == pytest.approx(
        roc_auc_score([1] * 4 + [0] * 4, higher[:4] + lower[:4])
    )
    value, low, high = paired_auroc([5, 6, 7], [1, 2, 3])
    assert low < value == high == 1


def test_the_public_interval_takes_what_an_experiment_gives():
    values = torch.randn(6, 2, generator=torch.Generator().manual_seed(0), requires_grad=True)
    low, high = stats.ttest_1samp(values.detach().view(3, 2, 2).mean(1), 0).confidence_interval()
    for given in (values, list(values), values.tolist(), pd.DataFrame(values.tolist())):
        for clusters in (
            [*"aabbcc"],
            torch.arange(6) // 2,
            list(torch.arange(6) // 2),
            pd.Series([*"aabbcc"]),
        ):
            np.testing.assert_allclose(interval(given, clusters=clusters)[1:3], [low, high], rtol=1e-5)
    assert interval([1, None, 3]).value == 2 and isinstance(interval(torch.ones(2).bfloat16()).value, float)
    wilson = stats.binomtest(5, 5).proportion_ci(method="wilson")
    for given in ([True] * 5, torch.ones(5, dtype=bool), pd.Series([True] * 5 + [None], dtype="boolean")):
        assert interval(given)[1:3] == pytest.approx(tuple(wilson))


@pytest.mark.parametrize(
    ("values", "clusters", "message"),
    [
        (["1", "2"], None, "must be numbers"),
        ([[1, 2], [3]], None, "same shape"),
        ([], None, "no observations"),
        (3.0, None, "no observations"),
        ([1, -np.inf], None, "infinity"),
        ([1, 2], "ab", "one label for each"),
        ([1, 2], ["a"], "2 observations.*1 label"),
        ([1, 2], ["a", None], "missing"),
        (pd.Series([1, 2]), pd.Series(["a", "b"], index=[1, 0]), "different indexes"),
    ],
)
def test_the_public_interval_names_what_is_wrong(values, clusters, message):
    with pytest.raises(rr.RelrecallError, match=message):
        interval(values, clusters)
