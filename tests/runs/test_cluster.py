"""A real two-worker Dask cluster on loopback."""

import functools
import json
import os
import signal
import threading
import time

import pytest
import torch
from pandas.testing import assert_frame_equal
from planted import copying_weights
from tiny import make_tokenizer

import relrecall as rr
from relrecall.cli import main
from relrecall.probing.activations import storing

distributed = pytest.importorskip("distributed")
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def client():
    options = dict(
        n_workers=2,
        threads_per_worker=2,
        host="127.0.0.1",
        dashboard_address=None,
        worker_dashboard_address=None,
    )
    with (
        distributed.LocalCluster(**options) as cluster,
        distributed.Client(cluster, set_as_default=False) as connected,
    ):
        yield connected


def loaded_models():
    from relrecall.questions.workers import _loaded

    return [id(model) for model in _loaded.values()]


def test_results_equal_the_local_ones_and_models_load_once(
    client, folder, cache, monkeypatch, passes, capsys
):
    monkeypatch.setattr(storing, "SHARD_EXAMPLES", 8)
    model = rr.load_model(folder)
    passes.clear()
    remote = rr.extract(model, "sample", client=client)
    assert not passes
    models, local = client.run(loaded_models), rr.extract(model, "sample", cache=False)
    torch.testing.assert_close(remote.features("mlp_h"), local.features("mlp_h"))
    options = dict(probe="ridge", episodes=20, n_features=20)
    expected = rr.few_shot(remote, **options)
    assert_frame_equal(rr.few_shot(remote, client=client, **options).queries, expected.queries, rtol=1e-3)
    assert all(client.run(loaded_models)[worker] == own for worker, own in models.items() if own)

    flags = ["--probe", "ridge", "--episodes", "20", "--n-features", "20", "--json"]
    assert main(["probe", "--model", folder, "--scheduler", client.scheduler.address, *flags]) == 0
    assert json.loads(capsys.readouterr().out)["accuracy"] == pytest.approx(expected.accuracy)


def test_a_study_survives_a_worker_killed_midway(client, folder, cache, monkeypatch):
    monkeypatch.setattr("relrecall.runs.resumable.SAVE_SECONDS", 0)
    victim, stored_at_kill = next(iter(client.run(os.getpid).values())), []

    def kill():
        deadline = time.monotonic() + 120
        while not (stored := list(cache.rglob("*.safetensors"))) and time.monotonic() < deadline:
            time.sleep(0.005)
        os.kill(victim, signal.SIGKILL)
        stored_at_kill.append(len(stored))

    killer = threading.Thread(target=kill)
    killer.start()
    remote = rr.consistency(folder, "sample", threshold=-1, client=client)
    killer.join()
    assert 0 < stored_at_kill[0] < len(list(cache.rglob("*.safetensors")))
    local = rr.consistency(folder, "sample", threshold=-1, cache=False)
    assert_frame_equal(remote.pairs, local.pairs, atol=1e-4)


@pytest.mark.parametrize("changed", [lambda lens: lens.W_E, lambda lens: next(lens.original_model.buffers())])
def test_a_worker_with_other_weights_or_buffers_is_refused(client, folder, changed):
    model = rr.load_model(folder)
    changed(model.lens).data[-1] *= 2
    with pytest.raises(rr.RelrecallError, match="differs from yours"):
        rr.extract(model, "sample", client=client)


def test_declared_edits_travel_to_the_workers_and_a_hook_is_refused(client, folder, cache):
    model = rr.load_model(folder)
    mean = rr.Ablate(mlps=[0], mean_over=["Oslo is in Norway"])
    edited = model.with_edits(rr.Ablate(heads=[(1, 2)]), mean, rr.Steer(1, torch.linspace(-1, 1, 32)))
    remote = rr.extract(edited, "sample", client=client).features("mlp_h")
    torch.testing.assert_close(remote, rr.extract(edited, "sample", cache=False).features("mlp_h"))
    assert not remote[:, 1, 2].any()
    facts = rr.load_facts("sample", per_relation=1)
    here, there = (
        rr.trace_facts(edited, facts, threshold=-1, cache=False, client=where) for where in (None, client)
    )
    assert_frame_equal(there.maps, here.maps, atol=0, rtol=1e-3)
    with pytest.raises(rr.RelrecallError, match="cannot be sent to a cluster"):
        rr.extract(model.with_edits(rr.Hook("blocks.0.hook_resid_pre", torch.neg)), "sample", client=client)


def test_knowledge_knockout_and_lenses_equal_the_local_ones(client, folder, cache, passes):
    edits = rr.ScaleAttention([(1, 2)], rr.Span("subject"), 5), rr.ScaleHeads([(0, 1)], 2)
    model, facts = rr.load_model(folder).with_edits(*edits), rr.load_facts("sample", per_relation=2)
    for analysis in (rr.knowledge, rr.knockout, rr.logit_lens, rr.direct_effects, rr.conflict, rr.lens_map):
        local = analysis(model, facts, cache=False)
        passes.clear()
        remote = analysis(model, facts, client=client)
        assert not passes
        assert_frame_equal(remote.to_frame(), local.to_frame(), rtol=1e-3, atol=1e-5)


def test_linear_maps_equal_the_local_ones(client, copying, cache, passes, tmp_path):
    copier = tmp_path / "copier"
    copying_weights().save_pretrained(copier)
    make_tokenizer().save_pretrained(copier)
    evaluate = functools.partial(rr.evaluate_lre, rr.load_model(copier), copying[1], n_train=3, draws=1)
    local = evaluate(cache=False)
    passes.clear()
    remote = evaluate(client=client)
    assert not passes and len(remote.facts) >= 4
    assert_frame_equal(remote.facts, local.facts)
    with_own_bos = rr.load_model(copier, tokenizer=make_tokenizer(bos=True), bos=None)
    with pytest.raises(rr.RelrecallError, match="worker's tokenizer"):
        rr.evaluate_lre(with_own_bos, copying[1], client=client)
