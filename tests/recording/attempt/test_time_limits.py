"""Job queues enforce time limits by raising into the running thread, at any line."""

import asyncio
import collections
import ctypes
import gc
import random
import signal
import sys
import threading
import time
import timeit
from unittest import mock
from uuid import uuid4

import anyio
import gevent
import pytest
import trio
from dramatiq.middleware import TimeLimitExceeded

from recovery_evidence.recording import Gate, SqliteJournal, current_attempt, manual
from recovery_evidence.recording._core import machine
from recovery_evidence.recording._storage.sqlite import file as sqlite_file
from recovery_evidence.recording._storage.sqlite import store as sqlite_store
from tests.support.forks import finish, start
from tests.support.interrupts import SWALLOWED, raise_at_point
from tests.support.journals import COMPLETED, QUARANTINED, READY, RUNNING, fail, recover, succeed

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")


class TimeLimit(Exception):
    pass


def raise_time_limit(*_):
    raise TimeLimit


def by_signal(seconds):
    signal.signal(signal.SIGALRM, raise_time_limit)
    signal.setitimer(signal.ITIMER_REAL, seconds)


def by_another_thread(seconds):
    """As Dramatiq and Temporal do it."""
    target, go = ctypes.c_ulong(threading.get_ident()), threading.Lock()

    def inject():
        with go:
            time.sleep(seconds)
            ctypes.pythonapi.PyThreadState_SetAsyncExc(target, ctypes.py_object(TimeLimit))

    sys.setswitchinterval(1e-5)
    with go:
        threading.Thread(target=inject).start()


@pytest.mark.large
@pytest.mark.parametrize("interrupt", [by_signal, by_another_thread])
def test_time_limits_at_random_moments_never_reach_later_attempts(journal, seed, cases, interrupt):
    def storm():
        generator, names, errors = random.Random(seed), [], []
        entered, effects = set(), collections.Counter()
        # The moments span a few attempts, however long one takes on this journal and machine.
        seconds = min(timeit.repeat(lambda: succeed(journal.operation(uuid4().hex)), number=1))
        gc.disable()  # Python drops an exception that lands in a finalizer
        for _ in range(4 * cases):
            try:
                interrupt(generator.uniform(1e-6, 3 * seconds))
                for _ in range(2000):
                    names.append(name := str(len(names)))
                    with journal.operation(name).attempt():
                        entered.add(name)
                        effects[name] += 1
            except TimeLimit as error:
                errors.append(error)  # a retry library keeps it too, and so all its frames
            assert current_attempt() is None
        assert len(errors) > 3 * cases
        assert max(effects.values()) == 1
        for state in (RUNNING, QUARANTINED, READY):
            for operation in journal.operations(state):
                assert (operation.name in entered) is (state is not READY), (state, operation)
                if state is RUNNING:
                    assert recover(operation) is QUARANTINED
        succeed(journal.operation("after"))

    finish(start(storm))


@pytest.mark.usefixtures("no_collector")
@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("watchers", [(), (manual,)])
def test_an_exception_at_each_point_undoes_the_entry_or_holds_the_effect(
    journal, watchers, monkeypatch
):
    # A check that only some commits make would shift the numbers, and one point could be skipped.
    monkeypatch.setattr(sqlite_file, "_COMMITS_PER_LOG_CHECK", 1)
    kept, states = [], collections.Counter()
    succeed(journal.operation("opens the connection"))
    while not kept or kept[-1]:
        operation, acted = journal.operation(str(len(kept))), []
        gate = operation.attempt(*watchers)

        def work(gate=gate, acted=acted):
            with gate as attempt:
                if watchers:
                    attempt.begin_effect()
                acted.append(True)

        kept.append(raise_at_point(len(kept) + 1, TimeLimit(), work))
        assert kept[-1] in (None, SWALLOWED) or type(kept[-1]) is TimeLimit
        assert current_attempt() is None
        states[bool(acted), operation.state] += 1
    kept.clear()
    gc.collect()  # a coroutine that was cut off before its start warns when it is collected
    # Only an exception on the way into the exit itself leaves the operation running.
    assert states.pop((True, RUNNING)) == 1
    if watchers:  # it came in the block, after the mark had been granted
        assert states.pop((False, QUARANTINED)) < 5
    assert set(states) == {(False, READY), (True, COMPLETED)}


def test_an_inner_attempt_whose_exit_was_skipped_keeps_the_outer_from_a_retry(journal, monkeypatch):
    outer, inner = journal.operation("outer"), journal.operation("inner").attempt(manual)
    with pytest.raises(TimeLimit), outer.attempt(manual) as attempt:
        with pytest.raises(TimeLimit), monkeypatch.context() as patch:
            patch.setattr(vars(Gate)["__exit__"], "_method", raise_time_limit)
            with inner:
                pass
        assert current_attempt() is attempt
        raise TimeLimit
    assert outer.state is QUARANTINED


@pytest.mark.parametrize("marked", [False, True])
@pytest.mark.parametrize(
    ("backend", "limit"),
    [("asyncio", anyio.fail_after), ("trio", anyio.fail_after), ("trio", trio.fail_after)],
)
def test_a_timeout_around_an_attempt_is_retried(journal, operation, backend, limit, marked):
    async def main():
        with pytest.raises((TimeoutError, trio.TooSlowError)) as caught, limit(600) as scope:
            async with operation.attempt(manual) as attempt:
                if marked:
                    await attempt.abegin_effect()
                scope.deadline = anyio.current_time()
                await anyio.sleep_forever()
        return journal.retry_if(caught.type)(caught.value)

    assert anyio.run(main, backend=backend) is not marked


def test_a_timeout_around_a_nursery_with_one_attempt_is_retried(journal, operation):
    async def work(scope):
        async with operation.attempt(manual):
            scope.deadline = trio.current_time()
            await trio.sleep_forever()

    async def main():
        with trio.fail_after(600) as scope:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(work, scope)

    with pytest.raises(trio.TooSlowError) as caught:
        trio.run(main)
    assert journal.retry_if()(caught.value) is True


def test_a_timeout_that_only_follows_an_attempts_failure_is_not_retried(journal, operation):
    timeout = TimeoutError()
    assert journal.retry_if()(timeout) is False
    timeout.__context__ = ExceptionGroup("", [fail(operation, marked=False)])
    assert journal.retry_if()(timeout) is False


@pytest.mark.parametrize("second", [TimeLimit, KeyboardInterrupt])
def test_an_end_that_is_cut_short_twice_leaves_the_attempt_running_and_the_context_clean(
    operation, monkeypatch, second
):
    errors = [second(), TimeLimit()]

    def cut_short(*_):
        raise errors.pop()

    with pytest.raises(second), operation.attempt():
        monkeypatch.setattr(machine, "end", cut_short)
    assert (errors, operation.state, current_attempt()) == ([], RUNNING, None)


def test_a_handlers_timeout_is_not_taken_for_a_fault_of_the_file(path, monkeypatch):
    operation = SqliteJournal(path).operation("a")
    with pytest.raises(TimeoutError), monkeypatch.context() as patch:
        patch.setattr(sqlite_store, "new_step_id", mock.Mock(side_effect=TimeoutError))
        succeed(operation)
    succeed(operation)


def test_a_task_groups_single_error_is_retried(journal, operation):
    async def work():
        async with operation.attempt(manual):
            raise ConnectionError

    async def main():
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(work())

    with pytest.raises(ExceptionGroup) as caught:
        asyncio.run(main())
    group = ExceptionGroup("nested", [caught.value])
    for on in (Exception, OSError, ExceptionGroup, lambda error: isinstance(error, OSError)):
        assert journal.retry_if(on)(group) is True
    assert journal.retry_if(KeyError)(group) is False
    assert journal.retry_if()(ExceptionGroup("two", [group, KeyError()])) is False


def test_the_single_error_of_a_task_group_inside_an_attempt_is_retried(journal, operation):
    group = fail(operation, marked=False, error=ExceptionGroup("tasks", [ConnectionError()]))
    answers = [journal.retry_if(on)(group) for on in (OSError, ExceptionGroup, KeyError)]
    assert answers == [True, True, False]


@pytest.mark.parametrize("limit", [TimeLimitExceeded, gevent.Timeout])
def test_a_time_limit_that_is_no_exception_is_retried_if_it_is_named(journal, operation, limit):
    error = fail(operation, marked=False, error=limit())
    assert journal.retry_if((OSError, limit))(error) is True
    for unnamed in (Exception, BaseException, lambda _: True):
        assert journal.retry_if(unnamed)(error) is False
    assert journal.retry_if(limit)(fail(operation, marked=True, error=limit())) is False


@pytest.mark.parametrize(
    "stop", [asyncio.CancelledError, KeyboardInterrupt, SystemExit, gevent.GreenletExit]
)
def test_cancellation_and_exit_are_not_retried_even_if_they_are_named(journal, operation, stop):
    error = fail(operation, marked=False, error=stop())
    predicate = journal.retry_if((stop, BaseExceptionGroup))
    assert predicate(error) is predicate(BaseExceptionGroup("", [error])) is False
    group = fail(operation, marked=False, error=BaseExceptionGroup("", [stop(), OSError()]))
    assert predicate(group) is False
