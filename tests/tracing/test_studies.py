from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from conftest import needs_data
from pandas.testing import assert_frame_equal
from tiny import hf_blocks, make_hf, make_tokenizer

import relrecall as rr
from relrecall.models.model import runner_of
from relrecall.questions.corruption import noise_level
from relrecall.tracing.restoring.restoration import Restoration
from relrecall.tracing.studies import findings
from relrecall.tracing.studies import study as study_module
from relrecall.tracing.studies.averages import Averages


def facts_with_candidates(model):
    """Templates that put the subject in different places, and many one-token objects."""
    words = [
        text
        for token in range(900)
        if (text := model.tokenizer.decode([token])).startswith(" ") and text[1:].isalpha()
    ]
    rows = [{"subject": f"Oslo {n}", "object": word.strip(), "relation": "r"} for n, word in enumerate(words)]
    return rr.load_facts(
        rows, templates={"r": ["[X] is in [Y].", "{} is of", "So {} is in {}", "[X] is"]}, per_relation=6
    )


def test_every_row_equals_a_plain_trace(model):
    facts, hf = facts_with_candidates(model), make_hf("llama")
    result = rr.consistency(model, facts, threshold=0.002, samples=2, window=2)
    assert set(result.pairs["target_type"]) == {"top", "candidate"} and 0 < result.pairs["traced"].mean() < 1

    def predicted(prompt, kind):
        ranked = (
            hf(torch.tensor([model.tokenizer.encode(prompt, bos=True).ids]))
            .logits[0, -1]
            .topk(10)
            .indices.tolist()
        )
        return next(
            (
                t
                for t in ranked
                if kind == "top" or model.tokenizer.decode([t]) in {f" {o}" for o in facts.objects["r"]}
            ),
            None,
        )

    for row in result.pairs.itertuples():
        assert row.target_id == predicted(row.base_prompt, row.target_type)
        assert row.consistent == (row.target_id == predicted(row.prompt, row.target_type))
        assert row.correct == (row.target.strip() == row.object)
        assert row.paraphrase_correct == (str(row.prediction).strip() == row.object)
        options = dict(
            subject=row.subject,
            target=[row.target_id],
            kind="mlp",
            window=2,
            samples=2,
            subject_only=True,
            shared_noise=False,
            fast=False,
        )
        base, other = (rr.trace(model, prompt, **options) for prompt in (row.base_prompt, row.prompt))
        assert (row.base_total_effect, row.total_effect) == pytest.approx(
            (base.total_effect, other.total_effect), abs=1e-6
        )
        assert row.traced == (row.factual and min(base.total_effect, other.total_effect) >= 0.002)
        if row.traced:
            torch.testing.assert_close(
                result.traces[row.trace].p_restored, other.p_restored, atol=0, rtol=1e-4
            )
            comparable = base.p_restored.shape == other.p_restored.shape
            assert row.similarity == pytest.approx(
                rr.similarity(base, other) if comparable else np.nan, abs=1e-3, nan_ok=True
            )
    assert result.counts["traced"].sum() == result.pairs["traced"].sum()


def test_other_settings_reuse_what_is_stored(model, study, passes, monkeypatch):
    rr.consistency(model, "sample", threshold=0.005, metric="kl")
    # One embedding vouches for the noise level.
    assert sum(torch.as_tensor(tokens).numel() for tokens in passes) <= 1

    def only_partners(runner, cases, work=study_module._TRACES.work, **options):
        assert all(case.noise_of for case in cases)  # fewer subjects draw other partners
        return work(runner, cases, **options)

    monkeypatch.setattr(study_module, "_TRACES", replace(study_module._TRACES, work=only_partners))
    monkeypatch.setattr(
        study_module,
        "_EFFECTS",
        replace(study_module._EFFECTS, work=lambda *_, **__: pytest.fail("run again")),
    )
    word = study.tables()["surviving_targets"]["target"][0]
    stricter = rr.consistency(model, "sample", threshold=0.01, non_factual=[word])
    assert 0 < stricter.pairs["traced"].sum() < study.pairs["traced"].sum()
    assert word not in set(stricter.pairs.loc[stricter.pairs["traced"], "target"])


@pytest.mark.parametrize("stage", ["_EFFECTS", "_TRACES"])
def test_an_interrupted_study_resumes_to_the_same_result(model, cache, monkeypatch, stage):
    study = rr.consistency(model, "sample", threshold=0.005, cache=False)
    task, done = getattr(study_module, stage), []

    def interrupted(runner, items, **options):
        done.append(tuple(repr(item.cache_key) for item in items))
        if len(done) == 4:
            raise KeyboardInterrupt
        return task.work(runner, items, **options)

    monkeypatch.setattr("relrecall.questions.resuming.PASSES_PER_JOB", 0.5)
    monkeypatch.setattr(study_module, stage, replace(task, work=interrupted))
    with pytest.raises(KeyboardInterrupt):
        rr.consistency(model, "sample", threshold=0.005)
    resumed = rr.consistency(model, "sample", threshold=0.005).pairs
    # Other batches round differently, and a cosine's rounding does not shrink with it.
    pd.testing.assert_series_equal(
        resumed.pop("similarity"), study.pairs.pop("similarity"), rtol=0, atol=1e-5
    )
    assert_frame_equal(resumed, study.pairs, rtol=1e-4)
    assert not set(sum(done[:3], ())) & set(sum(done[4:], ())) and done[4] == done[3]


def test_on_a_cpu_a_job_traces_one_subject_in_all_its_wordings(model, monkeypatch):
    task, jobs = study_module._TRACES, []

    def recorded(runner, cases, **options):
        jobs.append([case.question.subject for case in cases])
        return task.work(runner, cases, **options)

    monkeypatch.setattr(study_module, "_TRACES", replace(task, work=recorded))
    facts = rr.load_facts("sample", per_relation=1)
    rr.consistency(model, facts, threshold=-1, samples=1, cache=False)
    assert [set(job) for job in jobs] == [{fact.subject} for fact in facts] and min(map(len, jobs)) > 1


def test_a_study_where_nothing_passes_still_reports(model, tmp_path):
    result = rr.consistency(model, "sample", threshold=1)
    assert "nothing was traced" in rr.load(result.report(tmp_path).parent)._repr_html_()


@needs_data
def test_romes_noise_level_on_pararel(gpt2):
    subjects = [fact.subject for fact in rr.load_facts("pararel")]
    assert noise_level(runner_of(gpt2), "subjects", subjects) == pytest.approx(0.40, abs=0.005)


def with_map(template, values, **changes):
    values = torch.tensor(values, dtype=torch.float32)
    fields = dict(
        subject_range=(0, len(values)),
        rows=list(range(len(values))),
        corrupted_samples=torch.zeros(1),
        restored_samples=values[None],
    )
    return replace(template, **fields | changes)


def test_findings_on_planted_maps(study):
    a, b = [[1, 0, 0], [0, 0, 0]], [[0, 0, 0], [0, 0, 2]]
    traces = [
        with_map(study.traces[0], values, subject=s)
        for values, s in ((a, "A"), (a, "A"), (b, "B"), (b, "B"), (b, "A"))
    ]
    keys = [findings.TraceKey(*key) for key in [(0, 0, 7), (0, 1, 7), (1, 0, 7), (1, 1, 7), (0, 0, 8)]]
    score = findings.Similarities(traces[:4], "cosine", "indirect_effect")
    compared = findings.draw_comparisons(dict(zip(keys[:4], traces, strict=False)), seed=0, one_partner=False)
    compared["similarity"] = score(compared[["first", "second"]].to_numpy())
    assert compared.groupby("same_fact")["similarity"].agg(set).to_dict() == {True: {1}, False: {0}}
    assert findings.peak_tokens(traces).to_numpy().tolist() == [[2, 1, 2], [2, 2, 3]]
    assert list(
        findings.two_objects(keys, findings.Similarities(traces, "cosine", "indirect_effect"))["similarity"]
    ) == [0]

    pairs = study.pairs[:2].assign(base_trace=[0, 0], trace=[1, 2], traced=True)
    planted = replace(study, traces=tuple(traces), pairs=pairs, fact_similarity=compared)
    judged = [
        {"first": 0, "second": 1, "more_alike": answer}
        for answer in ("first", "First", "first", "second", "tie")
    ]
    metrics = rr.choose_metric(planted, judged).metrics
    assert set(metrics["auroc"]) == {1} and set(metrics["agreement"]) == {0.75}
    with pytest.raises(rr.RelrecallError, match="item 0: 9 is not"):
        rr.choose_metric(planted, [{"first": 9, "second": 1, "more_alike": "tie"}])


def test_token_roles(study):
    trace = with_map(
        study.traces[0], [[n] for n in range(9)], subject_range=(1, 5), tokens=tuple("abcdefghi")
    )
    averages = Averages()
    averages.add("noise", Restoration("mlp", 1, False), [trace], clusters=())
    assert list(zip(averages.maps["indirect_effect"], averages.maps["tokens"], strict=True)) == [
        (1, 1),
        (2.5, 2),
        (4, 1),
        (5, 1),
        (6.5, 2),
        (8, 1),
    ]


def test_known_facts_equal_single_traces(model):
    facts = rr.load_facts("sample", per_relation=1)
    result = rr.trace_facts(model, facts, kinds=["attn"], threshold=-1, samples=2)
    each = [
        rr.trace(
            model,
            row.prompt,
            subject=row.subject,
            target=row.object,
            kind="attn",
            samples=2,
            shared_noise=False,
        )
        for row in result.facts.itertuples()
    ]
    assert list(result.facts["total_effect"]) == pytest.approx(
        [t.total_effect for t in each], rel=1e-3, abs=0
    )
    expected = torch.stack([t.indirect_effect[-1] for t in each]).mean(0).tolist()
    assert list(result.maps.query("role == 'last token'")["indirect_effect"]) == pytest.approx(
        expected, rel=1e-3, abs=0
    )


def test_repair_finds_the_only_head_that_carries_the_subject():
    hf = make_hf("llama")
    with torch.no_grad():
        for layer, block in enumerate(hf_blocks(hf)):
            block.self_attn.o_proj.weight.view(32, 4, 8).mul_(
                8 * (torch.arange(4) == 2)[:, None] * (layer == 1)
            )
    model = rr.load_model(hf, tokenizer=make_tokenizer())
    base = "Lisbon is the capital of"
    target = rr.trace(model, base, subject="Lisbon")
    others = (f"{fact.subject} of" for fact in rr.load_facts("sample"))
    other = next(text for text in others if rr.trace(model, text, subject="of").target != target.target)
    result = rr.repair(model, [(base, other, target.target_ids)])
    gap = target.p_clean - result.pairs["p_paraphrase"][0]
    assert gap > 1e-3 and result.pairs["first_layer"][0] == 1
    assert list(result.heads["gain"]) == pytest.approx([gap * (head == 6) for head in range(12)], abs=1e-6)
    assert list(result.layers.query("kind == 'resid'")["gain"]) == pytest.approx([0, gap, gap], abs=1e-6)


def test_another_subjects_residual_is_patched_in_as_a_hook_would(model, study):
    result, hf = rr.repair(model, study, limit=4), make_hf("llama")
    controlled, gains = result.pairs.dropna(subset="other_prompt"), []
    for row in controlled.itertuples():
        pair, donor = (
            study.pairs.loc[row.Index],
            study.pairs.query("base_prompt == @row.other_prompt").iloc[0],
        )
        assert (
            donor.relation == pair.relation
            and donor.subject != pair.subject
            and donor.target_id != pair.target_id
        )
        state = model.activations(row.other_prompt, "resid", layer=0)[-1]

        def patch(module, inputs, output, state=state):
            output[0, -1] = state

        with hf_blocks(hf)[0].register_forward_hook(patch), torch.no_grad():
            logits = hf(torch.tensor([model.tokenizer.encode(row.prompt, bos=True).ids])).logits[0, -1]
        gains.append(float(logits.softmax(-1)[pair.target_id]) - pair.p_clean)
    assert gains and result.other_subject["gain"][0] == pytest.approx(np.mean(gains), abs=1e-6)
    assert (
        result.other_subject["restored"].iloc[-1] == 0
    )  # the last layer's residual is the donor's own answer

    listed = [(row.base_prompt, row.prompt, [pair.target_id])]
    assert rr.repair(model, listed).other_subject is None
    typed = rr.repair(model, [(*listed[0], row.other_prompt)])
    assert typed.other_subject["gain"][0] == pytest.approx(gains[-1], abs=1e-6)
    donors_own = model.logits(row.other_prompt, last=True).softmax(0)[pair.target_id]
    assert typed.pairs["p_other"][0] == pytest.approx(float(donors_own), rel=1e-3)

    # A pair without a control enters the main curve, but not the one that the control is held against.
    mixed = rr.repair(model, [("Oslo is in", "Oslo was", "Peru"), (*listed[0], row.other_prompt)])
    alone = typed.layers.query("kind == 'resid'")["gain"]
    assert list(mixed.other_subject["own_gain"]) == pytest.approx(list(alone), abs=1e-6)
    assert list(mixed.other_subject["own_lead"]) == pytest.approx(
        list(alone - typed.other_subject["gain"]), abs=1e-6
    )
    assert list(mixed.figure().data[-1].y) == list(mixed.other_subject["own_gain"])


def test_a_token_that_only_begins_the_object_is_neither_correct_nor_incorrect(gpt2):
    answers = {
        "Argentina": ("Buenos Aires", ()),
        "France": ("City of Light", ("Paris",)),
        "Japan": ("Abu Dhabi", ()),
    }
    rows = [
        dict(subject=name, object=own, aliases=list(more), relation="r")
        for name, (own, more) in answers.items()
    ]
    templates = ["Spain: Madrid. Italy: Rome. Chile: Santiago. [X]:", "Peru: Lima. [X]:"]
    study = rr.consistency(gpt2, rr.load_facts(rows, templates=templates), threshold=1, samples=1)
    top = study.pairs.query("target_type == 'top'")
    assert list(top["target"]) == [" Buenos", " Paris", " Tokyo"]
    assert top["correct"].tolist() == [pd.NA, True, False] and "1 target only begins" in study._repr_html_()


def test_repair_takes_a_studys_inconsistent_pairs(model, study):
    failing = study.pairs.query(
        "target_type == 'top' and factual and not consistent and base_total_effect >= 0.005"
    )
    result = rr.repair(model, study, limit=5)
    assert len(result.pairs) == 5 and list(result.pairs["p_paraphrase"]) == pytest.approx(
        list(failing["p_clean"][result.pairs.index]), rel=1e-3
    )


def test_a_pair_that_is_traced_for_both_types_of_target_survives_once(study):
    top = study.pairs.query("target_type == 'top' and traced")
    twice = replace(study, pairs=pd.concat([top, top.assign(target_type="candidate")], ignore_index=True))
    assert twice.tables()["surviving_targets"]["pairs"].sum() == len(top) > 0


def test_a_study_gives_each_fact_its_context_in_every_wording(model):
    row = dict(subject="Qx", object="the", relation="r", context="It is far.")
    facts = rr.load_facts([row], templates=["[X] is in", "[X] was of"])
    used, unused = (
        rr.consistency(model, facts, threshold=-1, samples=1, **more) for more in ({}, {"context": False})
    )
    assert list(used.pairs.loc[0, ["base_prompt", "prompt"]]) == [
        "It is far. Qx is in",
        "It is far. Qx was of",
    ]
    assert unused.pairs["prompt"][0] == "Qx was of"
    assert rr.trace_facts(model, facts, kinds=[]).facts["prompt"][0] == "It is far. Qx is in"
