"""Behind the relay: crashes, leases, other contexts, and the arguments of `watch`."""

import asyncio
import dataclasses
import gc
import json
import os
import random
import signal
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from urllib.parse import urlsplit

import httpx
import pytest

from recovery_evidence.adapters import watched_clients
from recovery_evidence.adapters.playwright import _processes, _session, _watcher
from recovery_evidence.recording import MemoryJournal, SqliteJournal, manual
from tests.support import BEFORE, CLEAN, MAYBE, ROOT, is_alive, wait_until
from tests.support.browsers import KINDS, async_only, forwarding, race_through, send, sync_only
from tests.support.journals import COMPLETED, QUARANTINED, READY

pytestmark = [pytest.mark.large, pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")]


def buy(driver, operation, watcher, shop, **options):
    with driver.attempt(operation, watcher, **options) as attempt:
        page = driver.visit(watcher.context(attempt), shop.url)
        driver.do(page.click("button"))
        driver.do(page.wait_for_selector("#thanks"))


@async_only
@pytest.mark.parametrize("kind", KINDS)
def test_a_kill_before_the_first_write_is_retried_with_no_mark_by_hand(
    driver, client, shop, operation, kind
):
    assert race_through(driver, forwarding(client), operation, shop, kind, None) == 0
    evidence = operation.evidence
    assert (evidence.kind, evidence.effect, evidence.cleanup) == (kind, BEFORE, CLEAN)
    buy(driver, operation, driver.watch(through=forwarding(client)), shop)
    assert (operation.state, shop.committed) == (COMPLETED, ["/order"])


@sync_only
@pytest.mark.parametrize("kind", KINDS)
def test_a_kill_that_races_an_unmarked_click_is_never_both_committed_and_safe(
    driver, client, shop, operation, kind, seed
):
    delay = random.Random(f"{seed} {kind}").uniform(0, 0.05)
    commits = race_through(driver, forwarding(client), operation, shop, kind, delay)
    assert (commits, operation.state) in [(0, READY), (0, QUARANTINED), (1, QUARANTINED)]


def test_the_page_of_a_killed_or_frozen_owner_writes_nothing_and_another_worker_buys_once(
    driver, watcher, shop, path
):
    api, stop = ("async", "SIGKILL") if driver.is_async else ("sync", "SIGSTOP")
    program = [sys.executable, "-m", "tests.adapters.playwright.owner", api, path, shop.url, stop]
    with subprocess.Popen(program, cwd=ROOT, stdout=subprocess.PIPE) as owner:
        facts = json.loads(owner.stdout.readline())
        try:
            os.waitid(os.P_PID, owner.pid, os.WEXITED | os.WSTOPPED | os.WNOWAIT)
            operation = SqliteJournal(path).operation("order")
            buy(driver, operation, watcher, shop, lease=60)
            assert is_alive(facts["browser"])
            if stop == "SIGKILL":
                # The page does try to write: it asks for the site where its relay used to be.
                with socket.create_server(("127.0.0.1", urlsplit(facts["relay"]).port)) as relay:
                    relay.settimeout(30)
                    wait_until(lambda: str(shop.port) in first_line_sent_to(relay))
            else:
                owner.send_signal(signal.SIGCONT)
                assert owner.wait(60) == 0  # which it does once two writes have been refused
        finally:
            owner.kill()
            send(signal.SIGKILL, filter(is_alive, [facts["keeper"], facts["browser"]]))
    assert (operation.state, [write.body for write in shop.writes]) == (COMPLETED, [b"item=17"])


def first_line_sent_to(listener):
    with listener.accept()[0] as connection:
        connection.settimeout(1)
        with suppress(OSError):
            return connection.recv(200).decode().partition("\r")[0]
    return ""


def test_another_context_counts_as_a_mark_and_is_refused_under_a_lease(driver, watcher, operation):
    other = driver.do(driver.browser.new_context())
    try:
        with pytest.raises(ValueError, match="^lease: .* another context"):
            with driver.attempt(operation, watcher, lease=60):
                pytest.fail("the block ran")
        assert (operation.state, driver.browser.contexts) == (READY, [other])
        with suppress(OSError), driver.attempt(operation, watcher) as attempt:
            watcher.context(attempt)
            raise OSError
    finally:
        driver.do(other.close())
    assert (operation.state, operation.evidence.effect) == (QUARANTINED, MAYBE)


def test_a_context_that_is_made_under_a_lease_marks_at_once(driver, watcher, operation):
    with suppress(OSError), driver.attempt(operation, watcher, lease=60):
        other = driver.do(driver.browser.new_context())
        was_marked = operation.snapshot().marked
        driver.do(other.close())
        raise OSError
    assert (was_marked, operation.state) == (True, QUARANTINED)


@async_only
def test_concurrent_leased_attempts_share_a_browser_and_each_marks_its_own(driver, watcher, shop):
    journal = MemoryJournal()

    async def one(number):
        await asyncio.sleep(number * 0.05)
        with suppress(OSError):
            async with journal.operation(f"{number}").attempt(watcher, lease=60) as attempt:
                page = await (await watcher.acontext(attempt)).new_page()
                await page.goto("/")
                if number % 2:
                    await page.evaluate("fetch('/order', {method: 'POST'})")
                raise OSError

    async def main():
        await asyncio.gather(*map(one, range(4)))

    driver.do(main())
    assert [each.state for each in journal.operations()] == [READY, QUARANTINED] * 2
    assert len(shop.writes) == 2


@async_only
def test_an_outer_attempts_relayed_context_counts_for_an_inner_attempt(driver, watcher):
    journal = MemoryJournal()

    async def main():
        async with journal.operation("outer").attempt(watcher) as outer:
            with pytest.raises(ValueError, match="^lease: "):
                async with journal.operation("leased").attempt(watcher, lease=60):
                    pytest.fail("the block ran")
            with suppress(OSError):
                async with journal.operation("inner").attempt(watcher):
                    watcher.context(outer)
                    raise OSError

    driver.do(main())
    assert journal.operation("inner").state is QUARANTINED


def test_an_attempt_leaves_no_thread_or_port_of_its_relay_behind(driver, watcher, shop, operation):
    with driver.attempt(operation, watcher) as attempt:
        page = driver.visit(watcher.context(attempt), "/")
        driver.do(page.evaluate("() => { fetch('/hold') }"))
        wait_until(lambda: "/hold" in dict(shop.reads))
        relay = watcher._sessions[attempt]._relay.context_options["proxy"]["server"]
    assert not [each for each in threading.enumerate() if "relay" in each.name]
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", urlsplit(relay).port))


def test_a_watcher_whose_exit_was_skipped_closes_its_context_once_it_is_collected(
    driver, operation, monkeypatch
):
    """A signal's exception can land between the block and the watcher's exit."""
    watcher = driver.watch(manual_marks=driver.is_async)

    def interrupt(*_):
        raise InterruptedError

    monkeypatch.setattr(_watcher._SyncEntry, "__exit__", interrupt)
    monkeypatch.setattr(_watcher._AsyncEntry, "__aexit__", interrupt)
    with suppress(InterruptedError), driver.attempt(operation, watcher) as attempt:
        driver.do(watcher.context(attempt).new_page())
        raise InterruptedError
    gc.collect()
    wait_until(lambda: driver.pids("browser") and not driver.browser.contexts)
    wait_until(lambda: not [each for each in threading.enumerate() if "relay" in each.name])
    assert operation.state is QUARANTINED


def test_a_browser_that_cannot_reach_the_relay_is_a_clear_error(
    driver, watcher, shop, operation, monkeypatch
):
    monkeypatch.setattr(_processes, "_read", lambda _: None)  # as on another machine
    start_relay = _session.Session.start_relay

    def start_out_of_reach(session, clients):
        return {"proxy": start_relay(session, clients)["proxy"] | {"server": shop.dead.url}}

    with monkeypatch.context() as patch:
        patch.setattr(_session.Session, "start_relay", start_out_of_reach)
        with pytest.raises(ConnectionError, match="cannot reach the relay.*manual_marks"):
            with driver.attempt(operation, watcher):
                pytest.fail("the block ran")
    assert (operation.state, driver.browser.contexts) == (READY, [])
    with driver.attempt(operation, watcher) as attempt:
        assert (watcher.context(attempt).pages, operation.snapshot().marked) == ([], False)


@dataclasses.dataclass(frozen=True)
class Declined(Exception):
    reason: str


def test_a_frozen_exception_passes_the_watcher_and_leaves_the_operation_ready(driver, operation):
    watcher = driver.watch()

    async def in_a_task():
        with pytest.raises(Declined):
            async with operation.attempt(watcher):
                raise Declined("no stock")

    if driver.is_async:
        driver.do(in_a_task())
    else:
        with pytest.raises(Declined), operation.attempt(watcher):
            raise Declined("no stock")
    assert operation.state is READY


@sync_only
def test_watch_refuses_what_cannot_work_with_through(driver, client, operation):
    through = forwarding(client)
    clashes = {"manual_marks": True, "proxy": {"server": "x"}, "client_certificates": [{}]}
    for name, value in clashes.items():
        with pytest.raises(ValueError, match=f"^{name}: .*`through`"):
            driver.watch(through=through, **{name: value})
    for wrong in (
        client,
        manual,
        watched_clients,
        forwarding(httpx.AsyncClient()),
    ):
        with pytest.raises(TypeError, match="^through: expected the watcher of a sync httpx"):
            driver.watch(through=wrong)
    with pytest.raises(TypeError, match="no_such"):
        with driver.attempt(operation, driver.watch(through=through, no_such_option=1)):
            pytest.fail("the block ran")
    assert operation.state is READY
    wait_until(lambda: not [each for each in threading.enumerate() if "relay" in each.name])
