"""The same faults against this library and the usual ways to retry.

Run `python -m tests.benchmarks.peers`. Each operation gets its own loopback server, which fails
once and then works. Each way gets three tries, a wait between them, and the same timeout. Each SDK
keeps its default retries, which are all that it has outside an attempt.
"""

import logging
import threading
from contextlib import ExitStack, suppress
from contextvars import Context
from itertools import groupby, product

import backoff
import httpx
import requests
import stamina
import tenacity
from urllib3 import Retry

from recovery_evidence.adapters import watched_clients
from recovery_evidence.recording import MemoryJournal
from tests.support.clients import Httpx, Requests
from tests.support.fault_server import FaultServer, Proxy, client_tls
from tests.support.providers import Provider
from tests.support.sdks import SDKS, back_off, offline

TRIES, WAIT, TIMEOUT, OUTAGE = 3, 0.2, 0.3, 0.1
UNSENT = ("refused", "TLS fails", "TLS stalls")
SENT = (
    "reset before the read",
    "307 to a dead port",
    "commit, reset",
    "commit, hang",
    "commit, truncated body",
    "commit, 502",
    "commit, 303 to a dead port",
)
PROXIED = "commit, reset (through a proxy)"


def with_tenacity(send, **options):
    stop, wait = tenacity.stop_after_attempt(TRIES), tenacity.wait_fixed(WAIT)
    tenacity.retry(stop=stop, wait=wait, reraise=True, **options)(send)()


def ours(_, send, __):
    journal = MemoryJournal()

    def attempt():
        with journal.operation("order").attempt(watched_clients):
            send()

    with_tenacity(attempt, retry=tenacity.retry_if_exception(journal.retry_if()))


def bare_tenacity(_, send, __):
    with_tenacity(send)


def connect_errors(_, send, __):
    errors = (httpx.ConnectError, httpx.ConnectTimeout)
    with_tenacity(send, retry=tenacity.retry_if_exception_type(errors))


def with_stamina(_, send, __):
    stamina.retry(on=httpx.HTTPError, attempts=TRIES, wait_initial=WAIT, wait_jitter=0)(send)()


def with_backoff(_, send, __):
    options = {"max_tries": TRIES, "interval": WAIT, "jitter": None, "logger": None}
    backoff.on_exception(backoff.constant, requests.RequestException, **options)(send)()


def urllib3_retry(client, send, _):
    for adapter in client.raw.adapters.values():
        adapter.max_retries = Retry(total=TRIES - 1, backoff_factor=WAIT)
    send()


def transport_retries(client, send, proxy):
    transport = httpx.HTTPTransport(retries=TRIES - 1, verify=client_tls(), proxy=proxy)
    client.raw = client.enter_context(httpx.Client(transport=transport, follow_redirects=True))
    send()


WAYS = {
    "recovery-evidence, httpx": (Httpx, ours),
    "recovery-evidence, requests": (Requests, ours),
    "bare tenacity": (Httpx, bare_tenacity),
    "stamina on `HTTPError`": (Httpx, with_stamina),
    "backoff on `RequestException`": (Requests, with_backoff),
    "retry connect errors only": (Httpx, connect_errors),
    "urllib3 `Retry`": (Requests, urllib3_retry),
    "httpx transport retries": (Httpx, transport_retries),
}


def run_one(make_client, way, method, fault):
    """Whether the caller saw success, and how often the server committed."""
    with ExitStack() as stack:
        script = "commit, reset" if fault == PROXIED else fault
        server = stack.enter_context(FaultServer(script, tls=fault.startswith("TLS")))
        proxy = stack.enter_context(Proxy()).open().url if fault == PROXIED else None
        client = stack.enter_context(make_client(proxy=proxy))
        client.timeout, completed = TIMEOUT, False
        outage = threading.Timer(OUTAGE, server.open)
        stack.callback(outage.cancel)

        def send():
            if outage.ident is None:  # a thread of the attempt's own would forbid its retry
                Context().run(outage.start)
            client.send(method, server.url)

        with suppress(client.errors):
            way(client, send, proxy)
            completed = True
        return completed, server.commits


def run_sdk(name, fault, *, watched):
    with ExitStack() as stack:
        server = stack.enter_context(Provider(fault, tls=fault.startswith("TLS")))
        sdk = stack.enter_context(SDKS[name](server.url, timeout=TIMEOUT))
        journal, completed = MemoryJournal(), False
        outage = threading.Timer(OUTAGE, server.open)
        stack.callback(outage.cancel)
        outage.start()

        @journal.once(lambda: "order", watched_clients)
        def order() -> None:
            sdk.call()

        with suppress(Exception):
            if watched:
                with_tenacity(order, retry=tenacity.retry_if_exception(journal.retry_if()))
            else:
                sdk.call()
            completed = True
        return completed, server.commits


def rows():
    """Each title, with the result of each of its cases."""
    for title, way in WAYS.items():
        cases = product(("POST", "PUT"), (*UNSENT, *SENT, PROXIED))
        yield title, {case: run_one(*way, *case) for case in cases}
    for family, names in groupby(SDKS, lambda name: name.partition(",")[0]):
        names = list(names)
        for name in names:  # a first call loads modules, which would outlast the outage
            assert run_sdk(name, "refused", watched=True) == (True, 1)
        for title, watched in ((f"{family}, under `once`", True), (f"{family}, alone", False)):
            cases = product(names, (*UNSENT, *SENT))
            yield title, {case: run_sdk(*case, watched=watched) for case in cases}


def main():
    print("| Way to retry | Operations | Completed | Duplicated | Unsent, not recovered |")
    print("|---|--:|--:|--:|--:|")
    duplicates = {}
    for title, results in rows():
        duplicates[title] = [
            " ".join(case) for case, (_, commits) in results.items() if commits > 1
        ]
        completed = sum(done for done, _ in results.values())
        lost = sum(fault in UNSENT and not done for (_, fault), (done, _) in results.items())
        print(f"| {title} | {len(results)} | {completed} | {len(duplicates[title])} | {lost} |")
    for title, cases in duplicates.items():
        if cases:
            print(f"\nDuplicated by {title}: {'; '.join(cases)}")


if __name__ == "__main__":
    logging.disable()
    with offline(), back_off(WAIT):
        main()
