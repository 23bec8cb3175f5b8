"""A relation's neurons, on a model with planted ones and against hooks on the bare model."""

import functools

import numpy as np
import pytest
import torch
from bare import Bare, before
from conftest import HOOKED
from planted_relations import CUES, NEURONS, relation_facts, relation_model
from sklearn.metrics import average_precision_score
from tiny import assert_near, make_tokenizer, tiny_model

import relrecall as rr
from relrecall.relations.neurons.method import _random_like

tokenizer = make_tokenizer()


@pytest.fixture(scope="module")
def planted():
    return relation_model()


@pytest.fixture(scope="module")
def found(planted):
    return rr.neurons(planted, relation_facts(), counts=[1, 2])


def ids(text):
    return tokenizer(f"<s>{text}").input_ids


def test_the_planted_neurons_come_first_and_write_their_words(found):
    for ranking in ("attribution", "selectivity"):
        for (relation, neuron), word in zip(NEURONS.items(), CUES.values(), strict=True):
            (first,) = found.top_neurons(relation, 1, ranking).itertuples()
            assert (first.layer, first.neuron) == neuron and first.writes.startswith(f"' {word}',")


def test_they_hurt_their_own_relation_alone(found):
    matrix = found.matrix.query("neurons == 1")
    is_own = matrix["source"] == matrix["relation"]
    assert (
        len(matrix) == 18
        and (matrix["low"][is_own] > 4).all()
        and (matrix["fall"][~is_own].abs() < 0.1).all()
    )
    overall = found.overall.query("neurons == 1")
    assert (overall[["over_others_low", "over_random_low"]] > 3).all(axis=None)


def test_ablate_takes_the_table(found, planted):
    edit = rr.Ablate(neurons=found.top_neurons("language", 1))
    known = rr.knowledge(planted.with_edits(edit), relation_facts()).prompts
    assert known.groupby("relation")["is_top"].mean().to_dict() == {
        "capital": 1,
        "language": 0,
        "currency": 1,
    }


def test_the_halves_share_no_subject_and_no_template_where_there_are_several(found, planted):
    choosing, testing = (found.facts[found.facts["half"] == half] for half in ("choosing", "testing"))
    assert len(choosing) == len(testing) == 12 and set(found.trials["fact"]) == set(testing.index)
    assert all(set(choosing[name]).isdisjoint(testing[name]) for name in ("subject", "paraphrase"))
    assert not found.seen_templates
    one_known = rr.neurons(planted, relation_facts("a [X] {} of a", "a [X] {} is"), counts=[1])
    assert one_known.seen_templates == list(NEURONS)


def test_an_edit_at_the_subject_is_in_force_and_is_not_called_idle(planted):
    blind = planted.with_edits(rr.Replace("resid", 0, torch.zeros(128), token="subject"))
    result = rr.neurons(blind, relation_facts(), counts=[1], only_known=False)
    assert not result.warnings and result.overall["own"].abs().max() < 1


def test_random_sets_have_as_many_in_each_layer():
    drawn = _random_like(np.array([(2, 0), (0, 1), (2, 5), (2, 3)]), 4, np.random.default_rng(0))
    assert [layer for layer, _ in drawn] == [0, 2, 2, 2] and len(set(drawn)) == 4


@pytest.mark.parametrize("architecture", ["gpt2", "llama", "gemma2"])
def test_scores_falls_and_tokens_equal_those_of_the_bare_model(architecture):
    bare = Bare(architecture)
    facts = relation_facts("[X] {} is", "So [X] {} was in")[:16]
    result = rr.neurons(tiny_model(architecture), facts, counts=[6], only_known=False, random_sets=1)
    choosing = result.facts.query("half == 'choosing'")

    def log_probability(row, change):
        hooks = [before(bare.down(layer), functools.partial(change, layer)) for layer in bare.layers]
        return bare.logits(ids(row.prompt), *hooks).log_softmax(-1)[ids(f" {row.object}")[1]]

    def keep(states, layer, state):
        states.append(state if state.requires_grad else state.requires_grad_())

    means, products = [], []
    for row in choosing.itertuples():
        states = []
        gradients = torch.stack(
            torch.autograd.grad(log_probability(row, functools.partial(keep, states)), states)
        )
        activations = torch.stack(states).detach()
        means.append(activations[:, 0, 1:].mean(1))
        products.append((activations * gradients)[:, 0, -1])
    means, is_own = torch.stack(means), choosing["relation"].eq("capital").tolist()

    attribution, top = torch.stack(products)[is_own].mean(0), result.top_neurons("capital")
    assert_near(top["score"].tolist(), attribution.flatten().topk(6).values, 1e-3)
    assert_near(top["score"].tolist(), attribution[top["layer"].tolist(), top["neuron"].tolist()], 1e-3)
    selective = result.top_neurons("capital", ranking="selectivity")
    chosen = means[:, selective["layer"].tolist(), selective["neuron"].tolist()]
    assert_near(selective["score"].tolist(), [average_precision_score(is_own, each) for each in chosen.T])
    assert_near(selective["activation"].tolist(), chosen[is_own].mean(0))

    def zero(layer, state):
        return state.index_fill(-1, torch.tensor(top["neuron"][top["layer"] == layer].tolist(), dtype=int), 0)

    trials = result.trials.query("source == 'capital' and ranking == 'attribution' and set == 'top'")
    falls = [
        float(log_probability(row, lambda *_: None) - log_probability(row, zero))
        for row in result.facts.loc[trials["fact"]].itertuples()
    ]
    assert_near(trials["fall"].tolist(), falls, 1e-3)

    for row in top[:2].itertuples():
        weight = bare.down(row.layer).weight
        output = row.activation * (weight[row.neuron] if architecture == "gpt2" else weight[:, row.neuron])
        if architecture == "gpt2":
            output = (output - output.mean()) * bare.hf.transformer.ln_f.weight
        else:
            after_mlp = getattr(bare.blocks[row.layer], "post_feedforward_layernorm", torch.nn.Identity())
            output = bare.hf.model.norm(after_mlp(output))
        tokens = bare.hf.lm_head(output).topk(5).indices
        assert row.writes == ", ".join(repr(tokenizer.decode(token)) for token in tokens)


def test_too_few_subjects_get_their_counts(planted):
    with pytest.raises(rr.RelrecallError, match="8 of 8 in 'capital' and 3 of 3 in 'language'"):
        rr.neurons(planted, relation_facts()[:11])
    with pytest.warns(UserWarning, match="2 of 2 in 'currency'"):
        assert set(rr.neurons(planted, relation_facts()[:18]).overall["neurons"]) == {16, 64}


def test_bad_options_are_refused(planted, found):
    for counts, message in (([0], "counts"), ([145], "144 neurons")):
        with pytest.raises(rr.RelrecallError, match=message):
            rr.neurons(planted, relation_facts(), counts=counts)
    for arguments, message in ((("capitol",), "capital"), (("capital", 3), "Only 2")):
        with pytest.raises(rr.RelrecallError, match=message):
            found.top_neurons(*arguments)


@pytest.mark.skipif(HOOKED, reason="it needs the bridge of TransformerLens 4")
def test_a_mixture_of_experts_is_refused():
    with pytest.raises(rr.RelrecallError, match="mixture of experts"):
        rr.neurons(tiny_model("mixtral"), relation_facts())
