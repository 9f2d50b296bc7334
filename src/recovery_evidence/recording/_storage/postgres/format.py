"""The journal's tables, and the SQL that reads and writes them.

`operations` holds each name's current record, and `events` the steps that led to it. `journal` has
one row. Text from callers is UTF-8 in `bytea`, which takes NUL and sorts as Python does. Times are
Unix times on the server's clock.

Each step is one statement and its own transaction, so it holds no lock while it waits for a
client, and leaves no setting behind in a pooler's session.
"""

from string import Formatter

from ...._util.bounds import MAX_BATCH_ROWS
from .connection import Statement

# Format 2 has the tables of format 1, but `details` can say how a receipt is to be read. So an
# upgrade only changes the number, which a worker checks with each read and write.
FORMAT = 2

_CLAIM = {"attempt": "int4", "scope": "bytea", "intent": "text", "token": "int8"}
OPERATION_COLUMNS = {
    "name": "bytea",
    "revision": "int8",
    "step": "int8",
    "state": "text",
    **_CLAIM,
    "owner_host": "bytea",
    "owner_pid": "int8",
    "lease": "float8",
    "marked": "bool",
    "happened": "bool",
    "receipt": "bytea",
    "evidence": "text",
    "details": "text",
    "claimed_at": "float8",
    "changed_at": "float8",
}
EVENT_COLUMNS = {
    "name": "bytea",
    "revision": "int8",
    "step": "int8",
    "event": "text",
    **_CLAIM,
    "text": "bytea",
    "evidence": "text",
    "category": "text",
    "at": "float8",
    "host": "bytea",
    "pid": "int8",
}
_REQUIRED = {"step", "state", "marked", "happened", "changed_at", "event", "at", "host", "pid"}

# An event shares its other columns with the record that is written beside it.
EVENT_FIELDS = {
    column: f"event_{column}"
    for column in EVENT_COLUMNS
    if column not in ("name", "revision", "step", "at")
}

# What each `{field}` of a statement is sent as.
_PARAMETERS = {
    **OPERATION_COLUMNS,
    **{field: EVENT_COLUMNS[column] for column, field in EVENT_FIELDS.items()},
    "after": "bytea",
    "before_step": "int8",
    "copy_id": "text",
    "cutoff": "float8",
    "events": "json",
    "last": "bytea",
    "mode": "int4",
    "modes": "int4[]",
    "not_after": "float8",
    "operations": "json",
    "schema_name": "text",
    "synced": "bool",
}


def _declare(columns: dict[str, str]) -> str:
    return ", ".join(
        f"{name} {kind}{' NOT NULL' * (name in _REQUIRED)}" for name, kind in columns.items()
    )


# An application may have a table named `journal` too. Ours is known by the format's column.
_CREATE_TABLES = f"""
    CREATE TABLE {{schema}}.journal (
        only_row bool PRIMARY KEY DEFAULT true CHECK (only_row),
        recovery_evidence_format int4 NOT NULL, mode int4 NOT NULL, timeline text, copy_id text
    );
    INSERT INTO {{schema}}.journal
        VALUES (true, {FORMAT}, {{first_mode}}, {{server_timeline}}, NULL);
    CREATE TABLE {{schema}}.operations ({_declare(OPERATION_COLUMNS)}, PRIMARY KEY (name));
    CREATE INDEX unfinished ON {{schema}}.operations (state, name) WHERE state <> 'completed';
    CREATE TABLE {{schema}}.events ({_declare(EVENT_COLUMNS)}, PRIMARY KEY (name, revision))"""

_INSPECT = """SELECT
        EXISTS (SELECT FROM pg_class WHERE relnamespace = space.oid) AS has_tables,
        EXISTS (
            SELECT FROM pg_class JOIN pg_attribute ON attrelid = pg_class.oid
            WHERE relnamespace = space.oid AND relname = 'journal'
            AND attname = 'recovery_evidence_format'
        ) AS is_journal
    FROM pg_namespace space WHERE nspname::text = {schema_name}"""

# Just after a promotion, the control file still has the old timeline. The name of the current log
# file starts with the new one. docs/operations/restore.md has this expression too.
_SERVER_TIMELINE = "substr(pg_walfile_name(pg_current_wal_lsn()), 1, 8)"

# The journal's own row, which comes back with each read and write. `failed_over` is NULL until a
# timeline is stored.
HEAD = """SELECT recovery_evidence_format AS format, mode, {failed_over} AS failed_over,
    date_part('epoch', clock_timestamp()) AS now FROM {schema}.journal LIMIT 1"""

# These last for one transaction. A role's own `synchronous_commit` may be too weak for a mark, so
# it is replaced, unless it is `remote_apply`, the one level that is stronger than `on`. A role may
# also hide warnings, and a warning is the only sign that a wait for a standby was cancelled.
_COMMIT_SETTINGS = """
    set_config('synchronous_commit', CASE
        WHEN current_setting('synchronous_commit') = 'remote_apply' THEN 'remote_apply'
        WHEN {synced} THEN 'on' ELSE 'off'
    END, true),
    set_config('client_min_messages', 'warning', true)"""
SYNC_THIS_TRANSACTION = f"SELECT {_COMMIT_SETTINGS.format(synced='true')}"


def gated(changes: str, results: str, condition: str = "true") -> str:
    """A write. Its `changes` select from `gate`, which has a row only if the journal takes them.

    A change of mode must wait for the writes in flight, and stop those that follow. A statement
    that contains FOR SHARE locks the table `journal` against such a change, even if that branch
    never runs. Under READ COMMITTED, the statement reads the mode after it has this lock. At a
    stricter level it may have read the mode before. So there it also locks the row, which fails
    if the mode has changed since.
    """
    return f"""WITH head AS (SELECT *, {_COMMIT_SETTINGS} FROM ({HEAD}) journal),
        gate AS (
            SELECT now FROM head WHERE CASE
                WHEN (format = {FORMAT} AND mode = ANY({{modes}}) AND NOT failed_over
                    AND {condition}) IS NOT TRUE THEN false
                WHEN current_setting('transaction_isolation') = 'read committed' THEN true
                ELSE EXISTS (SELECT FROM {{schema}}.journal FOR SHARE)
            END
        ),
        {changes}
        SELECT format, mode, failed_over, now, {results} FROM head"""


_OPEN = "EXISTS (SELECT FROM gate)"
_NEW_RECORD = {column: f"{{{column}}}" for column in OPERATION_COLUMNS} | {
    "claimed_at": "CASE {event_event} WHEN 'started' THEN now ELSE {claimed_at} END",
    "changed_at": "now",
}
_NEW_EVENT = {column: column for column in ("name", "revision", "step")} | {"at": "changed_at"}
_NEW_EVENT |= {column: f"{{{field}}}" for column, field in EVENT_FIELDS.items()}


def _step(write: str, condition: str = "true") -> str:
    return gated(
        f"""written AS ({write} RETURNING name, revision, step, changed_at),
        noted AS (
            INSERT INTO {{schema}}.events ({", ".join(_NEW_EVENT)})
            SELECT {", ".join(_NEW_EVENT.values())} FROM written
        )""",
        "(SELECT changed_at FROM written) AS written_at",
        f"now < {{not_after}} AND {condition}",
    )


_INSERT = _step(
    f"""INSERT INTO {{schema}}.operations ({", ".join(_NEW_RECORD)})
    SELECT {", ".join(_NEW_RECORD.values())} FROM gate ON CONFLICT DO NOTHING""",
    # A replay also starts with this insert. It stops here, before the gate can lock a row.
    "NOT EXISTS (SELECT FROM {schema}.operations WHERE name = {name})",
)
_ASSIGNMENTS = ", ".join(f"{key} = {value}" for key, value in _NEW_RECORD.items() if key != "name")
_UPDATE = _step(
    f"""UPDATE {{schema}}.operations SET {_ASSIGNMENTS} FROM gate
    WHERE name = {{name}} AND step = {{before_step}}"""
)


def _touch(condition: str, time: str) -> str:
    """A write that changes nothing, to make sure that an earlier one is durable.

    A read can see a write that neither the disk nor the standby has yet. A later synced write
    returns only when both have everything before it.
    """
    return gated(
        f"""touched AS (
            UPDATE {{schema}}.operations SET step = step
            WHERE name = {{name}} AND {condition} AND {_OPEN} RETURNING {time}
        )""",
        "(SELECT * FROM touched) AS written_at",
    )


_TIME_OF_STEP = """(SELECT at FROM {schema}.events
    WHERE name = {name} AND revision = {revision} AND step = {step})"""


def _prune(change: str, condition: str) -> str:
    """One page of names. An operation that takes a step meanwhile is left as it is."""
    return gated(
        f"""page AS (
            SELECT name, step, state, revision, changed_at FROM {{schema}}.operations
            WHERE name > {{after}} ORDER BY name LIMIT {MAX_BATCH_ROWS}
        ),
        due AS (
            SELECT name, step FROM page
            WHERE state = 'completed' AND changed_at < {{cutoff}} AND {condition} AND {_OPEN}
        ),
        pruned AS (
            {change} WHERE name = ANY(ARRAY(SELECT name FROM due))
            AND ((name, step) IN (SELECT * FROM due)) IS TRUE RETURNING name
        ),
        dropped AS (
            DELETE FROM {{schema}}.events WHERE name = ANY(ARRAY(SELECT name FROM pruned))
        )""",
        """(SELECT count(*) FROM pruned) AS pruned,
        (SELECT name FROM page ORDER BY name DESC LIMIT 1) AS last""",
    )


def _scan(condition: str) -> str:
    return f"""SELECT name, intent FROM {{schema}}.operations
        WHERE name >= {{name}} AND {condition} ORDER BY name LIMIT {MAX_BATCH_ROWS}"""


class Sql:
    """The statements for one schema."""

    def __init__(self, schema: str, trust_failover: bool, prepare: bool, first_mode: int) -> None:
        self._prepare = prepare
        self._fragments = {
            "schema": '"' + schema.replace('"', '""') + '"',
            "server_timeline": "NULL" if trust_failover else _SERVER_TIMELINE,
            "failed_over": "false" if trust_failover else f"timeline <> {_SERVER_TIMELINE}",
        }
        make = self.statement

        self.inspect = make(_INSPECT, once=True)
        self.format = make("SELECT recovery_evidence_format FROM {schema}.journal", once=True)
        self.create_schema = "CREATE SCHEMA {schema}".format_map(self._fragments)
        self.create_tables = _CREATE_TABLES.format(first_mode=first_mode, **self._fragments)

        self.head = make(HEAD, once=True)
        self.timeline = make(
            "SELECT CASE WHEN NOT pg_is_in_recovery() THEN {server_timeline} END AS timeline",
            once=True,
        )
        self.lock = "LOCK TABLE {schema}.journal IN EXCLUSIVE MODE".format_map(self._fragments)
        self.set_mode = make("UPDATE {schema}.journal SET mode = {mode}", once=True)
        self.upgrade = make(
            f"UPDATE {{schema}}.journal SET recovery_evidence_format = {FORMAT}", once=True
        )
        self.accept_timeline = make(
            "UPDATE {schema}.journal SET timeline = coalesce({server_timeline}, timeline)",
            once=True,
        )

        self.read = make(
            f"""SELECT head.*, pg_is_in_recovery() AS is_standby, {", ".join(OPERATION_COLUMNS)}
            FROM ({HEAD}) head LEFT JOIN {{schema}}.operations ON name = {{name}}"""
        )
        self.events = make(
            f"""SELECT {", ".join(EVENT_COLUMNS)} FROM {{schema}}.events
            WHERE name = {{name}} ORDER BY revision"""
        )
        self.scan = make(_scan("true"))
        self.scan_completed = make(_scan("state = 'completed'"))
        self.scan_unfinished = make(_scan("state = {state} AND state <> 'completed'"))
        self.counts = make("SELECT state, count(*) FROM {schema}.operations GROUP BY state")

        self.insert = make(_INSERT)
        self.update = make(_UPDATE)
        self.confirm = make(_touch("step = {step}", "changed_at"))
        self.find_step = make(_touch(f"{_TIME_OF_STEP} IS NOT NULL", _TIME_OF_STEP))
        emptied = "revision = 0, step = {step}, receipt = NULL, evidence = NULL"
        self.empty = make(_prune(f"UPDATE {{schema}}.operations SET {emptied}", "revision > 0"))
        self.forget = make(_prune("DELETE FROM {schema}.operations", "true"))

    def statement(self, template: str, *, once: bool = False) -> Statement:
        """Each `{field}` of the template is a fragment of SQL or a parameter.

        A statement that is seldom run is marked `once`, and is not worth preparing.
        """
        fields = (field for _, field, _, _ in Formatter().parse(template) if field)
        types = {field: _PARAMETERS[field] for field in fields if field not in self._fragments}
        numbered = {field: f"${n}::{types[field]}" for n, field in enumerate(types, 1)}
        text = template.format_map(self._fragments | numbered)
        return Statement(text, types, self._prepare and not once)
