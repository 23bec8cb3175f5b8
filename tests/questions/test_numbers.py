"""SmolLM2 spells a number as a space and single digits. Every analysis must read all of it, and its end."""

import math

import pytest
import torch
from tiny import assert_far, next_log_probabilities
from transformers import AutoModelForCausalLM, AutoTokenizer

import relrecall as rr
from relrecall.linear_maps.prompts import NOT_APART

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
WALL = "The Berlin Wall fell in the year"


@pytest.fixture(scope="module")
def bare():
    """The bare model's log-probabilities after each of a text's last tokens, and those tokens' ids."""
    hf, tokenizer = (
        AutoModelForCausalLM.from_pretrained(NAME, dtype="float32"),
        AutoTokenizer.from_pretrained(NAME),
    )

    def read(text, count):
        ids = tokenizer(f"<|endoftext|>{text}").input_ids
        return next_log_probabilities(hf, ids[:-1])[-count:], torch.tensor(ids[-count:])[:, None]

    return read


def test_the_lens_and_direct_effects_read_every_digit(smol, bare):
    asked = dict(prompt=[WALL, WALL], target=["1989", "1204"])
    lens, effects = rr.logit_lens(smol, **asked), rr.direct_effects(smol, **asked)
    assert list(lens.facts["token"]) == list(effects.facts["token"]) == asked["target"]
    for row, year in enumerate(asked["target"]):
        log_probabilities, ids = bare(f"{WALL} {year}", 5)
        own = log_probabilities.gather(1, ids)
        assert lens.facts["probability"][row] == pytest.approx(math.exp(own[1:].sum()), rel=1e-3)
        assert lens.facts["rank"][row] == (log_probabilities >= own)[1:].sum(1).max()
        for result in (lens, effects):
            assert result.facts["whole_probability"][row] == pytest.approx(math.exp(own.sum()), rel=1e-3)
        centred = own[1:, 0] - log_probabilities[1:].mean(1)
        assert effects.facts["logit"][row] == pytest.approx(float(centred.sum()), rel=1e-3)
    assert lens.facts["rank"][0] == 1 < lens.facts["rank"][1] and list(lens.facts["prediction"]) == [
        " 1989",
        " 1989",
    ]
    assert_far(*effects.head_effects)
    assert rr.logit_lens(smol, WALL).facts["target"][0] == " 1989"


def test_a_rival_is_compared_where_it_first_differs(smol, bare):
    result = rr.direct_effects(smol, WALL, target="1989", rival="1961")
    (log_probabilities,), _ = bare(f"{WALL} 198", 1)
    eight, six = (smol.tokenizer.encode(digit, bos=False).ids[0] for digit in "86")
    assert (result.facts["token"][0], result.settings["rival"], result.tokens[-3:]) == (
        "8",
        "6",
        (" ", "1", "9"),
    )
    assert result.facts["logit"][0] == pytest.approx(
        float(log_probabilities[eight] - log_probabilities[six]), abs=1e-3
    )
    with pytest.warns(UserWarning, match="one begins the other"):
        some = rr.direct_effects(smol, [WALL, WALL], target=["1989", "19"], rival="1961")
    assert len(some.facts) == some.settings["left_out_for_rival"] == 1


def test_an_answer_must_end_where_the_object_does(smol, bare):
    prompt = "Q: What is 5 + 6?\nA: The answer is"
    facts = [rr.Fact("5 + 6", name, name, prompt, candidates=("1", "11", "7")) for name in ("1", "11")]
    table = rr.knowledge(smol, facts).prompts
    assert smol.generate(prompt, 4, bos=True) == " 11."
    assert list(table["is_top"]) == list(table["correct"]) == [False, True]
    assert set(table["candidate"]) == {"11"} and set(table["top_prediction"]) == {" 11"}
    log_probabilities, ids = bare(f"{prompt} 1", 2)
    assert table["log_probability"][0] == pytest.approx(
        float(log_probabilities.gather(1, ids).sum()), abs=1e-3
    )


def test_an_object_and_a_rival_that_begins_it_are_compared_with_their_ends(smol):
    prompt = "Q: What is 5 + 6?\nA: The answer is"
    facts = [rr.Fact("5 + 6", own, own, prompt, rival=other) for own, other in (("11", "1"), ("1", "11"))]
    table = rr.knowledge(smol, facts, rival=True).prompts
    assert list(table["beats_rival"]) == [True, False] and table["beats_rival"].dtype == bool
    assert list(table["rival_probability"]) == pytest.approx(list(table["probability"][::-1]), rel=1e-3)


def test_the_lens_map_reaches_the_position_that_predicts_a_number(smol):
    last = rr.lens_map(smol, WALL, targets=["1989", "Berlin"]).cells.query("target == '1989'").iloc[-1]
    assert (last["token"], last["target_token"], last["rank"]) == (" ", "1", 1)


def test_a_default_rival_of_one_digit_is_refused(model):
    with pytest.raises(rr.RelrecallError, match="default rival is one token"):
        rr.trace(
            model, "Oslo fell in", subject="Oslo", target="7354", measure="logit_diff", samples=1, token=-1
        )


def test_a_wrong_year_is_neither_ranked_first_nor_guessable_nor_once_in_the_lead(smol):
    facts = [rr.Fact("Berlin Wall", "1204", "fell", WALL)]
    (row,) = rr.knowledge(smol, facts).prompts.itertuples()
    (missed,) = rr.diagnose(smol, facts).facts.itertuples()
    assert row.rank == missed.rank == rr.logit_lens(smol, facts).facts["rank"][0] > 1
    assert missed.prediction == " 1989" and missed.lens_rank > 1 and not row.is_top


def test_a_linear_map_reads_after_what_all_objects_share_or_declines(smol):
    def years(*names):
        rows = [dict(subject=f"War {number}", object=name, relation="r") for number, name in enumerate(names)]
        return rr.load_facts(rows, templates="[X] ended in")

    with pytest.raises(rr.RelrecallError, match=NOT_APART):
        rr.fit_lre(smol, years("1989", "1945", "1204"), layer=27)
    assert list(rr.evaluate_lre(smol, years("1989", "1945", "1204")).relations["status"]) == [NOT_APART]
    lre = rr.fit_lre(smol, years("1989", "1945"), layer=28, beta=1)
    assert smol.tokenizer.decode(lre.settings["lead_ids"]) == " 19"
    (prediction,) = lre.predict("War 0")["prediction"]
    assert prediction.startswith(" 19") and prediction.strip().isdecimal()


def test_a_bos_is_never_a_turn_marker(smol):
    traced = rr.trace(smol, "Oslo is in", subject="Oslo", token=-1, samples=1, bos=True)
    assert traced.tokens[0] == traced.settings["bos_token"] == "<|endoftext|>"
    chat = rr.logit_lens(smol, "Hello", chat=True, bos=True)
    assert chat.settings.get("bos_token") is None
    old = rr.logit_lens(smol, "Hello", bos="bos_token")  # as the migration names it in files that do not
    assert old.settings["bos_token"] == "<|im_start|>"


@pytest.mark.parametrize("number", ["3.5", "1,000", "-5", "\N{MINUS SIGN}5", "$10,000", "-$5", ".5"])
def test_a_number_is_read_with_its_sign_and_separators(model, number):
    (fact,) = rr.logit_lens(model, "It is", target=f"{number} or so").facts.itertuples()
    assert fact.token.strip() == number


def test_a_top_prediction_goes_on_after_a_sign_whichever_number_is_the_target(gpt2):
    prompt = "It costs $10,000. It costs $10,000. It costs"
    facts = rr.logit_lens(gpt2, [prompt] * 3, target=[None, "7", "$10.5"]).facts
    assert {facts["target"][0], *facts["prediction"]} == {" $10,000"}
    with pytest.raises(rr.RelrecallError, match="one answer's token ids"):
        rr.logit_lens(gpt2, [prompt] * 2, target=[1989, 1945])


def test_a_trace_has_no_contrast_with_a_rival_that_its_target_begins(model):
    options = dict(measure="logit_diff", rival="Peru, Lima", samples=1)
    with pytest.raises(rr.RelrecallError, match="one begins the other"):
        rr.trace(model, "Lima is in", subject="Lima", target="Peru", **options)
    facts = [rr.Fact("Lima", name, name, "Lima is in") for name in ("Peru", "Norway")]
    with pytest.warns(UserWarning, match="1 prompt.* left out"):
        study = rr.trace_facts(model, facts, kinds=["mlp"], threshold=-1, **options)
    assert list(study.facts["traced"]) == [False, True] and study.settings["left_out_for_rival"] == 1


def test_half_a_letter_is_read_to_its_end(gpt2):
    prompt = "Столица Франции — Париж. Столица Франции —"
    facts = rr.logit_lens(gpt2, [prompt] * 3, target=["Париж", "Банан", None]).facts
    assert list(facts["token"]) == [" П", " Б", " П"]
    assert facts["rank"][0] == 1 < facts["rank"][1] and facts["probability"][1] < facts["probability"][0] / 10
