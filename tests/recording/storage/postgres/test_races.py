"""However the workers meet, each effect happens once."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from recovery_evidence.recording import AttemptInProgressError, JournalError, PostgresJournal
from recovery_evidence.recording._storage.protocol import OPEN_MODES, Mode
from tests.support import wait_until
from tests.support.forks import FORK, finish, start
from tests.support.journals import COMPLETED, Worker, events, succeed
from tests.support.postgres import PgBouncer, new_schema

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")

NAMES = sorted(map(str, range(25)))
ISOLATIONS = ["read committed", "repeatable read", "serializable"]


def url_with(postgres, isolation):
    role, url = postgres.new_role(default_transaction_isolation=isolation)
    postgres.sql(f"GRANT CREATE ON DATABASE postgres TO {role}")
    return url


def race(journal, effects):
    """Two threads and four tasks try every name."""
    charge = effects.gated(journal)

    @journal.once(lambda name: name)
    async def acharge(name: str) -> str:
        effects.do(name)
        return f"receipt-{name}"

    def in_thread():
        for name in NAMES:
            with suppress(AttemptInProgressError):
                assert charge(name) == f"receipt-{name}"

    async def in_task():
        for name in NAMES:
            with suppress(AttemptInProgressError):
                assert await acharge(name) == f"receipt-{name}"

    async def main():
        threads = [asyncio.to_thread(in_thread) for _ in range(2)]
        await asyncio.gather(*threads, *[in_task() for _ in range(4)])

    asyncio.run(main())


def assert_each_ran_once(journal, effects):
    assert effects.done() == NAMES
    histories = {each.name: events(each) for each in journal.operations(COMPLETED)}
    assert histories == {name: [["started", "marked", "completed"]] for name in NAMES}


@pytest.mark.parametrize("isolation", ISOLATIONS)
def test_processes_threads_and_tasks_race_for_names(postgres, connect, effects, isolation):
    journal, barrier = connect(url_with(postgres, isolation)), FORK.Barrier(4, timeout=60)
    assert journal.operation("unused").history == ()  # each fork inherits this idle connection
    finish(*[start(lambda: (barrier.wait(), race(journal, effects))) for _ in range(4)])
    assert_each_ran_once(journal, effects)


@pytest.mark.parametrize("isolation", ["read committed", "serializable"])
def test_processes_race_to_create_the_schema(postgres, effects, isolation):
    url, barrier = url_with(postgres, isolation), FORK.Barrier(6, timeout=60)
    schemas = sorted(new_schema() for _ in range(5))

    def create():
        for schema in schemas:
            barrier.wait()
            with PostgresJournal(url, schema=schema) as journal, suppress(AttemptInProgressError):
                effects.gated(journal)(schema)

    finish(*[start(create) for _ in range(6)])
    assert effects.done() == schemas


def backends(postgres, name):
    return postgres.sql("SELECT pid FROM pg_stat_activity WHERE application_name = %s", name)


@pytest.mark.parametrize("child_closes", [False, True])
def test_a_fork_leaves_its_parents_connection_alone(postgres, connect, schema, child_closes):
    journal = connect(f"{postgres.url}&application_name={schema}")
    [parents] = backends(postgres, schema)

    def child():
        if child_closes:
            journal.close()
        succeed(journal.operation("child"))
        assert len(backends(postgres, schema)) == 2

    finish(start(child))
    assert journal.operation("child").state is COMPLETED
    wait_until(lambda: backends(postgres, schema) == [parents])


def test_many_threads_share_a_few_connections_until_the_close(postgres, connect, schema, effects):
    journal = connect(f"{postgres.url}&application_name={schema}")
    charge, barrier = effects.gated(journal), threading.Barrier(len(NAMES), timeout=60)
    with ThreadPoolExecutor(len(NAMES)) as threads:
        list(threads.map(lambda name: (barrier.wait(), charge(name)), NAMES))
    assert_each_ran_once(journal, effects)
    assert 1 < len(backends(postgres, schema)) <= 8
    journal.close()
    wait_until(lambda: not backends(postgres, schema))


def wait_for_blocked(postgres, count):
    wait_until(
        lambda: postgres.sql("SELECT count(*) FROM pg_locks WHERE NOT granted") == [(count,)]
    )


@pytest.mark.parametrize("isolation", ISOLATIONS)
def test_a_change_of_mode_waits_out_a_write_and_stops_the_next(
    postgres, connect, schema, isolation
):
    # Preparing would wait for the lock in a transaction of its own, before the mode is read.
    journal = connect(url_with(postgres, isolation), prepare=False)
    early, late = Worker(journal.operation("early")), Worker(journal.operation("late"))
    store = journal._recorder._store
    with ThreadPoolExecutor() as threads, postgres.connect() as admin:
        with admin.transaction():
            admin.execute(f"SELECT FROM {schema}.operations WHERE name = 'early' FOR UPDATE")
            early_mark = threads.submit(early.attempt.begin_effect)
            wait_for_blocked(postgres, 1)
            change = threads.submit(store.change_mode, Mode.RESTORING, OPEN_MODES)
            wait_for_blocked(postgres, 2)
            late_mark = threads.submit(late.attempt.begin_effect)
            wait_for_blocked(postgres, 3)
        early_mark.result(), change.result()
        with pytest.raises(JournalError, match="restore has not finished"):
            late_mark.result()
    assert [each.snapshot().marked for each in journal.operations()] == [True, False]


@pytest.fixture(scope="module")
def bouncer(postgres):
    with PgBouncer(postgres) as bouncer:
        yield bouncer


def test_workers_race_through_a_pooler_and_leave_no_setting_behind(bouncer, connect, effects):
    barrier = FORK.Barrier(3, timeout=60)

    def work():
        barrier.wait()
        race(connect(bouncer.url, prepare=False), effects)

    finish(*[start(work) for _ in range(3)])
    journal = connect(bouncer.url, prepare=False)
    assert_each_ran_once(journal, effects)
    journal.restored()
    journal.release()
    for _ in range(6):
        left = bouncer.sql("SELECT name FROM pg_settings WHERE source = 'session'")
        assert left in ([], [("application_name",)])  # the pooler's own doing


def test_a_pooler_without_prepared_statements_gives_an_error_that_names_the_option(
    bouncer, connect, effects
):
    with bouncer.connect() as one, bouncer.connect() as two, one.transaction(), two.transaction():
        pass  # it now has two server connections to take turns
    charge = effects.gated(connect(bouncer.url))
    with pytest.raises(JournalError, match="use prepare=False"):
        charge("a")
    assert effects.done() == []
