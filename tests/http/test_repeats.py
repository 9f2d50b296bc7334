"""A retry loop inside the block must not send again what may have acted."""

import contextvars
import gc
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from unittest import mock

import httpx
import pytest

from recovery_evidence import wire
from recovery_evidence._bounds import MAX_REQUESTS_IN_DOUBT
from recovery_evidence.adapters.httpx import watch
from recovery_evidence.recording import AttemptSealedError, MemoryJournal, manual
from tests.support import wait_until
from tests.support.clients import Aiohttp, Httpx, Requests, status_of
from tests.support.journals import COMPLETED, QUARANTINED


@pytest.fixture
def journal():
    """What an attempt remembers of its requests never reaches the store."""
    return MemoryJournal()


def never(_):
    return False


def refused():
    return pytest.raises(AttemptSealedError, match="repeats")


def fail(client, url, method="POST", body=b"s3cret"):
    with pytest.raises(client.errors) as caught:
        client.send(method, url, body)
    return caught.value


@pytest.mark.parametrize(
    ("fault", "status"),
    [
        ("reset", None),
        ("hang", None),
        ("truncated body", None),
        ("truncated chunks", None),
        ("stalled body", None),
        ("corrupt gzip", None),
        ("303 to a dead port", None),
        ("408", 408),
        ("500", 500),
        ("303 to a loop", None),
        ("303 to a 502", 502),
        ("303 to a 429", 429),
        ("303 to a 409", 409),
        ("303 to an app", None),
    ],
)
def test_a_repeat_of_a_request_in_doubt_is_refused_unsent(
    client, serve, operation, caplog, fault, status
):
    server = serve(f"commit, {fault}")
    url = f"{server.url}/charge?key=s3cret"
    watcher = client.watch(harmless=lambda request: request.method == "GET", repeatable=never)
    client.timeout = 0.4 if fault in ("hang", "stalled body") else client.timeout
    with refused() as caught, operation.attempt(watcher):
        fail(client, url)
        with refused():  # an SDK catches the refusal, and goes on with its loop
            client.send("POST", url)
        client.send("POST", url)
    wait_until(lambda: server.commits)
    assert (server.commits, operation.state) == (1, QUARANTINED)
    first, last = operation.evidence.causes
    assert (caught.value.operation, last.name) == (operation.name, "AttemptSealedError")
    assert f"ended in {first.name}" in str(caught.value)
    assert first.name == f"HTTP {status}" if status else first.name != last.name
    told = wire.dumps(operation.evidence) + str(caught.value) + caplog.text
    assert not any(secret in told for secret in ("s3cret", "127.0.0.1", "/charge"))


def test_the_first_cause_is_the_clients_own_error_as_the_journal_describes_it(serve, stack):
    operation = MemoryJournal(describe=str).operation("a")
    client, server = stack.enter_context(Httpx()), serve("commit, reset")
    with pytest.raises(LookupError), operation.attempt(client.watch(repeatable=never)):
        error = fail(client, server.url)
        with refused():
            client.send("POST", server.url)
        raise LookupError("an SDK's own error")
    first = operation.evidence.causes[0]
    assert (first.name, first.message) == (type(error).__name__, str(error))


def test_without_repeatable_a_plain_attempt_lets_a_repeat_go_with_one_warning(
    client, serve, operation, caplog
):
    server = serve("commit, 502", "commit, 502")
    with operation.attempt(client.watch()):
        fail(client, server.url)
        fail(client, server.url)
        client.send("POST", server.url)
    assert (server.commits, operation.state) == (3, COMPLETED)
    (warning,) = caplog.messages
    assert all(part in warning for part in ("HTTP 502", "`repeatable`", operation.name))
    assert not any(secret in warning for secret in ("s3cret", "127.0.0.1"))


@pytest.mark.parametrize("key", [None, "k"])
def test_under_once_a_repeat_is_refused_unless_it_keeps_its_key(client, serve, journal, key):
    server = serve("commit, reset")

    @journal.once(lambda: "charge", client.watch())
    def charge() -> None:
        fail(client, server.url)
        client.send("POST", server.url)

    if key:
        client.set_header("Idempotency-Key", key)
    with nullcontext() if key else refused():
        charge()
    expected = (2, COMPLETED) if key else (1, QUARANTINED)
    assert (server.commits, journal.operation("charge").state) == expected


@pytest.mark.parametrize(
    ("first", "second", "warns"),
    [("k", "k", False), ("k", "other", True), ("", "", True), (None, "k", True)],
)
def test_by_default_only_the_same_key_makes_a_post_repeatable(
    client, serve, operation, caplog, first, second, warns
):
    server = serve("commit, reset")
    with operation.attempt(client.watch()):
        if first is not None:
            client.set_header("idempotency-key", first)
        fail(client, server.url)
        client.set_header("Idempotency-Key", second)
        client.send("POST", server.url)
    assert bool(caplog.messages) is warns


def test_a_failed_get_may_be_repeated_by_default(client, serve, operation, caplog):
    server = serve()
    with operation.attempt(client.watch()):
        for _ in range(3):
            fail(client, f"{server.url}/broken", "GET", b"")
    assert (len(server.seen), caplog.messages) == (3, [])


def test_repeatable_is_asked_about_repeats_alone_and_true_lets_one_go(
    client, serve, operation, caplog
):
    server, asked = serve("commit, reset"), []
    with operation.attempt(client.watch(repeatable=lambda r: not asked.append(r.method))):
        fail(client, server.url, "PUT")
        client.send("POST", server.url)
        client.send("PUT", server.url)
    assert (asked, server.commits, caplog.messages) == (["PUT"], 3, [])


def test_repeatable_must_answer_a_real_bool(client, serve, operation):
    server = serve("commit, reset")
    with pytest.raises(TypeError, match="repeatable"):
        with operation.attempt(client.watch(repeatable=repr)):
            fail(client, server.url)
            client.send("POST", server.url)
    assert server.commits == 1


@pytest.mark.parametrize("fault", ["refused", "400", "429", "503"])
def test_a_request_that_is_not_in_doubt_may_be_sent_again(client, serve, operation, fault):
    def is_503(response):
        return status_of(response) == 503

    server = serve(fault)
    with operation.attempt(client.watch(not_processed=is_503, repeatable=never)):
        fail(client, server.url)
        client.send("POST", server.open().url)
    assert (server.commits, operation.state) == (1, COMPLETED)


def test_auth_flows_polling_and_other_items_of_a_batch_are_no_repeats(
    make_client, serve, operation
):
    client, server = make_client(auth=True), serve("401", "commit, 200", "commit, reset")
    with operation.attempt(client.watch(repeatable=never)):
        client.send("POST", f"{server.url}/signed")
        fail(client, f"{server.url}/items", body=b"1")
        client.send("POST", f"{server.url}/items", b"2")
        client.send("POST", f"{server.url}/items?page=2", b"1")
        for _ in range(2):
            client.send("POST", f"{server.url}/poll")
    assert server.committed == ["/signed", *["/items"] * 3, "/poll", "/poll"]


@pytest.mark.parametrize("streamed", ["first", "second", "multipart"])
def test_a_streamed_or_multipart_body_counts_as_a_repeat_of_any_other(
    client, serve, operation, streamed
):
    server = serve("commit, reset")
    with refused(), operation.attempt(client.watch(repeatable=never)):
        if streamed == "multipart":
            client.set_header("Content-Type", "Multipart/form-data; boundary=1")
        fail(client, server.url, body=iter([b"1"]) if streamed == "first" else b"1")
        client.send("POST", server.url, iter([b"2"]) if streamed == "second" else b"2")
    assert server.commits == 1


def test_a_redirect_that_cannot_be_read_leaves_its_request_in_doubt(client, serve, operation):
    server = serve("commit, 303 to a bad port")
    with refused(), operation.attempt(client.watch(repeatable=never)):
        with suppress(client.errors, ValueError):
            client.send("POST", server.url)
        client.send("POST", server.url)
    assert server.commits == 1


def test_a_call_whose_response_hook_fails_after_a_success_is_in_doubt(client, serve, operation):
    server = serve()
    client.add_hook(mock.Mock(append=mock.Mock(side_effect=OSError("the audit log is full"))))
    with refused(), operation.attempt(client.watch(repeatable=never)):
        with pytest.raises(OSError, match="audit"):
            client.send("POST", server.url)
        client.send("POST", server.url)
    assert server.commits == 1


def test_a_hook_that_raises_for_a_429_after_a_307_leaves_no_doubt(serve, operation, stack):
    client, server = stack.enter_context(Requests()), serve("307 to here", "429")
    client.raw.hooks["response"].append(lambda response, **_: response.raise_for_status())
    with operation.attempt(client.watch(repeatable=never)):
        fail(client, server.url)
        client.send("POST", server.url)
    assert server.commits == 1


def test_a_response_left_unread_is_not_in_doubt(client, serve, operation):
    server = serve()
    with operation.attempt(client.watch(repeatable=never)):
        for _ in range(2):
            client.hold(f"{server.url}/hold")()
    assert len(server.seen) == 2


def test_a_request_in_flight_is_not_in_doubt(serve, operation, stack):
    client, server = stack.enter_context(Httpx()), serve("commit, hang")
    with operation.attempt(client.watch(repeatable=never)), ThreadPoolExecutor(1) as pool:
        pool.submit(contextvars.copy_context().run, client.send, "POST", server.url, iter([b"1"]))
        wait_until(lambda: server.commits)
        try:
            client.send("POST", server.url, iter([b"2"]))
        finally:
            server.closed.set()
    assert server.commits == 2


@pytest.mark.parametrize("given", ["both watchers", "manual"])
def test_one_client_cannot_repeat_anothers_request(client, serve, operation, stack, given):
    other, server = stack.enter_context(Requests()), serve("commit, reset")
    watchers = (other.watch(), client.watch(repeatable=never))
    with refused(), operation.attempt(*(manual,) if given == "manual" else watchers):
        fail(other, server.url)
        client.send("POST", server.url)
    assert server.commits == 1


def test_an_inner_attempt_shares_doubts_with_its_outer_but_not_with_its_sibling(
    client, serve, journal
):
    server, watcher = serve("commit, reset", "commit, reset"), client.watch(repeatable=never)
    with journal.operation("outer").attempt(watcher):
        fail(client, f"{server.url}/outer")
        with journal.operation("one").attempt(watcher):
            with refused():
                client.send("POST", f"{server.url}/outer")
            fail(client, f"{server.url}/inner")
        with journal.operation("two").attempt(watcher):
            client.send("POST", f"{server.url}/inner")
        with refused():
            client.send("POST", f"{server.url}/inner")
    with journal.operation("later").attempt(watcher):
        client.send("POST", f"{server.url}/outer")
    assert server.committed == ["/outer", "/inner", "/inner", "/outer"]


@pytest.mark.parametrize("fault", ["reset", "502", "truncated body", "303 to a dead port"])
def test_an_aiohttp_call_with_its_own_middlewares_is_not_repeated(serve, operation, stack, fault):
    client, server = stack.enter_context(Aiohttp()), serve(f"commit, {fault}")
    with refused(), operation.attempt(client.watch(repeatable=never)):
        for _ in range(2):
            with suppress(client.errors):
                client.run(client.asend("POST", server.url, middlewares=()))
    assert server.commits == 1


def failing_client(sent):
    def handler(request):
        sent.append(request.method)
        raise httpx.ReadError("reset")

    return httpx.Client(transport=httpx.MockTransport(handler), base_url="http://127.0.0.1")


def test_requests_in_doubt_take_bounded_memory_and_past_the_bound_all_are_repeats(operation):
    sent, size = [], 50_000
    with failing_client(sent) as client, operation.attempt(watch(client, repeatable=never)):
        tracemalloc.start()
        try:
            for number in range(MAX_REQUESTS_IN_DOUBT + 1):
                with suppress(httpx.ReadError):
                    client.post(f"/{number}", content=bytes(size))
            gc.collect()
            kept = tracemalloc.get_traced_memory()[0]
        finally:
            tracemalloc.stop()
        for path in ("/0", f"/{MAX_REQUESTS_IN_DOUBT}", "/new"):
            with refused():
                client.post(path, content=bytes(size))
    assert len(sent) == MAX_REQUESTS_IN_DOUBT + 1
    assert kept < MAX_REQUESTS_IN_DOUBT * size / 10


@pytest.mark.parametrize("given", ["watcher", "manual"])
def test_the_requests_of_ended_attempts_are_not_kept_in_memory(journal, given):
    requests = weakref.WeakSet()
    with failing_client([]) as client:
        watcher = watch(client)
        for number in range(200):
            with journal.operation(str(number)).attempt(manual if given == "manual" else watcher):
                request = client.build_request("POST", "/")
                requests.add(request)
                with suppress(httpx.ReadError):
                    client.send(request)
    del request
    gc.collect()
    assert len(requests) == 0
