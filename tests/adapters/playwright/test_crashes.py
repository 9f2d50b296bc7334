"""Real Chromium, really interrupted. The site's count of commits is the truth."""

import asyncio
import contextvars
import random
import signal
import sqlite3
import sys
import threading
import time
from contextlib import suppress

import pytest
from playwright.sync_api import Error
from playwright.sync_api import TimeoutError as PlaywrightTimeoutError

from recovery_evidence import InterruptionKind
from recovery_evidence._util.bounds import MAX_LOCK_WAIT_SECONDS
from recovery_evidence.adapters.playwright import _processes, _session, watch
from recovery_evidence.recording import (
    AttemptSealedError,
    MemoryJournal,
    QuarantinedError,
    SqliteJournal,
    manual,
)
from tests.support import BEFORE, CLEAN, LEAKY, MAYBE, is_alive, time_limit, wait_until
from tests.support.browsers import (
    CRASH,
    EXIT,
    KINDS,
    Site,
    async_only,
    race_by_hand,
    send,
    sync_only,
)
from tests.support.journals import COMPLETED, QUARANTINED, READY, resolve

pytestmark = [pytest.mark.large, pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")]


@pytest.fixture
def make_journal(path):
    """The stores have a suite of their own, and a browser is slow."""
    return lambda: SqliteJournal(path)


@pytest.fixture
def site():
    with Site() as site:
        yield site


@pytest.fixture
def hasten(monkeypatch):
    return lambda: monkeypatch.setattr(_session, "MAX_CLEANUP_SECONDS", 1.0)


def buy(driver, page):
    driver.do(page.click("button"))
    driver.do(page.wait_for_selector("p"))


@sync_only
@pytest.mark.parametrize("kind", KINDS)
def test_a_browser_interrupted_before_the_mark_gets_its_kind_and_is_retried(
    driver, site, operation, kind
):
    watcher = driver.watch(manual_marks=True)
    with pytest.raises(Error), driver.attempt(operation, watcher) as attempt:
        page = driver.visit(watcher.context(attempt), site.url)
        driver.prepare(kind, page)()
        driver.hang(page)
    evidence = operation.evidence
    assert (evidence.kind, evidence.effect, evidence.cleanup) == (kind, BEFORE, CLEAN)
    assert driver.browser.is_connected() is (kind is not EXIT)

    watcher = driver.watch(manual_marks=True)  # in a new browser, where it died
    with driver.attempt(operation, watcher) as attempt:
        page = driver.visit(watcher.context(attempt), site.url)
        attempt.begin_effect()
        buy(driver, page)
    assert (operation.state, site.committed, driver.browser.contexts) == (COMPLETED, ["/order"], [])


@sync_only
@pytest.mark.parametrize("kind", KINDS)
def test_a_browser_interrupted_after_the_mark_gets_its_kind_and_quarantines(
    driver, site, operation, kind
):
    watcher = driver.watch()
    with pytest.raises(Error), driver.attempt(operation, watcher) as attempt:
        page = driver.visit(watcher.context(attempt), site.url)
        buy(driver, page)
        driver.prepare(kind, page)()
        driver.hang(page)
    evidence = operation.evidence
    assert (evidence.kind, evidence.effect, evidence.cleanup) == (kind, MAYBE, CLEAN)
    with pytest.raises(QuarantinedError), driver.attempt(operation, watcher):
        pass
    assert site.committed == ["/order"]


@async_only
@pytest.mark.parametrize("kind", KINDS)
def test_a_kill_that_races_a_marked_click_is_never_safe(driver, operation, kind, seed):
    delay = random.Random(f"{seed} {kind}").uniform(0, 0.03)
    assert race_by_hand(driver, operation, kind, delay) <= 1
    assert (operation.state, operation.evidence.kind) == (QUARANTINED, kind)


@pytest.mark.timeout(method="thread")
@sync_only
def test_a_time_limit_that_lands_in_a_playwright_call_still_closes_the_context(
    driver, site, operation
):
    watcher = driver.watch()
    with pytest.raises(RuntimeError, match="own limit"), operation.attempt(watcher) as attempt:
        page = driver.visit(watcher.context(attempt), site.url)
        with time_limit(0.3, RuntimeError("the task's own limit")):
            driver.hang(page)
    assert (operation.evidence.effect, operation.evidence.cleanup) == (MAYBE, CLEAN)
    assert driver.browser.contexts == []


def test_on_the_defaults_loading_a_page_marks_and_taking_the_context_does_not(
    driver, site, operation
):
    watcher = driver.watch(base_url=site.url)
    with suppress(OSError), driver.attempt(operation, watcher) as ended:
        driver.do(watcher.context(ended).new_page())
        raise OSError
    assert operation.state is READY
    with pytest.raises(AttemptSealedError) as refusal:
        watcher.context(ended)
    assert refusal.value.operation == "order"
    with pytest.raises(PlaywrightTimeoutError), driver.attempt(operation, watcher) as attempt:
        assert watcher.context(attempt) is watcher.context(attempt) is driver.browser.contexts[0]
        driver.do(driver.visit(watcher.context(attempt), "/").click("#missing", timeout=50))
    assert (operation.state, operation.evidence.kind) == (QUARANTINED, InterruptionKind.TIMEOUT)


def test_a_write_that_playwright_reports_marks_despite_manual_marks(driver, site, operation):
    watcher = driver.watch(manual_marks=True)
    with suppress(OSError), driver.attempt(operation, watcher) as attempt:
        page = driver.visit(watcher.context(attempt), f"{site.url}/autosave")
        driver.do(page.fill("input", "x"))
        wait_until(lambda: site.committed)
        raise OSError
    assert operation.state is QUARANTINED


@sync_only
def test_a_fenced_attempts_page_loads_nothing(driver, site, operation):
    watcher = driver.watch()
    with pytest.raises(Error, match="ERR_"), driver.attempt(operation, watcher) as attempt:
        operation.withdraw()
        driver.visit(watcher.context(attempt), site.url)


@sync_only
def test_a_websocket_that_playwright_reports_marks_despite_manual_marks(driver, site, operation):
    watcher = driver.watch(manual_marks=True)
    with suppress(OSError), driver.attempt(operation, watcher) as attempt:
        page = driver.visit(watcher.context(attempt), f"{site.url}/socket")
        driver.do(page.wait_for_timeout(500))
        raise OSError
    assert operation.evidence.effect is MAYBE


@async_only
def test_closing_the_browser_is_an_exit_and_a_dead_one_opens_no_attempt(driver, site, operation):
    watcher = driver.watch(manual_marks=True)
    with pytest.raises(Error), driver.attempt(operation, watcher) as attempt:
        page = driver.visit(watcher.context(attempt), site.url)
        driver.do(driver.browser.close())
        driver.hang(page)
    with pytest.raises(Error), driver.attempt(operation, watcher):
        pytest.fail("the block ran")
    assert [each.evidence.kind for each in operation.history] == [EXIT, EXIT]
    assert operation.state is READY


@async_only
def test_a_context_whose_close_hangs_is_reported_unclosed_at_the_deadline(
    driver, site, operation, hasten
):
    watcher, error = driver.watch(manual_marks=True), OSError()
    frozen = driver.pids("browser")
    try:
        with pytest.raises(OSError) as caught, driver.attempt(operation, watcher) as attempt:  # noqa: PT011
            driver.visit(watcher.context(attempt), site.url)
            hasten()
            send(signal.SIGSTOP, frozen)
            raise error
    finally:
        send(signal.SIGCONT, frozen)
    driver.do(driver.browser.close())
    facts = operation.evidence.cleanup
    assert (caught.value, operation.state, operation.evidence.effect) == (
        error,
        QUARANTINED,
        BEFORE,
    )
    assert (facts.context_closed, facts.resources_reclaimed) == (False, False)


@sync_only
def test_a_browser_that_answers_after_the_deadline_still_closes_the_context(
    driver, site, operation, hasten
):
    watcher, frozen = driver.watch(manual_marks=True), driver.pids("browser")
    try:
        with suppress(OSError), driver.attempt(operation, watcher) as attempt:
            driver.visit(watcher.context(attempt), f"{site.url}/ticker")
            wait_until(lambda: site.committed)
            hasten()
            send(signal.SIGSTOP, frozen)
            raise OSError
    finally:
        send(signal.SIGCONT, frozen)
    assert not operation.evidence.cleanup.context_closed

    def has_gone_quiet():
        before = len(site.committed)
        time.sleep(0.5)
        return len(site.committed) == before

    wait_until(has_gone_quiet)  # with no further call of ours, which would run Playwright's loop
    wait_until(lambda: driver.pids("browser") and not driver.browser.contexts)


def test_making_the_context_has_a_deadline_and_a_late_one_is_closed(driver, operation, monkeypatch):
    watcher, frozen, late = driver.watch(), driver.pids("browser"), []
    learn_processes = _session.Session.learn_processes

    async def learn_and_freeze(session):
        await learn_processes(session)
        send(signal.SIGSTOP, frozen)

    monkeypatch.setattr(_session.Session, "learn_processes", learn_and_freeze)
    monkeypatch.setattr(_session, "MAX_NEW_CONTEXT_SECONDS", 0.2)
    driver.browser.once("context", lambda context: late.append(context))
    try:
        with pytest.raises(TimeoutError, match="no context"), driver.attempt(operation, watcher):
            pytest.fail("the block ran")
    finally:
        send(signal.SIGCONT, frozen)
    evidence = operation.evidence
    assert (evidence.kind, evidence.cleanup.context_closed) == (InterruptionKind.TIMEOUT, False)
    wait_until(lambda: driver.pids("browser") and late and not driver.browser.contexts)


def test_processes_that_outlive_the_browser_hold_the_operation_until_they_are_gone(
    driver, site, operation, hasten
):
    in_time = driver.is_async
    watcher = driver.watch(manual_marks=True)
    survivors = []
    try:
        with pytest.raises(Error), driver.attempt(operation, watcher) as attempt:
            page = driver.visit(watcher.context(attempt), site.url)
            survivors, kill = driver.pids("NetworkService"), driver.prepare(EXIT, page)
            send(signal.SIGSTOP, survivors)
            if in_time:
                threading.Timer(0.5, send, (signal.SIGKILL, survivors)).start()
            else:
                hasten()
            kill()
            driver.hang(page)
        assert list(map(is_alive, survivors)) == [not in_time]
    finally:
        send(signal.SIGKILL, filter(is_alive, survivors))
    assert (operation.evidence.kind, operation.evidence.cleanup) == (
        EXIT,
        CLEAN if in_time else LEAKY,
    )
    if not in_time:
        assert resolve(operation, committed=False, cleanup=CLEAN) is READY


@sync_only
def test_a_dead_browser_whose_processes_cannot_be_seen_is_not_reclaimed(
    driver, site, operation, monkeypatch
):
    monkeypatch.setattr(_processes, "_read", lambda _: None)  # as on another machine or system
    watcher = driver.watch(manual_marks=True)
    with pytest.raises(Error), driver.attempt(operation, watcher) as attempt:
        page = driver.visit(watcher.context(attempt), site.url)
        driver.prepare(EXIT, page)()
        driver.hang(page)
    assert (operation.evidence.kind, operation.evidence.cleanup) == (
        InterruptionKind.UNKNOWN,
        LEAKY,
    )


@sync_only
def test_without_the_relay_chromium_resends_a_post_whose_connection_drops(driver, site, operation):
    watcher, site.drop_next = driver.watch(manual_marks=True), True
    with driver.attempt(operation, watcher) as attempt:
        attempt.begin_effect()
        buy(driver, driver.visit(watcher.context(attempt), site.url))
    assert site.committed == ["/order", "/order"]


@async_only
def test_a_crashed_and_a_cancelled_attempt_in_one_browser_each_get_their_own_kind(driver, site):
    journal, watcher = MemoryJournal(), driver.watch(manual_marks=True)

    async def one(name):
        async with journal.operation(name).attempt(watcher) as attempt:
            page = await watcher.context(attempt).new_page()
            if name == "crashes":
                await page.goto("chrome://crash")
            await page.goto(site.url)
            asyncio.current_task().cancel()
            await asyncio.sleep(30)

    async def main():
        await asyncio.gather(one("cancelled"), one("crashes"), return_exceptions=True)

    driver.do(main())
    found = [(each.state, each.evidence.kind) for each in journal.operations()]
    assert found == [(READY, InterruptionKind.CANCELLED), (READY, CRASH)]
    assert driver.browser.contexts == []


@async_only
@pytest.mark.parametrize("marks_by", ["the relay", "a write", "a write at the end", "a stray"])
def test_the_loop_runs_on_while_the_watcher_waits_for_the_journal(driver, site, path, marks_by):
    watcher = driver.watch(manual_marks="write" in marks_by)
    operation = SqliteJournal(path).operation("order")
    rival, pauses = sqlite3.connect(path, isolation_level=None), []

    async def hold_the_lock():
        """A wait on the loop's thread would pause this until the journal gave up."""
        ticks = 0
        while ticks < 50:
            before = time.monotonic()
            await asyncio.sleep(0.01)
            pauses.append(time.monotonic() - before)
            ticks += "write" not in marks_by or bool(site.committed)
        rival.close()

    async def main():
        with suppress(OSError):
            async with operation.attempt(watcher) as attempt:
                rival.execute("BEGIN IMMEDIATE")
                holding = asyncio.create_task(hold_the_lock())
                if marks_by == "a stray":
                    await (await driver.browser.new_context()).close()
                    raise OSError
                page = await (await watcher.acontext(attempt)).new_page()
                await page.goto(site.url)
                await page.click("button")
                if marks_by != "a write at the end":
                    await holding
                raise OSError
        await holding

    driver.do(main())
    assert max(pauses) < MAX_LOCK_WAIT_SECONDS / 2
    assert (operation.state, operation.evidence.effect) == (QUARANTINED, MAYBE)


@sync_only
@pytest.mark.parametrize("whose", ["own", "outer"])
def test_without_the_relay_the_browser_watcher_refuses_a_lease(driver, whose):
    journal, watcher = MemoryJournal(), driver.watch(manual_marks=True)
    leases = {"own": None, "outer": None, whose: 60}
    with pytest.raises(ValueError, match="^lease: a browser context can outlive"):
        with journal.operation("outer").attempt(manual, lease=leases["outer"]):
            with journal.operation("own").attempt(watcher, lease=leases["own"]):
                pytest.fail("the block ran")
    assert (journal.operation("own").state, driver.browser.contexts) == (READY, [])


def test_watch_refuses_bad_arguments_and_a_playwright_without_its_private_names(
    driver, monkeypatch
):
    with pytest.raises(TypeError, match="^browser: expected"):
        watch(driver.playwright)
    with pytest.raises(TypeError, match="^manual_marks: expected"):
        driver.watch(manual_marks="no")
    if not driver.is_async:
        owner = next(cls for cls in type(driver.browser).__mro__ if "_sync" in vars(cls))
        monkeypatch.delattr(owner, "_sync")
        with pytest.raises(RuntimeError, match="deadline"):
            watch(driver.browser)


@pytest.mark.parametrize("closed", [None, "page", "context"])
def test_forgetting_the_watchers_context_for_another_quarantines(driver, site, operation, closed):
    watcher = driver.watch()
    context = driver.do(driver.browser.new_context()) if driver.is_async else None
    with suppress(OSError), driver.attempt(operation, watcher):
        context = context or driver.do(driver.browser.new_context())
        page = driver.visit(context, site.url)
        buy(driver, page)
        if closed:
            driver.do((page if closed == "page" else context).close())
        raise OSError
    driver.do(context.close())
    assert (site.committed, operation.state) == (["/order"], QUARANTINED)


@sync_only
def test_another_context_can_post_with_no_page_at_all(driver, site, operation):
    watcher, context = driver.watch(), driver.do(driver.browser.new_context())
    with suppress(OSError), driver.attempt(operation, watcher):
        driver.do(context.request.post(f"{site.url}/order"))
        raise OSError
    driver.do(context.close())
    assert (site.committed, operation.state) == (["/order"], QUARANTINED)


@async_only
@pytest.mark.parametrize("taken", [False, True])
def test_an_outer_attempts_context_counts_for_the_inner_one_once_taken(driver, site, taken):
    journal, watcher = MemoryJournal(), driver.watch()

    async def main():
        async with journal.operation("outer").attempt(watcher) as outer:
            with suppress(OSError):
                async with journal.operation("inner").attempt(watcher):
                    if taken:
                        await watcher.context(outer).request.post(f"{site.url}/order")
                    raise OSError

    driver.do(main())
    expected = (["/order"], QUARANTINED) if taken else ([], READY)
    assert (site.committed, journal.operation("inner").state) == expected


@async_only
def test_a_context_that_a_concurrent_attempt_is_still_making_is_no_stray(driver, monkeypatch):
    journal, watcher = MemoryJournal(), driver.watch()
    new_context, made, failed = driver.browser.new_context, asyncio.Event(), asyncio.Event()

    async def slowly(**options):
        context = await new_context(**options)
        made.set()
        await failed.wait()
        await asyncio.sleep(0.3)
        return context

    async def other():
        async with journal.operation("other").attempt(watcher):
            pass

    async def main():
        with suppress(OSError):
            async with journal.operation("fails").attempt(watcher):
                monkeypatch.setattr(driver.browser, "new_context", slowly)
                task = asyncio.create_task(other(), context=contextvars.Context())
                await made.wait()
                failed.set()
                raise OSError
        await task

    driver.do(main())
    assert journal.operation("fails").state is READY


@async_only
def test_a_cancellation_during_the_exit_still_closes_the_context(driver, operation):
    watcher = driver.watch(manual_marks=True)

    async def main():
        with suppress(asyncio.CancelledError):
            async with operation.attempt(watcher):
                asyncio.current_task().cancel()
                raise OSError

    driver.do(main())
    assert (driver.browser.contexts, operation.state) == ([], QUARANTINED)
