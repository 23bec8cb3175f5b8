"""HeadScore beside the model's own measures."""

import numpy as np
import pytest
import torch
from scipy import stats
from tiny import assert_near

import relrecall as rr
from relrecall.flow.probe_against_model.method import correlations

FACTS = rr.load_facts("sample", per_relation=1)


def test_head_correlations_equal_scipys_and_the_controls_remove_what_they_should():
    generator = np.random.default_rng(0)
    by_head, by_prompt, by_layer = (
        torch.from_numpy(generator.normal(size=size)) for size in ((1, 6, 20), (30, 6, 20), (1, 6, 1))
    )
    noise = torch.from_numpy(generator.normal(size=(30, 6, 20)))
    for shared, kept in ((by_prompt, [False, False]), (by_head, [False, True]), (3 * by_layer, [True, True])):
        scores = {"a": shared + 0.5 * noise, "b": shared + 0.5 * noise.flip(0, 2)}
        true, *controls = correlations(scores, generator)["spearman"][:3]
        each = [
            stats.spearmanr(a.flatten(), b.flatten()).statistic for a, b in zip(*scores.values(), strict=True)
        ]
        assert true == pytest.approx(np.mean(each)) and [control > true / 2 for control in controls] == kept


def test_probe_against_model_puts_the_three_analyses_side_by_side(model):
    recall = rr.extract(model, FACTS, layout="plain")
    probe = rr.fit_probe(recall, probe="ridge", scannable=False)
    scores, example = rr.probe_against_model(probe, recall[:3]).scores, recall.examples[0]
    asked = dict(prompt=FACTS.prompts()[0], subject=example.subject, target=example.object)
    assert_near(scores["head_score"][0], probe.explain(example).head_scores, 1e-3)
    assert_near(scores["direct_effect"][0], rr.direct_effects(model, **asked).head_effects[0], 1e-3)
    assert_near(
        scores["restoration"][0],
        rr.trace(
            model, **asked, kind="head", measure="log_prob", samples=3, shared_noise=False
        ).indirect_effect,
        1e-2,
    )
