"""The peak memory and the time of each command that goes through a whole journal.

Run `python -m tests.benchmarks.memory`, on Linux. Each command has a process of its own. Its peak
is set beside that of the same command on a journal a hundredth of the size.
"""

import argparse
import logging
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from tests.support.places import Place, fill
from tests.support.postgres import PostgresServer

HELD_SHARE = 0.089
MOST_GROWTH = 1.25
ORDERS = {"sqlite": 1, "postgres": -1}

# The kernel's own count for a child starts at its parent's size, and VmHWM does not.
MEASURED = """
import logging, re, sys
from recovery_evidence._cli import main
logging.disable()
status = main()
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1], file=sys.stderr)
sys.exit(status)"""


def measure(words, log):
    """The command's peak memory in MB, its seconds, and the greatest size of this file in MB."""
    command, started, log_bytes = [sys.executable, "-c", MEASURED, *words], time.monotonic(), 0
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as child:
        while child.poll() is None:
            with suppress(FileNotFoundError):
                log_bytes = max(log_bytes, os.path.getsize(log))
            time.sleep(0.02)
        said = child.stderr.read().decode()
    assert child.returncode == (1 if words[0] == "status" else 0), said
    return int(said) * 1024 / 1e6, time.monotonic() - started, log_bytes / 1e6


def commands(source, target, size):
    """Each journal is pruned as the other's copy, since a source is retired by then."""
    held = max(2, round(size * HELD_SHARE))
    fill(source, size, held)
    (file,) = (each for each in (source, target) if not each.server)
    here, there = ("PostgreSQL" if each.server else "SQLite" for each in (source, target))
    for title, place, words in (
        (f"{here}: list --json", source, ["list", "--json"]),
        (f"{here}: status", source, ["status"]),
        (f"{here}: restored", source, ["restored"]),
        (f"{here}: copy to {there}", source, ["copy", *target.as_target]),
        (f"{there}: prune", target, ["prune", "--older-than", "0s"]),
    ):
        yield title, *measure([*words, *place.as_journal], f"{file.location}-wal")
    assert target.sql("SELECT count(*), count(receipt) FROM operations") == [(size, 0)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=1_000_000, help="operations in each journal")
    parser.add_argument("--source", choices=ORDERS, help="start from only this journal")
    arguments = parser.parse_args()
    if (size := arguments.size) < 1000:
        parser.error("--size must be at least 1000")
    logging.disable()
    with PostgresServer(fsync="on") as server, tempfile.TemporaryDirectory() as folder:
        for order in [ORDERS[arguments.source]] if arguments.source else ORDERS.values():
            small, large = (
                commands(*[Place(Path(folder, f"{n}{order}.db")), Place(server=server)][::order], n)
                for n in (size // 100, size)
            )
            for (title, base, *_), (_, peak, seconds, log) in zip(small, large, strict=True):
                verdict = "ok" if peak / base <= MOST_GROWTH else "MISSED"
                print(
                    f"{title:<30}{peak:6.1f} MB / {base:5.1f} MB = {peak / base:.2f}x {verdict:<7}"
                    f"{seconds:7.1f} s   SQLite's log {log:.1f} MB",
                    flush=True,
                )


if __name__ == "__main__":
    main()
