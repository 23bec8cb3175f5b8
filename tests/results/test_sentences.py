"""A page says what its numbers show, and no more."""

import re
from dataclasses import replace

import pandas as pd
import planted_results as planted
import pytest
import torch
from conftest import ROOT
from planted_results import curve

import relrecall as rr
from relrecall.blocks import Headline, HeatMaps, Table
from relrecall.flow.dissection.story import EMERGES, ENRICHED, KNOWS, TRAVELS, WRITES
from relrecall.results.peaks import HEAD_NAMES

PLATEAU = curve(dict.fromkeys(range(20, 26), 0.43) | {26: 0.45, 27: 0.40})


def words(result):
    """The page's own, without its tables."""
    parts = []
    for block in result.page():
        parts += [getattr(block, name, "") for name in ("text", "title", "caption")]
        parts += (
            block.figures
            if isinstance(block, Headline)
            else [own.title for own in getattr(block, "maps", ())]
        )
    return " ".join(filter(None, parts))


def blocks(result, kind):
    return [block for block in result.page() if isinstance(block, kind)]


@pytest.mark.parametrize(
    ("costs", "sentence"),
    [
        (PLATEAU, "costs most around layers 20 to 26, a near tie: 45% of the probability around layer 26."),
        (curve({3: 0.59, 16: 0.6}), "costs most around layers 3 and 16, a near tie: 60% of the"),
        (curve({3: 0.5, 16: 0.6}), "costs most around layer 16: 60% of the probability."),
        (curve({16: 0.04}), "costs at most 4.0% of the probability."),
        (curve({}, rest=-0.2), "costs nothing in any window."),
        ([curve({3: 0.9}), curve({3: -0.5})], "has no clear peak: its largest cost is 20% ("),
    ],
)
def test_a_knockout_gives_ranges_and_near_ties(costs, sentence):
    result = planted.knockout(subject=costs)
    for text in (words(result), repr(result), planted.dissection(knockout=result).story[TRAVELS]):
        assert f"Blocking the subject {sentence}" in text


def test_over_facts_a_layer_ties_unless_the_facts_agree_that_it_is_lower():
    def said(at_three):
        return repr(planted.knockout(subject=[curve({3: cost, 16: 0.6}) for cost in at_three]))

    assert "around layer 16: 60%" in said([0.39, 0.4, 0.41, 0.4])
    assert "around layers 3 and 16, a near tie" in said([0.0, 0.8, 0.1, 0.7])


@pytest.mark.parametrize(
    ("relation", "ending"),
    [
        ({10: 0.5, 11: 0.5}, "So the relation is needed most at earlier layers than the subject."),
        ({28: 0.5}, "So the subject is needed most at earlier layers than the relation."),
        ({22: 0.5}, "Those layers give no order."),
        ({3: 0.5, 29: 0.49}, "Those layers give no order."),
        ({3: 0.05}, "around layer 26."),
    ],
)
def test_no_order_is_drawn_from_a_tie(relation, ending):
    result = planted.dissection(knockout=planted.knockout(subject=PLATEAU, relation=curve(relation)))
    assert result.story[TRAVELS].endswith(ending)


def test_a_traces_strongest_cell_is_marked_and_its_ties_are_named():
    result = planted.trace(0.9, 0.1, [[0.5, 0.48, 0.0], [0.0, 0.0, -0.7], [0.0, 0.52, 0.1]], kind="mlp")
    assert (
        "at 'Oslo' in layers 0 and 1; and at ' in' in layer 1, a near tie: +0.520 at ' in' in layer 1."
        in words(result)
    )
    assert blocks(result, HeatMaps)[0].maps[0].marked == (2, 1)
    late_subject = replace(result, subject_range=(1, 2))  # whose map leaves out the first row
    assert blocks(late_subject, HeatMaps)[0].maps[0].marked == (1, 1)
    assert "nothing to bring back" in words(planted.trace(0.1, 0.3)) and "Most" not in repr(
        planted.trace(0.1, 0.3)
    )
    flat = planted.trace(0.9, 0.1, [[0.0, -0.1]] * 3)
    assert blocks(flat, HeatMaps)[0].maps[0].marked is None and "outlined" not in words(flat)


def test_heads_that_tie_are_named_together():
    result = planted.trace(0.9, 0.1, [[0.0, 0.0, 0.29], [0.3, 0.1, 0.0]], kind="head", token=-1)
    assert "heads 1.0 and 0.2 (a near tie) bring most back: +0.300 for 1.0." in words(result)
    assert blocks(result, HeatMaps)[0].maps[0].marked == (0, 1)  # its rows are heads
    head = planted.saved("Head")
    shares = dict(attention_prefix=0.05, attention_subject=0.44, attention_relation=0.46, attention_last=0.05)
    assert "most to the relation and the subject (a near tie): 46% to the relation." in repr(
        replace(head, facts=head.facts.assign(**shares))
    )
    circuit = planted.saved("Circuit")
    drops = torch.zeros(3, 4).index_put_((torch.arange(3), torch.arange(3)), torch.tensor([0.9, 0.5, 0.49]))
    searched = replace(circuit, settings=circuit.settings | {"heads": "search"}, drops={"other": drops})
    assert "Head 2.2 is in a near tie with 1.1." in repr(searched)


@pytest.mark.parametrize(
    ("ranks", "first_layer", "sentence"),
    [
        ([1, 5, 1], 2, "from layer 2 on. The answer also leads in layer 0, and is then overtaken."),
        (
            [1, 1, 4],
            float("nan"),
            "predicts ' the'. The answer leads in layers 0 and 1, and is then overtaken.",
        ),
        ([5, 1, 1], 1, "from layer 1 on. No sublayer"),
    ],
)
def test_the_lens_does_not_hide_an_earlier_lead(ranks, first_layer, sentence):
    result = rr.LogitLens(
        facts=planted.facts(rank=ranks[-1], first_layer=first_layer, prediction=" the"),
        cells=pd.DataFrame({"position": "last token", "layer": range(3), "rank": ranks}),
        events=pd.DataFrame({"sublayer": ["mlp"], "layer": 0, "event": False}),
    )
    assert sentence in repr(result)


def test_a_lens_map_names_every_cell_with_the_best_rank():
    cells = pd.MultiIndex.from_product([range(3), range(4)], names=["position", "layer"]).to_frame(
        index=False
    )
    cells = cells.assign(fact=0, target="Norway", target_token=" Norway", rank=[9] * 8 + [2, 1, 1, 1])
    cells = cells.assign(role="prompt", sought="target 1")
    result = rr.LensMap(
        facts=planted.facts(), cells=cells.assign(token=cells["position"].map("aba".__getitem__))
    )
    assert "best at 'a' (token 2) in layers 1 to 3, a near tie: rank 1 in layer 1." in repr(result)


@pytest.mark.parametrize(
    ("result", "verdict"),
    [
        (
            planted.trace(0.05, 0.005),
            "With noise on the subject, the probability falls by 90%, from 0.050 to 0.005. That total effect, 0.045, "
            "is under the consistency paper's gate of 0.1, which so low a probability can never reach.",
        ),
        (
            planted.trace(0.5, 0.4004),
            "That total effect, 0.0996, is under the consistency paper's gate of 0.1.",
        ),
        (planted.trace(0.2, 0.3), "the probability rises from 0.200 to 0.300."),
        (planted.trace(0.9, 0.1, threshold=0.5), "reaches the gate of 0.5 (the consistency paper's is 0.1)."),
        (planted.trace(0.9, 0.9, swap=["Bern"]), "With another subject, the probability stays at 0.900."),
    ],
)
def test_the_gate_is_stated_with_its_numbers_and_as_no_verdict(result, verdict):
    assert verdict in result.verdict and verdict in words(result)
    assert not re.search("evidence|depends on the subject", words(result))
    assert ("swap= tests for that" in words(result)) == result.recalled


def test_doubts_are_carried_into_the_later_sections():
    def doubted(result, doubt):
        assert (doubt in words(result)) == any(doubt in answer for answer in result.story.values())
        return [question for question, answer in result.story.items() if doubt in answer]

    assert not doubted(planted.dissection(with_others=[0.01, 0.03]), "Read this with care")
    weak = planted.dissection(0.05, 0.005)
    assert doubted(weak, "0.005, a total effect that is under the gate") == [TRAVELS, EMERGES, WRITES]
    assert "brings most back in layer 1" in weak.story[ENRICHED] and "was not tried" in weak.story[KNOWS]
    always = planted.dissection(0.9, 0.1, with_others=[0.8, 0.9])
    assert (
        "With 2 other subjects, the answer's probability falls by 6%, from 0.900 to 0.850"
        in always.story[KNOWS]
    )
    assert doubted(always, "keeps half or more of its probability") == [ENRICHED, TRAVELS, EMERGES, WRITES]


def test_the_headline_of_direct_effects_adds_up():
    result = planted.direct_effects(
        [[2.0, 0.5], [1.0, 0.48]], embedding=0.25, biases=1.5, edits=0.0, mlps=-3.0
    )
    assert (
        "is +2.73 against the vocabulary's mean: +0.25 from the embedding, +1.50 from biases, +3.98 from heads and "
        "-3.00 from MLPs. The heads that add most are 0.0 with +2.00, most of all from the subject; 1.0 with"
    ) in words(result)
    assert "Head 1.1 is in a near tie with 0.1." in words(result)
    even = replace(result, source_effects=result.head_effects[..., None].expand(-1, -1, -1, 4) / 4)
    assert "0.0 with +2.00, from no clear source;" in words(even)
    assert "No head adds to it." in words(planted.direct_effects([[-1.0, -2.0]], mlps=1.0))


def test_compared_traces_keep_their_names_and_say_which_rows_count():
    result = rr.compare({"plain": planted.trace(0.9, 0.1), "mlp": planted.trace(0.9, 0.1, kind="mlp")})
    assert result.similarities.loc["plain", "mlp"] == pytest.approx(1)
    assert [panel.title.partition(":")[0] for panel in blocks(result, HeatMaps)[0].maps] == ["plain", "mlp"]
    assert all(
        "Over the subject's rows alone, the maps' cosine" in text for text in (words(result), repr(result))
    )


def test_a_knowledge_page_tells_saying_from_choosing_and_shows_its_misses():
    result = planted.knowledge([True] * 19 + [False], [True] * 18 + [False, True])
    assert (
        "next words are the object for 95.0% (19 of 20). Made to choose among the candidates, it picks"
        in words(result)
    )
    missed, said = (
        table.frame[: table.rows][["prompt", "unaided", "choice"]] for table in blocks(result, Table)[1:]
    )
    assert missed.values.tolist() == [["City19 is in", "wrong", "right"]]
    assert said.values.tolist()[0] == ["City18 is in", "right", "wrong"]


def test_there_is_no_mean_and_no_consistency_of_one_thing():
    one, two = (planted.knowledge([False] * 2, [True, False], templates) for templates in (1, 2))
    for result in (one, rr.compare({"a": one, "b": one})):
        assert not re.search("over relations|onsisten", words(result) + repr(result))
    assert "consistency among candidates" in words(two)
    known = planted.saved("KnownFacts")
    single = planted.knockout(subject=PLATEAU)
    for result in (replace(known, facts=known.facts[:1]), rr.compare([single, single]), single):
        assert not re.search("[Mm]ean (?!change over layers)|means|95%", words(result) + repr(result))


@pytest.mark.parametrize("kind", ["HeadTrace", "DirectEffects", "Dissection", "Circuit", "Head"])
def test_a_heads_name_is_explained_once(kind):
    assert words(planted.saved(kind)).count(HEAD_NAMES.text) == 1


def test_no_message_leaves_its_plural_open():
    assert not [path for path in (ROOT / "relrecall").rglob("*.py") if "(s)" in path.read_text("utf-8")]
