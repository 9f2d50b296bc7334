"""What a call under `once` costs on SQLite, as ratios to baselines measured in the same run.

Run `python -m tests.benchmarks.once_cost`. With the `peers` dependency group, `--peers` adds DBOS.
Each call has a new name, is marked, and stores a small dataclass as its result.

`--against SRC` also compares with another version of the library, whose `src` folder is SRC. Both
run in this process, on SQLite and also in memory, where no disk hides a difference.
"""

import argparse
import importlib.util
import itertools
import sqlite3
import sys
import tempfile
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import pydantic

from recovery_evidence.recording import MemoryJournal, SqliteJournal, manual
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
        compare("once with a result / one synced commit", None, once_calls(journal), commit)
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


def new_features():
    class Model(pydantic.BaseModel):
        order: str
        cents: int

    def charge_as_model(order: str) -> Model:
        return Model(order=order, cents=1700)

    plain = once_calls(MemoryJournal())
    templates = MemoryJournal().once("{order}", intent="{order}", lease=60)(charge)
    compare("in memory: with two templates / without", None, new_calls(templates, CALLS), plain)
    model = MemoryJournal().once(str, lease=60)(charge_as_model)
    compare("in memory: a pydantic result / a dataclass", None, new_calls(model, CALLS), plain)


def import_other_version(source):
    """The library imports its own modules by relative names, so it loads under any name."""
    package = Path(source) / "recovery_evidence"
    spec = importlib.util.spec_from_file_location("other_version", package / "__init__.py")
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return importlib.import_module("other_version.recording")


def beside_another_version(folder, source):
    other = import_other_version(source)
    journals = MemoryJournal(), other.MemoryJournal()
    compare("in memory: a new call / the other version's", None, *map(once_calls, journals))
    gated = [journal.once(str, lease=60)(charge) for journal in journals]
    replays = [timer("gated('replayed')", CALLS, gated=each) for each in gated]
    compare("in memory: a replay / the other version's", None, *replays)
    with SqliteJournal(folder / "a.db") as ours, other.SqliteJournal(folder / "b.db") as theirs:
        timers = once_calls(ours), once_calls(theirs)
        compare("on SQLite: a new call / the other version's", None, *timers)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", action="store_true", help="add DBOS")
    parser.add_argument("--against", metavar="SRC", help="another version's src folder")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, SqliteJournal(f"{scratch}/journal.db") as ours:
        beside_a_commit(Path(scratch), ours)
        new_features()
        if arguments.against:
            beside_another_version(Path(scratch), arguments.against)
        if arguments.peers:
            with dbos_calls(f"sqlite:///{scratch}/dbos.db") as theirs:
                compare("once with a result / DBOS with one step", 0.5, once_calls(ours), theirs)
