"""Episodes on the fake device. `test_batched_episodes.py` runs this in a process of its own."""

import functools
from collections import Counter

import fake_device
import pandas as pd
import pytest
import torch
from fake_device import NAME, backend, transfers
from tiny import adopt, assert_near, make_hf

import relrecall as rr
from relrecall.probing.activations import store
from relrecall.probing.evaluation import running
from relrecall.probing.fitting import ranking, selection, training
from relrecall.probing.fitting.method import PROBES

SMALL = dict(n_way=4, k_shot=3, n_query=3, episodes=3, n_features=15)


@functools.cache
def recall_on(device, **changes):
    model = adopt(make_hf("llama", **changes), device=device)
    return rr.extract(model, rr.load_examples("sample", order="subject-first"))


def on_both(analysis, **options):
    return (analysis(recall_on(device), **SMALL | options) for device in (NAME, "cpu"))


def assert_same_table(found, expected):
    pd.testing.assert_frame_equal(found, expected, rtol=1e-3, atol=1e-4)


@pytest.fixture
def counted(monkeypatch):
    run = fake_device._run

    def counting(operation, *args, **options):
        transfers["operations"] += not operation.is_view
        return run(operation, *args, **options)

    def counted(work, *args, **options):
        transfers.clear()
        work(*args, **options)
        return transfers.copy()

    monkeypatch.setattr(fake_device, "_run", counting)
    return counted


@pytest.fixture
def calls(monkeypatch):
    """Record the arguments of a module's function."""

    def calls(module, name):
        seen, function = [], getattr(module, name)
        monkeypatch.setattr(
            module, name, lambda *args, **options: seen.append(args) or function(*args, **options)
        )
        return seen

    return calls


@pytest.mark.parametrize("feature", ["att_h", "mlp_h"])
@pytest.mark.parametrize("probe", PROBES)
def test_every_probe_and_its_controls_equal_the_cpus(feature, probe):
    found, expected = on_both(
        rr.few_shot, feature=feature, probe=probe, controls=True, per_layer=True, held_out=True
    )
    for table in ("queries", "layers", "controls"):
        assert_same_table(getattr(found, table), getattr(expected, table))
    assert found.auroc == pytest.approx(expected.auroc)


@pytest.mark.parametrize(
    ("feature", "probe", "keep_duplicates"),
    [
        ("att_h", "adam-scaled", False),
        ("attention", "focus", True),
        ("mlp_h", "ridge", True),
        ("z", "dense", False),
    ],
)
def test_head_scores_equal_the_cpus(feature, probe, keep_duplicates):
    found, expected = on_both(
        rr.score_relations, feature=feature, probe=probe, keep_duplicates=keep_duplicates
    )
    assert_same_table(found.queries, expected.queries)
    assert_near(found.head_scores.nan_to_num(), expected.head_scores.nan_to_num(), 1e-3)


def test_features_are_ranked_on_the_cpu_where_a_device_cannot_order_long_integers(calls, monkeypatch):
    assert ranking.sorting_device(torch.device("mps")).type == "cpu"
    monkeypatch.setattr(ranking, "sorting_device", lambda device: torch.device("cpu"))
    ordered = [calls(ranking, name) for name in ("keep_best", "best_first")]
    assert_same_table(*(result.queries for result in on_both(rr.few_shot, probe="ridge")))
    assert {keys.device.type for arguments in ordered for keys, *_ in arguments} == {"cpu"}


def test_lexical_cues_equal_the_cpus():
    assert_same_table(*(result.queries for result in on_both(rr.lexical_cues, probe="ridge")))


def test_a_query_is_explained_by_the_probe_that_answered_it():
    result = rr.few_shot(recall_on(NAME), **SMALL)
    asked = result.queries.loc[20]
    assert result.explain(20).probabilities[asked["prediction"]] == pytest.approx(
        asked["probability"], abs=1e-3
    )


@pytest.mark.parametrize("probe", ["adam-scaled", "ridge"])
def test_an_episode_of_a_deep_model_launches_at_most_300_operations(probe, counted):
    recall = recall_on(NAME, num_hidden_layers=32)
    counts = counted(rr.few_shot, recall, probe=probe, episodes=100, n_query=5, n_features=100)
    assert counts["operations"] <= 300 * 100


@pytest.mark.parametrize(("feature", "probe"), [("att_h", "adam"), ("mlp_h", "ridge"), ("z", "dense")])
def test_more_episodes_in_a_job_take_no_more_operations(feature, probe, counted):
    few_shot = functools.partial(
        rr.few_shot, recall_on(NAME), feature=feature, probe=probe, n_query=5, n_features=15
    )
    few_shot(episodes=1)
    assert counted(few_shot, episodes=6) == counted(few_shot, episodes=12)


@pytest.mark.parametrize("analysis", [rr.few_shot, rr.score_relations])
@pytest.mark.parametrize("probe", PROBES)
def test_a_job_waits_only_for_its_rankings_and_its_results(analysis, probe, counted, monkeypatch):
    monkeypatch.setattr(running, "EPISODES_PER_DEVICE_JOB", 3)
    monkeypatch.setattr(running, "EPISODES_PER_LONG_JOB", 3)
    run = functools.partial(analysis, recall_on(NAME), **SMALL, feature="mlp_h", probe=probe)
    run(episodes=1)
    second_job = counted(run, episodes=6) - counted(run, episodes=3)
    assert second_job["waits"] == (1 if probe.startswith("dense") else 2)


def test_a_grid_reads_each_factor_once_and_its_corners_share_their_sweeps(calls, monkeypatch):
    options = dict(feature=["att_h", "mlp_h", "mlp"], probe=["ridge", "focus"], n_features=[5, 15])
    options |= dict(n_way=[2, 4], k_shot=[1, 3], n_query=3, episodes=4)
    expected, recall = rr.few_shot_grid(recall_on("cpu"), **options), recall_on(NAME)
    monkeypatch.setattr(running, "EPISODES_PER_DEVICE_JOB", 2)
    reads = calls(store, "read_arrays")
    sweeps = [calls(module, "layer_chunks") for module in (selection, training)]
    assert_same_table(rr.few_shot_grid(recall, **options).episodes, expected.episodes)
    records = Counter((location, layer) for locations, _, layer in reads for location in locations)
    assert set(records.values()) == {1}
    n_features, n_jobs = 3, 2
    assert list(map(len, sweeps)) == [n_features * n_jobs * recall.model.n_layers] * 2


def test_jobs_and_held_layers_follow_the_free_memory(calls, monkeypatch):
    options = SMALL | dict(feature="mlp_h", probe="ridge", episodes=12)
    expected, recall = rr.few_shot(recall_on("cpu"), **options), recall_on(NAME)
    monkeypatch.setattr(store, "HELD_BYTES", 0)
    monkeypatch.setattr(backend, "free_bytes", 250_000)
    jobs = calls(running, "fit_episodes")
    assert_same_table(rr.few_shot(recall, **options).queries, expected.queries)
    assert 1 < len(jobs) < 12
    assert 0 < jobs[0][0].store.held["z"].shape[1] < recall.model.n_layers


def test_a_job_that_runs_out_of_memory_is_halved_and_then_trained_on_the_cpu(calls, monkeypatch):
    monkeypatch.setattr(store, "HELD_BYTES", 0)
    options = dict(n_way=8, k_shot=16, n_query=1, episodes=4, feature="mlp_h", probe="ridge", n_features=60)
    options["controls"] = False  # which would double the size of a job
    expected = rr.few_shot(recall_on(NAME), **options).queries
    monkeypatch.setattr(backend, "free_bytes", 2**30)
    monkeypatch.setattr("relrecall.network.loading.fingerprint._CHUNK_VALUES", 1000)
    jobs = calls(running, "fit_episodes")
    for largest_tensor, job_sizes in ((500_000, [4, 2, 2]), (150_000, [4, 2, 1, 1, 2, 1, 1])):
        monkeypatch.setattr(backend, "largest_tensor", largest_tensor)
        pd.testing.assert_frame_equal(rr.few_shot(recall_on(NAME), **options).queries, expected, rtol=1e-3)
        assert [len(episodes) for _, episodes in jobs] == job_sizes
        jobs.clear()
    monkeypatch.setattr(backend, "largest_tensor", 20_000)
    with pytest.raises(rr.RelrecallError, match="Out of memory"):
        rr.few_shot(recall_on(NAME), **options)


def test_an_estimator_takes_a_tensor_on_the_device():
    recall = recall_on(NAME)
    features = recall.features("z").bfloat16()
    found, expected = (rr.ProbeClassifier().fit(x, recall.labels) for x in (features, features.cpu().float()))
    assert (found.predict(features) == expected.predict(features.cpu().float())).all()
