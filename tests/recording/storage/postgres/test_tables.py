"""What the tables hold: any text, the released format, and more rows than memory should."""

import gc
import logging
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest

from recovery_evidence import TerminalCategory
from recovery_evidence._util.bounds import MAX_NAME_CHARS, MAX_RECEIPT_CHARS
from recovery_evidence.recording import JournalError, PostgresJournal
from recovery_evidence.recording._storage.postgres import format as sql
from recovery_evidence.recording._storage.postgres import store
from tests.support import CLEAN, MAYBE, STORED, wait_until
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
from tests.support.postgres import new_schema, url_at

TEXTS = ["\0", "a\0b", "'; DROP TABLE x; --", '"', "\\x00", "%s {name} $1", "Z", "a", "é", "\uffff"]
TEXTS += ["".join(chr(0x10000 + 4001 * number) for number in range(MAX_NAME_CHARS))]


def test_any_text_is_data_whatever_the_databases_encoding_and_settings(postgres):
    name = new_schema()
    postgres.sql(f"CREATE DATABASE {name} TEMPLATE template0 ENCODING 'LATIN1'")
    for setting in ("bytea_output = escape", "extra_float_digits = -10", "search_path = ''"):
        postgres.sql(f"ALTER DATABASE {name} SET {setting}")
    journal = PostgresJournal(url_at(postgres.port, database=name), describe=str)
    for text in TEXTS:
        operation = journal.operation(text)
        with pytest.raises(OSError), operation.attempt(scope=text, lease=60.123456789):  # noqa: PT011
            raise OSError(text)
        assert operation.evidence.causes[0].message == operation.evidence.attempt.scope == text
        operation.resolve(attempt=1, committed=True, note=text, receipt=text)
        assert operation.receipt == operation.history[0].notes[-1].text == text
    assert [each.name for each in journal.operations()] == sorted(TEXTS)
    for receipt in ("", "\U0001f600" * MAX_RECEIPT_CHARS):
        succeed(operation := journal.operation(f"receipt of {len(receipt)}"), receipt)
        assert operation.receipt == receipt


@pytest.mark.parametrize("schema", ['a"; DROP TABLE x; --', "%s {name} $1 é\\'", "Z" * 63])
def test_a_schemas_name_is_data(postgres, connect, schema):
    journal = connect(postgres.url)
    succeed(journal.operation("a"))
    journal.release()
    assert connect(postgres.url, create=False).operation("a").state is COMPLETED
    tables = postgres.sql("SELECT tablename FROM pg_tables WHERE schemaname = %s", schema)
    assert sorted(tables) == [("events",), ("journal",), ("operations",)]


@pytest.mark.parametrize(
    "damage", ["state = 'ready'", "state = 'done'", "evidence = '{}'", "receipt = '\\xff'"]
)
def test_a_damaged_row_is_an_error_and_lets_nothing_run(postgres, connect, schema, effects, damage):
    journal = connect(postgres.url)
    fail(journal.operation("a"), marked=True)
    postgres.sql(f"UPDATE {schema}.operations SET {damage}")
    with pytest.raises(JournalError, match="is corrupt"):
        effects.gated(journal)("a")
    assert effects.done() == []


def test_the_golden_dump_of_format_1_still_works(postgres, schema, connect):
    dump = (STORED / "journal-postgres-v1.sql").read_text()
    postgres.sql(dump.replace("golden", schema))
    journal = connect(postgres.url, create=False)
    found = {each.name: (each.state, events(each)) for each in journal.operations()}
    assert found == {
        "done\0é": (COMPLETED, [["started", "receipt", "completed"]]),
        "gone": (WITHDRAWN, []),
        "held": (QUARANTINED, [["started", "marked", "interrupted"]]),
        "leased": (RUNNING, [["started"]]),
        "marked": (RUNNING, [["started", "marked"]]),
        "pruned": (COMPLETED, []),
        "ready": (READY, [["started", "interrupted"]]),
    }
    done, held = journal.operation("done\0é").snapshot(), journal.operation("held")
    assert (done.receipt, done.host, done.pid) == ("r\0é", "worker-1", 4242)
    assert (held.evidence.effect, held.evidence.cleanup) == (MAYBE, CLEAN)
    assert held.history[0].category is TerminalCategory.STRUCTURED_FAILURE
    assert held.reconcile(lambda _: None, void=lambda _: True) is READY
    assert recover(journal.operation("marked")) is QUARANTINED
    for name in ("held", "leased", "ready"):
        succeed(journal.operation(name))


def test_new_tables_are_those_of_the_golden_dump(postgres, schema, connect):
    connect(postgres.url)
    golden = new_schema()
    postgres.sql((STORED / "journal-postgres-v1.sql").read_text().replace("golden", golden))
    ours, theirs = (postgres.dump("-s", "-n", each).replace(each, "") for each in (schema, golden))
    assert ours == theirs


@pytest.mark.parametrize("forget", [False, True])
def test_pruning_leaves_an_operation_that_takes_a_step_meanwhile(postgres, connect, schema, forget):
    journal = connect(postgres.url)
    operation, waiting = journal.operation("a"), "SELECT pid FROM pg_locks WHERE NOT granted"
    late = Worker(operation, marked=True)
    recover(operation)
    resolve(operation, committed=True)
    with ThreadPoolExecutor() as threads, postgres.connect() as admin:
        with admin.transaction():
            admin.execute(f"SELECT FROM {schema}.operations FOR UPDATE")
            end = threads.submit(late.end)
            wait_until(lambda: len(postgres.sql(waiting)) == 1)
            pruned = threads.submit(journal.prune, timedelta(0), forget=forget)
            wait_until(lambda: len(postgres.sql(waiting)) == 2)
        assert (end.result(), pruned.result()) == (None, 0)
    assert events(operation)[0][-2:] == ["resolved_committed", "late_success"]


def test_listing_pruning_and_restoring_take_flat_memory(postgres, monkeypatch, caplog):
    caplog.set_level(logging.ERROR, "recovery_evidence")
    for module in (sql, store):
        monkeypatch.setattr(module, "MAX_BATCH_ROWS", 20)

    def peaks(size):
        journal = PostgresJournal(postgres.url, schema=(schema := new_schema()))
        succeed(journal.operation("done"))
        fail(journal.operation("ready"), marked=False)
        for name in ("done", "ready"):
            postgres.clone_operation(schema, name, size - 1, MAX_NAME_CHARS)
        for work, expected in [
            (lambda: sum(1 for _ in journal.operations()), 2 * size),
            (lambda: journal.prune(timedelta(0)), size),
            (lambda: journal.restored() or journal.counts()[QUARANTINED], size),
        ]:
            # Python keeps 2,000 freed tuples of each size, which would look like growth.
            gc.disable()
            [tuple([0] * length) for length in range(21) for _ in range(2000)]
            tracemalloc.start()
            try:
                assert work() == expected
                yield tracemalloc.get_traced_memory()[1]
            finally:
                tracemalloc.stop()
                gc.enable()

    for small, large in zip(list(peaks(50)), list(peaks(350)), strict=True):
        assert large < small + 30_000  # 300 more names alone would take 90,000
