"""An exception from a signal handler comes out as it is, and costs the journal no connection."""

import itertools
import sys

import pytest

from tests.support import time_limit, wait_until
from tests.support.journals import COMPLETED, Worker, succeed


def raise_at(number, error, work):
    """Raises where CPython can run a handler. Gives what came out, or None past the last point."""
    points = itertools.count(1)

    def profile(frame, event, argument):
        is_point = event in ("call", "c_return") and frame.f_code.co_filename != __file__
        if is_point and next(points) == number:
            raise error

    try:
        sys.setprofile(profile)
        work()
    except BaseException as came_out:
        return came_out
    finally:
        sys.setprofile(None)
    return None if next(points) <= number else "nothing"


@pytest.mark.usefixtures("no_collector")
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize(
    ("kind", "call"),
    [(TimeoutError, "connect"), (KeyboardInterrupt, "withdraw"), (TimeoutError, "release")],
)
def test_an_exception_at_each_point_comes_out_unchanged(postgres, connect, schema, kind, call):
    journal, kept = connect(f"{postgres.url}&application_name={schema}"), []
    succeed(journal.operation("done"), "its own answer")
    for number in itertools.count(1):
        operation, error = journal.operation(str(number)), kind()
        if call == "connect":
            journal.close()
        work = {"withdraw": operation.withdraw, "release": journal.release}.get(call)
        if (came_out := raise_at(number, error, work or operation.snapshot)) is None:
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
