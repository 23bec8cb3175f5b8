"""A dissection asks about other subjects, and never calls a guess the answer."""

import re

import pytest
import torch
from planted import copying_weights
from tiny import adopt

import relrecall as rr
from relrecall.flow.dissection.story import KNOWS, TRAVELS

KEPT = "keeps half or more of its probability"


def chance(model, prompt, answer):
    (token,) = model.tokenizer.encode(f" {answer}", bos=False).ids
    return float(model.logits(prompt, last=True, bos=True).softmax(-1)[token])


def test_an_answer_that_every_subject_gets_is_told_from_one_that_depends_on_it(copying):
    model, facts = copying[0], copying[1][:3]
    first, second, third = (fact.subject for fact in facts)
    result = rr.dissect(model, facts, samples=2)
    assert result.swaps.groupby("subject")["other"].agg(set)[first] == {second, third}
    for row in result.swaps.itertuples():
        assert row.probability == pytest.approx(chance(model, f"a {row.other} is", row.subject), rel=1e-3)
    assert "0 keep half or more" in result.story[KNOWS] and KEPT not in repr(result)

    weights = copying_weights()
    (token,) = model.tokenizer.encode(f" {first}", bos=False).ids
    with torch.no_grad():
        weights.transformer.ln_f.bias[:] = 30 * weights.lm_head.weight[token]
    stubborn = adopt(weights)
    assert f"for 1 of the 3, the answer {KEPT}" in rr.dissect(stubborn, facts, samples=2).story[TRAVELS]
    for swap in (second, facts):
        assert KEPT in repr(
            rr.dissect(stubborn, f"a {first} is", subject=first, target=first, swap=swap, samples=1)
        )

    # With no targets, all three share one guess. Only prompts of one wording lend each other their subjects.
    prompts = [f"a {first} is", f"a {second} is", f"in {third} was"]
    guessed = rr.dissect(stubborn, prompts, subject=[first, second, third], samples=2)
    assert list(guessed.swaps["other"]) == [second, first]
    assert f"for 2 of the 3, the prediction {KEPT}" in repr(guessed) and "the object" not in repr(guessed)
    mixed = rr.dissect(stubborn, prompts[:2], subject=[first, second], target=[second, None], samples=1)
    assert list(mixed.knowledge.prompts["is_guess"]) == [False, True]
    assert "For 1 prompt no object was given" in repr(mixed.knowledge)
    assert "For 3 prompts no object was given" in guessed.knowledge._repr_html_()


def test_a_guess_is_not_called_the_answer(model):
    result = rr.dissect(model, "Oslo is in", subject="Oslo", samples=1)
    texts = [
        getattr(block, name, "")
        for block in result.page()
        for name in ("text", "title", "y_title", "caption")
    ]
    assert "no target, so its own top prediction is followed" in texts[0]
    assert not [text for text in texts if re.search(r"\banswer", text)] and result.swaps is None
    assert ", its own top prediction," in next(iter(result.traces["resid"].page())).text


@pytest.mark.parametrize("words", ["is", "{}"])
def test_an_edit_on_a_span_follows_it_past_a_longer_subject_or_onto_it(model, words):
    def asked(subject, name):
        return rr.Fact(subject, name, "in", f"{subject} is in", spans={"verb": words.format(subject)})

    edited = model.with_edits(rr.Steer(0, 5 * torch.arange(32.0), token=rr.Span("verb")))
    swaps = rr.dissect(edited, [asked("Oslo", "Peru"), asked("Upper Volta Town", "Chad")], samples=1).swaps
    expected = rr.logit_lens(edited, [asked("Upper Volta Town", "Peru"), asked("Oslo", "Chad")]).facts
    assert list(swaps["probability"]) == pytest.approx(list(expected["whole_probability"]), rel=1e-3, abs=0)


@pytest.mark.parametrize("swap", [True, [], [" "], [3]])
def test_a_swap_that_names_no_subject_is_refused(model, swap):
    with pytest.raises(rr.RelrecallError, match="swap takes other subjects' names"):
        rr.dissect(model, "Oslo is in", subject="Oslo", swap=swap)
