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
    manual,
    require_attempt,
)
from tests.support.clients import status_of
from tests.support.journals import COMPLETED, QUARANTINED, READY


@pytest.fixture
def journal():
    return MemoryJournal()


def swallowing(client, server, method="POST", tries=1):
    def charge() -> str:
        for _ in range(tries):
            with suppress(client.errors):
                client.send(method, server.url)
                return "charged"
        return "try later"

    return charge


def told_to_raise(caplog):
    return sum("raise instead" in message for message in caplog.messages)


@pytest.mark.parametrize(
    ("fault", "warnings"),
    [
        ("refused", 1),
        ("429", 1),
        ("503", 1),
        ("commit, reset", 1),
        ("commit, 200", 0),
        ("402", 0),
        ("409", 0),
    ],
)
def test_a_once_function_that_returns_is_told_to_raise_unless_a_write_succeeded_or_was_declined(
    client, serve, journal, caplog, fault, warnings
):
    watcher = client.watch(not_processed=lambda response: status_of(response) in (402, 429))
    journal.once(lambda: "charge", watcher)(swallowing(client, serve(fault)))()
    assert (journal.operation("charge").state, told_to_raise(caplog)) == (COMPLETED, warnings)


@pytest.mark.parametrize("reason", ["a later success", "only reads", "another watcher", "no once"])
def test_a_swallowed_failure_gets_no_warning_where_the_return_may_be_right(
    client, serve, journal, caplog, reason
):
    server = serve("429" if reason == "a later success" else "refused")
    watchers = [client.watch()] + [manual] * (reason == "another watcher")
    charge = swallowing(client, server, "GET" if reason == "only reads" else "POST", tries=2)
    if reason == "no once":
        with journal.operation("charge").attempt(*watchers):
            charge()
    else:
        journal.once(lambda: "charge", *watchers)(charge)()
    assert caplog.messages == []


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
