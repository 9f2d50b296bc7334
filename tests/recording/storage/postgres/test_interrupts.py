"""An exception from a signal handler comes out as it is, and costs the journal no connection."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from recovery_evidence.recording._storage.postgres import slots
from tests.recording.storage.postgres.conftest import waiting_for_a_connection
from tests.support import time_limit, wait_until
from tests.support.interrupts import raise_at_point
from tests.support.journals import COMPLETED, READY, Worker, succeed


@pytest.mark.usefixtures("no_collector")
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize(
    ("kind", "call"),
    [(TimeoutError, "connect"), (KeyboardInterrupt, "withdraw"), (TimeoutError, "release")],
)
def test_an_exception_at_each_point_of_a_call_comes_out_unchanged_and_loses_no_connection(
    postgres, connect, schema, kind, call
):
    journal, kept = connect(f"{postgres.url}&application_name={schema}"), []
    succeed(journal.operation("done"), "its own answer")
    for number in itertools.count(1):
        operation, error = journal.operation(str(number)), kind()
        if call == "connect":
            journal.close()
        work = {"withdraw": operation.withdraw, "release": journal.release}.get(call)
        if (came_out := raise_at_point(number, error, work or operation.snapshot)) is None:
            break
        assert came_out is error
        kept.append(error)  # with its frames, as a retry library would
        if call != "connect":
            assert journal.operation("done").receipt == "its own answer"
    assert len(kept) > 100
    ours = "SELECT state FROM pg_stat_activity WHERE application_name = %s"
    wait_until(lambda: postgres.sql(ours, schema) == [("idle",)])


@pytest.mark.timeout(method="thread")
def test_a_real_signal_ends_a_wait_for_the_server(postgres, connect, schema):
    journal = connect(postgres.url)
    worker, limit = Worker(journal.operation("a")), TimeoutError("the task's own limit")
    with postgres.connect() as admin, admin.transaction():
        admin.execute(f"SELECT FROM {schema}.operations FOR UPDATE")
        with pytest.raises(TimeoutError, match="own limit"), time_limit(0.1, limit):
            worker.attempt.begin_effect()
    worker.attempt.begin_effect()
    worker.end()
    assert journal.operation("a").state is COMPLETED


@pytest.mark.usefixtures("no_collector")
def test_an_exception_at_each_point_of_a_wait_in_line_strands_nobody_behind_it(
    postgres, connect, monkeypatch
):
    monkeypatch.setattr(slots, "_LOOK_AGAIN_SECONDS", 0.02)
    journal, kept, waited = connect(postgres.url, connections=1), [], []
    operation = journal.operation("a")

    def hold_until_others_wait(is_held, is_over, connection):
        """Lets go once the test's own call waits, and a third call waits behind that."""
        is_held.set()
        wait_until(lambda: is_over.is_set() or waiting_for_a_connection(journal))
        behind = threads.submit(lambda: operation.state)
        wait_until(lambda: is_over.is_set() or waiting_for_a_connection(journal) == 2)
        waited.append(not is_over.is_set())
        return behind

    with ThreadPoolExecutor(2) as threads:
        for number in itertools.count(1):
            is_held, is_over, error = threading.Event(), threading.Event(), TimeoutError()
            hold = partial(hold_until_others_wait, is_held, is_over)
            holder = threads.submit(journal._recorder._store._pool.use, hold)
            is_held.wait()
            came_out = raise_at_point(number, error, operation.snapshot)
            is_over.set()
            assert holder.result().result() is READY
            assert waiting_for_a_connection(journal) == 0
            if came_out is None:
                break
            assert came_out is error
            kept.append(error)  # with its frames, as a retry library would
    assert sum(waited) > 50
