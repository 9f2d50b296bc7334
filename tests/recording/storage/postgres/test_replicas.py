"""No effect starts on a mark that a promoted replica could lack."""

import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import timedelta

import psycopg
import pytest

from recovery_evidence.recording import AttemptRefusedError, AttemptSealedError, JournalError
from recovery_evidence.recording._storage.protocol import OPEN_MODES, Mode
from tests.support import wait_until
from tests.support.journals import COMPLETED, QUARANTINED, READY, RUNNING, Worker, fail
from tests.support.postgres import PostgresServer, new_schema
from tests.support.postgres_proxy import PostgresProxy

WAITING = "SELECT pid FROM pg_stat_activity WHERE wait_event = 'SyncRep'"
WAY_ON = re.escape("old primary, call restored(), withdraw the names that were lost")


@pytest.fixture(scope="module")
def primary():
    with PostgresServer(autovacuum="off") as server:
        yield server


def require_standby(server, names):
    server.sql(f"ALTER SYSTEM SET synchronous_standby_names = '{names}'")
    server.sql("SELECT pg_reload_conf()")


@contextmanager
def standby_absent(server):
    require_standby(server, "absent")
    try:
        # The setting takes hold a moment later. A commit's wait is the only sign of that.
        with ThreadPoolExecutor() as threads:
            while True:
                probe = threads.submit(server.sql, f"CREATE SCHEMA {new_schema()}")
                wait_until(lambda probe=probe: probe.done() or server.sql(WAITING))
                if not probe.done():
                    break
            interrupt_the_wait(server, "cancel")
        yield
    finally:
        require_standby(server, "")
        wait_until(lambda: not server.sql(WAITING))


def interrupt_the_wait(server, how):
    wait_until(lambda: server.sql(WAITING))
    [(pid,)] = server.sql(WAITING)
    server.sql(f"SELECT pg_{how}_backend(%s)", pid)
    wait_until(lambda: (pid,) not in server.sql(WAITING))


def test_no_effect_starts_while_the_standby_is_absent(primary, connect, effects, bound):
    journal = connect(primary.url)
    worker = Worker(journal.operation("a"))
    with standby_absent(primary):
        bound(1.0)
        with pytest.raises(JournalError, match="did not answer in time"):
            worker.attempt.begin_effect()
        bound(10.0)
    worker.end(OSError())
    assert journal.operation("a").state is READY
    assert (effects.gated(journal)("a"), effects.done()) == ("receipt-a", ["a"])


def test_a_mark_whose_wait_was_cancelled_is_not_granted_then_or_later(primary, connect):
    role, url = primary.new_role(client_min_messages="error", synchronous_commit="local")
    primary.sql(f"GRANT CREATE ON DATABASE postgres TO {role}")
    operation = connect(url).operation("a")
    worker = Worker(operation)
    with ThreadPoolExecutor() as threads, standby_absent(primary):
        for _ in range(2):  # the second time, a read already shows the mark
            mark = threads.submit(worker.attempt.begin_effect)
            interrupt_the_wait(primary, "cancel")
            with pytest.raises(JournalError, match="synchronous standby was cancelled"):
                mark.result()
            assert operation.snapshot().marked


def test_a_withdrawal_whose_wait_for_the_standby_was_cancelled_fails_then_and_later(
    primary, connect
):
    operation = connect(primary.url).operation("a")
    with ThreadPoolExecutor() as threads, standby_absent(primary):
        for _ in range(2):
            withdrawal = threads.submit(operation.withdraw)
            interrupt_the_wait(primary, "cancel")
            with pytest.raises(JournalError, match="synchronous standby was cancelled"):
                withdrawal.result()


def test_a_mark_whose_backend_was_ended_waits_for_the_standby_again(primary, connect):
    operation = connect(primary.url).operation("a")
    worker = Worker(operation)
    with ThreadPoolExecutor() as threads:
        with standby_absent(primary):
            mark = threads.submit(worker.attempt.begin_effect)
            interrupt_the_wait(primary, "terminate")
            wait_until(lambda: mark.done() or primary.sql(WAITING))
            assert operation.snapshot().marked
            assert not mark.done()
        mark.result()


def test_a_second_mark_rests_on_a_first_that_was_seen_synced(primary, connect):
    worker = Worker(connect(primary.url).operation("a"), marked=True)
    [(last_write,)] = primary.sql("SELECT txid_current()")
    worker.attempt.begin_effect()
    assert primary.sql("SELECT txid_current()") == [(last_write + 1,)]


def test_a_lagging_replica_takes_no_step_until_it_is_restored(primary, connect, effects):
    old = connect(primary.url)
    effects.gated(old)("replicated")
    fail(old.operation("ready"), marked=False)
    with PostgresServer(primary, primary_conninfo="") as replica:  # it never streams
        for name in ("lost", "ready"):
            effects.gated(old)(name)
        with pytest.raises(JournalError, match="recovery is in progress"):
            connect(replica.url)
        replica.promote()

        journal = connect(replica.url)
        charge = effects.gated(journal)
        assert journal.operation("lost").state is QUARANTINED
        steps = [lambda name=name: charge(name) for name in ("lost", "ready", "replicated")]
        steps += [journal.release, journal.operation("ready").withdraw]
        for step in (*steps, lambda: journal.prune(timedelta(0))):
            with pytest.raises(JournalError, match=WAY_ON):
                step()

        journal.restored()
        journal.operation("lost").withdraw()
        journal.release()
        for name in ("lost", "ready"):
            with pytest.raises(AttemptRefusedError):
                charge(name)
        assert (charge("replicated"), charge("new")) == ("receipt-replicated", "receipt-new")
    assert effects.done() == ["lost", "new", "ready", "replicated"]


@pytest.mark.large
def test_workers_that_trust_a_synchronous_replica_carry_on_after_its_promotion(connect, effects):
    with PostgresServer() as primary, PostgresServer(primary) as replica:
        require_standby(primary, "*")
        wait_until(lambda: primary.sql("SELECT sync_state FROM pg_stat_replication") == [("sync",)])
        both = primary.url.replace("/postgres?", f",127.0.0.1:{replica.port}/postgres?")
        both += "&target_session_attrs=read-write"
        trusting, wary = connect(both, trust_failover=True), connect(both)
        workers = [Worker(each.operation(str(id(each))), marked=True) for each in (trusting, wary)]
        effects.gated(trusting)("before")
        Worker(trusting.operation("syncs the completion"), marked=True)
        primary.stop()
        replica.promote()

        with pytest.raises(JournalError, match=WAY_ON):
            workers[1].attempt.begin_effect()
        workers[0].attempt.begin_effect()
        workers[0].end()
        assert trusting.operation(str(id(trusting))).state is COMPLETED
        for name in ("before", "after"):
            assert effects.gated(trusting)(name) == f"receipt-{name}"
    assert effects.done() == ["after", "before"]


def test_trusting_failovers_asks_nothing_about_timelines(primary, connect, effects):
    role, url = primary.new_role()
    primary.sql(f"GRANT CREATE ON DATABASE postgres TO {role}")
    primary.sql("REVOKE EXECUTE ON FUNCTION pg_current_wal_lsn FROM PUBLIC")
    try:
        journal = connect(url, trust_failover=True)
        assert effects.gated(journal)("a") == "receipt-a"
        journal.restored()
        journal.release()
        with pytest.raises(JournalError, match="permission denied for function.*trust_failover"):
            connect(url)
    finally:
        primary.sql("GRANT EXECUTE ON FUNCTION pg_current_wal_lsn TO PUBLIC")


def end_backends(server, name):
    ours = "FROM pg_stat_activity WHERE application_name = %s"
    server.sql(f"SELECT pg_terminate_backend(pid, 30000) {ours}", name)


@pytest.mark.parametrize("option", ["", "&target_session_attrs=prefer-standby"])
def test_a_url_with_several_hosts_reconnects_to_the_primary_and_not_to_a_standby(
    primary, connect, schema, option
):
    with PostgresProxy(primary) as first_host:
        both = primary.url.replace("@", f"@127.0.0.1:{first_host.port},")
        journal = connect(f"{both}&application_name={schema}{option}", trust_failover=True)
        worker = Worker(journal.operation("a"), marked=True)
        with PostgresServer(primary, primary_conninfo="") as standby:  # it never streams
            connect(primary.url).operation("a").withdraw()
            first_host.server = standby
            end_backends(primary, schema)
            with pytest.raises(AttemptSealedError):
                worker.attempt.begin_effect()


def test_a_standby_grants_no_mark_and_an_end_waits_until_its_address_leads_to_the_primary(
    primary, connect, schema, bound
):
    with PostgresProxy(primary) as address, ThreadPoolExecutor() as threads:
        journal = connect(f"{address.url}&application_name={schema}", trust_failover=True)
        fenced, ending = (Worker(journal.operation(name), marked=True) for name in "ab")
        with PostgresServer(primary, primary_conninfo="") as standby:  # it never streams
            connect(primary.url).operation("a").withdraw()
            address.server = standby
            end_backends(primary, schema)
            assert journal.operation("a").state is RUNNING  # a read is allowed, and is stale
            bound(2.0)
            with pytest.raises(JournalError, match="gave up"):
                fenced.attempt.begin_effect()
            bound(10.0)
            end = threads.submit(ending.end)
            wait_until(lambda: "read-only transaction" in (standby.folder / "log").read_text())
            address.server = primary
            end.result()
    assert connect(primary.url).operation("b").state is COMPLETED


@pytest.mark.parametrize(
    ("roles_level", "levels"),
    [
        ("remote_apply", ["remote_apply"] * 4),
        ("remote_write", ["off", "on", "off", "on"]),
    ],
)
def test_a_roles_commit_level_is_replaced_unless_it_is_remote_apply(
    primary, connect, schema, effects, roles_level, levels
):
    role, url = primary.new_role(synchronous_commit=roles_level)
    primary.sql(f"GRANT CREATE ON DATABASE postgres TO {role}")
    journal = connect(url)
    primary.sql(
        f"""CREATE TABLE {schema}.levels (id int GENERATED ALWAYS AS IDENTITY, level text);
        GRANT INSERT ON {schema}.levels TO {role};
        CREATE FUNCTION {schema}.note() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
            INSERT INTO {schema}.levels (level) VALUES (current_setting('synchronous_commit'));
            RETURN NULL;
        END $$;
        CREATE TRIGGER note AFTER INSERT ON {schema}.events EXECUTE FUNCTION {schema}.note();
        CREATE TRIGGER note AFTER UPDATE ON {schema}.journal FOR EACH ROW
            WHEN (NEW.mode <> OLD.mode) EXECUTE FUNCTION {schema}.note()"""
    )
    effects.gated(journal)("a")  # a claim, a mark and an end
    journal._recorder._store.change_mode(Mode.RESTORED, OPEN_MODES)
    assert primary.sql(f"SELECT level FROM {schema}.levels ORDER BY id") == [(x,) for x in levels]


@pytest.mark.parametrize("code", ["feature_not_supported", "object_not_in_prerequisite_state"])
def test_a_server_that_hides_its_timeline_gives_an_error_that_names_the_way_on(
    primary, connect, effects, code
):
    url = primary.new_database()
    with psycopg.connect(url, autocommit=True) as admin:
        admin.execute("ALTER FUNCTION pg_catalog.pg_current_wal_lsn RENAME TO hidden")
        admin.execute(
            f"""CREATE FUNCTION public.pg_current_wal_lsn() RETURNS pg_lsn
            LANGUAGE plpgsql AS $$ BEGIN RAISE {code} USING MESSAGE = 'not here'; END $$"""
        )
    with pytest.raises(JournalError, match=r"\(not here\): grant .* pass trust_failover=True"):
        connect(url)
    assert effects.gated(connect(url, trust_failover=True))("a") == "receipt-a"
