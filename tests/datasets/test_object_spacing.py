"""The space before an object is the template's, and a prompt says which mention is its subject."""

import pytest

import relrecall as rr
from relrecall.datasets.facts import all_prompts, answer_text, has_ambiguous_subject
from relrecall.datasets.templates import spaced_in

SENTENCES = [
    ("[X] est la capitale de l'[Y].", "Espagne", "Madrid est la capitale de l'Espagne"),
    ("{} est la capitale de l'{}", "Espagne", "Madrid est la capitale de l'Espagne"),
    ("[X] lies in [Y].", "Spain", "Madrid lies in Spain"),
    ("[X] lies in", "Spain", "Madrid lies in Spain"),
    ("[X] pays in [Y].", "€", "Madrid pays in €"),
    ("[X] is written [Y].", "馬德里", "Madrid is written 馬德里"),
    ("[X] - [Y]", "Spain", "Madrid - Spain"),
    ("[X] is pro[Y]", "European", "Madrid is proEuropean"),
    ("[X] 位于 [Y]。", "西班牙", "Madrid 位于 西班牙"),
    ("[X]位于[Y]。", "西班牙", "Madrid位于西班牙"),
    ("[X]位于哪里?", "西班牙", "Madrid位于哪里?西班牙"),
    ("The land of [X] [Y]", "€", "The land of Madrid €"),
]


@pytest.mark.parametrize(("template", "name", "sentence"), SENTENCES)
@pytest.mark.parametrize("column", ["template", "prompt"])
def test_spacing_is_the_templates(column, template, name, sentence):
    facts = rr.load_facts([{"subject": "Madrid", "object": name, "relation": "r", column: template}])
    for same in (facts, rr.load_facts(facts), rr.load_facts(facts.to_frame(), templates=templates_of(facts))):
        ((stored, (prompt, _)),) = all_prompts(same, same[0])
        assert prompt + answer_text(same, same[0], stored, name) == sentence
        assert prompt + answer_text(same, same[0], None, name) == sentence
        assert prompt + spaced_in(stored, prompt, name) == sentence
        assert rr.load_examples(same)[0].text == sentence


def templates_of(facts):
    return facts.templates if any(facts.templates.values()) else None


@pytest.mark.parametrize("slot", ["[Y]", "{}", "[MASK]", "<mask>", "__", "____"])
def test_a_filled_prompt_may_end_in_a_slot(slot):
    facts = rr.load_facts([{"subject": "Rome", "object": "Italie", "prompt": f"Rome est dans l'{slot}."}])
    assert facts.prompts() == ["Rome est dans l'"]
    assert rr.load_examples(facts)[0].text == "Rome est dans l'Italie"


def test_a_prompt_without_a_slot_joins_a_suffix():
    facts = rr.load_facts([{"subject": "Lloyds", "object": "-based", "prompt": "Lloyds is London"}])
    assert rr.load_examples(facts)[0].text == "Lloyds is London-based"


@pytest.mark.parametrize(
    ("cells", "offset", "is_ambiguous"),
    [
        ({"prompt": "Graz, yes Graz, lies in"}, None, True),
        ({"prompt": "Graz, yes Graz, lies in <mask>."}, None, True),
        ({"prompt": "Graz, yes Graz, lies in", "subject_offset": 0}, 0, False),
        ({"prompt": "{}, yes Graz, lies in"}, 0, False),
        ({"prompt": "Graz, yes {}, lies in"}, 10, False),
        ({"prompt": "Graz, yes Graz, lies in", "template": "{}, yes Graz, lies in"}, 0, False),
        ({"prompt": "Graz lies in", "subject_offset": 0}, None, False),
        ({"relation": "r", "template": "[X], yes Graz, lies in"}, None, False),
    ],
)
def test_a_subject_that_recurs_is_ambiguous_unless_singled_out(cells, offset, is_ambiguous):
    (fact,) = rr.load_facts([{"subject": "Graz", "object": "Austria", **cells}])
    assert (fact.subject_offset, has_ambiguous_subject(fact)) == (offset, is_ambiguous)
