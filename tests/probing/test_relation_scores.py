"""Each relation's scores, and their correlates."""

import math
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import ROOT, needs_data
from planted import HEAD, LAYER

import relrecall as rr
from relrecall.datasets.examples import make_example
from relrecall.probing.evaluation.correlates import correlation, tfidf_similarity
from relrecall.probing.evaluation.relations import per_relation
from relrecall.probing.explaining.attribution import heads_for_share


def test_precision_recall_and_confusion():
    table, confusion = per_relation([0, 0, 0, 1, 1, 2], [0, 0, 1, 1, 0, 0], list("abcd"))
    expected = [[0.5, 2 / 3, 4 / 7], [0.5, 0.5, 0.5], [0, 0, 0], [np.nan] * 3]
    np.testing.assert_allclose(table[["precision", "recall", "f1"]], expected)
    assert confusion.loc["c", "a"] == 1 and confusion.loc["a", "c"] == 0


def test_k95():
    scores = torch.tensor([[[50.0, -46], [3, 1]], [[1, 1], [1, 1]], [[0, 0], [-9, 0]]])
    assert heads_for_share(scores).tolist() == [2, 4, 1]


def test_mean_head_scores_find_the_planted_head(signal):
    scores = rr.score_relations(signal, probe="ridge", episodes=3, n_features=5)
    assert scores.macro["f1"] > 0.99 and np.trace(scores.confusion) == 3 * 8 * 15
    assert set(scores.head_scores.flatten(1).argmax(1).tolist()) == {LAYER * 4 + HEAD}
    assert scores.relations["k95"].max() < 3


def test_the_mlp_feature_is_scored_without_head_scores(recall):
    scores = rr.score_relations(recall, feature="mlp", episodes=1, n_features=5)
    assert scores.relations["f1"].notna().all() and scores.relations["k95"].isna().all()
    assert len(scores.figures()) == 1


def test_correlations():
    found = correlation([1, 2, 3, 4, np.nan], [1, 3, 2, 10, 5])
    assert (found["relations"], found["spearman"]) == (4, pytest.approx(0.8))
    assert found["pearson"] == pytest.approx(13 / math.sqrt(5 * 50))
    assert found["pearson_p"] == pytest.approx(1 - found["pearson"])  # exact for four points
    assert math.isnan(correlation([1, 2], [1, 2])["spearman"])


def test_tfidf_similarity():
    texts = {
        "same": ["Ann the Bo", "Bo and Ann", "Ann Bo"],
        "apart": ["Cy the Di", "Ed the Flo", "Gus the Hal"],
    }
    examples = [
        replace(make_example(t, t.split()[0], t.split()[-1]), relation=r)
        for r, own in texts.items()
        for t in own
    ]
    assert tfidf_similarity(examples[:1] + examples[2:]) == {"same": pytest.approx(1), "apart": 0}
    assert tfidf_similarity(examples[:1]) == tfidf_similarity(examples[3:]) == {}
    assert set(tfidf_similarity(examples[:4])) == {"same"}


@needs_data
def test_tfidf_similarity_reproduces_the_papers_column():
    published = pd.read_csv(ROOT / "data/published/probing_relations.csv").query("model == 'LLaMA-3.2-1B'")
    expected = dict(zip(published["relation"], published["tfidf_similarity"], strict=True))
    assert len(expected) == 16
    assert tfidf_similarity(rr.load_examples("fewrel")) == pytest.approx(expected, abs=1e-4)


def test_wikidata_correlates_cover_only_mapped_relations(recall):
    scores = rr.score_relations(recall, episodes=2, n_features=10)
    result = rr.correlates(
        scores, properties={"crosses": "P177", "mother": "P25", "sport": "P641"}, endpoint=None
    )
    assert list(result.correlations["relations"]) == [3, 3, 3, 8, 8]
    assert result.relations.set_index("relation").loc["crosses", "output_range"] == 15572
