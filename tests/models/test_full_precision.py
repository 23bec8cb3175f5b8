"""Float32 is float32, whatever torch's switches say, and the switches are left as they were."""

import sys
import threading

import pytest
import torch
from tiny import assert_near, hf_logits, make_hf
from torch import backends

import relrecall as rr
from relrecall.network.running import precision

TEXT = "Lisbon is the capital of"
OPERATIONS = [
    *(backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn),
    *(backends.mkldnn.matmul, backends.mkldnn.conv, backends.mkldnn.rnn),
]
LOWERINGS = {
    "nothing": lambda: None,
    "high": lambda: torch.set_float32_matmul_precision("high"),
    "medium": lambda: torch.set_float32_matmul_precision("medium"),
    "allow_tf32": lambda: setattr(backends.cuda.matmul, "allow_tf32", True),
    "every backend": lambda: setattr(backends, "fp32_precision", "tf32"),
    "cuda": lambda: setattr(backends.cuda.matmul, "fp32_precision", "tf32"),
    "onednn": lambda: setattr(backends.mkldnn.matmul, "fp32_precision", "bf16"),
}


def precisions():
    return [operation.fp32_precision for operation in OPERATIONS]


def is_pinned():
    has_old_switches_off = (
        torch.get_float32_matmul_precision() == "highest" and not backends.cuda.matmul.allow_tf32
    )
    return set(precisions()) == {"ieee"} and has_old_switches_off


def switches():
    """What they say, and what they would say after a change to the switch that they inherit from."""
    general, now = backends.fp32_precision, precisions()
    backends.fp32_precision = "ieee"
    inherited = precisions()
    backends.fp32_precision = general
    try:
        return now, inherited, torch.get_float32_matmul_precision()
    except RuntimeError:  # torch refuses to read the old switch once a new one contradicts it
        return now, inherited, None


@pytest.fixture(autouse=True)
def _default_switches():
    yield
    torch.set_float32_matmul_precision("highest")
    for owner in (backends, backends.cuda.matmul, backends.mkldnn.matmul):
        owner.fp32_precision = "none"


@pytest.mark.parametrize("lower", LOWERINGS.values(), ids=LOWERINGS)
def test_a_pass_is_pinned_and_the_switches_are_restored(model, lower):
    expected, seen = hf_logits(make_hf("llama"), TEXT), []
    watched = model.with_edits(rr.Hook("blocks.0.hook_resid_post", lambda state: seen.append(is_pinned())))
    lower()
    before = switches()
    assert_near(watched.logits(TEXT), expected, 1e-5)
    assert seen and all(seen) and switches() == before


def test_a_function_is_pinned_through_passes_autocast_and_errors(model):
    @precision.in_full_precision()
    def product():
        model.logits(TEXT)
        assert is_pinned() and (torch.ones(2, 2) @ torch.ones(2, 2)).dtype == torch.float32
        raise KeyboardInterrupt

    torch.set_float32_matmul_precision("medium")
    before = switches()
    with torch.autocast("cpu"):
        with pytest.raises(KeyboardInterrupt):
            product()
        assert torch.is_autocast_enabled("cpu")
    assert switches() == before


def test_the_first_thread_to_finish_does_not_unpin_the_other():
    entered, may_leave = threading.Event(), threading.Event()

    @precision.in_full_precision()
    def hold():
        entered.set()
        may_leave.wait(30)

    torch.set_float32_matmul_precision("high")
    before, thread = switches(), threading.Thread(target=hold)
    thread.start()
    assert entered.wait(30)
    with precision.in_full_precision():
        may_leave.set()
        thread.join()
        assert is_pinned()
    assert switches() == before


def test_an_interrupt_at_any_line_restores_the_switches():
    def interrupt_at(remaining):
        def on_line(frame, event, argument):
            nonlocal remaining
            remaining -= event == "line"
            if remaining == 0:
                raise KeyboardInterrupt
            return on_line

        sys.settrace(lambda frame, *_: on_line if frame.f_code.co_filename == precision.__file__ else None)
        try:
            with precision.in_full_precision():
                return False
        except KeyboardInterrupt:
            return True
        finally:
            sys.settrace(None)

    torch.set_float32_matmul_precision("medium")
    before, line = switches(), 1
    while interrupt_at(line) or line < 300:
        assert switches() == before, line
        line += 1


def test_tf32_is_recorded_on_cuda_alone(monkeypatch):
    monkeypatch.delenv("NVIDIA_TF32_OVERRIDE", raising=False)
    assert precision.tf32_settings(torch.device("cuda")) == {"tf32": False}
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "1")
    assert precision.tf32_settings(torch.device("cuda")) == {"tf32": True}
    assert precision.tf32_settings(torch.device("cpu")) == {}
