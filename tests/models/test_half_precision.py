"""Half-precision weights: float32 arithmetic by default, and otherwise a warning where rounding can decide."""

import warnings

import pytest
import torch
from pandas.testing import assert_frame_equal
from tiny import ARCHITECTURES, adopt, assert_far, assert_near, hf_logits, make_hf, make_tokenizer

import relrecall as rr
from relrecall.models.load import model_from_settings

PROMPT = dict(prompt="Lisbon is the capital of", subject="Lisbon")


def pair(architecture, dtype=torch.bfloat16):
    """The same rounded weights: computed on in float32, and stored in float32."""
    return adopt(make_hf(architecture).to(dtype)), make_hf(architecture).to(dtype).float()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_float32_arithmetic_equals_the_same_weights_in_float32(architecture, dtype):
    model, hf = pair(architecture, dtype)
    expected = hf_logits(hf, PROMPT["prompt"])
    assert_near(model.logits(PROMPT["prompt"]), expected, 1e-5)
    assert_far(adopt(make_hf(architecture), compute_dtype=dtype).logits(PROMPT["prompt"]), expected, 1e-4)
    assert {weight.dtype for weight in model.lens.parameters()} == {dtype}


def test_so_does_a_gemma_whose_embedding_scale_half_precision_cannot_hold(tmp_path):
    make_hf("gemma2", hidden_size=40).bfloat16().save_pretrained(tmp_path)
    options = ({"dtype": "bfloat16"}, {})
    half, full = (rr.load_model(tmp_path, tokenizer=make_tokenizer(), **chosen) for chosen in options)
    assert_near(half.logits(PROMPT["prompt"]), full.logits(PROMPT["prompt"]), 1e-5)


@pytest.mark.filterwarnings("error:.*rounding can decide")
@pytest.mark.parametrize("architecture", ["gpt2", "gemma2"])
def test_so_do_gates_traces_and_explanations(architecture):
    model, hf = pair(architecture)
    facts, examples = rr.load_facts("sample", per_relation=2), rr.load_examples("sample", per_relation=2)

    def numbers(model):
        probe = rr.fit_probe(rr.extract(model, examples), feature="mlp_h", probe="ridge", n_features=10**6)
        return rr.consistency(model, facts, threshold=0.001), probe.explain(examples[0])

    (study, why), (expected_study, expected_why) = numbers(model), numbers(adopt(hf))
    assert 0 < study.pairs["traced"].mean() < 1
    assert_frame_equal(study.pairs, expected_study.pairs, atol=1e-6, rtol=1e-3)
    assert_near(why.token_scores, expected_why.token_scores, 1e-3)
    assert_near(why.gxa, expected_why.gxa)


@pytest.mark.parametrize("option", ["dtype", "compute_dtype"])
def test_a_result_is_run_again_in_the_arithmetic_that_it_had(folder, option):
    model = rr.load_model(folder, **{option: "bfloat16"})
    assert model.settings.get("compute_dtype") == ("float32" if option == "dtype" else None)
    assert torch.equal(model_from_settings(model.settings).logits("Oslo"), model.logits("Oslo"))


def test_a_gate_that_rounding_could_decide_is_flagged():
    model = adopt(make_hf("llama"), compute_dtype="bfloat16")
    with warnings.catch_warnings(action="error"):
        effect = rr.trace(model, **PROMPT, threshold=0.5).total_effect
    with pytest.warns(UserWarning, match="rounding can decide the gate.*compute_dtype"):
        rr.trace(model, **PROMPT, threshold=1.01 * effect)
    with pytest.warns(UserWarning, match=r"\d+ of \d+ total effects are so near"):
        rr.consistency(model, "sample", threshold=effect)
    with pytest.warns(UserWarning, match="so near"):
        rr.trace_facts(model, "sample", kinds=[], threshold=0)
