"""What a user gets who names no probe, and one who asks for the paper's."""

import zipfile

import pytest
from pandas.testing import assert_frame_equal
from planted import plant, signal_in_one_head

import relrecall as rr


@pytest.mark.parametrize(("k_shot", "strength"), [(1, 3), (5, 1)])
def test_the_default_probe_is_not_sure_when_it_is_wrong_and_has_its_controls(
    recall, k_shot, strength, tmp_path
):
    large = plant(recall, 1000 * (signal_in_one_head(recall, strength) + 5), tmp_path / "z")
    result = rr.few_shot(large, k_shot=k_shot, episodes=20)
    with pytest.warns(UserWarning, match="overshot"):
        papers = rr.few_shot(large, k_shot=k_shot, episodes=20, protocol="paper")
    assert result.accuracy > papers.accuracy and not result.warnings
    assert result.errors()["probability"].mean() < 0.7 < papers.errors()["probability"].mean()
    assert list(result.controls["control"]) == ["shuffled labels", "TF-IDF probe"]


def test_the_default_probe_is_explained_exactly(recall):
    for why in (rr.few_shot(recall, episodes=2).explain(0), rr.fit_probe(recall).explain(recall.examples[0])):
        assert [why.head_scores.sum(), why.token_scores.sum()] == pytest.approx([why.contrast] * 2, rel=1e-3)


@pytest.mark.parametrize(
    ("given", "settled"),
    [
        ({}, ("dense-focus", "z", "effect")),
        ({"n_features": 7}, ("focus", "att_h", "effect")),
        ({"feature": "mlp"}, ("focus", "mlp", "effect")),
        ({"probe": "ridge"}, ("ridge", "att_h", "effect")),
        ({"protocol": "paper"}, ("adam", "att_h", "index")),
        ({"protocol": "paper", "probe": "adam-scaled"}, ("adam-scaled", "att_h", "index")),
    ],
)
def test_every_analysis_settles_its_options_alike(recall, given, settled):
    few = dict(episodes=1, n_way=2, n_query=1) | given
    for result in (
        rr.fit_probe(recall[::8], **given),
        rr.few_shot(recall, **few),
        rr.score_relations(recall, **few),
    ):
        assert tuple(result.settings[name] for name in ("probe", "feature", "ties")) == settled
    assert tuple(rr.few_shot_grid(recall, **few).cells.loc[0, ["probe", "feature", "ties"]]) == settled


def test_a_grid_compares_features_under_one_probe(recall):
    assert set(rr.few_shot_grid(recall, feature=["z", "mlp"], episodes=1).cells["probe"]) == {"focus"}


def test_the_papers_protocol_is_its_options_spelt_out(recall):
    spelt = dict(probe="adam", feature="att_h", n_features=3000, ties="index", split_by=None, episodes=2)
    for analysis, keep_duplicates in ((rr.few_shot, False), (rr.score_relations, True)):
        expected = analysis(recall, keep_duplicates=keep_duplicates, **spelt).queries
        assert_frame_equal(analysis(recall, protocol="paper", episodes=2).queries, expected)


def test_a_saved_result_holds_only_the_sentences_that_were_drawn(model, recall, tmp_path):
    result = rr.few_shot(recall, n_way=2, k_shot=2, n_query=2, episodes=3)
    drawn = {*result.queries["example"], *(row for rows in result.episodes["support"] for row in rows)}
    saved = rr.load(path := result.save(tmp_path), model=model)
    assert saved.examples == {row: recall.examples[row] for row in drawn}
    assert zipfile.ZipFile(path).read("result.json").count(b'"Example"') == len(drawn) < 25
    assert saved.interval == result.interval
    assert saved.explain(5).example == recall.examples[saved.queries["example"][5]]
