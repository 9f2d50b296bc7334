"""A server that crashes or freezes loses no mark, and lets no effect start without one."""

import itertools
import time
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from contextlib import suppress
from functools import partial

import pytest

from recovery_evidence.adapters._engines import Judge, Move
from recovery_evidence.recording import (
    AttemptRefusedError,
    AttemptSealedError,
    JournalError,
    manual,
)
from tests.support import wait_until
from tests.support.forks import FORK, finish, start
from tests.support.journals import (
    COMPLETED,
    QUARANTINED,
    READY,
    RUNNING,
    Worker,
    events,
    fail,
    recover,
    succeed,
)
from tests.support.postgres import PostgresServer

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")

# Nothing but a synced commit writes the log in time.
LAZY = {"wal_writer_delay": "10s", "wal_writer_flush_after": "1GB", "autovacuum": "off"}


@pytest.fixture(scope="module")
def server():
    with PostgresServer(**LAZY) as server:
        yield server


@pytest.mark.parametrize(
    "defaults",
    [{}, {"synchronous_commit": "off"}, {"default_transaction_isolation": "serializable"}],
    ids=["plain", "unsynced", "serializable"],
)
def test_crashes_under_load_lose_no_mark(server, connect, effects, defaults):
    role, url = server.new_role(**defaults)
    server.sql(f"GRANT CREATE ON DATABASE postgres TO {role}")
    journal, stop = connect(url), FORK.Event()
    charge = effects.gated(journal)

    def work():
        for name in map(str, itertools.takewhile(lambda _: not stop.is_set(), itertools.count())):
            with suppress(AttemptRefusedError, JournalError):
                charge(name)

    workers = [start(work) for _ in range(4)]
    for goal in (40, 80):
        wait_until(lambda goal=goal: len(effects.done()) >= goal, 60)
        server.stop()
        server.start()
    stop.set()
    finish(*workers)

    assert all(journal.operation(name).snapshot().marked for name in effects.done())
    for operation in journal.operations(RUNNING):
        recover(operation, len(operation.history))
    for name in effects.done():
        with suppress(AttemptRefusedError):
            charge(name)
    assert len(effects.done()) == len(set(effects.done()))


def test_the_owner_of_a_lost_claim_cannot_mark_over_its_successor(server, connect):
    operation = connect(server.url).operation("a")
    for _ in range(5):  # the server may happen to write the claim out
        first = Worker(operation)
        server.stop()
        server.start()
        if operation.state is READY:
            break
        first.end()
    second = Worker(operation)
    with pytest.raises(AttemptRefusedError, match="fenced"):
        first.attempt.begin_effect()
    assert events(operation)[-1] == ["started"]
    second.attempt.begin_effect()


@pytest.mark.parametrize("is_first", [True, False])
def test_a_task_whose_claim_was_lost_is_retried_and_runs(server, connect, is_first):
    journal, moves = connect(server.url), []
    for name in "abcde":  # the server may happen to write the claim out
        operation = journal.operation(name)
        if not is_first:
            fail(operation, marked=False)
        try:
            with operation.attempt(manual) as attempt:
                server.stop()
                server.start()
                attempt.begin_effect()
        except AttemptSealedError as fenced:
            moves.append(Judge(journal, ConnectionError).ruling(fenced).move)
            break
    assert moves == [Move.RETRY]
    succeed(operation)


def test_a_crash_in_the_middle_of_a_restore_loses_no_quarantine(server, connect):
    def crash(event, snapshot):
        if (event, snapshot.name) == ("restored", "b"):
            server.stop()
            server.start()

    journal = connect(server.url, on_change=crash)
    for name in "abc":
        fail(journal.operation(name), marked=False)
    journal.restored()
    assert [each.state for each in journal.operations()] == [QUARANTINED] * 3


def test_a_frozen_server_gives_errors_in_time_and_no_effect_starts(server, connect, effects, bound):
    journals = [connect(server.url, prepare=False) for _ in range(3)]
    charge, worker = effects.gated(journals[0]), Worker(journals[1].operation("open"))
    calls = [
        lambda: charge("a"),
        worker.attempt.begin_effect,
        lambda: journals[2].operation("a").state,
        lambda: connect(server.url),
    ]
    with server.frozen():
        bound(0.5)
        for call in calls:
            started = time.monotonic()
            with pytest.raises(JournalError, match="did not answer in time"):
                call()
            assert (
                time.monotonic() - started < 5
            )  # far more than the bound, and less than its default
        bound(10.0)
    assert effects.done() == []
    worker.end(OSError())
    assert journals[0].operation("open").state is READY
    assert charge("a") == "receipt-a"


def test_a_stopped_server_is_an_error_until_it_is_back(server, connect, effects):
    journal = connect(server.url)
    journal.close()
    server.stop()
    try:
        with pytest.raises(JournalError, match="onnection refused") as caught:
            effects.gated(journal)("a")
    finally:
        server.start()
    assert "gave up" not in str(caught.value)  # nothing was sent, so there was nothing to wait for
    assert (effects.gated(journal)("a"), effects.done()) == ("receipt-a", ["a"])


def test_a_call_that_stores_a_result_syncs_once_and_its_replay_never(connect, effects):
    with PostgresServer(fsync="on", **LAZY) as server, server.connect() as admin:
        journal, names = connect(server.url), list(map(str, range(50)))

        def syncs():
            journal.close()  # a backend reports as it exits
            clients = "SELECT FROM pg_stat_activity WHERE backend_type = 'client backend'"
            wait_until(lambda: admin.execute(clients).rowcount == 1)
            return admin.execute("SELECT wal_sync FROM pg_stat_wal").fetchone()[0]

        totals = [syncs()]
        for _ in range(2):
            list(map(effects.gated(journal), names))
            totals.append(syncs())
    assert 50 <= totals[1] - totals[0] < 60  # the server has a few of its own
    assert totals[2] - totals[1] < 10


@pytest.mark.parametrize("is_warm", [True, False], ids=["open connections", "no connection"])
def test_marks_receipts_and_ends_wait_for_a_server_that_restarts(server, connect, is_warm):
    journal = connect(server.url)
    workers = [Worker(journal.operation(str(number)), marked=number > 1) for number in range(8)]
    steps = [worker.attempt.begin_effect for worker in workers[:4]]  # first marks and second ones
    steps += [partial(worker.attempt.set_receipt, "r") for worker in workers[4:6]]
    steps += [worker.end for worker in workers[6:]]
    if not is_warm:
        journal.close()
    server.stop()
    with ThreadPoolExecutor(len(steps)) as threads:
        try:
            calls = [threads.submit(step) for step in steps]
            assert not wait(calls, 0.3, FIRST_COMPLETED).done
        finally:
            server.start()
        for call in calls:
            call.result()
    for worker in workers[:6]:
        worker.end()
    assert journal.counts()[COMPLETED] == 8


def test_a_new_call_waits_for_a_server_that_another_call_has_just_lost(server, connect, effects):
    charge = effects.gated(connect(server.url))
    server.stop()
    with ThreadPoolExecutor() as threads:
        try:
            calls = [threads.submit(charge, "a")]
            assert not wait(calls, 0.2).done
            calls.append(threads.submit(charge, "b"))
            assert not wait(calls, 0.2).done
        finally:
            server.start()
        assert [call.result() for call in calls] == ["receipt-a", "receipt-b"]


def test_while_the_server_stays_down_an_end_gives_up_and_new_calls_do_not_wait(
    server, connect, effects, bound
):
    journal = connect(server.url)
    worker = Worker(journal.operation("a"), marked=True)
    journal.close()
    server.stop()
    try:
        with ThreadPoolExecutor(16) as threads:
            calls = [threads.submit(effects.gated(journal), str(number)) for number in range(16)]
        for call in calls:
            assert "onnection refused" in str(call.exception())
            assert "gave up" not in str(call.exception())
        bound(0.5)
        with pytest.raises(JournalError, match="gave up after 0.5 seconds"):
            worker.end()
    finally:
        server.start()
