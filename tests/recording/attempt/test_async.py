"""Under `async with`, on asyncio and trio, nothing waits for a durable journal on the loop."""

import asyncio
import collections
import contextvars
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress

import anyio
import pytest

from recovery_evidence.recording import (
    AttemptSealedError,
    Found,
    JournalError,
    MemoryJournal,
    SqliteJournal,
    StateConflictError,
    _threads,
    current_attempt,
    manual,
)
from recovery_evidence.recording._storage import recorder
from recovery_evidence.recording._storage.sqlite import file as sqlite_file
from tests.support import CLEAN, LEAKY, python
from tests.support.forks import finish, start
from tests.support.journals import COMPLETED, QUARANTINED, READY, events, leaking

LOCKER = """
import sqlite3, sys
db = sqlite3.connect(sys.argv[1], isolation_level=None)
for line in sys.stdin:
    db.execute(line)
    print(flush=True)"""


@pytest.fixture(params=["asyncio", "trio"])
def run(request):
    return lambda main: anyio.run(main, backend=request.param)


@pytest.fixture
def sql_elsewhere(path):
    """Runs a statement in another process."""
    SqliteJournal(path).close()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", LOCKER, path], **pipes) as process:

        def execute(statement):
            print(statement, file=process.stdin, flush=True)
            assert process.stdout.readline() == "\n"

        yield execute


def test_no_call_of_the_store_is_made_on_the_loops_thread(durable, run, monkeypatch):
    store, threads = durable._recorder._store, set()

    def spy(real):
        return lambda *arguments: threads.add(threading.get_ident()) or real(*arguments)

    @contextmanager
    def untidy(attempt):
        yield
        attempt.report(cleanup=LEAKY)
        with suppress(AttemptSealedError):
            attempt.begin_effect()

    @durable.once(lambda: "once", find=lambda _: Found("found"))
    async def charge() -> str:
        raise OSError

    async def main():
        async with durable.operation("outer").attempt(manual, lease=60) as attempt:
            async with MemoryJournal().operation("inner").attempt():
                pass
            await attempt.abegin_effect()
            await attempt.aset_receipt("r")
        async with durable.operation("untidy").attempt(manual, untidy, lease=60):
            pass
        for name, watchers in (("ready", [manual]), ("held", [manual, leaking(KeyError())])):
            with pytest.raises(ConnectionError) as caught:
                async with durable.operation(name).attempt(*watchers, lease=60):
                    raise ConnectionError
            assert durable.retry_if()(caught.value) is (name == "ready")
            with suppress(ZeroDivisionError):
                durable.retry_if(lambda _: 1 / 0)(caught.value)
        assert await charge() == await charge() == "found"

    with monkeypatch.context() as patch:
        for method in ("read", "swap", "confirm"):
            patch.setattr(store, method, spy(getattr(store, method)))
        run(main)
    assert threads
    assert threading.get_ident() not in threads
    states = [durable.operation(name).state for name in ("outer", "untidy", "ready", "held")]
    assert states == [COMPLETED, QUARANTINED, READY, QUARANTINED]
    untidy_events = ["started", "cleanup_failed", "marked", "interrupted"]
    assert events(durable.operation("untidy")) == [untidy_events]


@pytest.mark.parametrize("step", ["entry", "mark", "receipt", "end"])
def test_other_tasks_run_on_while_another_process_holds_the_file(path, sql_elsewhere, run, step):
    journal, arrived = SqliteJournal(path), []

    async def at(now, locked):
        if now == step:
            arrived.append(now)
            await locked.wait()

    async def work(name, locked):
        await at("entry", locked)
        async with journal.operation(name).attempt(manual) as attempt:
            await at("mark", locked)
            await attempt.abegin_effect()
            await at("receipt", locked)
            await attempt.aset_receipt(name)
            await at("end", locked)

    async def main():
        locked = anyio.Event()
        async with anyio.create_task_group() as tasks:
            for number in range(50):
                tasks.start_soon(work, str(number), locked)
            while len(arrived) < 50:
                await anyio.sleep(0.001)
            sql_elsewhere("BEGIN IMMEDIATE")
            locked.set()
            await anyio.sleep(0.2)
            sql_elsewhere("ROLLBACK")  # a loop that froze would never get here in time

    run(main)
    assert journal.counts()[COMPLETED] == 50


@pytest.mark.parametrize("step", ["claim", "mark on entry", "mark", "end"])
def test_a_task_cancelled_during_a_write_ends_up_ready(path, sql_elsewhere, run, step):
    journal, locked, writing = SqliteJournal(path), [], []
    store, swap = journal._recorder._store, journal._recorder._store.swap
    store.swap = lambda *arguments: writing.extend(locked) or swap(*arguments)

    def lock_at(now):
        if now == step:
            sql_elsewhere("BEGIN IMMEDIATE")
            locked.append(now)

    @contextmanager
    def watcher(attempt):
        lock_at("mark on entry")
        yield

    async def work():
        lock_at("claim")
        watchers = [watcher] if step == "mark on entry" else [manual]
        async with journal.operation("a").attempt(*watchers) as attempt:
            assert current_attempt() is attempt
            if step == "mark":
                lock_at("mark")
                await attempt.abegin_effect()
            assert step == "end"
            lock_at("end")
        pytest.fail("the cancellation was swallowed")

    async def main():
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(work)
            while not (locked and writing):  # a write that has not begun would be dropped
                await anyio.sleep(0.001)
            tasks.cancel_scope.cancel()  # under anyio, this cancels again at every turn of the loop
            with anyio.CancelScope(shield=True):
                await anyio.sleep(0.05)
            sql_elsewhere("ROLLBACK")

    run(main)
    assert (journal.operation("a").state, len(journal.operation("a").history)) == (READY, 1)


@pytest.mark.parametrize("is_cancelled", [True, False])
def test_a_mark_that_the_blocks_end_overtakes_completes_nothing(path, sql_elsewhere, is_cancelled):
    async def main():
        async with operation.attempt(manual) as attempt:
            sql_elsewhere("BEGIN IMMEDIATE")
            marking = asyncio.create_task(attempt.abegin_effect())
            await asyncio.wait([marking], timeout=0.05)
            if is_cancelled:
                marking.cancel()
            sql_elsewhere("ROLLBACK")
        return await asyncio.gather(marking, return_exceptions=True)

    operation = SqliteJournal(path).operation("a")
    (error,) = asyncio.run(main())
    assert type(error) is (asyncio.CancelledError if is_cancelled else AttemptSealedError)
    assert operation.state is READY


def test_queued_steps_share_one_bound_on_a_locked_file(path, sql_elsewhere, monkeypatch):
    for module in (sqlite_file, _threads):
        monkeypatch.setattr(module, "MAX_LOCK_WAIT_SECONDS", 0.1)
    journal = SqliteJournal(path)

    async def work(name):
        async with journal.operation(name).attempt():
            pass

    async def main():
        return await asyncio.gather(*map(work, map(str, range(200))), return_exceptions=True)

    sql_elsewhere("BEGIN IMMEDIATE")
    errors = asyncio.run(main())
    assert {type(error) for error in errors} == {JournalError}
    assert sum("database is locked" in str(error) for error in errors) < 20
    sql_elsewhere("ROLLBACK")
    asyncio.run(work("after"))


def test_a_task_that_starts_while_its_attempt_completes_is_free(journal):
    async def follow_up():
        async with MemoryJournal().operation("follow-up").attempt():
            return "ran"

    async def main():
        async with journal.operation("a").attempt():
            task = asyncio.create_task(follow_up())
        return await task

    assert asyncio.run(main()) == "ran"


def test_a_loop_that_outlives_the_main_thread_still_reaches_its_journal(path):
    code = """
import asyncio, sys, threading
from recovery_evidence.recording import SqliteJournal
async def main():
    threading.main_thread().join()
    async with SqliteJournal(sys.argv[1]).operation("a").attempt():
        pass
threading.Thread(target=asyncio.run, args=[main()]).start()"""
    assert python("-c", code, path).stderr == ""
    assert SqliteJournal(path).operation("a").state is COMPLETED


def test_an_async_exit_without_an_entry_is_refused(operation):
    with pytest.raises(StateConflictError):
        asyncio.run(operation.attempt().__aexit__(None, None, None))


def test_retry_if_reads_the_journal_for_an_attempt_that_it_no_longer_remembers(path, monkeypatch):
    monkeypatch.setattr(recorder, "MAX_FOLLOWED_ATTEMPTS", 1)
    monkeypatch.setattr(recorder, "_followed", collections.OrderedDict())
    journal, other = SqliteJournal(path), SqliteJournal(path.with_name("other.db"))

    async def fail_in(name):
        with pytest.raises(ConnectionError) as caught:
            async with journal.operation(name).attempt(manual):
                raise ConnectionError
        return caught.value

    async def main():
        errors = [await fail_in(name) for name in "ab"]
        assert len(recorder._followed) == 1
        assert [journal.retry_if()(error) for error in errors] == [True, True]
        assert [other.retry_if()(error) for error in errors] == [False, False]

    asyncio.run(main())


@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
def test_a_forked_child_has_threads_and_a_nest_of_its_own(durable):
    async def work(name):
        async with durable.operation(name).attempt():
            pass

    def child():
        with durable.operation("inner").attempt(manual, lease=60) as inner:
            inner.report(cleanup=LEAKY)
        contextvars.Context().run(asyncio.run, work("child"))

    asyncio.run(work("parent"))
    finish(start(lambda: asyncio.run(work("first child"))))
    with durable.operation("outer").attempt():
        finish(start(child))
    assert (durable.counts()[COMPLETED], durable.operation("inner").state) == (4, QUARANTINED)


def test_a_watcher_still_finds_its_attempt_while_it_exits(operation, run):
    @contextmanager
    def watcher(attempt):
        yield
        assert current_attempt() is attempt
        attempt.report(cleanup=CLEAN)

    async def main():
        async with operation.attempt(manual, watcher):
            pass

    run(main)
    assert events(operation) == [["started", "ended_without_effect"]]


def test_a_step_is_taken_once_though_no_thread_could_be_started_for_it(path, monkeypatch):
    def refuse(thread):
        monkeypatch.undo()
        raise RuntimeError("can't start new thread")

    async def main():
        monkeypatch.setattr(threading.Thread, "start", refuse)
        async with operation.attempt(manual) as attempt:
            await attempt.abegin_effect()

    operation = SqliteJournal(path).operation("charge-17")
    asyncio.run(main())
    assert events(operation) == [["started", "marked", "completed"]]
