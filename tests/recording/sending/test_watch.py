"""What `watch` promises in the same way for every client."""

import contextvars
import pickle
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
import trio
import urllib3

from recovery_evidence.adapters import HttpWatcher
from recovery_evidence.adapters.httpx import watch
from recovery_evidence.recording import AttemptSealedError, manual
from tests.support import LEAKY, MAYBE, python, wait_until
from tests.support.journals import COMPLETED, QUARANTINED, READY, Worker, recover


def test_a_request_outside_an_open_attempt_is_refused_unsent(client, serve, operation):
    server, watcher = serve(), client.watch()
    with operation.attempt(watcher):
        leftover = contextvars.copy_context()
    fenced = Worker(operation, watcher)
    recover(operation, attempt=2)
    name = operation.name
    for context, named in ((contextvars.Context(), None), (leftover, name), (fenced.context, name)):
        for method in ("GET", "POST"):
            with pytest.raises(AttemptSealedError) as caught:
                context.run(client.send, method, server.url)
            assert caught.value.operation == named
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


@pytest.mark.parametrize(
    ("hook", "commits", "state"), [("harmless", 0, READY), ("not_processed", 1, QUARANTINED)]
)
def test_harmless_and_not_processed_must_answer_a_real_bool(
    client, serve, operation, hook, commits, state
):
    server = serve()
    with pytest.raises(TypeError, match=hook), operation.attempt(client.watch(**{hook: repr})):
        client.send("POST", server.url)
    assert (server.commits, operation.state) == (commits, state)


def test_a_clients_own_hooks_from_before_and_after_watch_keep_working(client, serve, operation):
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
    with pytest.raises(ValueError, match="already watched"):
        client.watch(repeatable=bool)
    with operation.attempt(watcher, watcher):
        client.send("POST", server.url)
    assert (server.commits, operation.state) == (1, COMPLETED)


def test_watch_raises_type_error_for_a_wrong_client_or_hook(client):
    with pytest.raises(TypeError, match="^client: expected .*, got urllib3.PoolManager$"):
        client.adapter.watch(urllib3.PoolManager())
    with pytest.raises(TypeError, match="^repeatable: expected a function"):
        client.watch(repeatable=False)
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


def test_a_request_from_another_trio_task_is_a_resource_not_reclaimed(library, serve, operation):
    server = serve("commit, hang")

    async def main():
        async with library.AsyncClient(trust_env=False) as client, trio.open_nursery() as nursery:
            with suppress(TimeoutError):
                async with operation.attempt(watch(client)):
                    nursery.start_soon(client.post, server.url)
                    await trio.to_thread.run_sync(wait_until, lambda: server.commits)
                    raise TimeoutError
            nursery.cancel_scope.cancel()

    trio.run(main)
    assert (operation.evidence.effect, operation.evidence.cleanup) == (MAYBE, LEAKY)


def test_what_watch_returns_has_a_public_name(client):
    assert isinstance(client.watch(), HttpWatcher)
    assert pickle.loads(pickle.dumps(HttpWatcher)) is HttpWatcher
    assert HttpWatcher.__module__ == "recovery_evidence.adapters"


@pytest.mark.parametrize(("present", "missing"), [("httpx", "httpx2"), ("httpx2", "httpx")])
def test_either_httpx_works_without_the_other(serve, present, missing):
    server = serve()
    code = f"""
import sys
sys.modules[{missing!r}] = sys.modules[{missing.replace("httpx", "httpcore")!r}] = None
from recovery_evidence.adapters.httpx import watch
from recovery_evidence.recording import MemoryJournal
import {present}
client, operation = {present}.Client(trust_env=False), MemoryJournal().operation("a")
with operation.attempt(watch(client)):
    client.post({server.url!r})
print(operation.state.name)"""
    assert (python("-c", code).stdout, server.commits) == ("COMPLETED\n", 1)


def test_without_either_httpx_both_extras_are_named():
    code = "import sys; sys.modules.update(httpx=None, httpx2=None)\n"
    error = python("-c", code + "import recovery_evidence.adapters.httpx").stderr
    assert "recovery-evidence[httpx]" in error
    assert "recovery-evidence[httpx2]" in error
