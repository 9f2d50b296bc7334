"""`watched_clients` stands for every watched client. The server's count is the truth."""

import asyncio
import contextvars
import dataclasses
import gc
import http.client
import urllib.request
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress

import aiohttp
import httpx
import httpx_aiohttp
import pytest
import requests
import urllib3

from recovery_evidence import InterruptionKind
from recovery_evidence.adapters import HttpWatcher, watched_clients
from recovery_evidence.adapters.httpx import watch
from recovery_evidence.recording import AttemptSealedError, MemoryJournal, manual
from tests.support import LEAKY, python, wait_until
from tests.support.clients import CLIENTS, Aiohttp, AsyncClient, Httpx, Requests, is_429
from tests.support.fault_server import Listener, Proxy, read_head
from tests.support.journals import COMPLETED, QUARANTINED, READY


@pytest.fixture
def journal():
    return MemoryJournal()


@pytest.fixture
def watched(stack):
    """A watched client that the test's writes do not go through."""
    client = stack.enter_context(Httpx())
    client.watcher = client.watch(harmless=lambda request: request.method == "GET")
    return client


def call_three_times(journal, watcher, body):
    function = journal.once(lambda: "charge", watcher)(body)
    for _ in range(3):
        with suppress(Exception):
            function()
    return journal.operation("charge").state


def unwatched_warnings(caplog):
    return [message for message in caplog.messages if "nobody watches" in message]


@pytest.mark.parametrize(
    ("fault", "state"),
    [("refused", COMPLETED), ("429", COMPLETED), ("commit, reset", QUARANTINED)],
)
def test_watched_clients_covers_a_client_that_is_made_after_the_decorator(
    make_client, serve, journal, caplog, fault, state
):
    server = serve(fault)

    def charge() -> None:
        client = make_client()
        client.watch(not_processed=is_429)
        try:
            client.send("POST", server.url)
        finally:
            server.open()

    assert (call_three_times(journal, watched_clients, charge), server.commits) == (state, 1)
    assert unwatched_warnings(caplog) == []


@pytest.mark.parametrize(
    "fault",
    [
        "reset",
        "502",
        "truncated body",
        "corrupt gzip",
        "303 to a dead port",
        "303 to a 502",
        "303 to a loop",
    ],
)
def test_a_failed_write_through_an_unwatched_client_is_held_under_watched_clients(
    client, watched, serve, journal, caplog, fault
):
    server = serve(*[f"commit, {fault}"] * 3)

    def charge() -> None:
        watched.send("GET", server.url, b"")
        client.send("POST", f"{server.url}/s3cret")

    assert (call_three_times(journal, watched_clients, charge), server.commits) == (QUARANTINED, 1)
    (warning,) = unwatched_warnings(caplog)
    assert "watch()" in warning
    assert "s3cret" not in caplog.text


def through_urllib(method, url):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(urllib.request.Request(url, method=method)) as response:
        response.read()


def through_urllib3(method, url):
    with urllib3.PoolManager() as manager:
        manager.request(method, url, retries=False)


def through_http_client(method, url):
    with closing(http.client.HTTPConnection(url.split("/")[2])) as connection:
        connection.request(method, "/")
        with connection.getresponse() as response:
            response.read()


LOW_LEVEL = [through_urllib, through_urllib3, through_http_client]


@pytest.mark.parametrize("send", LOW_LEVEL)
@pytest.mark.parametrize(
    ("method", "fault", "state"),
    [
        ("POST", "commit, reset", QUARANTINED),
        ("POST", "commit, truncated body", QUARANTINED),
        ("POST", "refused", READY),
        ("GET", "reset before the read", READY),
    ],
)
def test_only_a_sent_write_through_a_library_without_an_adapter_is_a_doubt(
    watched, serve, operation, send, method, fault, state
):
    errors = (OSError, http.client.HTTPException, urllib3.exceptions.HTTPError)
    with pytest.raises(errors), operation.attempt(watched_clients):
        send(method, serve(fault).url)
    assert operation.state is state


@pytest.mark.parametrize(("method", "state"), [("POST", QUARANTINED), ("GET", READY)])
def test_a_urllib_body_that_breaks_while_read_in_pieces_is_a_doubt_only_after_a_write(
    watched, operation, method, state
):
    class BrokenOff(Listener):
        def serve(self, connection):
            with connection.makefile("rb") as stream:
                read_head(stream)
            connection.sendall(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n9\r\nhalf")

    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with BrokenOff().open() as server, pytest.raises(http.client.IncompleteRead):
        request = urllib.request.Request(server.url, method=method)
        with operation.attempt(watched_clients), opener.open(request) as response:
            while response.read1():
                pass
    assert operation.state is state


def test_a_redirected_urllib_write_is_a_doubt_though_its_last_hop_never_connected(
    watched, serve, operation
):
    with pytest.raises(OSError, match="refused"), operation.attempt(watched_clients):
        through_urllib("POST", serve("commit, 303 to a dead port").url)
    assert operation.state is QUARANTINED


@pytest.mark.parametrize(
    ("method", "fault", "path"),
    [
        ("POST", "refused", "/"),
        ("POST", "TLS fails", "/"),
        ("GET", "200", "/broken"),
        ("GET", "TLS fails", "/"),
    ],
)
def test_an_unwatched_read_or_failure_to_connect_is_no_doubt(
    client, watched, serve, operation, caplog, method, fault, path
):
    server = serve(fault, tls=fault == "TLS fails")
    with pytest.raises(client.errors), operation.attempt(watched_clients):
        client.send(method, server.url + path, b"")
    assert (operation.state, unwatched_warnings(caplog)) == (READY, [])


@pytest.mark.parametrize("fault", ["reset", "502", "truncated body"])
def test_a_harmless_write_that_fails_in_a_watched_client_is_not_taken_for_an_unwatched_one(
    client, serve, operation, fault
):
    client.watch(harmless=lambda _: True)
    with pytest.raises(client.errors), operation.attempt(watched_clients):
        client.send("POST", serve(fault).url)
    assert operation.state is READY


@pytest.mark.parametrize(
    "name", [n for n, kind in CLIENTS.items() if issubclass(kind, AsyncClient)]
)
def test_an_unwatched_write_that_is_cancelled_is_a_doubt(name, watched, serve, operation, stack):
    client, server = stack.enter_context(CLIENTS[name]()), serve("commit, hang")

    async def charge():
        async with operation.attempt(watched_clients):
            await client.asend("POST", server.url)

    async def main():
        task = asyncio.create_task(charge())
        await asyncio.to_thread(wait_until, lambda: server.commits)
        task.cancel()
        await asyncio.wait([task])

    client.run(main())
    assert operation.state is QUARANTINED


@pytest.mark.large
def test_an_unwatched_write_that_times_out_is_a_doubt(client, watched, serve, journal):
    server, client.timeout = serve("commit, hang"), 0.2

    def try_once():  # on a busy machine, the timeout can also strike before anything is sent
        with suppress(Exception), journal.operation("a").attempt(watched_clients):
            client.send("POST", server.url)
        return journal.operation("a").state is not READY

    wait_until(try_once)
    assert journal.operation("a").state is QUARANTINED


def raise_from_none(error, _):
    raise LookupError from None


def raise_in_a_group(error, _):
    group = ExceptionGroup("batch", [LookupError(), error])
    try:
        raise group
    finally:
        group.__context__ = None


def fall_back_to_a_dead_port(_, send):
    send()


@pytest.mark.parametrize("handle", [raise_from_none, raise_in_a_group, fall_back_to_a_dead_port])
def test_an_unwatched_write_is_found_anywhere_in_the_errors_chain(
    client, watched, serve, operation, handle
):
    server = serve("commit, reset")
    with suppress(Exception), operation.attempt(watched_clients):
        try:
            client.send("POST", server.url)
        except client.errors as error:
            handle(error, lambda: watched.send("POST", server.dead.url))
    assert (server.commits, operation.state) == (1, QUARANTINED)


def test_an_earlier_failure_to_connect_does_not_excuse_a_later_unwatched_write(
    client, watched, serve, operation
):
    server = serve("commit, reset")
    with pytest.raises(client.errors), operation.attempt(watched_clients):
        try:
            client.send("POST", server.dead.url)
        except client.errors:
            client.send("POST", server.url)
    assert (server.commits, operation.state) == (1, QUARANTINED)


def test_an_unwatched_write_from_before_the_attempt_is_no_doubt(watched, serve, operation, stack):
    unwatched, server = stack.enter_context(Requests()), serve("commit, reset")
    try:
        unwatched.send("POST", server.url)
    except unwatched.errors:
        with pytest.raises(watched.errors), operation.attempt(watched_clients):
            watched.send("POST", server.dead.url)
    assert operation.state is READY


def test_a_clients_own_watcher_keeps_the_state_and_warns_once_of_an_unwatched_write(
    client, watched, serve, journal, caplog
):
    server, watcher = serve(*["commit, reset"] * 3), watched.watcher

    def charge() -> None:
        client.send("POST", server.url)

    assert (call_three_times(journal, watcher, charge), server.commits) == (READY, 3)
    (warning,) = unwatched_warnings(caplog)
    assert "`watched_clients`" in warning


def test_no_warning_of_an_unwatched_write_where_marks_are_made_by_hand(
    watched, serve, operation, stack, caplog
):
    unwatched = stack.enter_context(Requests())
    with suppress(OSError), operation.attempt(watched.watcher, manual) as attempt:
        attempt.begin_effect()
        unwatched.send("POST", serve("commit, reset").url)
    assert unwatched_warnings(caplog) == []


def test_watched_clients_needs_no_extra_and_doubts_any_failure_while_nothing_is_watched():
    result = python(
        "-c",
        """
import sys
sys.modules.update(dict.fromkeys(["httpx", "httpx2", "requests", "aiohttp", "urllib3", "botocore"]))
from contextlib import suppress
from recovery_evidence.adapters import watched_clients
from recovery_evidence.recording import MemoryJournal
import logging; logging.basicConfig()
operation = MemoryJournal().operation("a")
with suppress(OSError), operation.attempt(watched_clients):
    raise OSError
print(operation.state.name)""",
    )
    assert result.stdout == "QUARANTINED\n"
    assert "no watched client" in result.stderr


def test_a_failure_before_any_request_is_retried_once_some_client_is_watched(watched, operation):
    with pytest.raises(LookupError), operation.attempt(watched_clients):
        raise LookupError
    assert operation.state is READY


@pytest.mark.parametrize("nested", [False, True])
def test_watched_clients_refuses_a_repeat_under_a_plain_attempt(client, serve, journal, nested):
    server, own = serve("commit, reset"), client.watch()
    with pytest.raises(AttemptSealedError, match="repeats"), ExitStack() as attempts:
        attempts.enter_context(journal.operation("outer").attempt(watched_clients))
        if nested:
            attempts.enter_context(journal.operation("inner").attempt(own))
        with suppress(client.errors):
            client.send("POST", server.url)
        client.send("POST", server.url)
    assert server.commits == 1


def test_watched_clients_refuses_entry_after_a_hook_was_removed(client, operation):
    client.watch()
    client.remove_hook()
    with pytest.raises(RuntimeError, match="hook was removed"), operation.attempt(watched_clients):
        pytest.fail("the block ran")
    client.watch()
    with operation.attempt(watched_clients):
        pass


@pytest.mark.parametrize("watched_inside", [False, True])
def test_watched_clients_doubts_a_hook_that_is_removed_during_the_attempt(
    client, watched, serve, operation, watched_inside
):
    server = serve()
    if not watched_inside:
        client.watch()
    with pytest.raises(LookupError), operation.attempt(watched_clients):
        _watcher = client.watch()
        client.remove_hook()
        client.send("POST", server.url)
        raise LookupError
    client.watch()
    assert (server.commits, operation.state) == (1, QUARANTINED)


def test_a_dropped_client_is_not_kept_and_stops_no_attempt(watched, operation):
    session = requests.Session()
    Requests.adapter.watch(session)
    session.mount("http://", requests.adapters.HTTPAdapter(max_retries=3))
    with pytest.raises(ValueError, match="max_retries"), operation.attempt(watched_clients):
        pytest.fail("the block ran")
    dropped = weakref.ref(session)
    del session
    with operation.attempt(watched_clients):
        assert dropped() is None


def test_an_open_attempt_keeps_no_dropped_client_alive(watched, operation):
    session = requests.Session()
    Requests.adapter.watch(session)
    dropped = weakref.ref(session)
    with pytest.raises(LookupError), operation.attempt(watched_clients):
        del session
        gc.collect()
        raise LookupError
    assert (dropped(), operation.state) == (None, READY)


@pytest.mark.parametrize("then", ["dropped", "watched again"])
def test_watched_clients_doubts_a_removed_hook_whose_watcher_is_gone_by_the_end(
    watched, serve, operation, then
):
    server = serve()
    with pytest.raises(LookupError), operation.attempt(watched_clients):
        with httpx.Client(trust_env=False) as client:
            watch(client)
            client.event_hooks = {}
            client.post(server.url)
        if then == "dropped":
            del client
            gc.collect()
        else:
            watch(client)
        raise LookupError
    assert (server.commits, operation.state) == (1, QUARANTINED)


def test_watched_clients_gives_a_clients_timeout_its_kind(operation):
    def time_out(request):
        raise httpx.ReadTimeout("late")

    with httpx.Client(transport=httpx.MockTransport(time_out)) as client:
        watch(client)
        with pytest.raises(httpx.ReadTimeout), operation.attempt(watched_clients):
            client.post("http://127.0.0.1")
    assert operation.evidence.kind is InterruptionKind.TIMEOUT


def test_watched_clients_reports_a_request_that_outlives_the_block(watched, serve, operation):
    server = serve("commit, hang")
    with ThreadPoolExecutor(1) as pool:
        with suppress(TimeoutError), operation.attempt(watched_clients):
            pool.submit(contextvars.copy_context().run, watched.send, "POST", server.url)
            wait_until(lambda: server.commits)
            raise TimeoutError
        server.closed.set()
    assert operation.evidence.cleanup == LEAKY


def test_watched_clients_warns_of_a_success_without_any_request(watched, operation, caplog):
    with operation.attempt(watched_clients):
        pass
    (warning,) = caplog.messages
    assert "saw no request" in warning
    assert isinstance(watched_clients, HttpWatcher)


@dataclasses.dataclass(frozen=True)
class FrozenError(Exception):
    reason: str


@pytest.mark.parametrize("own_watcher", [False, True])
def test_a_frozen_exception_before_any_request_reaches_the_caller_and_is_retried(
    client, operation, own_watcher
):
    watcher = client.watch()
    with pytest.raises(FrozenError), operation.attempt(watcher if own_watcher else watched_clients):
        raise FrozenError("out of stock")
    assert operation.state is READY


def test_a_frozen_exception_passes_whole_through_a_watched_sessions_sending(operation, stack):
    class Refusing(requests.adapters.BaseAdapter):
        def send(self, request, **options):
            raise FrozenError("blocked")

        def close(self):
            pass

    client = stack.enter_context(Requests())
    client.raw.mount("http://", Refusing())
    with pytest.raises(FrozenError), operation.attempt(client.watch()):
        client.send("POST", "http://127.0.0.1")


@pytest.mark.parametrize("kind", [Httpx, Requests])
@pytest.mark.parametrize(("is_watched", "state"), [(False, QUARANTINED), (True, READY)])
def test_an_error_that_lost_its_traceback_is_judged_by_its_request(
    watched, serve, operation, stack, kind, is_watched, state
):
    client = stack.enter_context(kind())
    if is_watched:
        client.watch(harmless=lambda _: True)
    with pytest.raises(client.errors), operation.attempt(watched_clients):
        with pytest.raises(client.errors) as caught:
            client.send("POST", serve("reset").url)
        caught.value.__cause__ = caught.value.__context__ = None
        raise caught.value.with_traceback(None)
    assert operation.state is state


def test_an_sdks_own_error_that_carries_an_unwatched_writes_response_is_a_doubt(
    watched, serve, operation, stack
):
    session = stack.enter_context(Requests()).raw
    with pytest.raises(LookupError), operation.attempt(watched_clients):
        error = LookupError("the provider failed")
        error._response = session.post(serve("commit, 502").url)
        raise error
    assert operation.state is QUARANTINED


@pytest.mark.parametrize("name", ["async httpx", "async httpx2"])
@pytest.mark.parametrize(("is_watched", "state"), [(False, QUARANTINED), (True, READY)])
def test_a_write_that_is_itself_a_task_of_a_group_is_a_doubt_only_if_unwatched(
    name, watched, serve, operation, stack, is_watched, state
):
    client, server = stack.enter_context(CLIENTS[name]()), serve("reset")
    if is_watched:
        client.watch(harmless=lambda _: True)

    async def charge():
        async with operation.attempt(watched_clients), asyncio.TaskGroup() as group:
            group.create_task(client.raw.post(server.url))

    with pytest.raises(ExceptionGroup):
        client.run(charge())
    assert operation.state is state


@pytest.mark.parametrize(("is_watched", "state"), [(False, QUARANTINED), (True, READY)])
def test_a_broken_raw_body_is_a_doubt_only_if_its_write_was_unwatched(
    watched, serve, operation, stack, is_watched, state
):
    client = stack.enter_context(Requests())
    if is_watched:
        client.watch(harmless=lambda _: True)
    with pytest.raises(urllib3.exceptions.ProtocolError), operation.attempt(watched_clients):
        client.raw.post(serve("truncated body").url, stream=True).raw.read()
    assert operation.state is state


def test_a_redirected_urllib3_write_is_a_doubt_though_its_last_hop_never_connected(
    watched, serve, operation
):
    url, errors = serve("commit, 303 to a dead port").url, urllib3.exceptions.MaxRetryError
    with urllib3.PoolManager() as manager, pytest.raises(errors):
        with operation.attempt(watched_clients):
            manager.request("POST", url, retries=urllib3.Retry(connect=0))
    assert operation.state is QUARANTINED


def test_an_unwatched_write_from_a_watched_clients_own_hook_is_a_doubt(
    watched, serve, operation, stack
):
    unwatched, server = stack.enter_context(Httpx()), serve("commit, 502")
    watched.raw.event_hooks["request"].append(lambda _: unwatched.send("POST", server.url))
    with pytest.raises(unwatched.errors), operation.attempt(watched_clients):
        watched.send("GET", server.url, b"")
    assert (server.commits, operation.state) == (1, QUARANTINED)


@pytest.mark.parametrize("fault", ["reset", "truncated body"])
@pytest.mark.parametrize("place", ["httpx's auth", "requests' auth", "requests' response hook"])
@pytest.mark.parametrize("kind", [Httpx, Requests])
def test_an_unwatched_write_that_breaks_inside_a_watched_clients_call_is_a_doubt(
    serve, operation, stack, kind, place, fault
):
    unwatched, server = stack.enter_context(kind()), serve(f"commit, {fault}")
    client = stack.enter_context(Httpx() if "httpx" in place else Requests())
    client.watch(harmless=lambda _: True)

    def write(*_, **__):
        unwatched.send("POST", server.url)

    if "auth" in place:
        client.raw.auth = write
    else:
        client.raw.hooks["response"].append(write)
    with pytest.raises(unwatched.errors), operation.attempt(watched_clients):
        client.send("POST", serve().url)
    assert (server.commits, operation.state) == (1, QUARANTINED)


def through_a_transport_built_on_aiohttp(url):
    async def post():
        async with httpx.AsyncClient(transport=httpx_aiohttp.AiohttpTransport()) as client:
            watch(client, harmless=lambda _: True)
            await client.post(url)

    asyncio.run(post())


def through_a_transport_built_on_urllib3(url):
    def forward(request):
        try:
            through_urllib3(request.method, str(request.url))
        except urllib3.exceptions.HTTPError as error:
            raise httpx.ReadError("lost") from error

    with httpx.Client(transport=httpx.MockTransport(forward)) as client:
        watch(client, harmless=lambda _: True)
        client.post(url)


def through_an_adapter_with_errors_of_its_own(url):
    class Translating(requests.adapters.HTTPAdapter):
        def send(self, request, **options):
            try:
                return super().send(request, **options)
            except requests.ConnectionError as error:
                raise OSError("lost") from error

    with Requests() as client:
        client.raw.mount("http://", Translating())
        client.watch(harmless=lambda _: True)
        client.send("POST", url)


@pytest.mark.parametrize("fault", ["reset", "truncated body"])
@pytest.mark.parametrize(
    "send",
    [
        through_a_transport_built_on_aiohttp,
        through_a_transport_built_on_urllib3,
        through_an_adapter_with_errors_of_its_own,
    ],
)
def test_a_watched_clients_own_transport_is_not_taken_for_an_unwatched_client(
    serve, operation, caplog, send, fault
):
    with pytest.raises((httpx.HTTPError, OSError)), operation.attempt(watched_clients):
        send(serve(fault).url)
    assert (operation.state, unwatched_warnings(caplog)) == (READY, [])


@pytest.mark.parametrize("tunnel", [False, True])
@pytest.mark.parametrize(("is_watched", "state"), [(False, QUARANTINED), (True, READY)])
def test_a_write_that_is_reset_behind_a_proxy_is_a_doubt_only_if_unwatched(
    make_client, watched, serve, operation, stack, tunnel, is_watched, state
):
    client = make_client(proxy=stack.enter_context(Proxy()).open().url)
    if is_watched:
        client.watch(harmless=lambda _: True)
    with pytest.raises(client.errors), operation.attempt(watched_clients):
        client.send("POST", serve("reset", tls=tunnel).url)
    assert operation.state is state


@pytest.mark.parametrize(("streamed", "state"), [("POST", QUARANTINED), ("GET", READY)])
def test_a_broken_aiohttp_stream_is_a_doubt_only_if_it_answers_an_unwatched_write(
    watched, serve, operation, stack, streamed, state
):
    client, server = stack.enter_context(Aiohttp()), serve("200", "commit, truncated body")
    timeout = aiohttp.ClientTimeout(sock_read=None if streamed == "POST" else 0.3)

    async def read():
        _login = await client.raw.post(server.url)  # from before the attempt, and still in view
        async with operation.attempt(watched_clients):
            response = await client.raw.request(streamed, f"{server.url}/hold", timeout=timeout)
            async for _ in response.content:
                pass

    with pytest.raises(client.errors):
        client.run(read())
    assert operation.state is state
