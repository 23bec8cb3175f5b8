"""Circuits, against hooks on the bare model and on a model with planted ones."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import HOOKED
from planted import CIRCUITS, circuit_model, favoured_facts
from tiny import (
    adopt,
    assert_near,
    hf_blocks,
    hf_part,
    make_hf,
    make_tokenizer,
    next_log_probabilities,
    tiny_model,
)

import relrecall as rr
from relrecall.cli import main
from relrecall.results.intervals import clustered_ratio

HEADS = [(layer, head) for layer in range(3) for head in range(4)]
ANY = dict(only_known=False, random_sets=1)
tokenizer = make_tokenizer()


@pytest.fixture(scope="module")
def planted():
    return circuit_model()


@pytest.fixture(scope="module")
def facts(model):
    return favoured_facts(model, ["one", "two"])


def pairs(table):
    return list(zip(table["layer"], table["head"], strict=True))


def bare(hf, row, replaced=(), means=None):
    """The log-probability of a fact's object, each token in a pass of its own; and `z`, [token, layer, head, unit]."""
    ids, total, seen = tokenizer(f"<s>{row.prompt}").input_ids, 0.0, []

    def hook(layer, place, args):
        z = args[0][0, -1].view(4, -1)
        seen.append(z.clone())
        for head in (head for own_layer, head in replaced if own_layer == layer):
            z[head] = means[place, layer, head]

    for token in tokenizer(row.target).input_ids:
        if tokenizer.decode(token).strip():
            place = len(seen) // 3
            handles = [
                hf_part(block, "self_attn.o_proj", "attn.c_proj").register_forward_pre_hook(
                    lambda _, args, layer=layer, place=place: hook(layer, place, args)
                )
                for layer, block in enumerate(hf_blocks(hf))
            ]
            with torch.no_grad():
                total += float(hf(torch.tensor([ids])).logits[0, -1].log_softmax(0)[token])
            for handle in handles:
                handle.remove()
        ids.append(token)
    return total, torch.stack(seen).unflatten(0, (-1, 3))


def half(result, name, relation=None):
    rows = result.facts[result.facts["half"] == name]
    return list((rows if relation is None else rows[rows["relation"] == relation]).itertuples())


@pytest.mark.parametrize(("architecture", "mean_over"), [("llama", "relation"), ("gpt2", "all")])
def test_drops_and_shares_equal_hooks_on_the_bare_model(architecture, mean_over):
    hf, model = make_hf(architecture), tiny_model(architecture)
    result = rr.circuit(model, favoured_facts(model, ["one", "two"]), counts=[3], mean_over=mean_over, **ANY)
    choosing, testing = half(result, "choosing", "two"), half(result, "testing", "two")
    averaged = half(result, "choosing") if mean_over == "all" else choosing
    means = torch.stack([bare(hf, row)[1] for row in averaged]).mean(0)

    def m(rows, replaced):
        return np.mean([bare(hf, row, replaced, means)[0] for row in rows])

    drops = m(choosing, []) - np.array([m(choosing, [head]) for head in HEADS])
    assert_near(result.drops["two"].flatten(), drops, 1e-3)
    top = [HEADS[place] for place in np.argsort(-drops)[:3]]
    assert pairs(result.heads.query("relation == 'two'")) == top
    all_kept, none_kept = m(testing, []), m(testing, HEADS)

    def shares(heads):
        both = [m(testing, set(HEADS) - set(heads)), m(testing, heads)]
        return (np.array(both) - none_kept) / (all_kept - none_kept)

    assert_near(
        result.curves.set_index("relation").loc["two", ["alone", "without"]].tolist(), shares(top), 1e-3
    )
    borrowed = result.transfer.set_index(["relation", "source"]).loc["two", "one"]
    assert_near(
        borrowed[["alone", "without"]].tolist(), shares(pairs(result.heads.query("relation == 'one'"))), 1e-3
    )


@pytest.mark.filterwarnings("ignore:The heads make no clear difference")
def test_a_number_is_ablated_at_each_of_its_tokens(model, facts):
    numbers = [replace(fact, object=f"{7 - place}{place}7") for place, fact in enumerate(facts[:8])]
    hf, result = make_hf("llama"), rr.circuit(model, numbers, heads=[(0, 1), (2, 3)], counts=[2], **ANY)
    means = torch.stack([bare(hf, row)[1] for row in half(result, "choosing")]).mean(0)
    expected = [
        [bare(hf, row, replaced, means)[0] for replaced in ([], HEADS, [(0, 1), (2, 3)])]
        for row in half(result, "testing")
    ]
    assert len(means) == 3
    assert_near(
        result.scores.query("set == 'chosen'")[["all_kept", "none_kept", "without"]].to_numpy(copy=True),
        expected,
        1e-5,
    )


def test_planted_circuits_are_recovered_and_serve_only_their_like(planted):
    model, facts = planted
    missed = [rr.Fact("Oslo", "Peru", "near")]
    result = rr.circuit(model, facts + missed, counts=[1, 2])
    assert list(result.facts["half"][~result.facts["known"]]) == ["unused"]
    assert {relation: set(pairs(own)) for relation, own in result.heads.groupby("relation")} == CIRCUITS
    both = result.curves.query("heads == 2")
    assert list(both["alone"]) == pytest.approx([1] * 3, abs=0.02)
    assert list(both["without"]) == pytest.approx([0] * 3, abs=0.02)
    assert (both["alone_less_random_low"] > 0).all() and (both["without_less_random_high"] < 0).all()
    for cell in result.transfer.merge(result.overlap).query("heads == 2").itertuples():
        is_same = int(CIRCUITS[cell.relation] == CIRCUITS[cell.source])
        assert (cell.alone, cell.without, cell.shared) == pytest.approx(
            (is_same, 1 - is_same, 2 * is_same), abs=0.02
        )


def test_random_heads_are_as_many_of_the_same_layers(planted):
    model, facts = planted
    result = rr.circuit(model, facts[:16], heads=[(0, 0), (1, 0), (1, 1), (1, 2), (1, 3)], counts=[1, 5])
    assert list(result.curves["alone_random"]) == pytest.approx([0, 1], abs=0.02)
    assert result.curves["alone_less_search"][0] < -0.5 and "this test favours them" in result._repr_html_()


def test_no_subject_both_chooses_and_tests(planted):
    model, facts = planted
    again = [replace(fact, prompt=f"of {fact.subject} is") for fact in facts[:16]]
    result = rr.circuit(model, facts[:32] + again, counts=[2], random_sets=1)
    assert (result.facts.groupby(["relation", "subject"])["half"].nunique() == 1).all()
    alone = rr.circuit(model, facts[31:15:-1], counts=[2], random_sets=1)
    assert {row.subject for row in half(alone, "testing")} == {
        row.subject for row in half(result, "testing", "also near")
    }
    left_out = 0
    for cell in result.transfer.itertuples():
        chose = {row.subject for row in half(result, "choosing", cell.source)}
        tested = half(result, "testing", cell.relation)
        assert cell.count == sum(row.subject not in chose for row in tested)
        left_out += len(tested) - cell.count
    assert left_out


@pytest.mark.parametrize("edits", [[], [rr.Steer(0, torch.linspace(-1, 1, 32), token=rr.Span("last"))]])
def test_packed_variants_equal_one_pass_each(model, edits, passes, cache):
    model = model.with_edits(*edits)
    facts = favoured_facts(model, ["one"])
    plain = rr.circuit(model, facts, counts=[2], fast=False, **ANY)
    passes.clear()
    packed = rr.circuit(model, facts, counts=[2], **ANY)
    assert len(passes) == 3  # the means, the search and the test
    pd.testing.assert_frame_equal(packed.scores, plain.scores, rtol=1e-4)
    assert_near(packed.drops["one"], plain.drops["one"], 1e-3)
    assert rr.circuit(model, facts, counts=[2], **ANY).scores.equals(packed.scores) and len(passes) == 3


@pytest.mark.skipif(HOOKED, reason="hybrids need TransformerLens 4")
@pytest.mark.filterwarnings("ignore:The heads make no clear difference")
def test_a_hybrid_has_heads_only_in_its_attention_layers():
    hf, model = make_hf("lfm2"), tiny_model("lfm2")
    facts = favoured_facts(model, ["one"])
    result = rr.circuit(model, facts, heads=[(1, 2)], **ANY)
    assert set(result.found["layer"]) == {1} and result.drops["one"][[0, 2]].isnan().all()
    seen, projection = [], hf_blocks(hf)[1].self_attn.out_proj

    def score(row, mean=None):
        def hook(_, args):
            z = args[0][0, -1].view(4, -1)
            seen.append(z[2].clone())
            z[2] = z[2] if mean is None else mean

        with projection.register_forward_pre_hook(hook):
            ids = tokenizer(f"<s>{row.prompt}").input_ids
            return next_log_probabilities(hf, ids)[-1, tokenizer(row.target).input_ids[0]]

    clean = torch.stack([score(row) for row in half(result, "choosing")])
    mean = torch.stack(seen).mean(0)
    ablated = torch.stack([score(row, mean) for row in half(result, "choosing")])
    assert_near(result.heads["drop"][0], (clean - ablated).mean(), 1e-3)
    assert rr.head(model, facts, (1, 2)).spans["attention"].sum() == pytest.approx(1)
    with pytest.raises(rr.RelrecallError, match="has no attention heads"):
        rr.head(model, facts, (0, 2))


def test_given_heads_may_be_a_table_or_differ_by_relation(model, facts):
    top = rr.direct_effects(model, facts).top_heads(3)
    given = rr.circuit(model, facts, heads=top, **ANY)
    assert pairs(given.heads) == 2 * pairs(top) and given.settings["counts"] == [1, 2, 3]
    found = rr.circuit(model, facts, counts=[1, 2, 3], **ANY)
    assert_near(given.curves["alone_search"], found.curves["alone"])
    assert_near(rr.circuit(model, facts, heads=found.heads, **ANY).curves["without"], found.curves["without"])


def test_a_probes_heads_are_those_with_the_top_head_scores_on_the_choosing_half(
    folder, facts, tmp_path, capsys
):
    model = rr.load_model(folder, bos=True)
    recall = rr.extract(model, facts, layout="plain")
    probe = rr.fit_probe(recall, probe="ridge", scannable=False)
    result = rr.circuit(model, facts, heads=probe, counts=[3], **ANY)
    whys = [
        probe.explain(recall.examples[row.Index], relation="two", gxa=False)
        for row in half(result, "choosing", "two")
    ]
    order = torch.stack([why.head_scores for why in whys]).mean(0).flatten().argsort(descending=True)
    assert pairs(result.heads.query("relation == 'two'")) == [HEADS[place] for place in order[:3]]
    with pytest.warns(UserWarning, match="tested on other prompts|no clear difference") as caught:
        rr.circuit(model, facts, heads=probe, counts=[1], bos=False, **ANY)
    assert "tested on other prompts" in str(caught[0].message)

    facts.to_frame().to_csv(tmp_path / "facts.csv", index=False)
    flags = [
        "--load",
        str(probe.save(tmp_path)),
        "--data",
        str(tmp_path / "facts.csv"),
        "--counts=3",
        "--all-facts",
    ]
    assert main(["circuit", *flags, "--json"]) == 0
    assert pairs(pd.DataFrame(json.loads(capsys.readouterr().out)["heads"])) == pairs(result.heads)


def test_too_few_known_facts_get_a_message(planted, model):
    with pytest.raises(rr.RelrecallError, match=r"too few known facts.*for 0 of these 36.*only_known=False"):
        rr.circuit(model, "sample")
    with pytest.warns(UserWarning, match="too few known facts of 'also near'"):
        result = rr.circuit(planted[0], planted[1][:23], counts=[1])
    assert list(result.relations["status"]) == ["tested", "too few known facts"] and len(result.curves) == 1


def test_an_object_that_can_be_copied_is_not_known(planted):
    model, facts = planted
    copyable = [replace(fact, context=f"{fact.object} of") for fact in facts[:3]]
    assert rr.knowledge(model, facts.take(range(3)) + copyable).prompts["is_top"].all()
    known = rr.circuit(model, facts[3:16] + copyable, counts=[1], random_sets=1).facts["known"]
    assert known.tolist() == [True] * 13 + [False] * 3


def test_heads_that_make_no_difference_get_no_share(facts):
    hf = make_hf("llama")
    with torch.no_grad():
        for block in hf_blocks(hf):
            block.self_attn.o_proj.weight.mul_(1e-4)
    with pytest.warns(UserWarning, match="no clear difference to 'one', 'two'"):
        result = rr.circuit(adopt(hf), facts, counts=[1], **ANY)
    for table in (result.curves, result.overall, result.transfer):
        assert table.filter(regex="alone|without").isna().all(axis=None)
    assert "no share is given" in repr(result) and "nan" not in next(iter(result.page())).text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(heads=[(1, 9)]), "no head 9"),
        (dict(heads={"one": [(1, 1)]}), "none for the relation 'two'"),
        (dict(heads=[(1, 1)], counts=[2]), "The list has 1 heads"),
        (dict(counts=[0]), "counts must be"),
        (dict(mean_over="facts"), "Choose from: relation, all"),
    ],
)
def test_bad_options_are_named(model, facts, options, message):
    with pytest.raises(rr.RelrecallError, match=message):
        rr.circuit(model, facts, **options, **ANY)


def test_a_ratios_interval_covers_the_truth_though_facts_repeat():
    generator, covered = np.random.default_rng(0), []
    for _ in range(300):
        below = generator.normal(3, 2, size=12)
        above = 0.4 * 3 + 0.8 * (below - 3) + generator.normal(size=12)
        _, low, high = clustered_ratio(above.repeat(3), below.repeat(3), [np.arange(12).repeat(3)])
        covered += [] if np.isnan(low) else [low <= 0.4 <= high]
    assert len(covered) > 280 and 0.92 < np.mean(covered) < 0.98
    assert np.isnan(clustered_ratio([1, 2, 3], [1, -1, 0.5])).all()


def test_lists_of_unlike_lengths_are_not_cut_in_silence(model):
    with pytest.warns(UserWarning, match="only the first 1 of each"):
        rr.circuit(model, favoured_facts(model, ["a", "b"]), heads={"a": HEADS[:3], "b": HEADS[:1]}, **ANY)
