"""Each subject has its own draws of noise, so that an interval over facts covers the draws too."""

import itertools

import numpy as np
import pytest
from conftest import ROOT

import relrecall as rr
from relrecall.questions.corruption import Noise
from relrecall.results.intervals import clustered_mean

SUBJECTS = ["".join(letters) for letters in itertools.product("QXZJK", "qxzjk")]
FACTS = rr.load_facts(
    [dict(subject=name, object="the", relation="r", template="[X] is") for name in SUBJECTS]
)
SEEDS = 40


def coverage(model, **options):
    """The share of seeds whose interval holds the mean over all seeds: of the total effect, and of a map's cell."""
    options |= dict(kind="resid", token="subject", measure="log_prob", threshold=-1, samples=1, cache=False)
    means = []
    for seed in range(SEEDS):
        result = rr.trace_facts(model, FACTS, seed=seed, **options)
        total = clustered_mean(result.facts["p_corrupted"])
        means.append([total[:3], result.maps.loc[0, ["indirect_effect", "low", "high"]]])
    value, low, high = np.array(means, dtype=float).T
    truth = value.mean(1, keepdims=True)
    return ((low <= truth) & (truth <= high)).mean(1)


@pytest.mark.slow
def test_intervals_over_facts_cover_the_draws(model):
    assert coverage(model).min() >= 0.85 > coverage(model, shared_noise=True).max()


def test_a_subjects_draws_depend_on_no_other_fact_and_differ_from_the_others(model):
    options = dict(kinds=[], samples=1, noise_std=1e4, cache=False)  # such noise leaves nothing of a subject
    own, fewer, shared = (
        rr.trace_facts(model, facts, **options, **more).facts["p_corrupted"]
        for facts, more in ((FACTS[:6], {}), (FACTS[4:6], {}), (FACTS[:6], {"shared_noise": True}))
    )
    assert list(fewer) == pytest.approx(list(own[4:]), rel=1e-4)
    assert np.log(shared).std() < 1e-3 < 0.1 < np.log(own).std()


def test_with_shared_noise_a_fact_equals_its_typed_prompt_and_the_page_says_what_intervals_cover(model):
    shared, own = (rr.trace_facts(model, FACTS[:2], kinds=[], shared_noise=each) for each in (True, None))
    typed = rr.trace(model, FACTS.prompts()[1], subject=FACTS[1].subject, target="the", token=-1)
    assert shared.facts["p_corrupted"][1] == pytest.approx(typed.p_corrupted, rel=1e-4)
    old = [rr.load(ROOT / f"tests/formats/1/{kind}.zip") for kind in ("KnownFacts", "Consistency")]
    assert ["but not the draws" in each._repr_html_() for each in (own, shared, *old)] == [
        False,
        True,
        True,
        True,
    ]


def test_subjects_draw_their_swaps_apart(model):
    facts = rr.load_facts(
        [dict(subject=name, object=name[::-1], relation="r", template="[X] is") for name in SUBJECTS]
    )
    options = dict(subject=SUBJECTS[:8], swap=facts, samples=1, token=-1, shared_noise=False)
    assert len({trace.settings["swap"][0] for trace in rr.trace(model, facts.prompts()[:8], **options)}) > 3


def test_different_facts_are_compared_under_one_set_of_draws_as_paraphrases_are(model):
    facts = rr.load_facts(FACTS[:3], templates=["[X] is", "[X] was"])
    study = rr.consistency(model, facts, threshold=-1, samples=2, window=1)
    different = study.fact_similarity.query("not same_fact")
    assert len(different) and study.tables()["peak_tokens"]["traces"].sum() == different["second"].min()
    for row in different.itertuples():
        first, second = study.traces[row.first], study.traces[row.second]
        both = rr.trace(
            model,
            [first.prompt, second.prompt],
            subject=[first.subject, second.subject],
            target=[first.target_ids, second.target_ids],
            kind="mlp",
            window=1,
            samples=2,
            seed=Noise(0, 2, 1, shared_noise=False).seed_of(first.subject),
        )
        assert first.subject != second.subject
        assert row.similarity == pytest.approx(rr.similarity(*both), abs=1e-3)
