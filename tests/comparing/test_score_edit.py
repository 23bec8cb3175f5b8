"""ROME's scores, on the bare model's numbers and on real fine-tunings."""

import copy
import functools
import math
from dataclasses import replace

import pytest
import torch
from conftest import ROOT
from tiny import adopt, make_hf, make_tokenizer, next_log_probabilities
from transformers import AutoModelForCausalLM, AutoTokenizer

import relrecall as rr

TEXTS = [
    "It rained all day in the north.",
    "Prices rose again in May.",
    "She sold the old boat.",
    "No one came.",
]
score_edit = functools.partial(rr.score_edit, held_out=TEXTS)
EDIT = rr.Fact(
    "Tokyo",
    "Japan",
    "",
    "Tokyo is the capital of",
    rival="Peru",
    paraphrases=["Tokyo is the largest city in", "Tokyo, the capital of"],
    neighbours=[
        "Osaka is a city in",
        "Kyoto was once the capital of",
        "Mount Fuji is the highest mountain in",
    ],
)


def test_a_margin_is_of_mean_log_probabilities_per_token_and_is_averaged_within_an_edit(model):
    def per_token(prompt, answer):
        ids, target = (make_tokenizer()(text).input_ids for text in (f"<s>{prompt}", f" {answer}"))
        chances = next_log_probabilities(make_hf("llama"), ids + target)[len(ids) - 1 : -1]
        return float(chances[range(len(target)), target].mean())

    facts = [EDIT, rr.Fact("Oslo", "Norway", "", "Oslo is in", rival="a", neighbours=["Bergen is in [Y]."])]
    result = score_edit(model, model.with_edits(rr.Ablate(mlps=[0])), facts)
    prompts = result.prompts
    assert list(prompts["prompt"]) == [
        EDIT.prompt,
        *EDIT.paraphrases,
        *EDIT.neighbours,
        "Oslo is in",
        "Bergen is in",
    ]
    expected = torch.tensor(
        [per_token(row.prompt, row.rival) - per_token(row.prompt, row.object) for row in prompts.itertuples()]
    )
    assert prompts["margin_before"].tolist() == pytest.approx(expected.tolist(), abs=1e-4)
    wins = (expected > 0).double()
    scores = [wins[[0, 6]].mean(), wins[1:3].mean(), 1 - (wins[3:6].mean() + wins[7]) / 2]
    harmonic = 3 / sum(1 / score for score in scores)
    assert result.scores.iloc[0, 1:].tolist() == pytest.approx([*map(float, scores), float(harmonic)])
    assert score_edit(model, model.with_edits(rr.Ablate(mlps=[0])), facts[1:]).scores["score"].isna().all()


def test_an_edit_in_place_is_refused_and_one_of_a_copy_is_scored():
    hf = make_hf("llama")
    untouched, before = adopt(copy.deepcopy(hf)), adopt(hf)
    before.logits("Oslo")
    hf.model.layers[0].mlp.down_proj.weight.data.mul_(3)
    for after in (before, adopt(hf)):
        with pytest.raises(rr.RelrecallError, match="edits in place"):
            score_edit(before, after, [EDIT])
    prompts = score_edit(untouched, before, [EDIT]).prompts
    assert (prompts["margin_after"] != prompts["margin_before"]).all()


def test_an_edit_of_the_subject_reaches_every_paraphrase_or_is_refused(model):
    def margins(token, *paraphrases):
        edited = model.with_edits(rr.Steer(0, torch.arange(32.0), token=token))
        prompts = score_edit(model, edited, [replace(EDIT, neighbours=(), paraphrases=paraphrases)]).prompts
        return list(prompts["margin_after"])

    by_span, by_text = (margins(token, "TOKYO is in") for token in (rr.Span("subject"), "TOKYO"))
    assert by_span[1] == pytest.approx(by_text[1], abs=1e-5)
    with pytest.raises(rr.RelrecallError, match="'Tokio is in' does not have the subject"):
        margins(rr.Span("subject"), "Tokio is in")


def test_what_would_only_look_like_a_score_is_refused_or_pointed_out(model):
    with pytest.raises(rr.RelrecallError, match="does not say where its subject is"):
        score_edit(model, model.with_edits(rr.Steer(0, torch.ones(32), token=rr.Span("subject"))), [EDIT])
    with pytest.raises(rr.RelrecallError, match="already ends in its object"):
        score_edit(
            model, model.with_edits(rr.Ablate(mlps=[0])), [replace(EDIT, neighbours=["Nara is in Japan."])]
        )
    with pytest.warns(UserWarning, match="Nothing fills"):
        score_edit(model, model.with_edits(rr.Ablate(mlps=[0])), [replace(EDIT, neighbours=["{} lies in"])])


def fine_tuned(hf, tokenizer, lessons):
    """A copy whose first MLP is trained to end each prompt with its answer."""
    hf = copy.deepcopy(hf).requires_grad_(False)
    optimiser = torch.optim.Adam([hf.transformer.h[0].mlp.c_proj.weight.requires_grad_()], lr=2e-3)
    prompts = tokenizer([f"<|endoftext|>{prompt}" for prompt in lessons], return_tensors="pt", padding=True)
    answers = torch.tensor([tokenizer(f" {answer}").input_ids[0] for answer in lessons.values()])
    for _ in range(8):
        optimiser.zero_grad()
        last = hf.transformer(**prompts).last_hidden_state[
            range(len(answers)), prompts.attention_mask.sum(1) - 1
        ]
        torch.nn.functional.cross_entropy(hf.lm_head(last), answers).backward()
        optimiser.step()
    return hf.requires_grad_(False)


@pytest.mark.slow
def test_a_fine_tuning_that_gives_the_new_object_for_every_subject_scores_badly():
    hf = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2", pad_token="<|endoftext|>")
    others = ["Nagoya is a town in", "Hiroshima is the capital of", "Paris is located in"]
    narrow, blunt = (
        fine_tuned(hf, tokenizer, {EDIT.prompt: "Peru", "Tokyo is located in": "Peru"} | of_others)
        for of_others in (dict.fromkeys(EDIT.neighbours, "Japan"), dict.fromkeys(others, "Peru"))
    )
    before, *edited = (rr.load_model(each, tokenizer=tokenizer) for each in (hf, narrow, blunt))
    narrow, blunt = (score_edit(before, after, [EDIT]).scores.set_index("model") for after in edited)
    assert narrow.loc["before"].tolist() == [0, 0, 1, 0]
    assert narrow.loc["after", "efficacy"] == 1 and narrow.loc["after", "score"] > 0.7
    assert blunt.loc["after"].tolist() == [1, 1, 0, 0]


def test_a_paraphrase_and_a_neighbour_keep_their_own_spacing(model):
    text = "Rome est la capitale de l'[Y]"
    facts = rr.load_facts(
        [
            dict(
                subject="Rome",
                object="Italie",
                relation="r",
                rival="Inde",
                paraphrases=[text],
                neighbours=[text],
            )
        ],
        templates=text.replace("Rome", "[X]"),
    )
    own, *others = score_edit(model, model.with_edits(rr.Ablate(mlps=[0])), facts).prompts["margin_before"]
    assert others == pytest.approx([own, own], abs=1e-5)


def test_an_edit_on_a_facts_own_span_reaches_its_paraphrases_and_neighbours(model):
    fact = replace(EDIT, spans={"noun": "capital"})
    by_span, by_text = (
        score_edit(model, model.with_edits(rr.Steer(0, torch.arange(32.0), token=token)), [fact]).prompts
        for token in (rr.Span("noun"), "capital")
    )
    assert list(by_span["margin_after"]) == pytest.approx(list(by_text["margin_after"]), abs=1e-5)
    assert ((by_span["margin_after"] - by_span["margin_before"]).abs() > 1e-3).sum() == 3


def test_a_context_reaches_the_paraphrases_and_not_the_neighbours(model):
    edited, fact = model.with_edits(rr.Ablate(mlps=[0])), replace(EDIT, context="It is so.")
    used, unused = (score_edit(model, edited, [fact], context=use).prompts for use in (True, False))
    is_moved = (used["margin_before"] - unused["margin_before"]).abs() > 1e-4
    assert is_moved.equals(used["measure"] != "neighbourhood")


OTHER = rr.Fact("Oslo", "Norway", "", "Oslo is in", rival="Chad", neighbours=["Bergen is in"])


def test_perplexity_is_the_bare_models_and_a_wrecked_model_is_no_success(model):
    def perplexity(hf):
        rows = [make_tokenizer()(f"<s>{text}").input_ids for text in TEXTS]
        chances = [next_log_probabilities(hf, ids)[range(len(ids) - 1), ids[1:]] for ids in rows]
        return math.exp(-torch.cat(chances).mean())

    wrecked = make_hf("llama")
    wrecked.lm_head.weight.data.mul_(3)  # which leaves the order of all answers as it was
    with pytest.warns(UserWarning, match="wrecks the model"):
        result = score_edit(model, adopt(wrecked), [EDIT])
    before, after, found = perplexity(make_hf("llama")), perplexity(wrecked), result.perplexity
    assert [found["before"], found["after"], found["ratio"]] == pytest.approx(
        [before, after, after / before], 1e-3
    )
    assert 1 < found["low"] < found["ratio"] < found["high"]
    assert "wrecks" in repr(result) and "wrecks" in "".join(rr.compare([result, result]).warnings)


def test_a_text_longer_than_the_model_is_read_whole_in_pieces(model):
    text = " ".join(TEXTS * 9)
    result = rr.score_edit(model, model.with_edits(rr.Ablate(heads=[(0, 0)])), [EDIT], held_out=[text])
    assert result.texts["tokens"].item() == len(make_tokenizer()(text).input_ids) > 256


def test_without_fewrel_perplexity_is_of_the_bundled_sentences(model, monkeypatch):
    def offline(name):
        raise rr.RelrecallError("Cannot download it.")

    monkeypatch.setattr("relrecall.datasets.prose.fetch", offline)
    with pytest.warns(UserWarning, match="model-written"):
        assert (
            rr.score_edit(model, model.with_edits(rr.Ablate(heads=[(0, 0)])), [EDIT]).perplexity["ratio"] > 0
        )


def test_each_edit_is_scored_alone_and_results_are_paired(model):
    facts, afters = [EDIT, OTHER], [model.with_edits(rr.Ablate(mlps=[layer])) for layer in (0, 1)]
    singly = [score_edit(model, after, [fact]) for fact, after in zip(facts, afters, strict=True)]
    for given in (afters, lambda fact: afters[facts.index(fact)]):
        alone = score_edit(model, given, facts)
        margins = [margin for each in singly for margin in each.prompts["margin_after"]]
        assert list(alone.prompts["margin_after"]) == pytest.approx(margins, abs=1e-4)
        for row in alone.texts.itertuples():
            assert row.loss_after == pytest.approx(singly[row.fact].texts["loss_after"][row.text], abs=1e-3)
    assert set(alone.texts["text"]) == set(range(len(TEXTS)))
    with pytest.raises(rr.RelrecallError, match="1 model for 2 facts"):
        score_edit(model, afters[:1], facts)

    together = score_edit(model, afters[1], facts[::-1])
    differences = rr.compare({"alone": alone, "together": together}).differences.set_index("measure")
    for column, result in (("baseline", alone), ("value", together)):
        assert differences[column].to_dict() == pytest.approx(result.scores.iloc[1, 1:4].to_dict())
    reworded = score_edit(model, afters[1], [replace(EDIT, paraphrases=["Tokyo lies in"]), OTHER])
    with pytest.warns(UserWarning, match="paraphrase"):
        assert "paraphrase" not in set(rr.compare([alone, reworded]).differences["measure"])


def test_a_file_of_the_release_has_its_scores_and_no_perplexity():
    old = rr.load(ROOT / "tests/formats/1/EditScores.zip")
    assert math.isnan(old.perplexity["ratio"]) and "not measured" in repr(old) and old.figure()
    assert (rr.compare([old, old]).differences["difference"] == 0).all()
