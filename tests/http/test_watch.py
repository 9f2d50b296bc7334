"""What `watch` promises in the same way for every client."""

import contextvars
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from recovery_evidence.recording import AttemptSealedError, manual
from tests.support import LEAKY, MAYBE, wait_until
from tests.support.journals import COMPLETED, QUARANTINED, READY, Worker, recover


def test_a_request_outside_an_open_attempt_is_refused_unsent(client, serve, operation):
    server, watcher = serve(), client.watch()
    with operation.attempt(watcher):
        leftover = contextvars.copy_context()
    fenced = Worker(operation, watcher)
    recover(operation, attempt=2)
    for context in (contextvars.Context(), leftover, fenced.context):
        for method in ("GET", "POST"):
            with pytest.raises(AttemptSealedError):
                context.run(client.send, method, server.url)
    assert (server.seen, operation.state) == ([], READY)


def test_harmless_requests_need_no_attempt_and_leave_no_mark(client, serve, operation):
    server = serve()
    watcher = client.watch(harmless=lambda request: request.method == "GET")
    client.send("GET", server.url, b"")
    with operation.attempt(watcher):
        client.send("GET", server.url, b"")
    assert (len(server.seen), operation.state) == (2, READY)


def test_harmless_is_asked_at_every_hop(client, serve, operation):
    server = serve("303 to a 429")
    watcher = client.watch(harmless=lambda request: str(request.url).endswith("/token"))
    with pytest.raises(client.errors), operation.attempt(watcher):
        client.send("POST", f"{server.url}/token")
    assert operation.state is QUARANTINED


def test_without_not_processed_a_429_quarantines(client, serve, operation):
    with pytest.raises(client.errors), operation.attempt(client.watch()):
        client.send("POST", serve("429").url)
    assert operation.state is QUARANTINED


@pytest.mark.parametrize(
    ("hook", "commits", "state"), [("harmless", 0, READY), ("not_processed", 1, QUARANTINED)]
)
def test_a_hook_must_answer_a_real_bool(client, serve, operation, hook, commits, state):
    server = serve()
    with pytest.raises(TypeError, match=hook), operation.attempt(client.watch(**{hook: repr})):
        client.send("POST", server.url)
    assert (server.commits, operation.state) == (commits, state)


def test_hooks_from_before_and_after_watch_keep_working(client, serve, operation):
    seen = []
    client.add_hook(seen)
    watcher = client.watch()
    client.add_hook(seen)
    with operation.attempt(watcher):
        client.send("POST", serve().url)
    assert (seen, operation.state) == (["hook", "hook"], COMPLETED)


def test_watch_twice_gives_the_same_watcher_and_refuses_other_hooks(client, serve, operation):
    server, watcher = serve(), client.watch()
    assert client.watch() is watcher
    with pytest.raises(ValueError, match="already watched"):
        client.watch(harmless=bool)
    with operation.attempt(watcher, watcher):
        client.send("POST", server.url)
    assert (server.commits, operation.state) == (1, COMPLETED)


def test_a_hook_removed_before_an_attempt_stops_it(client, serve, operation):
    watcher = client.watch()
    client.remove_hook()
    with pytest.raises(RuntimeError, match="hook was removed"), operation.attempt(watcher):
        pytest.fail("the block ran")
    with operation.attempt(client.watch()):
        client.send("POST", serve().url)
    assert operation.state is COMPLETED


def test_a_hook_removed_during_an_attempt_counts_as_a_mark(client, serve, operation):
    server = serve("commit, reset")
    with pytest.raises(client.errors), operation.attempt(client.watch(), manual):
        client.remove_hook()
        client.send("POST", server.url)
    assert (server.commits, operation.state) == (1, QUARANTINED)


def test_wrong_arguments_are_type_errors(client):
    with pytest.raises(TypeError, match="^client: expected"):
        client.adapter.watch(object())
    with pytest.raises(TypeError, match="^not_processed: expected a function"):
        client.watch(not_processed={429})


def test_a_request_that_is_still_under_way_is_a_resource_not_reclaimed(client, serve, operation):
    server = serve("commit, hang")
    with ThreadPoolExecutor(1) as pool:
        with suppress(TimeoutError), operation.attempt(client.watch()):
            pool.submit(contextvars.copy_context().run, client.send, "POST", server.url)
            wait_until(lambda: server.commits)
            raise TimeoutError
        server.closed.set()
    assert (operation.evidence.effect, operation.evidence.cleanup) == (MAYBE, LEAKY)


def test_a_block_that_moves_to_another_context_is_never_safe(client, serve, journal, operation):
    server, watcher = serve("commit, reset"), client.watch()

    def steps():
        with operation.attempt(watcher):
            yield
            client.send("POST", server.url)

    generator = steps()
    with suppress(client.errors), journal.operation("outer").attempt(manual):
        contextvars.copy_context().run(next, generator)
        contextvars.copy_context().run(next, generator)
    assert (server.commits, operation.state) == (1, QUARANTINED)
