"""A property's output range and mean connection count, from a SPARQL endpoint that holds Wikidata."""

import json
import os
import re
import threading
from dataclasses import dataclass
from importlib.metadata import version
from importlib.resources import files
from typing import Any

import numpy as np
import pandas as pd
import requests
import urllib3

from relrecall.errors import RelrecallError, warn
from relrecall.runs.cache import cache_folder, content_key, read_json, write_json

ENTITY, DIRECT = "http://www.wikidata.org/entity/", "http://www.wikidata.org/prop/direct/"
PAIRS, POOL, BATCH = 1000, 20_000, 250
TIMEOUT_SECONDS = 70  # the service gives up at 60
ATTEMPTS = 5
LONGEST_WAIT_SECONDS = 300
ADVICE = "Try later, name another endpoint, or pass endpoint=None (--offline). Answers so far are kept."
_one_at_a_time = threading.Lock()


class _TooSlow(Exception):
    """The query ran into the endpoint's time limit."""


class _PoliteRetry(urllib3.Retry):
    """Gives up, rather than ask again too soon, when the endpoint wants a long pause."""

    def is_retry(self, method: str, status_code: int, has_retry_after: bool = False) -> bool:
        return status_code in (429, 502, 503)

    def sleep(self, response: Any = None) -> None:
        if (wait := self.get_retry_after(response) or 0) > LONGEST_WAIT_SECONDS:
            raise RelrecallError(f"The endpoint answered {response.status}: wait {wait:.0f} s. {ADVICE}")
        super().sleep(response)


@dataclass(frozen=True)
class Endpoint:
    """A SPARQL service. Wikidata's policy asks every client for a `contact`: an e-mail or web address."""

    url: str
    contact: str | None = None

    @property
    def user_agent(self) -> str:
        contact = self.contact or os.environ.get("RELRECALL_CONTACT")
        if contact and not (contact.isascii() and contact.isprintable()):
            raise RelrecallError(f"The contact {contact!r} must be an e-mail or web address, in ASCII.")
        about = contact or "language-model interpretability toolkit; property statistics"
        return f"relrecall/{version('relrecall')} ({about}) python-requests"


def is_property(name: str) -> bool:
    return re.fullmatch(r"P[1-9][0-9]{0,8}", name) is not None


def property_figures(name: str, endpoint: Endpoint | None) -> tuple[float, float]:
    """The paper's figures for its 16 properties, else the endpoint's. What cannot be had is NaN."""
    if not is_property(name):
        raise RelrecallError(f"{name!r} is not a Wikidata property id. Write it as P26 is written.")
    with (files(__package__) / "wikidata_published.csv").open(encoding="utf-8") as file:
        published = pd.read_csv(file, comment="#", index_col="property")
    if name in published.index:
        return float(published.loc[name, "output_range"]), float(published.loc[name, "mean_connections"])
    if endpoint is None:
        return np.nan, np.nan
    figures = []
    for measure in (output_range, mean_connections):
        try:
            figures.append(measure(name, endpoint))
        except _TooSlow:
            warn(f"{measure.__name__} of {name} ran into the endpoint's time limit, and is left out.")
            figures.append(np.nan)
    return figures[0], figures[1]


def output_range(name: str, endpoint: Endpoint) -> float:
    (row,) = _select(endpoint, f"SELECT (COUNT(DISTINCT ?o) AS ?n) WHERE {{ ?s <{DIRECT}{name}> ?o }}")
    return float(row["n"]) or np.nan  # no statements: the endpoint does not know the property


def mean_connections(name: str, endpoint: Endpoint) -> float:
    """Direct statements between a pair, in both directions, over a sample of the property's pairs.

    The sample is drawn from the first POOL pairs that the endpoint returns, as ordering a large property
    at random would time out. It is biased to the store's order, which tends to put older items first.
    """
    rows = _select(
        endpoint, f"SELECT ?s ?o WHERE {{ ?s <{DIRECT}{name}> ?o FILTER(isIRI(?o)) }} LIMIT {POOL}"
    )
    item = re.compile(re.escape(ENTITY) + "[QPL][0-9]+")
    pool = sorted(
        {(row["s"], row["o"]) for row in rows if item.fullmatch(row["s"]) and item.fullmatch(row["o"])}
    )
    pairs = [pool[place] for place in np.random.default_rng(0).permutation(len(pool))[:PAIRS]]
    total = sum(_connections(pairs[start : start + BATCH], endpoint) for start in range(0, len(pairs), BATCH))
    return total / len(pairs) if pairs else np.nan


def _connections(pairs: list[tuple[str, str]], endpoint: Endpoint) -> int:
    values = " ".join(f"(<{subject}> <{object_}>)" for subject, object_ in pairs)
    query = (
        f"SELECT (COUNT(*) AS ?n) WHERE {{ VALUES (?s ?o) {{ {values} }} "
        f'{{ ?s ?p ?o }} UNION {{ ?o ?p ?s }} FILTER(STRSTARTS(STR(?p), "{DIRECT}")) }}'
    )
    try:
        return int(_select(endpoint, query)[0]["n"])
    except _TooSlow:
        if len(pairs) <= 16:
            raise
        half = len(pairs) // 2
        return _connections(pairs[:half], endpoint) + _connections(pairs[half:], endpoint)


def _select(endpoint: Endpoint, query: str) -> list[dict[str, str]]:
    path = cache_folder("wikidata") / f"{content_key(endpoint.url, query)}.json"
    if (rows := read_json(path)) is None:
        with _one_at_a_time:
            body = _ask(endpoint, query)
        try:
            bindings = json.loads(body)["results"]["bindings"]
            rows = [{name: term["value"] for name, term in row.items()} for row in bindings]
        except (ValueError, KeyError, TypeError) as error:
            if isinstance(error, ValueError) and body.lstrip().startswith(b"{"):
                raise _TooSlow from error  # a time-out in mid-reply comes as status 200 and half a document
            raise RelrecallError(
                f"{endpoint.url} did not answer with SPARQL JSON. Check the address."
            ) from error
        write_json(path, rows)
    return list(rows)


def _ask(endpoint: Endpoint, query: str) -> bytes:
    headers = {"User-Agent": endpoint.user_agent, "Accept": "application/sparql-results+json"}
    retry = _PoliteRetry(
        ATTEMPTS - 1, connect=0, read=False, other=0, backoff_factor=1, raise_on_status=False
    )
    try:
        with requests.Session() as session:
            session.mount(endpoint.url, requests.adapters.HTTPAdapter(max_retries=retry))
            reply = session.post(
                endpoint.url, {"query": query}, headers=headers, timeout=(15, TIMEOUT_SECONDS)
            )
    except (requests.ReadTimeout, requests.exceptions.ChunkedEncodingError) as error:
        raise _TooSlow from error
    except requests.RequestException as error:
        raise RelrecallError(f"Cannot reach {endpoint.url} ({type(error).__name__}). {ADVICE}") from error
    if reply.status_code == 504 or (reply.status_code == 500 and "Timeout" in reply.text):
        raise _TooSlow
    if reply.status_code == 403:
        raise RelrecallError(
            f"{endpoint.url} answered 403 {reply.reason}. Wikidata refuses clients that name no contact: give an "
            "e-mail or web address as contact= (--contact), or in RELRECALL_CONTACT."
        )
    if not reply.ok:
        raise RelrecallError(f"{endpoint.url} answered {reply.status_code} {reply.reason}. {ADVICE}")
    return reply.content
