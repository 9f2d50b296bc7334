"""Every client through every fault. The server's count is the truth."""

import asyncio
import itertools
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from recovery_evidence import InterruptionKind, wire
from recovery_evidence.recording import MemoryJournal, QuarantinedError, SqliteJournal
from tests.support import MAYBE
from tests.support.clients import PATIENT_SECONDS, AsyncClient, is_429
from tests.support.fault_server import Listener, Proxy
from tests.support.journals import COMPLETED, QUARANTINED, READY

ERROR, TIMEOUT = InterruptionKind.ERROR, InterruptionKind.TIMEOUT
IMPATIENT_SECONDS = 0.4


def is_health_check(request):
    return str(request.url).endswith(("/health", "/hold"))


@pytest.fixture
def journal(method, path):
    """The stores have a suite of their own, so each method needs only one."""
    return MemoryJournal() if method == "PUT" else SqliteJournal(path)


@pytest.fixture
def drill(journal, operation, method):
    """Fails once, then tries again as a careless loop would. Gives the first attempt's kind."""

    def drill(client, url, *, retried, heal=lambda: None, body=b"s3cret", impatient=False):
        watcher = client.watch(harmless=is_health_check, not_processed=is_429)

        def attempt():
            with operation.attempt(watcher):
                client.send(method, f"{url}/charge?key=s3cret", body)

        client.timeout = IMPATIENT_SECONDS if impatient else PATIENT_SECONDS
        with pytest.raises(client.errors) as caught:
            attempt()
        client.timeout = PATIENT_SECONDS
        evidence = operation.evidence
        assert not any(secret in wire.dumps(evidence) for secret in ("s3cret", "/charge"))
        assert journal.retry_if()(caught.value) is retried
        heal()
        if retried:
            attempt()
            assert operation.state is COMPLETED
        else:
            with pytest.raises(QuarantinedError):
                attempt()
            assert (evidence.effect, evidence.recovery_complete) == (MAYBE, True)
        return evidence.kind

    return drill


@pytest.mark.parametrize(
    ("fault", "retried", "commits", "kind"),
    [
        ("refused", True, 1, ERROR),
        ("TLS fails", True, 1, ERROR),
        ("TLS stalls", True, 1, TIMEOUT),
        ("429", True, 1, ERROR),
        ("reset before the read", False, 0, ERROR),
        ("307 to a dead port", False, 0, ERROR),
        ("commit, reset", False, 1, ERROR),
        ("commit, hang", False, 1, TIMEOUT),
        ("commit, truncated body", False, 1, ERROR),
        ("commit, stalled body", False, 1, TIMEOUT),
        ("commit, 502", False, 1, ERROR),
        ("commit, 303 to a dead port", False, 1, ERROR),
        ("commit, 303 to a 429", False, 1, ERROR),
    ],
)
def test_each_fault_is_retried_only_if_the_request_never_left(
    drill, client, serve, fault, retried, commits, kind
):
    server = serve(fault, tls=fault.startswith("TLS"))
    found = drill(client, server.url, retried=retried, heal=server.open, impatient=kind is TIMEOUT)
    assert (server.commits, found) == (commits, kind)


def test_a_pool_timeout_is_retried(drill, make_client, serve):
    client, server = make_client(one_connection=True), serve()
    client.watch(harmless=is_health_check, not_processed=is_429)
    release = client.hold(f"{server.url}/hold")
    assert drill(client, server.url, retried=True, heal=release, impatient=True) is TIMEOUT
    assert server.commits == 1


@pytest.mark.parametrize(("fault", "commits"), [("stale keep-alive", 0), ("commit, reset", 1)])
def test_a_connection_from_before_watch_is_neither_unseen_nor_resent_on(
    drill, client, serve, fault, commits
):
    server = serve(fault)
    client.send("GET", f"{server.url}/health", b"")
    drill(client, server.url, retried=False)
    assert server.commits == commits


def test_a_request_on_a_stale_keep_alive_connection_is_not_resent(drill, client, serve):
    server = serve("stale keep-alive")
    client.watch(harmless=is_health_check, not_processed=is_429)
    client.send("GET", f"{server.url}/health", b"")
    drill(client, server.url, retried=False)
    assert (server.commits, len(server.seen)) == (0, 2)


def test_the_servers_death_after_a_commit_quarantines(drill, client):
    code = """
import os, socket
listener = socket.create_server(("127.0.0.1", 0))
print(listener.getsockname()[1], flush=True)
connection, request = listener.accept()[0], b""
while not request.endswith(b"\\r\\n\\r\\ns3cret"):
    request += connection.recv(9999) or exit()
print("commit", flush=True)
os.kill(os.getpid(), 9)"""
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as server:
        try:
            drill(client, f"http://127.0.0.1:{int(server.stdout.readline())}", retried=False)
        finally:
            server.kill()
        assert server.stdout.read() == b"commit\n"


@pytest.mark.parametrize(
    ("tunnel", "fault", "retried", "commits"),
    [
        (False, "proxy down", True, 1),
        (False, "refused", False, 0),  # the proxy has the request, and only says 502
        (False, "commit, reset", False, 1),
        (True, "proxy down", True, 1),
        (True, "refused", True, 1),
        (True, "TLS fails", True, 1),
        (True, "commit, reset", False, 1),
    ],
)
def test_a_fault_behind_a_proxy_is_retried_only_if_no_request_left_for_it(
    drill, make_client, serve, stack, tunnel, fault, retried, commits
):
    proxy = stack.enter_context(Proxy())
    server = serve(tls=tunnel) if fault == "proxy down" else serve(fault, tls=tunnel)
    if fault != "proxy down":
        proxy.open()
    client = make_client(proxy=proxy.url)
    drill(client, server.url, retried=retried, heal=lambda: (proxy.open(), server.open()))
    assert server.commits == commits


@pytest.mark.parametrize(
    "faults", [("commit, 401 and gone",), ("401", "commit, reset"), ("commit, 401", "429")], ids=str
)
def test_an_auth_flows_second_request_cannot_undo_the_first(drill, make_client, serve, faults):
    server = serve(*faults)
    drill(make_client(auth=True), server.url, retried=False)
    assert (server.commits, len(server.seen)) == (1, len(faults))


def test_a_streamed_upload_cut_half_way_quarantines(drill, client, serve):
    server = serve("upload cut")
    drill(client, server.url, retried=False, body=itertools.repeat(b"x" * 65536, 400))
    assert (server.commits, len(server.seen)) == (0, 1)


def test_each_of_100_concurrent_marks_lands_on_its_own_attempt(
    journal, client, serve, stack, method
):
    working, failing = serve(), serve(*["commit, reset"] * 100)
    urls = [working.url, failing.url, stack.enter_context(Listener()).url]
    watcher, names = client.watch(), range(100)

    def one(number):
        with journal.operation(str(number)).attempt(watcher):
            barrier.wait()
            client.send(method, f"{urls[number % 3]}/{number}")

    async def one_async(number):
        async with journal.operation(str(number)).attempt(watcher):
            await barrier.wait()
            await client.asend(method, f"{urls[number % 3]}/{number}")

    async def all_async():
        await asyncio.gather(*map(one_async, names), return_exceptions=True)

    if isinstance(client, AsyncClient):
        barrier = asyncio.Barrier(100)
        client.run(all_async())
    else:
        barrier = threading.Barrier(100, timeout=60)
        with ThreadPoolExecutor(100) as pool:
            for number in names:
                pool.submit(one, number)
    states = [journal.operation(str(number)).state for number in names]
    assert states == [(COMPLETED, QUARANTINED, READY)[number % 3] for number in names]
    committed = sorted(int(path[1:]) for path in working.committed + failing.committed)
    assert committed == [number for number in names if number % 3 != 2]
