import hashlib
from http.server import BaseHTTPRequestHandler

import pytest
from conftest import closed_port, serving

import relrecall as rr
from relrecall.datasets import download

CONTENT = {
    "val_wiki.json": b'{"P1": [{"tokens": ["A", "is", "B"], "h": ["a", "", [[0]]], "t": ["b", "", [[2]]]}]}',
    "pid2name.json": b'{"P1": ["is", ""]}',
}


@pytest.fixture
def upstream(cache, monkeypatch):
    served, asked = dict(CONTENT), []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_response(200)
            self.end_headers()
            self.wfile.write(served[self.path[1:]])

    monkeypatch.delenv("RELRECALL_DATA_DIR", raising=False)
    monkeypatch.setattr(
        download,
        "checksums",
        lambda: {f"fewrel/{k}": hashlib.sha256(v).hexdigest() for k, v in CONTENT.items()},
    )
    with serving(Handler) as address:
        monkeypatch.setitem(download.UPSTREAM, "fewrel", address)
        yield served, asked


def test_a_download_is_made_once(upstream):
    assert [rr.load_examples("fewrel")[0].text for _ in range(2)] == ["A is B"] * 2
    assert len(upstream[1]) == 2


def test_a_wrong_checksum_is_refused_and_not_kept(upstream, cache):
    upstream[0]["val_wiki.json"] += b" "
    with pytest.raises(rr.RelrecallError, match="checksum is wrong"):
        rr.load_examples("fewrel")
    assert not list(cache.rglob("*.json"))


def test_offline_the_error_says_which_file_goes_where(upstream, tmp_path, monkeypatch):
    monkeypatch.setitem(download.UPSTREAM, "fewrel", closed_port())
    monkeypatch.setenv("RELRECALL_DATA_DIR", str(tmp_path))
    with pytest.raises(rr.RelrecallError, match=f"put it at {tmp_path}/fewrel/val_wiki.json"):
        rr.load_examples("fewrel")
    (tmp_path / "fewrel").mkdir()
    for name, content in CONTENT.items():
        (tmp_path / "fewrel" / name).write_bytes(content)
    assert len(rr.load_examples("fewrel")) == 1
    (tmp_path / "fewrel/val_wiki.json").write_text("{}")
    with pytest.raises(rr.RelrecallError, match="differs from the published file"):
        rr.load_examples("fewrel")
