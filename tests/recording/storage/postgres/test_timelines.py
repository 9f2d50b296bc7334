"""What the manual says of upgrades, switchovers and recoveries holds on real servers."""

import re
import signal

import pytest

from recovery_evidence.recording import JournalError
from tests.support import ROOT, wait_until
from tests.support.journals import COMPLETED, QUARANTINED, READY, fail
from tests.support.postgres import ADMIN, PostgresServer, require_postgres

pytestmark = pytest.mark.large


def accept_as_the_manual_says(server, schema):
    [statement] = re.findall(
        r"```sql\n(.*?)```", (ROOT / "docs/operations/restore.md").read_text(), re.S
    )
    server.sql(statement.replace("recovery_evidence", schema))


def shut_down_cleanly(server):
    server.process.send_signal(signal.SIGINT)
    assert server.process.wait() == 0


def fill(journal, effects):
    effects.gated(journal)("done")
    fail(journal.operation("held"), marked=True)
    fail(journal.operation("ready"), marked=False)


def assert_accepting_loses_nothing(server, journal, schema, effects):
    charge = effects.gated(journal)
    with pytest.raises(JournalError, match="timeline has changed.*pg_upgrade"):
        charge("ready")
    accept_as_the_manual_says(server, schema)
    assert [each.state for each in journal.operations()] == [COMPLETED, QUARANTINED, READY]
    for name in ("done", "ready", "new"):
        assert charge(name) == f"receipt-{name}"
    assert effects.done() == ["done", "new", "ready"]


def test_a_pg_upgrade_of_a_promoted_cluster_is_accepted_with_no_quarantine(
    connect, schema, effects
):
    with PostgresServer() as first, PostgresServer(first) as old, PostgresServer() as new:
        old.promote()
        fill(connect(old.url), effects)
        for server in (old, new):
            shut_down_cleanly(server)
            rules = server.data / "pg_hba.conf"  # pg_upgrade logs in through a socket of its own
            rules.write_text(f"local all all trust\n{rules.read_text()}")
        programs = ["-b", require_postgres(), "-B", require_postgres()]
        new.run("pg_upgrade", *programs, "-d", old.data, "-D", new.data, "-U", ADMIN, "--no-sync")
        new.start()
        journal = connect(new.url, create=False)
        assert_accepting_loses_nothing(new, journal, schema, effects)

        with PostgresServer(new) as standby:  # the check still works, though 2 was seen before
            standby.promote()
            with pytest.raises(JournalError, match="timeline has changed"):
                effects.gated(connect(standby.url))("later")


def test_a_planned_switchover_is_accepted_while_the_workers_keep_running(connect, schema, effects):
    with PostgresServer() as old, PostgresServer(old) as new:
        wait_until(lambda: old.sql("SELECT state FROM pg_stat_replication") == [("streaming",)])
        journal = connect(old.url.replace("/postgres?", f",127.0.0.1:{new.port}/postgres?"))
        fill(journal, effects)
        shut_down_cleanly(old)
        [last] = re.findall(
            r"Latest checkpoint location: +(\S+)", old.run("pg_controldata", "data")
        )
        wait_until(lambda: new.sql("SELECT pg_last_wal_replay_lsn() > %s", last) == [(True,)])
        new.promote()
        assert_accepting_loses_nothing(new, journal, schema, effects)


class Backup(PostgresServer):
    """A base backup that starts as a primary: through point-in-time recovery, or just as it is."""

    def __init__(self, primary, is_recovered, meanwhile):
        target = {"recovery_target": "immediate", "recovery_target_action": "promote"}
        super().__init__(primary, restore_command="false", **target if is_recovered else {})
        self.is_recovered, self.meanwhile = is_recovered, meanwhile

    def set_up(self):
        super().set_up()
        if self.is_recovered:
            (self.data / "standby.signal").rename(self.data / "recovery.signal")
        else:
            (self.data / "standby.signal").unlink()
        self.meanwhile()


@pytest.mark.parametrize(
    ("is_recovered", "trust_failover", "is_noticed"),
    [(True, False, True), (True, True, False), (False, False, False)],
    ids=["recovery", "recovery with trust_failover", "no standby.signal"],
)
def test_a_backup_that_lacks_a_mark_is_noticed_only_where_the_manual_says_and_restoring_holds_it(
    connect, effects, is_recovered, trust_failover, is_noticed
):
    with PostgresServer() as primary:
        charge = effects.gated(connect(primary.url))
        with Backup(primary, is_recovered, lambda: charge("lost")) as backup:
            wait_until(lambda: backup.sql("SELECT pg_is_in_recovery()") == [(False,)])
            journal = connect(backup.url, trust_failover=trust_failover, create=False)
            assert journal.operation("lost").state is (QUARANTINED if is_noticed else READY)
            journal.restored()
            assert journal.operation("lost").state is QUARANTINED
