"""What a user gave and an analysis did not use is pointed out, once."""

import warnings
from dataclasses import replace

import pytest
import torch
from planted import favoured_facts

import relrecall as rr


def test_a_circuit_warns_once_of_an_unused_context(model):
    facts = [replace(fact, context="So it goes.") for fact in favoured_facts(model, ["in"], count=8)]
    with pytest.warns(UserWarning) as caught:
        rr.circuit(model, facts, counts=[1], only_known=False, random_sets=1)
    assert sum("context is not used" in str(warning.message) for warning in caught) == 1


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
