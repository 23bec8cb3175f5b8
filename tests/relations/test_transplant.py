"""Transplants, on a model with a planted relation and against hooks on the bare model."""

import functools
import itertools
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from bare import Bare
from planted_relations import ENDINGS, HEAD, NEURONS, relation_facts, relation_model
from tiny import assert_near, make_tokenizer, tiny_model

import relrecall as rr
from relrecall.relations.transplant.result import by_both_subjects
from relrecall.results.intervals import clustered_mean

OUTCOMES = ["own", "relation_moved", "answer_moved"]
tokenizer = make_tokenizer()


@pytest.fixture(scope="module")
def planted():
    return relation_model()


@pytest.fixture(scope="module")
def found(planted):
    heads = [(1, 0), (2, 3), HEAD]
    return rr.transplant(planted, relation_facts(), controls=["in [X] a is"], heads=heads, counts=[1, 3])


def ids(text):
    return tokenizer(f"<s>{text}").input_ids


def prompts_of(result):
    return result.facts.set_index(["relation", "subject"])["prompt"]


def put(value, columns, state):
    state = state.clone()
    state[0, -1, columns] = value[columns]
    return state


def test_each_outcome_comes_in_the_layer_that_was_planted(found):
    assert found.layers[OUTCOMES].to_numpy().tolist() == np.eye(3).tolist()
    assert found.layers["control"].tolist() == [0, 0, 0] and found.layers["lead"].tolist() == [0, 1, 0]
    assert 0.5 < found.layers["relation_moved_low"][1] < 0.8  # eight subjects, however many pairs
    assert (found.layers["lead_high"] - found.layers["lead_low"] > 0.3).all()
    ways = found.curves.query("layer == 1").set_index(["donor", "recipient"])["relation_moved"]
    assert ways.to_dict() == dict.fromkeys(itertools.permutations(NEURONS, 2), 1)
    assert found.others.query("state == 'control'")["tokens"].tolist() == ["", "'</s>' (96)", "'</s>' (96)"]
    assert "relation moves most often in layer 1:" in repr(found) and "not clearly" not in repr(found)


def test_every_subject_gives_as_often_as_it_takes_whatever_the_order(found, planted):
    pairs = found.pairs.drop(columns="control")
    assert (
        set(pairs["donor_subject"].value_counts()) == set(pairs["recipient_subject"].value_counts()) == {12}
    )
    backwards = rr.transplant(planted, relation_facts()[::-1]).pairs.drop(columns="control")
    assert set(backwards.itertuples(index=False)) == set(pairs.itertuples(index=False))


def test_the_control_shows_a_last_word_that_poses_the_relation_itself(planted):
    controls = [f"in [X] a {word}" for word in ENDINGS.values()]  # as long, since a state holds its place
    result = rr.transplant(planted, relation_facts("a [X] is {}", words=ENDINGS), donors=1, controls=controls)
    assert result.layers[["relation_moved", "control", "lead"]].iloc[0].tolist() == [1, 1, 0]
    assert "not clearly ahead" in repr(result)


def test_the_planted_head_is_found_and_moves_the_relation(found):
    first = found.heads.query("chosen_by == 'search' and rank == 1")
    assert list(zip(first["layer"], first["head"], strict=True)) == [HEAD] * 3
    curves = found.head_curves.set_index(["chosen_by", "heads"])
    assert curves["relation_moved"][[("given", 1), ("given", 3), ("search", 1)]].tolist() == [0, 1, 1]
    assert 0.1 < curves["random"]["search", 1] < 0.45  # it is one of its layer's four
    assert curves["gain_lead_low"]["search", 1] > 0 and curves["own"]["given", 1] == 1
    testing = found.facts.query("half == 'testing'")["subject"]
    assert set(found.head_trials["recipient_subject"]) == set(testing) and testing.nunique() == 4


def test_a_probes_heads_are_those_that_it_reads(planted):
    facts = relation_facts()
    probe = rr.fit_probe(
        rr.extract(planted, facts, layout="plain"), probe="ridge", n_features=4, scannable=False
    )
    result = rr.transplant(planted, facts, heads=probe, counts=[1], search=0, donors=1)
    assert set(result.heads[["chosen_by", "layer", "head"]].itertuples(index=False)) == {("probe", *HEAD)}
    assert result.head_curves["relation_moved"].tolist() == [1] and not result.warnings


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_layers_and_heads_equal_hooks_on_the_bare_model(architecture):
    bare, heads = Bare(architecture), [(1, 2), (0, 1)]
    rows = relation_facts().to_frame().query("relation != 'currency'").groupby("relation").head(6)
    rows.loc[:1, "object"] = "Lima"  # so that some donors have the answer that is looked for
    facts = rr.load_facts(rows, templates={"capital": ["So [X] is"], "language": ["[X] was seen here with"]})
    result = rr.transplant(
        tiny_model(architecture), facts, only_known=False, donors=1, heads=heads, counts=[2], search=0
    )
    prompts, pairs = prompts_of(result), result.pairs
    assert set(pairs["control"].str.replace(pairs["donor_subject"][0], "X")) >= {"What I remember about X is"}

    said = []
    for pair in pairs.itertuples():
        donor, recipient = (
            prompts[pair.donor, pair.donor_subject],
            prompts[pair.recipient, pair.recipient_subject],
        )
        assert ids(pair.control)[-1] == ids(donor)[-1] and pair.donor_subject in pair.control
        for source in (donor, pair.control):
            for layer, state in bare.states(ids(source), "resid", bare.layers).items():
                hook = bare.hook("resid", layer, functools.partial(put, state[-1], slice(None)))
                said.append(tokenizer.decode(bare.logits(ids(recipient), hook).argmax()))
    assert result.trials["top_token"].tolist() == said and len(set(said)) > 3

    def log_probability(prompt, answer, means):
        start, tokens = len(ids(prompt)), ids(f"{prompt} {answer}")

        def change(layer, head, state):
            state[0, start - 1, 8 * head : 8 * head + 8] = means[layer][8 * head : 8 * head + 8]

        total = 0
        for end in range(start, len(tokens)):
            hooks = [bare.hook("head", at[0], functools.partial(change, *at)) for at in heads if means]
            total += float(bare.logits(tokens[:end], *hooks).log_softmax(-1)[tokens[end]])
        return total

    gains, objects = [], result.facts.set_index(["relation", "subject"])["object"]
    chosen = result.head_trials.query("draw == 0")
    for case in chosen.itertuples():
        answer, prompt = (
            objects[case.donor, case.recipient_subject],
            prompts[case.recipient, case.recipient_subject],
        )
        donors = result.facts.query("half == 'choosing' and relation == @case.donor and object != @answer")
        z = [bare.states(ids(text), "head", [0, 1]) for text in donors["prompt"]]
        means = [torch.stack([each[layer][-1] for each in z]).mean(0) for layer in (0, 1)]
        gains.append(log_probability(prompt, answer, means) - log_probability(prompt, answer, None))
    assert_near(chosen["gain"].tolist(), gains, 1e-3)


def test_each_relation_is_asked_in_the_template_that_the_model_knows(planted):
    result = rr.transplant(planted, relation_facts("a [X] {} of a", "a [X] {} is"), donors=1)
    assert set(result.facts["paraphrase"]) == {1} and result.facts["known"].all()


def test_answers_that_cannot_be_told_apart_are_not_paired(model):
    capitals = {"Ann": "Lima", "Bo": "Lima", "Cy": "Lima Alta", "Di": "Oslo"}
    rows = [dict(subject=name, object=city, relation="city") for name, city in capitals.items()]
    rows += [dict(subject=name, object=f"job {n}", relation="job") for n, name in enumerate(capitals)]
    facts = rr.load_facts(rows, templates={"city": ["[X] is in"], "job": ["[X] is a"]})
    pairs = rr.transplant(model, facts, only_known=False, donors=9).pairs
    assert len(pairs) == 12 and (pairs[["donor_subject", "recipient_subject"]] == "Di").any(axis=1).all()


def test_an_answer_that_begins_with_a_blank_does_not_move_the_state(model):
    """The last layer's state decides the next token, so a recipient must then say what its donor does."""
    rows = [
        dict(subject=name, object=answer, relation=relation)
        for n, name in enumerate(("Ann", "Bo", "Cy", "Di"))
        for relation, answer in (("year", f"7{n}"), ("city", f"town {n}"))
    ]
    assert not tokenizer.decode(tokenizer(" 71").input_ids[0]).strip()
    facts = rr.load_facts(rows, templates={"year": ["[X] came in"], "city": ["[X] is at"]})
    result = rr.transplant(model, facts, only_known=False, donors=1)
    donors = prompts_of(result)[list(zip(result.pairs["donor"], result.pairs["donor_subject"], strict=True))]
    expected = [tokenizer.decode(model.logits(text, last=True).argmax()) for text in donors]
    assert result.trials.query("state == 'donor' and layer == 2")["top_token"].tolist() == expected


def test_intervals_cover_when_a_subject_acts_in_both_roles():
    generator, n = np.random.default_rng(0), 16
    pairs = pd.DataFrame(itertools.permutations(range(n), 2), columns=["donor_subject", "recipient_subject"])
    effects = generator.normal(size=(n, 2000))
    values = effects[pairs["donor_subject"]] + effects[pairs["recipient_subject"]]
    both = clustered_mean(*by_both_subjects(values, pairs))
    by_role = clustered_mean(values, [pairs["donor_subject"], pairs["recipient_subject"]])
    assert 0.92 < ((both.low < 0) & (both.high > 0)).mean() < 0.98
    assert ((by_role.low < 0) & (by_role.high > 0)).mean() < 0.87


def test_too_few_subjects_get_their_counts(planted):
    facts = relation_facts()[:16]
    wrong = [replace(fact, object=f"no {row}") if row > 10 else fact for row, fact in enumerate(facts)]
    with pytest.raises(
        rr.RelrecallError, match=r"3 in both 'capital' and 'language'.*8 of 8.*3 of 8 in 'language'"
    ):
        rr.transplant(planted, wrong)
    with pytest.raises(rr.RelrecallError, match="None of these 36 subjects"):
        rr.transplant(planted, "sample")
    with pytest.warns(UserWarning, match="no pair for 'currency'"):
        rr.transplant(planted, relation_facts()[:19], donors=1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(donors=0), "donors"),
        (dict(controls=["no subject"]), r"one \[X\]"),
        (dict(counts=[2]), "heads= or search="),
        (dict(heads=[(7, 0)]), "no layer 7"),
        (dict(heads=[HEAD], counts=[2]), "Lower counts"),
    ],
)
def test_bad_options_are_refused(planted, options, message):
    with pytest.raises(rr.RelrecallError, match=message):
        rr.transplant(planted, relation_facts(), **options)
