"""What cannot be opened gets a clear error, changes nothing, and never shows the password."""

import logging
import pickle
import re
import traceback
from datetime import timedelta
from pathlib import Path

import pytest

from recovery_evidence.recording import JournalError, PostgresJournal, SqliteJournal, open_journal
from tests.support import ROOT, python
from tests.support.fault_server import Listener
from tests.support.journals import COMPLETED, Worker, fail, resolve, succeed
from tests.support.postgres import PASSWORD, url_at


@pytest.fixture
def refused(caplog):
    """Checks a call's error, and that nothing which hangs from it, or is logged, has a password."""
    caplog.set_level(logging.DEBUG)

    def check(kind, match, call, *arguments, **options):
        with pytest.raises(kind, match=match) as caught:
            call(*arguments, **options)
        error, shown = caught.value, [caplog.text]
        while error is not None:
            shown += [repr(error), repr(vars(error)), *traceback.format_exception(error)]
            assert not hasattr(error, "pgconn")  # which holds the password
            error = error.__cause__ or error.__context__
        assert not any(half in "".join(shown) for half in PASSWORD.split("-"))

    return check


@pytest.mark.parametrize(
    "url",
    [
        "host=127.0.0.1 password={0}-{1}",
        "mysql://me:{0}-{1}@127.0.0.1/shop",
        "postgresql://me:{0}@{1}@127.0.0.1/shop",
        "postgresql://me:{0}/{1}@127.0.0.1/shop",
        "postgresql://me:{0}%{1}%@127.0.0.1/shop",
        "postgresql://me:{0}%ff{1}@127.0.0.1/shop",
        "postgresql://me:{0}\0{1}@127.0.0.1/shop",
        "postgresql://me:{0}-{1}/shop",
        "postgresql://me:{0}-{1}@[::1/shop",
        "postgresql://127.0.0.1?password={0}@{1}",
        "postgresql://127.0.0.1/shop&password={0}-{1}",
        "postgresql://127.0.0.1&password={0}-{1}",
        "postgresql://127.0.0.1/shop?password={0}&{1}",
        "postgresql://127.0.0.1/shop?password={0}&{1}=1",
    ],
)
def test_a_malformed_url_is_refused_without_showing_its_password(refused, url):
    refused(ValueError, "^url: expected", PostgresJournal, url.format(*PASSWORD.split("-")))


@pytest.mark.parametrize(
    "location",
    [
        "postgresql+psycopg://me:{}@127.0.0.1/shop",
        "POSTGRESQL://me:{}@127.0.0.1/shop",
        " postgresql://me:{}@127.0.0.1/shop",
        "sqlite:///payments.db",
        "dbname=shop",
        "application_name=shop",
        "connect_timeout=3 password = {}",
    ],
)
def test_a_location_that_is_meant_for_a_server_makes_no_file(
    refused, tmp_path, monkeypatch, location
):
    monkeypatch.chdir(tmp_path)
    refused(ValueError, "^location: expected", open_journal, location.format(PASSWORD))
    refused(ValueError, "^location: expected", open_journal, Path(url_at(1)))
    assert list(tmp_path.iterdir()) == []


def test_a_location_picks_the_journal_and_passes_the_options_on(postgres, schema, tmp_path):
    for location in (tmp_path / "a.db", str(tmp_path / "day=1.db")):
        assert type(open_journal(location)) is SqliteJournal
    with pytest.raises(JournalError):
        open_journal(tmp_path / "missing.db", create=False)
    for url in (postgres.url, postgres.url.replace("postgresql:", "postgres:")):
        where = f"postgresql://admin@127.0.0.1:{postgres.port}/postgres#{schema}"
        assert repr(open_journal(url, schema=schema)) == f"<PostgresJournal {where!r}>"
    with pytest.raises(TypeError, match="^location: expected"):
        open_journal(None)


@pytest.mark.parametrize(
    ("kind", "option"),
    [
        *[(ValueError, {"schema": each}) for each in ("", "a" * 64, "é" * 32, "a\0")],
        *[(ValueError, {"connections": each}) for each in (0, -1, 257, True, 2.0, "8", None)],
        *[(TypeError, {each: 1}) for each in ("schema", "create", "trust_failover", "prepare")],
    ],
)
def test_a_bad_option_is_refused_by_its_name(refused, postgres, kind, option):
    refused(kind, f"^{next(iter(option))}: expected", PostgresJournal, postgres.url, **option)


def test_a_refused_login_gives_its_reason_without_the_password(refused, postgres):
    with Listener() as nobody:
        for url, problem in [
            (url_at(nobody.port), "onnection refused"),
            (url_at(postgres.port, password=PASSWORD + "x"), "password authentication failed"),
            (url_at(postgres.port, password="x") + f"&password={PASSWORD}x", "authentication"),
            (url_at(postgres.port, database="missing"), 'database "missing" does not exist'),
            (postgres.url + "&sslmode=sometimes", "invalid sslmode"),
        ]:
            refused(JournalError, problem, PostgresJournal, url)


def newer(postgres, connect, schema):
    succeed(connect(postgres.url).operation("a"))
    postgres.sql(f"UPDATE {schema}.journal SET recovery_evidence_format = 3")
    postgres.sql(f"ALTER TABLE {schema}.journal DROP mode")


@pytest.mark.parametrize(
    ("tables", "problem"),
    [
        ("CREATE TABLE {}.orders (id int)", "not a recovery-evidence journal"),
        ("CREATE TABLE {}.journal (mode int, timeline text)", "not a recovery-evidence journal"),
        (None, "it has format 3, and this release reads up to 2"),
    ],
)
def test_a_schema_with_foreign_or_newer_tables_is_refused_and_left_as_it_is(
    refused, postgres, connect, schema, tables, problem
):
    if tables is None:
        newer(postgres, connect, schema)
    else:
        postgres.sql(f"CREATE SCHEMA {schema}; {tables.format(schema)}")
    before = postgres.dump("--schema", schema)
    refused(JournalError, problem, connect, postgres.url)
    assert postgres.dump("--schema", schema) == before


def test_no_schema_is_created_with_create_false_or_without_the_right(
    refused, postgres, connect, schema
):
    refused(JournalError, "there is no journal", connect, postgres.url, create=False)
    refused(JournalError, "permission denied for database", connect, postgres.new_role()[1])
    assert postgres.sql("SELECT oid FROM pg_namespace WHERE nspname = %s", schema) == []


def test_the_owner_of_an_empty_schema_needs_no_other_right(postgres, connect, schema):
    role, url = postgres.new_role()
    postgres.sql(f"CREATE SCHEMA {schema} AUTHORIZATION {role}")
    succeed(connect(url).operation("a"))
    assert connect(url).operation("a").state is COMPLETED


def test_the_rights_in_the_manual_are_needed_and_enough(
    refused, postgres, connect, schema, effects
):
    (role, url), owners = postgres.new_role(), connect(postgres.url)
    manual = (ROOT / "docs/operations/deploy.md").read_text()
    grants = re.findall(r"^GRANT [^;]*", manual, re.MULTILINE)
    *to_work, to_prune = [
        each.replace("recovery_evidence", schema).replace("worker", role) for each in grants
    ]
    for grant in to_work:
        refused(JournalError, "permission denied", lambda: effects.gated(connect(url))("a"))
        assert (effects.done(), list(owners.operations())) == ([], [])
        postgres.sql(grant)
    journal = connect(url)
    assert effects.gated(journal)("a") == "receipt-a"
    fail(journal.operation("b"), marked=True)
    journal.restored()
    journal.release()
    resolve(journal.operation("b"), committed=True)
    refused(JournalError, "permission denied", journal.prune, timedelta(0))
    postgres.sql(to_prune)
    assert journal.prune(timedelta(0)) == journal.prune(timedelta(0), forget=True) == 2


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ("UPDATE {}.journal SET recovery_evidence_format = 3", "it has format 3"),
        ("UPDATE {}.journal SET mode = 99", "its own record is corrupt"),
        ("DELETE FROM {}.journal", "its own record is corrupt"),
        ("DROP SCHEMA {} CASCADE", "does not exist"),
    ],
)
def test_an_open_journal_lets_nothing_run_once_its_own_row_is_damaged_or_gone(
    refused, postgres, connect, schema, effects, change, problem
):
    journal = connect(postgres.url)
    worker = Worker(journal.operation("open"))
    postgres.sql(change.format(schema))
    journal.close()
    refused(JournalError, problem, worker.attempt.begin_effect)
    refused(JournalError, problem, effects.gated(journal), "a")
    assert effects.done() == []


def test_a_journal_is_not_pickled(refused, postgres, connect):
    journal = connect(postgres.url)
    for each in (journal, journal.operation("a")):
        refused(TypeError, "cannot be pickled, since .* its password", pickle.dumps, each)


def test_only_a_postgres_journal_needs_psycopg(path):
    program = f"""
import sys
sys.modules["psycopg"] = None
from recovery_evidence.recording import open_journal
open_journal({str(path)!r})
open_journal("postgresql://127.0.0.1:1/")
"""
    assert python("-c", program).stderr.endswith("recovery-evidence[postgres]\n")
    assert path.exists()
