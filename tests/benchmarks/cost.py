"""What the library costs, as ratios to a baseline measured in the same run.

Run `python -m tests.benchmarks.cost`. Each side's figure is its best of 7 interleaved rounds.
"""

import argparse
import asyncio
import gc
import itertools
import json
import logging
import os
import random
import sqlite3
import subprocess
import sys
import tempfile
import timeit
from contextlib import closing, suppress
from pathlib import Path

import backoff
import cattrs
import tenacity

from recovery_evidence import AttemptId, Cause, InterruptionEvidence, decide, wire
from recovery_evidence.recording import MemoryJournal, OperationState, SqliteJournal, manual
from tests.support import make_evidence
from tests.support.places import Place, fill

ROUNDS = 7
HELD = 100


def compare(title, limit, ours, baseline):
    """`ours` and `baseline` each run one round, and give its seconds per call."""
    gc.collect()
    rounds = [(ours(), baseline()) for _ in range(ROUNDS)]
    best, base = map(min, zip(*rounds, strict=True))
    verdict = "" if limit is None else f"{limit}x {'ok' if best / base <= limit else 'MISSED'}"
    figures = f"{best * 1e6:.2f} us / {base * 1e6:.2f} us = {best / base:.2f}x"
    print(f"{title:<52}{figures:>38}  {verdict}", flush=True)


def timer(statement, calls, **names):
    # timeit turns the collector off, which would hide what our allocations cost.
    clock = timeit.Timer(statement, "import gc; gc.enable()", globals=names)
    return lambda: clock.timeit(calls) / calls


def attempts(journal, calls, names=None):
    names = names or (f"charge-{number}" for number in itertools.count())
    statement = "with journal.operation(next(names)).attempt(manual) as a: a.begin_effect()"
    return timer(statement, calls, journal=journal, names=names, manual=manual)


def rule(_):
    def empty(evidence):
        pass

    ours, base = (timer("f(e)", 500_000, f=f, e=make_evidence()) for f in (decide, empty))
    compare("decide / an empty call", 4, ours, base)


def memory(_):
    journal = MemoryJournal()
    ours = attempts(journal, 20_000)
    for _ in range(6):  # past `keep`, where every attempt also forgets one
        ours()
    compare("memory attempt / tenacity no-op", None, ours, timer(tenacity.retry(lambda: 0), 10_000))
    no_op = backoff.on_exception(backoff.expo, OSError)(lambda: 0)
    compare("memory attempt / backoff no-op", None, ours, timer(no_op, 20_000))


def sqlite(folder):
    with closing(sqlite3.connect(folder / "bare.db", isolation_level=None)) as db:
        db.executescript("PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL; CREATE TABLE t (x)")
        commit = timer("db.execute('INSERT INTO t VALUES (1)')", 1000, db=db)
        ours = attempts(SqliteJournal(folder / "journal.db"), 1000)
        compare("SQLite attempt / one synced commit", None, ours, commit)


def concurrency(folder):
    journal, names = SqliteJournal(folder / "async.db"), map(str, itertools.count())

    async def attempt():
        async with journal.operation(next(names)).attempt(manual) as attempt:
            await attempt.abegin_effect()

    async def all_at_once():
        await asyncio.gather(*(attempt() for _ in range(500)))

    together = timer(lambda: asyncio.run(all_at_once()), 1)
    in_a_row = attempts(journal, 500, names)
    title = "500 async attempts at once / in a row, on SQLite"
    compare(title, 2.5, lambda: together() / 500, in_a_row)


def loads(_):
    attempt = AttemptId(operation="charge-17", number=1)
    text = wire.dumps(make_evidence(attempt=attempt, causes=(Cause(name="TimeoutError"),)))
    lax = cattrs.Converter().structure
    base = timer("f(json.loads(t), c)", 10_000, f=lax, json=json, t=text, c=InterruptionEvidence)
    compare(
        "wire.loads / lax cattrs and json", 1.3, timer("f(t)", 10_000, f=wire.loads, t=text), base
    )


def imports(folder):
    environment = os.environ | {"PYTHONPYCACHEPREFIX": str(folder), "PYTHONDONTWRITEBYTECODE": ""}

    def importing(module):
        code = f"from time import perf_counter as c; t = c(); import {module}; print(c() - t)"
        command = [sys.executable, "-c", code]
        return lambda: min(  # a start-up is noisy, so a round is the best of ten
            float(subprocess.check_output(command, env=environment)) for _ in range(10)
        )

    compare(
        "import recovery_evidence / import attrs",
        1.3,
        *map(importing, ("recovery_evidence", "attrs")),
    )


def random_names(seed):
    """Random names land all over an index, which is the hard case for a large one."""
    generator = random.Random(seed)
    return (f"{generator.getrandbits(64):016x}" for _ in itertools.count())


def filled(kind, folder, size):
    if kind == "SQLite":
        fill(place := Place(folder / f"{size}.db"), size, HELD)
        return place.open()
    journal = MemoryJournal(keep=size)
    names = random_names(size)
    for name in itertools.islice(names, HELD):
        with suppress(OSError), journal.operation(name).attempt():
            raise OSError
    attempts(journal, size - HELD, names)()
    return journal


def scale(folder):
    for kind in ("memory", "SQLite"):
        journals = [filled(kind, folder, size) for size in (1_000_000, 100_000)]
        calls = 20_000 if kind == "memory" else 1000
        writes = [attempts(journal, calls, random_names(0)) for journal in journals]
        compare(f"{kind} attempt, 1,000,000 / 100,000", 1.5, *writes)
        listing = f"assert len(list(j.operations(state))) == {HELD}"
        reads = [timer(listing, 200, j=j, state=OperationState.QUARANTINED) for j in journals]
        compare(f"{kind} listing of {HELD} held, 1,000,000 / 100,000", 1.5, *reads)


if __name__ == "__main__":
    every_part = (rule, memory, sqlite, concurrency, loads, imports, scale)
    parts = {part.__name__: part for part in every_part}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    chosen = parser.parse_args().only
    logging.getLogger("recovery_evidence").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as scratch:
        for name in chosen:
            parts[name](Path(scratch))
