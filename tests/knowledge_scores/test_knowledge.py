"""What a model knows, against whole sentences on the bare model."""

import itertools
import math
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from tiny import ARCHITECTURES, adopt, make_hf, make_tokenizer, tiny_model

import relrecall as rr
from relrecall.knowledge_scores import answers
from relrecall.knowledge_scores.result import _interval_over_relations, metrics_by_fact

FACTS = rr.load_facts("sample", per_relation=2)


def whole_sentences(hf, prompt, names):
    tokenizer = make_tokenizer()
    start, scores = len(tokenizer(f"<s>{prompt}").input_ids), {}
    for name in names:
        ids = torch.tensor(tokenizer(f"<s>{prompt} {name}").input_ids)
        log_probabilities = hf(ids[None]).logits[0, start - 1 : -1].detach().log_softmax(-1)
        rank = int((log_probabilities[0] > log_probabilities[0, ids[start]]).sum()) + 1
        scores[name] = float(log_probabilities.gather(1, ids[start:, None]).sum()), rank
    return scores, tokenizer.decode(log_probabilities[0].argmax())


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_column_equals_scoring_whole_sentences(architecture):
    hf = make_hf(architecture)
    for row in rr.knowledge(tiny_model(architecture), FACTS).prompts[::7].itertuples():
        scores, top = whole_sentences(hf, row.prompt, FACTS.objects[row.relation])
        assert (row.log_probability, row.rank) == pytest.approx(scores[row.object], abs=1e-3)
        assert (row.candidate, row.top_prediction) == (max(scores, key=scores.get), top)
        assert math.log(row.candidate_probability) == pytest.approx(max(scores.values())[0], abs=1e-3)


@pytest.mark.parametrize(
    "edits", [[], [rr.Ablate(mlps=[0])], [rr.Hook("blocks.1.hook_resid_post", lambda state: state * 0.5)]]
)
def test_the_search_equals_running_every_candidate(model, edits):
    facts = FACTS[:2]
    fast, plain = (
        rr.knowledge(model.with_edits(*edits), facts, fast=fast, chat="Go on.").prompts
        for fast in (True, False)
    )
    pd.testing.assert_frame_equal(fast, plain, rtol=1e-3)


def test_the_metrics_follow_their_definitions():
    candidates = [["a", "a", "b"], ["x", "c", "c"], ["d", "d", "d"]]
    rows = [
        (fact, fact, "r", name, name != "x" and name != "b", False)
        for fact, names in enumerate(candidates)
        for name in names
    ]
    means = metrics_by_fact(
        pd.DataFrame(rows, columns=["fact", "subject", "relation", "candidate", "correct", "is_top"])
    ).mean(numeric_only=True)
    agreeing = [first == second for names in candidates for first, second in itertools.combinations(names, 2)]
    assert list(means[["accuracy", "consistency", "consistent_accuracy"]]) == pytest.approx(
        [2 / 3, np.mean(agreeing), 1 / 3]
    )


def test_a_real_model_knows_what_it_says_and_guessable_answers_are_flagged(gpt2):
    rows = [
        ("Paris", "France", "Paris is the capital of"),
        ("Paris", "Peru", "Paris is the capital of"),  # the same prompt, so either is right
        ("Lima", "Norway", "Lima is the capital of"),
        ("Nokia Lumia", "Nokia", "The Nokia Lumia is made by"),
        ("Qwzx", "United States", "Qwzx is a citizen of the"),
    ]
    result = rr.knowledge(gpt2, [rr.Fact(subject, object_, "", prompt) for subject, object_, prompt in rows])
    table = result.prompts
    assert table["probability"][0] == table["probability"][1] == pytest.approx(0.33, abs=0.01)
    assert list(table["in_subject"]) == [False, False, False, True, False] and list(
        table["guessable"][2:]
    ) == [False, False, True]
    assert [fact.subject for fact in result.unknown()] == ["Lima"] and len(result.known(flagged=True)) == 4
    assert [fact.subject for fact in result.known()] == ["Paris", "Paris"]
    assert {"Nokia Lumia", "Qwzx"} < {fact.subject for fact in result.unknown(flagged=False)}
    assert rr.knowledge(gpt2, result.facts[:1], bos=False).prompts["probability"][0] == pytest.approx(
        0.04, abs=0.01
    )
    assert len(rr.trace_facts(gpt2, result.known(), kinds=[]).facts) == 2


def test_an_interrupted_run_resumes(model, cache, monkeypatch, passes):
    work, calls = answers._ANSWERS.work, []

    def interrupted(runner, askings, **options):
        calls.append(len(askings))
        if len(calls) == 3:
            raise KeyboardInterrupt
        return work(runner, askings, **options)

    five_to_a_job = replace(answers._ANSWERS, work=interrupted, tokens=lambda *_, **__: 800)
    monkeypatch.setattr(answers, "_ANSWERS", five_to_a_job)
    with pytest.raises(KeyboardInterrupt):
        rr.knowledge(model, FACTS)
    resumed = rr.knowledge(model, FACTS)
    assert sum(calls[3:]) == len(resumed.prompts) - 10
    passes.clear()
    pd.testing.assert_frame_equal(rr.knowledge(model, FACTS).prompts, resumed.prompts)
    assert not passes
    pd.testing.assert_frame_equal(rr.knowledge(model, FACTS, cache=False).prompts, resumed.prompts, rtol=1e-3)


def test_models_line_up_and_give_the_facts_that_all_know(model, tmp_path):
    facts = rr.load_facts("sample")
    results = [rr.knowledge(each, facts) for each in (model, adopt(make_hf("llama", seed=1)))]
    options = dict(by="candidate", templates="any")
    compared = rr.load(rr.compare(results).save(tmp_path))
    first, second = (set(result.known(**options)) for result in results)
    assert set(compared.known(**options)) == first & second and first != second
    assert compared.known(**options).templates.items() <= facts.templates.items()
    accuracy = compared.figures()[1].data[0]
    assert (
        list(accuracy.y) == pytest.approx([result.relations["accuracy"].mean() for result in results])
        and len(set(accuracy.x)) == 2
    )


@pytest.mark.parametrize("alike", [0.0, 1.0])
def test_the_mean_over_relations_is_covered_where_subjects_recur_in_them(alike):
    generator, levels, covered = np.random.default_rng(0), np.linspace(0.3, 0.7, 5), []
    subjects, relations = np.indices((20, 5)).reshape(2, -1)
    facts = pd.DataFrame({"subject": subjects, "relation": relations})
    for _ in range(300):
        draws = np.where(generator.random(100) < alike, generator.random(20)[subjects], generator.random(100))
        low, high = _interval_over_relations(facts.assign(right=1.0 * (draws < levels[relations])), "right")
        covered.append(low <= 0.5 <= high)
    assert 0.92 <= np.mean(covered) <= 0.99


def test_an_answer_in_the_context_is_said_and_flagged_but_not_known(gpt2):
    homes = {"Alice": "Paris", "Bob": "Madrid"}
    facts = [
        rr.Fact(name, city, "r", f"{name} lives in", context=f"{name} lives in {city}.")
        for name, city in homes.items()
    ]
    result = rr.knowledge(gpt2, facts)
    assert result.prompts["is_top"].all() and result.prompts["in_context"].all()
    assert (len(result.known()), len(result.known(flagged=True)), len(result.unknown())) == (0, 2, 0)


@pytest.mark.parametrize(
    ("subject", "answer", "expected"),
    [
        ("Nokia Lumia", "nokia", True),
        ("Tunisia", "Tunis", True),
        ("bulldog", "dog", True),
        ("Romania", "Oman", False),
        ("Apollo 11", "11", True),
        ("Apollo 11", "1", False),
        ("東京大学", "東京", True),
    ],
)
def test_an_answer_is_in_the_subject_if_it_begins_or_ends_a_word_there(model, subject, answer, expected):
    facts = [rr.Fact(subject, answer, "", f"{subject} is", rival="Peru")]
    assert rr.knowledge(model, facts).prompts["in_subject"][0] == expected
    assert rr.conflict(model, facts, explain=False).facts["in_subject"][0] == expected


def test_a_result_stores_only_what_it_used_and_still_gives_whole_facts(model, tmp_path):
    fact = rr.Fact(
        "Oslo", "Norway", "", "Oslo is in", context="Unused.", rival="Peru", paraphrases=["Unasked"]
    )
    result = rr.knowledge(model, [fact], context=False)
    assert list(result.unknown()) == [fact]
    assert list(rr.load(result.save(tmp_path)).facts) == [rr.Fact("Oslo", "Norway", "", "Oslo is in")]
