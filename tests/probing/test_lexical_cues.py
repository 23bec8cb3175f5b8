"""TokenScore against lexical cues."""

import math
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import relrecall as rr
from relrecall.probing.evaluation import lexical
from relrecall.probing.evaluation.lexical import alignment, lexical_profiles


def test_lexical_profiles_and_alignment():
    profiles = lexical_profiles([[(1, 2)], [(1, 3)], [(1, 3, 3, 3)]])
    rare, common = math.log(4 / 2) + 1, math.log(4 / 3) + 1
    assert profiles[0] == pytest.approx({1: 0.5 - 0.375, 2: rare / 2, 3: -common * (0.5 + 0.75) / 2})
    assert alignment(np.array([3.0, 1, -2, 4]), np.array([0.2, 0, 0.1, 0.3])) == pytest.approx((0.8, 7 / 8))


@pytest.mark.parametrize("probe", ["adam", "ridge"])
def test_lexical_cues_equal_explaining_each_query(recall, probe, passes):
    cues = rr.lexical_cues(recall, n_way=4, probe=probe, episodes=4, n_features=20)
    assert sum(map(len, passes)) <= cues.queries["example"].nunique() + 1 < len(cues.queries)
    for query, row in cues.queries.iloc[::31].iterrows():
        support = cues.episodes["support"][row["episode"]].reshape(4, 5)
        profiles = lexical_profiles([[recall.prompts[r].token_ids for r in own] for own in support])
        profile = profiles[[recall.examples[own[0]].relation for own in support].index(row["prediction"])]
        on_tokens = np.float32([profile.get(token, 0) for token in recall.prompts[row["example"]].token_ids])
        expected = alignment(cues.explain(query).token_scores.sum(0).numpy(), on_tokens)
        assert (row["rho"], row["mass"]) == pytest.approx(expected, abs=1e-3)
    wrong = cues.queries["relation"] != cues.queries["prediction"]
    planted = replace(cues, queries=cues.queries.assign(mass=0.5, rho=0.29 + 0.01 * (wrong.cumsum() <= 6)))
    assert planted.strong_align == 6 / wrong.sum()
    undefined = planted.queries.assign(mass=np.where(wrong.cumsum() > 10, np.nan, 0.5))
    assert replace(planted, queries=undefined).strong_align == 6 / 10


def test_lexical_cues_read_each_episode_once_for_a_group_of_queries(recall, monkeypatch):
    reads, read = [], lexical.read_arrays
    monkeypatch.setattr(lexical, "read_arrays", lambda *args: reads.append(args) or read(*args))
    whole = rr.lexical_cues(recall, n_way=4, episodes=3, n_features=20)
    assert len(reads) == 2 * 3
    monkeypatch.setattr(lexical, "GROUP_BYTES", 500_000)
    pd.testing.assert_frame_equal(
        rr.lexical_cues(recall, n_way=4, episodes=3, n_features=20).queries, whole.queries
    )
    assert 2 * 2 * 3 < len(reads) < len(whole.queries) / 2
