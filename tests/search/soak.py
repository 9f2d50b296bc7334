"""Kill workers that share one SQLite journal, and count their effects outside it.

Run `python -m tests.search.soak --seed N --cases KILLS`. A supervisor cleans up after each kill.
With `--unattended` there is none: the workers use `once` with `find` and `void`, under leases so
short that live owners are fenced. The seed fixes the choices, not the scheduler, so a replay is
alike and not identical.
"""

import argparse
import collections
import fcntl
import logging
import os
import random
import sqlite3
import sys
import tempfile
import time
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from recovery_evidence.recording import (
    AttemptRefusedError,
    Found,
    SqliteJournal,
    manual,
    require_attempt,
)
from tests.support.forks import FORK
from tests.support.journals import COMPLETED, QUARANTINED, RUNNING, events, recover, resolve

WORKERS = 4
LINE_BYTES = 16  # divides a page, so a kill cannot tear a line
LEASE_SECONDS = 0.002
MUST_BE_ZERO = (
    "duplicates",
    "lost marks",
    "disagreements with the ledger",
    "integrity faults",
    "workers that failed by themselves",
    "left running",
    "left quarantined",
)


def stumble(generator):
    time.sleep(generator.uniform(0, 0.0005))
    if generator.random() < 0.05:
        raise ConnectionError


class Soak:
    def __init__(self, folder):
        self.folder = folder
        self.journal = SqliteJournal(folder / "journal.db")
        self.ledger = os.open(folder / "effects", os.O_RDWR | os.O_CREAT | os.O_APPEND)
        self.effects = collections.Counter()
        self.tally = collections.Counter()

    def happened(self, name):
        offset = self.effects.total() * LINE_BYTES
        self.effects.update(os.pread(self.ledger, 1 << 24, offset).decode().split())
        return name in self.effects

    def names(self, generator, deadline):
        """Names close to the count of effects, so that the workers race for them."""
        while time.monotonic() < deadline:
            yield f"{os.fstat(self.ledger).st_size // LINE_BYTES + generator.randrange(8):015}"

    def kill(self, worker):
        worker.kill()
        worker.join()
        self.tally["workers that failed by themselves"] += worker.exitcode > 0
        self.after_kill(worker.pid)
        worker.close()

    def run(self, seed, kills, seconds):
        generator, deadline, workers = random.Random(seed), time.monotonic() + seconds, []
        try:
            while self.tally["kills"] < kills and time.monotonic() < deadline:
                while len(workers) < WORKERS:
                    self.happened("")  # so that the child has little of the ledger left to read
                    arguments = (random.Random(generator.random()), deadline)
                    workers.append(FORK.Process(target=self.work, args=arguments))
                    workers[-1].start()
                time.sleep(generator.uniform(0, 0.03))
                self.kill(workers.pop(generator.randrange(WORKERS)))
                self.tally["kills"] += 1
        finally:
            for worker in workers:
                self.kill(worker)
        self.after_all()
        self.audit()
        return self.tally

    def after_kill(self, pid):
        pass

    def after_all(self):
        pass

    def audit(self):
        tally, counts = self.tally, self.journal.counts()
        self.happened("")
        os.close(self.ledger)
        completed = {operation.name for operation in self.journal.operations(COMPLETED)}
        tally["effects"] = self.effects.total()
        tally["duplicates"] = self.effects.total() - len(self.effects)
        tally["disagreements with the ledger"] = len(completed ^ set(self.effects))
        tally["left running"], tally["left quarantined"] = counts[RUNNING], counts[QUARANTINED]
        with closing(sqlite3.connect(self.folder / "journal.db")) as db:
            tally["integrity faults"] = db.execute("PRAGMA integrity_check").fetchall() != [("ok",)]


class Supervised(Soak):
    def work(self, generator, deadline):
        for name in self.names(generator, deadline):
            with (
                suppress(AttemptRefusedError, ConnectionError),
                self.journal.operation(name).attempt(manual) as attempt,
            ):
                stumble(generator)
                attempt.begin_effect()
                stumble(generator)
                os.write(self.ledger, f"{name}\n".encode())
                stumble(generator)
                if generator.random() < 0.5:
                    attempt.set_receipt(name)

    def after_kill(self, pid):
        for operation in self.journal.operations(RUNNING):
            snapshot = operation.snapshot()
            if snapshot.pid == pid and snapshot.state is RUNNING:
                done = self.happened(operation.name)
                state = recover(operation, snapshot.attempt.number)
                self.tally[f"recovered as {state.value}"] += 1
                self.tally["lost marks"] += done and state is not QUARANTINED
        for operation in self.journal.operations(QUARANTINED):
            resolve(operation, self.happened(operation.name), len(operation.history))


class Unattended(Soak):
    @contextmanager
    def tombstone(self, reference):
        """A reference's file, locked, so that a void and a commit cannot overlap."""
        with open(self.folder / reference, "ab", buffering=0) as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield file

    def gated(self, pause):
        def void(snapshot, name):
            pause()
            with self.tombstone(snapshot.reference) as file:
                file.write(b"void")
            return True

        def find(snapshot, name):
            pause()
            answer = Found(name) if self.happened(name) else None
            pause()
            return answer

        @self.journal.once(str, manual, lease=LEASE_SECONDS, find=find, void=void)
        def act(name: str) -> str:
            attempt = require_attempt()
            reference = attempt.reference
            pause()
            attempt.begin_effect()
            pause()
            with self.tombstone(reference) as file:
                if os.fstat(file.fileno()).st_size:
                    raise ConnectionError("the reference is void")
                os.write(self.ledger, f"{name}\n".encode())
            pause()
            return name

        return act

    def work(self, generator, deadline):
        def pause():
            stumble(generator)
            if generator.random() < 0.1:
                time.sleep(generator.uniform(1, 4) * LEASE_SECONDS)

        act = self.gated(pause)
        for name in self.names(generator, deadline):
            with suppress(AttemptRefusedError, ConnectionError):
                assert act(name) == name

    def after_all(self):
        """Each name is delivered once more, as a queue would deliver what was not acknowledged."""
        time.sleep(2 * LEASE_SECONDS)
        act = self.gated(pause=lambda: None)
        for operation in self.journal.operations():
            with suppress(AttemptRefusedError):
                assert act(operation.name) == operation.name
            for notes in map(set, events(operation)):
                outlived = notes & {"late_end", "late_success", "completed", "interrupted"}
                self.tally["expired"] += "expired" in notes
                self.tally["expired, and the owner lived on"] += "expired" in notes and bool(
                    outlived
                )
                self.tally["found"] += "resolved_committed" in notes
                self.tally["freed by a void"] += "resolved_not_committed" in notes


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cases", type=int, default=2000, help="the number of kills")
    parser.add_argument("--seconds", type=float, default=300, help="give up after this long")
    parser.add_argument("--unattended", action="store_true", help="leases, and no supervisor")
    options = parser.parse_args()
    logging.getLogger("recovery_evidence").setLevel(logging.CRITICAL)
    with tempfile.TemporaryDirectory() as scratch:
        soak = (Unattended if options.unattended else Supervised)(Path(scratch))
        result = soak.run(options.seed, options.cases, options.seconds)
    for label, count in sorted(result.items()):
        print(f"{label}: {int(count)}")
    if any(result[label] for label in MUST_BE_ZERO) or result["kills"] < options.cases:
        mode = " --unattended" * options.unattended
        sys.exit(f"FAILED. Replay with --seed {options.seed} --cases {options.cases}{mode}")
