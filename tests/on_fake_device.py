"""Every analysis on the fake device. `test_devices.py` runs this in a process of its own."""

import functools

import pandas as pd
import pytest
import torch
from accelerate.hooks import attach_align_device_hook_on_blocks
from conftest import ROOT
from every_result import every_result
from fake_device import NAME, backend, transfers
from test_devices import assert_same, numbers
from test_scripts import run
from tiny import adopt, assert_near, make_hf

import relrecall as rr
from relrecall.models.model import runner_of
from relrecall.runs.transfers import upload

EDITS = [
    rr.Ablate(heads=[(0, 1)]),
    rr.Steer(1, torch.linspace(-1, 1, 32)),
    rr.Ablate(mlps=[2], mean_over=["Oslo is"]),
]


@functools.cache
def on_device(architecture="llama", **changes):
    return adopt(make_hf(architecture, **changes), device=NAME)


@pytest.fixture(autouse=True)
def _no_allocator_to_clear(monkeypatch):
    monkeypatch.setattr("accelerate.utils.modeling.clear_device_cache", lambda: None)


def split(architecture):
    """As accelerate lays a model out over two devices."""
    hf = make_hf(architecture)
    base = hf.base_model_prefix
    places = {f"{base}.{name}": 0 for name, _ in hf.base_model.named_children() if name != "layers"}
    places |= {
        f"{base}.layers.0": 0,
        f"{base}.layers.1": 1,
        f"{base}.layers.2": 1,
        f"{base}.norm": 1,
        "lm_head": 1,
    }
    devices = {name: torch.device(NAME, index) for name, index in places.items()}
    for name, device in devices.items():
        for module in hf.get_submodule(name).modules():
            for key, weight in module.named_parameters(recurse=False):
                setattr(module, key, torch.nn.Parameter(weight.data.to(device)))
            for key, buffer in module.named_buffers(recurse=False):
                setattr(module, key, buffer.to(device))
    offloaded = dict.fromkeys(devices, False)
    devices[""] = torch.device(NAME, 0)
    attach_align_device_hook_on_blocks(hf, devices, offloaded, skip_keys=hf._skip_keys_device_placement)
    return adopt(hf)


def counted(work):
    transfers.clear()
    work()
    return transfers.copy()


def test_the_device_is_strict_and_counts():
    x = torch.ones(3, device=NAME)
    for use in (
        lambda: x + torch.ones(3),
        lambda: x + x.to(f"{NAME}:1"),
        lambda: torch.ones(3)[x.long()],
        x.numpy,
    ):
        with pytest.raises((RuntimeError, TypeError)):
            use()
    assert counted(lambda: (x.sum().item(), x.tolist(), x[x > 0], torch.ones(2).to(NAME))) == {
        "waits": 4,
        "uploads": 1,
    }
    assert counted(lambda: upload([1, 2], x.device)) == {"uploads": 1}


def test_every_analysis_gives_the_cpus_tables(results):
    for name, result in every_result(on_device()).items():
        assert result.figures() or name == "Check"
        for key, table in result.tables().items():
            expected = results[name].tables()[key]
            if key in (
                "errors",
                "shortcuts",
                "head_scores",
                "checks",
            ):  # their order, or an error, is rounding's
                continue
            pd.testing.assert_frame_equal(table, expected, rtol=2e-2, atol=1e-5, obj=f"{name}.{key}")


@pytest.mark.parametrize(
    ("architecture", "options"), [("gpt2", {}), ("gemma2", {"dtype": "bfloat16", "compute_dtype": "float32"})]
)
def test_numbers_equal_the_cpus(architecture, options):
    assert_same(
        *(numbers(adopt(make_hf(architecture), device=device, **options)) for device in (NAME, "cpu"))
    )


def test_a_split_model_keeps_every_ability():
    model = split("llama")
    assert len({weight.device for weight in model.lens.parameters()}) == 2
    assert rr.check(model).checks["holds"].all()
    assert_same(numbers(model), numbers(adopt(make_hf("llama"))))


@pytest.mark.parametrize("load", [on_device, split])
def test_verbs_and_edits(load, model):
    found, expected = (each.with_edits(*EDITS) for each in (load("llama"), model))
    assert_near(
        found.unembed(found.activations("Lima is", "resid")),
        expected.unembed(expected.activations("Lima is", "resid")),
    )
    assert found.generate(["Lima is", "Oslo"], 4) == expected.generate(["Lima is", "Oslo"], 4)
    assert_near(
        *(
            rr.trace(each, "Lima is in", subject="Lima", kind="mlp", cache=False).p_restored
            for each in (found, expected)
        )
    )


@pytest.mark.parametrize("architecture", ["gpt2", "llama"])
def test_a_fingerprint_waits_as_seldom_for_a_deep_model(architecture):
    def waits(model):
        assert runner_of(model).fingerprint
        return counted(lambda: runner_of(model).fingerprint)["waits"]

    depth = "n_layer" if architecture == "gpt2" else "num_hidden_layers"
    assert waits(on_device(architecture)) == waits(on_device(architecture, **{depth: 6})) <= 3


def test_an_edit_on_the_device_that_keeps_the_sum_changes_the_fingerprint():
    model = adopt(make_hf("llama"), device=NAME)
    before, weight = runner_of(model).fingerprint, model.lens.W_E
    weight.data[[3, 4]] = weight.data[[4, 3]]
    assert runner_of(model).fingerprint != before


def test_the_devices_memory_is_checked_before_a_run(monkeypatch):
    recall = rr.extract(on_device(), "sample")
    monkeypatch.setattr(backend, "free_bytes", 10_000)
    for work in (
        lambda: rr.extract(on_device(), "sample", cache=False),
        lambda: rr.few_shot(recall),
        lambda: rr.fit_probe(recall),
    ):
        with pytest.raises(rr.RelrecallError, match=f"of memory, and {NAME}:0 has 0.0 MB"):
            work()


def test_the_gpu_check_passes(monkeypatch, capsys):
    run(ROOT / "benchmarks/gpu_check.py", ["--tiny", "--device", NAME], monkeypatch)
    printed = capsys.readouterr().out
    assert printed.count("  ok ") == 50 and "FAIL" not in printed
    assert printed.count("x | ") == 2 * 9 and "| mlp_h episode" in printed
