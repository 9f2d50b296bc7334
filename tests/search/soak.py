"""Kill workers that share one SQLite journal, and count their effects outside it.

Run `python -m tests.search.soak --seed N --cases KILLS`. The seed fixes the choices, not the
scheduler, so a replay is alike and not identical.
"""

import argparse
import collections
import logging
import os
import random
import sqlite3
import sys
import tempfile
import time
from contextlib import closing, suppress
from pathlib import Path

from recovery_evidence.recording import AttemptRefusedError, SqliteJournal, manual
from tests.support.forks import FORK
from tests.support.journals import COMPLETED, QUARANTINED, RUNNING, recover, resolve

WORKERS = 4
LINE_BYTES = 16  # divides a page, so a kill cannot tear a line


def work(journal, ledger, seed, deadline):
    generator = random.Random(seed)
    while time.monotonic() < deadline:
        # Names close to the count of effects, so that the workers race for them.
        name = f"{os.fstat(ledger).st_size // LINE_BYTES + generator.randrange(8):015}"
        with (
            suppress(AttemptRefusedError, ConnectionError),
            journal.operation(name).attempt(manual) as attempt,
        ):
            stumble(generator)
            attempt.begin_effect()
            stumble(generator)
            os.write(ledger, f"{name}\n".encode())
            stumble(generator)
            if generator.random() < 0.5:
                attempt.set_receipt(name)


def stumble(generator):
    time.sleep(generator.uniform(0, 0.0005))
    if generator.random() < 0.05:
        raise ConnectionError


class Supervisor:
    def __init__(self, folder):
        self.journal = SqliteJournal(folder / "journal.db")
        self.ledger = os.open(folder / "effects", os.O_RDWR | os.O_CREAT | os.O_APPEND)
        self.effects = collections.Counter()
        self.tally = collections.Counter()

    def happened(self, name):
        offset = self.effects.total() * LINE_BYTES
        self.effects.update(os.pread(self.ledger, 1 << 24, offset).decode().split())
        return name in self.effects

    def kill(self, worker):
        worker.kill()
        worker.join()
        self.tally["workers that failed by themselves"] += worker.exitcode > 0
        for operation in self.journal.operations(RUNNING):
            last = operation.history[-1]
            if last.pid == worker.pid and last.ended_at is None:
                done = self.happened(operation.name)
                state = recover(operation, last.id.number)
                self.tally[f"recovered as {state.value}"] += 1
                self.tally["lost marks"] += done and state is not QUARANTINED
        for operation in self.journal.operations(QUARANTINED):
            resolve(operation, self.happened(operation.name), len(operation.history))
        worker.close()


def soak(folder, seed, kills, seconds):
    supervisor, generator = Supervisor(folder), random.Random(seed)
    tally, deadline = supervisor.tally, time.monotonic() + seconds
    workers = []
    try:
        while tally["kills"] < kills and time.monotonic() < deadline:
            while len(workers) < WORKERS:
                arguments = (supervisor.journal, supervisor.ledger, generator.random(), deadline)
                workers.append(FORK.Process(target=work, args=arguments))
                workers[-1].start()
            time.sleep(generator.uniform(0, 0.03))
            supervisor.kill(workers.pop(generator.randrange(WORKERS)))
            tally["kills"] += 1
    finally:
        for worker in workers:
            supervisor.kill(worker)
    supervisor.happened("")
    os.close(supervisor.ledger)
    completed = {operation.name for operation in supervisor.journal.operations(COMPLETED)}
    tally["effects"] = supervisor.effects.total()
    tally["duplicates"] = supervisor.effects.total() - len(supervisor.effects)
    tally["disagreements with the ledger"] = len(completed ^ set(supervisor.effects))
    with closing(sqlite3.connect(folder / "journal.db")) as db:
        tally["integrity faults"] = db.execute("PRAGMA integrity_check").fetchall() != [("ok",)]
    return tally


MUST_BE_ZERO = (
    "duplicates",
    "lost marks",
    "disagreements with the ledger",
    "integrity faults",
    "workers that failed by themselves",
)

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cases", type=int, default=2000, help="the number of kills")
    parser.add_argument("--seconds", type=float, default=300, help="give up after this long")
    options = parser.parse_args()
    logging.getLogger("recovery_evidence").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as scratch:
        result = soak(Path(scratch), options.seed, options.cases, options.seconds)
    for label, count in sorted(result.items()):
        print(f"{label}: {int(count)}")
    if any(result[label] for label in MUST_BE_ZERO) or result["kills"] < options.cases:
        sys.exit(f"FAILED. Replay with --seed {options.seed} --cases {options.cases}")
