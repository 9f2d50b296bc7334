"""What each watcher makes of a request that nobody told it about, and what `http_rules` adds."""

import asyncio
import dataclasses
import os
import signal
from contextlib import suppress

import httpcore
import httplib2
import httpx
import pytest
import requests

from recovery_evidence import InterruptionKind, wire
from recovery_evidence.adapters import Request, Response, http_rules, watched_clients
from recovery_evidence.recording import AttemptSealedError, SqliteJournal, manual, require_attempt
from tests.support import command, forks, wait_until
from tests.support.clients import CLIENTS, Httpx, client_tls, is_429, through_http_client
from tests.support.deliveries import WATCHERS, deliver, in_a_block, then_fail
from tests.support.journals import COMPLETED, QUARANTINED, READY, outwait


def through_httpcore(url):
    with httpcore.ConnectionPool(client_tls()) as pool:
        pool.request("POST", url)


SHORTCUTS = {
    "httpx.post": lambda url: httpx.post(url, verify=client_tls()),
    "requests.post": requests.post,
    "httplib2": lambda url: httplib2.Http(proxy_info=None).request(url, "POST", b"17"),
    "http.client": through_http_client,
    "httpcore": through_httpcore,
}


@pytest.mark.parametrize("name", SHORTCUTS)
@pytest.mark.parametrize(
    ("fault", "state", "commits"),
    [("refused", READY, 0), ("commit, 200", QUARANTINED, 1), ("commit, close", QUARANTINED, 1)],
)
def test_a_write_with_no_client_to_watch_is_seen(serve, name, fault, state, commits):
    server = serve(fault)
    ending = deliver(then_fail(SHORTCUTS[name], server.url), watched_clients, times=2)
    assert (ending.state, server.commits) == (state, commits)


def test_a_clients_own_watcher_promises_the_same_as_watched_clients(any_client, serve, stack):
    watcher, server = stack.enter_context(Httpx()).watch(), serve()
    ending = deliver(then_fail(any_client.send, "POST", server.url), watcher, times=2)
    assert (ending.state, server.commits) == (QUARANTINED, 1)


@pytest.mark.parametrize(
    ("watcher", "state"),
    [("no watcher", QUARANTINED), ("watched_clients", QUARANTINED), ("manual", READY)],
)
def test_a_read_marks_only_under_watched_clients(any_client, serve, watcher, state):
    work = then_fail(any_client.send, "GET", serve().url, b"")
    assert deliver(work, *WATCHERS[watcher]).state is state


def test_a_block_under_manual_that_writes_with_no_mark_is_quarantined(any_client, serve):
    assert in_a_block(lambda: any_client.send("POST", serve().url), manual).state is QUARANTINED


def test_refuting_a_mark_ends_the_doubts_of_the_writes_that_it_covered(any_client, serve):
    server = serve("502", "502")

    def send():
        mark = require_attempt().begin_effect()
        if any_client.swallow("POST", server.url):
            mark.refute()

    assert deliver(then_fail(send), manual).state is READY
    assert (deliver(lambda: (send(), send()), manual), server.commits) == ((COMPLETED, None), 1)


def test_refuting_a_mark_does_not_excuse_a_write_from_before_it(post, serve):
    def work():
        post(serve().url)
        require_attempt().begin_effect().refute()

    assert deliver(then_fail(work), manual).state is QUARANTINED


@pytest.mark.parametrize("watcher", ["watched_clients", "manual"])
@pytest.mark.parametrize("deed", ["a refused write", "a write", "a fork"])
def test_a_worker_killed_under_a_lease_is_retried_only_if_nothing_can_have_left(
    serve, path, watcher, deed
):
    server, state = (serve("refused"), READY) if "refused" in deed else (serve(), QUARANTINED)

    def work():
        with SqliteJournal(path).operation("a").attempt(*WATCHERS[watcher], lease=0.05):
            if deed != "a fork" or os.fork() == 0:
                with suppress(OSError):
                    through_http_client(server.url)
            os.kill(os.getpid(), signal.SIGKILL)

    (worker := forks.start(work)).join()
    operation = SqliteJournal(path).operation("a")
    outwait(operation)
    operation.reconcile()
    assert (worker.exitcode, operation.state) == (-signal.SIGKILL, state)


@pytest.mark.parametrize("name", ["async httpx", "async httpx2", "aiohttp"])
def test_a_write_that_is_cancelled_is_in_doubt(name, serve, operation, stack):
    client, server = stack.enter_context(CLIENTS[name]()), serve("commit, hang")

    async def charge():
        async with operation.attempt(watched_clients):
            sending = asyncio.create_task(client.asend("POST", server.url))
            await asyncio.to_thread(wait_until, lambda: server.commits)
            sending.cancel()
            await asyncio.wait([sending])
            await client.asend("POST", server.url)

    with pytest.raises(AttemptSealedError):
        client.run(charge())
    assert (operation.state, server.commits) == (QUARANTINED, 1)


def test_a_write_from_a_harmless_requests_own_hook_is_judged_by_itself(post, serve, stack):
    client, server = stack.enter_context(Httpx()), serve()
    client.watch(harmless=lambda _: True)
    client.raw.event_hooks["request"].append(lambda _: post(server.url))
    assert deliver(then_fail(client.send, "GET", server.url), watched_clients).state is QUARANTINED


@dataclasses.dataclass(frozen=True)
class FrozenError(Exception):
    reason: str


def test_a_frozen_exception_passes_whole_through_the_wrappers(serve):
    def body():
        yield b"17"
        raise FrozenError("blocked")

    ending = deliver(lambda: requests.post(serve().url, body()), watched_clients)
    assert ending == (QUARANTINED, FrozenError)


def test_an_unwatched_clients_timeout_gives_its_kind(operation):
    def time_out(_):
        raise httpx.ReadTimeout("late")

    with pytest.raises(httpx.ReadTimeout), operation.attempt(watched_clients):
        httpx.Client(transport=httpx.MockTransport(time_out)).post("http://127.0.0.1")
    assert operation.evidence.kind is InterruptionKind.TIMEOUT


@pytest.mark.parametrize(
    ("watcher", "state"),
    [("no watcher", QUARANTINED), ("watched_clients", READY), ("manual", READY)],
)
@pytest.mark.parametrize("place", [0, 1], ids=["first", "last"])
def test_http_rules_neither_makes_nor_cancels_a_promise(post, serve, watcher, state, place):
    watchers = list(WATCHERS[watcher])
    watchers.insert(place, http_rules(harmless=lambda _: True))
    assert deliver(then_fail(post, serve().url), *watchers).state is state


def test_the_hooks_get_frozen_values_that_are_the_same_for_every_client(any_client, serve):
    server, asked = serve("303 to /done"), []
    url, any_client.follows_redirects = f"{server.url}/charge?id=17", False
    rules = http_rules(
        harmless=lambda request: bool(asked.append(request)),
        not_processed=lambda response: bool(asked.append(response)),
    )
    deliver(lambda: any_client.swallow("POST", url, b"body"), watched_clients, rules)
    request, response = asked
    assert (type(request), type(response), response.request) == (Request, Response, request)
    assert (request.method, request.url, request.body) == ("POST", url, b"body")
    assert (request.host, request.path) == ("127.0.0.1", "/charge")
    assert request.headers["authorization"] == request.headers["Authorization"] == "Bearer s3cret"
    assert (response.status, response.headers["location"]) == (303, "/done")
    assert "s3cret" not in repr(response)
    with pytest.raises(AttributeError):
        request.method = "GET"
    with pytest.raises(AttributeError):
        response.status = 200


def test_a_streamed_body_is_none_to_a_hook_and_arrives_whole(any_client, serve):
    server, bodies = serve(), []
    rules = http_rules(harmless=lambda request: bool(bodies.append(request.body)))
    deliver(lambda: any_client.send("POST", server.url, iter([b"1", b"7"])), rules)
    assert (bodies, server.commits) == ([None], 1)


@pytest.mark.parametrize(
    ("hook", "commits", "state"), [("harmless", 0, READY), ("not_processed", 1, QUARANTINED)]
)
def test_a_hook_must_answer_a_real_bool(any_client, serve, hook, commits, state):
    server, rules = serve(), http_rules(**{hook: repr})
    ending = deliver(lambda: any_client.send("POST", server.url), watched_clients, rules)
    assert (ending, server.commits) == ((state, TypeError), commits)


@pytest.mark.parametrize("name", ["harmless", "not_processed", "repeatable", "stop_on_doubt"])
def test_http_rules_refuses_an_argument_of_the_wrong_type(name):
    with pytest.raises(TypeError, match=f"^{name}: expected"):
        http_rules(**{name: "no"})


@pytest.mark.parametrize(("own", "state"), [(lambda _: False, QUARANTINED), (None, READY)])
def test_a_clients_own_hook_goes_before_the_attempts(client, serve, own, state):
    watchers = (client.watch(not_processed=own), http_rules(not_processed=is_429))
    assert deliver(lambda: client.send("POST", serve("429").url), *watchers).state is state


def test_the_hooks_of_one_attempt_do_not_reach_the_next(post, serve):
    work = then_fail(post, serve().url)
    assert deliver(work, watched_clients, http_rules(harmless=lambda _: True)).state is READY
    assert deliver(work, watched_clients).state is QUARANTINED


def test_the_evidence_says_which_request_it_was_and_nothing_that_was_in_it(
    any_client, serve, operation
):
    url = serve("502").url
    if isinstance(any_client, Httpx):
        url = url.replace("//", "//ann:s3cret@")
    with suppress(any_client.errors), operation.attempt(watched_clients):
        any_client.send("POST", f"{url}/s3cret?key=s3cret")
    told = [cause.message for cause in operation.evidence.causes if cause.name == "Request"]
    assert told == ["POST 127.0.0.1: 502"]
    assert "s3cret" not in wire.dumps(operation.evidence)


@pytest.mark.large
def test_show_prints_the_request_and_the_callers_own_frame(post, serve, path):
    deliver(lambda: post(serve("502").url), journal=SqliteJournal(path))
    shown = command("show", "--journal", path, "work")
    assert "POST 127.0.0.1: 502" in shown.stdout, shown.stderr
    assert "clients.py" in shown.stdout
