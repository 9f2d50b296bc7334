"""Watched clients in a `once` function and in its `find` and `void` hooks."""

import asyncio
import contextvars
from contextlib import suppress

import httpx
import pytest

from recovery_evidence.adapters import watched_clients
from recovery_evidence.adapters.httpx import watch
from recovery_evidence.recording import (
    AttemptSealedError,
    Found,
    MemoryJournal,
    QuarantinedError,
    require_attempt,
)
from tests.support.journals import COMPLETED, QUARANTINED, READY


def test_find_and_void_may_use_the_watched_client_and_mark_nothing(client, serve, journal):
    server = serve("reset")
    client.watch()

    def void(snapshot):
        client.send("POST", f"{server.url}/void")
        return True

    def find(snapshot):
        client.send("GET", f"{server.url}/find", b"")

    @journal.once(lambda: "charge", watched_clients, find=find, void=void)
    def charge() -> None:
        require_attempt().reference  # noqa: B018
        client.send("POST", f"{server.url}/charge")

    with pytest.raises(client.errors):
        charge()
    assert sorted(path for _, path in server.seen) == ["/charge", "/find", "/void"]
    assert journal.operation("charge").state is READY


def test_a_hooks_request_does_not_mark_the_attempt_around_the_lookup(client, serve, journal):
    server, watcher = serve(), client.watch()
    with suppress(OSError), journal.operation("held").attempt():
        raise OSError
    with suppress(OSError), journal.operation("outer").attempt(watcher):
        journal.operation("held").reconcile(find=lambda _: client.send("POST", server.url))
        raise OSError
    assert (server.commits, journal.operation("outer").state) == (1, READY)


def test_work_that_a_hook_leaves_behind_sends_nothing(client, serve, journal):
    server, watcher, contexts = serve(), client.watch(), []

    def find(snapshot):
        contexts.append(contextvars.copy_context())
        with journal.operation("inner").attempt(watcher):
            contexts.append(contextvars.copy_context())
        with pytest.raises(AttemptSealedError):
            contexts[-1].run(client.send, "POST", server.url)
        return Found("found")

    with suppress(OSError), journal.operation("held").attempt():
        raise OSError
    journal.operation("held").reconcile(find=find)
    for context in contexts:
        with pytest.raises(AttemptSealedError):
            context.run(client.send, "POST", server.url)
    assert (server.seen, journal.operation("held").state) == ([], COMPLETED)


def test_a_hooks_request_that_is_still_connecting_when_the_hook_returns_is_refused(serve, journal):
    server, tasks = serve(), []
    with suppress(OSError), journal.operation("held").attempt():
        raise OSError

    async def main():
        connecting, returned = asyncio.Event(), asyncio.Event()

        async def stall(event, info):
            if event == "connection.connect_tcp.complete":
                connecting.set()
                await returned.wait()

        async def charge() -> None:
            pytest.fail("the function ran")

        async def find(snapshot):
            tasks.append(asyncio.create_task(client.post(server.url, extensions={"trace": stall})))
            await connecting.wait()

        async with httpx.AsyncClient(trust_env=False) as client:
            watch(client)
            with pytest.raises(QuarantinedError):
                await journal.once(lambda: "held", find=find)(charge)()
            returned.set()
            with pytest.raises(AttemptSealedError):
                await tasks[0]

    asyncio.run(main())
    assert (server.seen, journal.operation("held").state) == ([], QUARANTINED)


def test_on_change_cannot_use_a_watched_client_even_during_a_lookup(client, serve):
    server, refusals = serve(), []
    client.watch()

    def on_change(event, snapshot):
        try:
            client.send("POST", server.url)
        except AttemptSealedError:
            refusals.append(event)

    def find(snapshot):
        refusals.clear()
        with journal.operation("inner").attempt():
            pass

    journal = MemoryJournal(on_change=on_change)
    with suppress(OSError), journal.operation("held").attempt():
        raise OSError
    journal.operation("held").reconcile(find=find)
    assert refusals
    assert server.seen == []
