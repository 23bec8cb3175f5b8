"""What a user gave and an analysis did not use is pointed out, once."""

import warnings

import pytest
import torch

import relrecall as rr


def test_a_lens_maps_page_says_that_the_context_was_unused_but_not_the_rival(model):
    fact = rr.Fact("Oslo", "Norway", "in", "Oslo is in", context="Oslo is in Peru.", rival="Peru")
    lead = next(iter(rr.lens_map(model, [fact], context=False).page())).text
    assert "(with BOS, context not used)" in lead


def test_generate_warns_of_an_edit_that_matches_neither_the_prompt_nor_its_continuation(model):
    def steered(token):
        return model.with_edits(rr.Steer(0, torch.ones(32), token=token))

    with pytest.warns(UserWarning, match="names 'Bern' changes nothing here"):
        steered("Bern").generate("Oslo is in", max_new_tokens=2)
    first_new = model.logits("Oslo is in").shape[0]
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message=".*changes nothing here")
        for token in ("Oslo", first_new):
            steered(token).generate("Oslo is in", max_new_tokens=2)
