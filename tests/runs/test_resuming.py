"""The store of finished work only gains files, and is never misread."""

import pandas as pd
import pytest

import relrecall as rr
from relrecall.runs import resumable


def facts(count):
    return [rr.Fact(f"Town {number:03}", "Peru", "r", f"Town {number:03} is in") for number in range(count)]


def test_each_facts_result_is_written_once(model, cache, monkeypatch):
    written, save = [], resumable.safetensors.torch.save
    monkeypatch.setattr(
        resumable.safetensors.torch, "save", lambda tensors: written.append(len(tensors)) or save(tensors)
    )
    monkeypatch.setattr(resumable, "SAVE_SECONDS", 0)
    monkeypatch.setattr("relrecall.questions.resuming.PASSES_PER_JOB", 0.1)
    rr.direct_effects(model, facts(10))
    per_fact = sum(written) / 10
    rr.direct_effects(model, facts(100))
    assert sum(written) == 100 * per_fact and len(written) > 5


@pytest.mark.parametrize("analysis", [rr.direct_effects, rr.knowledge])
def test_a_damaged_file_is_computed_again(model, cache, passes, analysis):
    expected = analysis(model, facts(3)).to_frame()
    passes.clear()
    pd.testing.assert_frame_equal(analysis(model, facts(3)).to_frame(), expected, check_exact=True)
    assert not passes
    for path in cache.rglob("*.safetensors"):
        content = path.read_bytes()
        path.write_bytes(content[:-1] + bytes([content[-1] ^ 64]))
    pd.testing.assert_frame_equal(analysis(model, facts(3)).to_frame(), expected)
    assert passes


def test_a_subject_or_a_span_that_differs_is_not_read_from_the_cache(model, cache):
    def lens(subject, **options):
        return rr.logit_lens(model, "The city of Oslo is in", subject=subject, **options).cells

    for subject, options in (
        ("Oslo", {}),
        ("city", {}),
        ("city", {"target": "Reykjavik"}),
        ("city", {"target": "Reykjavik", "whole": True}),
    ):
        pd.testing.assert_frame_equal(lens(subject, **options), lens(subject, cache=False, **options))
