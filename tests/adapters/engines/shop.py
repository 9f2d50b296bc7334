"""The work that every engine's workers run. A `Stage` gives them their settings."""

import asyncio
import os
from types import SimpleNamespace

import httpx

from recovery_evidence.adapters.httpx import watch
from recovery_evidence.recording import open_journal, require_attempt
from recovery_evidence.recording._storage.postgres import pool
from tests.adapters.engines.stage import AFTER_COMMIT, BEFORE_MARK, LEASE_SECONDS, Cues, Declined
from tests.support.provider import find_order, place_order, void_reference

if "SHOP_OUTAGE_SECONDS" in os.environ:  # how long each step waits for a server that is down
    pool.MAX_SERVER_WAIT_SECONDS = float(os.environ["SHOP_OUTAGE_SECONDS"])

URL = os.environ["SHOP_PROVIDER"]
cues = Cues(os.environ["SHOP_CUES"])
journal = open_journal(os.environ["RECOVERY_EVIDENCE_JOURNAL"])
client, async_client = httpx.Client(trust_env=False), httpx.AsyncClient(trust_env=False)
watcher, async_watcher = watch(client), watch(async_client)

HOOKS = {
    "find": lambda held, order: find_order(held, URL, order),
    "void": lambda held, order: void_reference(held, URL, order),
}
ASYNC_HOOKS = {
    name: lambda held, order, hook=hook: asyncio.to_thread(hook, held, order)
    for name, hook in HOOKS.items()
}


def is_worth_a_retry(error):
    return not isinstance(error, Declined)


def send(order, client=client) -> str:
    cues.visit(order, BEFORE_MARK)
    receipt = place_order(client, URL, order, require_attempt().reference)
    cues.visit(order, AFTER_COMMIT)
    return receipt


def place_in_a_plain_attempt(order):
    with journal.operation(order).attempt(watcher):
        return send(order)


WAYS = {
    "with hooks": journal.once(str, watcher, lease=LEASE_SECONDS, **HOOKS)(send),
    "with find alone": journal.once(str, watcher, find=HOOKS["find"])(send),
    "without hooks": journal.once(str, watcher)(send),
    "plain": place_in_a_plain_attempt,
}


async def send_async(order) -> str:
    """The provider's faults are written for a sync client. The request still goes from the loop."""
    loop = asyncio.get_running_loop()

    def post(*arguments, **options):
        request = async_client.post(*arguments, **options)
        return asyncio.run_coroutine_threadsafe(request, loop).result()

    return await asyncio.to_thread(send, order, SimpleNamespace(post=post))


async def place_in_a_plain_async_attempt(order):
    async with journal.operation(order).attempt(async_watcher):
        return await send_async(order)


ASYNC_WAYS = {
    "with hooks": journal.once(str, async_watcher, lease=LEASE_SECONDS, **ASYNC_HOOKS)(send_async),
    "without hooks": journal.once(str, async_watcher)(send_async),
    "plain": place_in_a_plain_async_attempt,
}
