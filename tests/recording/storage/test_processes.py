"""Real processes, forks and kills on one durable journal."""

import os
import random
import shutil
import socket
import sqlite3
import time
from contextlib import closing, suppress

import pytest

from recovery_evidence import InterruptionKind
from recovery_evidence.recording import (
    AlreadyCompletedError,
    AttemptRefusedError,
    AttemptSealedError,
    SqliteJournal,
    manual,
)
from tests.support import CLEAN, MAYBE, NO_FACTS
from tests.support.forks import FORK, finish, start
from tests.support.journals import (
    COMPLETED,
    QUARANTINED,
    READY,
    RUNNING,
    WITHDRAWN,
    Worker,
    events,
    fail,
    recover,
    resolve,
    succeed,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")


def kill(process):
    process.kill()
    process.join()


def append(path, line):
    with open(path, "a") as file:
        file.write(line + "\n")


@pytest.mark.parametrize("round_", range(5))
def test_processes_open_a_new_journal_at_once_and_never_repeat_an_effect(
    make_durable, tmp_path, round_
):
    barrier, effects = FORK.Barrier(8, timeout=60), tmp_path / "effects"

    def race():
        barrier.wait()
        journal = make_durable()
        for name in map(str, range(30)):
            with suppress(AttemptRefusedError), journal.operation(name).attempt():
                append(effects, name)

    finish(*[start(race) for _ in range(8)])
    assert sorted(map(int, effects.read_text().split())) == list(range(30))


def test_a_journal_opened_before_a_fork_serves_both_sides_after_it(durable):
    journal, barrier = durable, FORK.Barrier(2, timeout=60)
    succeed(journal.operation("parent"))

    def child():
        succeed(journal.operation("before"))
        barrier.wait()
        barrier.wait()
        succeed(journal.operation("after"))

    process = start(child)
    barrier.wait()
    assert journal.operation("before").history[0].pid == process.pid
    journal.close()  # SQLite would delete the log, if the child only thought that it had a lock
    barrier.wait()
    finish(process)
    assert [each.name for each in journal.operations(COMPLETED)] == ["after", "before", "parent"]


def test_a_forked_child_can_neither_mark_nor_end_its_parents_attempt(journal, operation):
    worker = Worker(operation)

    def child():
        with pytest.raises(AttemptSealedError, match="forked"):
            worker.attempt.begin_effect()
        with pytest.raises(AttemptSealedError, match="forked"):
            worker.context.run(fail, journal.operation("inner"), marked=True)
        worker.end(OSError())

    finish(start(child))
    assert events(operation) == [["started"]]
    worker.attempt.begin_effect()
    worker.end()
    assert operation.state is COMPLETED


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize(("error", "state"), [(OSError(), QUARANTINED), (None, COMPLETED)])
def test_a_forked_childs_receipt_counts_for_the_parent(durable, nested, error, state):
    journal = durable
    worker = Worker(journal.operation("a"))

    def child():
        if nested:
            worker.context.run(succeed, journal.operation("inner"))
        else:
            with pytest.raises(AttemptSealedError):
                worker.attempt.set_receipt("r")

    finish(start(child))
    worker.end(error)
    assert journal.operation("a").state is state


def test_a_worker_killed_at_random_moments_does_each_effect_at_most_once(
    make_durable, tmp_path, seed
):
    journal, effects, generator = make_durable(), tmp_path / "effects", random.Random(seed)
    effects.touch()
    names = [str(number) for number in range(60)]

    def work():
        for name in names:
            with (
                suppress(AlreadyCompletedError),
                journal.operation(name).attempt(manual) as attempt,
            ):
                time.sleep(0.001)
                attempt.begin_effect()
                append(effects, name)
                time.sleep(0.001)
                attempt.set_receipt(f"receipt-{name}")

    for _ in range(40):
        process = start(work)
        time.sleep(generator.uniform(0.002, 0.030))
        kill(process)
        journal.release()  # changes nothing, but waits out a write that a server still has in hand
        for operation in journal.operations(RUNNING):
            number, done = len(operation.history), operation.name in effects.read_text().split()
            if recover(operation, number) is QUARANTINED:
                receipt = f"receipt-{operation.name}" if done else None
                resolve(operation, done, number, receipt=receipt)
    finish(start(work))
    assert effects.read_text().split() == names
    for name in names:  # a client with no state of its own
        with pytest.raises(AlreadyCompletedError) as caught:
            succeed(make_durable(create=False).operation(name))
        assert caught.value.receipt == f"receipt-{name}"


def test_a_stale_snapshot_of_a_worker_killed_in_an_open_exchange_quarantines(path, tmp_path):
    journal, snapshot = SqliteJournal(path), tmp_path / "snapshot.db"
    succeed(journal.operation("done"))
    fail(journal.operation("ready"), marked=False)
    fail(journal.operation("held"), marked=True)
    fail(journal.operation("gone"), marked=False)
    journal.operation("gone").withdraw()
    server, client = socket.socketpair()

    def work():
        with journal.operation("open").attempt(manual) as attempt:
            client.sendall(b"hello")
            client.recv(9)
            succeed(journal.operation("lost"))
            attempt.begin_effect()
            client.sendall(b"charge")
            client.recv(9)

    with server, client:
        process = start(work)
        assert server.recv(9) == b"hello"
        with closing(sqlite3.connect(path)) as source, closing(sqlite3.connect(snapshot)) as copy:
            source.backup(copy)
        server.sendall(b"go")
        assert server.recv(9) == b"charge"
        kill(process)

    journal = SqliteJournal(shutil.copyfile(snapshot, tmp_path / "restored.db"), create=False)
    assert events(journal.operation("open")) == [["started"]]  # the mark is not in the snapshot
    journal.restored()
    states = {each.name: each.state for each in journal.operations()}
    held = dict.fromkeys(["held", "open", "ready"], QUARANTINED)
    assert states == {"done": COMPLETED, "gone": WITHDRAWN, **held}
    for name in held:
        evidence = journal.operation(name).evidence
        assert (evidence.effect, evidence.cleanup) == (MAYBE, NO_FACTS)
        note = journal.operation(name).history[0].notes[-1]
        assert (note.event, note.evidence) == ("restored", evidence)
    assert journal.operation("open").evidence.kind is InterruptionKind.UNKNOWN
    assert journal.operation("held").evidence.causes[0].name == "OSError"
    assert journal.operation("lost").state is QUARANTINED
    with pytest.raises(
        AttemptRefusedError,
        match="^operation 'lost' is unknown, and the restored journal has not been released$",
    ):
        succeed(SqliteJournal(tmp_path / "restored.db").operation("lost"))
    assert resolve(journal.operation("ready"), committed=False, cleanup=CLEAN) is READY
    succeed(journal.operation("ready"))
    journal.operation("lost").withdraw()
    journal.release()
    succeed(journal.operation(os.urandom(4).hex()))
    assert [journal.operation(name).state for name in ("open", "lost")] == [QUARANTINED, WITHDRAWN]


def test_restoring_fences_a_live_owner_and_logs_each_new_quarantine(durable, caplog):
    journal = durable
    worker = Worker(journal.operation("a"))
    journal.restored()
    journal.restored()
    with pytest.raises(AttemptSealedError):
        worker.attempt.begin_effect()
    assert ["'a' is quarantined at attempt 1 (restored)" in m for m in caplog.messages] == [True]
