"""Repeats that no comparison with a failed request would show. The server's count is the truth."""

from contextlib import nullcontext, suppress

import httpx
import pytest

from recovery_evidence._bounds import MAX_UNFOLLOWED_REDIRECTS
from recovery_evidence.adapters import watched_clients
from recovery_evidence.adapters.httpx import watch
from recovery_evidence.recording import AttemptSealedError, MemoryJournal
from tests.support.clients import Requests
from tests.support.fault_server import answer
from tests.support.journals import COMPLETED, QUARANTINED
from tests.support.providers import Provider

REDIRECT = "commit, 303 to a 429"


@pytest.fixture
def journal():
    return MemoryJournal()


def fail(client, url, method="POST", body=b"first"):
    with pytest.raises(client.errors):
        client.send(method, url, body)


def refused(match):
    return pytest.raises(AttemptSealedError, match=match)


@pytest.mark.parametrize(
    ("count", "key", "commits"), [("1", None, 1), ("12", None, 1), ("0", None, 2), ("1", "k", 2)]
)
def test_a_repeat_that_calls_itself_a_retry_is_refused_under_a_plain_attempt_unless_it_has_its_key(
    client, serve, operation, count, key, commits
):
    server = serve("commit, reset")
    if key:
        client.set_header("Idempotency-Key", key)
    with refused("repeats") if commits == 1 else nullcontext(), operation.attempt(client.watch()):
        fail(client, server.url)
        client.set_header("X-Stainless-Retry-Count", count)
        client.send("POST", server.url, b"first")
    assert server.commits == commits


@pytest.mark.parametrize("fault", ["refused", "429"])
def test_a_request_that_calls_itself_a_retry_goes_if_nothing_is_in_doubt(
    client, serve, operation, fault
):
    server = serve(fault)
    with operation.attempt(client.watch()):
        fail(client, server.url)
        client.set_header("X-Stainless-Retry-Count", "1")
        client.send("POST", server.open().url, b"first")
    assert (server.commits, operation.state) == (1, COMPLETED)


@pytest.mark.parametrize("fault", ["reset", "502", "truncated body"])
def test_stop_on_doubt_refuses_any_later_write_and_lets_reads_go(client, serve, operation, fault):
    server = serve(f"commit, {fault}")
    with refused("stop_on_doubt"), operation.attempt(client.watch(stop_on_doubt=True)):
        fail(client, f"{server.url}/order?signed=1")
        client.send("GET", server.url, b"")
        client.send("PUT", f"{server.url}/other?signed=2", b"second")
    assert server.seen == [("POST", "/order"), ("GET", "/")]
    assert operation.state is QUARANTINED
    assert operation.evidence.causes[0].name != "AttemptSealedError"


@pytest.mark.parametrize("fault", ["refused", "429", "commit, 200"])
def test_stop_on_doubt_lets_writes_go_while_nothing_is_in_doubt(client, serve, operation, fault):
    server = serve(fault)
    with operation.attempt(client.watch(stop_on_doubt=True)):
        with suppress(client.errors):
            client.send("POST", server.url, b"first")
        client.send("POST", f"{server.open().url}/second", b"second")
    assert server.committed[-1] == "/second"


@pytest.mark.parametrize(("body", "commits"), [(b"first", 2), (b"second", 1)])
def test_stop_on_doubt_lets_a_key_excuse_only_the_same_request(
    client, serve, operation, body, commits
):
    server = serve("commit, reset")
    client.set_header("Idempotency-Key", "k")
    with suppress(AttemptSealedError), operation.attempt(client.watch(stop_on_doubt=True)):
        fail(client, server.url)
        client.send("POST", server.url, body)
    assert server.commits == commits


def test_repeatable_and_harmless_can_allow_a_write_under_stop_on_doubt(client, serve, operation):
    server = serve("commit, reset")
    watcher = client.watch(
        harmless=lambda request: str(request.url).endswith("/token"),
        repeatable=lambda request: str(request.url).endswith("/cancel"),
        stop_on_doubt=True,
    )
    with refused("stop_on_doubt"), operation.attempt(watcher):
        fail(client, f"{server.url}/order")
        for path in ("token", "cancel", "other"):
            client.send("POST", f"{server.url}/{path}")
    assert server.committed == ["/order", "/token", "/cancel"]


@pytest.mark.parametrize("stops", ["the client in doubt", "the later client"])
def test_stop_on_doubt_on_either_of_two_clients_stops_the_attempt(
    client, serve, operation, stack, stops
):
    later, server = stack.enter_context(Requests()), serve("commit, reset")
    client.watch(stop_on_doubt=stops == "the client in doubt")
    later.watch(stop_on_doubt=stops == "the later client")
    with refused("stop_on_doubt"), operation.attempt(watched_clients):
        fail(client, server.url)
        later.send("POST", server.url, b"second")
    assert server.commits == 1


def test_stop_on_doubt_reaches_the_outer_attempt_but_not_the_next_inner_one(client, serve, journal):
    server, watcher = serve("commit, reset"), client.watch(stop_on_doubt=True)
    with refused("stop_on_doubt"), journal.operation("outer").attempt(watcher):
        with journal.operation("one").attempt(watcher):
            fail(client, f"{server.url}/one")
        with journal.operation("two").attempt(watcher):
            client.send("POST", f"{server.url}/two")
        client.send("POST", f"{server.url}/outer")
    assert server.committed == ["/one", "/two"]


def test_stop_on_doubt_must_be_a_bool_and_the_same_when_a_client_is_watched_again(client):
    with pytest.raises(TypeError, match="^stop_on_doubt: expected a bool, got str"):
        client.watch(stop_on_doubt="no")
    assert client.watch(stop_on_doubt=True) is client.watch(stop_on_doubt=True)
    with pytest.raises(ValueError, match="already watched"):
        client.watch()


def test_a_write_whose_redirect_is_not_followed_is_not_sent_again(client, serve, operation):
    server, client.follows_redirects = serve(*[REDIRECT] * 3), False
    client.watch()
    with refused("ended in HTTP 303"), operation.attempt(watched_clients):
        for _ in range(3):
            with suppress(client.errors):
                client.send("POST", server.url)
    assert (server.commits, operation.state) == (1, QUARANTINED)


def test_a_redirect_that_is_not_followed_bars_no_other_write(client, serve, operation):
    server, client.follows_redirects = serve(*[REDIRECT] * 6), False
    bodies = [iter([b"a"]), iter([b"b"]), b"a", b"b", iter([b"c"])]
    with operation.attempt(client.watch(repeatable=lambda _: False, stop_on_doubt=True)):
        for method, body in [*(("POST", body) for body in bodies), ("PUT", b"a")]:
            with suppress(client.errors):
                client.send(method, server.url, body)
    assert (server.commits, operation.state) == (6, COMPLETED)


def test_a_write_whose_redirect_was_followed_to_a_success_may_be_sent_again(
    client, serve, operation
):
    def see_other(connection, _):
        answer(connection, 303, "Location: /done")
        return True

    see_other.commits = True
    with Provider(see_other, see_other) as server:
        with operation.attempt(client.watch(repeatable=lambda _: False)):
            for _ in range(2):
                client.send("POST", server.url)
    assert server.commits == 2


def test_past_the_bound_the_oldest_unfollowed_redirect_is_forgotten_and_new_writes_go(operation):
    transport = httpx.MockTransport(lambda _: httpx.Response(303, headers={"Location": "/done"}))
    with httpx.Client(transport=transport, base_url="http://127.0.0.1") as client:
        with operation.attempt(watch(client, repeatable=lambda _: False)):
            for number in range(MAX_UNFOLLOWED_REDIRECTS + 1):
                client.post(f"/{number}")
            with refused("repeats"):
                client.post("/1")
            assert client.post("/0").status_code == 303


def test_a_copy_of_a_redirected_request_does_not_pass_for_its_next_hop(serve, operation, stack):
    client, server = stack.enter_context(Requests()), serve(REDIRECT, REDIRECT)
    with refused("repeats"), operation.attempt(client.watch(repeatable=lambda _: False)):
        response = client.raw.post(server.url, allow_redirects=False)
        client.raw.send(response.request.copy(), allow_redirects=False)
    assert server.commits == 1
