"""Finding or creating a journal's tables, and the few transactions of more than one statement."""

from collections.abc import Callable

from ...._util.bounds import MAX_SERVER_WAIT_SECONDS
from .connection import Collided, Connection, Fault, Lost, ReadOnly
from .format import FORMAT, SYNC_THIS_TRANSACTION, Sql

ON_A_STANDBY = "the server is a standby (recovery is in progress): connect to the primary"

_CREATION_LOCK = int.from_bytes(b"RcEv")


def in_transaction(connection: Connection, work: Callable[[], None]) -> None:
    """Run `work` in a synced transaction. After an exception the pool closes the connection,
    which rolls the transaction back.

    These transactions lock out every worker. If their client stalls, the timeouts end them.
    """
    milliseconds = round(1000 * MAX_SERVER_WAIT_SECONDS / 2)
    connection.script(
        f"""BEGIN ISOLATION LEVEL READ COMMITTED;
        {SYNC_THIS_TRANSACTION};
        SET LOCAL lock_timeout = {milliseconds};
        SET LOCAL idle_in_transaction_session_timeout = {milliseconds}"""
    )
    work()
    connection.script("COMMIT")


def check_format(found: int) -> None:
    if not 1 <= found <= FORMAT:
        raise Fault(f"it has format {found}, and this release reads up to {FORMAT}")


def check_timeline_is_readable(sql: Sql, connection: Connection) -> None:
    """Nearly every statement reads the timeline, and would fail with no hint of the remedy."""
    try:
        [row] = connection.run(sql.timeline)
    except (Lost, Collided):
        raise
    except Fault as fault:
        raise Fault(
            f"the server does not tell its timeline, by which a failover is noticed ({fault}): "
            "grant the role EXECUTE on pg_current_wal_lsn and pg_walfile_name, or, only if no "
            "failover of this server can lose a commit, pass trust_failover=True "
            "(--trust-failover to the command)"
        ) from None
    if row["timeline"] is None:
        raise ReadOnly(ON_A_STANDBY)


def find_or_create(sql: Sql, schema: str, create: bool, connection: Connection) -> None:
    def what_is_missing() -> list[str]:
        found = connection.run(sql.inspect, {"schema_name": schema})
        if found and found[0]["is_journal"]:
            return []
        if found and found[0]["has_tables"]:
            raise Fault("this is not a recovery-evidence journal: its schema holds other tables")
        if not create:
            raise Fault("there is no journal in this schema")
        # Even with IF NOT EXISTS, creating the schema would take a right on the whole database.
        return [sql.create_tables] if found else [sql.create_schema, sql.create_tables]

    def create_alone() -> None:
        connection.script(f"SELECT pg_advisory_xact_lock({_CREATION_LOCK})")
        for script in what_is_missing():  # another process may have got there first
            connection.script(script)

    if what_is_missing():
        in_transaction(connection, create_alone)
    # A later format may lack some of our columns, so its number is read by itself first.
    for row in connection.run(sql.format):
        check_format(row["recovery_evidence_format"])
