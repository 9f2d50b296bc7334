"""What the PostgreSQL journal costs, and how both durable journals bear many workers.

Run `python -m tests.benchmarks.postgres_cost`. It starts a server that syncs, on loopback. The
part `dbos` needs the `peers` dependency group.
"""

import argparse
import gc
import logging
import statistics
import tempfile
import time
import timeit
from functools import partial
from pathlib import Path

from recovery_evidence.recording import JournalError, PostgresJournal, SqliteJournal
from tests.benchmarks.cost import HELD, compare, random_names, timer
from tests.support.forks import FORK, finish, start
from tests.support.journals import QUARANTINED, fail
from tests.support.postgres import PostgresServer, new_schema
from tests.support.rivals import dbos_workflow

WORKERS = (1, 8, 48)
LOAD_SECONDS = 5


def charge(name: str) -> str:
    return "ch_3MmlLrLkdIwHu7ix0snN0B15"


def gated(journal):
    return journal.once(lambda name: name, lease=60)(charge)


def calls(function, count=300):
    return timer("f(next(names))", count, f=function, names=random_names(0))


def new_journal(server, **options):
    return PostgresJournal(server.url, schema=new_schema(), **options)


def insert(server):
    with server.connect() as connection:
        connection.prepare_threshold = 0
        connection.execute("CREATE TABLE bare (name text)")
        bare = calls(lambda name: connection.execute("INSERT INTO bare VALUES (%s)", (name,)))
        compare("once call / one synced INSERT", None, calls(gated(new_journal(server))), bare)
        unprepared = calls(gated(new_journal(server, prepare=False)))
        compare("the same with prepare=False", None, unprepared, bare)


def bare_steps(connection, schema):
    """The least that this design needs: a claim, a synced mark and an end, each with its event."""

    def step(write, event, commit):
        return f"""WITH written AS ({write} RETURNING name, revision, step, changed_at)
            INSERT INTO {schema}.events (name, revision, step, event, at, host, pid)
            SELECT name, revision, step, '{event}', changed_at, 'host', 1 FROM written
            WHERE set_config('synchronous_commit', '{commit}', true) IS NOT NULL"""

    now = "date_part('epoch', clock_timestamp())"
    insert = f"""INSERT INTO {schema}.operations
        (name, revision, step, state, marked, happened, changed_at)
        VALUES ($1, 1, 1, 'running', false, false, {now}) ON CONFLICT DO NOTHING"""
    update = f"""UPDATE {schema}.operations SET revision = revision + 1, step = step + 1,
        changed_at = {now}, {{}} WHERE name = $1 AND step = {{}}"""
    steps = {
        b"claim": step(insert, "started", "off"),
        b"mark": step(update.format("marked = true", 1), "marked", "on"),
        b"end": step(update.format("state = 'completed', receipt = $1", 2), "completed", "off"),
    }
    libpq = connection.pgconn  # a cursor's own Python would flatter the ratio
    for key, statement in steps.items():
        libpq.prepare(key, statement.encode())

    def call(name):
        for key in steps:
            assert libpq.exec_prepared(key, [name.encode()]).command_tuples == 1

    return call


def process_time(function, count=300):
    """Like `calls`, but it counts this process's CPU time, which a busy machine hardly changes."""
    names = random_names(1)
    clock = timeit.Timer(lambda: function(next(names)), gc.enable, time.process_time)
    return lambda: clock.timeit(count) / count


def bare(server):
    PostgresJournal(server.url, schema=(schema := new_schema())).close()  # for its tables
    with server.connect() as connection:
        ours, steps = gated(new_journal(server)), bare_steps(connection, schema)
        compare("once call / three bare prepared statements", 2.5, calls(ours), calls(steps))
        compare("the same in this process's CPU time", None, *map(process_time, (ours, steps)))


def dbos(server):
    with dbos_workflow(server.new_database(), charge) as run:
        workflows = calls(lambda name: run(name, name), 100)
        compare("once call / DBOS workflow", 0.5, calls(gated(new_journal(server))), workflows)


def filled(server, size):
    journal = PostgresJournal(server.url, schema=(schema := new_schema()))
    gated(journal)("done")
    fail(journal.operation("held"), marked=True)
    server.clone_operation(schema, "held", HELD - 1)
    server.clone_operation(schema, "done", size - HELD - 1)
    server.sql(f"VACUUM ANALYZE {schema}.operations, {schema}.events")
    return journal


def scale(server):
    journals = [filled(server, size) for size in (1_000_000, 100_000)]
    server.sql("CHECKPOINT")
    compare("once call, 1,000,000 / 100,000", 1.5, *(calls(gated(each)) for each in journals))
    listing = f"assert len(list(j.operations(state))) == {HELD}"
    reads = [timer(listing, 200, j=each, state=QUARANTINED) for each in journals]
    compare(f"listing of {HELD} held, 1,000,000 / 100,000", 1.5, *reads)


def under_load(journal, workers):
    """Each worker calls without a pause. Gives each call's seconds, the failures, and the span."""
    barrier, results, call = FORK.Barrier(workers, timeout=120), FORK.Queue(), gated(journal)

    def work(number):
        names, seconds, failures = random_names(number), [], 0
        call(next(names))  # connects
        barrier.wait()
        began = time.monotonic()
        while (before := time.monotonic()) < began + LOAD_SECONDS:
            try:
                call(next(names))
            except JournalError:
                failures += 1
            seconds.append(time.monotonic() - before)
        results.put((seconds, failures, began, before))

    processes = [start(partial(work, number)) for number in range(workers)]
    seconds, failures, began, ended = zip(
        *[results.get(timeout=180) for _ in processes], strict=True
    )
    finish(*processes)
    return [each for own in seconds for each in own], sum(failures), max(ended) - min(began)


def load(server):
    print(f"{'':<12}workers  calls/s  median ms  99th ms  slowest ms  JournalErrors")
    for workers in WORKERS:
        with tempfile.TemporaryDirectory() as folder:
            sqlite = SqliteJournal(Path(folder) / "journal.db")
            for kind, journal in (("SQLite", sqlite), ("PostgreSQL", new_journal(server))):
                with journal:
                    seconds, failures, span = under_load(journal, workers)
                cuts = [1000 * each for each in statistics.quantiles(seconds, n=100)]
                print(
                    f"{kind:<12}{workers:>7}{(len(seconds) - failures) / span:>9.0f}"
                    f"{cuts[49]:>11.2f}{cuts[98]:>9.1f}{1000 * max(seconds):>12.0f}{failures:>15}",
                    flush=True,
                )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (bare, insert, load, dbos, scale)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    chosen = parser.parse_args().only
    logging.getLogger("recovery_evidence").setLevel(logging.ERROR)
    with PostgresServer(fsync="on", shared_buffers="512MB", max_wal_size="4GB") as postgres:
        for part in chosen:
            parts[part](postgres)
