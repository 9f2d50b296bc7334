"""A mark waits for a locked journal off the event loop, and nothing leaves before it is stored."""

import subprocess
import sys
from contextlib import AsyncExitStack, suppress

import aiohttp
import anyio
import httpx
import httpx2
import pytest

from recovery_evidence.adapters import aiohttp as aiohttp_adapter
from recovery_evidence.adapters import httpx as httpx_adapter
from recovery_evidence.recording import AttemptSealedError, SqliteJournal
from recovery_evidence.recording._attempt.owner import Owner
from tests.support.journals import COMPLETED, READY

RIVAL = """
import sqlite3, sys
db = sqlite3.connect(sys.argv[1], isolation_level=None)
for statement in sys.stdin:
    db.execute(statement)
    print(flush=True)"""


class Custom(httpx.AsyncHTTPTransport):
    async def handle_async_request(self, request):
        return await super().handle_async_request(request)


CLIENTS = {
    "httpx": lambda: httpx.AsyncClient(trust_env=False, verify=False),
    "httpx2": lambda: httpx2.AsyncClient(trust_env=False, verify=False),
    "marks at once": lambda: httpx.AsyncClient(transport=Custom(verify=False)),
    "aiohttp": aiohttp.ClientSession,
}
CASES = [(name, loop) for name in CLIENTS for loop in ("asyncio", "trio")]
CASES.remove(("aiohttp", "trio"))
AT_THE_FIRST_BYTE = [case for case in CASES if case[0] != "marks at once"]


@pytest.fixture
def journal(path):
    return SqliteJournal(path)


@pytest.fixture
def rival(path, journal):
    """Runs a statement on the journal's file, in another process."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-S", "-c", RIVAL, path], **pipes) as process:

        def execute(statement):
            print(statement, file=process.stdin, flush=True)
            assert process.stdout.readline() == "\n"

        yield execute


@pytest.fixture(params=CASES, ids=" on ".join)
def run(request):
    """Runs `main(client, watcher, tasks)` on a loop."""
    name, loop = request.param

    async def start(main):
        async with AsyncExitStack() as stack:
            client = await stack.enter_async_context(CLIENTS[name]())
            watcher = (aiohttp_adapter if name == "aiohttp" else httpx_adapter).watch(client)
            await main(client, watcher, await stack.enter_async_context(anyio.create_task_group()))

    return lambda main: anyio.run(start, main, backend=loop)


@pytest.fixture
def until_it_is_marking(monkeypatch):
    """A mark that blocked the loop would keep this from returning until the mark had failed."""
    mark, marks = Owner.mark, []

    def noting(*arguments, **options):
        marks.append(True)
        return mark(*arguments, **options)

    async def wait():
        while not marks:
            await anyio.sleep(0.005)
        await anyio.sleep(0.05)

    monkeypatch.setattr(Owner, "mark", noting)
    return wait


def test_other_tasks_run_on_while_a_mark_waits(run, rival, until_it_is_marking, serve, operation):
    server = serve()

    async def unlock():
        await until_it_is_marking()
        assert server.seen == []
        rival("ROLLBACK")

    async def main(client, watcher, tasks):
        async with operation.attempt(watcher):
            rival("BEGIN IMMEDIATE")
            tasks.start_soon(unlock)
            await client.post(server.url)

    run(main)
    assert (operation.state, server.commits) == (COMPLETED, 1)


def test_a_task_cancelled_during_its_mark_leaves_the_operation_ready(
    run, rival, until_it_is_marking, serve, operation
):
    server = serve()

    async def cancel(scope):
        await until_it_is_marking()
        scope.cancel()
        await anyio.sleep(0.02)
        rival("ROLLBACK")

    async def main(client, watcher, tasks):
        with anyio.CancelScope() as scope:
            async with operation.attempt(watcher):
                rival("BEGIN IMMEDIATE")
                tasks.start_soon(cancel, scope)
                await client.post(server.url)
        assert (scope.cancelled_caught, operation.state, server.seen) == (True, READY, [])
        async with operation.attempt(watcher):
            await client.post(server.url)

    run(main)
    assert (operation.state, server.commits) == (COMPLETED, 1)


@pytest.mark.parametrize("run", AT_THE_FIRST_BYTE, indirect=True, ids=" on ".join)
@pytest.mark.parametrize("fails", [True, False])
def test_a_block_that_ends_during_a_mark_sends_nothing(
    run, rival, until_it_is_marking, serve, operation, fails
):
    server = serve()

    async def post(client):
        with suppress(AttemptSealedError):
            await client.post(server.url)

    async def unlock():
        await anyio.sleep(0.02)
        rival("ROLLBACK")

    async def main(client, watcher, tasks):
        with suppress(OSError):
            async with operation.attempt(watcher):
                rival("BEGIN IMMEDIATE")
                tasks.start_soon(post, client)
                await until_it_is_marking()
                tasks.start_soon(unlock)
                if fails:
                    raise OSError

    run(main)
    assert (operation.state, server.seen) == (READY, [])


def test_an_async_block_that_ends_well_without_an_effect_leaves_the_operation_ready(run, operation):
    async def main(client, watcher, tasks):
        async with operation.attempt(watcher):
            pass

    run(main)
    assert (operation.state, operation.evidence) == (READY, None)
