import gc
import os
import socket
import threading
from contextlib import contextmanager
from http.server import ThreadingHTTPServer
from importlib.metadata import version
from pathlib import Path

import hidden_gpus  # noqa: F401 (it must act before any model is loaded)
import pytest
from every_result import every_result
from hypothesis import settings
from planted import copying_model, plant, signal_in_one_head
from tiny import save_tiny, tiny_model

import relrecall as rr
from relrecall.network.runner import Runner

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

ROOT = Path(__file__).parent.parent
DATA = os.environ.get("RELRECALL_DATA_DIR") and Path(os.environ["RELRECALL_DATA_DIR"]).resolve()
HOOKED = version("transformer-lens").startswith("3.")
needs_data = pytest.mark.skipif(not DATA, reason="RELRECALL_DATA_DIR is not set")


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    for item in items:
        if {"gpt2", "smol"} & set(item.fixturenames) or needs_data.mark in item.iter_markers():
            item.add_marker("real")


@pytest.fixture(scope="module", autouse=True)
def _frozen_heap():
    """Loading a model collects garbage, which would walk through all that was imported and all earlier fixtures."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def _session_environment(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RELRECALL_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("NO_PROXY", "127.0.0.1")
        if DATA:
            patch.setenv("RELRECALL_DATA_DIR", str(DATA))
        yield


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """An empty cache of the test's own."""
    monkeypatch.setenv("RELRECALL_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def without_pictures(monkeypatch):
    """A report's SVG downloads are slow to draw, and test_saving.py draws them all."""
    monkeypatch.setattr("relrecall.views.markup._pictures", lambda block: {})


@pytest.fixture(scope="session")
def model():
    return tiny_model()


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def recall(model):
    return rr.extract(model, rr.load_examples("sample"))


@pytest.fixture(scope="session")
def gpt2():
    return rr.load_model("openai-community/gpt2", device="cpu")


@pytest.fixture(scope="session")
def smol():
    return rr.load_model("HuggingFaceTB/SmolLM2-135M-Instruct", device="cpu")


@pytest.fixture(scope="session")
def study(model):
    return rr.consistency(model, "sample", threshold=0.005)


@pytest.fixture
def passes(monkeypatch):
    """The token ids of every forward pass from here on."""
    seen, run = [], Runner.run

    def counted(runner, step):
        seen.append(step.tokens)
        return run(runner, step)

    monkeypatch.setattr(Runner, "run", counted)
    return seen


@contextmanager
def serving(handler):
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/"
        finally:
            server.shutdown()


def closed_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"http://127.0.0.1:{probe.getsockname()[1]}/"


@pytest.fixture(scope="session")
def signal(recall, tmp_path_factory):
    return plant(recall, signal_in_one_head(recall, strength=10), tmp_path_factory.mktemp("signal") / "z")


@pytest.fixture(scope="session")
def copying():
    return copying_model()


@pytest.fixture(scope="session")
def results(model):
    return every_result(model)
