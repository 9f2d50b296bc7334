"""Kill a real SQLite writer at each of its points, and check every "safe" against the database.

Each kill is on a new database, which is then opened again. Whenever the verdict was safe, nothing
may have been committed.
"""

import sqlite3
import sys
import tempfile
from contextlib import closing
from pathlib import Path

from recovery_evidence import RetryDisposition, decide
from recovery_evidence.adapters import process


def write_order(path):
    db = sqlite3.connect(path, isolation_level=None)
    process.point("opened")
    db.execute("BEGIN IMMEDIATE")
    process.point("begun")
    db.execute("PRAGMA cache_size = 1")  # so that uncommitted pages reach the log
    db.execute("INSERT INTO orders VALUES (zeroblob(500000))")
    process.point("inserted")
    process.effect()
    process.point("marked")
    db.execute("COMMIT")
    process.point("committed")
    db.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    process.point("checkpointed")
    db.close()
    process.done()


def make_database(path):
    for leftover in path.parent.glob(f"{path.name}*"):
        leftover.unlink()
    with closing(sqlite3.connect(path)) as db:
        db.executescript("PRAGMA journal_mode = WAL; CREATE TABLE orders (content BLOB)")


def count_orders(path):
    with closing(sqlite3.connect(path)) as db:
        if db.execute("PRAGMA integrity_check").fetchall() != [("ok",)]:
            sys.exit("the database is corrupt")
        return db.execute("SELECT count(*) FROM orders").fetchone()[0]


def main(path):
    for point, result in process.kill_at_each_point(
        [sys.executable, __file__, "write", path],
        timeout=60,
        child_marks=True,
        before_each=lambda: make_database(path),
    ):
        verdict, rows = decide(result.outcome.evidence), count_orders(path)
        print(f"{point:<13} {result.outcome.category.value}  {verdict.value:<19}  rows: {rows}")
        if verdict is RetryDisposition.SAFE_TO_RETRY and rows:
            sys.exit(f"wrong: safe at {point}, but the order was committed")


if __name__ == "__main__":
    if sys.argv[1:2] == ["write"]:
        write_order(sys.argv[2])
    else:
        with tempfile.TemporaryDirectory() as scratch:
            main(Path(scratch, "orders.db"))
