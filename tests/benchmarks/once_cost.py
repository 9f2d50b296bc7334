"""What a call under `once` costs on SQLite, as ratios to baselines measured in the same run.

Run `python -m tests.benchmarks.once_cost`. With the `peers` dependency group, `--peers` adds DBOS.
Each call has a new name, is marked, and stores a small dataclass as its result.
"""

import argparse
import itertools
import sqlite3
import tempfile
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from recovery_evidence.recording import SqliteJournal, manual
from tests.benchmarks.cost import compare, timer
from tests.support.rivals import dbos_workflow

CALLS = 500
DBOS_CALLS = 50
NAMES = (f"charge-{number}" for number in itertools.count())


@dataclass
class Charge:
    order: str
    cents: int


def charge(order: str) -> Charge:
    return Charge(order, 1700)


def new_calls(function, calls):
    return timer("function(next(names))", calls, function=function, names=NAMES)


def once_calls(journal, calls=CALLS):
    return new_calls(journal.once(str, lease=60)(charge), calls)


@contextmanager
def dbos_calls(database_url, calls=DBOS_CALLS):
    """A timer of the same function as the one step of a DBOS workflow, on SQLite or PostgreSQL."""
    with dbos_workflow(database_url, charge) as run:
        yield new_calls(lambda order: run(order, order), calls)


def attempts(journal, body):
    statement = f"with journal.operation(next(names)).attempt(manual) as a: {body}"
    return timer(statement, CALLS, journal=journal, names=NAMES, manual=manual)


def beside_a_commit(folder, journal):
    with closing(sqlite3.connect(folder / "bare.db", isolation_level=None)) as db:
        db.executescript("PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL; CREATE TABLE t (x)")
        commit = timer("db.execute('INSERT INTO t VALUES (1)')", CALLS, db=db)
        compare("once with a result / one synced commit", 3, once_calls(journal), commit)
        with_receipt = attempts(journal, "a.begin_effect(); a.set_receipt('ch_17')")
        compare("attempt with set_receipt / one synced commit", None, with_receipt, commit)
        marked = attempts(journal, "a.begin_effect()")
        compare("attempt with set_receipt / one without", None, with_receipt, marked)
        replays(folder, journal, commit)


def replays(folder, journal, commit):
    gated = journal.once(str, lease=60)(charge)
    gated("replayed")
    with closing(sqlite3.connect(folder / "journal.db")) as db:
        before = db.execute("PRAGMA data_version").fetchall()  # any write moves it
        replay = timer("gated('replayed')", CALLS, gated=gated)
        compare("replay of a result / one synced commit", None, replay, commit)
        wrote = db.execute("PRAGMA data_version").fetchall() != before
    print("The replays wrote", "to the journal: MISSED" if wrote else "nothing: ok")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", action="store_true", help="add DBOS")
    with_peers = parser.parse_args().peers
    with tempfile.TemporaryDirectory() as scratch, SqliteJournal(f"{scratch}/journal.db") as ours:
        beside_a_commit(Path(scratch), ours)
        if with_peers:
            with dbos_calls(f"sqlite:///{scratch}/dbos.db") as theirs:
                compare("once with a result / DBOS with one step", 0.5, once_calls(ours), theirs)
