"""Accelerators give the CPU's numbers. The code paths they take are also forced on the CPU."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from tiny import assert_near

import relrecall as rr
from relrecall.probing.fitting import adam, selection
from relrecall.runs.resources import shrinking

NEEDS = "it needs {}, and RELRECALL_TEST_GPU=1"


def numbers(model):
    recall = rr.extract(model, rr.load_examples("sample", order="subject-first"), cache=False)
    options = dict(n_query=5, episodes=3, n_features=20)
    probe = rr.fit_probe(recall, probe="ridge", feature="mlp_h", n_features=10_000)
    exact = [
        recall.features("mlp_e1_h").cpu(),
        probe.explain(recall.examples[0]).token_scores,
        torch.tensor(rr.ablate_heads(probe, recall[::9], counts=[2]).curves["drop"].tolist()),
        *(
            rr.trace(model, "Lisbon is in", subject="Lisbon", kind=kind, cache=False).p_restored
            for kind in ("resid", "mlp", "attn")
        ),
    ]
    return exact, [rr.lexical_cues(recall, probe=name, **options).accuracy for name in ("adam", "focus")]


def assert_same(found, expected):
    for found_values, expected_values in zip(found[0], expected[0], strict=True):
        assert_near(found_values, expected_values, 1e-3)
    assert found[1] == pytest.approx(expected[1], abs=0.01)


@pytest.mark.parametrize(
    "device",
    [
        pytest.param(
            "cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason=NEEDS.format("a CUDA GPU"))
        ),
        pytest.param(
            "mps", marks=pytest.mark.skipif(not torch.mps.is_available(), reason=NEEDS.format("an MPS GPU"))
        ),
    ],
)
def test_a_gpu_equals_the_cpu(folder, device):
    assert_same(numbers(rr.load_model(folder, device=device)), numbers(rr.load_model(folder, device="cpu")))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason=NEEDS.format("two GPUs"))
def test_a_model_split_over_two_gpus_equals_the_cpu(folder):
    from transformers import AutoModelForCausalLM

    places = {
        "model.embed_tokens": 0,
        "model.rotary_emb": 0,
        "model.layers.0": 0,
        "model.layers.1": 1,
        "model.layers.2": 1,
        "model.norm": 1,
        "lm_head": 1,
    }
    split = rr.load_model(AutoModelForCausalLM.from_pretrained(folder, device_map=places))
    assert len({weight.device for weight in split.lens.parameters()}) == 2
    assert_same(numbers(split), numbers(rr.load_model(folder, device="cpu")))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["counts_on_fake_device.py", "on_fake_device.py"])
def test_on_a_fake_device(name):
    script = Path(__file__).with_name(name)
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "--tb=short", script], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout


@pytest.mark.parametrize(
    "message",
    [
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "Invalid buffer size: 18.25 GB",
    ],
)
def test_work_is_halved_however_a_device_says_that_memory_ran_out(message):
    def work(items, message=message):
        if len(items) > 2:
            raise RuntimeError(message)
        return items

    assert list(shrinking(work, [1, 2, 3, 4])) == [[1, 2], [3, 4]]
    with pytest.raises(RuntimeError, match="INVALID_VALUE"):
        list(shrinking(lambda items: work(items, "CUDA error: CUBLAS_STATUS_INVALID_VALUE"), [1, 2, 3]))


def test_the_plain_torch_paths_equal_the_compiled_ones(folder, monkeypatch):
    model = rr.load_model(folder, device="cpu")
    expected = numbers(model)
    monkeypatch.setattr(selection, "MAX_COUNTED_EXAMPLES", 0)
    monkeypatch.setattr(adam, "MAX_FUSED_EXAMPLES", 0)
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    assert_same(numbers(model), expected)
