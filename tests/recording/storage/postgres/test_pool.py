"""Callers share a journal's connections in order, however few the server allows."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from recovery_evidence.recording import JournalError
from tests.recording.storage.postgres.conftest import waiting_for_a_connection
from tests.support import wait_until
from tests.support.journals import COMPLETED, READY, Worker
from tests.support.postgres import PgBouncer, PostgresServer


def blocked(server):
    return server.sql("SELECT count(*) FROM pg_locks WHERE NOT granted")[0][0]


@contextmanager
def marks_stuck(server, journal, schema, count):
    """Keeps that many of the journal's connections busy, each with a mark on a locked row."""
    workers = [Worker(journal.operation(f"locked-{number}")) for number in range(count)]
    with ThreadPoolExecutor(count) as threads, server.connect() as admin:
        with admin.transaction():
            admin.execute(f"SELECT FROM {schema}.operations WHERE state = 'running' FOR UPDATE")
            marks = [threads.submit(worker.attempt.begin_effect) for worker in workers]
            wait_until(lambda: blocked(server) == count)
            yield marks
        for mark in marks:
            mark.result()


def call_from_threads(charge, threads, calls):
    """Gives the names that were called. Any call's error is raised."""
    barrier = threading.Barrier(threads, timeout=60)
    shares = [[f"{thread}-{call}" for call in range(calls)] for thread in range(threads)]
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(lambda names: (barrier.wait(), list(map(charge, names))), shares))
    return sorted(name for names in shares for name in names)


def limited_role(server, limit):
    role, url = server.new_role()
    server.sql(f"GRANT CREATE ON DATABASE postgres TO {role}")
    server.sql(f"ALTER ROLE {role} CONNECTION LIMIT {limit}")
    return role, url


@pytest.mark.parametrize("connections", [1, 12])
def test_a_journal_opens_as_many_connections_as_it_is_given_and_no_more(
    postgres, connect, schema, connections
):
    journal = connect(f"{postgres.url}&application_name={schema}", connections=connections)
    with ThreadPoolExecutor() as threads, marks_stuck(postgres, journal, schema, connections):
        read = threads.submit(lambda: journal.operation("other").state)
        wait_until(lambda: waiting_for_a_connection(journal) == 1)
        ours = "SELECT count(*) FROM pg_stat_activity WHERE application_name = %s"
        assert postgres.sql(ours, schema) == [(connections,)]
    assert read.result() is READY


def test_a_locked_row_holds_up_no_call_on_another_name(postgres, connect, schema, effects):
    journal = connect(postgres.url, connections=2)
    with marks_stuck(postgres, journal, schema, 1) as [mark]:
        names = call_from_threads(effects.gated(journal), 16, 2)
        assert not mark.done()
    assert effects.done() == names


def test_waiting_calls_get_a_connection_in_the_order_of_their_arrival(postgres, connect, schema):
    journal, names = connect(postgres.url, connections=1), [f"{n:02}" for n in range(12)]

    def start_twice(name):  # the second claim is a newcomer, which must not pass those who wait
        return Worker(journal.operation(name)), Worker(journal.operation(f"again-{name}"))

    with ThreadPoolExecutor(len(names)) as threads, marks_stuck(postgres, journal, schema, 1):
        for count, name in enumerate(names, 1):
            threads.submit(start_twice, name)
            wait_until(lambda count=count: waiting_for_a_connection(journal) == count)
    claims = postgres.sql(f"SELECT name FROM {schema}.events WHERE revision = 1 ORDER BY at")
    assert [name.decode() for (name,) in claims[1 : len(names) + 1]] == names


def test_a_call_that_gets_no_connection_in_time_says_so_and_leaves_the_line(
    postgres, connect, schema, effects, bound
):
    journal = connect(postgres.url, connections=1)
    with marks_stuck(postgres, journal, schema, 1):
        bound(0.2)
        with pytest.raises(JournalError, match="connections stayed busy"):
            effects.gated(journal)("a")
        bound(10.0)
    assert (effects.gated(journal)("a"), effects.done()) == ("receipt-a", ["a"])


@pytest.mark.large
def test_a_claim_leaves_the_line_while_a_mark_still_waits_so_none_is_sent_too_late(
    postgres, connect, schema, effects
):
    """A claim that got its connection at its last moment would be stored with no owner."""
    journal = connect(postgres.url, connections=1)
    worker, slots = Worker(journal.operation("open")), journal._recorder._store._pool._own_slots()

    def keep_the_connection_until_the_claim_gives_up(_):
        mark = threads.submit(worker.attempt.begin_effect)
        wait_until(lambda: waiting_for_a_connection(journal) == 1)
        return mark, threads.submit(effects.gated(journal), "late").exception()

    with ThreadPoolExecutor() as threads:
        mark, error = slots.take_turn(keep_the_connection_until_the_claim_gives_up, 0, False)
        mark.result()
    assert "connections stayed busy" in str(error)
    assert [each.name for each in journal.operations()] == ["open"]


@pytest.mark.parametrize("is_cold", [False, True], ids=["one open", "none open"])
@pytest.mark.parametrize("room", [1, 4])
def test_eight_threads_share_the_few_connections_that_their_role_may_open(
    postgres, connect, effects, room, is_cold
):
    role, url = limited_role(postgres, room)
    journal = connect(url)
    if is_cold:
        journal.close()
        wait_until(lambda: not postgres.sql("SELECT FROM pg_stat_activity WHERE usename=%s", role))
    names = call_from_threads(effects.gated(journal), 8, 10)
    assert (effects.done(), journal.counts()[COMPLETED]) == (names, len(names))


@pytest.mark.large
def test_eight_threads_share_a_server_that_has_room_for_four(connect, effects):
    with PostgresServer(max_connections=4, superuser_reserved_connections=0) as server:
        journal = connect(server.url)
        names = call_from_threads(effects.gated(journal), 8, 200)
        assert (effects.done(), journal.counts()[COMPLETED]) == (names, 1600)
        assert "too many clients" in (server.folder / "log").read_text()


def test_a_waiting_call_opens_another_connection_once_the_server_has_room(
    postgres, connect, schema
):
    role, url = limited_role(postgres, 1)
    journal, log = connect(url), postgres.folder / "log"
    with ThreadPoolExecutor() as threads, marks_stuck(postgres, journal, schema, 1) as [mark]:
        read = threads.submit(lambda: journal.operation("other").state)
        wait_until(lambda: f'too many connections for role "{role}"' in log.read_text())
        postgres.sql(f"ALTER ROLE {role} CONNECTION LIMIT 2")
        assert (read.result(), mark.done()) == (READY, False)


def test_a_signal_handler_that_reads_the_journal_during_a_write_gets_its_own_connection(
    postgres, connect, schema
):
    journal, states = connect(postgres.url), []
    worker, main = Worker(journal.operation("a")), threading.get_ident()

    def interrupt_then_unlock(admin):
        try:
            wait_until(lambda: blocked(postgres))
            signal.pthread_kill(main, signal.SIGUSR1)
            wait_until(lambda: states)
        finally:
            admin.execute("ROLLBACK")

    previous = signal.signal(signal.SIGUSR1, lambda *_: states.append(journal.operation("b").state))
    try:
        with postgres.connect() as admin, ThreadPoolExecutor() as threads:
            admin.execute(f"BEGIN; SELECT FROM {schema}.operations FOR UPDATE")
            helper = threads.submit(interrupt_then_unlock, admin)
            worker.attempt.begin_effect()
            helper.result()
    finally:
        signal.signal(signal.SIGUSR1, previous)
    assert (states, journal.operation("a").snapshot().marked) == ([READY], True)


@pytest.mark.large
def test_a_call_whose_login_hangs_shares_the_connection_that_is_open(
    postgres, proxy, connect, schema, bound
):
    journal, is_hanging = connect(proxy.url), threading.Event()
    proxy.serve = lambda client: (is_hanging.set(), proxy.closed.wait())
    with ThreadPoolExecutor() as threads:
        with marks_stuck(postgres, journal, schema, 1):
            bound(4.0)
            read = threads.submit(lambda: journal.operation("other").state)
            assert is_hanging.wait(30)
        assert read.result() is READY


def test_eight_threads_share_a_pooler_that_lets_two_clients_in(postgres, connect, effects):
    with PgBouncer(postgres, max_client_conn=2) as bouncer:
        names = call_from_threads(effects.gated(connect(bouncer.url, prepare=False)), 8, 5)
        assert "no more connections allowed" in (bouncer.folder / "log").read_text()
    assert effects.done() == names
