"""What a test shares with its worker processes: a provider, a journal, and cues in a folder."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from recovery_evidence.recording import open_journal
from tests.support import ROOT, wait_until
from tests.support.journals import COMPLETED
from tests.support.provider import OrderProvider, receipt_of

START, BEFORE_MARK, AFTER_COMMIT, KILLED = "start", "before the mark", "after the commit", "killed"
HOLD, RAISE, DECLINE = "hold", "raise", "decline"

LEASE_SECONDS = 2
PATIENCE_SECONDS = 60


class Declined(Exception):
    """The one error that the workers' `on` does not agree to retry."""


class Cues:
    def __init__(self, folder):
        self.folder = Path(folder)

    def cue(self, order, point, *actions):
        """What the order's first, second and later visits to that point do."""
        (self.folder / f"{order}.{point}.cues").write_text(json.dumps(actions))

    def release(self, *orders):
        for order in orders:
            (self.folder / f"{order}.released").touch()

    def visits(self, order, point=START):
        """The time of each."""
        log = self.folder / f"{order}.{point}.visits"
        return list(map(float, log.read_text().split())) if log.exists() else []

    def await_visit(self, order, point, count=1):
        wait_until(lambda: len(self.visits(order, point)) >= count, PATIENCE_SECONDS)

    def visit(self, order, point):
        """Called by a worker."""
        cues, earlier = self.folder / f"{order}.{point}.cues", len(self.visits(order, point))
        with open(self.folder / f"{order}.{point}.visits", "a") as log:
            log.write(f"{time.time()}\n")
        actions = json.loads(cues.read_text()) if cues.exists() else []
        action = actions[earlier] if earlier < len(actions) else ""
        while HOLD in action and not (self.folder / f"{order}.released").exists():
            time.sleep(0.02)
        if RAISE in action:
            raise ConnectionError("on cue")
        if DECLINE in action:
            raise Declined("on cue")


class Stage(Cues, ExitStack):
    """Its `with` block ends the provider, and every process that it started."""

    def __init__(self, folder, journal_url):
        Cues.__init__(self, folder)
        ExitStack.__init__(self)
        self.provider = self.enter_context(OrderProvider())
        self.journal = self.enter_context(open_journal(journal_url))
        self.environment = {
            "RECOVERY_EVIDENCE_JOURNAL": journal_url,
            "SHOP_CUES": str(folder),
            "SHOP_PROVIDER": self.provider.url,
        }

    def start(self, *arguments, **environment):
        return self.enter_context(running(*arguments, **self.environment | environment))

    def hold_for_an_outage(self, send, prefix=""):
        """One task at its entry, one at its mark, one at its success and one at its failure."""
        tasks = {}
        for name, point, action in [
            ("mark", BEFORE_MARK, HOLD),
            ("success", AFTER_COMMIT, HOLD),
            ("failure", AFTER_COMMIT, HOLD + DECLINE),
            ("entry", START, HOLD),
        ]:
            self.cue(order := prefix + name, point, action)
            tasks[order] = send(order)
            self.await_visit(order, point)
        return tasks

    def hold_at_each_point(self, send, prefix):
        """One task before its mark, and one after its commit."""
        tasks = {}
        for point in (BEFORE_MARK, AFTER_COMMIT):
            self.cue(order := f"{prefix} {point}", point, HOLD)
            tasks[order] = send(order)
            self.await_visit(order, point)
        return tasks

    def let_the_first_runs_end(self, orders):
        """They were fenced long ago, and their end is late news."""
        self.release(*orders)
        is_over = lambda order: {"late_end", "late_success"} & set(self.events(order))  # noqa: E731
        wait_until(lambda: all(map(is_over, orders)), PATIENCE_SECONDS)

    def assert_placed_once(self, results):
        """`results` has what the engine gave back for each order."""
        assert results == {order: receipt_of(order) for order in results}
        for order in results:
            self.provider.land(order)
            assert (order, self.provider.commits[order]) == (order, 1)
            assert order not in self.provider.armed
            assert self.journal.operation(order).state is COMPLETED

    def events(self, order):
        history = self.journal.operation(order).history
        return [note.event for attempt in history for note in attempt.notes]


@contextmanager
def running(*arguments, cwd=ROOT, **environment):
    """A Python program, in a process group of its own that ends with the block."""
    environment = os.environ | {"PYTHONPATH": str(ROOT), "no_proxy": "127.0.0.1"} | environment
    command = [sys.executable, *map(str, arguments)]
    process = subprocess.Popen(command, cwd=cwd, env=environment, process_group=0)
    try:
        yield process
    finally:
        kill(process)


def kill(process):
    """The program and its children, at once and with no warning."""
    if process.returncode is None:  # once it is reaped, its id may be another's
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
