import errno
import gc
import os
import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from tiny import make_hf, make_tokenizer

import relrecall as rr
from relrecall.datasets.examples import make_example
from relrecall.probing.activations import capture, storing

SCRIPT = """
import sys, time, torch, relrecall as rr
from relrecall.probing.activations import storing
torch.set_num_threads(1)
storing.SHARD_EXAMPLES, write = 16, storing.write_shard
storing.write_shard = lambda *args: (write(*args), time.sleep(float(sys.argv[2])))[0]
rr.extract(sys.argv[1], "sample", features=["att_h"])
"""


@pytest.fixture(autouse=True)
def _small_shards(monkeypatch):
    monkeypatch.setattr(storing, "SHARD_EXAMPLES", 16)


def features(model, **options):
    return rr.extract(model, "sample", features=["att_h"], **options).features()


def shards(cache):
    return sorted(cache.rglob("*.safetensors"))


def test_the_key_covers_weights_dtype_configuration_and_prompts(cache, passes):
    def new_shards(model, text="Oslo is in Norway"):
        before = len(shards(cache))
        rr.extract(model, [{"text": text, "subject": "Oslo", "object": "Norway"}], features=["att_h"])
        return len(shards(cache)) - before

    def load(hf, **options):
        return rr.load_model(hf, tokenizer=make_tokenizer(), **options)

    model = load(hf := make_hf("llama"))
    assert [new_shards(model), new_shards(load(make_hf("llama")))] == [1, 0]
    assert new_shards(model, "Oslo lies in Norway") == new_shards(load(hf, dtype="bfloat16")) == 1
    assert new_shards(load(make_hf("llama", rms_norm_eps=0.1))) == 1
    recall = rr.extract(model, "sample")
    hf.model.layers[0].mlp.down_proj.weight.data[3, 3] += 1
    assert new_shards(model) == 1
    with pytest.raises(rr.RelrecallError, match="weights or adapters have changed"):
        recall.features()
    model.lens.add_hook("blocks.0.hook_resid_pre", lambda x, hook: 2 * x)
    with pytest.raises(rr.RelrecallError, match="hooks of its own"):
        new_shards(model)
    with pytest.raises(rr.RelrecallError, match="hooks of its own"):
        rr.trace(model, "Oslo is", subject="Oslo")


@pytest.fixture
def captured(monkeypatch):
    """Every prompt that is run from here on. The opening that they share is none."""
    seen, run = [], capture._capture_batch
    monkeypatch.setattr(capture, "_capture_batch", lambda *given: seen.extend(given[-1]) or run(*given))
    return seen


def test_damage_is_found_and_only_it_is_recomputed(model, cache, passes, captured):
    expected = features(model)
    passes.clear()
    assert torch.equal(features(model), expected) and not passes
    cut, flipped, gone, *sound = shards(cache)
    held, times = rr.extract(model, "sample", features=["att_h"]), [path.stat().st_mtime_ns for path in sound]
    cut.write_bytes(cut.read_bytes()[:-40])
    with pytest.raises(rr.RelrecallError, match="cut short"):
        held.features()
    flipped.write_bytes(flipped.read_bytes()[:-4] + b"\0\0\0\1")
    gone.unlink()
    captured.clear()
    torch.testing.assert_close(features(model), expected)
    assert 0 < len(captured) <= 16 + 1 + 16
    assert times == [path.stat().st_mtime_ns for path in sound]


def test_a_stored_prompt_is_never_run_again(model, cache, captured):
    def extract(examples, features=("att_h",)):
        captured.clear()
        recall = rr.extract(model, examples, features=features)
        return recall, len(captured)

    assert extract(rr.load_examples("sample", per_relation=4))[1] == 32
    assert extract(rr.load_examples("sample", per_relation=5))[1] == 8
    examples = [
        *rr.load_examples("sample", per_relation=5)[::-1],
        make_example("Oslo is in Norway", "Oslo", "Norway"),
    ]
    recall, n_run = extract(examples)
    assert n_run == 1 and len(shards(cache)) == 4
    torch.testing.assert_close(recall.features(), rr.extract(model, examples, cache=False).features())
    assert extract(examples[:3], ["mlp_h"])[1] == 3 and extract(examples[:3], ["mlp", "att_h"])[1] == 0


def test_by_default_only_z_is_stored_and_the_rest_is_computed_once_when_it_is_used(model, cache, passes):
    examples = rr.load_examples("sample", order="subject-first", per_relation=2)
    expected = rr.extract(model, examples, features=["mlp_e1_h"], cache=False).features("mlp_e1_h")
    recall = rr.extract(model, examples)
    assert {path.suffixes[0] for path in shards(cache)} == {".z"}
    torch.testing.assert_close(recall[3:7].features("mlp_e1_h"), expected[3:7])
    torch.testing.assert_close(recall.features("mlp_e1_h"), expected)
    passes.clear()
    torch.testing.assert_close(recall[::2].features("mlp_e1_h"), expected[::2])
    assert not passes


def test_a_shard_is_written_while_the_next_runs(model, cache, monkeypatch):
    run, write, jobs, second_has_begun = storing._run, storing.write_shard, [], threading.Event()

    def running(runner, job):
        if jobs:
            second_has_begun.set()
        jobs.append(job)
        return run(runner, job)

    def writing(*arguments):
        assert second_has_begun.wait(60)
        return write(*arguments)

    expected = features(model, cache=False)
    monkeypatch.setattr(storing, "_run", running)
    monkeypatch.setattr(storing, "write_shard", writing)
    assert torch.equal(features(model), expected)


def test_a_full_disk_keeps_finished_work(model, cache, monkeypatch):
    write = Path.write_bytes

    def filling(path, data):
        if len(shards(cache)) == 5:
            write(path, data[:99])
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        write(path, data)

    with (
        monkeypatch.context() as patch,
        pytest.raises(rr.RelrecallError, match=r"No space left.*finished work is kept"),
    ):
        patch.setattr(Path, "write_bytes", filling)
        features(model)
    assert rr.cache_info()["files"].sum() == 5
    with monkeypatch.context() as patch, pytest.raises(rr.RelrecallError, match=r"needs 0.0 MB in .* free"):
        patch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10))
        features(model)
    assert torch.equal(features(model), features(model, cache=False))


@pytest.mark.slow
def test_a_killed_run_resumes_and_two_processes_share_a_cache(folder, cache):
    def start(pause):
        return subprocess.Popen([sys.executable, "-c", SCRIPT, folder, str(pause)])

    with start(0.5) as doomed:
        while len(shards(cache)) < 2 and doomed.poll() is None:
            time.sleep(0.01)
        doomed.kill()
    finished = {path: path.stat().st_mtime_ns for path in shards(cache)}
    assert 2 <= len(finished) < 13
    assert [process.wait() for process in [start(0.1), start(0.1)]] == [0, 0]
    assert len(shards(cache)) == 13 and all(
        path.stat().st_mtime_ns == when for path, when in finished.items()
    )
    torch.testing.assert_close(features(folder), features(folder, cache=False))


def test_the_cache_can_be_skipped_seen_and_cleared(model, cache):
    features(model, cache=False)
    assert not cache.exists()
    features(model)
    (cache / "mine.txt").write_text("keep")
    assert rr.cache_info().set_index("kind").loc["activations", "files"] == 13
    rr.clear_cache()
    assert rr.cache_info()["files"].sum() == 0 and (cache / "mine.txt").exists()


def test_repeated_calls_hold_on_to_nothing(model, recall):
    probe = rr.fit_probe(recall, probe="ridge", n_features=10)

    def live_tensors(calls):
        for number in range(calls):
            rr.trace(model, f"Oslo is {number}", subject="Oslo", samples=1)
            probe.explain(f"Oslo is {number} in Norway", subject="Oslo", object="Norway")
        gc.collect()
        return sum(type(each) is torch.Tensor for each in gc.get_objects())

    assert live_tensors(2) == live_tensors(40)
