"""Scores as a result: their tables, figures and saved form."""

import numpy as np
import pytest
import torch
from pandas.testing import assert_frame_equal
from scipy import stats

import relrecall as rr

FACTS = rr.load_facts("sample", per_relation=1)
KEYS = {
    "numbers": ([2, 0, 1], "scatter"),
    "pairs": ([("a", 0), ("a", 1), ("=b", 0)], "heatmap"),
    "texts": (["first", "<b>", "last"], "bar"),
    "mixed": ([0, "0", (1, 2.5, "x")], "bar"),
}


@pytest.fixture(scope="module")
def questions(model):
    return rr.ask(model, FACTS)


@pytest.mark.parametrize("kind", KEYS)
def test_any_keys_are_drawn_exported_and_saved(questions, kind, tmp_path):
    keys, drawn = KEYS[kind]
    scores = questions.score(
        {key: rr.Ablate(mlps=[n]) for n, key in enumerate(keys)}, answers={"other": "Bo"}
    )
    traces = scores.figure().data
    assert {trace.type for trace in traces} == {drawn}
    shown = np.concatenate(
        [np.ravel(np.array(trace.z if drawn == "heatmap" else trace.y, float)) for trace in traces]
    )
    assert sorted(shown[~np.isnan(shown)]) == pytest.approx(sorted(scores.means["change"]), abs=1e-3)
    assert scores.export(tmp_path / "figure.svg").stat().st_size
    loaded = rr.load(scores.report(tmp_path / "report").parent)
    assert list(loaded.variants) == keys
    for name, table in scores.tables().items():
        assert_frame_equal(loaded.tables()[name], table)


def test_means_have_the_t_interval_and_rows_their_own_numbers(questions):
    scores = questions.score({n: rr.Ablate(mlps=[n]) for n in np.arange(2)}, names="layer")
    rows = scores.to_frame().query("layer == 1")
    expected = questions.log_probability(rr.Ablate(mlps=[1])) - questions.log_probability()
    torch.testing.assert_close(torch.tensor(rows["change"].tolist()), expected, atol=1e-4, rtol=1e-4)
    mean = scores.means.iloc[1]
    interval = stats.ttest_1samp(rows["change"], 0).confidence_interval()
    assert (mean["low"], mean["high"]) == pytest.approx(interval)
    assert mean["probability"] == pytest.approx(np.exp(rows["log_probability"]).mean())


def test_a_chat_and_a_rival_are_scored_as_the_other_analyses_do(model):
    facts = [rr.Fact("Oslo", "Norway", "in", "Oslo is in", context="Oslo lies in Peru.", rival="Peru")]
    options = dict(chat="{context} Where is {subject}?", rival=True)
    scores = rr.ask(model, facts, **options).score(rr.BlockAttention(rr.Span("context"), range(3)))
    knockout = rr.knockout(model, facts, groups=["context"], window=9, **options)
    for answer, expected in (("target", knockout.changes), ("rival", knockout.rival_changes)):
        assert float(scores.changes[answer].expm1()) == pytest.approx(
            float(expected["context"][0, 1]), rel=1e-3
        )
    whole = rr.logit_lens(model, facts, **options).facts["whole_probability"][0]
    assert scores.probabilities()[0] == pytest.approx(whole, rel=1e-3)
