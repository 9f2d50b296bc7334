"""The SQL that lists and moves many operations at once."""

import json
from collections.abc import Iterable, Mapping

from ...._util.bounds import MAX_BATCH_BYTES, MAX_BATCH_ROWS
from .. import rows
from ..protocol import USUAL_EVENT_BYTES, Entry
from .format import EVENT_COLUMNS, HEAD, OPERATION_COLUMNS, Sql, gated

_OPERATIONS, _EVENTS = ", ".join(OPERATION_COLUMNS), ", ".join(EVENT_COLUMNS)

# The rough size of an operation with its history. `octet_length` does not read a long value.
_SIZE = f"""(1 + revision) * (
    {USUAL_EVENT_BYTES} + coalesce(octet_length(receipt), 0) + coalesce(octet_length(evidence), 0)
)"""


def _page(condition: str) -> str:
    return f"""SELECT date_part('epoch', clock_timestamp()) AS now, {_OPERATIONS} FROM (
            SELECT *, sum({_SIZE}) OVER (ORDER BY name) - {_SIZE} AS size_before FROM (
                SELECT * FROM {{schema}}.operations WHERE name >= {{name}} AND {condition}
                ORDER BY name LIMIT {MAX_BATCH_ROWS}
            ) next
        ) sized WHERE size_before <= {MAX_BATCH_BYTES} ORDER BY name"""


def _insert(table: str, columns: str) -> str:
    return f"""INSERT INTO {{schema}}.{table} ({columns}) SELECT {columns}
        FROM gate, json_populate_recordset(NULL::{{schema}}.{table}, {{{table}}})
        ON CONFLICT DO NOTHING"""


_FILL = gated(
    f"""records AS ({_insert("operations", _OPERATIONS)}),
    histories AS ({_insert("events", _EVENTS)})""",
    "EXISTS (SELECT FROM gate) AS is_stored",
    "(SELECT copy_id FROM {schema}.journal) = {copy_id}",
)


class BulkSql:
    def __init__(self, sql: Sql) -> None:
        make = sql.statement
        self.page = make(_page("true"))
        self.page_completed = make(_page("state = 'completed'"))
        self.page_unfinished = make(_page("state = {state} AND state <> 'completed'"))
        self.events = make(
            f"""SELECT {_EVENTS} FROM {{schema}}.events
            WHERE name BETWEEN {{name}} AND {{last}} ORDER BY name, revision"""
        )
        self.standing = make(
            f"""SELECT head.*, copy_id,
                (SELECT name FROM {{schema}}.operations ORDER BY name DESC LIMIT 1) AS last_name
            FROM ({HEAD}) head, {{schema}}.journal""",
            once=True,
        )
        self.set_standing = make(
            "UPDATE {schema}.journal SET mode = {mode}, copy_id = {copy_id}", once=True
        )
        self.fill = make(_FILL)


def fill_values(entries: list[Entry]) -> dict[str, str]:
    records = (rows.from_stored(name, stored) for name, stored, _ in entries)
    # A writer whose reply was lost looks its event up by the step id. Nobody will look for a
    # copied event, since its writer used the old journal. So any id will do.
    events = (
        rows.from_event(name, number, event) | {"step": 0}
        for name, stored, history in entries
        for number, event in enumerate(history, stored.steps - len(history) + 1)
    )
    return {
        "operations": _as_json(records, OPERATION_COLUMNS),
        "events": _as_json(events, EVENT_COLUMNS),
    }


def _as_json(table: Iterable[rows.Row], columns: Mapping[str, str]) -> str:
    return json.dumps(
        [
            {
                column: "\\x" + value.encode().hex() if columns[column] == "bytea" else value
                for column, value in row.items()
                if value is not None
            }
            for row in table
        ]
    )
