"""A journal that is named at import and opened at its first use."""

import asyncio
import itertools
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from functools import partial

import pytest

from recovery_evidence.recording import (
    AttemptRefusedError,
    DeferredJournal,
    Found,
    Journal,
    JournalError,
    MemoryJournal,
    SqliteJournal,
    _deferred,
    current_attempt,
    manual,
)
from tests.support.forks import finish, start
from tests.support.journals import COMPLETED, QUARANTINED, READY, Worker, fail, succeed


def never():
    pytest.fail("this must not be called")


def test_decorators_handles_and_predicates_do_not_open_a_deferred_journal():
    with DeferredJournal(never) as journal:
        journal.once(lambda: "a")(never)
        journal.operation("a").attempt(manual)
        assert journal.retry_if(OSError)(OSError()) is False
        assert isinstance(journal, Journal)
        assert "not open yet" in repr(journal)


def test_a_deferred_journal_passes_every_call_on(journal):
    deferred = DeferredJournal(lambda: journal)
    error = fail(deferred.operation("a"), marked=False)
    assert deferred.retry_if()(error) is journal.retry_if()(error) is True
    count = itertools.count().__next__
    assert deferred.once(lambda: "b")(count)() == journal.once(lambda: "b")(count)() == 0
    assert [each.name for each in deferred.operations(READY)] == ["a"]
    assert deferred.counts() == journal.counts()
    assert deferred.prune(timedelta(days=1)) == 0
    assert repr(journal) in repr(deferred)


def test_a_deferred_journal_passes_a_restore_on(durable):
    deferred = DeferredJournal(lambda: DeferredJournal(lambda: durable))
    deferred.restored()
    with pytest.raises(AttemptRefusedError):
        succeed(durable.operation("a"))
    deferred.release()
    succeed(durable.operation("a"))
    with pytest.raises(TypeError, match="backup, got MemoryJournal"):
        DeferredJournal(MemoryJournal).restored()


def test_many_threads_and_a_close_share_the_first_opened_journal():
    opened, barrier = [], threading.Barrier(8)

    def open_slowly():
        threading.Event().wait(0.02)
        opened.append(MemoryJournal())
        return opened[-1]

    def use(number):
        barrier.wait()
        succeed(journal.operation(str(number)))

    journal = DeferredJournal(open_slowly)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(use, range(8)))
    journal.close()
    assert (journal.counts()[COMPLETED], len(opened)) == (8, 1)


@pytest.mark.parametrize("is_async", [False, True])
def test_a_failure_to_open_runs_nothing_and_the_next_use_tries_again(is_async):
    settings, ran = {}, []
    journal = DeferredJournal(lambda: settings["secret"])

    async def work():
        ran.append(True)

    gated = journal.once(lambda: "a")(work if is_async else lambda: ran.append(True))
    call = (lambda: asyncio.run(gated())) if is_async else gated
    with pytest.raises(JournalError, match="`open` raised KeyError$") as caught:
        call()
    assert (type(caught.value.__cause__), ran) == (KeyError, [])
    settings["secret"] = MemoryJournal()
    call()
    assert ran == [True]


@pytest.mark.parametrize(
    ("open_journal", "problem"),
    [
        (lambda journal: None, "gave a NoneType"),
        (lambda journal: journal, "gave the deferred journal itself"),
        (lambda journal: journal.counts(), "uses the journal that it is meant to open"),
        (lambda journal: SqliteJournal("/no/such/folder/a.db"), "/no/such/folder"),
    ],
)
def test_an_open_that_gives_no_journal_is_a_journal_error(open_journal, problem):
    journal = DeferredJournal(lambda: open_journal(journal))
    with pytest.raises(JournalError, match=problem):
        journal.counts()


def test_a_predicate_says_no_if_its_deferred_journal_cannot_be_opened():
    error = fail(MemoryJournal().operation("a"), marked=False)
    assert DeferredJournal(lambda: 1 / 0).retry_if()(error) is False


def test_async_code_opens_a_deferred_journal_off_its_loop_and_outside_its_attempt():
    seen = []

    def open_journal():
        seen.append((threading.current_thread(), current_attempt()))
        return MemoryJournal()

    async def main():
        async with MemoryJournal().operation("outer").attempt():
            async with DeferredJournal(open_journal).operation("a").attempt():
                pass

    asyncio.run(main())
    [(thread, attempt)] = seen
    assert (thread is threading.current_thread(), attempt) == (False, None)


@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
def test_a_stuck_open_holds_up_neither_a_fork_nor_another_thread_for_good(monkeypatch):
    monkeypatch.setattr(_deferred, "MAX_OPENING_WAIT_SECONDS", 0.01)
    has_begun, may_end = threading.Event(), threading.Event()

    def open_journal():
        if not has_begun.is_set():
            has_begun.set()
            may_end.wait(20)
        return MemoryJournal()

    journal = DeferredJournal(open_journal)
    with ThreadPoolExecutor() as pool:
        pool.submit(journal.counts)
        has_begun.wait(20)
        try:
            finish(start(journal.counts))
            with pytest.raises(JournalError, match="another thread has been opening it"):
                journal.counts()
        finally:
            may_end.set()


def test_an_override_holds_for_every_thread_and_can_be_nested():
    journal = DeferredJournal(never)
    operation = journal.operation("a")
    with journal.override(MemoryJournal()) as first, ThreadPoolExecutor() as pool:
        with journal.override(MemoryJournal()) as second:
            pool.submit(succeed, operation).result()
        assert operation.state is READY
    assert (first.counts()[COMPLETED], second.counts()[COMPLETED]) == (0, 1)


def test_an_attempt_ends_in_the_journal_in_which_it_began():
    journal = DeferredJournal(MemoryJournal)
    with journal.override(MemoryJournal()) as other:
        worker = Worker(journal.operation("a"))
    worker.attempt.begin_effect()
    worker.end(OSError())
    assert (other.operation("a").state, journal.operation("a").state) == (QUARANTINED, READY)


def test_a_once_call_reconciles_in_the_journal_in_which_it_began():
    journal, other = DeferredJournal(MemoryJournal), MemoryJournal()
    override = journal.override(other)

    @journal.once(lambda: "a", find=lambda _: Found("ch_1"))
    def charge() -> str:
        override.__enter__()
        raise OSError

    assert charge() == "ch_1"
    override.__exit__()
    assert (journal.operation("a").receipt, list(other.operations())) == ("ch_1", [])


def test_a_deferred_journal_refuses_bad_arguments_at_once():
    journal = DeferredJournal(MemoryJournal)
    for bad in (MemoryJournal(), asyncio.sleep):
        with pytest.raises(TypeError, match="open: expected a plain function"):
            DeferredJournal(bad)
    with pytest.raises(TypeError, match="other: expected a journal"):
        journal.override("payments.db")
    with pytest.raises(ValueError, match="leads back"):
        journal.override(journal)


def test_a_pickled_deferred_journal_opens_the_same_place(path):
    journal = DeferredJournal(partial(SqliteJournal, path))
    succeed(journal.operation("a"))
    assert pickle.loads(pickle.dumps(journal)).operation("a").state is COMPLETED
    assert pickle.loads(pickle.dumps(journal.operation("a"))).state is COMPLETED
