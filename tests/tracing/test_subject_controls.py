"""The four-way comparison, which asks whether a map belongs to its fact or only to its subject."""

from dataclasses import replace

import pytest
import torch

import relrecall as rr
from relrecall.questions.corruption import Noise
from relrecall.tracing.studies.controls import COMPARISONS, OTHER_FACT, OTHER_SUBJECT, PARAPHRASE, SEED

TEMPLATES = {"city": ["[X] is in", "[X] lives near"], "job": ["[X] works as", "[X] was a"]}
NAMES = ["Oslo 5", "Oslo 6", "Oslo 7"]


@pytest.fixture(scope="module")
def controlled(model):
    rows = [
        {"subject": name, "object": "Bo", "relation": relation} for relation in TEMPLATES for name in NAMES
    ]
    facts = rr.load_facts([*rows, rows[0] | {"subject": "Oslo 4"}], templates=TEMPLATES)
    return rr.consistency(model, facts, threshold=-1, samples=2, window=1)


def test_each_comparison_changes_one_thing_and_equals_two_plain_traces(model, controlled):
    controls = controlled.controls
    assert controls.groupby("subject")["comparison"].agg(tuple).to_dict() == dict.fromkeys(NAMES, COMPARISONS)
    relation_of = {form[3:]: relation for relation, forms in TEMPLATES.items() for form in forms}
    for row in controls.itertuples():
        (subject, wording), (other, other_wording) = (
            (text[:6], text[6:]) for text in (row.base_prompt, row.prompt)
        )
        assert (subject != other) == (row.comparison == OTHER_SUBJECT)
        assert (wording != other_wording) == (row.comparison in (PARAPHRASE, OTHER_FACT))
        assert (relation_of[wording] != relation_of[other_wording]) == (row.comparison == OTHER_FACT)
        if row.comparison != OTHER_SUBJECT:
            assert (row.base_target != row.target) == (row.comparison == OTHER_FACT)
        if subject == NAMES[0]:
            options = dict(kind="mlp", window=1, samples=2, subject_only=True, fast=False)
            targets = [controlled.control_traces[place].target_ids for place in (row.first, row.second)]
            own, seed = (
                Noise(0, 2, each, False).seed_of(subject) for each in (1, 1 + (row.comparison == SEED))
            )
            first = rr.trace(model, row.base_prompt, subject=subject, target=targets[0], seed=own, **options)
            second = rr.trace(model, row.prompt, subject=other, target=targets[1], seed=seed, **options)
            assert row.similarity == pytest.approx(rr.similarity(first, second), abs=1e-3)


@pytest.mark.parametrize(("maps_follow", "auroc"), [("subject", 0.5), ("fact", 1)])
def test_maps_that_follow_only_the_subject_score_at_chance(controlled, maps_follow, auroc):
    def planted(trace):
        shape, is_job = trace.restored_samples.shape, trace.prompt[6:] in (" works as", " was a")
        seed = int(trace.subject[-1]) + (10 * is_job if maps_follow == "fact" else 0)
        values = torch.rand(shape, generator=torch.Generator().manual_seed(seed))
        return replace(trace, restored_samples=values, corrupted_samples=torch.zeros(shape[0]))

    study = replace(controlled, control_traces=tuple(map(planted, controlled.control_traces)))
    assert list(rr.choose_metric(study).metrics["subject_auroc"]) == [auroc] * 6


def test_the_page_gives_the_control_or_says_that_it_is_missing(controlled, study, tmp_path):
    controlled.save(tmp_path / "study.zip")
    loaded = rr.load(tmp_path / "study.zip")
    assert loaded.controls.equals(controlled.controls)
    assert "For the 3 subjects that passed in two facts" in loaded._repr_html_()
    assert study.controls is None and "may only show a shared subject" in study._repr_html_()
