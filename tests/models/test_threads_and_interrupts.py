"""A model survives threads, interrupts and forks."""

import itertools
import multiprocessing
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from tiny import adopt, assert_near, make_hf

import relrecall as rr

TEXT = "Lisbon is in"


def test_threads_that_share_a_model_get_their_own_numbers(model, recall):
    edited = model.with_edits(rr.Ablate(mlps=[1]))
    tasks = [
        lambda: rr.trace(model, TEXT, subject="Lisbon", kind="mlp", cache=False).p_restored,
        lambda: (
            rr.trace(edited, "Oslo is the", subject="Oslo", fast=False, samples=2, cache=False).p_restored
        ),
        lambda: rr.extract(edited, recall.examples[:9], cache=False).features("mlp_h"),
        lambda: rr.fit_probe(recall[::9], n_features=9).explain(recall.examples[1]).gxa,
        lambda: torch.tensor(rr.few_shot(recall, episodes=3, n_features=9).queries["probability"].tolist()),
    ]
    expected = [task() for task in tasks]
    with ThreadPoolExecutor(5) as pool:
        for found, alone in zip(pool.map(lambda task: task(), tasks * 4), expected * 4, strict=True):
            assert_near(found, alone, 1e-5)


def run_until(line, work):
    """Raise KeyboardInterrupt before the package's `line`th line. Returns how many it ran."""
    count = itertools.count(1)

    def on_line(frame, event, argument):
        if event == "line" and next(count) == line:
            raise KeyboardInterrupt
        return on_line

    watched = (
        "models/running/network.py",
        "models/running/hooks.py",
        "models/running/kernels.py",
        "runs/threads.py",
        "hook_points.py",
    )
    sys.settrace(lambda frame, *_: on_line if frame.f_code.co_filename.endswith(watched) else None)
    try:
        work()
    except KeyboardInterrupt:
        pass
    finally:
        sys.settrace(None)
    return next(count) - 1


@pytest.mark.parametrize("options", [{}, {"dtype": "bfloat16", "compute_dtype": "float32"}])
def test_an_interrupt_at_any_line_leaves_the_model_as_it_was(options):
    model = adopt(make_hf("gpt2", n_layer=2), **options)
    edited = model.with_edits(rr.Ablate(heads=[(0, 1)]))

    def state():
        modules = [*model.lens.original_model.modules(), *model.lens.hook_dict.values()]
        patched = [
            (len(m._forward_hooks), len(getattr(m, "fwd_hooks", ())), vars(m).get("forward")) for m in modules
        ]
        return patched, torch.is_grad_enabled(), (torch.ones(1).half() * 2).dtype

    def work():
        return rr.trace(
            edited, "Oslo is", subject="Oslo", kind="attn", samples=1, noise_std=0.5, cache=False
        ).p_restored

    expected, before = (work(), model.logits(TEXT)), state()
    n_lines = run_until(0, work)
    for line in range(1, n_lines, n_lines // 150):
        assert run_until(line, work) == line
        assert state() == before, line
    with ThreadPoolExecutor(1) as pool:  # in another thread, which a lock left behind would stop
        found = pool.submit(lambda: (work(), model.logits(TEXT))).result(timeout=60)
    assert all(map(torch.equal, found, expected))


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks safely")
def test_a_process_forked_after_an_analysis_can_run_its_own(model, recall):
    def numbers():
        accuracy = rr.few_shot(recall, episodes=2, n_features=20).accuracy
        return (
            accuracy,
            rr.trace(model, TEXT, subject="Lisbon", cache=False).total_effect,
            float(torch.ones(500, 500).matrix_power(2).sum()),
        )

    expected, context = numbers(), multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=lambda: sender.send(numbers()), daemon=True)
    child.start()
    assert receiver.poll(120) and receiver.recv() == pytest.approx(expected)
    child.join()
