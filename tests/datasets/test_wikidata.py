"""The real queries, against Oxigraph on loopback."""

import email.utils
import math
import time
from http.server import BaseHTTPRequestHandler
from types import SimpleNamespace
from urllib.parse import parse_qs

import pytest
import urllib3
from conftest import closed_port, serving

import relrecall as rr
from relrecall.datasets import wikidata
from relrecall.datasets.wikidata import Endpoint, property_figures

pyoxigraph = pytest.importorskip("pyoxigraph")

# Forty P9 pairs over four objects. Ten have a statement back, and five a second one forward.
GRAPH = f"@prefix wd: <{wikidata.ENTITY}> . @prefix wdt: <{wikidata.DIRECT}> ." + "".join(
    f"wd:Q{n + 100} wdt:P9 wd:Q{n % 4 + 1} ; wd:unrelated wd:Q{n % 4 + 1} ."
    + f"wd:Q{n % 4 + 1} wdt:P8 wd:Q{n + 100} ." * (n < 10)
    + f"wd:Q{n + 100} wdt:P7 wd:Q{n % 4 + 1} ." * (n >= 35)
    for n in range(40)
)
FIGURES = (4, 55 / 40)


@pytest.fixture
def service(cache, monkeypatch):
    store, state = pyoxigraph.Store(), SimpleNamespace(asked=[], faults=[], waits=[])
    store.load(GRAPH.replace(" .", " .\n"), pyoxigraph.RdfFormat.TURTLE)

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            (query,) = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())["query"]
            state.asked.append(self.headers["User-Agent"])
            body = store.query(query).serialize(format=pyoxigraph.QueryResultsFormat.JSON)
            status, headers, change = (state.faults.pop(0) if state.faults else None) or (200, {}, bytes)
            self.send_response(status)
            for header in headers.items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(change(body))

    monkeypatch.setattr(urllib3.util.retry, "time", SimpleNamespace(sleep=state.waits.append, time=time.time))
    with serving(Handler) as address:
        state.endpoint = Endpoint(address)
        yield state


def test_known_answers_are_fetched_once(service):
    assert property_figures("P9", service.endpoint) == property_figures("P9", service.endpoint) == FIGURES
    assert len(service.asked) == 3 and service.asked[0].startswith("relrecall/")
    assert all(map(math.isnan, property_figures("P6", service.endpoint)))


def test_the_user_agent_carries_the_users_contact(service, monkeypatch):
    monkeypatch.setenv("RELRECALL_CONTACT", "lab@example.org")
    property_figures("P9", service.endpoint)
    property_figures("P8", Endpoint(service.endpoint.url, "me@example.org"))
    assert "(lab@example.org)" in service.asked[0] and "(me@example.org)" in service.asked[-1]


def test_the_papers_properties_need_no_query(service):
    assert property_figures("P26", service.endpoint) == (826642, 2.03) and not service.asked


def test_retry_after_is_honoured(service):
    later = email.utils.formatdate(time.time() + 120, usegmt=True)
    service.faults = [(429, {"Retry-After": "7"}, bytes), (503, {"Retry-After": later}, bytes)]
    assert property_figures("P9", service.endpoint) == FIGURES
    assert service.waits == [7, pytest.approx(120, abs=30)]


@pytest.mark.parametrize(
    "fault",
    [
        (500, {}, lambda _: b"java.util.concurrent.TimeoutException"),
        (200, {}, lambda body: body[:-9]),
        (200, {"Content-Length": "9999"}, bytes),
    ],
)
def test_time_outs_shrink_the_batch_or_leave_a_gap_that_is_not_cached(service, fault):
    service.faults = [fault, None, fault]
    with pytest.warns(UserWarning, match="output_range of P9 ran into"):
        size, connections = property_figures("P9", service.endpoint)
    assert math.isnan(size) and connections == FIGURES[1]
    assert property_figures("P9", service.endpoint) == FIGURES


def test_refusals(service):
    with pytest.raises(rr.RelrecallError, match="not a Wikidata property"):
        property_figures("P9> ?o } #", service.endpoint)
    service.faults = [
        (429, {"Retry-After": "86400"}, bytes),
        (200, {}, lambda _: b"<html>"),
        (403, {}, bytes),
    ]
    for endpoint, message in (
        (service.endpoint, "answered 429"),
        (service.endpoint, "SPARQL JSON"),
        (service.endpoint, "403.*contact="),
        (Endpoint(closed_port()), "Cannot reach"),
    ):
        with pytest.raises(rr.RelrecallError, match=message):
            property_figures("P9", endpoint)
    assert not service.waits
