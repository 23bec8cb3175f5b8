import warnings

import numpy as np
import pytest
import torch
from pandas.testing import assert_frame_equal
from planted import plant, signal_in_one_head, stored_z
from probing import plain_probes

import relrecall as rr
from relrecall.probing.evaluation import running
from relrecall.probing.evaluation.episodes import EpisodeSampler
from relrecall.probing.fitting import products, training
from relrecall.probing.fitting.method import PROBES

SMALL = dict(episodes=4, n_features=20)


def test_episodes_are_disjoint_and_rightly_labelled(recall):
    sampler = EpisodeSampler(recall, 5, 5, 15, 10, [1, 2], held_out=True)
    for episode in sampler:
        rows = np.hstack([episode.support, episode.query])
        assert len({*rows.flat, *episode.unseen}) == 100 + 45
        found = [{recall.examples[row].relation for row in own} for own in rows]
        assert found == [{sampler.relations[relation]} for relation in episode.relations]
    assert len({episode.support.tobytes() for episode in sampler}) == 20


@pytest.mark.parametrize("probe", PROBES)
def test_one_seed_gives_one_result(recall, probe):
    first, again, other = (rr.few_shot(recall, probe=probe, seed=seed, **SMALL) for seed in (1, 1, 2))
    assert_frame_equal(first.queries, again.queries, check_exact=True)
    assert not first.queries["example"].equals(other.queries["example"])
    both = rr.few_shot(recall, probe=probe, seed=[1, 2], **SMALL)
    assert both.accuracy == pytest.approx(np.mean(both.queries["relation"] == both.queries["prediction"]))
    assert both.seed_std == pytest.approx(np.std([first.accuracy, other.accuracy], ddof=1))
    assert both.standard_error == pytest.approx(np.std(both.episodes["accuracy"], ddof=1) / 8**0.5)


@pytest.mark.parametrize("probe", [probe for probe in PROBES if probe != "dense"])
def test_changing_a_query_changes_neither_selection_nor_probe(recall, probe, tmp_path, monkeypatch):
    fitted, make = [], training.Classifier
    monkeypatch.setattr(training, "Classifier", lambda *parts: fitted.append(make(*parts)) or fitted[-1])
    z, options = stored_z(recall), dict(probe=probe, episodes=1, n_features=20, controls=False)
    before = rr.few_shot(plant(recall, z, tmp_path / "a"), **options)
    z[before.queries["example"][0]] *= -50
    after = rr.few_shot(plant(recall, z, tmp_path / "b"), **options)
    assert all(
        torch.equal(*(getattr(each, name) for each in fitted)) for name in ("weight", "bias", "centre")
    )
    assert torch.equal(fitted[0].selected.index, fitted[1].selected.index)
    assert_frame_equal(before.queries[1:], after.queries[1:])
    assert before.queries["probability"][0] != after.queries["probability"][0]


@pytest.mark.parametrize("feature", ["att_h", "z", "attention", "mlp_h", "mlp"])
@pytest.mark.parametrize("probe", PROBES)
def test_episodes_that_share_a_sweep_equal_plain_ones(recall, feature, probe):
    result = rr.few_shot(
        recall, n_way=4, k_shot=3, n_query=5, episodes=3, feature=feature, probe=probe, n_features=15
    )
    features, probabilities = recall.features(feature), []
    for episode in EpisodeSampler(recall, 4, 3, 5, 3, 42):
        probabilities += plain_probes.episode_logits(features, episode, probe, 15).softmax(1).amax(1).tolist()
    assert list(result.queries["probability"]) == pytest.approx(probabilities, abs=1e-3)


def test_a_dense_probe_learns_nothing_from_queries_or_from_a_large_mean(recall, tmp_path, monkeypatch):
    def queries(z, name, episodes):
        return rr.few_shot(
            plant(recall, z, tmp_path / name), feature="z", probe="dense", episodes=episodes
        ).queries

    z = stored_z(recall)
    shared = queries(z, "a", 30)
    assert_frame_equal(queries(z + 300 * z.std(), "b", 30), shared, atol=1e-3)
    monkeypatch.setattr(products, "MOST_SHARED_CHUNKS", 0)
    assert_frame_equal(queries(z, "c", 30), shared, atol=1e-5)
    z[shared["example"][0]] *= -50
    assert_frame_equal(queries(z, "d", 1)[1:], shared[1:75], atol=1e-5)


@pytest.mark.parametrize("probe", ["adam-scaled", "ridge", "focus"])
def test_kept_duplicates_equal_concatenating_each_relations_features(recall, probe):
    support, options = recall[::5], dict(feature="attention", probe=probe, n_features=30)
    x, labels = support.features("attention").flatten(1), torch.arange(8).repeat_interleave(5)
    by_class = np.argsort([example.relation for example in support.examples], kind="stable")
    index = plain_probes.best_features(x[by_class], labels, 30, "index").flatten().sort().values
    fitted = rr.fit_probe(support, keep_duplicates=True, ties="index", **options)
    assert len(fitted.index) < len(index) == 240
    queries = recall.features("attention").flatten(1)[:, index]
    expected = plain_probes.logits(probe, x[by_class][:, index], labels, queries, index // 32, 42).softmax(1)
    np.testing.assert_allclose(fitted.predict(recall).probabilities, expected, atol=1e-3)


def test_adam_warns_only_where_it_overshoots_and_scaling_cures_it(recall, tmp_path):
    z = signal_in_one_head(recall, strength=3) + 5
    small, large = (plant(recall, scale * z, tmp_path / str(scale)) for scale in (0.001, 1000))
    with pytest.warns(UserWarning, match="overshot on att_h in 4 of 4 fits.*adam-scaled"):
        few = rr.few_shot(large, probe="adam", **SMALL)
    with pytest.warns(UserWarning, match="overshot on att_h:"):
        probe = rr.fit_probe(large, probe="adam")
    for result in (few, probe, probe.predict(large[:2]), probe.explain(large.examples[0])):
        saved = rr.load(result.save(tmp_path / f"{type(result).__name__}.zip"))
        assert "overshot" in saved.warnings[0] and "overshot" in saved._repr_html_()
    with warnings.catch_warnings(action="error"):
        assert not rr.few_shot(small, probe="adam", **SMALL).warnings
        first, second = (rr.few_shot(each, probe="adam-scaled", **SMALL).queries for each in (small, large))
    assert_frame_equal(first, second, atol=1e-3)


def test_the_size_of_a_job_changes_nothing(recall, monkeypatch):
    options = dict(feature="mlp_h", probe="ridge", episodes=5, n_features=20, controls=True, per_layer=True)
    together = rr.few_shot(recall, **options)
    monkeypatch.setattr(running, "JOB_SHARE", 0)
    apart = rr.few_shot(recall, **options)
    assert_frame_equal(apart.queries, together.queries)
    assert_frame_equal(apart.layers, together.layers)
    assert apart.shuffled_accuracy == together.shuffled_accuracy


def test_each_grid_cell_equals_few_shot(recall):
    axes = dict(
        n_way=[3, 5], k_shot=[1, 4], feature=["att_h", "mlp"], n_features=[5, 20], ties=["effect", "index"]
    )
    grid = rr.few_shot_grid(recall, episodes=2, probe=["dense", "adam"], **axes)
    assert len(grid.cells) == 64
    for cell in grid.cells.to_dict("records"):
        settings = {name: cell[name] for name in [*axes, "probe"]}
        alone = rr.few_shot(recall, episodes=2, **settings)
        assert (cell["accuracy"], cell["low"], cell["high"]) == pytest.approx(
            (alone.accuracy, *alone.interval)
        )


def test_duplicates_are_drawn_once_and_short_relations_are_named(model, recall):
    doubled = rr.extract(model, [*recall.examples, *recall.examples])
    result = rr.few_shot(doubled, **SMALL)
    assert result.queries["example"].max() < 200 and "200 sentences repeat" in result._repr_html_()
    with pytest.raises(rr.RelrecallError, match=r"fewer: crosses \(15\)"):
        rr.few_shot(recall[10:], **SMALL)


@pytest.mark.parametrize(
    "bad",
    [
        {"n_way": 9},
        {"n_way": 1},
        {"k_shot": 0},
        {"probe": "svm"},
        {"feature": "q"},
        {"episodes": 2.5},
        {"seed": -1},
    ],
)
def test_bad_settings_are_named(recall, bad):
    with pytest.raises(rr.RelrecallError, match=next(iter(bad))):
        rr.few_shot(recall, **bad)


@pytest.mark.parametrize("probe", PROBES)
def test_an_error_is_explained_by_its_own_episodes_probe(model, recall, probe, tmp_path):
    result = rr.few_shot(recall, probe=probe, **SMALL)
    query, row = next(result.errors().iterrows())
    for each in (result, rr.load(result.save(tmp_path), model=model)):
        why = each.explain(query)
        assert why.example.text == row["text"] and why.prediction == row["prediction"] != row["relation"]
        assert why.probabilities[why.prediction] == pytest.approx(row["probability"], abs=1e-3)


@pytest.mark.parametrize("probe", ["ridge", "dense"])
def test_controls_layers_and_held_out_relations_on_a_planted_signal(signal, probe):
    result = rr.few_shot(
        signal, probe=probe, episodes=20, n_features=20, controls=True, per_layer=True, held_out=True
    )
    assert result.accuracy > 0.99 and result.auroc > 0.8
    assert result.shuffled_accuracy == pytest.approx(0.2, abs=0.1)
    assert list(result.layers["accuracy"]) == pytest.approx([0.2, 1, 0.2], abs=0.06)


def test_the_tfidf_control_reads_the_sentence_but_not_its_object(model):
    def accuracy(text, object_):
        rows = [
            {"text": text.format(n=n, r=r), "subject": "Ann", "object": object_.format(r=r), "relation": r}
            for r in ("aa", "bb")
            for n in range(8)
        ]
        for number, row in enumerate(rows):
            row["text"] += "!" * number
        return rr.few_shot(
            rr.extract(model, rows), n_way=2, k_shot=2, n_query=4, controls=True, **SMALL
        ).tfidf_accuracy

    assert accuracy("Ann {r} Bo", "Bo") == 1
    assert accuracy("Ann likes {r}", "{r}") == 0.5


def test_head_weighting_finds_one_clean_head_among_noise(recall, tmp_path):
    weak = plant(recall, signal_in_one_head(recall, strength=1.0), tmp_path)
    cells = rr.few_shot_grid(weak, probe=["ridge", "focus"], episodes=20).cells.set_index("probe")["accuracy"]
    assert cells["focus"] > cells["ridge"] + 0.15
