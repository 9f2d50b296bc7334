"""Kill a real SQLite writer at each of its points, and check every "safe" against the database.

The harness runs the writer once to list its points. Then it kills it at each, on a new database,
and opens that database again. Whenever the verdict was safe, nothing may have been committed.
"""

import os
import sqlite3
import sys
import tempfile
from contextlib import closing
from pathlib import Path


def say(line):
    """The child's whole side of the protocol. It needs no import from the library."""
    channel = int(os.environ["RECOVERY_EVIDENCE_FD"])
    os.write(channel, line.encode() + b"\n")
    if not os.read(channel, 16):
        sys.exit("no reply means stop")


def write_order(path):
    db = sqlite3.connect(path, isolation_level=None)
    say("point opened")
    db.execute("BEGIN IMMEDIATE")
    say("point begun")
    db.execute("PRAGMA cache_size = 1")  # so that uncommitted pages reach the log
    db.execute("INSERT INTO orders VALUES (zeroblob(500000))")
    say("point inserted")
    say("effect")
    say("point marked")
    db.execute("COMMIT")
    say("point committed")
    db.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    say("point checkpointed")
    db.close()
    say("done")


def run_writer(path, kill_at=None):
    from recovery_evidence.adapters import process

    with closing(sqlite3.connect(path)) as db:
        db.executescript("PRAGMA journal_mode = WAL; CREATE TABLE orders (content BLOB)")
    argv = [sys.executable, __file__, "write", path]
    result = process.run(argv, timeout=60, child_marks=True, kill_at=kill_at)
    with closing(sqlite3.connect(path)) as db:
        if db.execute("PRAGMA integrity_check").fetchall() != [("ok",)]:
            sys.exit(f"the database is corrupt after a kill at {kill_at}")
        return result, db.execute("SELECT count(*) FROM orders").fetchone()[0]


def main(folder):
    from recovery_evidence import RetryDisposition, TerminalCategory, decide

    listing, _ = run_writer(folder / "listing.db")
    if listing.outcome.category is not TerminalCategory.COMPLETED:
        sys.exit(f"the writer fails even unharmed: {listing.stderr.decode()}")
    for point in listing.points:
        result, rows = run_writer(folder / f"{point}.db", kill_at=point)
        verdict = decide(result.outcome.evidence)
        print(f"{point:<13} {result.outcome.category.value}  {verdict.value:<19}  rows: {rows}")
        if verdict is RetryDisposition.SAFE_TO_RETRY and rows:
            sys.exit(f"wrong: safe at {point}, but the order was committed")


if __name__ == "__main__":
    if sys.argv[1:2] == ["write"]:
        write_order(sys.argv[2])
    else:
        with tempfile.TemporaryDirectory() as scratch:
            main(Path(scratch))
